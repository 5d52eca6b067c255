"""Starting this machine's ranks on torch elastic, and waiting for them."""

import logging
import multiprocessing
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed import DistError
from torch.distributed.elastic.agent.server.api import WorkerSpec
from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousParameters
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

from launcher.diagnostics import RunError
from launcher.launch.agent import Agent
from launcher.launch.machines import LOOPBACK, MeetingPoint
from launcher.launch.rank import Work, run_own_rank, tell
from launcher.runs.failure import Failure, leave_report
from launcher.signals import catching_stop_signals


@dataclass(frozen=True)
class Outcome:
    status: int
    failure: Failure | None = None


def start_ranks(work: Work, point: MeetingPoint) -> Outcome:
    if not work.settings.debug:
        logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
        logging.getLogger("torch.distributed.elastic.agent.server.api").setLevel(logging.CRITICAL)
    context = multiprocessing.get_context("fork" if _can_fork(work) else "spawn")
    with tempfile.TemporaryDirectory() as reports:
        try:
            agent = Agent(_worker_spec(work, point), work, context, Path(reports))
            with catching_stop_signals(agent.request_stop):
                result = agent.run()
        except (DistError, RendezvousError) as lost:
            message = f"a machine left before the ranks could start: {str(lost).splitlines()[0]}"
            raise RunError.of("machine-lost", message, hint="its own output says why") from None
    if agent.failure:
        tell(agent.failure)
        leave_report(agent.failure)
        return Outcome(agent.failure.status, agent.failure)
    if agent.signal:
        return Outcome(128 + agent.signal)
    return Outcome(int(result.is_failed()))


def _worker_spec(work: Work, point: MeetingPoint) -> WorkerSpec:
    settings = work.settings
    address = LOOPBACK if point.is_loopback else None
    timeout = int(max(settings.hang_timeout, settings.join_timeout))  # others may be tokenizing
    options: dict[str, Any] = {"timeout": timeout, "rank": settings.machine_rank}
    if settings.rdzv_backend == "c10d":
        options = {"join_timeout": timeout, "is_host": point.is_host}
    parameters = RendezvousParameters(
        backend=settings.rdzv_backend,
        endpoint=f"{point.host}:{point.port}",
        run_id="launcher",
        min_nodes=settings.num_machines,
        max_nodes=settings.num_machines,
        local_addr=address,
        **options,
    )
    return WorkerSpec(
        role="rank",
        local_world_size=settings.ranks_per_machine,
        entrypoint=run_own_rank,
        rdzv_handler=get_rendezvous_handler(parameters),
        max_restarts=settings.max_restarts,
        monitor_interval=0.05,
        local_addr=address,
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
