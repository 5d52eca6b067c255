"""Deciding which updates to leave out, and ending a run whose steps go on failing.

`--skip_spikes` follows OLMo-core: an update is left out if its loss or its gradient norm lies more
than 6 standard deviations above the mean of the last 128 steps, once there are 64.
"""

import math
import shlex
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from launcher import terminal
from launcher.config.recipe import Recipe, Task
from launcher.diagnostics import RunError, warning
from launcher.runs.folder import RunFolder
from launcher.terminal import counted
from launcher.train.trainer import NO_LIMITS, Limits, StepResult

_WINDOW, _DEVIATIONS = 128, 6
MOST_SKIPS_IN_A_ROW = 16  # a lasting rise is part of the window after four or so
_LEAST_LOSS_SCALE = 2**-8  # 24 halvings below the first; there, most gradients round to zero


class SpikeGuard:
    """Keeps the recent losses and norms, which are the same on every rank."""

    def __init__(self, task: Task, recipe: Recipe) -> None:
        self._task, self._recipe = task, recipe
        self._recent: deque[tuple[float, float]] = deque(maxlen=_WINDOW)
        self._skips_in_a_row = 0

    def state_dict(self) -> dict[str, Any]:
        return {"recent": list(self._recent), "skips_in_a_row": self._skips_in_a_row}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._recent = deque(map(tuple, state["recent"]), _WINDOW)
        self._skips_in_a_row = state["skips_in_a_row"]

    def limits(self) -> Limits:
        """Returns the largest loss and norm with which the next update is still made."""
        if not self._recipe.skip_spikes or len(self._recent) < _WINDOW // 2:
            return NO_LIMITS
        values = np.array(self._recent)
        return Limits(*(values.mean(0) + _DEVIATIONS * values.std(0, ddof=1)).tolist())

    def note(self, result: StepResult, step: int, scaler: torch.amp.GradScaler) -> str | None:
        """Returns why the step's update was left out, or raises if the run must not go on."""
        if result.is_finite:
            self._recent.append((result.loss, result.grad_norm))
        if not result.is_skipped:
            self._skips_in_a_row = 0
            return None
        name = "grad_norm" if math.isfinite(result.loss) else "loss"
        has_overflowed = scaler.is_enabled() and name == "grad_norm" and not result.is_finite
        if has_overflowed and scaler.get_scale() >= _LEAST_LOSS_SCALE:
            return "fp16 overflowed"
        if has_overflowed or not self._recipe.skip_spikes:
            message = f"the {name} is not finite at step {step}: {getattr(result, name)}"
            if has_overflowed:
                message += f", even with fp16's loss scale down to {_LEAST_LOSS_SCALE:g}"
            raise RunError.of("not-finite", message, hint=self._way_past(step, step, scaler))
        self._skips_in_a_row += 1
        if self._skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
            message = f"{self._skips_in_a_row} updates in a row were left out, up to step {step}"
            first = step - self._skips_in_a_row + 1
            raise RunError.of("too-many-skips", message, hint=self._way_past(first, step, scaler))
        return "a spike" if result.is_finite else f"the {name} is not finite"

    def _way_past(self, first: int, last: int, scaler: torch.amp.GradScaler) -> str:
        recipe = self._recipe
        resume = ["launcher", self._task, "--resume", "--output_dir", recipe.output_dir]
        steps = str(last) if first == last else f"{first}-{last}"
        skip = [*resume, "--skip_steps", ",".join(filter(None, [recipe.skip_steps, steps]))]
        look = [*resume, "--dry_run", "--dry_run_step", str(first)]
        precision = ", or with --mixed_precision bf16 or no" if scaler.is_enabled() else ""
        return (
            f"any checkpoints are untouched. To see the rows: {shlex.join(look)}\n"
            f"    To go on without them: {shlex.join(skip)}\n"
            f"    If the rows are fine, resume with a lower --learning_rate{precision}"
        )


def check_steps_were_taken(folder: RunFolder, *, is_fp16: bool) -> None:
    """Warns of the updates that were left out unasked, and raises if no update was made."""
    computed = [row for row in folder.metrics() if row.get("tokens", 1)]
    if not (skipped := sum(row.get("skipped", row.get("grad_norm") is None) for row in computed)):
        return
    cause = "fp16 overflowed" if is_fp16 else "the update was left out"
    message = f"{cause} in {skipped:,} of {counted(len(computed), 'step')}"
    if skipped == len(computed):
        hint = "raise --max_steps with --resume, so that the loss scale can settle, or train anew"
        hint += " with --mixed_precision bf16 or no"
        hint = hint if is_fp16 else "see their rows with --dry_run_step"
        raise RunError.of("not-finite", f"{message}, so no weight has changed", hint=hint)
    hint = "the loss scale needs a few to settle; bf16 needs none"
    hint = hint if is_fp16 else "metrics.jsonl marks them, and --dry_run_step shows their rows"
    terminal.report([warning("steps-skipped", f"{message}, which changed no weight", hint=hint)])
