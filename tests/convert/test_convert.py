"""`launcher convert`: no key without a verdict, and the keys whose meaning differs."""

import json
import re
import shlex

import pytest
import yaml
from audits import marked
from processes import launcher, metrics
from training import assert_sharded

from launcher.cli import main
from launcher.config.check import check_file
from launcher.config.recipe_rules import read_recipe, resolve_recipe

AXOLOTL = "base_model: org/Llama-3-8B\ndatasets: [{path: org/set, type: chat_template}]\n"
TRL = "model_name_or_path: org/model\ndataset_name: org/set\n"


@pytest.fixture
def convert(tmp_path, capsys):
    """Gives the answer, and the options that `train` would read."""

    def run(config, out=tmp_path / "out"):
        if isinstance(config, str):
            (tmp_path / "config.yaml").write_text(config)
            config = tmp_path / "config.yaml"
        status = main(["convert", str(config), "--output", str(out), "--json"])
        answer = json.loads(capsys.readouterr().out)
        assert (status, bool(answer["files"])) in [(0, True), (2, False)]
        if status:
            return answer, None
        settings, found = check_file(out / "profile.yaml")
        recipe = resolve_recipe("train", [read_recipe(out / "recipe.yaml")])
        assert not [each for each in (*found, *recipe.diagnostics) if each.severity == "error"]
        return answer, settings.values() | recipe.values()

    return run


def refused(answer):
    return [each["key"] for each in answer["keys"] if each["verdict"] == "refused"]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (TRL, {"batch_size": 8, "epochs": 3, "learning_rate": 2e-5, "warmup_steps": 0}),
        (TRL, {"assistant_only_loss": False, "completion_only_loss": True}),
        (TRL + "assistant_only_loss: true", {"assistant_only_loss": True}),
        (TRL + "lora_r: 8", {"lora_rank": 0}),
        (TRL + "use_peft: true", {"lora_rank": 16, "lora_target_modules": ("q_proj", "v_proj")}),
        (TRL + "use_peft: true\nlora_target_modules: all-linear", {"lora_target_modules": ()}),
        (TRL + "dataset_test_split: test", {"dataset_test_split": None}),
        (TRL + "eval_strategy: epoch", {"dataset_test_split": "test", "eval_steps": 1 / 3}),
        (TRL + "save_strategy: 'no'", {"save_minutes": 0, "save_at_end": False}),
        (TRL + "overwrite_output_dir: true", {"overwrite_output_dir": False}),
        (TRL + "bf16: false", {"mixed_precision": "no"}),
        (
            TRL + "lr_scheduler_type: cosine_with_min_lr\nlr_scheduler_kwargs: {min_lr_rate: 0.1}",
            {"min_lr_rate": 0.1},
        ),
        (AXOLOTL, {"max_length": 512, "lr_scheduler_type": "cosine", "mixed_precision": "bf16"}),
        (AXOLOTL + "bf16: auto\nfp16: true", {"mixed_precision": "fp16"}),
        (AXOLOTL + "micro_batch_size: 2\nbatch_size: 8", {"gradient_accumulation_steps": 4}),
        (AXOLOTL + "sample_packing: true\nmicro_batch_size: 2", {"packing": True, "batch_size": 2}),
        (AXOLOTL.replace("chat_template", "alpaca"), {"prompt_format": "alpaca"}),
        (AXOLOTL + "train_on_inputs: true", {"assistant_only_loss": False}),
        (AXOLOTL + "optimizer: paged_adamw_8bit", {"optim": "adamw_8bit"}),
        (AXOLOTL + "attn_implementation: flash_attention_2", {"attn_implementation": None}),
        (AXOLOTL + "val_set_size: 100\nevals_per_epoch: 4", {"eval_rows": 100, "eval_steps": 0.25}),
        (AXOLOTL + "test_datasets: [{path: a.jsonl, split: train}]", {"eval_data": "a.jsonl"}),
        (
            AXOLOTL + "test_datasets: [{path: a.jsonl}, {path: org/b, split: test}]",
            {"eval_data": ({"path": "a.jsonl"}, {"path": "org/b", "split": "test"})},
        ),
        (AXOLOTL + "fsdp: [shard_grad_op]", {"fsdp_sharding_strategy": "SHARD_GRAD_OP"}),
        (TRL + "fsdp: false\nwarmup_steps: 0\nwarmup_ratio: 0.1", {"warmup_steps": 0.1}),
        (TRL + "eval_strategy: steps\nlogging_steps: 7", {"eval_steps": 7}),
        (AXOLOTL + "chat_template_jinja: my/own.jinja", {"chat_template": "my/own.jinja"}),
        (AXOLOTL + "wandb_project: p\nwandb_mode: disabled", {"report_to": ()}),
        (AXOLOTL.replace("chat_template", "completion"), {"text_column": "text"}),
        (
            AXOLOTL + "val_set_size: 0.1\neval_steps: 5\nsave_steps: 10",
            {"load_best_model_at_end": True},
        ),
        (
            AXOLOTL + "overrides_of_model_config: {rope_scaling: {type: linear, factor: 2.0}}",
            {"config_overrides": {"rope_scaling": {"type": "linear", "factor": 2.0}}},
        ),
        (AXOLOTL + "fsdp: [no_shard]", {"fsdp_sharding_strategy": "NO_SHARD"}),
        (AXOLOTL + "fsdp_config: {offload_params: true}", {"fsdp_offload_params": True}),
    ],
)
def test_what_a_key_means_is_carried(convert, config, expected):
    _, options = convert(config)
    assert {key: options[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (AXOLOTL + "rl: dpo", "rl"),
        (AXOLOTL + "chat_template: chatml", "chat_template"),
        (AXOLOTL + "plugins: [axolotl.integrations.kd.KDPlugin]", "plugins"),
        (AXOLOTL + "unfrozen_parameters: [lm_head]", "unfrozen_parameters"),
        (AXOLOTL + "lr_scheduler: rex", "lr_scheduler"),
        (AXOLOTL + "sequence_lenn: 5", "sequence_lenn"),
        (AXOLOTL.replace("chat_template", "oasst"), "datasets[0].type"),
        (TRL + "packing_strategy: wrapped", "packing_strategy"),
        (TRL + "neftune_noise_alpha: 5", "neftune_noise_alpha"),
        (TRL + "max_length: null", "max_length"),
        (TRL + "lr_scheduler_type: inverse_sqrt", "lr_scheduler_type"),
        (TRL + "lr_scheduler_kwargs: {min_lr: 1e-6}", "lr_scheduler_kwargs"),
        (AXOLOTL.replace("Llama", "Hermes-3-Llama") + "chat_template: llama3", "chat_template"),
        (AXOLOTL.replace("}]", ", chat_template: llama3}]"), "datasets[0].chat_template"),
        (TRL + "optim: adafactor", "optim"),
    ],
)
def test_what_changes_the_training_is_refused_by_its_key(convert, tmp_path, config, key):
    assert key in refused(convert(config)[0]) and not (tmp_path / "out").exists()


@pytest.mark.parametrize("config", [AXOLOTL, TRL], ids=["axolotl", "trl"])
@pytest.mark.parametrize(
    ("content", "keys"),
    [
        (
            '{"optimizer": {"type": "Lamb"}, "scheduler": {"type": "WarmupLR"}}',
            ["deepspeed.optimizer", "deepspeed.scheduler"],
        ),
        ('{"progressive_layer_drop": {"enabled": true}}', ["deepspeed.progressive_layer_drop"]),
        ('{"optimizer": ', []),
        (None, []),
    ],
    ids=["optimizer", "unknown", "broken", "missing"],
)
def test_deepspeeds_optimizer_and_schedule_are_never_lost(convert, tmp_path, config, content, keys):
    if content:
        (tmp_path / "zero.json").write_text(content)
    answer, options = convert(config + "deepspeed: zero.json")
    assert options is None and refused(answer) == (keys or ["deepspeed"])


@pytest.mark.parametrize("inline", [False, True])
def test_deepspeeds_batch_clipping_and_precision_are_carried(convert, tmp_path, inline):
    content = {"zero_optimization": {"stage": 3}, "train_batch_size": "auto"}
    content |= {"fp16": {"enabled": True}, "bf16": {"enabled": "auto"}}
    content |= {"gradient_clipping": 0.5, "train_micro_batch_size_per_gpu": 2}
    (tmp_path / "zero.json").write_text(json.dumps(content))
    config = f"{TRL}deepspeed: {json.dumps(content) if inline else 'zero.json'}\n"
    expected = {"max_grad_norm": 0.5, "batch_size": 2, "mixed_precision": "fp16"}
    _, options = convert(config)
    assert {key: options[key] for key in expected} == expected
    assert "max_grad_norm" not in refused(convert(config + "max_grad_norm: 0.5")[0])
    assert "max_grad_norm" in refused(convert(config + "max_grad_norm: 2")[0])


def test_a_datasets_weight_is_a_part_of_it_and_an_edited_file_stays(convert, tmp_path):
    config = "model_name_or_path: m\ndataset_mixture: {datasets: [{id: a/b, weight: 0.4}]}"
    assert convert(config)[1]["data"] == ({"path": "a/b", "split": "train[:40%]"},)
    assert convert(config)[1]
    (tmp_path / "out/recipe.yaml").write_text("mine")
    assert convert(config)[0]["diagnostics"][0]["code"] == "file-exists"
    assert (tmp_path / "out/recipe.yaml").read_text() == "mine"


def test_trls_default_trains_all_of_a_chat_and_no_prompt(load):
    options = {"assistant_only_loss": False, "completion_only_loss": True}
    turns = [{"role": "user", "content": "ask"}, {"role": "assistant", "content": "say"}]
    rows = {
        "chat": {"messages": turns},
        "pair": {"prompt": "ask", "completion": "say"},
        "turns": {"prompt": turns[:1], "completion": turns[1:]},
        "text": {"text": "ask say " * 40},
    }
    trained = {
        name: re.findall(r"\[[^]]*]", marked(load(f"{name}.jsonl", json.dumps(row), **options))[0])
        for name, row in rows.items()
    }
    assert all("say" in str(each) for each in trained.values())
    assert [name for name in rows if "ask" in str(trained[name])] == ["chat", "text"]


@pytest.fixture(scope="module")
def recipes(corpus):
    return corpus.parent / "recipes"


CAUSES = {
    "relora": "relora",
    "qat": "qat",
    "instruct-dpo": "rl",
    "dpo_config": "beta",
    "lora-8b": "load_in_8bit",
    "muon-pretrain": "pretraining_dataset",
}


def test_real_configs_convert_or_name_their_key(convert, recipes, tmp_path):
    converted = 0
    for file in recipes.glob("*.y*ml"):
        answer, options = convert(file, tmp_path / file.stem)
        judged = {each["key"].partition(".")[0].partition("[")[0] for each in answer["keys"]}
        assert judged >= yaml.safe_load(file.read_text()).keys(), file
        cause = next((key for part, key in CAUSES.items() if part in file.name), None)
        assert cause in refused(answer) if cause else options, file
        converted += bool(options)
    assert converted >= 12


@pytest.mark.full
@pytest.mark.ranks
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("axolotl__llama-2_qlora-fsdp.yml", ""),
        ("axolotl__llama-3_fft-8b.yaml", ""),
        ("trl__zephyr-7b-beta_sft_config_full.yaml", "--report_to none --eval_rows 4"),
    ],
)
def test_real_configs_train(convert, recipes, model, tmp_path, name, flags):
    convert(recipes / name, out := tmp_path / "converted")
    turns = [{"role": "user", "content": "a cat"}, {"role": "assistant", "content": "runs"}]
    row = {"messages": turns} if "trl" in name else {"instruction": "a cat", "output": "runs"}
    (data := tmp_path / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 80)
    files = ["--profile", out / "profile.yaml", "--recipe", out / "recipe.yaml"]
    small = ["--max_length", 200, "--max_steps", 2, "--device", "cpu", *shlex.split(flags)]
    launcher("train", data, "--model", model, *files, *small, "--output_dir", tmp_path / "run").ok()
    assert_sharded(tmp_path / "run", 2)
    assert len(metrics(tmp_path / "run", "eval_loss")) >= 1
