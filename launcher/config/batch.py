"""A step's rows, a pass's rows and the passes. Any two of the three give the other."""

import math

from launcher.config.layers import Merge
from launcher.config.recipe import Recipe
from launcher.diagnostics import LauncherError, Origin, Source
from launcher.terminal import counted

GLOBAL, MICRO, PASSES = "global_batch_size", "batch_size", "gradient_accumulation_steps"
_FOLLOWS = Origin(Source.DEFAULT, f"follows from {GLOBAL}")


def keep_the_latest_two(merge: Merge) -> None:
    """Of three that are given, the one from the earliest layer gives way."""
    earliest, *_, latest = sorted((PASSES, MICRO, GLOBAL), key=merge.level)
    if 0 <= merge.level(earliest) < merge.level(latest):
        merge.withdraw(earliest, cause=latest)


def global_batch(recipe: Recipe, data_ranks: int) -> int:
    per_rank = recipe.batch_size * recipe.gradient_accumulation_steps
    return recipe.global_batch_size or data_ranks * per_rank


def split_batch(recipe: Recipe, data_ranks: int) -> Recipe:
    """With the rows of a pass, and the passes, that its global batch takes on these ranks.

    They need not divide it: the rows of a step are spread as evenly as they go.
    """
    if (rows := recipe.global_batch_size) is None:
        return recipe
    own = math.ceil(rows / data_ranks)
    if recipe.given(PASSES) and not recipe.given(MICRO):
        micro = math.ceil(own / recipe.gradient_accumulation_steps)
    else:
        micro = min(recipe.batch_size, own)
    found = {MICRO: micro, PASSES: math.ceil(own / micro)}
    said = [key for key in found if recipe.given(key) and not is_from_before(recipe, key)]
    is_other = len(said) == 2 and data_ranks * math.prod(getattr(recipe, k) for k in said) != rows
    if is_other or any(found[key] != getattr(recipe, key) for key in said):
        theirs = " and ".join(f"{key}: {getattr(recipe, key)}" for key in said)
        raise LauncherError.of(
            "conflict",
            f"{GLOBAL}: {rows} on {counted(data_ranks, 'rank')} cannot work with {theirs}",
            *map(recipe.origin, (GLOBAL, *said)),
            hint=f"leave out {said[-1]}, which then follows",
        )
    for key, value in found.items():
        if value != getattr(recipe, key):
            recipe = recipe.amended(key, value, _FOLLOWS)
    return recipe


def is_from_before(recipe: Recipe, key: str) -> bool:
    """What an earlier start was told, even if it is repeated, may have been for other ranks."""
    value = getattr(recipe, key)
    return any(each.origin.saved and each.value == value for each in recipe.history[key])
