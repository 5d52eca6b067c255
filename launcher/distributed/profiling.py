"""`--trace`: a profiler trace of three early steps on every rank, and where their time went."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import DeviceType

from launcher import terminal
from launcher.distributed.utils import all_gather_object
from launcher.runs.folder import RunFolder
from launcher.storage.bucket import filling

_STEPS = 3
_COMMUNICATION = "all-gather, reduce-scatter and all-reduce"
_REST = "Python, data and waiting"
# The first pattern that an operator's or a kernel's name matches gives its part.
_PARTS = {
    _COMMUNICATION: r"nccl|gloo|c10d|FSDP::|all_?(gather|reduce)",
    "attention": r"attention|flash|fmha",
    "matrix products": r"mm_?$|gemm|matmul|cutlass|nvjet",
    "optimizer": r"adam|multi_tensor|_foreach_(?!copy)|Optimizer\.",
    "other operators": r"^aten::|kernel|Memcpy|triton|CompiledFxGraph",
}


@contextmanager
def tracing(find_folder: Callable[[], RunFolder]) -> Iterator[Callable[[], None]]:
    """Yields what every rank calls after each update. Steps 2 to 4 are traced."""
    steps, seconds = 0, Counter[str]()
    rank, folder = 0, RunFolder(Path())
    summary = [f"--trace needs {1 + _STEPS} steps to say where the time went"]

    def write(trace: Any) -> None:
        if steps > 1:
            _write(trace, folder, rank)
            seconds.update(seconds_by_part(trace.events()))

    def after_a_step() -> None:
        nonlocal steps, rank, folder, summary
        steps += 1
        if steps == 1:  # a script may have left the process group by the time that we write
            rank, folder = dist.get_rank() if dist.is_initialized() else 0, find_folder()
        trace.step()
        if steps == 1 + _STEPS:
            summary = list(_summary(all_gather_object(seconds), folder))

    schedule = torch.profiler.schedule(wait=0, warmup=1, active=_STEPS, repeat=1)
    try:
        with torch.profiler.profile(schedule=schedule, on_trace_ready=write) as trace:
            yield after_a_step
    finally:
        if steps and rank == 0:
            terminal.err.print("\n".join(summary))


def _write(trace: Any, run: RunFolder, rank: int) -> None:
    name = Path(f"logs/rank-{rank}.trace.json" if rank else "trace.json")
    with filling(run.path) as local:
        (local / name).parent.mkdir(parents=True, exist_ok=True)
        trace.export_chrome_trace(str(local / name))


def seconds_by_part(events: list[Any]) -> dict[str, float]:
    """Returns a step's time in a GPU's kernels, or without a GPU in the training thread."""
    on_the_host = [each for each in events if each.device_type == DeviceType.CPU]
    steps = [each for each in on_the_host if each.name.startswith("ProfilerStep")]
    kernels = [e for e in events if e.device_type == DeviceType.CUDA and not e.is_user_annotation]
    thread = steps[0].thread if steps else None
    parts = _kernel_times(kernels) if kernels else _operator_times(on_the_host, thread)
    parts[_REST] = max(sum(each.cpu_time_total for each in steps) - sum(parts.values()), 0)
    return {part: microseconds / 1e6 / _STEPS for part, microseconds in parts.items()}


def _part_of(event: Any) -> str | None:
    return next((part for part, rule in _PARTS.items() if re.search(rule, event.name, re.I)), None)


def _operator_times(events: list[Any], thread: int | None) -> dict[str, float]:
    """Counts the training thread's operators, and gloo's collectives while none of those runs."""
    times = dict.fromkeys(_PARTS, 0.0)
    operators, collectives = [], []
    for each in events:
        if each.name.startswith("gloo:"):  # they have threads of their own
            collectives.append(each.time_range)
        elif each.thread == thread and (part := _part_of(each)):
            times[part] += each.self_cpu_time_total
            operators.append(each.time_range)
    times[_COMMUNICATION] += _time_covered(operators + collectives) - _time_covered(operators)
    return times


def _kernel_times(kernels: list[Any]) -> dict[str, float]:
    """Counts each moment once. Communication comes last, and gets only what nothing hides."""
    intervals = defaultdict(list)
    for each in kernels:
        intervals[_part_of(each)].append(each.time_range)
    times: dict[str, float] = {}
    so_far = []
    for part in reversed(_PARTS):
        so_far += intervals[part]
        times[part] = _time_covered(so_far) - sum(times.values())
    return times


def _time_covered(intervals: list[Any]) -> float:
    covered, until = 0.0, -inf
    for each in sorted(intervals, key=lambda each: each.start):
        covered += max(each.end - max(each.start, until), 0)
        until = max(until, each.end)
    return covered


def _summary(ranks: list[Counter[str]], run: RunFolder) -> Iterator[str]:
    whole = fmean(sum(each.values()) for each in ranks)
    yield f"where the time of a traced step went ({whole:.3g} s, mean of the ranks):"
    for part in (*_PARTS, _REST):
        shares = [each[part] / (whole or 1) for each in ranks]
        yield f"  {fmean(shares):4.0%}  {part} ({min(shares):.0%} to {max(shares):.0%} by rank)"
    others = ", and the other ranks' are in logs/ beside it" if len(ranks) > 1 else ""
    yield f"  the trace is {run.path / 'trace.json'}{others}"
