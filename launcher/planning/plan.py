"""Estimating several profiles for one job, and recommending one."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from launcher.config.recipe import Recipe
from launcher.config.settings import Settings
from launcher.diagnostics import LauncherError
from launcher.model.finding import find_model
from launcher.planning.estimate import Estimate, Planner
from launcher.planning.tracing import fake_ranks


def make_plan(
    recipe: Recipe,
    profiles: Mapping[str, Settings],
    gpu_memory: int,
    progress: Callable[[Iterable[str]], Iterable[str]] = iter,
) -> dict[str, Any]:
    """The profiles must have one rank count."""
    first = next(iter(profiles.values()))
    planner = Planner(
        find_model(
            recipe.model, revision=recipe.model_revision, trust_remote_code=recipe.trust_remote_code
        ),
        recipe,
        "cuda",
    )
    with fake_ranks(first.num_processes):
        estimates, refusals = {}, {}
        for name in progress(profiles):
            try:
                estimates[name] = planner.estimate(profiles[name])
            except LauncherError as refusal:
                refusals[name] = refusal
    if not estimates:
        raise next(iter(refusals.values()))
    return {
        "parameters": planner.census(profiles[min(estimates)], of_all_ranks=True).parameters,
        "gpu_memory_bytes": gpu_memory,
        "profiles": {name: _row(estimate, gpu_memory) for name, estimate in estimates.items()},
        "refused": {name: each.diagnostics[0].message for name, each in refusals.items()},
        "recommended": recommend(estimates, gpu_memory),
    }


def recommend(estimates: Mapping[str, Estimate], gpu_memory: int) -> str | None:
    """Of those that fit: no offload, then no recomputation, then the least traffic."""

    def cost(name: str) -> tuple[Any, ...]:
        estimate = estimates[name]
        settings = estimate.settings
        return (
            settings.fsdp_offload_params,
            settings.fsdp_activation_checkpointing,
            estimate.sent_between_machines,
            estimate.sent,
            settings.effective_strategy != settings.fsdp_sharding_strategy,
            -settings.fsdp_version,
            estimate.peak,
        )

    return min(
        (name for name in estimates if estimates[name].fits(gpu_memory)), key=cost, default=None
    )


def _row(estimate: Estimate, gpu_memory: int) -> dict[str, Any]:
    return {
        "strategy": estimate.settings.effective_strategy,
        "mesh": estimate.settings.mesh,
        "memory_bytes": estimate.memory,
        "peak_bytes": estimate.peak,
        "offloaded_bytes": estimate.offloaded,
        "gathered_checkpoint_bytes": estimate.gathered_at_a_save,
        "sent_bytes": estimate.sent,
        "sent_between_machines_bytes": estimate.sent_between_machines,
        "fits": estimate.fits(gpu_memory),
    }
