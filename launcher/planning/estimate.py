"""A profile's memory and traffic for a model, from its config alone."""

from dataclasses import dataclass, replace
from typing import Any

from launcher.config.devices import Device
from launcher.config.recipe import Recipe
from launcher.config.settings import MODEL_PARALLEL_SIZES, Settings
from launcher.fsdp.placement import DTYPES
from launcher.model.blueprint import Blueprint
from launcher.model.build import build_model
from launcher.model.census import Census
from launcher.model.stored import StoredModel
from launcher.model.weights import meta_weights
from launcher.planning.tracing import Trace, trace_step, with_depth
from launcher.train.footprint import checkpoint_bytes, state_bytes

USABLE_SHARE = 0.9  # of a GPU; the rest goes to CUDA's context, NCCL and fragmentation


@dataclass(frozen=True)
class Estimate:
    settings: Settings
    memory: dict[str, int]  # each part at its largest; they do not all coincide
    peak: int
    offloaded: int  # to CPU memory
    gathered_at_a_save: int  # in rank 0's CPU memory
    sent: int  # by one rank in one step
    sent_between_machines: int

    def fits(self, gpu_memory: int) -> bool:
        return self.peak <= USABLE_SHARE * gpu_memory


class Planner:
    """Use it inside `fake_ranks`."""

    def __init__(self, stored: StoredModel, recipe: Recipe, device: Device) -> None:
        self._stored, self._recipe, self._device = stored, recipe, device
        self._traces: dict[Any, Trace] = {}
        self._censuses: dict[Any, Census] = {}

    def census(self, settings: Settings, *, of_all_ranks: bool = False) -> Census:
        """That of one tensor rank. Building also refuses what this model cannot do."""
        blueprint, sizes = (
            self._blueprint(settings),
            map(settings.values().get, MODEL_PARALLEL_SIZES),
        )
        key = (settings.compute_dtype, of_all_ranks, *sizes)
        if key not in self._censuses:
            ranks = 1 if of_all_ranks else settings.parallelism_config_tp_size
            self._censuses[key] = Census.of(build_model(blueprint, meta_weights).draft, ranks)
        return self._censuses[key]

    def _blueprint(self, settings: Settings) -> Blueprint:
        return Blueprint.for_training(self._stored, self._recipe, settings, self._device)

    def estimate(self, settings: Settings) -> Estimate:
        state = state_bytes(self._blueprint(settings), self.census(settings))
        trace, gathered = self._trace(settings), self._gathered(settings)
        accumulated = state["gradients"] * (self._recipe.gradient_accumulation_steps > 1)
        resting, offloaded = state["parameters"] + state["optimizer"], 0
        early, late = max(trace.early_peak, trace.in_head), trace.late_peak
        if settings.fsdp_offload_params:
            early, late = early - accumulated, late - state["gradients"]
            offloaded, resting, state = sum(state.values()), 0, dict.fromkeys(state, 0)
        whole, sums = self._unreduced(settings)
        if settings.fsdp_offload_params:
            resting, offloaded = whole, offloaded + sums
        elif whole:
            resting += whole - accumulated + sums
        held_at_head = gathered if not settings.effective_strategy.reshards else 0
        memory = state | {
            "gathered_units": gathered,
            "activations": int(max(trace.before_head - held_at_head - accumulated, 0)),
            "loss": int(trace.in_head - trace.before_head),
        }
        peak, saved = int(resting + max(early, late)), self._gathered_at_a_save(settings)
        return Estimate(settings, memory, peak, offloaded, saved, *self._sent(settings))

    def _gathered_at_a_save(self, settings: Settings) -> int:
        if settings.fsdp_state_dict_type == "SHARDED_STATE_DICT":
            return 0
        return checkpoint_bytes(self._blueprint(settings), self.census(settings, of_all_ranks=True))

    def _unreduced(self, settings: Settings) -> tuple[int, int]:
        """The whole gradients and their fp32 sums that offload or compiling make FSDP1 keep."""
        passes, trained = self._recipe.gradient_accumulation_steps, self.census(settings).trained
        is_forced = settings.fsdp_offload_params or settings.dynamo_backend != "no"
        if not (settings.is_fsdp1 and is_forced and passes > 1 and settings.mesh.shards > 1):
            return 0, 0
        has_sums = passes > 2 and settings.mixed_precision != "no"
        return trained * _size(settings.compute_dtype), 4 * trained * has_sums

    def _trace(self, settings: Settings) -> Trace:
        key = replace(
            settings,
            fsdp_offload_params=False,
            fsdp_shard_group_size=None,
            fsdp_sharding_strategy=settings.effective_strategy,
        )
        if key not in self._traces:
            depth = len(self.census(settings).blocks)
            ahead = max(
                settings.fsdp_forward_prefetch_depth, settings.fsdp_backward_prefetch_depth, 1
            )
            shallow = ahead + 2  # deep enough for a block with neighbours on both sides
            if depth <= shallow + 1:
                self._traces[key] = self._trace_at(depth, settings)
            elif 0 < (recomputed := settings.recomputed(depth)) < depth:
                every = replace(settings, fsdp_activation_checkpointing_fraction=1.0)
                none = replace(every, fsdp_activation_checkpointing=False)
                self._traces[key] = self._trace(none).extended(
                    self._trace(every), recomputed / depth
                )
            else:
                if recomputed:  # all of them, which in fewer blocks the same share may not be
                    settings = replace(settings, fsdp_activation_checkpointing_fraction=1.0)
                first, second = (self._trace_at(each, settings) for each in (shallow, shallow + 1))
                self._traces[key] = first.extended(second, depth - shallow)
        return self._traces[key]

    def _trace_at(self, depth: int, settings: Settings) -> Trace:
        return trace_step(with_depth(self._blueprint(settings), depth))

    def _gathered(self, settings: Settings) -> int:
        total, blocks = (census := self.census(settings)).elements, census.blocks
        if settings.effective_strategy.reshards and settings.fsdp_auto_wrap_policy != "NO_WRAP":
            at_once = 1 + max(
                settings.fsdp_forward_prefetch_depth, settings.fsdp_backward_prefetch_depth
            )
            total += min(at_once, len(blocks)) * max(blocks) - sum(blocks)
        is_a_view = settings.mesh.shards == 1 and settings.mixed_precision == "no"
        return 0 if is_a_view or not settings.use_fsdp else total * _size(settings.compute_dtype)

    def _sent(self, settings: Settings) -> tuple[int, int]:
        """By ring algorithms: of a gather or a scatter among n, each rank sends (n - 1) / n."""
        census, (replicas, shards) = self.census(settings), settings.mesh
        total, trained, blocks = census.elements, census.trained, census.blocks
        passes = self._recipe.gradient_accumulation_steps
        if settings.effective_strategy.reshards:
            gathered = passes * (total + sum(blocks))
        else:
            gathered = total * (1 if settings.fsdp_version == 2 else passes)
        gradients = trained * _size(settings.reduce_dtype)
        within = (
            (gathered * _size(settings.compute_dtype) + passes * gradients) * (shards - 1) // shards
        )
        within += self._sent_of_activations(settings)
        across = 2 * gradients // shards * (replicas - 1) // replicas
        group = shards * settings.parallelism_config_tp_size
        crossing = across + within * (group > settings.ranks_per_machine)
        return within + across, crossing * (settings.num_machines > 1)

    def _sent_of_activations(self, settings: Settings) -> int:
        """Tensor ranks reduce a block's two outputs, and context ranks trade its attention's."""
        blueprint, blocks = self._blueprint(settings), len(self.census(settings).blocks)
        config, recipe = blueprint.stored.config.get_text_config(), self._recipe
        tensor, context = (getattr(settings, key) for key in MODEL_PARALLEL_SIZES)
        if tensor * context == 1:
            return 0
        tokens = recipe.gradient_accumulation_steps * recipe.batch_size * blueprint.max_length
        hidden = tokens // context * config.hidden_size * _size(settings.compute_dtype)
        shared = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        traded = 2 + 2 * shared / config.num_attention_heads
        a_pass = 4 * (tensor - 1) / tensor + traded * (context - 1) / context / tensor
        return int(hidden * a_pass * (2 * blocks + settings.recomputed(blocks)))


def _size(dtype: str) -> int:
    return DTYPES[dtype].itemsize
