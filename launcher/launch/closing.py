"""The launcher's word in run.json, once the ranks are gone."""

import os
from contextlib import suppress
from typing import Any

from launcher import terminal
from launcher.diagnostics import LauncherError
from launcher.runs.attempts import Attempt
from launcher.runs.failure import NO_FAILURE, Failure
from launcher.runs.folder import RunFolder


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
