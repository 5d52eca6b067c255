"""TRL's own scripts, as installed, under `launcher run`."""

import shutil
import signal

import pytest
import tiny
import torch
from processes import metrics, record
from pytest import approx
from safetensors.torch import load_file
from scripting import kill_while_saving, losses, run, stop_in, write_dataset
from transformers import AutoModelForSequenceClassification

pytestmark = pytest.mark.ranks

COLUMNS = {
    "sft": ["prompt", "completion"],
    "dpo": ["prompt", "chosen", "rejected"],
    "kto": ["prompt", "completion", "label"],
    "grpo": ["prompt"],
    "distillation": ["prompt"],
}
FP32 = ["--profile", "full_shard", "--mixed_precision", "no"]
LORA = ["--use_peft", "--lora_r", 4, "--lora_dropout", 0.2]
QLORA = [*LORA, "--load_in_4bit"]
STOPPED = 128 + signal.SIGUSR1


@pytest.fixture
def script(dropout_model, tmp_path):
    def words(name, folder, *options):
        if not (data := tmp_path / name).exists():
            write_dataset(data, *COLUMNS[name])
        return [
            *("-m", f"trl.scripts.{name}", "--model_name_or_path", dropout_model),
            *("--dataset_name", data, "--output_dir", tmp_path / folder, "--dtype", "float32"),
            *("--max_steps", 7, "--logging_steps", 1, "--learning_rate", 0.003),
            *("--per_device_train_batch_size", 2, "--gradient_accumulation_steps", 2),
            *options,
        ]

    return words


def test_the_defaults_of_trls_parser_leave_the_profile_alone(script, tmp_path):
    profile = tmp_path / "mine.yaml"
    profile.write_text(
        "distributed_type: FSDP\nmixed_precision: fp16\nfsdp_config: {fsdp_version: 2}\n"
        "dynamo_config: {dynamo_backend: eager}\n"
    )
    (config := tmp_path / "config.yaml").write_text("ddp_timeout: 900\n")
    words = script("sft", "out", "--max_steps", 1, "--config", config)
    run("--profile", profile, *words).ok()
    settings = record(tmp_path / "out")["settings"]
    found = [
        settings[key]["value"] for key in ("mixed_precision", "dynamo_backend", "hang_timeout")
    ]
    assert found == ["fp16", "eager", 900]


def weights(folder):
    (path,) = folder.glob("*model.safetensors")
    return load_file(path)


@pytest.mark.parametrize(
    ("name", "ours", "options"),
    [
        pytest.param("sft", ["--profile", "full_shard"], [], id="sft"),
        pytest.param("sft", ["--profile", "fsdp1"], LORA, id="lora"),
        pytest.param("sft", FP32, QLORA, id="qlora"),
        pytest.param("dpo", FP32, ["--disable_dropout", False], id="dpo"),
    ],
)
@pytest.mark.full
def test_a_stop_and_a_kill_in_mid_save_change_no_loss(script, tmp_path, name, ours, options):
    """An epoch has five steps."""
    options = [*options, "--save_steps", 2, "--save_total_limit", 1]
    run(*ours, *script(name, "whole", *options)).ok()
    command, out = [*ours, "--resume", *script(name, "out", *options)], tmp_path / "out"

    stopped = run(*command, fault=stop_in(3))
    assert stopped.status == STOPPED, stopped.output
    assert record(out)["status"] == "stopped"
    assert run(*command, fault=kill_while_saving(4)).status == 1
    assert sorted(each.name for each in out.glob("checkpoint-*")) == [
        "checkpoint-3",
        "checkpoint-4",
    ]
    assert "checkpoint-3" in run(*command).ok().output

    assert losses(out) == losses(tmp_path / "whole") and len(losses(out)) == 7
    torch.testing.assert_close(weights(out), weights(tmp_path / "whole"), atol=0, rtol=0)
    assert record(out)["status"] == "succeeded"


@pytest.mark.full
def test_qlora_with_its_codes_sharded_resumes(script, tmp_path):
    options = [*QLORA, "--bnb_4bit_quant_storage", "float32", "--save_steps", 4]
    run(*(command := [*FP32, "--resume", *script("sft", "out", *options)])).ok()
    unbroken, out = losses(tmp_path / "out"), tmp_path / "out"
    shutil.rmtree(out / "checkpoint-7")
    assert "checkpoint-4" in run(*command).ok().output and losses(out) == unbroken
    assert record(out)["observed"]["ignored_modules"] == []


@pytest.mark.full
def test_a_reference_model_that_moves_is_restored(script, tmp_path):
    options = ["--sync_ref_model", "--ref_model_sync_steps", 1, "--max_steps", 4, "--save_steps", 2]
    words, out = script("dpo", "out", *options), tmp_path / "out"
    run(*FP32, *words).ok()
    unbroken = losses(out)
    shutil.rmtree(out / "checkpoint-4")
    output = run("--profile", "fsdp1", "--mixed_precision", "no", "--resume", *words).ok().output
    assert "checkpoint-2" in output and losses(out) == approx(unbroken, abs=1e-5)


@pytest.mark.full
def test_kto_stops_and_resumes(script, tmp_path):
    run(*FP32, *script("kto", "whole")).ok()
    command = [*FP32, "--resume", *script("kto", "out")]
    assert run(*command, fault=stop_in(3)).status == STOPPED
    run(*command).ok()
    assert losses(tmp_path / "out") == losses(tmp_path / "whole")


@pytest.mark.full
def test_grpo_stops_and_resumes_with_its_second_models_sharded(script, tmp_path):
    config = tiny.config(num_hidden_layers=3, num_labels=1, pad_token_id=0)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path / "judge")
    tiny.tokenizer().save_pretrained(tmp_path / "judge")
    options = ["--reward_model_name_or_path", tmp_path / "judge", "--beta", 0.1, "--max_steps", 4]
    options += ["--num_generations", 2, "--max_completion_length", 4]
    run(*FP32, *script("grpo", "whole", *options)).ok()
    command, out = [*FP32, "--resume", *script("grpo", "out", *options)], tmp_path / "out"
    assert run(*command, fault=stop_in(2)).status == STOPPED

    refused = run(*command, ranks=1)
    assert refused.status == 2 and "batch-differs" in refused.output
    run(*command).ok()
    assert losses(out) == losses(tmp_path / "whole") and all(metrics(out, "grad_norm"))
    shares = [each["parameter_share"] for each in record(out)["second_models"]]
    assert shares == approx([0.5, 0.5], abs=0.03)


def test_a_teacher_is_sharded(script, deep_model, tmp_path):
    options = ["--teacher_model_name_or_path", deep_model, "--max_completion_length", 4]
    run(*FP32, *script("distillation", "out", *options, "--max_steps", 2)).ok()
    assert len(losses(tmp_path / "out")) == 2
    (teacher,) = record(tmp_path / "out")["second_models"]
    assert teacher["parameter_share"] == approx(0.5, abs=0.03)


@pytest.mark.full
def test_two_ranks_go_on_as_four_under_a_hybrid(script, model, tmp_path):
    words = {key: script("sft", key, "--model_name_or_path", model) for key in ("whole", "out")}
    run(*FP32, *words["whole"]).ok()
    assert run(*FP32, *words["out"], fault=stop_in(3)).status == STOPPED
    hybrid = ["--profile", "hybrid_shard", "--mixed_precision", "no", "--resume"]
    output = run(*hybrid, *words["out"], ranks=4).ok().output
    assert "gradient_accumulation_steps: 2 -> 1" in output
    assert record(tmp_path / "out")["observed"]["mesh"] == [2, 2]
    assert losses(tmp_path / "out") == approx(losses(tmp_path / "whole"), abs=1e-4)


@pytest.mark.full
def test_dpo_has_the_same_losses_on_fsdp1_and_a_verdict_for_its_reference(script, tmp_path):
    for version in ("1", "2"):
        ours = ["--profile", "fsdp1", "--mixed_precision", "no"] if version == "1" else FP32
        output = run(*ours, *script("dpo", version, "--max_steps", 3)).ok().output
        assert output.count("CPU ranks: verified") == 2
        found = record(tmp_path / version)
        (reference,) = found["second_models"]
        assert reference["parameter_share"] == approx(0.5, abs=0.03)
        assert reference["units"] == found["observed"]["units"] and len(reference["units"]) > 2
    assert losses(tmp_path / "1") == approx(losses(tmp_path / "2"), abs=1e-5)


@pytest.mark.full
def test_dpo_with_lora_and_gradient_checkpointing_on_fsdp1(script, tmp_path):
    ours = ["--profile", "fsdp1", "--fsdp_forward_prefetch", "true"]
    ours += ["--fsdp_state_dict_type", "SHARDED_STATE_DICT", "--mixed_precision", "no"]
    options = [*LORA, "--max_steps", 3, "--gradient_checkpointing", "true"]
    run(*ours, *script("dpo", "1", *options)).ok()
    run(*FP32, *script("dpo", "2", *options, "--gradient_checkpointing", "false")).ok()
    assert losses(tmp_path / "1") == approx(losses(tmp_path / "2"), abs=1e-5)
    assert metrics(tmp_path / "1", "grad_norm") == approx(
        metrics(tmp_path / "2", "grad_norm"), rel=1e-4
    )
