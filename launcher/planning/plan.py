"""All that a job would need under each of several profiles, and the one to take."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from launcher.config.recipe import Recipe
from launcher.config.resolve import Request, resolve
from launcher.config.settings import Settings
from launcher.diagnostics import LauncherError
from launcher.fsdp.placement import place_on
from launcher.planning.auto import choose
from launcher.planning.duration import UTILISATION
from launcher.planning.job import Job
from launcher.planning.largest_batch import largest_batch
from launcher.planning.tracing import fake_ranks
from launcher.planning.traffic import traffic_of
from launcher.train.disk_space import DiskNeed, most_new_at_once

_A_LONG_RUN = 10**6  # steps, where the data does not tell


@dataclass(frozen=True)
class Plan:
    figures: dict[str, Any]  # as JSON
    recommended: tuple[Settings, Recipe] | None


def make_plan(
    requests: Mapping[str, Request],
    job_under: Callable[[Settings], Job],
    progress: Callable[[Iterable[str]], Iterable[str]] = iter,
) -> Plan:
    """The requests must have one rank count. Without a global batch, each has its own steps."""
    rows, refusals, runs, jobs = {}, {}, {}, {}
    for name in progress(requests):
        try:
            jobs[name] = job = job_under(settings := resolve(requests[name]))
            recipe = job.blueprint.recipe
            if requests[name].is_auto:
                choice = choose(requests[name], job)
                settings, recipe = resolve(choice.request), choice.recipe
            with fake_ranks(settings.num_processes):
                rows[name] = _row(job, place_on(settings, job.hardware.device).settings, recipe)
                parameters = job.planner.census(
                    job.blueprint.settings, of_all_ranks=True
                ).parameters
            rows[name]["choice"] = choice.summary.message if requests[name].is_auto else None
            runs[name] = settings, recipe
        except LauncherError as refusal:
            refusals[name] = refusal
    if not rows:
        raise next(iter(refusals.values()))
    best = _recommend(rows, {name: settings for name, (settings, _) in runs.items()})
    hardware = next(iter(jobs.values())).hardware
    figures = {
        "parameters": parameters,
        "device": hardware.device,
        "gpu_memory_bytes": hardware.memory,
        "host_memory_bytes": hardware.host_memory,
        "assumed": {"flops": hardware.flops, "utilisation": sorted(UTILISATION)},
        "profiles": rows,
        "refused": {name: each.diagnostics[0].message for name, each in refusals.items()},
        "recommended": best,
    }
    return Plan(figures, runs[best] if best else None)


def _recommend(rows: Mapping[str, dict[str, Any]], profiles: Mapping[str, Settings]) -> str | None:
    """Of those that fit: auto, or no offload, then no recomputation, then the least traffic."""

    def cost(name: str) -> tuple[Any, ...]:
        row, settings = rows[name], profiles[name]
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

    return min((name for name in rows if rows[name]["fits"]), key=cost, default=None)


def _row(job: Job, settings: Settings, recipe: Recipe) -> dict[str, Any]:
    load, hardware, steps = job.load(settings, recipe.batch_size), job.hardware, job.workload.steps
    estimate, blueprint = job.planner.estimate(settings, load), job.blueprint.under(settings)
    whole = job.planner.census(settings, of_all_ranks=True)
    traffic = traffic_of(blueprint, job.planner.census(settings), load)
    host = job.host_memory(settings, load, estimate.peak, estimate.offloaded)
    by_the_clock = job.saves_by_the_clock(settings, load)
    kept = most_new_at_once(recipe, range(steps or _A_LONG_RUN), 0, by_the_clock=by_the_clock)
    disk = DiskNeed.of(blueprint, whole, kept)
    gathers = settings.fsdp_state_dict_type == "FULL_STATE_DICT"
    seconds = [job.seconds(settings, load, each) for each in UTILISATION]
    return {
        "strategy": settings.effective_strategy,
        "mesh": settings.mesh,
        "batch_size": load.batch_size,
        "gradient_accumulation_steps": load.passes,
        "global_batch_size": job.workload.global_batch,
        "memory_bytes": estimate.memory,
        "peak_bytes": estimate.peak,
        "offloaded_bytes": estimate.offloaded,
        "gathered_checkpoint_bytes": disk.checkpoint * gathers,
        "host_memory_bytes": host,
        "host_peak_bytes": sum(host.values()),
        "checkpoint_bytes": disk.checkpoint,
        "checkpoints": disk.checkpoints,
        "disk_bytes": disk.total,
        "sent_bytes": traffic.sent,
        "sent_between_machines_bytes": traffic.between_machines,
        "largest_batch_size": largest_batch(job, estimate),
        "steps": steps,
        "tokens": job.workload.tokens,
        "step_seconds": seconds,
        "hours": steps and [steps * each / 3600 for each in seconds],
        "fits": estimate.peak <= hardware.usable
        and sum(host.values()) <= hardware.usable_on_the_host,
    }
