"""The training loop: a generator of one record per optimizer step."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from launcher.data.sampler import Position
from launcher.diagnostics import RunError
from launcher.distributed.device import peak_memory
from launcher.train.learner import Learner, StepResult
from launcher.train.meters import Utilisation
from launcher.train.preparation import PreparedRun
from launcher.train.schedule import learning_rate

_LEAST_LOSS_SCALE = 2**-8  # 24 halvings below the first; there, most gradients round to zero


class Requests(NamedTuple):
    """What may differ by rank, and needs all of them to act. Any rank's request counts."""

    stop_signal: int
    is_time_to_save: bool
    save_has_failed: bool


@dataclass(frozen=True)
class Step:
    position: Position
    metrics: dict[str, Any]
    requests: Requests


def train_steps(
    run: PreparedRun, learner: Learner, start: Position, own_requests: Callable[[], Requests]
) -> Iterator[Step]:
    recipe, roles, last = run.recipe, learner.roles, run.last_step(start)
    device = learner.accelerator.device
    utilisation = Utilisation(run.blueprint, run.census, device)

    def poll() -> tuple[float, ...]:
        return peak_memory(device), *own_requests()

    began = time.perf_counter()
    steps = learner.feed.steps(run.data.train, run.data.order, start, last, device)
    for portion, position in steps:
        _seed_dropout(recipe.seed, position.step, roles.seed_rank)
        rate = learning_rate(recipe, position.step, last)
        result = learner.step(portion.batches, portion.labels, rate, poll)
        seconds, tokens = time.perf_counter() - began, int(portion.lengths.sum())
        _check_finite(result, position.step, learner.scaler)
        peak, signal, is_time, has_failed = result.polled
        metrics = {
            "step": position.step,
            "epoch": run.data.order.epochs_done(position),
            "loss": result.loss,
            "grad_norm": None if result.is_skipped else result.grad_norm,
            "skipped": result.is_skipped,
            "learning_rate": rate,
            "tokens": tokens,
            "step_seconds": seconds,
            "tokens_per_second": tokens / seconds,
            "peak_memory_bytes": max(int(peak), peak_memory(device)),  # the poll lacks the update
            **utilisation.of(portion.lengths, seconds),
        }
        yield Step(position, metrics, Requests(int(signal), bool(is_time), bool(has_failed)))
        began = time.perf_counter()


def _seed_dropout(*numbers: int) -> None:
    """Anew at each step, so that a resumed run draws the same."""
    torch.manual_seed(int(np.random.SeedSequence(numbers).generate_state(1)[0]))


def _check_finite(result: StepResult, step: int, scaler: torch.amp.GradScaler) -> None:
    """Raises for a skipped step, unless it is an overflow that a lower loss scale may cure."""
    if not result.is_skipped:
        return
    name, value = "loss", result.loss
    if math.isfinite(result.loss):
        name, value = "grad_norm", result.grad_norm
    message = f"the {name} is not finite at step {step}: {value}"
    hint = "any checkpoints are untouched; try --resume with a lower --learning_rate"
    if scaler.is_enabled():
        hint += ", or with --mixed_precision bf16 or no"
        if name == "grad_norm" and scaler.get_scale() >= _LEAST_LOSS_SCALE:
            return
        if name == "grad_norm":
            message += f", even with fp16's loss scale down to {_LEAST_LOSS_SCALE:g}"
    raise RunError.of("not-finite", message, hint=hint)
