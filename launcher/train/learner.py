"""A sharded model with its optimizer: one optimizer step, and one evaluation."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from launcher.config.recipe import Recipe
from launcher.config.settings import Strategy
from launcher.data.batches import Batch, collate
from launcher.data.corpus import Corpus
from launcher.data.steps import spread
from launcher.fsdp.accelerator import ShardingAccelerator
from launcher.model.fast_path import Tuning
from launcher.train.optimizer import build_optimizer


@dataclass
class Learner:
    accelerator: ShardingAccelerator
    model: Any
    tuning: Tuning
    recipe: Recipe
    aliases: dict[str, str]  # the second name of each tied weight, and its first

    def __post_init__(self) -> None:
        # FSDP1's loss scaler and the fused kernel disagree on the shape of the overflow flag.
        fused = self.recipe.tuned and not isinstance(self.accelerator.scaler, ShardedGradScaler)
        self.optimizer = build_optimizer(self.model, self.recipe, fused=fused)
        self.scaler = self.accelerator.scaler or torch.amp.GradScaler("cpu", enabled=False)

    def batches(self, corpus: Corpus, rows: np.ndarray) -> list[Batch]:
        """This rank's share of `rows`."""
        packed, ranks = self.tuning.packed, self.accelerator.num_processes
        shares = spread(rows, corpus.lengths, ranks, self.recipe.batch_size, by_tokens=packed)
        return [
            collate(corpus.read(share) if share else [], packed=packed)
            for share in shares[self.accelerator.process_index]
        ]

    def accumulate(self, batches: list[Batch], labels: int) -> Any:
        """Add up the gradients, and return this rank's summed loss.

        `labels` counts those of all ranks and passes, so each weighs the same wherever it lies.
        """
        weight = self.accelerator.num_processes / labels  # the reduction takes the ranks' mean
        losses = []
        for batch in batches:
            with self._accumulating(is_last=batch is batches[-1]):
                objective, loss = self.tuning.loss(self.model, batch.to(self.accelerator.device))
                self.scaler.scale(objective * weight).backward()
            losses.append(loss)
        return sum(losses)

    def step(self, batches: list[Batch], labels: int, rate: float) -> tuple[Any, Any]:
        """This rank's summed loss and the global gradient norm, as tensors: nothing here waits."""
        loss = self.accumulate(batches, labels)
        self.scaler.unscale_(self.optimizer)
        limit = self.recipe.max_grad_norm or math.inf
        norm = self.accelerator.clip_grad_norm_(self.model.parameters(), limit)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss, norm

    @contextmanager
    def _accumulating(self, *, is_last: bool) -> Iterator[None]:
        """Skip the traffic that a further pass makes needless, if that costs no sharded memory."""
        settings = self.accelerator.settings
        strategy = settings.effective_strategy
        # FSDP1 drops offloaded gradient shards between passes, and torch.compile trips on shards.
        needs_whole_gradients = settings.fsdp_offload_params or settings.dynamo_backend != "no"
        if self.accelerator.is_fsdp2:
            self.model.set_reshard_after_backward(is_last or strategy.reshards)
            if settings.mesh.replicas > 1:
                self.model.set_requires_all_reduce(is_last)
            yield
        elif not is_last and (strategy is Strategy.NO_SHARD or needs_whole_gradients):
            with self.accelerator.no_sync(self.model):
                yield
        else:
            yield

    @torch.no_grad()
    def evaluation_losses(self, corpus: Corpus) -> Iterator[float]:
        """The running mean over the labels, after each pass. The last covers every row once."""
        per_pass = self.accelerator.num_processes * self.recipe.batch_size
        longest_first = np.argsort(-corpus.lengths, kind="stable")
        total, labels = 0.0, 0
        self.model.eval()
        for start in range(0, len(corpus), per_pass):
            rows = longest_first[start : start + per_pass]
            (batch,) = self.batches(corpus, rows)
            loss = self.tuning.loss(self.model, batch.to(self.accelerator.device))[1].double().cpu()
            dist.all_reduce(loss)
            total, labels = total + loss.item(), labels + int(corpus.labels[rows].sum())
            yield total / labels
        self.model.train()
        self._reshard()

    def _reshard(self) -> None:
        """Without a backward pass, FSDP2 leaves gathered what it does not reshard after forward."""
        for module in self.model.modules():
            if hasattr(module, "reshard"):
                module.reshard()
