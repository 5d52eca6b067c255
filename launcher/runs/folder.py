"""The run folder, and the lock that keeps two runs out of it. `docs/formats.md` describes it."""

import fcntl
import os
import shutil
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from launcher import terminal
from launcher.diagnostics import LauncherError
from launcher.runs import files
from launcher.runs.checkpoints import Checkpoint, CheckpointStorage
from launcher.runs.record import FORMAT_VERSION, RunRecord, upgrade

_LOCK, _HOLDER = ".lock", ".lock-holder"  # filelock empties its own file
HIDDEN_RUN = Path(".launcher", "run")  # where a loop that calls `save_state` has its run folder
_LONGEST_TWO_LINES = 2**18  # a line has a loss for each source
_MOST_WARNINGS = 200
_TRACKERS = "trackers/fsdp-launcher"
_OUR_FOLDERS = ("checkpoints", "model", ".model.partial", _TRACKERS)
_OUR_FILES = ("metrics.jsonl", "trace.json", "run.json")


@dataclass(unsafe_hash=True)
class RunFolder:
    """The paths of a run's files, and the reads and writes that keep them consistent."""

    path: Path

    def __post_init__(self) -> None:
        self.samples_path = self.path / "samples.jsonl"
        self.model = self.path / "model"
        self.trackers = self.path / _TRACKERS
        self.checkpoints = self.path / "checkpoints"
        self.storage = CheckpointStorage(self.checkpoints, Checkpoint)

    @property
    def record_path(self) -> Path:
        return self.path / "run.json"

    @property
    def metrics_path(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def has_samples(self) -> bool:
        """Whether samples.jsonl is the run's. Otherwise a file of that name is the user's."""
        return self.record().has_samples

    def model_at(self, step: int) -> Path:
        return self.path / "models" / f"step-{step}"

    def models(self) -> dict[int, Path]:
        """Returns the models that `save_model_steps` has left, by their steps."""
        marks = (
            self.path.glob("models/step-*/fsdp_launcher.json") if self.record_path.exists() else ()
        )
        steps = {mark.parent.name.removeprefix("step-"): mark.parent for mark in marks}
        return {int(step): path for step, path in steps.items() if step.isdecimal()}

    def log(self, rank: int) -> Path:
        return self.path / "logs" / f"rank-{rank}.log"

    def record(self) -> RunRecord:
        return RunRecord.from_json(self.record_json() or {})

    def record_json(self) -> dict[str, Any] | None:
        """Returns the content of run.json, or None if no run has started here."""
        if not self.record_path.is_file():
            return None
        try:
            return upgrade(files.read_versioned(self.record_path, FORMAT_VERSION))
        except (OSError, ValueError) as damage:
            message = f"{self.record_path} is not the record of a run: {damage}"
            hint = "use another folder; or delete it, and repeat the whole command with --resume"
            raise LauncherError.of("bad-run", message, hint=hint) from None

    def update_record(self, **changes: Any) -> None:
        """Writes these keys, and adds the warnings that this process has shown since."""
        record = self.record_json() or {"format_version": FORMAT_VERSION}
        warnings = replace(RunRecord.from_json(record), **changes).warnings  # a wrong key raises
        for shown in terminal.take_warnings():
            if shown.to_json() not in warnings:  # a resume repeats those of the first start
                warnings.append(shown.to_json())
        record |= changes | {"warnings": warnings[:_MOST_WARNINGS]}
        files.write_json(self.record_path, record)

    def metrics(self) -> list[dict[str, Any]]:
        return files.read_lines(self.metrics_path)

    def latest_metrics(self) -> dict[str, Any]:
        """Returns the last complete line of metrics.jsonl, without reading the others."""
        return next(files.rows_in(reversed(self.latest_lines())), {})

    def latest_lines(self) -> list[bytes]:
        return files.last_lines(self.metrics_path, _LONGEST_TWO_LINES)

    def keep_history(self, step: int, of: "RunFolder") -> None:
        """Replaces this folder's metrics and samples by those of the run `of` up to `step`."""
        histories = {self.metrics_path: of.metrics_path}
        if self.has_samples:
            histories[self.samples_path] = of.samples_path
        for ours, theirs in histories.items():
            _write_lines(
                ours, (row for row in files.read_lines(theirs) if step and row["step"] <= step)
            )

    def replace_evaluation(self, step: int, evaluation: dict[str, Any]) -> None:
        """Puts these metrics into that step's line, in the place of any earlier evaluation."""

        def amended(row: dict[str, Any]) -> dict[str, Any]:
            return {key: row[key] for key in row if not key.startswith("eval_")} | evaluation

        rows = (amended(row) if row["step"] == step else row for row in self.metrics())
        _write_lines(self.metrics_path, rows)

    def drop_samples(self, step: int) -> None:
        kept = (row for row in files.read_lines(self.samples_path) if row["step"] != step)
        _write_lines(self.samples_path, kept)

    def set_aside_after(self, step: int) -> Path:
        """Moves what came after `step` into a run folder of its own, which it returns."""
        taken = {path.name for path in self.path.glob("branches/*")}
        number = next(name for name in map(str, count(1)) if name not in taken)
        aside = RunFolder(self.path / "branches" / number)
        aside.checkpoints.mkdir(parents=True)
        for path in filter(Path.exists, (self.record_path, self.metrics_path, self.samples_path)):
            shutil.copy2(path, aside.path)
        if self.trackers.is_dir():
            shutil.copytree(self.trackers, aside.trackers, symlinks=True)
        if self.model.exists():
            self.model.rename(aside.model)
        for newer in (each for each in self.storage.list() if each.step > step):
            shutil.move(newer.path, aside.checkpoints)
        for later, path in self.models().items():
            if later > step:
                aside.model_at(later).parent.mkdir(exist_ok=True)
                path.rename(aside.model_at(later))
        files.sync_tree(aside.path)
        return aside.path

    def owns(self, name: str) -> bool:
        """Whether this is a run's folder, and `name` an entry that runs write."""
        folders = [*(each.partition("/")[0] for each in _OUR_FOLDERS), "logs", "branches"]
        folders += ["models"] if name == "models" and self.models() else []
        try:
            is_ours = name in (*_OUR_FILES, *folders, _LOCK, _HOLDER)
            is_the_samples = name == self.samples_path.name and self.has_samples
            return (is_ours or is_the_samples) and bool(self.record().recipe)
        except LauncherError:  # a run.json of the user's own
            return False

    def holds_results(self) -> bool:
        """Whether starting afresh would lose anything. A run that failed to start has nothing."""
        has_steps = self.metrics_path.exists() and self.metrics_path.stat().st_size > 0
        folders = (self.checkpoints, self.model)
        return has_steps or any(folder.is_dir() and any(folder.iterdir()) for folder in folders)

    def clear(self) -> None:
        """Removes what a run writes, and nothing else."""
        for model in self.models().values():
            shutil.rmtree(model)
        for name in _OUR_FOLDERS:
            if (path := self.path / name).is_symlink():  # the link is the user's, and stays
                for checkpoint in CheckpointStorage(path, Checkpoint).list():
                    checkpoint.remove()
            elif path.exists() and self.record_path.exists():
                shutil.rmtree(path)
        if self.record().exists:
            for branch in list(self.path.glob("branches/*/run.json")):
                shutil.rmtree(branch.parent)
        if self.has_samples:
            self.samples_path.unlink(missing_ok=True)
        for log in self.path.glob("logs/rank-*"):
            log.unlink()
        for name in _OUR_FILES:
            (self.path / name).unlink(missing_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the folder's lock. The system drops it with its process, so it cannot go stale."""
        lock, holder = FileLock(self.path / _LOCK), self.path / _HOLDER
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=2)  # the ranks of a killed launcher take a moment to follow it
        except Timeout:
            message = f"another run is writing to {self.path}"
            with suppress(OSError):
                message += f": {holder.read_text(encoding='utf-8')} holds its lock"
            hint = "stop it (`kill -9` if it is frozen), or choose another --output_dir"
            raise LauncherError.of("folder-in-use", message, hint=hint) from None
        except OSError as failure:
            raise files.cannot_write_to(self.path, failure) from None
        try:
            with suppress(OSError):
                holder.write_text(f"process {os.getpid()} on {socket.gethostname()}", "utf-8")
            yield
        finally:
            with suppress(OSError):
                holder.unlink()
            lock.release()

    def is_locked(self) -> bool:
        """Whether a run holds the lock. This writes nothing, so it works on others' runs too."""
        try:
            with (self.path / _LOCK).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as failure:
            return isinstance(failure, BlockingIOError)
        return False


def _write_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    files.write_atomically(path, "".join(files.as_json(row) + "\n" for row in rows))
