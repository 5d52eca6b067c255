"""A sharded model with its optimizer: one optimizer step, and one evaluation."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from launcher.checkpoint.parts import ModelState
from launcher.data.batches import Batch
from launcher.data.corpus import Corpus
from launcher.data.feed import Feed
from launcher.fsdp.accelerator import ShardingAccelerator
from launcher.fsdp.accumulation import Accumulation
from launcher.fsdp.fsdp2 import reshard
from launcher.fsdp.mesh import Roles
from launcher.model.attention import cudnn_attention
from launcher.model.build import Built
from launcher.model.census import Census
from launcher.train.optimizer import optimizer_kind


class Learner:
    def __init__(self, built: Built, accelerator: ShardingAccelerator) -> None:
        self.accelerator, self.draft = accelerator, built.draft
        self.recipe = recipe = built.draft.blueprint.recipe
        self.roles = roles = Roles.of(accelerator.settings)
        shaping = replace(built.draft.shaping, own_slice=roles.context_rank)
        self.feed = Feed(roles.data_rank, roles.data_size, recipe.batch_size, shaping)
        self.census = Census.of(built.draft, accelerator.settings.parallelism_config_tp_size)
        self.model: Any = built.shard(accelerator)
        self.weights = ModelState(
            self.model, set(built.draft.product.names.values()), built.aliases
        )
        # FSDP1's loss scaler and the fused kernel disagree on the shape of the overflow flag.
        fused = recipe.tuned and not isinstance(accelerator.scaler, ShardedGradScaler)
        self.optimizer = optimizer_kind(recipe).build(self.model, recipe, fused)
        self.scaler = accelerator.scaler or torch.amp.GradScaler("cpu", enabled=False)

    def accumulate(self, batches: list[Batch], labels: int) -> Any:
        """Add up the gradients, and return this rank's summed loss.

        `labels` counts those of all ranks and passes, so each weighs the same wherever it lies.
        """
        weight = self.roles.loss_size / labels  # the reduction takes the ranks' mean
        losses, accumulation = [], Accumulation(self.model, self.accelerator, len(batches))
        if self.feed.shaping.few_shapes and len(batches) > 1:
            self._own_the_gradients()
        for index, batch in enumerate(batches):
            with accumulation.of_pass(index), cudnn_attention(allowed=batch.is_full):
                objective, loss = self._losses(batch)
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

    def evaluation_losses(self, corpus: Corpus) -> Iterator[float]:
        """The running mean over the labels, after each pass. The last covers every row once."""
        total, labels = 0.0, 0
        with self.evaluating():
            for portion in self.feed.once_through(corpus):
                (batch,) = portion.batches
                loss = self._losses(batch)[1].double().cpu()
                dist.all_reduce(loss, group=self.roles.loss_group)
                total, labels = total + loss.item(), labels + portion.labels
                yield total / labels

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.model.eval()
        with torch.no_grad(), cudnn_attention(allowed=False):
            yield
        self.model.train()
        reshard(self.model)

    def _own_the_gradients(self) -> None:
        """Without FSDP they are a CUDA graph's outputs, which the next pass overwrites."""
        for parameter in () if self.accelerator.settings.use_fsdp else self.model.parameters():
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def _losses(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        if self.feed.shaping.few_shapes:
            torch.compiler.cudagraph_mark_step_begin()  # torch cannot tell, with a graph a block
        return self.draft.loss(self.model, batch.to(self.accelerator.device))
