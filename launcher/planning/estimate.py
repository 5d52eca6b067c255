"""A profile's memory and traffic for a model, from its config alone."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from launcher.config.devices import Device
from launcher.config.recipe import Recipe
from launcher.config.settings import Settings
from launcher.fsdp.placement import DTYPES
from launcher.fsdp.units import repeated_blocks
from launcher.model.adapter import add_adapter
from launcher.model.build import loading_dtype
from launcher.model.stored import StoredModel
from launcher.planning.tracing import Trace, trace_step, with_depth

USABLE_SHARE = 0.9  # of a GPU; the rest goes to CUDA's context, NCCL and fragmentation


@dataclass(frozen=True)
class Estimate:
    settings: Settings
    memory: dict[str, int]  # each part at its largest; they do not all coincide
    peak: int
    offloaded: int  # to CPU memory
    sent: int  # by one rank in one step
    sent_between_machines: int

    def fits(self, gpu_memory: int) -> bool:
        return self.peak <= USABLE_SHARE * gpu_memory


class Planner:
    def __init__(self, source: StoredModel, recipe: Recipe, length: int, device: Device) -> None:
        self._source, self._recipe, self._length, self._device = source, recipe, length, device
        self._traces: dict[Any, Trace] = {}

    @cached_property
    def _counts(self) -> tuple[int, int, list[int]]:
        """Parameters in all, trained, and in each block."""
        model = self._source.empty_model()
        model = add_adapter(model, self._recipe) if self._recipe.lora_rank else model
        blocks = [sum(each.numel() for each in b.parameters()) for b in repeated_blocks(model)]
        trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
        return sum(each.numel() for each in model.parameters()), trained, blocks

    @property
    def parameters(self) -> int:
        return self._counts[0]

    def estimate(self, settings: Settings) -> Estimate:
        (total, trained, _), shards = self._counts, settings.mesh.shards
        frozen_size = loading_dtype(self._source, self._recipe, settings).itemsize
        state = {
            "parameters": (4 * trained + frozen_size * (total - trained)) // shards,
            "gradients": 4 * trained // shards,
            "optimizer": 8 * trained // shards,
        }
        trace, gathered = self._trace(settings), self._gathered(settings)
        accumulated = state["gradients"] * (self._recipe.gradient_accumulation_steps > 1)
        resting, offloaded = state["parameters"] + state["optimizer"], 0
        early, late = max(trace.early_peak, trace.in_head), trace.late_peak
        if settings.fsdp_offload_params:
            offloaded, resting, state = sum(state.values()), 0, dict.fromkeys(state, 0)
            early, late = early - accumulated, late - 4 * trained // shards
        held_at_head = gathered if not settings.effective_strategy.reshards else 0
        memory = state | {
            "gathered_units": gathered,
            "activations": int(max(trace.before_head - held_at_head - accumulated, 0)),
            "loss": int(trace.in_head - trace.before_head),
        }
        return Estimate(
            settings, memory, int(resting + max(early, late)), offloaded, *self._sent(settings)
        )

    def _trace(self, settings: Settings) -> Trace:
        key = replace(
            settings,
            fsdp_offload_params=False,
            fsdp_shard_group_size=None,
            fsdp_sharding_strategy=settings.effective_strategy,
        )
        if key not in self._traces:
            depth = len(self._counts[2])
            ahead = max(
                settings.fsdp_forward_prefetch_depth, settings.fsdp_backward_prefetch_depth, 1
            )
            shallow = ahead + 2  # deep enough for a block with neighbours on both sides
            if depth <= shallow + 1:
                self._traces[key] = self._trace_at(depth, settings)
            else:
                first, second = (self._trace_at(each, settings) for each in (shallow, shallow + 1))
                self._traces[key] = first.extended(second, depth - shallow)
        return self._traces[key]

    def _trace_at(self, depth: int, settings: Settings) -> Trace:
        source = with_depth(self._source, depth)
        return trace_step(source, settings, self._recipe, self._length, self._device)

    def _gathered(self, settings: Settings) -> int:
        total, _, blocks = self._counts
        if settings.effective_strategy.reshards and settings.fsdp_auto_wrap_policy != "NO_WRAP":
            at_once = 1 + max(
                settings.fsdp_forward_prefetch_depth, settings.fsdp_backward_prefetch_depth
            )
            total += min(at_once, len(blocks)) * max(blocks) - sum(blocks)
        is_a_view = settings.mesh.shards == 1 and settings.mixed_precision == "no"
        return 0 if is_a_view or not settings.use_fsdp else total * _size(settings.compute_dtype)

    def _sent(self, settings: Settings) -> tuple[int, int]:
        """By ring algorithms: of a gather or a scatter among n, each rank sends (n - 1) / n."""
        (total, trained, blocks), (replicas, shards) = self._counts, settings.mesh
        passes = self._recipe.gradient_accumulation_steps
        if settings.effective_strategy.reshards:
            gathered = passes * (total + sum(blocks))
        else:
            gathered = total * (1 if settings.fsdp_version == 2 else passes)
        gradients = trained * _size(settings.reduce_dtype)
        within = (
            (gathered * _size(settings.compute_dtype) + passes * gradients) * (shards - 1) // shards
        )
        across = 2 * gradients // shards * (replicas - 1) // replicas
        crossing = across + within * (shards > settings.ranks_per_machine)
        return within + across, crossing * (settings.num_machines > 1)


def _size(dtype: str) -> int:
    return DTYPES[dtype].itemsize


def recommend(estimates: Mapping[str, Estimate], gpu_memory: int) -> str | None:
    """Of those that fit: no offload, then no recomputation, then the least traffic."""

    def cost(name: str) -> tuple[Any, ...]:
        estimate = estimates[name]
        settings = estimate.settings
        return (
            settings.fsdp_offload_params,
            settings.fsdp_activation_checkpointing,
            estimate.sent_between_machines,
            estimate.sent,
            settings.effective_strategy != settings.fsdp_sharding_strategy,
            -settings.fsdp_version,
            estimate.peak,
        )

    return min(
        (name for name in estimates if estimates[name].fits(gpu_memory)), key=cost, default=None
    )
