"""Starting this machine's ranks on torch elastic, and waiting for them.

Its stock agent ends a failed group with SIGTERM, which to our ranks means "save first", gives a
stop 30 seconds, and keeps the cause of a failure to itself.
"""

import logging
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.process import BaseProcess
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch.distributed.elastic.agent.server.api import (
    RunResult,
    SimpleElasticAgent,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous
from torch.distributed.elastic.utils.distributed import get_free_port

from launcher import terminal
from launcher.diagnostics import error, note, warning
from launcher.launch.hang_monitor import HangMonitor
from launcher.launch.rank import Work, from_exit, kills_for_memory, run_own_rank, tell
from launcher.launch.rendezvous import SECONDS_TO_SUSPECT, Neighbours, Rendezvous
from launcher.process import STOP_SIGNALS, catching_stop_signals
from launcher.runs.failure import Failure, leave_report
from launcher.session import close_record, record_warnings

_SECONDS_FOR_LAST_WORDS = 1.0


class Agent(SimpleElasticAgent):
    def __init__(
        self,
        spec: WorkerSpec,
        work: Work,
        leaner: Iterator[Work],
        point: Rendezvous,
        context: Any,
        reports: Path,
    ) -> None:
        super().__init__(spec)
        self._work, self._point, self._context, self._reports = work, point, context, reports
        self._ranks: dict[int, BaseProcess] = {}
        self._leaner, self._attempt, self._restarts = leaner, -1, 0
        self._kill_at = float("inf")
        self.signal = 0
        self.failure: Failure | None = None

    def request_stop(self, number: int, _: Any) -> None:
        """A signal handler. The ranks get the grace period, or none after a second Ctrl-C."""
        if self.signal:
            self._kill_at = 0 if number == signal.SIGINT else self._kill_at
            return
        self.signal, self._kill_at = number, time.monotonic() + self._work.settings.grace_period
        if not self._ranks:
            raise SystemExit(128 + number)
        for process in self._alive().values():
            with suppress(ProcessLookupError):
                os.kill(process.pid or 0, number)
        if number == signal.SIGINT:
            terminal.answer_ctrl_c(
                "\nsaving and stopping; Ctrl-C again stops at once, without saving\n"
            )

    def close_record(self) -> None:
        if self._point.machine == 0 and self._work.folder:
            close_record(self._work.folder(), self._attempt, self.failure)

    def record_warnings(self) -> None:
        if self._point.machine == 0 and self._work.folder:
            record_warnings(self._work.folder())

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        self._attempt += 1
        self.failure, self._kills_before = None, kills_for_memory()
        self._others = Neighbours(self._point, self._attempt)
        shared = {
            "MASTER_ADDR": worker_group.master_addr,
            # A new store for each attempt: the last one's keys would point at dead ranks.
            "MASTER_PORT": self._others.share("port", str(get_free_port())),
            "GROUP_RANK": worker_group.group_rank,
            "GROUP_WORLD_SIZE": worker_group.group_world_size,
            "LOCAL_WORLD_SIZE": len(worker_group.workers),
            "TORCHELASTIC_RESTART_COUNT": self._attempt,
        }
        for worker in worker_group.workers:
            own = {"RANK": worker.global_rank, "LOCAL_RANK": worker.local_rank}
            variables = shared | own | {"WORLD_SIZE": worker.world_size}
            strings = {name: str(value) for name, value in variables.items()}
            report, warnings = self._report(worker.global_rank), terminal.unrecorded_warnings
            arguments = (self._work, strings, os.getpid(), report, warnings)
            process = self._context.Process(target=run_own_rank, args=arguments)
            process.start()
            self._ranks[worker.global_rank] = process
        pids = {rank: process.pid or 0 for rank, process in self._ranks.items()}
        self._hang_monitor = HangMonitor(self._work, str(shared["MASTER_PORT"]), pids)
        return {each.local_rank: pids[each.global_rank] for each in worker_group.workers}

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        if time.monotonic() > self._kill_at:
            if self._kill_at:
                message = f"the ranks did not end within {self._work.settings.grace_period:g} s"
                terminal.report([error("killed", message, hint="raise --grace_period")])
            return self._ended(WorkerState.FAILED, restartable=False)
        codes = [process.exitcode for process in self._ranks.values()]
        stops = {128 + number for number in STOP_SIGNALS}
        if -self.signal in codes and self.signal:  # still starting, so there is nothing to save
            return self._ended(WorkerState.FAILED, restartable=False)
        elsewhere = self._others.failure()
        if elsewhere or any(code and code not in stops for code in codes):
            return self._fail(elsewhere)
        if None in codes:
            self._others.warn_of_silence()
            hang = self._hang_monitor.look()
            return self._fail(hang) if hang else RunResult(WorkerState.HEALTHY)
        if not self._others.finish() and not self.signal:
            return RunResult(WorkerState.HEALTHY)
        stopped = max((code - 128 for code in codes if code and code > 0), default=0)
        self.signal = stopped or (self.signal if any(codes) else 0)
        return self._ended(WorkerState.SUCCEEDED, restartable=False)

    def _fail(self, seen: Failure | None) -> RunResult:
        self.failure = failure = self._cause(seen)
        self._others.tell(failure)
        self._kill()
        is_final = failure.status in (2, 3) or failure.code == "machine-lost"
        restarts = not (is_final or self.signal) and self._gets_another_start(failure)
        if restarts and not self.signal:  # which may have come while a choice was made
            self.close_record()
            self._remaining_restarts = 1
        return self._ended(WorkerState.FAILED, restartable=restarts and not self.signal)

    def _gets_another_start(self, failure: Failure) -> bool:
        if failure.code == "out-of-memory" and self._work.backs_off:
            told = (replace(each, severity="warning", hint=None) for each in failure.diagnostics)
            terminal.report(told)
            return self._back_off()
        if self._restarts == (allowed := self._work.settings.max_restarts):
            return False
        self._restarts += 1
        tell(failure)
        terminal.report([note("restart", f"restarting the ranks, {self._restarts} of {allowed}")])
        return True

    def _back_off(self) -> bool:
        try:
            leaner = next(self._leaner, None)
        except Exception as raised:  # the lack of memory stays the cause to tell
            terminal.report([warning("back-off", f"no leaner choice could be made: {raised}")])
            return False
        self._work = leaner or self._work
        return bool(leaner)

    def _cause(self, seen: Failure | None) -> Failure:
        _wait(lambda: not self._alive(), _SECONDS_FOR_LAST_WORDS)
        told = [self._failure_of(rank, p.exitcode) for rank, p in self._ranks.items() if p.exitcode]
        first = min(filter(None, [*told, seen]), key=attrgetter("is_echo", "time"))
        elsewhere = partial(self._others.failure, SECONDS_TO_SUSPECT)
        if first.is_echo and self._point.machines > 1:
            _wait(elsewhere, SECONDS_TO_SUSPECT + 1)
        if first.status in (2, 3):  # every machine has it, and with its hint
            return first
        return elsewhere() or self._hang_monitor.explain(first, list(self._alive()))

    def _failure_of(self, rank: int, code: int) -> Failure:
        if self._report(rank).exists():
            return pickle.loads(self._report(rank).read_bytes())
        is_starved = self._work.device == "cpu" and kills_for_memory() > self._kills_before
        return from_exit(code, rank, self._work, is_starved=is_starved)

    def _exit_barrier(self) -> None:
        """`_monitor_workers` has waited for the other machines, where a signal can end it."""

    def _ended(self, state: WorkerState, *, restartable: bool) -> RunResult:
        if not restartable:
            self._remaining_restarts = 0
        return RunResult(state, return_values=dict.fromkeys(self._ranks))

    def _stop_workers(self, worker_group: WorkerGroup, *_: Any, **__: Any) -> None:
        self._shutdown()

    def _shutdown(self, *_: Any, **__: Any) -> None:
        self._kill()
        self._ranks = {}

    def _kill(self) -> None:
        for process in self._ranks.values():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid or 0, signal.SIGKILL)  # with whatever it started
            process.kill()
            process.join()

    def _alive(self) -> dict[int, BaseProcess]:
        return {rank: process for rank, process in self._ranks.items() if process.is_alive()}

    def _report(self, rank: int) -> Path:
        return self._reports / f"{self._attempt}-{rank}"


def _wait(condition: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)


@dataclass(frozen=True)
class Outcome:
    status: int
    failure: Failure | None = None


def start_ranks(work: Work, point: Rendezvous, leaner: Iterable[Work] = ()) -> Outcome:
    """`leaner` is what to try, in turn, each time that a rank runs out of memory."""
    settings = work.settings
    if not settings.debug:
        logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
        logging.getLogger("torch.distributed.elastic.agent.server.api").setLevel(logging.CRITICAL)
    context = multiprocessing.get_context("fork" if _can_fork(work) else "spawn")
    with tempfile.TemporaryDirectory() as reports:
        agent = Agent(_worker_spec(work, point), work, iter(leaner), point, context, Path(reports))
        point.gather("ready", True)
        # Until now, a machine's pulse may have waited for its tokenizer.
        point.line.patience = min(max(settings.join_timeout, 10), 120, settings.hang_timeout)
        with catching_stop_signals(agent.request_stop):
            result = agent.run()
    if agent.failure or agent.signal or result.is_failed():
        agent.close_record()
    else:
        agent.record_warnings()
    if agent.failure:
        tell(agent.failure)
        leave_report(agent.failure)
        return Outcome(agent.failure.status, agent.failure)
    if agent.signal:
        return Outcome(128 + agent.signal)
    return Outcome(int(result.is_failed()))


class _StaticRendezvous(StaticTCPRendezvous):
    """The roll call has numbered the machines already."""

    def __init__(self, point: Rendezvous) -> None:
        super().__init__(point.host, point.port, point.machine, point.machines, "launcher", 0)
        self._line: Any = point.line

    def next_rendezvous(self) -> RendezvousInfo:
        first_rank = RendezvousStoreInfo(self.master_addr, self.master_port)
        return RendezvousInfo(self._line, self.rank, self.world_size, first_rank)


def _worker_spec(work: Work, point: Rendezvous) -> WorkerSpec:
    return WorkerSpec(
        role="rank",
        local_world_size=work.settings.ranks_per_machine,
        entrypoint=run_own_rank,
        rdzv_handler=_StaticRendezvous(point),
        max_restarts=work.settings.max_restarts,
        monitor_interval=0.05,
    )


def _can_fork(work: Work) -> bool:
    """Forked ranks need not import torch and transformers again. macOS does not fork safely."""
    if not (work.inherits_imports and sys.platform == "linux"):
        return False
    if work.device == "cpu":
        return True
    probe = multiprocessing.get_context("fork").Process(target=_exit_unless_cuda_starts)
    probe.start()
    probe.join()
    return probe.exitcode == 0


def _exit_unless_cuda_starts() -> None:
    """It cannot, if any import has touched CUDA in the parent."""
    try:
        torch.cuda.init()
    except RuntimeError:
        sys.exit(1)
