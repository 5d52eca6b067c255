"""The memory of a rank under given settings, from a model's config alone.

An `Estimate` comes from traces of a few blocks. A `Sketch` is arithmetic, and so is quick, but it
leaves out the buffers of collectives. What a sketch lets through, a trace then has to confirm.
"""

import math
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

from torch.nn.attention import SDPBackend, sdpa_kernel

from launcher.config.settings import MODEL_PARALLEL_SIZES, Settings
from launcher.distributed.device import DTYPES, bytes_lost_to_rounding
from launcher.model.build import build_model
from launcher.model.load import meta_weights
from launcher.model.loss import BYTES_A_LOGIT, chunk_rows
from launcher.model.spec import ModelSpec, ModelStats
from launcher.planning.tracing import Trace, trace_step, with_depth
from launcher.train.optimizer import check_optimizer, state_bytes

_BLOCKS_TO_CALIBRATE = 2
_GRADIENTS_OF_ACTIVATIONS = 0.4  # that a block holds at once, as a share of what it keeps


@dataclass(frozen=True)
class Load:
    batch_size: int
    grad_accum: int  # the micro-batches in a step
    lengths: tuple[int, ...]  # of rows that weigh as much as the heaviest micro-batch
    waste: float = 1.0  # a step's time with padding and waiting, over that without

    @property
    def tokens(self) -> int:
        return sum(self.lengths)


def rows_of(tokens: int, longest: int) -> tuple[int, ...]:
    """Returns the lengths of the fewest rows that hold the tokens: the worst case for attention."""
    return tuple(min(longest, tokens - start) for start in range(0, tokens, longest))


@dataclass(frozen=True)
class Estimate:
    settings: Settings
    load: Load
    memory: dict[str, int]  # each part at its largest; they do not all coincide
    early_peak: int  # with most activations alive
    late_peak: int  # with most gradients alive
    offloaded: int  # to CPU memory

    @property
    def peak(self) -> int:
        return max(self.early_peak, self.late_peak)


class Planner:
    """Traces a model under any settings, and keeps the traces. Use it inside `fake_ranks`."""

    def __init__(self, spec: ModelSpec, *, lacks_bf16: bool = False) -> None:
        self.spec, self._lacks_bf16 = spec, lacks_bf16
        self._traces: dict[Any, Trace] = {}
        self._stats: dict[Any, ModelStats] = {}
        self._splits: set[tuple[int, int, int]] = set()  # that this model allows
        self._kept: dict[tuple[int, int], float] = {}

    def stats(self, settings: Settings, *, of_all_ranks: bool = False) -> ModelStats:
        """Returns the counts of one tensor rank. Building also refuses what the model cannot do."""
        tensor, context = (getattr(settings, key) for key in MODEL_PARALLEL_SIZES)
        experts = settings.fsdp_expert_parallel_size
        key = (settings.compute_dtype, tensor, ranks := 1 if of_all_ranks else tensor)
        if key not in self._stats:
            build = build_model(self.spec.under(settings), meta_weights)
            check_optimizer(build)
            self._stats[key] = ModelStats.of(build, ranks)
        elif max(context, experts) > 1 and (tensor, context, experts) not in self._splits:
            depth = len(self._stats[key].blocks) if experts > 1 else 1  # its first may be dense
            build_model(with_depth(self.spec.under(settings), min(depth, 4)), meta_weights)
        self._splits.add((tensor, context, experts))
        return self._stats[key]

    def estimate(self, settings: Settings, load: Load | None = None) -> Estimate:
        """Returns a rank's memory, by default for the recipe's batch with the longest rows."""
        spec, stats = self.spec.under(settings), self.stats(settings)
        rows, grad_accum = spec.recipe.batch_size, spec.recipe.gradient_accumulation_steps
        load = load or Load(rows, grad_accum, (spec.max_length,) * rows)
        state, trace = state_bytes(spec, stats), self._trace(settings, load)
        accumulated = state["gradients"] if load.grad_accum > 1 else 0
        resting, offloaded = state["parameters"] + state["optimizer"], 0
        early, late = max(trace.early_peak, trace.in_head), trace.late_peak
        whole, sums = _unreduced(settings, stats, load.grad_accum)
        if settings.fsdp_offload_params:
            early, late = early - accumulated, late - state["gradients"]
            offloaded, resting, state = sum(state.values()) + sums, whole, dict.fromkeys(state, 0)
        elif whole:
            resting += whole - accumulated + sums
        if not settings.use_fsdp and settings.num_processes > 1:  # its buckets are a second copy
            resting += state["gradients"]
        if whole:
            state["gradients"] = whole if settings.fsdp_offload_params else whole + sums
        memory = state | {
            "gathered_units": _gathered_bytes(settings, stats),
            "activations": int(trace.activations),
            "loss": int(trace.in_head - trace.before_head),
        }
        early, late = int(resting + early), int(resting + late)
        return Estimate(settings, load, memory, early, late, offloaded)

    def kept_for_a_token(self, settings: Settings, load: Load) -> float:
        """Returns the bytes of activations in a block that is not recomputed."""
        longest = load.lengths[0] if self._stores_scores(settings) else 0
        if (key := (settings.parallelism_config_tp_size, longest)) not in self._kept:
            plain = replace(settings, fsdp_activation_checkpointing=False)
            spec = with_depth(self.spec.under(plain), _BLOCKS_TO_CALIBRATE)
            tokens = load.lengths[0] / settings.parallelism_config_cp_size
            kept = self._trace_step(spec, load.lengths[:1], grad_accum=0).activations
            self._kept[key] = kept / tokens / _BLOCKS_TO_CALIBRATE
        return self._kept[key]

    def _stores_scores(self, settings: Settings) -> bool:
        """Whether attention has only its math kernel, which keeps a score for each pair."""
        return self._lacks_bf16 and settings.compute_dtype == "bf16"

    def _trace_step(self, spec: ModelSpec, lengths: tuple[int, ...], grad_accum: int) -> Trace:
        stores_scores = self._stores_scores(spec.settings)
        with sdpa_kernel(SDPBackend.MATH) if stores_scores else nullcontext():
            return trace_step(spec, lengths, grad_accum)

    def _trace(self, settings: Settings, load: Load) -> Trace:
        # The first micro-batch and the last. One between differs only by unreduced sums.
        most = 3 if settings.is_fsdp1 or settings.mesh.replicas > 1 else 2
        load = replace(load, grad_accum=min(load.grad_accum, most))
        same = replace(settings, fsdp_offload_params=False, fsdp_shard_group_size=None)
        if (key := (same, load.lengths, load.grad_accum)) not in self._traces:
            self._traces[key] = self._extrapolate(settings, load)
        return self._traces[key]

    def _extrapolate(self, settings: Settings, load: Load) -> Trace:
        def at(depth: int, how: Settings) -> Trace:
            spec = with_depth(self.spec.under(how), depth)
            return self._trace_step(spec, load.lengths, load.grad_accum)

        depth = len(self.stats(settings).blocks)
        ahead = max(settings.fsdp_forward_prefetch_depth, settings.fsdp_backward_prefetch_depth, 1)
        # Deep enough for a block with neighbours on both sides, after any that lack experts.
        experts = self.stats(settings).experts_of_blocks
        shallow = ahead + 2 + next((index for index, each in enumerate(experts) if each), 0)
        if depth <= shallow + 1:
            return at(depth, settings)
        every = replace(settings, fsdp_activation_checkpointing_fraction=1.0)
        if 0 < (recomputed := settings.recomputed(depth)) < depth:
            none = self._trace(replace(every, fsdp_activation_checkpointing=False), load)
            return none.extended(self._trace(every, load), recomputed / depth)
        return at(shallow, every).extended(at(shallow + 1, every), depth - shallow)


@dataclass(frozen=True)
class Sketch:
    blocks: int
    before_activations: float
    at_the_end: float  # of the backward pass, with all gradients
    loss: float
    kept: float  # by a block
    block_input: float  # all that a recomputed block keeps
    offloaded: int

    @classmethod
    def of(cls, planner: Planner, settings: Settings, load: Load) -> Self:
        spec, stats = planner.spec.under(settings), planner.stats(settings)
        state, offloaded = state_bytes(spec, stats), 0
        if settings.fsdp_offload_params:
            state, offloaded = dict.fromkeys(state, 0), sum(state.values())
        held = sum(state.values()) + _gathered_bytes(settings, stats)
        tokens = load.tokens / settings.parallelism_config_cp_size
        width = spec.stored.config.get_text_config().hidden_size
        return cls(
            blocks=len(stats.blocks),
            before_activations=held - state["gradients"] if load.grad_accum == 1 else held,
            at_the_end=held if settings.fsdp_sharding_strategy.reshards else 0,
            loss=_loss_bytes(spec, stats, tokens),
            kept=tokens * planner.kept_for_a_token(settings, load),
            block_input=tokens * width * DTYPES[settings.compute_dtype].itemsize,
            offloaded=offloaded,
        )

    def peak(self, recomputed: int) -> float:
        return max(self.with_activations(recomputed), self.at_the_end)

    def with_activations(self, recomputed: int) -> float:
        """Returns the peak while they are alive: at the head, or in the last block's backward."""
        kept = (self.blocks - recomputed) * self.kept
        in_a_block = max(kept, self.kept) + _GRADIENTS_OF_ACTIVATIONS * self.kept
        at_the_most = max(kept + self.loss, in_a_block)
        return self.before_activations + recomputed * self.block_input + at_the_most


def lost_to_rounding(spec: ModelSpec, stats: ModelStats) -> int:
    """Returns one rank's loss on its offloaded weights and gradients. Moments are not pinned."""
    settings, itemsize = spec.settings, DTYPES[spec.recipe.param_dtype].itemsize
    blocks: Counter[float] = Counter()  # by their bytes before sharding
    if settings.is_fsdp1:  # it pins a unit whole, and a gradient for it even if it is frozen
        units = stats.blocks if settings.fsdp_auto_wrap_policy != "NO_WRAP" else ()
        an_element = (stats.frozen_bytes + itemsize * stats.trained) / stats.elements
        for elements in (*units, stats.elements - sum(units)):
            blocks[elements * an_element] += 2
    else:
        blocks.update(stats.frozen_tensors)
        for elements, count in stats.trained_tensors.items():
            blocks[elements * itemsize] += 2 * count
    return sum(
        count * bytes_lost_to_rounding(math.ceil(size / settings.mesh.shards), settings)
        for size, count in blocks.items()
    )


def _loss_bytes(spec: ModelSpec, stats: ModelStats, tokens: float) -> float:
    logits, size = tokens * stats.vocabulary, DTYPES[spec.settings.compute_dtype].itemsize
    if not stats.fast_path["chunked_loss"]:
        return logits * (size + 8)
    gradient = 0 if spec.recipe.lora_rank else 4 * stats.head
    rows = min(tokens, chunk_rows(stats.vocabulary, spec.device))
    return gradient + rows * stats.vocabulary * BYTES_A_LOGIT


def _gathered_bytes(settings: Settings, stats: ModelStats) -> int:
    """Returns the most that is held of all-gathered units."""
    stats = stats.as_gathered(settings.fsdp_expert_parallel_size)
    total, blocks = stats.elements, stats.blocks
    # FSDP2 lets go of its 16-bit copies as it is told, even where nothing is sharded.
    strategy = settings.effective_strategy if settings.is_fsdp1 else settings.fsdp_sharding_strategy
    if strategy.reshards and settings.fsdp_auto_wrap_policy != "NO_WRAP":
        ahead = max(settings.fsdp_forward_prefetch_depth, settings.fsdp_backward_prefetch_depth)
        total += min(1 + ahead, len(blocks)) * max(blocks) - sum(blocks)
    is_a_view = settings.is_fsdp1 and settings.mesh.shards == 1 and settings.mixed_precision == "no"
    if is_a_view or not settings.use_fsdp:
        return 0
    return total * DTYPES[settings.compute_dtype].itemsize


def _unreduced(settings: Settings, stats: ModelStats, grad_accum: int) -> tuple[int, int]:
    """Returns the whole gradients and their fp32 sums that offload or compiling make FSDP1 keep."""
    is_forced = settings.fsdp_offload_params or settings.dynamo_backend != "no"
    if not (settings.is_fsdp1 and is_forced and grad_accum > 1 and settings.mesh.shards > 1):
        return 0, 0
    sums = 4 * stats.trained if grad_accum > 2 and settings.mixed_precision != "no" else 0
    return stats.trained * DTYPES[settings.compute_dtype].itemsize, sums
