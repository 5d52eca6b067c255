"""Starting this machine's ranks on torch elastic, and waiting for them."""

import logging
import multiprocessing
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.elastic.agent.server.api import WorkerSpec
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from launcher.launch.agent import Agent
from launcher.launch.machines import MeetingPoint
from launcher.launch.rank import run_own_rank, tell
from launcher.launch.work import Work
from launcher.runs.failure import Failure, leave_report
from launcher.signals import catching_stop_signals


@dataclass(frozen=True)
class Outcome:
    status: int
    failure: Failure | None = None


def start_ranks(work: Work, point: MeetingPoint, leaner: Iterable[Work] = ()) -> Outcome:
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


class _OverOurLine(StaticTCPRendezvous):
    """The roll call has numbered the machines already."""

    def __init__(self, point: MeetingPoint) -> None:
        super().__init__(point.host, point.port, point.machine, point.machines, "launcher", 0)
        self._line: Any = point.line

    def next_rendezvous(self) -> RendezvousInfo:
        first_rank = RendezvousStoreInfo(self.master_addr, self.master_port)
        return RendezvousInfo(self._line, self.rank, self.world_size, first_rank)


def _worker_spec(work: Work, point: MeetingPoint) -> WorkerSpec:
    return WorkerSpec(
        role="rank",
        local_world_size=work.settings.ranks_per_machine,
        entrypoint=run_own_rank,
        rdzv_handler=_OverOurLine(point),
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
