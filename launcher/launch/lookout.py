"""The launcher's eye on ranks that stand still: a warning early, and the right rank at the end."""

import time
from collections.abc import Mapping
from contextlib import suppress

import psutil

from launcher import terminal
from launcher.launch import failures
from launcher.launch.work import Work
from launcher.runs.failure import Failure
from launcher.runs.stalls import Blame, Stall, ask_for_stack, blame, read_stalls

_SECONDS_FOR_ALL_TO_REPORT = 3.0
_SECONDS_STOPPED = 15.0  # before a warning, when no rank is left to report


class Lookout:
    """For one start of the ranks."""

    def __init__(self, work: Work, attempt: str, pids: Mapping[int, int]) -> None:
        self._work, self._attempt, self._pids = work, attempt, pids
        self._last_look = self._calm_at = self._running_at = time.monotonic()
        self._has_warned = False

    def look(self) -> Failure | None:
        """Warns once for each stall. Ranks end a hang themselves, unless all here are stopped."""
        work, now = self._work, time.monotonic()
        if now - self._last_look < 1:
            return None
        self._last_look, stalls = now, self._stalls()
        self._calm_at = self._calm_at if stalls else now
        self._running_at = self._running_at if self._all_are_stopped() else now
        if now - self._running_at > work.settings.hang_timeout + 5:
            return failures.hang(self._culprit(stalls), work.settings, work.log_of)
        stopped_for = now - self._running_at
        is_due = now - self._calm_at > _SECONDS_FOR_ALL_TO_REPORT or stopped_for > _SECONDS_STOPPED
        if is_due and not self._has_warned:
            seconds = max([stopped_for, *(stall.seconds for stall in stalls.values())])
            said = failures.stall(self._culprit(stalls), seconds, work.settings, work.log_of)
            terminal.report([said])
        self._has_warned = is_due
        return None

    def explain(self, failure: Failure, alive: list[int]) -> Failure:
        """A timeout or NCCL's abort strikes a rank that waits, not the one that it waits for."""
        work, stalls = self._work, self._stalls()
        is_late = any(each.seconds > 0.7 * work.settings.hang_timeout for each in stalls.values())
        if is_late and (failure.timed_out or failure.code in ("rank-crashed", "rank-hung")):
            return failures.hang(self._culprit(stalls), work.settings, work.log_of)
        if failure.timed_out and alive:
            culprit = Blame(alive, "the others timed out waiting", [])
            return failures.hang(culprit, work.settings, work.log_of)
        return failure

    def _stalls(self) -> dict[int, Stall]:
        folder, ranks = self._work.folder, self._work.settings.num_processes
        return read_stalls(folder().log, ranks, self._attempt) if folder else {}

    def _culprit(self, stalls: Mapping[int, Stall]) -> Blame:
        if not stalls:
            return Blame(list(self._pids), "its process is stopped", [])
        found = blame(stalls, self._work.settings.num_processes)
        rank = next(iter(found.ranks), -1)
        if found.stack or rank not in self._pids or not (log := self._work.log_of(rank)):
            return found
        pid = self._pids[rank]
        return Blame(found.ranks, f"{found.reason} (process {pid})", ask_for_stack(pid, log))

    def _all_are_stopped(self) -> bool:
        with suppress(psutil.Error):
            states = {psutil.Process(pid).status() for pid in self._pids.values()}
            return states - {psutil.STATUS_ZOMBIE} == {psutil.STATUS_STOPPED}
        return False
