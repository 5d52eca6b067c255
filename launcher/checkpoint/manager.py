"""Saving checkpoints, choosing the one to resume from, and restoring it. Call it all on every rank.

The built-in trainer, Trainer scripts and plain loops all commit their checkpoints through here.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError

from launcher.checkpoint.shard_files import WatchedWriter, shard_reader
from launcher.checkpoint.stateful import Stateful, gathered, own_shards
from launcher.diagnostics import Diagnostic, LauncherError, RunError, error, has_errors, warning
from launcher.distributed import utils
from launcher.distributed.watchdog import Watchdog
from launcher.runs.checkpoints import DESCRIPTION, TENSORS, Checkpoint, CheckpointStorage, describe
from launcher.storage.bucket import files_in, filling, is_in_a_bucket

Identity = Mapping[str, Any]  # of JSON values
ResumeCheck = Callable[[Checkpoint], Iterable[Diagnostic]]

START_OVER = "choose another --output_dir, or pass --overwrite_output_dir to start over"


def identity_errors(identity: Identity, checkpoint: Checkpoint) -> Iterator[Diagnostic]:
    """Compares what a resumed run must share with its checkpoint, by the keys that both have."""
    saved = checkpoint.manifest()["identity"]
    for key, value in identity.items():
        if saved.get(key, value) != value:
            message = f"{checkpoint.path} has another {key}: {saved[key]}, not {value}"
            yield error("other-job", message, hint=START_OVER)


@dataclass(frozen=True)
class ResumePoint:
    """The checkpoint to resume from, with the damaged newer ones and the warnings to show."""

    checkpoint: Checkpoint | None = None
    damaged: tuple[Checkpoint, ...] = ()
    remarks: tuple[Diagnostic, ...] = ()


def shared_damage(checkpoint: Checkpoint) -> str | None:
    """Returns what is wrong with a checkpoint, if anything. The ranks share the reading."""
    share = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return next(filter(None, utils.all_gather_object(checkpoint.damage(*share))), None)


def latest_valid(candidates: Sequence[Checkpoint], check: ResumeCheck) -> ResumePoint:
    """Returns the first undamaged checkpoint, or raises `check`'s errors. It changes nothing."""
    damaged = {}
    for checkpoint in utils.broadcast_object(candidates):
        if damage := shared_damage(checkpoint):
            damaged[checkpoint] = f"{checkpoint.path.name} is damaged: {damage}"
            continue
        remarks = utils.broadcast_object(list(check(checkpoint)) if utils.is_rank0() else [])
        if has_errors(remarks):
            raise LauncherError(*remarks)
        skipped = [warning("damaged-checkpoint", f"{d}; skipping it") for d in damaged.values()]
        return ResumePoint(checkpoint, tuple(damaged), (*skipped, *remarks))
    if damaged:
        message = f"every checkpoint is damaged: {'; '.join(damaged.values())}"
        hint = "put a copy of one in its place, or start anew in another --output_dir"
        raise LauncherError.of("damaged-checkpoint", message, hint=hint)
    return ResumePoint()


@dataclass
class CheckpointManager:
    """Saves named `Stateful`s. Inside `with`, shards are written while training goes on."""

    storage: CheckpointStorage[Any]
    watchdog: Watchdog
    states: Mapping[str, Stateful] = field(default_factory=dict)
    sharded: bool = True  # else rank 0 gathers and writes everything, and on a disk all wait
    keep: int = 0  # the newest so many; 0 keeps all

    def __enter__(self) -> Self:
        utils.io_group()  # made now, since the thread must not make a group while training goes on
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

    def save(
        self,
        step: int,
        facts: Mapping[str, Any],
        add_files: Callable[[Path], None],
        best_step: int | None = None,
    ) -> None:
        """Saves all states. `facts` go into the manifest, and rank 0 calls `add_files`."""
        self.wait()
        state = {name: each.state_dict() for name, each in self.states.items()}
        if self.sharded:
            with self.watchdog.io_in_progress():
                state = own_shards(state)
        else:
            state = gathered(state, self.watchdog.beat_for_all)
        arguments = (self.storage.at(step), state, facts, add_files, best_step)
        self._writing = self._thread.submit(self._write, *arguments)
        if not (self.sharded or is_in_a_bucket(self.storage.folder)):
            self.wait()

    def commit(self, checkpoint: Checkpoint, files: list[Path], facts: Mapping[str, Any]) -> None:
        """Completes a checkpoint whose files are written. Each rank checksums its own `files`."""
        with self.watchdog.io_in_progress():
            own = describe(files, checkpoint.staging)
        self._seal(checkpoint, own, facts)

    def _seal(self, checkpoint: Checkpoint, own: dict[str, Any], facts: Mapping[str, Any]) -> None:
        shares = utils.all_gather_object(own, utils.io_group())

        def write_the_manifest() -> None:
            listed = {name: entry for share in shares for name, entry in share.items()}
            with self.watchdog.io_in_progress():
                checkpoint.commit(listed, **facts)

        utils.run_on_rank0(write_the_manifest, utils.io_group())

    def restore(self, checkpoint: Checkpoint, *names: str) -> None:
        """Loads the states with these names, or all of them."""
        listed = shard_reader(checkpoint.path / TENSORS).read_metadata()
        stored = {tuple(path[:2]) for path in listed.planner_data.values()}

        def fill(name: str, entries: dict[str, Any]) -> dict[str, Any]:
            found = {key: each for key, each in entries.items() if (name, key) in stored}
            if entries and not found:
                raise LauncherError.of("other-job", f"{checkpoint.path} holds no such {name}")
            dcp.load({name: found}, storage_reader=shard_reader(checkpoint.path / TENSORS))
            return found

        for name in names or self.states:
            self.states[name].restore(partial(fill, name))

    @property
    def has_failed(self) -> bool:
        """Whether this rank knows yet that the last save has failed. `wait` raises the cause."""
        return bool(self._writing and self._writing.done() and self._writing.exception())

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(
        self,
        checkpoint: Checkpoint,
        state: dict[str, Any],
        facts: Mapping[str, Any],
        add_files: Callable[[Path], None],
        best_step: int | None,
    ) -> None:
        with naming_the_cause(checkpoint):
            writer = WatchedWriter(checkpoint.staging / TENSORS, self.watchdog)
            if self.sharded:
                dcp.save(state, storage_writer=writer, process_group=utils.io_group())
            elif utils.is_rank0():
                dcp.save(state, storage_writer=writer, no_dist=True)
            state.clear()
            own = {f"{TENSORS}/{path.name}": entry for path, entry in writer.written.items()}
            if utils.is_rank0():
                with self.watchdog.io_in_progress(), filling(checkpoint.staging) as folder:
                    add_files(folder / DESCRIPTION)
                    beside = (each for each in files_in(folder) if each.parent != folder / TENSORS)
                    own |= describe(beside, folder)
            self._seal(checkpoint, own, facts)
            if utils.is_rank0():
                best = None if best_step is None else self.storage.at(best_step).path
                # If a bucket does not answer now, the next save prunes.
                with self.watchdog.io_in_progress(), suppress(RunError):
                    self.storage.prune(checkpoint, self.keep, best)
            dist.barrier(utils.io_group())


@contextmanager
def naming_the_cause(checkpoint: Checkpoint) -> Iterator[None]:
    """Turns a failed write into the error `save-failed`, and removes what was written."""
    try:
        yield
    except (OSError, SafetensorError, dcp.CheckpointException) as failure:
        causes = getattr(failure, "failures", {0: (failure, None)})
        cause = next(iter(causes.values()))[0]
        if isinstance(cause, LauncherError):  # as when the folder is another job's by now
            raise cause from None
        checkpoint.discard()
        message = f"cannot write {checkpoint.path}: {cause}"
        hint = "earlier checkpoints are intact; --resume continues once the folder can be written"
        raise RunError.of("save-failed", message, hint=hint) from None
