"""The run folder, and the lock that keeps two runs out of it. `docs/formats.md` describes it."""

import fcntl
import os
import shutil
import socket
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from launcher import terminal
from launcher.diagnostics import LauncherError
from launcher.runs.checkpoints import Checkpoint, CheckpointStorage
from launcher.runs.files import (
    as_json,
    cannot_write_to,
    read_versioned,
    sync_tree,
    write_atomically,
    write_json,
)
from launcher.runs.metrics import last_lines, read_lines, rows_in
from launcher.runs.record import FORMAT_VERSION, RunRecord, upgrade

LOCK_FILES = _LOCK, _HOLDER = ".lock", ".lock-holder"  # filelock empties its own file

_LONGEST_TWO_LINES = 2**18  # a line has a loss for each source
_MOST_WARNINGS = 200
_TRACKERS = "trackers/fsdp-launcher"
_OUR_FOLDERS = ("checkpoints", "model", ".model.partial", _TRACKERS)
_OUR_FILES = ("metrics.jsonl", "trace.json", "run.json")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system drops the lock with its process, so it cannot go stale."""
    lock, holder = FileLock(folder / _LOCK), folder / _HOLDER
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=2)  # the ranks of a killed launcher take a moment to follow it
    except Timeout:
        raise _in_use(folder) from None
    except OSError as failure:
        raise cannot_write_to(folder, failure) from None
    try:
        with suppress(OSError):
            holder.write_text(f"process {os.getpid()} on {socket.gethostname()}", encoding="utf-8")
        yield
    finally:
        with suppress(OSError):
            holder.unlink()
        lock.release()


def is_locked(folder: Path) -> bool:
    """It writes nothing, so it works on other people's runs too."""
    try:
        with (folder / _LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False


def _in_use(folder: Path) -> LauncherError:
    message = f"another run is writing to {folder}"
    with suppress(OSError):
        message += f": {(folder / _HOLDER).read_text(encoding='utf-8')} holds its lock"
    hint = "stop it (`kill -9` if it is frozen), or choose another --output_dir"
    return LauncherError.of("folder-in-use", message, hint=hint)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def record_path(self) -> Path:
        return self.path / "run.json"

    @property
    def metrics_path(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def samples_path(self) -> Path:
        return self.path / "samples.jsonl"

    @property
    def has_samples(self) -> bool:
        """Otherwise a file of that name is the user's."""
        return self.record().has_samples

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def storage(self) -> CheckpointStorage[Checkpoint]:
        return CheckpointStorage(self.checkpoints, Checkpoint)

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def trackers(self) -> Path:
        return self.path / _TRACKERS

    def log(self, rank: int) -> Path:
        return self.path / "logs" / f"rank-{rank}.log"

    def record(self) -> RunRecord:
        return RunRecord.from_json(self.record_json() or {})

    def record_json(self) -> dict[str, Any] | None:
        """Returns the content of run.json, or None if no run has started here."""
        if not self.record_path.is_file():
            return None
        try:
            return upgrade(read_versioned(self.record_path, FORMAT_VERSION))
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
        write_json(self.record_path, record | changes | {"warnings": warnings[:_MOST_WARNINGS]})

    def metrics(self) -> list[dict[str, Any]]:
        return read_lines(self.metrics_path)

    def latest_metrics(self) -> dict[str, Any]:
        """The last complete line, without reading the others."""
        return next(rows_in(reversed(self.latest_lines())), {})

    def latest_lines(self) -> list[bytes]:
        return last_lines(self.metrics_path, _LONGEST_TWO_LINES)

    def keep_history(self, step: int, of: "RunFolder") -> None:
        """This folder's metrics and samples become those of `of` up to `step`."""
        histories = {self.metrics_path: of.metrics_path}
        histories |= {self.samples_path: of.samples_path} if self.has_samples else {}
        for ours, theirs in histories.items():
            _write_lines(ours, (row for row in read_lines(theirs) if step and row["step"] <= step))

    def replace_evaluation(self, step: int, evaluation: dict[str, Any]) -> None:
        """Puts these metrics into that step's line, in the place of any earlier evaluation."""

        def amended(row: dict[str, Any]) -> dict[str, Any]:
            return {key: row[key] for key in row if not key.startswith("eval_")} | evaluation

        rows = (amended(row) if row["step"] == step else row for row in self.metrics())
        _write_lines(self.metrics_path, rows)

    def drop_samples(self, step: int) -> None:
        kept = (row for row in read_lines(self.samples_path) if row["step"] != step)
        _write_lines(self.samples_path, kept)

    def set_aside_after(self, step: int) -> Path:
        """Moves what came after `step` into a run folder of its own, which it returns."""
        taken = {path.name for path in self.path.glob("branches/*")}
        aside = RunFolder(
            self.path / "branches" / next(n for n in map(str, count(1)) if n not in taken)
        )
        aside.checkpoints.mkdir(parents=True)
        for path in filter(Path.exists, (self.record_path, self.metrics_path, self.samples_path)):
            shutil.copy2(path, aside.path)
        if self.trackers.is_dir():
            shutil.copytree(self.trackers, aside.trackers, symlinks=True)
        if self.model.exists():
            self.model.rename(aside.model)
        for newer in (each for each in self.storage.list() if each.step > step):
            shutil.move(newer.path, aside.checkpoints)
        sync_tree(aside.path)
        return aside.path

    def owns(self, name: str) -> bool:
        """Whether this is a run's folder, and `name` an entry that runs write."""
        folders = (*(each.partition("/")[0] for each in _OUR_FOLDERS), "logs", "branches")
        try:
            ours = (
                *_OUR_FILES,
                *folders,
                *LOCK_FILES,
                *[self.samples_path.name] * self.has_samples,
            )
            return name in ours and bool(self.record().recipe)
        except LauncherError:  # a run.json of the user's own
            return False

    def holds_results(self) -> bool:
        """Whether starting afresh would lose anything. A run that failed to start has nothing."""
        has_steps = self.metrics_path.exists() and self.metrics_path.stat().st_size > 0
        folders = (self.checkpoints, self.model)
        return has_steps or any(folder.is_dir() and any(folder.iterdir()) for folder in folders)

    def clear(self) -> None:
        """Remove what a run writes, and nothing else."""
        for name in _OUR_FOLDERS:
            if (path := self.path / name).is_symlink():  # the link is the user's, and stays
                for checkpoint in CheckpointStorage(path, Checkpoint).list():
                    checkpoint.remove()
            elif path.exists() and self.record_path.exists():
                shutil.rmtree(path)
        for branch in list(self.path.glob("branches/*/run.json")) if self.record().exists else ():
            shutil.rmtree(branch.parent)
        if self.has_samples:
            self.samples_path.unlink(missing_ok=True)
        for log in self.path.glob("logs/rank-*"):
            log.unlink()
        for name in _OUR_FILES:
            (self.path / name).unlink(missing_ok=True)

    def locked(self) -> AbstractContextManager[None]:
        return locked(self.path)


def _write_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    write_atomically(path, "".join(as_json(row) + "\n" for row in rows))
