"""The flags to try after running out of memory. None of them changes what a step computes."""

import math

from launcher.config.recipe import Recipe
from launcher.config.recipe_rules import BEYOND_SPLITTING, GRAD_ACCUM, MICRO_BATCH
from launcher.config.resolve import is_the_users
from launcher.config.settings import OFFLOAD, RECOMPUTED_SHARE, STRATEGY, WRAP_POLICY, Settings
from launcher.config.topology import Device


def leaner_flags(settings: Settings, device: Device, recipe: Recipe | None = None) -> str:
    """Without a recipe, they are for a script."""
    flags = _leaner_settings(settings, device)
    if recipe is None:
        others = "a smaller batch with more accumulation, LoRA, or more ranks"
        return f"try {flags}, or {others}" if flags else f"try {others}"
    tries = [each for each in (flags, _smaller_passes(recipe, settings.data_ranks)) if each]
    if not tries:
        return f"try {BEYOND_SPLITTING}"
    return f"try {', or '.join(tries)}; --profile auto finds what fits by itself"


def _leaner_settings(settings: Settings, device: Device) -> str | None:
    gathers_less = settings.mesh.replicas > 1 or not settings.fsdp_sharding_strategy.reshards
    if gathers_less and settings.data_ranks > 1:
        is_off = not settings.use_fsdp and settings.given("use_fsdp")
        return "--use_fsdp true " * is_off + f"--{STRATEGY} FULL_SHARD"
    wrapping = f"--{WRAP_POLICY} TRANSFORMER_BASED_WRAP " * (
        settings.fsdp_auto_wrap_policy == "NO_WRAP"
    )
    if not settings.fsdp_activation_checkpointing:
        return f"{wrapping}--gradient_checkpointing true"
    if settings.fsdp_activation_checkpointing_fraction < 1:
        return f"--{RECOMPUTED_SHARE} 1"
    return f"--{OFFLOAD} true" if device == "cuda" and not settings.fsdp_offload_params else None


def _smaller_passes(recipe: Recipe, data_ranks: int) -> str | None:
    rows, passes = recipe.batch_size, recipe.gradient_accumulation_steps
    if rows == 1:
        return None
    if recipe.global_batch_size and not is_the_users(recipe, GRAD_ACCUM):
        return f"--{MICRO_BATCH} {rows // 2}"
    if recipe.global_batch_size and not is_the_users(recipe, MICRO_BATCH):
        own_rows = math.ceil(recipe.global_batch_size / data_ranks)
        return f"--{GRAD_ACCUM} {math.ceil(own_rows / (rows // 2))}"
    times = next(each for each in range(2, rows + 1) if rows % each == 0)
    return f"--{MICRO_BATCH} {rows // times} --{GRAD_ACCUM} {times * passes}"
