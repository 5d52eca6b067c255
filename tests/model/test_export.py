"""The saved model is the trained one, and works wherever its source did."""

import errno
import json
import os
import resource
import shutil
import warnings
from contextlib import contextmanager

import pytest
import tiny
import torch
from audits import jsonl, turns
from peft import PeftModel
from processes import metrics, record
from pytest import approx
from safetensors.torch import load_file, save_file
from selection import sampled
from training import attempt, load, mean_loss, train

from launcher.cli import main
from launcher.diagnostics import LauncherError
from launcher.model.save import write_like_the_source
from launcher.model.source import find_model, weight_files
from launcher.model.state_dict_adapter import Layout

FAMILIES = "llama mistral qwen2 qwen3 gemma2 gpt2 gpt_neox opt phi3 olmo2 mixtral qwen3_moe lfm2 glm4_moe qwen3_next qwen3_5 gemma3"
ENGINES = [{}, {"fsdp_version": 1}, {"fsdp_version": 2}]
TWO_STEPS = {"max_steps": 2, "batch_size": 2, "learning_rate": 0.01}


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return tiny.write_pairs(tmp_path_factory.mktemp("few") / "few.jsonl", 4)


def source_of(tmp_path, family="llama", **changes):
    source = tiny.save(tmp_path / "source", family, **{"num_hidden_layers": 2} | changes)
    (source / "special_tokens_map.json").write_text('{"eos_token": "<eos>"}')  # no longer written
    return source


def tensors(folder):
    return {
        key: each for path in folder.glob("*.safetensors") for key, each in load_file(path).items()
    }


def export(*words):
    return main(["export", *map(str, words)])


def adapted(base, adapter):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        return PeftModel.from_pretrained(base, adapter)


def changed_from(source, folder):
    """The keys whose bytes differ, after showing that the two folders are alike in all else."""
    ours, theirs = tensors(folder), tensors(source)
    assert {path.name for path in source.iterdir()} <= {path.name for path in folder.iterdir()}
    assert {k: (v.shape, v.dtype) for k, v in ours.items()} == {
        k: (v.shape, v.dtype) for k, v in theirs.items()
    }
    for path in source.glob("*config.json"):
        is_the_same = json.loads((folder / path.name).read_text()) == json.loads(path.read_text())
        assert is_the_same or path.name == "tokenizer_config.json"
    return {key for key in ours if not torch.equal(ours[key], theirs[key])}


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("number", "family"),
    sampled(enumerate(FAMILIES.split()), (0, "llama"), (10, "mixtral"), (16, "gemma3")),
)
def test_the_sources_own_class_gives_the_runs_loss(groups, few, tmp_path, number, family, lora):
    source, run = source_of(tmp_path, family, tie_word_embeddings=number % 2 == 0), tmp_path / "run"
    options = (
        TWO_STEPS | ENGINES[(number + lora) % 3] | {"lora_rank": 2 * lora, "weight_decay": 0.1}
    )
    train(
        groups(2),
        few,
        run,
        model=source,
        eval_data=few,
        save_at_end=not lora and number > 9,
        **options,
    )
    expected, result = approx(metrics(run, "eval_loss")[0], abs=1e-5), run / "model"
    assert mean_loss(load(source), source, few) != expected
    if lora:
        assert mean_loss(adapted(load(source), result), source, few) == expected
        assert export(run, result := tmp_path / "merged", "--merge") == 0
    assert mean_loss(load(result), source, few) == expected
    assert {path.stat().st_mode for path in result.glob("*.*")} == {few.stat().st_mode}
    untrained = ["visual", "vision", "multi_modal", *["norm", "embed", "wte", "lm_head"] * lora]
    assert not [
        key for key in changed_from(source, result) if any(map(key.__contains__, untrained))
    ]
    if (run / "checkpoints").exists():
        assert (
            export(run, tmp_path / "again") == 0
            and changed_from(result, tmp_path / "again") == set()
        )


def test_the_trained_stop_token_joins_the_generation_config(groups, model, tmp_path):
    (chats := tmp_path / "chats.jsonl").write_text(
        jsonl([{"messages": turns(("user", "a"), ("assistant", "b"))}] * 2)
    )
    for lora_rank in (0, 2):
        run = tmp_path / f"run-{lora_rank}"
        train(
            groups(1), chats, run, model=model, batch_size=2, lora_rank=lora_rank, save_at_end=True
        )
        assert (
            export(run, out := tmp_path / f"out-{lora_rank}", *["--merge"] * bool(lora_rank)) == 0
        )
        assert load(out).generation_config.eos_token_id == [0, 2]
        assert json.loads((run / "model/generation_config.json").read_text())["eos_token_id"] == [
            0,
            2,
        ]


@pytest.mark.parametrize("targets", ["embed_tokens,lm_head", "all-linear,lm_head"])
def test_a_merge_unties_what_the_adapter_sets_apart(groups, model, few, tmp_path, capsys, targets):
    options = TWO_STEPS | {"lora_rank": 2, "lora_target_modules": targets, "use_fsdp": True}
    train(groups(2), few, tmp_path / "run", model=model, eval_data=few, **options)
    layers = {key.split(".lora_")[0].split(".")[-1] for key in tensors(tmp_path / "run/model")}
    assert {"lm_head", "q_proj" if "all" in targets else "embed_tokens"} <= layers
    assert (
        export(tmp_path / "run", tmp_path / "merged", "--merge") == 0
        and "no longer tied" in capsys.readouterr().err
    )
    expected = approx(metrics(tmp_path / "run", "eval_loss")[0], abs=1e-5)
    assert mean_loss(adapted(load(model), tmp_path / "run/model"), model, few) == expected
    assert mean_loss(load(tmp_path / "merged"), model, few) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"fsdp_version": 2},
        {"save_dtype": "fp16"},
        {"fsdp_version": 1, "lora_rank": 2, "mixed_precision": "bf16"},
    ],
    ids=str,
)
def test_a_routers_fp32_bias_stays_as_it_is(groups, few, tmp_path, options):
    source, run = source_of(tmp_path, "glm4_moe", dtype=torch.bfloat16), tmp_path / "run"
    stored = tensors(source)
    (bias,) = [key for key in stored if "correction_bias" in key]
    stored[bias] = torch.tensor([0.1, 0.1001, 0.1002, 0.1003])
    save_file(stored, source / "model.safetensors", {"format": "pt"})
    if "lora_rank" in options:
        refusal = attempt(groups(2), few, run, model=source, **TWO_STEPS, **options)
        assert "fsdp_version: 1 cannot train an adapter on" in str(refusal)
        options = options | {"lora_target_modules": "q_proj,o_proj"}
    train(groups(2), few, run, model=source, **TWO_STEPS, **options)
    result = run / "model"
    if "lora_rank" in options:
        assert export(run, result := tmp_path / "merged", "--merge") == 0
    assert torch.equal(tensors(result)[bias], stored[bias])
    if "save_dtype" in options:
        assert load(result).dtype is torch.float16
    else:
        assert changed_from(source, result)


def test_experts_are_targets_as_in_peft(groups, few, tmp_path):
    source = source_of(tmp_path, "qwen3_moe")
    options = TWO_STEPS | {"model": source, "lora_rank": 2}
    refusal = attempt(groups(1), few, tmp_path / "run", lora_target_modules="gate_proj", **options)
    assert "without also targeting up_proj" in str(refusal)
    train(groups(1), few, tmp_path / "run", lora_target_modules="gate_proj,up_proj", **options)
    assert all(".experts." in key for key in tensors(tmp_path / "run/model"))


@pytest.mark.parametrize("stored_as", ["shards", "pickle", "bare-names"])
def test_other_ways_to_store_a_model_are_followed(groups, few, tmp_path, stored_as):
    source = source_of(tmp_path, "gpt2")
    stored = tensors(source) | {"an.unused.tensor": torch.arange(3)}
    (source / "model.safetensors").unlink()
    if stored_as == "shards":
        tiny.model("gpt2", num_hidden_layers=2).save_pretrained(source, max_shard_size="50KB")
        stored = tensors(source)
    elif stored_as == "pickle":
        torch.save(
            stored := stored | {"lm_head.weight": stored["transformer.wte.weight"]},
            source / "pytorch_model.bin",
        )
    else:
        stored = {key.removeprefix("transformer."): each for key, each in stored.items()}
        save_file(stored, source / "model.safetensors", {"format": "pt"})
    train(groups(2), few, tmp_path / "run", model=source, use_fsdp=True, eval_data=few, **TWO_STEPS)
    assert tensors(result := tmp_path / "run/model").keys() == stored.keys()
    assert [mean_loss(load(result), source, few)] == approx(
        metrics(tmp_path / "run", "eval_loss"), abs=1e-5
    )


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_weights_that_are_not_finite_are_no_success(groups, model, few, tmp_path, lora_rank):
    options = {"max_steps": 1, "learning_rate": 1e30, "save_dtype": "fp16", "lora_rank": lora_rank}
    failure = attempt(groups(2), few, tmp_path, model=model, use_fsdp=True, batch_size=2, **options)
    assert failure.exit_status == 1 and "would not be finite in float16" in str(failure)
    assert record(tmp_path)["failure_code"] == "not-finite" and not (tmp_path / "model").exists()


def test_a_bad_source_or_a_linked_model_folder_is_refused_with_the_old_run_whole(
    groups, few, tmp_path
):
    source, run = source_of(tmp_path), tmp_path / "run"
    losses = train(groups(1), few, run, model=source, **TWO_STEPS)
    again = {"model": source, "overwrite_output_dir": True}
    (run / "model").rename(tmp_path / "elsewhere")
    (run / "model").symlink_to(tmp_path / "elsewhere")
    assert "model is a link" in str(attempt(groups(1), few, run, **again))
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"vocab_size": 300}))
    assert "embed_tokens.weight as [261, 32]" in str(attempt(groups(1), few, run, **again))
    os.truncate(source / "model.safetensors", 9999)
    assert f"cannot read {source / 'model.safetensors'}" in str(
        attempt(groups(1), few, run, **again)
    )
    assert metrics(run, "loss") == losses and tensors(run / "model")


@contextmanager
def _files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_an_export_that_cannot_be_written_says_so_in_a_line(
    groups, few, tmp_path, capsys, monkeypatch
):
    source, run = source_of(tmp_path), tmp_path / "run"
    train(groups(1), few, run, model=source, save_at_end=True, **TWO_STEPS)
    (tmp_path / "link").symlink_to(tmp_path / "nowhere")

    def refusal(out):
        assert export(run, out) in (1, 2) and not list(tmp_path.glob("*out*"))
        return capsys.readouterr().err.splitlines()[0]

    assert "is a link" in refusal(tmp_path / "link")
    assert "cannot write /proc/out" in refusal("/proc/out")  # read-only even for root
    with _files_of_at_most(50_000):
        assert "File too large" in refusal(tmp_path / "out")
    with monkeypatch.context() as patched:
        patched.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 0, 9))
        assert "no space is left" in refusal(tmp_path / "out")

    synced = []
    monkeypatch.setattr("launcher.runs.files.sync", synced.append)
    shutil.rmtree(source)
    assert export(run, tmp_path / "out") == 0 and "no-source" in capsys.readouterr().err
    assert changed_from(run / "model", tmp_path / "out") == set()
    assert {path.name for path in (tmp_path / "out").iterdir()} < {path.name for path in synced}


def test_a_full_disk_during_a_download_is_the_cause_given(model, monkeypatch):
    def download(*_, **__):
        raise OSError("not found") from OSError(errno.ENOSPC, "No space left on device")

    stored = find_model(str(model))
    monkeypatch.setattr("launcher.model.source.cached_file", download)
    with pytest.raises(LauncherError, match=r"the weights of .*No space left on device"):
        weight_files(stored)


def test_a_router_beside_an_adapter_is_not_adapted_and_keeps_its_bias(groups, few, tmp_path):
    source, run = source_of(tmp_path, "glm4_moe"), tmp_path / "run"
    options = TWO_STEPS | {"model": source, "lora_rank": 2, "lora_modules_to_save": "gate"}
    assert "both adapted and in" in str(attempt(groups(1), few, run, **options))
    train(groups(1), few, run, lora_target_modules="q_proj", save_dtype="bf16", **options)
    dtypes = {key.rpartition(".")[2]: each.dtype for key, each in tensors(run / "model").items()}
    assert dtypes == {"weight": torch.bfloat16, "e_score_correction_bias": torch.float32}


def test_weights_under_a_wrong_name_are_not_written(model, tmp_path):
    layout = Layout.of(stored := find_model(str(model)), weight_files(stored))
    misnamed = {f"_orig_mod.{key}": each for key, each in tensors(model).items()}
    with pytest.raises(LauncherError, match="its class has no _orig_mod"):
        write_like_the_source(tmp_path, misnamed, layout, None)
