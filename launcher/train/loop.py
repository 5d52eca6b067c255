"""The training loop: a generator of one record per optimizer step."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from launcher.data.batches import one_ahead
from launcher.data.steps import Position
from launcher.diagnostics import RunError
from launcher.train.learner import Learner
from launcher.train.meters import Utilisation, peak_memory
from launcher.train.preparation import Job
from launcher.train.schedule import learning_rate


@dataclass(frozen=True)
class Step:
    position: Position
    metrics: dict[str, Any]


def last_step(job: Job, start: Position) -> int:
    return job.recipe.max_steps or job.order.last_step(job.recipe.epochs, start)


def train_steps(job: Job, learner: Learner, start: Position) -> Iterator[Step]:
    corpus, device, last = job.corpus, learner.accelerator.device, last_step(job, start)
    utilisation = Utilisation(job, device)
    plan = islice(job.order.steps_from(start), max(last - start.step, 0))
    prepared = ((rows, after, learner.batches(corpus, rows)) for rows, after in plan)
    began = time.perf_counter()
    for rows, position, batches in one_ahead(prepared):
        _seed_step(job.recipe.seed, position.step)
        rate, labels = (
            learning_rate(job.recipe, position.step, last),
            int(corpus.labels[rows].sum()),
        )
        loss, norm = learner.step(batches, labels, rate)
        losses, peaks = across_ranks(loss.item(), peak_memory(device))  # the step's only wait
        seconds, lengths = time.perf_counter() - began, corpus.lengths[rows]
        metrics = {
            "step": position.step,
            "epoch": position.epoch + position.offset / len(corpus),
            "loss": sum(losses) / labels,
            "grad_norm": float(norm),
            "learning_rate": rate,
            "tokens": int(lengths.sum()),
            "step_seconds": seconds,
            "tokens_per_second": int(lengths.sum()) / seconds,
            "peak_memory_bytes": int(max(peaks)),
            **utilisation.of(lengths, seconds),
        }
        yield Step(position, _checked(metrics, scales_loss=learner.scaler.is_enabled()))
        began = time.perf_counter()


def across_ranks(*numbers: float) -> list[list[float]]:
    """Each number's value on every rank."""
    mine = torch.tensor(numbers, dtype=torch.float64)
    everyones = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, mine)
    return torch.stack(everyones).T.tolist()


def _seed_step(seed: int, step: int) -> None:
    """Dropout depends on the seed, the step and the rank, so a resumed run draws the same."""
    torch.manual_seed(
        int(np.random.SeedSequence([seed, step, dist.get_rank()]).generate_state(1)[0])
    )


def _checked(metrics: dict[str, Any], *, scales_loss: bool) -> dict[str, Any]:
    if scales_loss and not math.isfinite(metrics["grad_norm"]):
        metrics["grad_norm"] = None  # the scaler has skipped this step, and lowers its scale
    for name in ("loss", "grad_norm"):
        if not math.isfinite(metrics[name] or 0):
            raise RunError.of(
                "not-finite",
                f"the {name} is not finite at step {metrics['step']}: {metrics[name]}",
                hint="the checkpoints are untouched; try --resume with a lower --learning_rate, "
                "or bf16 in place of fp16",
            )
    return metrics
