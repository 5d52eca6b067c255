"""The layer of `--profile auto`, just above the defaults. `planning` adds the choices to it."""

from collections.abc import Mapping
from dataclasses import replace

from launcher.config.batch import MICRO, PASSES
from launcher.config.layers import Layer
from launcher.config.options import Entry, Options
from launcher.config.profile import read_profile, shipped_profiles
from launcher.config.recipe import Recipe
from launcher.config.resolve import Request
from launcher.config.settings import (
    KEYS_BY_ANY_NAME,
    MODEL_PARALLEL_SIZES,
    OFFLOAD,
    RECOMPUTED_SHARE,
    RECOMPUTES,
    RECOMPUTES_ANYWAY,
    RESHARD,
    STRATEGY,
    Settings,
)
from launcher.diagnostics import Origin, Source


def because(reason: str) -> Origin:
    return Origin(Source.AUTO, f"auto: {reason}")


def auto_layer() -> Layer:
    """Before anything is chosen."""
    start = read_profile(shipped_profiles()["full_shard"]).entries
    entries = {key: Entry(each.value, because("as in full_shard")) for key, each in start.items()}
    del entries["num_processes"]  # it is the default
    return Layer(Source.AUTO, KEYS_BY_ANY_NAME, entries)


def with_choices(request: Request, chosen: Mapping[str, Entry]) -> Request:
    layer = request.base[0].copy()
    if STRATEGY in chosen:
        layer.entries.pop(RESHARD, None)
    layer.entries |= chosen
    if RECOMPUTES in chosen:  # also where the user has turned FSDP off
        layer.entries[RECOMPUTES_ANYWAY] = chosen[RECOMPUTES]
    return replace(request, base=[layer, *request.base[1:]])


def is_the_users(options: Options, key: str) -> bool:
    return options.origin(key).source not in (Source.DEFAULT, Source.AUTO)


def what_ties_its_hands(settings: Settings, recipe: Recipe) -> str:
    """The start of a hint for when nothing fits. It may be empty."""
    ours = (
        "fsdp_version" if settings.use_fsdp else "use_fsdp",
        STRATEGY,
        RECOMPUTES,
        RECOMPUTED_SHARE,
        OFFLOAD,
    )
    tied = [key for key in (*ours, *MODEL_PARALLEL_SIZES) if is_the_users(settings, key)]
    tied += [key for key in (MICRO, PASSES) if is_the_users(recipe, key) and recipe.batch_size > 1]
    return f"auto kept your {', '.join(tied)}, which may be the cause; else " * bool(tied)
