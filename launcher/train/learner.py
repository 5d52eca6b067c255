"""A sharded model with its optimizer: one optimizer step, and one evaluation."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from launcher.checkpoint.parts import ModelState
from launcher.data.corpus import Corpus
from launcher.data.loader import DataLoader, MicroBatch
from launcher.distributed.utils import AsyncAllGather, all_gather_numbers
from launcher.model.attention import cudnn_attention
from launcher.model.build import Built
from launcher.model.spec import ModelStats
from launcher.parallel.accelerator import ShardingAccelerator
from launcher.parallel.accumulation import GradientAccumulation
from launcher.parallel.dims import ParallelDims
from launcher.parallel.parallelize import reshard
from launcher.train.optimizer import optimizer_kind


@dataclass(frozen=True)
class StepResult:
    loss: float  # the mean over the labels of all ranks
    grad_norm: float  # before clipping
    polled: list[float]  # of each polled number, the largest that any rank gave

    @property
    def is_skipped(self) -> bool:
        """Whether the update was left out."""
        return not (math.isfinite(self.loss) and math.isfinite(self.grad_norm))


class Learner:
    def __init__(self, built: Built, accelerator: ShardingAccelerator) -> None:
        self.accelerator, self.draft = accelerator, built.draft
        self.recipe = recipe = built.draft.blueprint.recipe
        self.roles = roles = ParallelDims.of(accelerator.settings)
        shaping = replace(built.draft.shaping, own_slice=roles.context_rank)
        self.feed = DataLoader(roles.data_rank, roles.data_size, recipe.batch_size, shaping)
        self.census = ModelStats.of(built.draft, accelerator.settings.parallelism_config_tp_size)
        self.model: Any = built.shard(accelerator)
        self.weights = ModelState(
            self.model, set(built.draft.product.names.values()), built.aliases
        )
        self.optimizer: Any = optimizer_kind(recipe).build(self.model, recipe, recipe.tuned)
        # An offloaded optimizer runs on the host, which has to wait for the gradients anyway.
        self._is_fused = not accelerator.settings.fsdp_offload_params and all(
            group.get("fused") for group in self.optimizer.param_groups
        )
        self.scaler = accelerator.scaler or torch.amp.GradScaler("cpu", enabled=False)

    def accumulate(self, batches: list[MicroBatch], labels: int) -> Any:
        """Add up the gradients, and return this rank's summed loss.

        `labels` counts those of all ranks and passes, so each weighs the same wherever it lies.
        """
        weight = self.roles.loss_size / labels  # the reduction takes the ranks' mean
        losses, accumulation = [], GradientAccumulation(self.model, self.accelerator, len(batches))
        if self.feed.shaping.few_shapes and len(batches) > 1:
            self._own_the_gradients()
        for index, batch in enumerate(batches):
            with accumulation.of_pass(index), cudnn_attention(allowed=batch.is_full):
                objective, loss = self._losses(batch)
                self.scaler.scale(objective * weight).backward()
            losses.append(loss)
        return sum(losses)

    def step(
        self,
        batches: list[MicroBatch],
        labels: int,
        rate: float,
        poll: Callable[[], Sequence[float]] = tuple,
    ) -> StepResult:
        """Takes one optimizer step, in which the host waits for the device once.

        A loss or a gradient that is not finite, on any rank, leaves the update out on all.
        `poll` gives numbers that the ranks must agree on. They travel with the loss.
        """
        loss = self.accumulate(batches, labels)
        self.scaler.unscale_(self.optimizer)
        limit = self.recipe.max_grad_norm or math.inf
        clips_at = math.inf if self._is_fused else limit
        norm = self.accelerator.clip_grad_norm_(self.model.parameters(), clips_at)
        gathered = AsyncAllGather(torch.stack([loss, norm.to(loss)]), poll())
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        if self._is_fused:
            self._fused_update(gathered.table[:, :2].isfinite().all(), (norm + 1e-6) / limit)
        elif all(math.isfinite(each) for column in gathered.wait()[:2] for each in column):
            self.optimizer.step()
        self.scaler.update()
        self.optimizer.zero_grad()
        losses, norms, *polled = gathered.wait()
        own_norm = norms[self.accelerator.process_index]
        return StepResult(
            loss=self._sum_of(losses) / labels,
            grad_norm=next((each for each in norms if not math.isfinite(each)), own_norm),
            polled=[max(each) for each in polled],
        )

    def _fused_update(self, is_finite: torch.Tensor, norm_over_limit: torch.Tensor) -> None:
        """Lets the optimizer's kernel clip the gradients, or leave the update out.

        It reads both from the device, by the attributes that torch's own loss scaler sets.
        """
        self.optimizer.found_inf = (~is_finite).float()
        self.optimizer.grad_scale = norm_over_limit.float().clamp(min=1.0)
        self.optimizer.step()
        del self.optimizer.found_inf, self.optimizer.grad_scale

    def evaluate(self, corpus: Corpus, after_a_batch: Callable[[], None] = lambda: None) -> float:
        """Returns the mean loss over the labels of all rows, each taken once."""
        total, labels = 0.0, 0
        with self.evaluating():
            for portion in self.feed.once_through(corpus):
                (batch,) = portion.batches
                (losses,) = all_gather_numbers(self._losses(batch)[1].item())
                total, labels = total + self._sum_of(losses), labels + portion.labels
                after_a_batch()
        return total / labels

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.model.eval()
        try:
            with torch.no_grad(), cudnn_attention(allowed=False):
                yield
        finally:  # a checkpoint may follow an evaluation that was cut short
            self.model.train()
            reshard(self.model)

    def _sum_of(self, losses: list[float]) -> float:
        """Adds up every rank's loss. Tensor ranks compute the same one, so it counts once."""
        return sum(losses) / (len(losses) // self.roles.loss_size)

    def _own_the_gradients(self) -> None:
        """Without FSDP they are a CUDA graph's outputs, which the next pass overwrites."""
        for parameter in () if self.accelerator.settings.use_fsdp else self.model.parameters():
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def _losses(self, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
        if self.feed.shaping.few_shapes:
            torch.compiler.cudagraph_mark_step_begin()  # torch cannot tell, with a graph a block
        return self.draft.loss(self.model, batch.to(self.accelerator.device))
