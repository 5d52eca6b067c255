"""What is a function of the step alone, and so has no state to lose."""

import math

from launcher.config.recipe import Recipe


def learning_rate(recipe: Recipe, step: int, last_step: int) -> float:
    """`step` counts from 1. No step is wasted on a rate of zero."""
    warmup = _warmup_steps(recipe, last_step)
    if step <= warmup:
        return recipe.learning_rate * step / warmup
    progress = (step - warmup - 1) / max(last_step - warmup, 1)
    factors = {
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "inverse_sqrt": math.sqrt(max(warmup, 1) / step),
    }
    peak, factor = recipe.learning_rate, factors.get(recipe.lr_scheduler_type, 1.0)
    floor = recipe.min_lr or recipe.min_lr_rate * peak
    if recipe.lr_scheduler_type == "inverse_sqrt":  # it has no end to aim at
        return max(peak * factor, floor)
    return floor + (peak - floor) * factor


def _warmup_steps(recipe: Recipe, last_step: int) -> int:
    if recipe.warmup_steps == "all":
        return last_step
    is_share = recipe.warmup_steps < 1
    return math.ceil(recipe.warmup_steps * last_step) if is_share else int(recipe.warmup_steps)


def steps_between(spacing: float, last_step: int) -> int:
    return math.ceil(round(spacing * last_step, 9)) if spacing < 1 else int(spacing)


def is_due(step: int, last_step: int, *, every: float) -> bool:
    """0 means never."""
    return every > 0 and step % max(steps_between(every, last_step), 1) == 0
