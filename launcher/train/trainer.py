"""One optimizer step: forward and backward, the decision whether to update, and the update.

The loss is summed over a step's labels and divided by their number on all ranks, so the gradient
is the same however the rows are split into ranks and micro-batches. The loop is in `run.py`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import torch

from launcher.checkpoint.stateful import ModelState
from launcher.config.settings import Strategy
from launcher.data.dataset import RunData
from launcher.data.loader import DataLoader, MicroBatch, StepBatch
from launcher.distributed.torch_internals import add_up_unreduced_shards
from launcher.distributed.utils import AsyncAllGather, all_gather_numbers
from launcher.model.attention import cudnn_attention
from launcher.model.build import not_causal
from launcher.model.loss import LossTerms
from launcher.model.probe import sees_later_tokens
from launcher.model.spec import ModelBuild, ModelStats
from launcher.model.state_dict_adapter import tied_names
from launcher.parallel.accelerator import ShardingAccelerator
from launcher.parallel.fsdp1 import unreduced_flat_gradients
from launcher.parallel.fsdp2 import reshard
from launcher.train.optimizer import optimizer_kind, state_bytes


class Limits(NamedTuple):
    """The largest loss and gradient norm with which an update is still made."""

    loss: float = math.inf
    grad_norm: float = math.inf


NO_LIMITS = Limits()


@dataclass(frozen=True)
class StepResult:
    """What the ranks know of a step once they have all-gathered their numbers."""

    loss: float  # the mean over the labels of all ranks
    grad_norm: float  # before clipping
    is_skipped: bool  # whether the update was left out
    polled: list[float]  # of each polled number, the largest that any rank gave
    extras: dict[str, float]  # the metrics that only some models have
    losses_by_source: list[float]  # summed over their labels, if there are several sources

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Trainer:
    """Shards a model, builds its optimizer, and trains it. Call each method on every rank."""

    def __init__(self, build: ModelBuild, accelerator: ShardingAccelerator) -> None:
        self.accelerator, self.dims = accelerator, accelerator.dims
        self.build, self.recipe = build, build.spec.recipe
        self.collate_config = replace(build.collate_config, cp_rank=self.dims.cp_rank)
        # Sharding replaces the parameters, so they are counted and their ties are noted first.
        self.stats = ModelStats.of(build, self.dims.tp_size)  # of one tensor-parallel rank
        aliases = tied_names(build.model)
        self.model: Any = build.parallelize(accelerator)
        if build.spec.traits.failure and build.has_values:
            self._require_a_causal_model()
        self.weights = ModelState(self.model, set(build.saved_state.names.values()), aliases)
        kind = optimizer_kind(self.recipe)
        self.optimizer: Any = kind.build(self.model, self.recipe, self.recipe.tuned)
        # An offloaded optimizer runs on the host, which has to wait for the gradients anyway.
        self._is_fused = not accelerator.settings.fsdp_offload_params and all(
            group.get("fused") for group in self.optimizer.param_groups
        )
        self.scaler = accelerator.scaler or torch.amp.GradScaler("cpu", enabled=False)
        self._source_count = 1

    def data_loader(self, data: RunData) -> DataLoader:
        """Returns a loader of this rank's share of each step, collated as the model takes it."""
        dims, size, self._source_count = self.dims, self.recipe.batch_size, len(data.source_names)
        place = (dims.dp_rank, dims.dp_size, dims.device, dims.settings.ranks_per_machine)
        return DataLoader(data, self.collate_config, size, *place)

    def train_step(
        self,
        micro_batches: list[MicroBatch],
        label_count: int,
        lr: float,
        poll: Callable[[], Sequence[float]] = tuple,
        limits: Limits = NO_LIMITS,
    ) -> StepResult:
        """Takes one optimizer step, in which the host waits for the device once.

        `label_count` is that of all ranks and micro-batches. `poll` returns numbers that the ranks
        must agree on, such as a stop signal. They share the loss's collective.
        """
        sums = self.forward_backward(micro_batches, label_count)
        loss, grad_norm, load = sums.pop("loss"), self.clip_gradients(), self.build.expert_load
        by_source = sums.pop("by_source", None)
        imbalance = load.take_imbalance() if load else None
        shared = {} if imbalance is None else {"expert_imbalance": imbalance}
        numbers = torch.stack([loss, grad_norm.to(loss), *sums.values(), *shared.values()])
        numbers = numbers if by_source is None else torch.cat([numbers, by_source])
        gathered = AsyncAllGather(numbers, poll())
        limits = limits._replace(loss=limits.loss * label_count * self.dims.tp_size)
        self.update(lr, self.should_update(gathered, limits), grad_norm)
        losses, norms, *rest = gathered.wait()
        extras = {name: self._sum_over_ranks(rest.pop(0)) / label_count for name in sums}
        extras |= {name: rest.pop(0)[0] for name in shared}
        sources = 0 if by_source is None else len(by_source)
        not_finite = (norm for norm in norms if not math.isfinite(norm))
        return StepResult(
            loss=self._sum_over_ranks(losses) / label_count,
            grad_norm=next(not_finite, norms[0]),
            is_skipped=not _is_within(torch.tensor([losses, norms], dtype=torch.float64).T, limits),
            polled=[max(values) for values in rest[sources:]],
            extras=extras,
            losses_by_source=list(map(self._sum_over_ranks, rest[:sources])),
        )

    def forward_backward(
        self, micro_batches: list[MicroBatch], label_count: int
    ) -> dict[str, torch.Tensor]:
        """Accumulates the micro-batches' gradients, and returns this rank's summed losses."""
        weight = self.dims.dp_cp_size / label_count  # FSDP's reduction takes the ranks' mean
        accumulation = GradientAccumulation(self.model, self.accelerator, len(micro_batches))
        if self.collate_config.for_cuda_graphs and len(micro_batches) > 1:
            self._allocate_gradients()
        losses = defaultdict(list)
        for index, batch in enumerate(each.to(self.dims.device) for each in micro_batches):
            with accumulation.micro_batch(index), cudnn_attention(allowed=batch.is_full):
                objective, token_losses, auxiliary = self._forward(batch)
                if self.build.expert_load:
                    self.build.expert_load.add(batch)
                self.scaler.scale(objective * weight).backward()
            losses["loss"].append(token_losses.sum())
            if batch.target_sources is not None:
                sums = token_losses.new_zeros(self._source_count)
                losses["by_source"].append(sums.index_add_(0, batch.target_sources, token_losses))
            if auxiliary is not None:
                losses["aux_loss"].append(auxiliary)
        return {name: sum(others, first) for name, (first, *others) in losses.items()}

    def clip_gradients(self) -> torch.Tensor:
        """Returns the gradients' norm, and clips them unless the fused optimizer will."""
        self.scaler.unscale_(self.optimizer)
        max_norm = math.inf if self._is_fused else self.recipe.max_grad_norm or math.inf
        return self.accelerator.clip_grad_norm_(self.model.parameters(), max_norm)

    def should_update(self, gathered: AsyncAllGather, limits: Limits) -> torch.Tensor | bool:
        """Whether the loss and the norm are sound. For a fused optimizer, it is a tensor."""
        if self._is_fused:
            return _is_within(gathered.table[:, :2], limits)
        return bool(_is_within(torch.tensor(gathered.wait()[:2], dtype=torch.float64).T, limits))

    def update(self, lr: float, should_update: Any, grad_norm: torch.Tensor) -> None:
        """Steps the optimizer if `should_update`, adjusts the loss scale, and drops gradients."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        if self._is_fused:
            # The kernel divides the gradients by `grad_scale`, and does nothing if `found_inf`.
            # It reads both on the device, as it does for a GradScaler, so the host need not wait.
            excess = (grad_norm + 1e-6) / (self.recipe.max_grad_norm or math.inf)
            self.optimizer.grad_scale = excess.float().clamp(min=1.0)
            self.optimizer.found_inf = (~should_update).float()
            self.optimizer.step()
            del self.optimizer.found_inf, self.optimizer.grad_scale
        elif should_update:
            self.optimizer.step()
        self.scaler.update()
        self.optimizer.zero_grad()

    def evaluate(
        self, batches: Iterable[StepBatch], after_a_batch: Callable[[], None] = lambda: None
    ) -> float:
        """Returns the mean loss over all labels of the batches, which have a micro-batch each."""
        total, label_count = 0.0, 0
        with self.evaluating():
            for batch in batches:
                loss = self._forward(*batch.micro_batches).token_losses.sum()
                (losses,) = all_gather_numbers(loss.item())
                total += self._sum_over_ranks(losses)
                label_count += batch.label_count
                after_a_batch()
        return total / label_count

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Puts the model in eval mode without gradients, and leaves it sharded afterwards."""
        self.model.eval()
        try:
            with torch.no_grad(), cudnn_attention(allowed=False):
                yield
        finally:  # a checkpoint may follow an evaluation that was cut short
            self.model.train()
            reshard(self.model)

    def probe_memory(self, loader: DataLoader, last_step: int) -> None:
        """Tries the run's largest micro-batches now, so that a lack of memory shows at once.

        It leaves no mark: the gradients are dropped, and each step seeds its own dropout.
        """
        first, largest = loader.largest_micro_batches(last_step)
        # The optimizer allocates its state at the first update, so this stands in for it.
        has_state = self.optimizer.state or self.accelerator.settings.fsdp_offload_params
        reserved = 0 if has_state else state_bytes(self.build.spec, self.stats)["optimizer"]
        placeholder = torch.zeros(reserved, dtype=torch.uint8, device=self.dims.device)
        first_sizes, largest_sizes = all_gather_numbers(first.token_count, largest.token_count)
        if max(largest_sizes) > min(first_sizes):  # otherwise the first step is as good a test
            # A second micro-batch has the first one's gradients beside it.
            count = min(self.recipe.gradient_accumulation_steps, 2)
            self.forward_backward([largest] * count, max(len(largest.targets), 1))
            self.optimizer.zero_grad()
            if self.build.expert_load:
                self.build.expert_load.take_imbalance()
        for name in loader.data.eval_label_counts:
            self.evaluate(islice(loader.eval_batches(name), 1))
        del placeholder

    def _require_a_causal_model(self) -> None:
        """Asks the live model, since the probe could not run it without its weights."""
        with self.evaluating():
            looks_ahead = sees_later_tokens(self.model, self.stats.vocabulary, self.dims.device)
        if any(all_gather_numbers(looks_ahead)[0]):
            raise not_causal(self.build.spec.stored)

    def _forward(self, batch: MicroBatch) -> LossTerms:
        if self.collate_config.for_cuda_graphs:
            # With a CUDA graph for each block, torch cannot tell where a forward pass begins.
            torch.compiler.cudagraph_mark_step_begin()
        return self.build.loss(self.model, batch.to(self.dims.device))

    def _sum_over_ranks(self, losses: list[float]) -> float:
        """Adds up the ranks' losses. A tensor-parallel group's ranks repeat one loss."""
        return sum(losses) / self.dims.tp_size

    def _allocate_gradients(self) -> None:
        """Keeps `.grad` from being a CUDA graph's output, which the next micro-batch overwrites.

        FSDP copies the gradients to buffers of its own, so it needs none of this.
        """
        if not self.accelerator.settings.use_fsdp:
            for parameter in self.model.parameters():
                if parameter.requires_grad and parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)


def _is_within(table: torch.Tensor, limits: Limits) -> torch.Tensor:
    """Whether each rank's summed loss and its norm are finite, and the whole within the limits."""
    is_sound = table.isfinite().all()
    if limits == NO_LIMITS:
        return is_sound
    return is_sound & (table[:, 0].sum() <= limits.loss) & (table[0, 1] <= limits.grad_norm)


class GradientAccumulation:
    """Adds up the gradients of one step's micro-batches in fp32, with no needless collective.

    FSDP itself would add up in 16 bits whatever it has not yet reduced.
    """

    def __init__(self, model: Any, accelerator: ShardingAccelerator, count: int) -> None:
        self._model, self._accelerator, self._count = model, accelerator, count
        self._settings = accelerator.settings
        self._sums: list[torch.Tensor] = []  # of unsharded gradients, without FSDP2
        self._shards: dict[Any, torch.Tensor] = {}  # of shards that await FSDP2's all-reduce

    @contextmanager
    def micro_batch(self, index: int) -> Iterator[None]:
        """Wraps a forward and backward pass, and defers what collectives it can to the last one.

        It defers only those that cost no sharded memory, unless FSDP1 leaves no choice.
        """
        is_last, is_next_last = index == self._count - 1, index == self._count - 2
        if self._settings.is_fsdp2:
            reshards = self._settings.effective_strategy.reshards
            self._model.set_reshard_after_backward(is_last or reshards)
            if self._settings.mesh.replicas > 1:
                self._model.set_requires_all_reduce(is_last)
            yield
            if self._count > 2 and not is_last:
                add_up_unreduced_shards(self._model, self._shards, writes_back=is_next_last)
        elif is_last or not self._needs_no_sync():
            yield
        else:
            with self._accelerator.no_sync(self._model):
                yield
            if self._count > 2 and self._settings.mixed_precision != "no":
                self._accumulate_in_fp32(writes_back=is_next_last)

    def _needs_no_sync(self) -> bool:
        """Whether the gradients stay unreduced, and so unsharded, until the last micro-batch."""
        settings = self._settings
        return (
            settings.effective_strategy is Strategy.NO_SHARD
            or settings.fsdp_offload_params  # FSDP1 would drop the offloaded shards
            or settings.dynamo_backend != "no"  # torch.compile fails on sharded gradients
        )

    def _accumulate_in_fp32(self, *, writes_back: bool) -> None:
        """Moves FSDP1's unreduced gradients into fp32 sums, or with `writes_back` the sums to them.

        It works in place, since the parameters hold views of the gradients.
        """
        gradients = unreduced_flat_gradients(self._model)
        device = "cpu" if self._settings.fsdp_offload_params else self._accelerator.device
        self._sums = self._sums or [
            torch.zeros_like(each, dtype=torch.float32, device=device) for each in gradients
        ]
        for total, gradient in zip(self._sums, gradients, strict=True):
            total.add_(gradient.to(device))
            if writes_back:
                gradient.copy_(total)
            else:
                gradient.zero_()
        if writes_back:
            self._sums = []
