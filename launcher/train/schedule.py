"""The learning rate of each step, and the spacing of what happens every so many steps."""

import math

from launcher.config.recipe import Recipe


def learning_rate(recipe: Recipe, step: int, last_step: int, start: int = 0) -> float:
    """Returns the learning rate of `step`, which counts from 1. No step gets a rate of zero.

    `start` is the step after which this schedule took over from one that stood at its peak. It then
    has no warm-up, and its decay begins no earlier.
    """
    peak, kind = recipe.learning_rate, recipe.lr_scheduler_type
    falls_after = start or _warmup_steps(recipe, last_step)
    if step <= falls_after and not start:
        return peak * step / falls_after
    floor = recipe.min_lr or recipe.min_lr_rate * peak
    if kind == "inverse_sqrt":  # it has no end to aim at
        return max(
            peak * math.sqrt(min((start + 1 if start else max(falls_after, 1)) / step, 1)), floor
        )
    if kind == "warmup_stable_decay":
        falls_after = max(falls_after, last_step - steps_between(recipe.num_decay_steps, last_step))
    progress = max(step - falls_after - 1, 0) / max(last_step - falls_after, 1)
    cosine = (1 + math.cos(math.pi * progress)) / 2
    factors = {"linear": 1 - progress, "cosine": cosine, "warmup_stable_decay": cosine}
    return floor + (peak - floor) * factors.get(kind, 1.0)


def _warmup_steps(recipe: Recipe, last_step: int) -> int:
    if recipe.warmup_steps == "all":
        return last_step
    is_share = recipe.warmup_steps < 1
    return math.ceil(recipe.warmup_steps * last_step) if is_share else int(recipe.warmup_steps)


def steps_between(spacing: float, last_step: int) -> int:
    """Returns an interval in steps. One below 1 is a share of the run."""
    return math.ceil(round(spacing * last_step, 9)) if spacing < 1 else int(spacing)


def is_due(step: int, last_step: int, *, every: float) -> bool:
    """Whether something that happens `every` so often happens at this step. 0 means never."""
    return every > 0 and step % max(steps_between(every, last_step), 1) == 0
