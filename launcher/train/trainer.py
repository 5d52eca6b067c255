"""The trainer."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from launcher.checkpoint.stateful import ModelState
from launcher.config.settings import Strategy
from launcher.data.corpus import Corpus
from launcher.data.loader import DataLoader, MicroBatch
from launcher.data.sampler import Position
from launcher.diagnostics import RunError
from launcher.distributed.device import peak_memory
from launcher.distributed.torch_internals import add_up_unreduced_shards
from launcher.distributed.utils import AsyncAllGather, all_gather_numbers
from launcher.model.attention import cudnn_attention
from launcher.model.spec import ModelBuild, ModelStats
from launcher.model.state_dict_adapter import tied_names
from launcher.parallel.accelerator import ShardingAccelerator
from launcher.parallel.fsdp1 import unreduced_flat_gradients
from launcher.parallel.parallelize import reshard
from launcher.train.metrics import Utilisation
from launcher.train.optimizer import learning_rate, optimizer_kind, state_bytes
from launcher.train.setup import PreparedRun

_LEAST_LOSS_SCALE = 2**-8  # 24 halvings below the first; there, most gradients round to zero


class GradientAccumulation:
    """For one step. What is not yet reduced, FSDP itself would add up in 16 bits."""

    def __init__(self, model: Any, accelerator: ShardingAccelerator, passes: int) -> None:
        self._model, self._accelerator, self._passes = model, accelerator, passes
        self._settings = accelerator.settings
        self._sums: list[torch.Tensor] = []  # FSDP1's
        self._shards: dict[Any, torch.Tensor] = {}  # FSDP2's

    @contextmanager
    def of_pass(self, index: int) -> Iterator[None]:
        """Skips the traffic that a further pass makes needless, if that costs no sharded memory."""
        is_last = index == self._passes - 1
        if self._settings.is_fsdp2:
            reshards = self._settings.effective_strategy.reshards
            self._model.set_reshard_after_backward(is_last or reshards)
            if self._settings.mesh.replicas > 1:
                self._model.set_requires_all_reduce(is_last)
            yield
            if self._passes > 2 and not is_last:
                is_next_last = index == self._passes - 2
                add_up_unreduced_shards(self._model, self._shards, gives_back=is_next_last)
        elif is_last or not self._keeps_whole_gradients():
            yield
        else:
            with self._accelerator.no_sync(self._model):
                yield
            if self._passes > 2 and self._settings.mixed_precision != "no":
                self._add_up_whole_gradients(gives_back=index == self._passes - 2)

    def _keeps_whole_gradients(self) -> bool:
        """FSDP1 drops offloaded shards between passes, and torch.compile trips on shards."""
        settings = self._settings
        needs_them = settings.fsdp_offload_params or settings.dynamo_backend != "no"
        return needs_them or settings.effective_strategy is Strategy.NO_SHARD

    def _add_up_whole_gradients(self, *, gives_back: bool) -> None:
        """In place, since FSDP1's parameters hold views of them."""
        gradients = unreduced_flat_gradients(self._model)
        device = "cpu" if self._settings.fsdp_offload_params else self._accelerator.device
        self._sums = self._sums or [
            torch.zeros_like(each, dtype=torch.float32, device=device) for each in gradients
        ]
        for total, gradient in zip(self._sums, gradients, strict=True):
            total.add_(gradient.to(device))
            gradient.copy_(total) if gives_back else gradient.zero_()
        if gives_back:
            self._sums = []


@dataclass(frozen=True)
class StepResult:
    loss: float  # the mean over the labels of all ranks
    grad_norm: float  # before clipping
    polled: list[float]  # of each polled number, the largest that any rank gave

    @property
    def is_skipped(self) -> bool:
        """Whether the update was left out."""
        return not (math.isfinite(self.loss) and math.isfinite(self.grad_norm))


class Trainer:
    def __init__(self, build: ModelBuild, accelerator: ShardingAccelerator) -> None:
        self.accelerator, self.build = accelerator, build
        self.recipe = recipe = build.spec.recipe
        self.dims = dims = accelerator.dims
        collate_config = replace(build.collate_config, own_slice=dims.cp_rank)
        self.feed = DataLoader(dims.dp_rank, dims.dp_size, recipe.batch_size, collate_config)
        self.stats = ModelStats.of(build, accelerator.settings.parallelism_config_tp_size)
        aliases = tied_names(build.model)
        self.model: Any = build.parallelize(accelerator)
        self.weights = ModelState(self.model, set(build.saved_state.names.values()), aliases)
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
        weight = self.dims.dp_cp_size / labels  # the reduction takes the ranks' mean
        losses, accumulation = [], GradientAccumulation(self.model, self.accelerator, len(batches))
        if self.feed.config.few_shapes and len(batches) > 1:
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
        return sum(losses) / (len(losses) // self.dims.dp_cp_size)

    def _own_the_gradients(self) -> None:
        """Without FSDP they are a CUDA graph's outputs, which the next pass overwrites."""
        for parameter in () if self.accelerator.settings.use_fsdp else self.model.parameters():
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def _losses(self, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
        if self.feed.config.few_shapes:
            torch.compiler.cudagraph_mark_step_begin()  # torch cannot tell, with a graph a block
        return self.build.loss(self.model, batch.to(self.accelerator.device))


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
    run: PreparedRun, trainer: Trainer, start: Position, own_requests: Callable[[], Requests]
) -> Iterator[Step]:
    recipe, dims, last = run.recipe, trainer.dims, run.last_step(start)
    device = trainer.accelerator.device
    utilisation = Utilisation(run.spec, run.stats, device)

    def poll() -> tuple[float, ...]:
        return peak_memory(device), *own_requests()

    began = time.perf_counter()
    steps = trainer.feed.steps(run.data.train, run.data.order, start, last, device)
    for portion, position in steps:
        _seed_dropout(recipe.seed, position.step, dims.dp_cp_rank)
        rate = learning_rate(recipe, position.step, last)
        result = trainer.step(portion.batches, portion.labels, rate, poll)
        seconds, tokens = time.perf_counter() - began, int(portion.lengths.sum())
        _check_finite(result, position.step, trainer.scaler)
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


def probe_memory(run: PreparedRun, trainer: Trainer, start: Position) -> None:
    """It leaves no mark: the gradients are dropped, and each step seeds its own draws."""
    order, last = run.data.order, run.last_step(start)
    if start.step >= last:
        return

    def heaviest_of(steps: list[list[np.ndarray]]) -> MicroBatch:
        portions = (trainer.feed.portion(run.data.train, each, order.pack_tokens) for each in steps)
        return max((batch for each in portions for batch in each.batches), key=_tokens)

    first = heaviest_of([next(order.steps_from(start))[0]])
    heaviest = heaviest_of(order.heaviest_steps(start, last))
    has_moments = trainer.optimizer.state or run.placement.settings.fsdp_offload_params
    to_come = 0 if has_moments else state_bytes(run.spec, trainer.stats)["optimizer"]
    ballast = torch.zeros(to_come, dtype=torch.uint8, device=trainer.accelerator.device)
    firsts, heaviests = all_gather_numbers(_tokens(first), _tokens(heaviest))
    if max(heaviests) > min(firsts):  # else the first steps are the trial
        passes = min(
            run.recipe.gradient_accumulation_steps, 2
        )  # the second has gradients beside it
        trainer.accumulate([heaviest] * passes, max(len(heaviest.targets), 1))
        trainer.optimizer.zero_grad()
    for corpus in run.data.evaluation.values():
        longest = corpus.lengths.argsort()[-trainer.feed.data_size * trainer.feed.batch_size :]
        trainer.evaluate(corpus.select(longest))
    del ballast


def _tokens(batch: MicroBatch) -> int:
    return batch.inputs["input_ids"].numel()
