"""The manager."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError

from launcher.checkpoint.stateful import Stateful, gathered, own_shards
from launcher.diagnostics import Diagnostic, LauncherError, RunError, error, has_errors, warning
from launcher.distributed.utils import all_gather_object, broadcast_object, io_group, is_rank0
from launcher.distributed.watchdog import Watchdog
from launcher.runs.checkpoints import (
    DESCRIPTION,
    TENSORS,
    Checkpoint,
    describe_files,
    list_checkpoints,
)

Identity = Mapping[str, Any]  # of JSON values
ResumeCheck = Callable[[Checkpoint], Iterable[Diagnostic]]

START_OVER = "choose another --output_dir, or pass --overwrite_output_dir to start over"


def identity_errors(
    identity: Identity, checkpoint: Checkpoint, assumed: Identity | None = None
) -> Iterator[Diagnostic]:
    """A key that the checkpoint lacks is newer than its release, and passes unless `assumed`."""
    saved = {**(assumed or {}), **checkpoint.manifest()["identity"]}
    for key, value in identity.items():
        if saved.get(key, value) != value:
            message = f"{checkpoint.path} has another {key}: {saved[key]}, not {value}"
            yield error("other-job", message, hint=START_OVER)


@dataclass(frozen=True)
class ResumePoint:
    checkpoint: Checkpoint | None = None
    damaged: tuple[Checkpoint, ...] = ()  # newer ones
    remarks: tuple[Diagnostic, ...] = ()
    branches: bool = False  # whether what the folder holds after the checkpoint must move aside


def shared_damage(checkpoint: Checkpoint) -> str | None:
    """Returns what is wrong with it. Call on every rank, if there are any: they share the work."""
    share = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return next(filter(None, all_gather_object(checkpoint.damage(*share))), None)


def latest_valid(candidates: Sequence[Checkpoint], objections: ResumeCheck) -> ResumePoint:
    """Changes nothing. Call on every rank, if there are any."""
    damaged = {}
    for checkpoint in broadcast_object(candidates):
        if damage := shared_damage(checkpoint):
            damaged[checkpoint] = f"{checkpoint.path.name} is damaged: {damage}"
            continue
        remarks = broadcast_object(list(objections(checkpoint)) if is_rank0() else [])
        if has_errors(remarks):
            raise LauncherError(*remarks)
        passed = (
            warning("damaged-checkpoint", f"{each}; passing over it") for each in damaged.values()
        )
        return ResumePoint(checkpoint, tuple(damaged), (*passed, *remarks))
    if damaged:
        message = f"no checkpoint to go on from is sound: {'; '.join(damaged.values())}"
        hint = "put a copy of one in its place, or start anew in another --output_dir"
        raise LauncherError.of("damaged-checkpoint", message, hint=hint)
    return ResumePoint()


@dataclass
class CheckpointManager:
    """Inside `with`, sharded checkpoints are written while training goes on."""

    folder: Path
    parts: Mapping[str, Stateful]
    identity: Identity
    watchdog: Watchdog
    sharded: bool = True  # else rank 0 gathers and writes everything, and all wait
    keep: int = 0  # the newest so many; 0 keeps all
    describe: Callable[[Path], None] = Path.mkdir  # on rank 0: adds files that hold no state

    def __enter__(self) -> Self:
        self._group = io_group()  # and apart, so that a save cannot interleave with training
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._writing: Future[None] | None = None
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        # All ranks raise a RunError together. After another error, the others may never come.
        if kind and not issubclass(kind, RunError):
            return
        try:
            self.wait()
        finally:
            self._thread.shutdown()

    def save(self, step: int, facts: Mapping[str, Any], spare: int | None = None) -> None:
        """`facts` go into the manifest. The checkpoint of step `spare` is not pruned."""
        self.wait()
        state = {name: part.state_dict() for name, part in self.parts.items()}
        if self.sharded:
            with self.watchdog.io_in_progress():
                state = own_shards(state)
        else:
            state = gathered(state, self.watchdog.beat_for_all)
        self._writing = self._thread.submit(
            self._write, Checkpoint.at(self.folder, step), state, facts, spare
        )
        if not self.sharded:
            self.wait()

    def restore(self, checkpoint: Checkpoint, *names: str) -> None:
        """The parts with these names, or all."""
        listed = dcp.FileSystemReader(checkpoint.path / TENSORS).read_metadata()
        stored = {tuple(path[:2]) for path in listed.planner_data.values()}

        def fill(name: str, entries: dict[str, Any]) -> dict[str, Any]:
            found = {key: each for key, each in entries.items() if (name, key) in stored}
            if entries and not found:
                raise LauncherError.of("other-job", f"{checkpoint.path} holds no such {name}")
            dcp.load({name: found}, checkpoint_id=checkpoint.path / TENSORS)
            return found

        for name in names or self.parts:
            self.parts[name].restore(partial(fill, name))

    @property
    def has_failed(self) -> bool:
        """As far as this rank knows yet. `wait` raises the cause."""
        return bool(self._writing and self._writing.done() and self._writing.exception())

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(
        self, checkpoint: Checkpoint, state: Any, facts: Mapping[str, Any], spare: int | None
    ) -> None:
        folder = checkpoint.partial
        with naming_the_cause(checkpoint):
            writer = WatchedWriter(folder / TENSORS, self.watchdog)
            if self.sharded:
                dcp.save(state, storage_writer=writer, process_group=self._group)
            elif is_rank0():
                dcp.save(state, storage_writer=writer, no_dist=True)
            state.clear()
            with self.watchdog.io_in_progress():
                own_files = self._finish_own_files(folder)
            listed = all_gather_object(own_files, self._group)
            if is_rank0():
                files = {name: entry for part in listed for name, entry in part.items()}
                with self.watchdog.io_in_progress():
                    checkpoint.commit(files, **facts, identity=self.identity)
                    self._prune(spare)
            dist.barrier(self._group)

    def _finish_own_files(self, folder: Path) -> dict[str, Any]:
        written = list((folder / TENSORS).glob(f"__{dist.get_rank()}_*"))
        if is_rank0():
            self.describe(folder / DESCRIPTION)
            written += [
                folder / TENSORS / ".metadata",
                *filter(Path.is_file, (folder / DESCRIPTION).rglob("*")),
            ]
        return describe_files(folder, written)

    def _prune(self, spare: int | None) -> None:
        for old in list_checkpoints(self.folder)[self.keep :] if self.keep else ():
            if old.step != spare:
                old.remove()


class WatchedWriter(dcp.FileSystemWriter):
    def __init__(self, folder: Path | str, watchdog: Watchdog) -> None:
        super().__init__(folder, per_thread_copy_ahead=0)
        self._watchdog = watchdog

    def write_data(self, plan: Any, planner: Any) -> Any:
        try:
            with self._watchdog.io_in_progress():
                return super().write_data(plan, planner)
        except RuntimeError as failure:  # torch.save buries a failed write under its own check
            raise (
                failure.__context__ if isinstance(failure.__context__, OSError) else failure
            ) from None


@contextmanager
def naming_the_cause(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, dcp.CheckpointException) as failure:
        shutil.rmtree(checkpoint.partial, ignore_errors=True)  # give the space back
        causes = getattr(failure, "failures", {0: (failure, None)})
        cause = next(iter(causes.values()))[0]
        raise RunError.of(
            "save-failed",
            f"cannot write {checkpoint.path}: {cause}",
            hint="earlier checkpoints are whole; make room, then --resume",
        ) from None
