"""What keeps a script's run from a wrong result or lost work: loops on ranks, and the parts."""

import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from processes import metrics, record
from pytest import approx
from torch import nn
from transformers import AutoModelForCausalLM

import launcher
from launcher.diagnostics import LauncherError
from launcher.runs.checkpoints import Checkpoint, CheckpointStorage
from launcher.runs.files import append_line
from launcher.runs.folder import RunFolder
from launcher.runs.record import RunRecord
from launcher.scripts.folder import EarlierRun, script_session
from launcher.scripts.job import (
    another_model_or_data,
    describe,
    describe_data,
    require_the_same_job,
)
from launcher.scripts.trainer_checkpoints import STATE, TrainerCheckpoint
from launcher.scripts.trainer_resume import choose


def loop(out, device, options):
    """Saves each step twice. Returns the error's code and text, or the learning rate in use."""
    given = SimpleNamespace(
        **{"steps": 4, "lr": 0.01, "precision": "no", "bad_from": 99, "factor": 1, "words": []}
        | {"scheduled": False, "saves": None}
        | options
    )
    accelerator = launcher.accelerator(
        "full_shard",
        device=device,
        mixed_precision=given.precision,
        fsdp_transformer_layer_cls_to_wrap="Linear",
    )
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), given.lr))
    assert accelerator.verdicts[-1].observed.parameter_share == approx(0.5)
    parts = {"model": model, "optimizer": optimizer, "save_total_limit": 1}
    if given.scheduled:
        parts["schedule"] = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    try:
        with (
            patch.object(sys, "argv", ["loop.py", *given.words]),
            launcher.resumable(accelerator, out, **parts) as run,
        ):
            for step in range(run.restore() + 1, given.steps + 1):
                loss = model(torch.ones(2, 4, device=accelerator.device)).float().square().mean()
                accelerator.backward(loss * (given.factor if step >= given.bad_from else 1))
                optimizer.step()
                optimizer.zero_grad()
                run.should_stop()
                run.log(step, loss=loss.item())
                for number in (step, step) if given.saves is None else given.saves:
                    run.save(number)
    except LauncherError as raised:
        return f"{raised.diagnostics[0].code}: {raised}"
    return optimizer.param_groups[0]["lr"]


@pytest.fixture
def run_loop(groups, tmp_path):
    def run(**options):
        first, second = groups(2).run(loop, tmp_path, groups(2).device, options)
        assert first == second
        return first

    return run


def saved(out):
    return {
        each.step: each.damage()
        for each in CheckpointStorage(out / "checkpoints", Checkpoint).list()
    }


def test_saving_a_step_twice_is_harmless_and_a_new_rate_is_applied(run_loop, tmp_path):
    assert run_loop() == 0.01 and saved(tmp_path) == {4: None}
    assert run_loop(steps=5, lr=0.5) == 0.5 and saved(tmp_path) == {5: None}
    assert os.listdir(tmp_path / "checkpoints") == ["step-5"]  # noqa: PTH208
    assert metrics(tmp_path, "step") == [1, 2, 3, 4, 5]


def test_a_new_rate_that_a_loops_schedule_would_undo_is_refused(run_loop):
    run_loop(scheduled=True)
    assert run_loop(scheduled=True, steps=5, lr=0.5).startswith("other-job: lr")


def test_a_save_that_a_resume_would_pass_over_is_refused(run_loop, tmp_path):
    assert run_loop(saves=[2, 1]).startswith("cannot-work: save(1)")


def test_a_loop_whose_weights_turn_nan_fails_and_keeps_its_checkpoint(run_loop, tmp_path):
    assert run_loop(bad_from=3, factor=torch.nan).startswith("not-finite: the weight 0.weight")
    assert record(tmp_path)["failure_code"] == "not-finite"
    assert run_loop() == 0.01 and metrics(tmp_path, "step") == [1, 2, 3, 4]
    assert None not in metrics(tmp_path, "loss") and record(tmp_path)["status"] == "succeeded"


def test_a_loop_that_learns_nothing_in_fp16_fails_and_so_does_its_resume(run_loop, tmp_path):
    for _ in range(2):
        assert "no weight has moved" in run_loop(precision="fp16", bad_from=1, factor=1e30)
    assert metrics(tmp_path, "skipped") == [True] * 4 and record(tmp_path)["status"] == "failed"


def test_overflows_that_no_loss_scale_cures_end_the_loop(run_loop, tmp_path):
    said = run_loop(precision="fp16", steps=99, bad_from=9, factor=1e30, saves=[])
    assert said.startswith("not-finite: the gradients") and len(metrics(tmp_path)) < 40


def test_a_finished_loop_refuses_other_arguments_and_stays_finished(run_loop, tmp_path):
    run_loop(words=["--width", "4"])
    assert run_loop(words=["--width=4"]) == 0.01
    before = record(tmp_path)
    assert "--width: 4 -> 8" in run_loop(words=["--width", "8"])
    assert record(tmp_path) == before and before["status"] == "succeeded"


def test_a_finished_loop_without_checkpoints_is_moved_aside(run_loop, tmp_path):
    run_loop(saves=[])
    before = metrics(tmp_path)
    run_loop(saves=[], steps=2)
    assert metrics(tmp_path / "branches/1") == before and len(metrics(tmp_path)) == 2


def write(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def files(root):
    return {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize("is_the_source", [False, True])
def test_an_earlier_run_moves_aside_and_the_users_files_stay(tmp_path, is_the_source):
    results = {"checkpoint-2/optimizer.pt", "model.safetensors"}
    beside = {"config.json", "final/adapter_model.safetensors"}
    write(tmp_path, *results, *beside, "data.txt", "cache/rows.arrow")
    os.utime(tmp_path / "data.txt", (0, 0))
    source = tmp_path if is_the_source else None
    earlier = EarlierRun(tmp_path, RunFolder(tmp_path), source, time.time() + 1)
    earlier.set_aside([tmp_path / "checkpoint-2"])
    assert files(tmp_path / "branches/1") == results | beside
    left = {name for name in files(tmp_path) if not name.startswith("branches")}
    assert left - {"model.safetensors"} == beside | {"data.txt", "cache/rows.arrow"}
    assert ("model.safetensors" in left) == is_the_source


def test_a_model_that_this_start_has_written_is_no_earlier_run(tmp_path):
    write(tmp_path, "model.safetensors")
    EarlierRun(tmp_path, RunFolder(tmp_path), None, time.time() - 5).set_aside([])
    assert files(tmp_path) == {"model.safetensors"}


def test_a_kill_while_a_step_is_saved_again_keeps_the_earlier_save(tmp_path):
    write(tmp_path, f"checkpoint-2/{STATE}", "step-2/manifest.json")
    TrainerCheckpoint(tmp_path / "checkpoint-2").begin()
    write(tmp_path, "checkpoint-2/half.safetensors")
    CheckpointStorage(tmp_path, TrainerCheckpoint).settle_replacements()
    CheckpointStorage(tmp_path, Checkpoint).at(2).make_way()
    CheckpointStorage(tmp_path, Checkpoint).settle_replacements()
    assert files(tmp_path) == {f"checkpoint-2/{STATE}", "step-2/manifest.json"}


def test_a_named_checkpoint_whose_optimizer_trainer_would_drop_is_refused(tmp_path):
    write(tmp_path / "kept", STATE, "model.safetensors", "optimizer.pt", "rng_state.pth")
    with pytest.raises(LauncherError, match=r"lacks scheduler\.pt"):
        choose(tmp_path, tmp_path / "kept", RunRecord(), 0)


@pytest.fixture
def job(monkeypatch, model, tmp_path):
    def described(*words, source=model, lora=None, **config):
        monkeypatch.setattr(sys, "argv", ["train.py", *map(str, words)])
        net = AutoModelForCausalLM.from_pretrained(source, **config)
        net = get_peft_model(net, LoraConfig(r=2, **lora)) if lora else net
        return json.loads(json.dumps(describe(net, tmp_path / "out")))

    return described


def objection(then, now):
    found = another_model_or_data(Path("checkpoint-1"), then, now)
    return found and found.message


def test_a_model_is_known_by_its_weights_its_config_and_its_adapter(job, model, tmp_path):
    moved = tmp_path / "moved"
    AutoModelForCausalLM.from_pretrained(model).save_pretrained(moved)
    assert require_the_same_job(job("--m", model), job("--m", moved, source=moved), 1) == []
    assert not objection(job(), job(attention_dropout=0.5, use_cache=False))
    assert "rms_norm_eps" in objection(job(), job(rms_norm_eps=0.5))
    assert "weights" in objection(
        job(), job(source=tiny.save(tmp_path / "deep", num_hidden_layers=3))
    )
    adapted = job(lora={"lora_alpha": 8})
    assert "lora_alpha: 8 -> 16" in objection(adapted, job(lora={"lora_alpha": 16}))
    assert "names: default -> empty" in objection(adapted, job())


def test_a_manifest_holds_no_secret_and_a_new_one_is_no_change(job):
    def words(secret):
        return "--api_key", secret, f"--data=https://me:{secret}@files.invalid/x"

    assert "s3cr3t" not in json.dumps(job(*words("s3cr3t")))
    assert require_the_same_job(job(*words("s3cr3t")), job(*words("other")), 1) == []


def test_a_value_that_is_left_out_is_a_change_and_a_switch_is_told(job):
    with pytest.raises(LauncherError, match="--block_size: 8 -> unset"):
        require_the_same_job(job("--block_size", 8), job(), 1)
    (told,) = require_the_same_job(job("--overwrite_cache"), job(), 1)
    assert "--overwrite_cache" in told.message


@pytest.mark.parametrize("kind", [list, Dataset.from_list])
def test_data_is_known_by_its_rows(kind):
    rows = [{"input_ids": [index, 1]} for index in range(2000)]
    then = {"data": describe_data(kind(rows))}
    assert not objection(then, {"data": describe_data(kind(rows))})
    assert "digest" in objection(then, {"data": describe_data(kind(rows[::-1]))})
    assert "rows: 2000 -> 1999" in objection(then, {"data": describe_data(kind(rows[1:]))})


@pytest.mark.parametrize("name", ["metrics.jsonl", "run.json"])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_our_files_give_way_once_the_script_writes_one_so_named(tmp_path, name, is_replaced):
    folder = script_session(tmp_path).folder
    folder.update_record(task="run")
    append_line(folder.metrics_path, {"step": 1})
    assert (tmp_path / name).read_text() and files(tmp_path) == {"run.json", "metrics.jsonl"}
    write(tmp_path, "checkpoints/step-1/manifest.json")
    with (tmp_path / ("draft" if is_replaced else name)).open("a") as file:
        file.write("the script's own")
    if is_replaced:
        (tmp_path / "draft").replace(tmp_path / name)
    append_line(folder.metrics_path, {"step": 2})
    assert (tmp_path / name).read_text() == "the script's own"
    resumed = script_session(tmp_path).folder
    assert resumed.path == tmp_path / "launcher" and resumed.record().task == "run"
    assert metrics(resumed.path, "step") == [1, 2] and len(resumed.storage.list()) == 1
