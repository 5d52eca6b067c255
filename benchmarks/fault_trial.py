"""One run under the fault test: starting it, and what must hold when it ends."""

import fcntl
import multiprocessing
import os
import random
import resource
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.s3_server import be_impatient
from launcher.cli import main
from launcher.runs.checkpoints import Checkpoint
from launcher.runs.folder import RunFolder
from launcher.scripts.trainer_checkpoints import trainer_storage

STEPS, ROWS = 300, 12
_SCRIPT = Path(__file__).parents[1] / "examples/trainer_script.py"

_fresh = multiprocessing.get_context("forkserver")  # which does the slow imports once
_fresh.set_forkserver_preload(
    [
        "launcher.launch.training",
        "benchmarks.materials",
        "transformers.models.llama.modeling_llama",
        "s3fs",
    ]
)


def _launch(words: list[str], output: Path, largest_file: int | None) -> None:
    os.setsid()
    fcntl.flock = lambda *_: None  # as between the machines of many a cluster
    be_impatient({}, pause=0.05)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    screen = os.open(output, os.O_WRONLY)
    os.dup2(screen, 1), os.dup2(screen, 2)
    if largest_file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    sys.exit(main(words))


@dataclass
class Trial:
    scratch: Path
    run: RunFolder
    rng: random.Random
    ranks: int = 2
    has_changed_ranks: bool = False
    steps: int = STEPS
    log_name: str = "output.log"

    @property
    def log(self) -> Path:
        return self.scratch / self.log_name

    @property
    def saved_weights(self) -> Path:
        return self.run.model / "model.safetensors"

    def checkpoints(self) -> Sequence[Checkpoint]:
        return self.run.storage.list()

    def command(self) -> list[object]:
        words = ["train", self.scratch / "text.txt", "--model", self.scratch / "model"]
        words += ["--output_dir", self.run.path, "--batch_size", ROWS // self.ranks]
        words += ["--max_length", 32, "--max_steps", self.steps, "--save_steps", 2, "--lr", 1e-3]
        return [*words, "--save_dtype", "fp32"]

    def start(self, output: Path | None = None, largest_file: int | None = None) -> None:
        name, *own = self.command()
        words = [name, "--resume", "--use_fsdp", "--device", "cpu", "--hang_timeout", 6]
        words += ["--num_processes", self.ranks, *own]
        self.family: list[psutil.Process] = []
        self._old_steps = [{}, *self.run.metrics()]
        self.log.write_text("")
        arguments = (list(map(str, words)), output or self.log, largest_file)
        self.process = _fresh.Process(target=_launch, args=arguments)
        self.process.start()

    def wait_for_its_ranks(self) -> None:
        parent = psutil.Process(self.process.pid)

        def ranks() -> list[psutil.Process]:
            return [each for each in parent.children() if os.getsid(each.pid) == each.pid]

        self._until(lambda: len(ranks()) == self.ranks, "the ranks start")
        self.family = [parent, *ranks()]

    def wait_for_a_moment(self, *, in_training: bool = False) -> None:
        """Mostly a random time into training, and else while the ranks load."""
        self.wait_for_its_ranks()
        if in_training or self.rng.random() < 0.85:
            self._until(lambda: self.run.latest_metrics() not in self._old_steps, "it trains")
        time.sleep(self.rng.uniform(0, 0.3))

    def ends_with(self, *statuses: int) -> None:
        self.process.join(600)
        self.require(self.process.exitcode in statuses, f"{self.process.exitcode} in {statuses}")
        self._until(lambda: not any(map(_is_alive, self.family)), "no process is left", seconds=5)

    def stops_and_saves(self, number: int) -> None:
        self.ends_with(128 + number)
        step = self.checkpoints()[0].step
        self.require(step == self.run.latest_metrics()["step"], "a stop saves its step")
        self.require(self.run.record().status == "stopped", "its status is stopped")

    def require(self, holds: object, what: str) -> None:
        if not holds:
            self.process.kill()
            sys.exit(f"not so: {what}\n{self.log.read_text()[-3000:]}")

    def _until(self, condition: Callable[[], object], what: str, seconds: float = 90) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            self.require(time.monotonic() < deadline, what)
            time.sleep(0.02)


class ScriptTrial(Trial):
    """The same for the plain Trainer script of the examples."""

    @property
    def saved_weights(self) -> Path:
        return self.run.path / "model.safetensors"

    def checkpoints(self) -> Sequence[Checkpoint]:
        return trainer_storage(self.run.path).list()

    def command(self) -> list[object]:
        words = ["run", _SCRIPT, "--model_name_or_path", self.scratch / "model"]
        words += ["--train_file", self.scratch / "text.txt", "--output_dir", self.run.path]
        words += ["--per_device_train_batch_size", ROWS // self.ranks, "--learning_rate", 1e-3]
        words += ["--max_steps", STEPS, "--logging_steps", 1]
        return [*words, "--save_steps", 2, "--save_total_limit", 3]


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
