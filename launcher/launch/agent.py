"""Starts this machine's ranks, watches them, and stops or restarts them.

torch elastic's agent does not serve. It ends a failed group with SIGTERM, which to our ranks means
"save first", gives a stop 30 seconds, and keeps the cause of a failure to itself.
"""

import math
import multiprocessing
import os
import pickle
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from multiprocessing.process import BaseProcess
from operator import attrgetter
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.distributed.elastic.utils.distributed import get_free_port

from launcher import terminal
from launcher.diagnostics import LauncherError, error, note, warning
from launcher.distributed import watchdog
from launcher.distributed.watchdog import Blame, Stall
from launcher.launch.rank import Work, from_exit, print_failure, run_own_rank, see_the_log
from launcher.launch.rendezvous import SECONDS_TO_SUSPECT, OtherMachines, Rendezvous
from launcher.process import STOP_SIGNALS, catching_stop_signals
from launcher.runs.failure import Failure, leave_report
from launcher.session import close_record, record_warnings

_KERNEL_COUNTS = Path("/proc/vmstat")
_POLL_SECONDS = 0.05
_SECONDS_TO_REPORT = 1.0  # that the other ranks get, once one has failed
_STOPPED = {128 + number for number in STOP_SIGNALS}  # the statuses of a rank that saved and ended
_REFUSED = (2, 3)  # the statuses of bad input and of a failed verification
_FOR_GOOD = ("machine-lost", "lease-lost")
_SECONDS_FOR_ALL_TO_REPORT = 3.0
_SECONDS_STOPPED = 15.0  # before a warning, when no rank is left to report
_FRAMES_SHOWN = 8


@dataclass(frozen=True)
class Outcome:
    status: int
    failure: Failure | None = None


def start_ranks(work: Work, point: Rendezvous, leaner: Iterable[Work] = ()) -> Outcome:
    """Runs `work` to its end. Each time that a rank runs out of memory, it tries a `leaner` one."""
    with tempfile.TemporaryDirectory() as reports:
        agent = Agent(work, point, leaner, Path(reports))
        # Until now, a machine's heartbeat may have waited for its tokenizer.
        settings = work.settings
        point.store.timeout = min(max(settings.join_timeout, 10), 120, settings.hang_timeout)
        with catching_stop_signals(agent.request_stop):
            failure = agent.run()
    agent.update_record(failure)
    if failure:
        print_failure(failure)
        leave_report(failure)
        return Outcome(failure.status, failure)
    return Outcome(128 + agent.signal if agent.signal else 0)


class Agent:
    """Supervises this machine's ranks through all their attempts."""

    def __init__(
        self, work: Work, point: Rendezvous, leaner: Iterable[Work], reports: Path
    ) -> None:
        """Waits until the other machines are ready too."""
        self._work, self._point, self._leaner, self._reports = work, point, iter(leaner), reports
        self._context: Any = multiprocessing.get_context("fork" if _can_fork(work) else "spawn")
        self._local_world_sizes = point.gather("ready", work.settings.ranks_per_machine)
        self._ranks: dict[int, BaseProcess] = {}
        self._attempt = self._restarts = 0  # a back-off is an attempt, and no restart
        self._kill_at = math.inf
        self.signal = 0  # the one that stopped the ranks

    def run(self) -> Failure | None:
        """Returns the failure that ended the last attempt, if one did."""
        while True:
            try:
                self._start_ranks()
                if failure := self._watch_ranks():
                    self._others.publish(failure)
            finally:
                self._kill_ranks()
            if not (failure and self._should_restart(failure)):
                return failure
            self.update_record(failure)
            self._ranks = {}
            if self.signal:  # it came while a leaner choice was being made
                return failure
            self._attempt += 1

    def request_stop(self, number: int, _: Any) -> None:
        """Handles a signal. The ranks get the grace period, or none after a second Ctrl-C."""
        if self.signal:
            if number == signal.SIGINT:
                self._kill_at = 0
            return
        self.signal, self._kill_at = number, time.monotonic() + self._work.settings.grace_period
        if not self._ranks:
            raise SystemExit(128 + number)
        for process in self._alive().values():
            with suppress(ProcessLookupError):
                os.kill(process.pid or 0, number)
        if number == signal.SIGINT:
            text = "\nsaving and stopping; Ctrl-C again stops at once, without saving\n"
            terminal.answer_ctrl_c(text)

    def update_record(self, failure: Failure | None) -> None:
        """Adds to the run's record what only the launcher knows of this attempt."""
        is_refused = failure and failure.status == LauncherError.exit_status
        if not self._work.folder or is_refused or (failure and failure.code == "lease-lost"):
            return
        folder = self._work.folder()
        with suppress(LauncherError):
            for rank in self._ranks if failure else ():
                folder.upload_the_logs_end(rank)
        if self._point.machine == 0 and (failure or self.signal):
            close_record(folder, self._attempt, failure)
        elif self._point.machine == 0:
            record_warnings(folder)

    def _start_ranks(self) -> None:
        sizes, machine = self._local_world_sizes, self._point.machine
        self._oom_kills_before = _oom_kill_count()
        self._others = OtherMachines(self._point, self._attempt)
        # Each attempt gets a new store: the last one's keys would point at dead ranks.
        port = self._others.broadcast("port", str(get_free_port()))
        for local_rank in range(sizes[machine]):
            rank = sum(sizes[:machine]) + local_rank
            variables = {
                "MASTER_ADDR": self._point.host,
                "MASTER_PORT": port,
                "RANK": rank,
                "WORLD_SIZE": sum(sizes),
                "LOCAL_RANK": local_rank,
                "LOCAL_WORLD_SIZE": sizes[machine],
                "GROUP_RANK": machine,
                "GROUP_WORLD_SIZE": len(sizes),
                "TORCHELASTIC_RESTART_COUNT": self._attempt,
            }
            report, warnings = self._report_path(rank), terminal.unrecorded_warnings
            arguments = (self._work, variables, os.getpid(), report, warnings)
            process = self._context.Process(target=run_own_rank, args=arguments)
            process.start()
            self._ranks[rank] = process
        pids = {rank: process.pid or 0 for rank, process in self._ranks.items()}
        self._hang_monitor = HangMonitor(self._work, port, pids, self._others)

    def _watch_ranks(self) -> Failure | None:
        """Waits until a rank fails on any machine, or all have ended, or a stop is overdue."""
        while time.monotonic() <= self._kill_at:
            codes = [process.exitcode for process in self._ranks.values()]
            if self.signal and -self.signal in codes:  # still starting, so there is nothing to save
                return None
            remote = self._others.failure()
            if remote or any(code and code not in _STOPPED for code in codes):
                return self._root_cause(remote)
            if None in codes:
                self._others.warn_of_silence()
                if hang := self._hang_monitor.look():
                    return self._root_cause(hang)
            elif self._others.finish() or self.signal:
                self.signal = max((code - 128 for code in codes if code), default=0)
                return None
            time.sleep(_POLL_SECONDS)
        if self._kill_at:
            message = f"the ranks did not end within {self._work.settings.grace_period:g} s"
            terminal.report([error("killed", message, hint="raise --grace_period")])
        return None

    def _root_cause(self, seen: Failure | None) -> Failure:
        """Returns the failure that came first, of which the others are consequences."""
        _wait(lambda: not self._alive(), _SECONDS_TO_REPORT)
        own = [self._failure_of(rank, p.exitcode) for rank, p in self._ranks.items() if p.exitcode]
        first = min(filter(None, [*own, seen]), key=attrgetter("is_echo", "time"))
        remote = partial(self._others.failure, SECONDS_TO_SUSPECT)
        if first.is_echo and self._point.machines > 1:
            _wait(remote, SECONDS_TO_SUSPECT + 1)
        if first.status in _REFUSED:  # every machine has it, and with its hint
            return first
        return remote() or self._hang_monitor.explain(first, list(self._alive()))

    def _failure_of(self, rank: int, code: int) -> Failure:
        if self._report_path(rank).exists():
            return pickle.loads(self._report_path(rank).read_bytes())
        is_starved = self._work.device == "cpu" and _oom_kill_count() > self._oom_kills_before
        return from_exit(code, rank, self._work, is_starved=is_starved)

    def _should_restart(self, failure: Failure) -> bool:
        if self.signal or failure.status in _REFUSED or failure.code in _FOR_GOOD:
            return False
        if failure.code == "out-of-memory" and self._work.backs_off:
            return self._back_off(failure)
        if self._restarts == (allowed := self._work.settings.max_restarts):
            return False
        self._restarts += 1
        print_failure(failure)
        terminal.report([note("restart", f"restarting the ranks, {self._restarts} of {allowed}")])
        return True

    def _back_off(self, failure: Failure) -> bool:
        """Changes to the next leaner work, and returns whether there was one."""
        terminal.report(replace(d, severity="warning", hint=None) for d in failure.diagnostics)
        try:
            leaner = next(self._leaner, None)
        except Exception as raised:  # the lack of memory stays the cause to report
            terminal.report(
                [warning("back-off", f"no choice with less memory could be made: {raised}")]
            )
            return False
        self._work = leaner or self._work
        return bool(leaner)

    def _kill_ranks(self) -> None:
        for process in self._ranks.values():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid or 0, signal.SIGKILL)  # with whatever it started
            process.kill()
            process.join()

    def _alive(self) -> dict[int, BaseProcess]:
        return {rank: process for rank, process in self._ranks.items() if process.is_alive()}

    def _report_path(self, rank: int) -> Path:
        return self._reports / f"{self._attempt}-{rank}"


def _wait(condition: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _oom_kill_count() -> int:
    """Returns how many processes Linux has killed for a lack of memory since it started."""
    counts = _KERNEL_COUNTS.read_text() if _KERNEL_COUNTS.exists() else ""
    return sum(map(int, re.findall(r"^oom_kill (\d+)", counts, re.MULTILINE)))


def _can_fork(work: Work) -> bool:
    """Whether ranks may be forked, which spares them the imports. macOS does not fork safely."""
    if not (work.inherits_imports and sys.platform == "linux"):
        return False
    if work.device == "cpu":  # torch still asks CUDA for its random state, if that has started
        return not torch.cuda.is_initialized()
    probe = multiprocessing.get_context("fork").Process(target=_exit_unless_cuda_starts)
    probe.start()
    probe.join()
    return probe.exitcode == 0


def _exit_unless_cuda_starts() -> None:
    """Exits with 1 if CUDA cannot start here, as when an import has touched it in the parent."""
    try:
        torch.cuda.init()
    except RuntimeError:
        sys.exit(1)


class HangMonitor:
    """Warns early of ranks that stand still, and names the right rank at the end.

    It reads the stall reports of one attempt's ranks, and their process states.
    """

    def __init__(
        self, work: Work, attempt: str, pids: Mapping[int, int], others: OtherMachines
    ) -> None:
        self._work, self._attempt, self._pids, self._others = work, attempt, pids, others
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
        """Returns all ranks' reports. Each launcher passes its own on: no disk need be shared."""
        folder = self._work.folder
        own = watchdog.read_stalls(folder().log, self._pids, self._attempt) if folder else {}
        shared = self._others.exchange("stalls", {str(k): asdict(v) for k, v in own.items()})
        return {int(rank): Stall(**stall) for each in shared for rank, stall in each.items()}

    def _culprit(self, stalls: Mapping[int, Stall]) -> Blame:
        if not stalls:
            return Blame(list(self._pids), "its process is stopped", [])
        found = watchdog.blame(stalls, self._work.settings.num_processes)
        rank = next(iter(found.ranks), -1)
        if found.stack or rank not in self._pids or not (log := self._work.log_of(rank)):
            return found
        pid = self._pids[rank]
        stack = watchdog.ask_for_stack(pid, log)
        return Blame(found.ranks, f"{found.reason} (process {pid})", stack)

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
