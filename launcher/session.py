"""The lifecycle of a run: its folder's lease, its record, stop signals, and the watchdog.

The built-in trainer, Trainer scripts and plain loops each train inside one `RunSession`. Nothing
else writes a run's status.
"""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist

from launcher import terminal
from launcher.config.options import Options
from launcher.diagnostics import Diagnostic, LauncherError, VerificationError, error, note
from launcher.distributed.device import Placement
from launcher.distributed.utils import (
    all_gather_object,
    broadcast_object,
    is_rank0,
    run_on_rank0,
    serve_rank0,
)
from launcher.distributed.watchdog import Watchdog
from launcher.libraries import library_versions
from launcher.process import Interruptions
from launcher.runs.failure import NO_FAILURE, Failure
from launcher.runs.folder import RunFolder
from launcher.runs.record import Attempt
from launcher.runs.saved import changed_values, record_from_here
from launcher.storage import lease


class RunSession:
    """Holds the folder's lease inside `with`, and records how the run ends. All ranks use it."""

    watchdog: Watchdog  # inside `supervising`

    def __init__(
        self, folder: RunFolder, save_minutes: float = 0, interruptions: Interruptions | None = None
    ) -> None:
        self.folder, self.interruptions = folder, interruptions or Interruptions()
        self.has_begun = False
        self._save_minutes, self._last_save = save_minutes, time.monotonic()
        self._lock = ExitStack()

    def __enter__(self) -> Self:
        held: list[lease.Lease] = []
        show = cache(lambda text: terminal.report([note("lease", f"waiting: {text}")]))

        def take(tell_the_others: Callable[[str], None]) -> None:
            def waiting(text: str) -> None:
                show(text)
                tell_the_others(text)  # whose collective would time out

            held.append(self._lock.enter_context(self.folder.locked(waiting)))

        serve_rank0(take, lambda _: None, None)
        (shared,) = broadcast_object(held)
        if not is_rank0():
            self._lock.enter_context(lease.sharing(shared))
        return self

    def __exit__(self, _: Any, raised: BaseException | None, __: Any) -> None:
        with self._lock:
            if isinstance(raised, Exception):
                self._blame_a_takeover()
            if raised and not (isinstance(raised, SystemExit) and not raised.code):
                self.record_failure(raised)
            elif self._is_running():
                self.record(status="succeeded")

    @property
    def log(self) -> Path:
        return self.folder.log(dist.get_rank())

    @property
    def is_time_to_save(self) -> bool:
        """Whether `save_minutes` have passed since the last save, by this rank's own clock."""
        return 0 < 60 * self._save_minutes <= time.monotonic() - self._last_save

    def unshared(self) -> Diagnostic | None:
        """Returns an error if some rank does not see the files that rank 0 writes to the folder."""
        folder = self.folder.path
        probe = folder / f".probe-{broadcast_object(uuid.uuid4().hex)}"
        run_on_rank0(probe.touch)
        # Listing the folder makes a network file system look again.
        seen = all_gather_object(folder.is_dir() and probe in list(folder.iterdir()))
        run_on_rank0(probe.unlink)
        if all(seen):
            return None
        message = f"rank {seen.index(False)} does not see rank 0's run folder, {folder}"
        hint = "give an --output_dir on a file system that all machines share"
        return error("folder-not-shared", message, hint=hint)

    def begin(
        self, placement: Placement, step: int, history: RunFolder | None = None, **facts: Any
    ) -> None:
        """Marks the run as running, with the metrics up to `step` of `history` or of its own.

        Until then, an earlier run in the folder keeps its record. `facts` are keys of the record.
        """

        def open_the_record() -> None:
            self._open_record(placement, facts | {"settings": placement.requested})
            self.folder.keep_history(step, of=history or self.folder)
            self.folder.upload()

        run_on_rank0(open_the_record)
        self.has_begun = True

    @contextmanager
    def supervising(self, hang_timeout: float) -> Iterator[None]:
        """Notes stop signals in place of dying of them, and ends this rank if it hangs."""
        self.watchdog, self._last_save = Watchdog(self.log, hang_timeout), time.monotonic()
        with self.interruptions.caught(), self.watchdog:
            yield

    def record(self, **changes: Any) -> None:
        """Writes these keys of the record, on rank 0 only."""
        if is_rank0():
            self.folder.update_record(**changes)

    def record_save(self, step: int, **facts: Any) -> None:
        self._last_save = time.monotonic()
        self.record(last_save={"step": step, **facts})

    def record_stop(self) -> None:
        self.record(status="stopped")

    def record_failure(self, raised: BaseException) -> None:
        """Records a failure as rank 0 saw it. Only our launcher knows which rank was the cause."""
        failure = replace(Failure.of(raised, 0, 0), rank=None, machine=None)
        with suppress(OSError, LauncherError):  # on a full disk, the first cause is the one to tell
            if self._is_running():
                attempts = Attempt.of_this_rank().failed_in(self.folder.record(), failure.code)
                changes = failure.fields() | {"status": "failed", "attempts": attempts}
                if isinstance(raised, VerificationError):
                    changes["differences"] = [each.to_json() for each in raised.diagnostics]
                self.record(**changes)

    def _blame_a_takeover(self) -> None:
        """Raises if the lease is lost, since any other error then only follows from that."""
        try:
            lease.confirm(self.folder.path)
        except (OSError, LauncherError) as failure:
            if isinstance(failure, LauncherError) and failure.diagnostics[0].code == "lease-lost":
                raise

    def _is_running(self) -> bool:
        return self.has_begun and is_rank0() and self.folder.record().status == "running"

    def _open_record(self, placement: Placement, facts: dict[str, Any]) -> None:
        attempt, earlier = Attempt.of_this_rank(), record_from_here(self.folder)
        options = {part: now for part, now in facts.items() if isinstance(now, Options)}
        changed = {
            key: {"from": then, "to": value}
            for part, now in options.items()
            for key, then, value in changed_values(getattr(earlier, part), now)
        }
        self.folder.update_record(
            status="running",
            **NO_FAILURE,
            launch_id=attempt.launch_id,
            attempts=attempt.opened_in(earlier, changed),
            working_directory=str(Path.cwd()),
            adapted=[asdict(each) for each in placement.adapted],
            device=placement.device,
            versions=library_versions(),
            **{"observed": None} | facts | {part: now.to_json() for part, now in options.items()},
        )


def close_record(folder: RunFolder, restart: int, failure: Failure | None) -> None:
    """Records from the launcher how the ranks have ended.

    Ranks that were killed could not, and rank 0 may have seen only a closed connection.
    """
    with suppress(LauncherError, OSError), ExitStack() as stack:
        if not folder.record_path.exists():
            return
        stack.enter_context(folder.locked())
        record = folder.record()
        changes: dict[str, Any] = {}
        if record.status in ("running", "failed"):
            fields = failure.fields() if failure else NO_FAILURE
            changes = {"status": "failed" if failure else "stopped", **fields}
        if failure:
            changes["attempts"] = Attempt.of(os.getpid(), restart).failed_in(record, failure.code)
        if changes:
            folder.update_record(**changes)


def record_warnings(folder: RunFolder) -> None:
    """Records the warnings that the launcher has shown while the ranks ran, such as of a stall."""
    with suppress(LauncherError, OSError):
        if terminal.unrecorded_warnings and folder.record_path.exists():
            with folder.locked():
                folder.update_record()
