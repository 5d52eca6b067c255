"""A run's `model/`: it is never taken for newer than it is, and no kill loses it."""

import json
import os
import shutil
import signal
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
from planting import Fault, Send
from processes import launcher, record
from safetensors.torch import load_file
from selection import sampled
from training import attempt, train

from launcher.cli import main
from launcher.diagnostics import LauncherError
from launcher.model.source import find_model
from launcher.runs.files import appearing_whole, check_replaceable
from launcher.runs.folder import RunFolder


def generate(name):
    return main(["generate", str(name), "--prompt=a", "--max_new_tokens=1"])


def are_the_same(first, second):
    ours, theirs = (load_file(next(each.glob("*.safetensors"))) for each in (first, second))
    return all(ours[key].equal(theirs[key]) for key in theirs)


@pytest.mark.parametrize("lora_rank", sampled([0, 2], 0))
def test_a_run_that_went_on_and_stopped_is_no_model(
    groups, model, pairs, tmp_path, capsys, lora_rank
):
    run, out = tmp_path / "run", tmp_path / "out"
    train(groups(1), pairs, run, model=model, max_steps=1, save_at_end=True, lora_rank=lora_rank)
    words = ["train", "--resume", "--output_dir", run, "--max_steps", 9]
    words += ["--device", "cpu"]  # with LoRA, GPU ranks are spawned, and so lack the planted fault
    fault = Fault(Send(signal.SIGTERM), step=2, rank=0)
    stopped = launcher(*words, before=fault, env={"CUDA_VISIBLE_DEVICES": ""})
    assert stopped.status == 143 and record(run)["status"] == "stopped", stopped.output

    refusal = attempt(groups(1), pairs, tmp_path / "next", model=run)
    assert f"launcher export {run} OUT" in str(refusal) and "at step 3" in str(refusal)
    assert generate(run) == 2 and "stale-model" in capsys.readouterr().err
    assert generate(run / "model") == 0
    assert main(["export", str(run), str(out), *(["--merge"] if lora_rank else [])]) == 0
    assert "step-3" in capsys.readouterr().out and generate(out) == 0
    assert lora_rank or not are_the_same(out, run / "model")

    train(groups(1), [], run, resume=True, max_steps=4)
    assert generate(run) == 0


@pytest.fixture(scope="module")
def finished(groups, model, pairs, tmp_path_factory):
    """A run of 3 steps, whose last checkpoint is that of step 2."""
    run = tmp_path_factory.mktemp("finished")
    train(groups(1), pairs, run, model=model, max_steps=3, save_steps=2)
    return run


@pytest.fixture
def run(finished, tmp_path):
    return RunFolder(shutil.copytree(finished, tmp_path / "run"))


@pytest.mark.parametrize("status", ["running", "failed", "stopped"])
def test_a_model_is_stale_only_once_another_step_is_taken(run, status):
    run.update_record(status=status)
    assert find_model(str(run.path)).folder == run.model
    *earlier, last = run.metrics()
    for rows in ([*earlier, last, last | {"step": 4}], [*earlier, last | {"learning_rate": 1}]):
        run.metrics_path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        with pytest.raises(LauncherError, match="went on after it saved"):
            find_model(str(run.path))


def test_an_earlier_releases_model_is_taken_only_from_a_finished_run(run):
    (run.model / "fsdp_launcher.json").unlink()
    assert find_model(str(run.path)).folder == run.model
    run.update_record(status="stopped")
    with pytest.raises(LauncherError, match="launcher export"):
        find_model(str(run.path))


def test_an_export_of_a_run_is_never_an_earlier_step_unasked(run, tmp_path, capsys):
    assert main(["export", str(run.path), str(out := tmp_path / "out")]) == 2 and not out.exists()
    assert "step 3, which has no checkpoint" in capsys.readouterr().err
    assert main(["export", str(run.checkpoints / "step-2"), str(out)]) == 0


@pytest.mark.parametrize("records_in", [".", "launcher"])
def test_a_scripts_model_is_stale_behind_a_later_checkpoint(model, tmp_path, records_in):
    folder = shutil.copytree(model, tmp_path / "run")
    (folder / records_in).mkdir(exist_ok=True)
    (run := RunFolder(folder / records_in)).update_record(task="run", status="stopped")
    (manifest := folder / "checkpoint-8/manifest.json").parent.mkdir()
    manifest.touch()
    os.utime(manifest, (0, 0))
    assert find_model(str(folder)).folder == folder
    os.utime(manifest, (2**32, 2**32))
    with pytest.raises(LauncherError, match="went on after it saved"):
        find_model(str(folder))
    run.update_record(status="succeeded")
    assert find_model(str(folder)).folder == folder


def replace_until(call, folder, fill, end):
    """Replaces `folder` in a child that calls `end` before that change to the disk, from 0.

    Returns whether the child got that far.
    """
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != 0
    calls, status = count(), 1

    def counted(original):
        def change(*arguments, **options):
            if next(calls) == call:
                end()
            return original(*arguments, **options)

        return change

    try:
        for name in ("mkdir", "rename", "unlink", "rmdir"):
            setattr(os, name, counted(getattr(os, name)))
        with appearing_whole(folder) as new:
            fill(new)
        status = 0
    finally:
        os._exit(status)


def _kill():
    os.kill(os.getpid(), signal.SIGKILL)


def _interrupt():
    raise KeyboardInterrupt


def fill_with(text):
    def fill(folder):
        for name in "ab":
            (folder / name).mkdir()
            (folder / name / "weights").write_text(text)

    return fill


def content_of(folder):
    return [(folder / name / "weights").read_text() for name in "ab"]


@pytest.mark.parametrize("end", [_kill, _interrupt])
def test_one_of_the_two_is_whole_wherever_a_save_ends(tmp_path, end):
    seen = []
    for call in count():
        (folder := tmp_path / str(call) / "model").mkdir(parents=True)
        fill_with("old")(folder)
        if not replace_until(call, folder, fill_with("new"), end):
            break
        with suppress(ZeroDivisionError), appearing_whole(folder):
            _ = 1 / 0  # nor does a later save that fails lose it
        seen.append(content_of(folder))
        assert list(folder.parent.iterdir()) == [folder]
    assert seen == sorted(seen, reverse=True) and {*map(tuple, seen)} == {
        ("old",) * 2,
        ("new",) * 2,
    }


def kill_between_the_renames(run):
    saved = shutil.copytree(run.model, run.path.with_name("saved"))
    run.update_record(status="running")
    for call in range(20):
        replace_until(
            call, run.model, lambda new: shutil.copytree(saved, new, dirs_exist_ok=True), _kill
        )
        if not run.model.exists():
            return saved
        shutil.rmtree(run.path / ".model.partial", ignore_errors=True)
    raise AssertionError("the folder never lacked its name")


@pytest.mark.parametrize("reader", ["the-run", "its-model", "a-resume"])
def test_later_commands_find_a_model_that_is_between_names(run, reader):
    saved = kill_between_the_renames(run)
    if reader == "a-resume":
        check_replaceable(run.model)
    else:
        assert generate(run.path if reader == "the-run" else run.model) == 0
    assert are_the_same(run.model, saved)


def test_going_back_keeps_a_model_that_is_between_names(groups, run):
    saved = kill_between_the_renames(run)
    back = {"resume_from_checkpoint": run.checkpoints / "step-2", "learning_rate": 0.1}
    train(groups(1), [], run.path, **back)
    assert are_the_same(Path(run.path, "branches/1/model"), saved)
    assert not are_the_same(run.model, saved) and not (run.path / ".model.partial").exists()
