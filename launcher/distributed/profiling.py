"""`--trace`: a profiler trace of three early steps on every rank, and where their time went."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import DeviceType

from launcher import terminal
from launcher.distributed.utils import all_gather_object, is_rank0
from launcher.runs.folder import RunFolder
from launcher.storage.bucket import filling

_STEPS = 3
_REST = "Python, data and waiting"
# The first pattern that an operator's or a kernel's name matches gives its part.
_PARTS = {
    "all-gather, reduce-scatter and all-reduce": r"nccl|gloo|c10d|FSDP::|all_?(gather|reduce)",
    "attention": r"attention|flash|fmha",
    "matrix products": r"mm_?$|gemm|matmul|cutlass|nvjet",
    "optimizer": r"adam|multi_tensor|_foreach|Optimizer\.",
    "other operators": r"^aten::|kernel|Memcpy|triton",
}


@contextmanager
def tracing(folder: Callable[[], RunFolder]) -> Iterator[Callable[[], None]]:
    """Yields what every rank calls after each step. Steps 2 to 4 are traced."""
    summary: list[str] = []
    steps, seconds = 0, Counter[str]()

    def write(trace: Any) -> None:
        if steps > 1:
            _write(trace, folder())
            seconds.update(_seconds_by_part(trace.events()))

    def after_a_step() -> None:
        nonlocal steps
        steps += 1
        trace.step()
        if steps == 1 + _STEPS:
            summary.extend(_summary(all_gather_object(seconds), folder()))

    schedule = torch.profiler.schedule(wait=0, warmup=1, active=_STEPS, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=write) as trace:
        yield after_a_step
    if is_rank0():
        too_short = f"--trace needs {1 + _STEPS} steps to say where the time went"
        terminal.err.print("\n".join(summary) or too_short)


def _write(trace: Any, run: RunFolder) -> None:
    rank = dist.get_rank() if dist.is_initialized() else 0
    name = Path(f"logs/rank-{rank}.trace.json" if rank else "trace.json")
    with filling(run.path) as local:
        (local / name).parent.mkdir(parents=True, exist_ok=True)
        trace.export_chrome_trace(str(local / name))


def _seconds_by_part(events: list[Any]) -> dict[str, float]:
    """Returns the time of a GPU's kernels, or without a GPU that of the training thread."""
    on_the_host = [each for each in events if each.device_type == DeviceType.CPU]
    steps = [each for each in on_the_host if each.name.startswith("ProfilerStep")]
    kernels = [e for e in events if e.device_type == DeviceType.CUDA and not e.is_user_annotation]
    times = [(each.name, each.self_device_time_total) for each in kernels] or [
        (each.name, each.self_cpu_time_total)
        for each in on_the_host
        if steps and each.thread == steps[0].thread
    ]
    seconds = dict.fromkeys(_PARTS, 0.0)
    for name, microseconds in times:
        parts = (part for part, pattern in _PARTS.items() if re.search(pattern, name, re.I))
        if part := next(parts, None):
            seconds[part] += microseconds / 1e6 / _STEPS
    whole = sum(each.cpu_time_total for each in steps) / 1e6 / _STEPS
    return seconds | {_REST: max(whole - sum(seconds.values()), 0)}


def _summary(ranks: list[Counter[str]], run: RunFolder) -> Iterator[str]:
    whole = fmean(sum(each.values()) for each in ranks)
    yield f"where the time of a traced step went ({whole:.3g} s, mean of the ranks):"
    for part in (*_PARTS, _REST):
        shares = [each[part] / (whole or 1) for each in ranks]
        yield f"  {fmean(shares):4.0%}  {part} ({min(shares):.0%} to {max(shares):.0%} by rank)"
    yield f"  the traces are {run.path / 'trace.json'} and logs/rank-N.trace.json"
