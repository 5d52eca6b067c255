"""What a Trainer script gets under `launcher run`: stops, sound checkpoints and a run folder."""

import json
import multiprocessing
import os
import resource
import shutil
import signal
import time
from functools import partial, partialmethod
from pathlib import Path

import psutil
import pytest
import tiny
import torch
from planting import Send
from processes import ROOT, launcher, metrics, python, record, until
from pytest import approx
from safetensors.torch import load_file, save_file
from scripting import At, kill_while_saving, losses, run, stop_in, stop_now
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import Trainer

from launcher.scripts import runner, supervision
from launcher.scripts.trainer_callbacks import UnsavedEnd

pytestmark = pytest.mark.ranks

SCRIPT = Path(__file__).parents[1] / "support/scripts/plain.py"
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
@pytest.mark.full
def test_a_checkpoint_loads_under_other_settings(script, whole, tmp_path, before, after):
    assert run(*before, *script(tmp_path), fault=stop_in(3)).status == 128 + signal.SIGUSR1
    run(*after, "--resume", *script(tmp_path)).ok()
    assert losses(tmp_path) == approx(losses(whole), abs=1e-5)


@pytest.mark.parametrize("form", [FSDP2, GATHERED], ids=["sharded", "gathered"])
@pytest.mark.full
def test_flat_parameters_resume(script, whole, tmp_path, form):
    ours = [*form, *FSDP1, "--fsdp_use_orig_params", "false", "--max_restarts", 1]
    run(*ours, *script(tmp_path, "--save_steps", 2), fault=kill_while_saving(4)).ok()
    assert losses(tmp_path) == approx(losses(whole), abs=1e-5)


@pytest.mark.full
def test_a_model_that_is_saved_under_other_names_resumes(script, tmp_path):
    words = ["--model", tiny.save(tmp_path / "moe", "mixtral", num_hidden_layers=1)]
    run(*GATHERED, *script(out := tmp_path / "out", *words, "--save_steps", 4)).ok()
    unbroken = losses(out)
    run(*GATHERED, *script(out, *words, "--resume_from_checkpoint", out / "checkpoint-4")).ok()
    assert losses(out) == unbroken


@pytest.mark.full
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


@pytest.mark.full
def test_the_checkpoint_that_the_script_names_wins(script, whole, cut_off):
    named = ["--resume_from_checkpoint", cut_off / "checkpoint-2"]
    output = run(*GATHERED, "--resume", *script(cut_off, *named)).ok().output
    assert f"continuing from {cut_off / 'checkpoint-2'}" in output
    assert steps(cut_off / "branches/1") == [4] and metrics(cut_off / "branches/1") == metrics(
        whole
    )
    assert losses(cut_off) == losses(whole)


@pytest.mark.full
def test_without_the_flag_it_starts_over_and_a_resume_follows_that_start(script, whole, cut_off):
    stopped = run(*GATHERED, *script(cut_off), fault=stop_in(1))
    assert "continuing from" not in stopped.output and steps(cut_off) == [1]
    aside = cut_off / "branches/1"
    assert steps(aside) == [2, 4] and str(aside) in stopped.output
    assert metrics(aside) == metrics(whole) and record(aside) == record(whole)
    for name in ("model.safetensors", "config.json", "logs/rank-1.log"):
        assert (aside / name).read_bytes() == (whole / name).read_bytes()
    assert not (cut_off / "model.safetensors").exists() and len(metrics(cut_off)) == 1
    assert "checkpoint-1" in run(*GATHERED, "--resume", *script(cut_off)).ok().output
    assert losses(cut_off) == losses(whole)


@pytest.mark.full
def test_a_finished_run_takes_no_more_steps(script, whole, tmp_path):
    out = shutil.copytree(whole, tmp_path / "out")
    run(*GATHERED, "--resume", *script(out)).ok()
    assert losses(out) == losses(whole)
    torch.testing.assert_close(*(load_file(f / "model.safetensors") for f in (out, whole)))


@pytest.mark.full
def test_a_finished_run_refuses_other_arguments_by_name(script, whole, tmp_path):
    out = shutil.copytree(whole, tmp_path / "out")
    other = ["--learning_rate", 0.1, "--seed", 1, "--patience", 0, "--logging_steps", 2]
    refused = run(*GATHERED, "--resume", *script(out, *other))
    told = refused.output.partition("error[other-job]")[2]
    assert refused.status == 2 and "logging_steps" not in told, refused.output
    for change in ("learning_rate: 0.003 -> 0.1", "seed: 42 -> 1", "--patience: unset -> 0"):
        assert change in told
    assert record(out) == record(whole) and metrics(out) == metrics(whole)


@pytest.mark.full
def test_more_steps_go_on_at_the_longer_schedules_rate(script, whole, tmp_path):
    out = shutil.copytree(whole, tmp_path / "out")
    run(*GATHERED, "--resume", *script(out, "--max_steps", 8)).ok()
    assert losses(out)[:7] == losses(whole)
    assert metrics(out, "learning_rate")[7:] == approx([0.003 / 8])


@pytest.mark.full
def test_a_resume_refuses_another_model_of_the_same_shape(script, model, cut_off, tmp_path):
    weights = load_file(Path(model, "model.safetensors"))
    other = shutil.copytree(model, tmp_path / "other")
    save_file({key: each * 2 for key, each in weights.items()}, other / "model.safetensors")
    refused = run(*GATHERED, "--resume", *script(cut_off, "--model", other))
    assert refused.status == 2 and "the model's weights" in refused.output, refused.output


@pytest.mark.full
def test_a_resume_refuses_a_batch_that_loses_its_place_in_the_rows(script, cut_off):
    refused = run(*GATHERED, "--resume", *script(cut_off, "--gradient_accumulation_steps", 1))
    assert refused.status == 2 and "error[batch-changed]" in refused.output, refused.output


def _spoil_a_weight():
    """In rank 1's shard alone, and after the backward pass, so that no loss shows it."""

    def spoil(optimizer, *_):
        optimizer.param_groups[0]["params"][0].detach().to_local()[0, 0] = torch.nan

    register_optimizer_step_post_hook(spoil)


@pytest.mark.full
def test_weights_that_turn_nan_fail_and_a_resume_takes_a_lower_rate(script, whole, tmp_path):
    words = script(tmp_path, "--save_steps", 1, "--save_total_limit", 1)
    failed = run(*FSDP2, *words, fault=At(3, _spoil_a_weight))
    assert failed.status == 1 and "is not finite at step 4" in failed.output, failed.output
    assert (record(tmp_path)["failure_code"], steps(tmp_path)) == ("not-finite", [3])
    assert losses(tmp_path) == losses(whole)[:3] and not (tmp_path / "model.safetensors").exists()

    run(*GATHERED, "--resume", *words, "--learning_rate", 0.0003, "--weight_decay", 0.5).ok()
    rates = metrics(whole, "learning_rate")
    assert metrics(tmp_path, "learning_rate") == approx(rates[:3] + [r / 10 for r in rates[3:]])
    groups = torch.load(tmp_path / "checkpoint-7/optimizer.pt")["param_groups"]
    assert [group["weight_decay"] for group in groups] == [0.5, 0]


class _Overflows:
    """The gradients of the first so many steps are infinite."""

    def __init__(self, count):
        self.count = count

    def __call__(self):
        original = Trainer.compute_loss

        def planted(trainer, *args, **kwargs):
            factor = 1e30 if trainer.state.global_step < self.count else 1
            return original(trainer, *args, **kwargs) * factor

        Trainer.compute_loss = planted


@pytest.mark.parametrize(("version", "overflows", "status"), [(2, 3, 1), (1, 2, 0)])
@pytest.mark.full
def test_fp16_marks_skipped_steps_and_fails_if_all_are(
    script, tmp_path, version, overflows, status
):
    words = script(tmp_path, "--fp16", "--max_steps", 3, "--logging_steps", 3)
    done = run(*FSDP2, "--fsdp_version", version, *words, fault=_Overflows(overflows))
    code = "error[not-finite]" if status else "warning[steps-skipped]"
    assert done.status == status and code in done.output, done.output
    assert len(losses(tmp_path)) == 1
    skipped = [row["step"] for row in metrics(tmp_path) if row.get("skipped")]
    assert skipped == [*range(1, overflows + 1)]
    assert (tmp_path / "model.safetensors").exists() == (status == 0)


class _StopAfterTraining:
    """Rank 1 is still leaving `train`. With `evaluates`, the script evaluates before it saves."""

    def __init__(self, evaluates):
        self.evaluates = evaluates

    def __call__(self):
        original, begin_to_wait = Trainer.save_model, UnsavedEnd.__init__

        def planted(trainer, *args, **kwargs):
            if not kwargs.get("_internal_call"):
                if os.environ["RANK"] == "0":
                    stop_now(signal.SIGTERM)
                if self.evaluates:
                    trainer.evaluate()
            original(trainer, *args, **kwargs)

        def late(*args):
            if os.environ["RANK"] == "1":
                until(lambda: runner.current.interruptions.signal)
            begin_to_wait(*args)

        Trainer.save_model, UnsavedEnd.__init__ = planted, late


@pytest.mark.parametrize("evaluates", [False, True])
@pytest.mark.full
def test_a_stop_after_training_leaves_the_model_or_a_checkpoint(script, whole, tmp_path, evaluates):
    words = script(tmp_path, "--save_strategy", "no")
    stopped = run(*GATHERED, *words, fault=_StopAfterTraining(evaluates))
    if evaluates:
        assert (stopped.status, steps(tmp_path)) == (128 + signal.SIGTERM, [7]), stopped.output
        assert record(tmp_path)["status"] == "stopped"
        run(*GATHERED, "--resume", *words).ok()
    else:
        assert (stopped.status, steps(tmp_path)) == (0, []), stopped.output
    assert losses(tmp_path) == losses(whole)
    saved = (load_file(each / "model.safetensors") for each in (tmp_path, whole))
    torch.testing.assert_close(*saved, atol=0, rtol=0)


@pytest.mark.full
def test_a_stop_cuts_an_evaluation_short_and_the_best_model_stays(script, whole, tmp_path):
    """The worst loss counts as the best, so that the best step is the first evaluated one."""
    words = ["--eval_strategy", "steps", "--eval_steps", 2, "--save_steps", 2]
    words += ["--load_best_model_at_end", "--greater_is_better=true", "--save_total_limit", 1]
    words += ["--per_device_eval_batch_size", 1]
    command = [*GATHERED, "--resume", *script(tmp_path / "out", *words)]
    out = tmp_path / "out"
    assert run(*command, fault=_StopInAnEvaluation()).status == 128 + signal.SIGUSR1
    assert steps(out) == [2] and not metrics(out, "eval_loss")
    run(*command).ok()
    assert losses(out) == losses(whole) and len(metrics(out, "eval_loss")) == 4

    moved = out.rename(tmp_path / "moved")
    (moved / "model.safetensors").unlink()
    output = run(*GATHERED, "--resume", *script(moved, *words)).ok().output
    assert steps(moved) == [2, 7] and f"continuing from {moved / 'checkpoint-7'}" in output
    saved = (load_file(each / "model.safetensors") for each in (moved, whole / "checkpoint-2"))
    torch.testing.assert_close(*saved, atol=0, rtol=0)


class _StopInAnEvaluation:
    def __call__(self):
        supervision._SECONDS_FOR_AN_EVALUATION = 0
        At(2, stop_now, "prediction_step", rank=0)()


@pytest.mark.full
def test_a_stream_resumes_in_its_second_pass(script, tmp_path):
    run(*FSDP2, *script(tmp_path, "--stream", "--max_steps", 8, "--save_steps", 6)).ok()
    unbroken = losses(tmp_path)
    shutil.rmtree(tmp_path / "checkpoint-8")
    output = run(*FSDP2, "--resume", *script(tmp_path, "--stream", "--max_steps", 8)).ok().output
    assert "checkpoint-6" in output and losses(tmp_path) == unbroken and len(unbroken) == 8


class _TrainTwice:
    def __call__(self):
        Trainer.save_model = partialmethod(self._train_again, Trainer.save_model)

    @staticmethod
    def _train_again(trainer, original, *args, **kwargs):
        if kwargs.get("_internal_call"):
            original(trainer, *args, **kwargs)
        else:
            trainer.train()


@pytest.mark.full
def test_a_second_training_in_one_folder_is_refused_before_it_spoils_the_resume(script, tmp_path):
    refused = run(*FSDP2, "--resume", *script(tmp_path, "--max_steps", 1), fault=_TrainTwice())
    assert refused.status == 2 and "error[no-resume]" in refused.output, refused.output
    assert steps(tmp_path) == [1]


@pytest.mark.full
def test_an_optimizer_of_the_scripts_own_keeps_its_state_and_its_betas(script, tmp_path):
    ours = [*FSDP2, *FSDP1, "--resume"]
    run(*ours, *script(tmp_path, "--cycle", "--save_steps", 4)).ok()
    unbroken = losses(tmp_path)
    shutil.rmtree(tmp_path / "checkpoint-7")
    assert "continuing from" in run(*ours, *script(tmp_path, "--cycle")).ok().output
    assert losses(tmp_path) == unbroken


@pytest.mark.full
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


@pytest.mark.full
def test_a_callbacks_copy_has_a_slow_ranks_file_and_can_be_resumed(script, whole, tmp_path):
    words = ["--save_steps", 4, "--backup", backup := tmp_path / "backup"]
    slow = At(4, partial(time.sleep, 0.5), "_save_rng_state")
    run(*GATHERED, *script(tmp_path / "out", *words), fault=slow).ok()
    shutil.rmtree(backup / "checkpoint-7")
    output = run(*GATHERED, "--resume", *script(backup)).ok().output
    assert "continuing from" in output and "not-restored" not in output
    assert losses(backup) == losses(whole)[4:]


@pytest.mark.full
def test_a_ranks_missing_random_state_is_told_and_keeps_the_batch(script, whole, cut_off):
    for name in ("manifest.json", "rng_state_1.pth"):
        (cut_off / "checkpoint-4" / name).unlink()
    output = run(*GATHERED, "--resume", *script(cut_off)).ok().output
    assert "checkpoint-4 has the random state of 1 of 2 ranks" in output
    assert losses(cut_off) == losses(whole)


@pytest.mark.full
def test_saves_of_weights_alone_never_push_out_the_last_whole_one(script, whole, cut_off):
    words = ["--save_only_model", "--save_steps", 1, "--save_total_limit", 1]
    command = [*GATHERED, "--resume", *script(cut_off, *words)]
    assert run(*command, fault=At(6, _raise)).status == 1 and steps(cut_off) == [4, 6]
    assert "checkpoint-4" in run(*command).ok().output and losses(cut_off) == losses(whole)


@pytest.mark.full
def test_the_clock_saves(script, tmp_path):
    words = script(tmp_path, "--save_strategy", "no", "--max_steps", 3)
    run(*FSDP2, "--save_minutes", 1e-9, *words).ok()
    assert len(losses(tmp_path)) == 3 and steps(tmp_path) == [1, 2, 3]


@pytest.mark.full
def test_a_batch_that_cannot_be_kept_is_refused(script, cut_off):
    refused = run(*GATHERED, "--resume", *script(cut_off), ranks=3)
    assert refused.status == 2 and "took 8 rows a step" in refused.output


@pytest.mark.full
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


@pytest.mark.full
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
@pytest.mark.full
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


@pytest.mark.full
def test_a_script_can_still_end_its_own_children(script, tmp_path):
    run(*FSDP2, *script(tmp_path, "--max_steps", 2), fault=At(1, _end_a_fork)).ok()


def _sleep():
    time.sleep(600)


@pytest.mark.full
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


@pytest.mark.full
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
@pytest.mark.full
def test_an_evaluation_before_training_changes_nothing(script, whole, tmp_path, version):
    run(*GATHERED, "--fsdp_version", version, *script(tmp_path, "--evaluate_first")).ok()
    assert losses(tmp_path) == approx(losses(whole), abs=1e-5)


@pytest.mark.full
def test_a_grown_tied_vocabulary_trains_beside_an_adapter(script, tmp_path):
    run(*script(plain := tmp_path / "plain", "--grow")).ok()
    ours = [*FSDP2, "--fsdp_cpu_ram_efficient_loading", "true", "--max_restarts", 1]
    words = script(tmp_path / "out", "--grow", "--save_steps", 2)
    run(*ours, *words, fault=kill_while_saving(4)).ok()
    assert losses(tmp_path / "out") == approx(metrics(plain, "loss"), abs=1e-5)
    adapters = (load_file(each / "adapter_model.safetensors") for each in (plain, tmp_path / "out"))
    torch.testing.assert_close(*adapters, atol=1e-4, rtol=0)


@pytest.mark.parametrize("key", ["parallelism_config_tp_size", "parallelism_config_cp_size"])
@pytest.mark.full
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


@pytest.mark.full
def test_a_stop_after_a_loop_waits_for_the_scripts_own_save(tmp_path):
    source = (ROOT / "examples/accelerate_loop.py").read_text()
    source = source.replace(" or step == STEPS", "").replace("STEPS, ROWS = 32", "STEPS, ROWS = 2")
    ending = "__import__('scripting').stop_now(15); accelerator.save_model(model, output_dir)"
    (tmp_path / "loop.py").write_text(source.replace("accelerator.end_training()", ending))
    run("--profile", "full_shard", tmp_path / "loop.py", tmp_path / "out").ok()
    assert len(losses(tmp_path / "out")) == 2 and (tmp_path / "out/model.safetensors").exists()


@pytest.mark.full
def test_a_stop_waits_no_longer_once_the_model_is_saved(script, tmp_path):
    ending = "\nif trainer.is_world_process_zero():\n    os.kill(os.getppid(), 15)\ntime.sleep(600)"
    (tmp_path / "slow.py").write_text(f"import os, time\n{SCRIPT.read_text()}{ending}")
    _, *words = script(tmp_path / "out", "--save_strategy", "no", "--max_steps", 1)
    assert run(*FSDP2, tmp_path / "slow.py", *words).status == 128 + signal.SIGTERM
    assert len(losses(tmp_path / "out")) == 1 and load_file(tmp_path / "out/model.safetensors")


class _StopTheLoop:
    def __call__(self):
        step, calls = torch.optim.AdamW.step, []

        def planted(optimizer, *arguments):
            if not hasattr(optimizer, "is_a_trial"):  # the first step's check tries a copy
                calls.append(None)
            if len(calls) == 11 and os.environ["RANK"] == "0":
                stop_now()
            return step(optimizer, *arguments)

        torch.optim.AdamW.step = planted


def test_a_url_is_refused_as_the_output_dir(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = run(*FSDP2, *script("s3://bucket/run"))
    assert done.status == 2 and "output_dir takes a local path, not a URL" in done.output
    assert not (tmp_path / "s3:").exists()
