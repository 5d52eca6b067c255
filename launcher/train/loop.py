"""The training loop: a generator of one record per optimizer step."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from launcher.data.steps import Position
from launcher.diagnostics import RunError
from launcher.fsdp.hardware import peak_memory
from launcher.fsdp.ranks import across_ranks
from launcher.train.learner import Learner
from launcher.train.meters import Utilisation
from launcher.train.preparation import PreparedRun
from launcher.train.schedule import learning_rate


@dataclass(frozen=True)
class Step:
    position: Position
    metrics: dict[str, Any]


def train_steps(run: PreparedRun, learner: Learner, start: Position) -> Iterator[Step]:
    recipe, roles, last = run.recipe, learner.roles, run.last_step(start)
    device = learner.accelerator.device
    utilisation = Utilisation(run.blueprint, run.census, device)
    began = time.perf_counter()
    for portion, position in learner.feed.steps(run.data.train, run.data.order, start, last):
        _seed_dropout(recipe.seed, position.step, roles.seed_rank)
        rate = learning_rate(recipe, position.step, last)
        loss, norm = learner.step(portion.batches, portion.labels, rate)
        # The step's only wait.
        losses, peaks = across_ranks(loss.item(), peak_memory(device), group=roles.loss_group)
        seconds, tokens = time.perf_counter() - began, int(portion.lengths.sum())
        metrics = {
            "step": position.step,
            "epoch": run.data.order.epochs_done(position),
            "loss": sum(losses) / portion.labels,
            "grad_norm": float(norm),
            "learning_rate": rate,
            "tokens": tokens,
            "step_seconds": seconds,
            "tokens_per_second": tokens / seconds,
            "peak_memory_bytes": int(max(peaks)),
            **utilisation.of(portion.lengths, seconds),
        }
        yield Step(position, _checked(metrics, scales_loss=learner.scaler.is_enabled()))
        began = time.perf_counter()


def _seed_dropout(*numbers: int) -> None:
    """Anew at each step, so that a resumed run draws the same."""
    torch.manual_seed(int(np.random.SeedSequence(numbers).generate_state(1)[0]))


def _checked(metrics: dict[str, Any], *, scales_loss: bool) -> dict[str, Any]:
    if scales_loss and not math.isfinite(metrics["grad_norm"]):
        metrics["grad_norm"] = None  # the scaler has skipped this step, and lowers its scale
    for name in ("loss", "grad_norm"):
        if not math.isfinite(metrics[name] or 0):
            raise RunError.of(
                "not-finite",
                f"the {name} is not finite at step {metrics['step']}: {metrics[name]}",
                hint="any checkpoints are untouched; try --resume with a lower --learning_rate"
                + ", or bf16 in place of fp16" * scales_loss,
            )
    return metrics
