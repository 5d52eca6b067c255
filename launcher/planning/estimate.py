"""The memory of one rank under given settings, from a model's config alone."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from torch.nn.attention import SDPBackend, sdpa_kernel

from launcher.config.settings import MODEL_PARALLEL_SIZES, Settings
from launcher.distributed.device import DTYPES
from launcher.model.build import build_model
from launcher.model.load import meta_weights
from launcher.model.spec import ModelSpec, ModelStats
from launcher.planning.tracing import Trace, trace_step, with_depth
from launcher.planning.workload import Load, Workload
from launcher.train.optimizer import check_optimizer, state_bytes

_BLOCKS_TO_CALIBRATE = 2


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
    """Use it inside `fake_ranks`."""

    def __init__(self, blueprint: ModelSpec, *, lacks_bf16: bool = False) -> None:
        self.blueprint, self._lacks_bf16 = blueprint, lacks_bf16
        self._traces: dict[Any, Trace] = {}
        self._censuses: dict[Any, ModelStats] = {}
        self._splits: set[tuple[int, int]] = set()  # that this model allows
        self._kept: dict[tuple[int, int], float] = {}

    def census(self, settings: Settings, *, of_all_ranks: bool = False) -> ModelStats:
        """That of one tensor rank. Building also refuses what this model cannot do."""
        tensor, context = (getattr(settings, key) for key in MODEL_PARALLEL_SIZES)
        key = (settings.compute_dtype, tensor, ranks := 1 if of_all_ranks else tensor)
        if key not in self._censuses:
            built = build_model(self.blueprint.under(settings), meta_weights)
            check_optimizer(built.draft)
            self._censuses[key] = ModelStats.of(built.draft, ranks)
        elif context > 1 and (tensor, context) not in self._splits:  # one block can tell
            build_model(with_depth(self.blueprint.under(settings), 1), meta_weights)
        self._splits.add((tensor, context))
        return self._censuses[key]

    def load(self, settings: Settings, workload: Workload, batch_size: int) -> Load:
        packed = self.census(settings).fast_path["packed"]
        return workload.load(settings.data_ranks, batch_size, packed=packed)

    def estimate(self, settings: Settings, load: Load | None = None) -> Estimate:
        """By default, for the recipe's passes with rows of the greatest length."""
        blueprint, census = self.blueprint.under(settings), self.census(settings)
        rows, passes = blueprint.recipe.batch_size, blueprint.recipe.gradient_accumulation_steps
        load = load or Load(rows, passes, (blueprint.max_length,) * rows)
        state, trace = state_bytes(blueprint, census), self._trace(settings, load)
        accumulated = state["gradients"] * (load.passes > 1)
        resting, offloaded = state["parameters"] + state["optimizer"], 0
        early, late = max(trace.early_peak, trace.in_head), trace.late_peak
        whole, sums = _unreduced(settings, census, load.passes)
        if settings.fsdp_offload_params:
            early, late = early - accumulated, late - state["gradients"]
            offloaded, resting, state = sum(state.values()) + sums, whole, dict.fromkeys(state, 0)
        elif whole:
            resting += whole - accumulated + sums
        if not settings.use_fsdp and settings.num_processes > 1:  # its buckets are a second copy
            resting += state["gradients"]
        if whole:
            state["gradients"] = whole + sums * (not settings.fsdp_offload_params)
        memory = state | {
            "gathered_units": gathered_bytes(settings, census),
            "activations": int(trace.activations),
            "loss": int(trace.in_head - trace.before_head),
        }
        return Estimate(
            settings, load, memory, int(resting + early), int(resting + late), offloaded
        )

    def kept_for_a_token(self, settings: Settings, load: Load) -> float:
        """The bytes of activations in a block that is not recomputed."""
        longest = load.lengths[0] if self._stores_scores(settings) else 0
        if (key := (settings.parallelism_config_tp_size, longest)) not in self._kept:
            plain = replace(settings, fsdp_activation_checkpointing=False)
            blueprint = with_depth(self.blueprint.under(plain), _BLOCKS_TO_CALIBRATE)
            tokens = load.lengths[0] / settings.parallelism_config_cp_size
            kept = self._trace_step(blueprint, load.lengths[:1], passes=0).activations
            self._kept[key] = kept / tokens / _BLOCKS_TO_CALIBRATE
        return self._kept[key]

    def _stores_scores(self, settings: Settings) -> bool:
        """Whether attention has only its math kernel, which keeps a score for each pair."""
        return self._lacks_bf16 and settings.compute_dtype == "bf16"

    def _trace_step(self, blueprint: ModelSpec, lengths: tuple[int, ...], passes: int) -> Trace:
        stores_scores = self._stores_scores(blueprint.settings)
        with sdpa_kernel(SDPBackend.MATH) if stores_scores else nullcontext():
            return trace_step(blueprint, lengths, passes)

    def _trace(self, settings: Settings, load: Load) -> Trace:
        # The first pass and the last. One between differs only where unreduced sums are kept.
        passes = min(load.passes, 3 if settings.is_fsdp1 or settings.mesh.replicas > 1 else 2)
        same = replace(settings, fsdp_offload_params=False, fsdp_shard_group_size=None)
        if (key := (same, load.lengths, passes)) not in self._traces:
            self._traces[key] = self._extrapolate(settings, replace(load, passes=passes))
        return self._traces[key]

    def _extrapolate(self, settings: Settings, load: Load) -> Trace:
        def at(depth: int, how: Settings) -> Trace:
            blueprint = with_depth(self.blueprint.under(how), depth)
            return self._trace_step(blueprint, load.lengths, load.passes)

        depth = len(self.census(settings).blocks)
        ahead = max(settings.fsdp_forward_prefetch_depth, settings.fsdp_backward_prefetch_depth, 1)
        shallow = ahead + 2  # deep enough for a block with neighbours on both sides
        if depth <= shallow + 1:
            return at(depth, settings)
        every = replace(settings, fsdp_activation_checkpointing_fraction=1.0)
        if 0 < (recomputed := settings.recomputed(depth)) < depth:
            none = self._trace(replace(every, fsdp_activation_checkpointing=False), load)
            return none.extended(self._trace(every, load), recomputed / depth)
        return at(shallow, every).extended(at(shallow + 1, every), depth - shallow)


def gathered_bytes(settings: Settings, census: ModelStats) -> int:
    """The most that is held of units in their unsharded form."""
    total, blocks = census.elements, census.blocks
    # FSDP2 lets go of its 16-bit copies as it is told, even where nothing is sharded.
    strategy = settings.effective_strategy if settings.is_fsdp1 else settings.fsdp_sharding_strategy
    if strategy.reshards and settings.fsdp_auto_wrap_policy != "NO_WRAP":
        ahead = max(settings.fsdp_forward_prefetch_depth, settings.fsdp_backward_prefetch_depth)
        total += min(1 + ahead, len(blocks)) * max(blocks) - sum(blocks)
    is_a_view = settings.is_fsdp1 and settings.mesh.shards == 1 and settings.mixed_precision == "no"
    if is_a_view or not settings.use_fsdp:
        return 0
    return total * DTYPES[settings.compute_dtype].itemsize


def _unreduced(settings: Settings, census: ModelStats, passes: int) -> tuple[int, int]:
    """The whole gradients and their fp32 sums that offload or compiling make FSDP1 keep."""
    is_forced = settings.fsdp_offload_params or settings.dynamo_backend != "no"
    if not (settings.is_fsdp1 and is_forced and passes > 1 and settings.mesh.shards > 1):
        return 0, 0
    has_sums = passes > 2 and settings.mixed_precision != "no"
    return census.trained * DTYPES[settings.compute_dtype].itemsize, 4 * census.trained * has_sums
