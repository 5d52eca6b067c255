"""All that a job would need under each of several profiles, and the one to take."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from launcher.config.recipe import Recipe
from launcher.config.resolve import Request, resolve
from launcher.config.settings import Settings
from launcher.diagnostics import LauncherError
from launcher.distributed.device import place_on
from launcher.planning.auto import choose
from launcher.planning.job import UTILISATION, PlannedJob, traffic_of
from launcher.planning.memory_model import Estimate, Load, Sketch, rows_of
from launcher.planning.tracing import fake_ranks
from launcher.train.saving import DiskNeed, most_new_at_once

_MOST_ROWS, _MOST_TRACES = 1024, 4


@dataclass(frozen=True)
class Plan:
    figures: dict[str, Any]  # as JSON
    recommended: tuple[Settings, Recipe] | None


def make_plan(
    requests: Mapping[str, Request],
    job_under: Callable[[Settings], PlannedJob],
    progress: Callable[[Iterable[str]], Iterable[str]] = iter,
) -> Plan:
    """Plans each request, all of one world size. Without a global batch, each has its own steps."""
    planned: dict[str, _Planned] = {}
    refusals = {}
    for name in progress(requests):
        try:
            planned[name] = _plan(requests[name], job_under(resolve(requests[name])))
        except LauncherError as refusal:
            refusals[name] = refusal
    if not planned:
        raise next(iter(refusals.values()))
    fitting = (name for name in planned if planned[name].row["fits"])
    best = min(fitting, key=lambda name: planned[name].cost(), default=None)
    shown = planned[best or next(iter(planned))]
    job, hardware = shown.job, shown.job.hardware
    with fake_ranks(shown.asked.num_processes):
        shown.row["largest_batch_size"] = _traced_largest_batch(job, shown.estimate)
        parameters = job.planner.stats(job.spec.settings, of_all_ranks=True).parameters
    figures = {
        "parameters": parameters,
        "device": hardware.device,
        "gpu_memory_bytes": hardware.memory,
        "host_memory_bytes": hardware.host_memory,
        "gpu_has_bf16": hardware.has_bf16,
        "assumed": {"flops": hardware.flops, "utilisation": sorted(UTILISATION)},
        "profiles": {name: each.row for name, each in planned.items()},
        "refused": {name: each.diagnostics[0].message for name, each in refusals.items()},
        "recommended": best,
    }
    return Plan(figures, (shown.asked, shown.recipe) if best else None)


@dataclass(frozen=True)
class _Planned:
    job: PlannedJob
    asked: Settings
    recipe: Recipe
    estimate: Estimate
    row: dict[str, Any]

    def cost(self) -> tuple[Any, ...]:
        """Ranks profiles: auto, or else no offload, no recomputation, and the least traffic."""
        row, settings = self.row, self.asked
        return (
            not row["choice"],
            settings.fsdp_offload_params,
            settings.fsdp_activation_checkpointing,
            row["sent_between_machines_bytes"],
            row["sent_bytes"],
            settings.effective_strategy != settings.fsdp_sharding_strategy,
            -settings.fsdp_version,
            row["peak_bytes"],
        )


def _plan(request: Request, job: PlannedJob) -> _Planned:
    recipe, summary = job.spec.recipe, None
    if request.is_auto:
        choice = choose(request, job)
        request, recipe, summary = choice.request, choice.recipe, choice.summary.message
    settings = place_on(asked := resolve(request), job.hardware.device).settings
    with fake_ranks(settings.num_processes):
        estimate = job.planner.estimate(settings, job.load(settings, recipe.batch_size))
        return _Planned(job, asked, recipe, estimate, _row(job, estimate) | {"choice": summary})


def _row(job: PlannedJob, estimate: Estimate) -> dict[str, Any]:
    settings, load = estimate.settings, estimate.load
    spec, hardware, steps = job.spec.under(settings), job.hardware, job.workload.steps
    whole = job.planner.stats(settings, of_all_ranks=True)
    traffic = traffic_of(spec, job.planner.stats(settings), load)
    host = job.host_memory(settings, load, estimate.peak, estimate.offloaded)
    by_the_clock = job.saves_by_the_clock(settings, load)
    kept = most_new_at_once(spec.recipe, range(job.steps), 0, by_the_clock=by_the_clock)
    disk = DiskNeed.of(spec, whole, kept, range(job.workload.steps or 0))
    gathers = settings.fsdp_state_dict_type == "FULL_STATE_DICT"
    seconds = [job.seconds(settings, load, each) for each in UTILISATION]
    return {
        "strategy": settings.effective_strategy,
        "mesh": settings.mesh,
        "batch_size": load.batch_size,
        "gradient_accumulation_steps": load.grad_accum,
        "global_batch_size": job.workload.global_batch,
        "memory_bytes": estimate.memory,
        "peak_bytes": estimate.peak,
        "offloaded_bytes": estimate.offloaded,
        "gathered_checkpoint_bytes": disk.checkpoint if gathers else 0,
        "host_memory_bytes": host,
        "host_peak_bytes": sum(host.values()),
        "checkpoint_bytes": disk.checkpoint,
        "checkpoints": disk.checkpoints,
        "disk_bytes": disk.total,
        "sent_bytes": traffic.sent,
        "sent_between_machines_bytes": traffic.between_machines,
        "largest_batch_size": _sketched_largest_batch(job, estimate),
        "steps": steps,
        "tokens": job.workload.tokens,
        "step_seconds": seconds,
        "hours": steps and [steps * each / 3600 for each in seconds],
        "emulates_bf16": hardware.emulates_bf16(settings),
        "fits": hardware.holds(estimate.peak, sum(host.values())),
    }


def _traced_largest_batch(job: PlannedJob, known: Estimate) -> int:
    """Returns the largest micro-batch that a trace has shown to fit, or 0 if no row does."""
    load, largest = known.load, 0
    for traces in range(_MOST_TRACES + 1):
        rows = _sketched_largest_batch(job, known)
        if known.peak <= job.hardware.usable:
            largest = max(largest, known.load.batch_size)
        else:
            rows = min(rows, known.load.batch_size - 1)
        if rows <= largest or traces == _MOST_TRACES:
            break
        known = job.planner.estimate(known.settings, _with_rows(load, rows))
    return largest


def _sketched_largest_batch(job: PlannedJob, known: Estimate) -> int:
    """Returns about the largest micro-batch, growing a traced peak by what sketches add."""

    def early_peak(load: Load) -> float:
        sketch = Sketch.of(job.planner, known.settings, load)
        return sketch.with_activations(known.settings.recomputed(sketch.blocks))

    buffers = known.early_peak - early_peak(known.load)

    def peak(rows: int) -> float:
        return max(early_peak(_with_rows(known.load, rows)) + buffers, known.late_peak)

    return bisect_right(range(1, _MOST_ROWS + 1), job.hardware.usable, key=peak)


def _with_rows(load: Load, rows: int) -> Load:
    """Returns the load with this many rows, each as long as those of the heaviest micro-batch."""
    tokens = max(rows * load.tokens // load.batch_size, longest := max(load.lengths))
    return replace(load, batch_size=rows, lengths=rows_of(tokens, longest))
