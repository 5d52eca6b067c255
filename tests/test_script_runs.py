"""What a Trainer script gets under `launcher run`: stops, sound checkpoints and a run folder."""

import json
import multiprocessing
import os
import resource
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import tiny
import torch
from planting import Send
from processes import ROOT, launcher, metrics, python, record, until
from pytest import approx
from safetensors.torch import load_file
from scripting import At, kill_while_saving, losses, run, stop_in, stop_now

pytestmark = pytest.mark.ranks

SCRIPT = Path(__file__).parent / "scripts/plain.py"
FSDP2 = ["--use_fsdp", "--fsdp_state_dict_type", "SHARDED_STATE_DICT"]
GATHERED = ["--use_fsdp", "--fsdp_state_dict_type", "FULL_STATE_DICT"]
FSDP1 = ["--fsdp_version", 1]


@pytest.fixture(scope="module")
def script(model):
    """Eight rows a step on two ranks, and five steps an epoch."""
    words = [SCRIPT, "--model", model, "--max_steps", 7, "--logging_steps", 1]
    words += ["--per_device_train_batch_size", 2, "--gradient_accumulation_steps", 2]
    return lambda out, *more: [*words, "--learning_rate", 0.003, "--output_dir", out, *more]


@pytest.fixture(scope="module")
def whole(script, tmp_path_factory):
    """Gathered, with checkpoints of steps 2, 4, 6 and 7."""
    out = tmp_path_factory.mktemp("whole")
    run(*GATHERED, *script(out, "--save_steps", 2, "--wants_it_empty")).ok()
    return out


@pytest.fixture
def cut_off(whole, tmp_path):
    """With checkpoints of steps 2 and 4."""
    out = shutil.copytree(whole, tmp_path / "out")
    for step in (6, 7):
        shutil.rmtree(out / f"checkpoint-{step}")
    return out


def steps(out):
    return sorted(int(name) for p in out.glob("checkpoint-*") if (name := p.name[11:]).isdigit())


def logged(out, step=7):
    state = json.loads((out / f"checkpoint-{step}/trainer_state.json").read_text())
    return [row["loss"] for row in state["log_history"] if "loss" in row]


def test_the_output_dir_is_a_run_folder(whole):
    assert losses(whole) == logged(whole) and metrics(whole, "step") == [*range(1, 8)]
    assert record(whole)["status"] == "succeeded"
    assert sorted(each.name for each in whole.glob("logs/*")) == ["rank-0.log", "rank-1.log"]
    launcher("plot", whole, "--output", whole.parent / "plot.png").ok()


def test_a_stop_at_an_epochs_end_saves_and_the_scripts_handler_runs(script, whole, tmp_path):
    words = script(tmp_path, "--handler", "--save_strategy", "no", "--save_only_model")
    stopped = run(*GATHERED, *words, fault=stop_in(5, signal.SIGTERM))
    assert stopped.status == 128 + signal.SIGTERM, stopped.output
    assert stopped.output.count("the script's own handler") == 2 and steps(tmp_path) == [5]
    run(*GATHERED, "--resume", *words).ok()
    assert losses(tmp_path) == losses(whole)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (FSDP2, [*GATHERED, *FSDP1]),
        ([*FSDP2, *FSDP1], GATHERED),
        ([*GATHERED, *FSDP1], FSDP2),
    ],
    ids=["sharded-2-to-1", "sharded-1-to-2", "gathered-1-to-2"],
)
def test_a_checkpoint_loads_under_other_settings(script, whole, tmp_path, before, after):
    assert run(*before, *script(tmp_path), fault=stop_in(3)).status == 128 + signal.SIGUSR1
    run(*after, "--resume", *script(tmp_path)).ok()
    assert losses(tmp_path) == approx(losses(whole), abs=1e-5)


@pytest.mark.parametrize("form", [FSDP2, GATHERED], ids=["sharded", "gathered"])
def test_flat_parameters_resume(script, whole, tmp_path, form):
    ours = [*form, *FSDP1, "--fsdp_use_orig_params", "false", "--max_restarts", 1]
    run(*ours, *script(tmp_path, "--save_steps", 2), fault=kill_while_saving(4)).ok()
    assert losses(tmp_path) == approx(losses(whole), abs=1e-5)


def test_a_model_that_is_saved_under_other_names_resumes(script, tmp_path):
    words = ["--model", tiny.save(tmp_path / "moe", "mixtral", num_hidden_layers=1)]
    run(*GATHERED, *script(out := tmp_path / "out", *words, "--save_steps", 4)).ok()
    unbroken = losses(out)
    run(*GATHERED, *script(out, *words, "--resume_from_checkpoint", out / "checkpoint-4")).ok()
    assert losses(out) == unbroken


def test_a_damaged_checkpoint_is_passed_over_and_only_damaged_ones_are_refused(
    script, whole, cut_off
):
    def flip_a_byte(step):
        content = bytearray((path := cut_off / f"checkpoint-{step}/optimizer.pt").read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)

    flip_a_byte(4), flip_a_byte(2)
    before = record(cut_off)
    refused = run(*GATHERED, "--resume", *script(cut_off))
    assert refused.status == 2 and "damaged-checkpoint" in refused.output
    assert record(cut_off) == before and steps(cut_off) == [2, 4]

    flip_a_byte(2)
    output = run(*GATHERED, "--resume", *script(cut_off)).ok().output
    assert "checkpoint-4 is damaged" in output and "checkpoint-2" in output
    assert losses(cut_off) == losses(whole)


def test_the_checkpoint_that_the_script_names_wins(script, whole, cut_off):
    named = ["--resume_from_checkpoint", cut_off / "checkpoint-2"]
    output = run(*GATHERED, "--resume", *script(cut_off, *named)).ok().output
    assert f"continuing from {cut_off / 'checkpoint-2'}" in output
    assert losses(cut_off) == losses(whole)


def test_without_the_flag_it_starts_over_and_a_resume_follows_that_start(script, whole, cut_off):
    stopped = run(*GATHERED, *script(cut_off), fault=stop_in(1))
    assert "continuing from" not in stopped.output and steps(cut_off) == [1, 2, 4]
    assert "checkpoint-1" in run(*GATHERED, "--resume", *script(cut_off)).ok().output
    assert losses(cut_off) == losses(whole)


def test_a_finished_run_takes_no_more_steps(script, whole, tmp_path):
    out = shutil.copytree(whole, tmp_path / "out")
    run(*GATHERED, "--resume", *script(out)).ok()
    assert losses(out) == losses(whole)
    torch.testing.assert_close(*(load_file(f / "model.safetensors") for f in (out, whole)))


def test_an_optimizer_of_the_scripts_own_keeps_its_state_and_its_betas(script, tmp_path):
    ours = [*FSDP2, *FSDP1, "--resume"]
    run(*ours, *script(tmp_path, "--cycle", "--save_steps", 4)).ok()
    unbroken = losses(tmp_path)
    shutil.rmtree(tmp_path / "checkpoint-7")
    assert "continuing from" in run(*ours, *script(tmp_path, "--cycle")).ok().output
    assert losses(tmp_path) == unbroken


def test_early_stopping_keeps_its_count_and_its_end(script, tmp_path):
    words = [
        "--patience",
        3,
        "--eval_strategy",
        "steps",
        "--eval_steps",
        1,
        "--save_strategy",
        "no",
    ]
    words += ["--metric_for_best_model", "loss", "--learning_rate", 0]
    command = [*FSDP2, "--resume", *script(tmp_path, *words)]
    assert run(*command, fault=stop_in(3)).status == 128 + signal.SIGUSR1
    for _ in range(2):
        run(*command).ok()
        assert len(losses(tmp_path)) == 4 and steps(tmp_path) == [3, 4]


def test_a_callbacks_copy_has_a_slow_ranks_file_and_can_be_resumed(script, whole, tmp_path):
    words = ["--save_steps", 4, "--backup", backup := tmp_path / "backup"]
    slow = At(4, partial(time.sleep, 0.5), "_save_rng_state")
    run(*GATHERED, *script(tmp_path / "out", *words), fault=slow).ok()
    shutil.rmtree(backup / "checkpoint-7")
    output = run(*GATHERED, "--resume", *script(backup)).ok().output
    assert "continuing from" in output and "not-restored" not in output
    assert losses(backup) == losses(whole)[4:]


def test_a_ranks_missing_random_state_is_told_and_keeps_the_batch(script, whole, cut_off):
    for name in ("manifest.json", "rng_state_1.pth"):
        (cut_off / "checkpoint-4" / name).unlink()
    output = run(*GATHERED, "--resume", *script(cut_off)).ok().output
    assert "checkpoint-4 has the random state of 1 of 2 ranks" in output
    assert losses(cut_off) == losses(whole)


def test_saves_of_weights_alone_never_push_out_the_last_whole_one(script, whole, cut_off):
    words = ["--save_only_model", "--save_steps", 1, "--save_total_limit", 1]
    command = [*GATHERED, "--resume", *script(cut_off, *words)]
    assert run(*command, fault=At(6, _raise)).status == 1 and steps(cut_off) == [4, 6]
    assert "checkpoint-4" in run(*command).ok().output and losses(cut_off) == losses(whole)


def test_the_clock_saves(script, tmp_path):
    words = script(tmp_path, "--save_strategy", "no", "--max_steps", 3)
    run(*FSDP2, "--save_minutes", 1e-9, *words).ok()
    assert len(losses(tmp_path)) == 3 and steps(tmp_path) == [1, 2, 3]


def test_a_batch_that_cannot_be_kept_is_refused(script, cut_off):
    refused = run(*GATHERED, "--resume", *script(cut_off), ranks=3)
    assert refused.status == 2 and "took 8 rows a step" in refused.output


def test_stock_trainer_resumes_from_ours_and_we_from_its(script, whole, cut_off):
    alone = ["--use_cpu", "--gradient_accumulation_steps", 4, "--save_steps", 2]
    alone += ["--resume_from_checkpoint", cut_off / "checkpoint-2"]
    stock = cut_off.with_name("stock")
    python(*script(stock, *alone)).ok()
    assert logged(stock) == approx(losses(whole), abs=1e-5)

    shutil.rmtree(stock / "checkpoint-7")
    os.truncate(stock / "checkpoint-6/optimizer.pt", 1000)
    output = run(*FSDP2, "--resume", *script(stock)).ok().output
    assert "checkpoint-4 is stock Trainer's" in output and "checkpoint-6 is damaged" in output
    assert losses(stock) == approx(losses(whole)[4:], abs=1e-5)


def _raise():
    raise ValueError("a planted fault")


def test_a_failure_is_told_once_and_recorded(script, tmp_path):
    failed = run(*FSDP2, *script(tmp_path), fault=At(2, _raise))
    assert failed.status == 1 and failed.output.count("error[") == 1
    assert "rank 1" in failed.output.partition("error[")[2]
    found = record(tmp_path)
    assert (found["status"], found["failure_rank"]) == ("failed", 1)
    assert "a planted fault" in found["failure"] + (tmp_path / "logs/rank-1.log").read_text()


def _fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))


@pytest.mark.parametrize("form", [FSDP2, GATHERED], ids=["sharded", "gathered"])
def test_a_full_disk_is_named(script, tmp_path, form):
    failed = run(*form, *script(tmp_path, "--save_steps", 2), fault=At(3, _fill_the_disk, rank=0))
    assert failed.status == 1 and "File too large" in failed.output.partition("error[")[2]
    assert (tmp_path / "checkpoint-2/manifest.json").exists()


def _end_a_fork():
    (child := multiprocessing.get_context("fork").Process(target=_sleep)).start()
    time.sleep(0.2)
    child.terminate()
    child.join(10)
    assert child.exitcode == -signal.SIGTERM


def test_a_script_can_still_end_its_own_children(script, tmp_path):
    run(*FSDP2, *script(tmp_path, "--max_steps", 2), fault=At(1, _end_a_fork)).ok()


def _sleep():
    time.sleep(600)


def test_a_hang_ends_the_job_and_names_the_rank(script, tmp_path):
    failed = run(*FSDP2, "--hang_timeout", 6, *script(tmp_path), fault=At(2, _sleep))
    assert failed.status == 1 and "_sleep" in failed.output, failed.output
    assert (record(tmp_path)["status"], record(tmp_path)["failure_rank"]) == ("failed", 1)


class _KillTheLauncher:
    def __init__(self, note):
        self.note = note

    def __call__(self):
        self.note.write_text(
            json.dumps([each.pid for each in psutil.Process().parent().children()])
        )
        Send(signal.SIGKILL)()
        _sleep()


def test_no_rank_outlives_the_launcher(script, tmp_path):
    run(*FSDP2, *script(tmp_path / "out"), fault=At(2, _KillTheLauncher(tmp_path / "ranks")))
    ranks = json.loads((tmp_path / "ranks").read_text())
    assert len(ranks) >= 2

    def living():
        return [
            p
            for p in psutil.process_iter(["status"])
            if p.pid in ranks and p.info["status"] != "zombie"
        ]

    until(lambda: not living(), 20)


@pytest.mark.parametrize("version", [1, 2])
def test_an_evaluation_before_training_changes_nothing(script, whole, tmp_path, version):
    run(*GATHERED, "--fsdp_version", version, *script(tmp_path, "--evaluate_first")).ok()
    assert losses(tmp_path) == approx(losses(whole), abs=1e-5)


def test_a_grown_tied_vocabulary_trains_beside_an_adapter(script, tmp_path):
    run(*script(plain := tmp_path / "plain", "--grow")).ok()
    ours = [*FSDP2, "--fsdp_cpu_ram_efficient_loading", "true", "--max_restarts", 1]
    words = script(tmp_path / "out", "--grow", "--save_steps", 2)
    run(*ours, *words, fault=kill_while_saving(4)).ok()
    assert losses(tmp_path / "out") == approx(metrics(plain, "loss"), abs=1e-5)
    adapters = (load_file(each / "adapter_model.safetensors") for each in (plain, tmp_path / "out"))
    torch.testing.assert_close(*adapters, atol=1e-4, rtol=0)


@pytest.mark.parametrize("key", ["parallelism_config_tp_size", "parallelism_config_cp_size"])
def test_trainer_refuses_to_split_layers_or_rows(script, tmp_path, key):
    refused = run(*FSDP2, f"--{key}", 2, *script(tmp_path))
    assert refused.status == 2 and f"{key}: 2" in refused.output


def test_a_hand_written_loop_stops_and_resumes(tmp_path):
    words = ["--profile", "full_shard", ROOT / "examples/accelerate_loop.py"]
    run(*words, tmp_path / "whole").ok()
    stopped = run(*words, tmp_path / "out", fault=_StopTheLoop())
    assert stopped.status == 128 + signal.SIGUSR1 and len(losses(tmp_path / "out")) == 11
    assert "continuing from" in run(*words, tmp_path / "out").ok().output
    assert losses(tmp_path / "out") == losses(tmp_path / "whole")


class _StopTheLoop:
    def __call__(self):
        step, calls = torch.optim.AdamW.step, []

        def planted(*arguments):
            calls.append(None)
            if len(calls) == 11 and os.environ["RANK"] == "0":
                stop_now()
            return step(*arguments)

        torch.optim.AdamW.step = planted
