"""A script's run folder, which gives way to the script's own files, and keeps earlier runs."""

import os
import shutil
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from launcher import terminal
from launcher.diagnostics import LauncherError, note
from launcher.distributed.utils import broadcast_object, is_rank0
from launcher.runs.checkpoints import MANIFEST
from launcher.runs.files import sync, sync_tree
from launcher.runs.folder import RunFolder
from launcher.runs.record import SCRIPT_TASK
from launcher.session import RunSession
from launcher.storage import lease

# transformers finds a model by these. Left behind, they would pass for the new run's result.
_MODEL_FILES = (
    *("model*.safetensors", "pytorch_model*.bin", "*model.*.index.json"),
    *("adapter_model.*", "adapter_config.json"),
)
# A model's config is written shortly before its weights, and a file server has its own clock.
_SECONDS_OF_SLACK = 60
_BENEATH = "launcher"  # where our files go if the script has files of their names


def script_session(output_dir: Path, *options: Any) -> RunSession:
    """Returns the session of a script that trains in `output_dir`. Call it on every rank."""
    folder = broadcast_object(
        _choose_folder(output_dir) if is_rank0() else ScriptFolder(output_dir)
    )
    if isinstance(folder, ScriptFolder):
        sys.addaudithook(folder.give_way)
    return RunSession(folder, *options)


class ScriptFolder(RunFolder):
    """A script's `output_dir`. Our record and metrics move down if it writes files so named."""

    @property
    def record_path(self) -> Path:
        return self._records.record_path

    @property
    def metrics_path(self) -> Path:
        return self._records.metrics_path

    @property
    def _records(self) -> RunFolder:
        beneath = RunFolder(self.path / _BENEATH)
        return beneath if beneath.metrics_path.exists() else RunFolder(self.path)

    def give_way(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Is Python's audit hook, and so acts just before a file is opened or replaced."""
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            target = str(arguments[0])
        elif event == "os.rename":
            target = str(arguments[1])
        else:
            return
        own, beneath = RunFolder(self.path), RunFolder(self.path / _BENEATH)
        ours = (own.record_path, own.metrics_path)
        if Path(target).name not in (path.name for path in ours) or _is_our_write():
            return
        if Path(target).resolve().parent == self.path.resolve() and self._records == own:
            with lease.in_turn(self.path, "moving"):  # every rank may be about to write
                if self._records == own:
                    beneath.path.mkdir(exist_ok=True)
                    for path in filter(Path.exists, ours):
                        path.rename(beneath.path / path.name)
                    beneath.metrics_path.touch()


def _is_our_write() -> bool:
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return sync.__module__ in callers


def _choose_folder(output_dir: Path) -> RunFolder:
    own, beneath = RunFolder(output_dir), RunFolder(output_dir / _BENEATH)
    if beneath.record_path.exists():
        if any(own.checkpoints.glob(f"step-*/{MANIFEST}")) and not beneath.checkpoints.exists():
            own.checkpoints.rename(beneath.checkpoints)  # the record gave way in mid-run
        return beneath
    with suppress(LauncherError):  # a run.json of the script's
        task = own.record().task
        if task == SCRIPT_TASK or not (task or own.metrics_path.exists()):
            return ScriptFolder(output_dir)
    return beneath


@dataclass(frozen=True)
class EarlierRun:
    """What a script's `output_dir` holds. Only rank 0 may move it."""

    output_dir: Path
    folder: RunFolder  # `output_dir`, or a folder in it
    model_source: Path | None  # the folder that the model to be trained was loaded from
    until: float  # when this start began, which has written any newer file itself

    def set_aside(self, checkpoints: Sequence[Path]) -> None:
        """Makes way for a fresh start, if there is anything to lose."""
        if checkpoints or self.folder.metrics() or self.model_files():
            aside = self._branch(checkpoints)
            for log in self.folder.path.glob("logs/rank-*.log"):
                os.truncate(log, 0)  # the ranks have them open already
            self.folder.metrics_path.unlink(missing_ok=True)
            self.folder.record_path.unlink(missing_ok=True)
            message = f"this run starts afresh, and the earlier one is now in {aside}"
            hint = "to continue that one, pass --resume with that folder as the output_dir"
            terminal.report([note("branch", message, hint=hint if checkpoints else None)])

    def set_aside_after(self, step: int, checkpoints: Sequence[Path]) -> None:
        """Makes way for a run that goes back to `step`. `checkpoints` are the later ones."""
        if checkpoints:
            aside = self._branch(checkpoints)
            terminal.report([note("branch", f"what came after step {step} is now in {aside}")])

    def model_files(self) -> list[Path]:
        """Returns the files of a model that an earlier start has saved in `output_dir` itself."""
        files = _model_files_in(self.output_dir)
        return [path for path in files if path.stat().st_mtime < self.until]

    def _branch(self, checkpoints: Sequence[Path]) -> Path:
        """Moves the run to a new branch. The newest checkpoint moves last, in case of a kill."""
        moved = [*reversed(checkpoints)]
        if self.model_source != self.output_dir:  # else a repeated command needs it there
            moved = [*self.model_files(), *moved]
        ours = [self.folder.record_path, self.folder.metrics_path]
        ours += self.folder.path.glob("logs/rank-*.log")
        copied = {*filter(Path.exists, ours), *self._written_by_the_script(checkpoints)}
        branches = self.output_dir / "branches"
        aside = next(path for n in count(1) if not (path := branches / str(n)).exists())
        aside.mkdir(parents=True)
        for path in [*sorted(copied - set(moved)), *moved]:
            target = aside / path.relative_to(self.output_dir)
            target.parent.mkdir(parents=True, exist_ok=True)
            if path in moved:
                shutil.move(path, target)
            elif path.is_dir():
                shutil.copytree(path, target, symlinks=True)
            else:
                shutil.copy2(path, target)
        sync_tree(aside)
        sync(branches)
        return aside

    def _written_by_the_script(self, checkpoints: Sequence[Path]) -> Iterator[Path]:
        """Yields the files and model folders that are no older than the run.

        They are only copied, since the user or the new start may have put them there.
        """
        attempts = self.folder.record().attempts
        times = [datetime.fromisoformat(each["started"]).timestamp() for each in attempts]
        times += [path.stat().st_mtime for path in (*checkpoints, *self.model_files())]
        if not times:
            return
        for path in self.output_dir.iterdir():
            if path.name.startswith((".", "checkpoint-", "damaged-")) or path.is_symlink():
                continue
            files = [path] if path.is_file() else _model_files_in(path)
            is_new = any(each.stat().st_mtime >= min(times) - _SECONDS_OF_SLACK for each in files)
            is_another_run = (path / self.folder.record_path.name).is_file()
            if is_new and not is_another_run:
                yield path


def _model_files_in(folder: Path) -> list[Path]:
    return sorted({path for name in _MODEL_FILES for path in folder.glob(name) if path.is_file()})
