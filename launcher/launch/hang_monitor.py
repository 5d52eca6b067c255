"""Watches for ranks that stand still: it warns early, and names the right rank at the end."""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from launcher import terminal
from launcher.diagnostics import error, warning
from launcher.distributed import watchdog
from launcher.distributed.watchdog import Blame, Stall
from launcher.launch.rank import Work, see_the_log
from launcher.runs.failure import Failure

_SECONDS_FOR_ALL_TO_REPORT = 3.0
_SECONDS_STOPPED = 15.0  # before a warning, when no rank is left to report
_FRAMES_SHOWN = 8


class HangMonitor:
    """Reads the stall reports of one attempt's ranks, and their process states."""

    def __init__(self, work: Work, attempt: str, pids: Mapping[int, int]) -> None:
        self._work, self._attempt, self._pids = work, attempt, pids
        self._last_look = self._calm_at = self._running_at = time.monotonic()
        self._has_warned = False
        self._earlier_dumps: dict[Path, tuple[int, bytes] | None] = {}
        self._note_earlier_dumps()

    def look(self) -> Failure | None:
        """Warns once for each stall. Ranks end a hang themselves, unless all here are stopped."""
        timeout, now = self._work.settings.hang_timeout, time.monotonic()
        if now - self._last_look < 1:
            return None
        self._note_earlier_dumps()  # a script's logs are known only once it runs
        self._last_look, stalls = now, self._stalls()
        if not stalls:
            self._calm_at = now
        if not self._all_are_stopped():
            self._running_at = now
        stopped_for = now - self._running_at
        if stopped_for > timeout + 5:
            return self._hang(self._culprit(stalls))
        is_due = now - self._calm_at > _SECONDS_FOR_ALL_TO_REPORT or stopped_for > _SECONDS_STOPPED
        if is_due and not self._has_warned:
            seconds = max([stopped_for, *(stall.seconds for stall in stalls.values())])
            message = self._describe(self._culprit(stalls), f"made no progress for {seconds:.0f} s")
            hint = f"the job ends after --hang_timeout, {timeout:g} s"
            terminal.report([warning("rank-stalled", message, hint=hint)])
        self._has_warned = is_due
        return None

    def explain(self, failure: Failure, alive: list[int]) -> Failure:
        """Returns the hang behind `failure` if there is one, and else `failure`.

        A timeout or NCCL's abort strikes a rank that waits, not the one that it waits for.
        """
        timeout, stalls = self._work.settings.hang_timeout, self._stalls()
        if failure.rank is not None and failure.status == 1 and self._has_dumped(failure.rank):
            failure = self._hang(Blame([failure.rank], "its log has its stack", []))
        is_late = any(each.seconds > 0.7 * timeout for each in stalls.values())
        if is_late and (failure.timed_out or failure.code in ("rank-crashed", "rank-hung")):
            return self._hang(self._culprit(stalls))
        if failure.timed_out and alive:
            return self._hang(Blame(alive, "the others timed out waiting", []))
        return failure

    def _note_earlier_dumps(self) -> None:
        """Notes the dump in each new log. It is an earlier one, as a rank dumps only after 5 s."""
        for log in filter(None, map(self._work.log_of, self._pids)):
            if log not in self._earlier_dumps:
                self._earlier_dumps[log] = watchdog.last_timeout_dump(log)

    def _has_dumped(self, rank: int) -> bool:
        """Whether the rank's own watchdog has ended it, in this start of the ranks."""
        log = self._work.log_of(rank)
        if log is None or log not in self._earlier_dumps:
            return False
        return watchdog.last_timeout_dump(log) not in (None, self._earlier_dumps[log])

    def _stalls(self) -> dict[int, Stall]:
        folder, ranks = self._work.folder, self._work.settings.num_processes
        return watchdog.read_stalls(folder().log, ranks, self._attempt) if folder else {}

    def _culprit(self, stalls: Mapping[int, Stall]) -> Blame:
        if not stalls:
            return Blame(list(self._pids), "its process is stopped", [])
        found = watchdog.blame(stalls, self._work.settings.num_processes)
        rank = next(iter(found.ranks), -1)
        if found.stack or rank not in self._pids or not (log := self._work.log_of(rank)):
            return found
        pid = self._pids[rank]
        return Blame(
            found.ranks, f"{found.reason} (process {pid})", watchdog.ask_for_stack(pid, log)
        )

    def _all_are_stopped(self) -> bool:
        with suppress(psutil.Error):
            states = {psutil.Process(pid).status() for pid in self._pids.values()}
            return states - {psutil.STATUS_ZOMBIE} == {psutil.STATUS_STOPPED}
        return False

    def _hang(self, culprit: Blame) -> Failure:
        settings, rank = self._work.settings, next(iter(culprit.ranks), None)
        message = self._describe(culprit, f"hung: no progress for {settings.hang_timeout:g} s")
        found = error("rank-hung", message, hint="if it is only slow, raise --hang_timeout")
        return Failure(1, (found,), rank, None if rank is None else settings.machine_of(rank))

    def _describe(self, culprit: Blame, what: str) -> str:
        settings, log = self._work.settings, self._work.log_of(next(iter(culprit.ranks), 0))
        who = f"rank {', '.join(map(str, culprit.ranks))}" if culprit.ranks else "all ranks"
        if culprit.ranks and settings.num_machines > 1:
            machines = sorted({settings.machine_of(rank) for rank in culprit.ranks})
            who += f" on machine {', '.join(map(str, machines))}"
        frames = "".join(f"\n    {frame}" for frame in culprit.stack[-_FRAMES_SHOWN:])
        return f"{who} {what}; {culprit.reason}{frames}{see_the_log(log)}"
