"""Losing the terminal never loses training, and a resume that cannot go on changes nothing."""

import fcntl
import json
import os
import pty
import resource
import shutil
import signal
import termios
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from planting import Fault, Send
from processes import Command, launcher, metrics, record, until
from training import assert_sharded

from launcher.checkpoint.manager import CheckpointManager
from launcher.cli import main
from launcher.diagnostics import LauncherError
from launcher.runs.folder import RunFolder
from launcher.train.evaluation import Evaluation

pytestmark = pytest.mark.ranks


@dataclass
class WritingTo:
    """The launcher's output goes to a named pipe or a terminal, and step 3 waits for `gate`."""

    path: str
    gate: Path

    def __call__(self):
        os.setsid()
        screen = os.open(self.path, os.O_WRONLY)
        if os.isatty(screen):
            fcntl.ioctl(screen, termios.TIOCSCTTY, 0)
            signal.signal(signal.SIGHUP, signal.SIG_DFL)
        os.dup2(screen, 1), os.dup2(screen, 2)
        Fault(self.wait)()

    def wait(self):
        self.gate.with_suffix(".reached").touch()
        until(self.gate.exists)


@pytest.mark.parametrize(
    ("screen", "number", "status"),
    [
        ("pipe", signal.SIGINT, 130),
        pytest.param("pipe", 0, 0, marks=pytest.mark.full),
        pytest.param("terminal", 0, 129, marks=pytest.mark.full),
    ],
    ids=["tee-and-Ctrl-C", "head", "terminal-closes"],
)
def test_the_reader_of_the_output_goes_away(unbroken, tmp_path, screen, number, status):
    (words, losses, _), run, gate = unbroken, tmp_path / "run", tmp_path / "gate"
    if screen == "pipe":
        os.mkfifo(path := tmp_path / "pipe")
        reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    else:
        reader, other_end = pty.openpty()
        path = os.ttyname(other_end)
    command = Command(*words, "--output_dir", run, before=WritingTo(path, gate))
    until(gate.with_suffix(".reached").exists)
    os.close(reader)
    os.killpg(command.process.pid, number)
    time.sleep(0.5)
    gate.touch()
    assert command.wait().status == status
    assert_sharded(run, 2)
    last = 3 if status else 6
    assert record(run)["status"] == ("stopped" if status else "succeeded")
    assert [path.name for path in run.glob("checkpoints/*")] == [f"step-{last}"]
    assert metrics(run, "loss") == losses[:last]
    assert f"step {last}/6" in (run / "logs/rank-0.log").read_text()


def _without_a_reader():
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1), os.dup2(writer, 2)


@pytest.mark.full
def test_a_script_outlives_its_reader_too(tmp_path):
    (script := tmp_path / "script.py").write_text(
        f"print('lost', flush=True)\nopen({str(tmp_path / 'saved')!r}, 'w').close()"
    )
    words = ["run", "--num_processes", 1, "--device", "cpu", "--verify", "warn", script]
    assert launcher(*words, before=_without_a_reader).status == 0 and (tmp_path / "saved").exists()


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken[2], tmp_path / "run")


def contents(run):
    files = (path for path in run.rglob("*") if path.is_file() and path.parent.name != "logs")
    return {path: path.read_bytes() for path in files if not path.name.startswith(".lease")}


def _refuse_late():
    def restore(*_):
        raise LauncherError.of("other-job", "it holds no such model")

    CheckpointManager.restore = restore


def _fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))


@pytest.mark.parametrize(
    ("flags", "before", "status", "words"),
    [
        pytest.param(["--lora_rank", 2], None, 2, "another lora_rank", marks=pytest.mark.full),
        ([], _refuse_late, 2, "holds no such model"),
        pytest.param([], _fill_the_disk, 1, "run.json: File too large", marks=pytest.mark.full),
    ],
    ids=["refused", "refused-while-loading", "full-disk"],
)
def test_a_resume_that_cannot_go_on_changes_nothing(finished, flags, before, status, words):
    earlier = contents(finished)
    done = launcher(
        "train", "--resume", "--output_dir", finished, "--max_steps", 7, *flags, before=before
    )
    assert done.status == status and words in done.output, done.output
    assert "Traceback" not in done.output and contents(finished) == earlier


@pytest.mark.full
@pytest.mark.parametrize("is_released", [False, True], ids=["today's", "the-first-release's"])
def test_a_resume_from_another_directory(model, text, tmp_path, is_released):
    project, elsewhere = tmp_path / "pro[j]ect", tmp_path / "elsewhere"
    shutil.copytree(model, project / "m"), elsewhere.mkdir()
    shutil.copy(text, project / "d.txt"), shutil.copy(text, project / "more-1.txt")
    (elsewhere / "d.txt").write_text("a namesake")
    run = project / "runs/a"
    words = ["d.txt", "more-*.txt", "--model", "m", "--eval_data", "d.txt", "--max_length", 64]
    words += ["--output_dir", "runs/a" if is_released else run, "--num_processes", 1]
    launcher("train", *words, "--max_steps", 1, before=partial(os.chdir, project)).ok()
    if is_released:
        (run / "run.json").write_text(
            json.dumps({k: v for k, v in record(run).items() if k != "working_directory"})
        )
    words = ["--resume", "--output_dir", "../pro[j]ect/runs/a", "--max_steps", 2]
    done = launcher("train", *words, before=partial(os.chdir, elsewhere)).ok()
    assert metrics(run, "step") == [1, 2] and done.output.count(" -> ") == 1, done.output


@pytest.mark.full
def test_a_resume_after_the_project_has_moved_and_lost_its_record(model, text, tmp_path):
    shutil.copytree(model, tmp_path / "old/m")
    words = ["train", text, "--model", "m", "--output_dir", "run", "--num_processes", 1, "--resume"]
    launcher(*words, "--max_steps", 1, before=partial(os.chdir, tmp_path / "old")).ok()
    project = (tmp_path / "old").rename(tmp_path / "new")
    (project / "run/run.json").unlink()
    done = launcher(*words, "--max_steps", 2, before=partial(os.chdir, project)).ok()
    assert "model-moved" in done.output and metrics(project / "run", "step") == [1, 2]

    shutil.copytree(project / "run", tmp_path / "scratch/run")
    words = ["train", "--output_dir", "run", "--resume", "--max_steps", 3]
    launcher(*words, before=partial(os.chdir, tmp_path / "scratch")).ok()


def _hear_ctrl_c_behind_a_dead_pipe(terminal):
    os.setsid()
    fcntl.ioctl(os.open(terminal, os.O_RDWR), termios.TIOCSCTTY, 0)
    _without_a_reader()
    Fault(Send(signal.SIGINT))()


@pytest.mark.full
def test_ctrl_c_is_answered_on_the_terminal_when_tee_is_gone(unbroken, tmp_path):
    screen, other_end = pty.openpty()
    before = partial(_hear_ctrl_c_behind_a_dead_pipe, os.ttyname(other_end))
    assert launcher(*unbroken[0], "--output_dir", tmp_path, before=before).status == 130
    os.set_blocking(screen, False)
    assert b"Ctrl-C again" in os.read(screen, 1000)


def _evaluate_to_nan():
    nothing = dict.fromkeys(["eval_loss", "eval_perplexity"], float("nan"))
    Evaluation.after = lambda *_: nothing


@pytest.mark.full
def test_damaged_metrics_are_read_and_a_nan_is_written_as_json(finished, unbroken, pairs, tmp_path):
    lines = (finished / "metrics.jsonl").read_text().splitlines()
    lines[0] = json.dumps(json.loads(lines[0]) | {"loss": "bad"})
    damaged = [lines[0], "", lines[1][:30], "\0\0", "7", *lines[2:], '{"step": 7, "lo', ""]
    (finished / "metrics.jsonl").write_text("\r\n".join(damaged))
    assert RunFolder(finished).latest_metrics()["step"] == 6
    plot = ["plot", str(finished), "-o", str(tmp_path / "plot.png")]
    assert main(plot) == 0
    fresh = ["--output_dir", tmp_path / "new", "--eval_data", pairs, "--eval_on_start"]
    launcher(*unbroken[0], *fresh, "--max_steps", 1, before=_evaluate_to_nan).ok()
    strict = partial(json.loads, parse_constant=pytest.fail)
    assert strict((tmp_path / "new/run.json").read_text())["eval_on_start"]["eval_loss"] is None
    assert strict((tmp_path / "new/metrics.jsonl").read_text())["eval_loss"] is None
    launcher("train", "--resume", "--output_dir", finished, "--max_steps", 7).ok()
    assert metrics(finished, "step") == [1, 3, 4, 5, 6, 7]
    assert main([*plot[:2], str(tmp_path / "new"), *plot[2:]]) == 0


def _with_free_space(count):
    shutil.disk_usage = lambda _: SimpleNamespace(free=count)


@pytest.mark.full
@pytest.mark.parametrize(("room", "warns"), [(3.0, True), (3.6, False)])
def test_a_disk_too_small_for_the_checkpoints_is_told_first(unbroken, tmp_path, room, warns):
    """Two are kept, and a third is written before one goes. The model is a third of one."""
    weights = (unbroken[2] / "model/model.safetensors").stat().st_size
    flags = ["--output_dir", tmp_path, "--save_steps", 1, "--save_total_limit", 2]
    done = launcher(*unbroken[0], *flags, before=partial(_with_free_space, room * 3 * weights)).ok()
    assert ("3 checkpoints of" in done.output.partition("step 1/6")[0]) == warns
