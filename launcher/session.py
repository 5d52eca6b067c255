"""The session."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from launcher import terminal
from launcher.config.options import Options
from launcher.diagnostics import Diagnostic, LauncherError, VerificationError, note
from launcher.distributed.device import Placement
from launcher.distributed.utils import is_rank0
from launcher.libraries import library_versions
from launcher.runs.checkpoints import Checkpoint
from launcher.runs.failure import NO_FAILURE, Failure
from launcher.runs.folder import RunFolder
from launcher.runs.record import Attempt
from launcher.runs.saved import changed_values, changes_since, record_from_here


def record(folder: RunFolder, **changes: Any) -> None:
    """Any rank may call it."""
    if is_rank0():
        folder.update_record(**changes)


def open_record(folder: RunFolder, placement: Placement, facts: Mapping[str, Any]) -> None:
    as_json = {k: v.to_json() if isinstance(v, Options) else v for k, v in facts.items()}
    attempt, saved = Attempt.of_this_rank(), record_from_here(folder) or {}
    changed = {
        key: {"from": then, "to": value}
        for part, now in {"settings": placement.requested, **facts}.items()
        if isinstance(now, Options)
        for key, then, value in changed_values(saved.get(part, {}), now)
    }
    folder.update_record(
        status="running",
        **NO_FAILURE,
        launch_id=attempt.launch_id,
        attempts=attempt.opened_in(saved, changed),
        working_directory=str(Path.cwd()),
        settings=placement.requested.to_json(),
        adapted=[asdict(each) for each in placement.adapted],
        device=placement.device,
        observed=None,
        versions=library_versions(),
        **as_json,
    )


def resume_note(
    folder: RunFolder, checkpoint: Checkpoint | None, facts: Mapping[str, Any]
) -> Diagnostic:
    if checkpoint is None:
        return note("resume", "there is no checkpoint yet, so the run starts afresh")
    saved = record_from_here(folder) or {}
    changed = "".join(
        f"\n  {change}"
        for key, now in facts.items()
        if isinstance(now, Options)
        for change in changes_since(saved.get(key, {}), now)
    )
    return note("resume", f"continuing from {checkpoint.path}{changed}")


@contextmanager
def recording_failure(folder: RunFolder) -> Iterator[None]:
    """As rank 0 saw it, which may be another rank's doing. Our own launcher knows whose."""
    try:
        yield
    except Exception as raised:
        found = raised.diagnostics if isinstance(raised, VerificationError) else ()
        failure = replace(Failure.of(raised, 0, 0), rank=None, machine=None)
        try:
            record(
                folder,
                status="failed",
                attempts=Attempt.of_this_rank().failed_in(folder.record() or {}, failure.code),
                differences=[each.to_json() for each in found],
                **failure.fields(),
            )
        except OSError as unwritable:  # on a full disk, the first cause is the one to tell
            print(f"cannot update the record: {unwritable}")
        raise


def close_record(folder: RunFolder, restart: int, failure: Failure | None) -> None:
    """Ranks that were killed could not, and rank 0 may have seen only a closed connection."""
    if (failure and failure.status == LauncherError.exit_status) or not folder.record_path.exists():
        return
    with suppress(LauncherError, OSError), folder.locked():
        record = folder.record() or {}
        changes: dict[str, Any] = {}
        if record.get("status") in ("running", "failed"):
            fields = failure.fields() if failure else NO_FAILURE
            changes = {"status": "failed" if failure else "stopped", **fields}
        if failure:
            changes["attempts"] = Attempt.of(os.getpid(), restart).failed_in(record, failure.code)
        if changes:
            folder.update_record(**changes)


def record_warnings(folder: RunFolder) -> None:
    """Adds those that the launcher has shown while the ranks ran, such as of a stall."""
    if terminal.unrecorded_warnings and folder.record_path.exists():
        with suppress(LauncherError, OSError), folder.locked():
            folder.update_record()
