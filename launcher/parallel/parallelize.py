"""Parallelizing a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    checkpoint_wrapper,
    offload_wrapper,
)
from torch.distributed.fsdp import FSDPModule

from launcher.config.settings import Settings
from launcher.parallel import weights
from launcher.parallel.claims import Claim
from launcher.parallel.units import (
    blocks_of,
    class_names,
    ignored_modules,
    repeated_blocks,
    select_units,
)


@dataclass(frozen=True)
class Readied:
    units: list[nn.Module] = field(default_factory=list)
    plugin_fields: dict[str, Any] = field(default_factory=dict)  # for this model alone


def choose_units(
    model: nn.Module, plugin: Any, settings: Settings
) -> tuple[list[nn.Module], list[nn.Module]]:
    """The modules that become units, and those that stay whole."""
    ignored = ignored_modules(model, plugin.ignored_modules)
    whole = {inner for module in ignored for inner in module.modules()}
    return [unit for unit in select_units(model, plugin, settings) if unit not in whole], ignored


@dataclass(frozen=True)
class Making:
    """What the maker of a model can say of it. A script says none of this."""

    claims: Sequence[Claim] = ()  # each replaces the usual one of its aspect
    read_rows: weights.ReadRows | None = None  # for the parameters on the meta device
    keeps_masters: bool = True  # in fp32, under mixed precision
    splits_itself: bool = False  # over tensor and context ranks


def ready_for_sharding(model: nn.Module, settings: Settings, state: Any, making: Making) -> Readied:
    """`state` is accelerate's, which holds the plugins."""
    if settings.mixed_precision != "no" and making.keeps_masters:
        weights.keep_fp32_master_weights(model)
    if settings.dynamo_backend != "no":
        compile_blocks(model, state.dynamo_plugin)
    if not settings.use_fsdp:
        if settings.fsdp_activation_checkpointing:
            recompute_units(model, blocks_of(model), offload=False)
        return Readied()
    plugin = state.fsdp_plugin
    units, ignored = choose_units(model, plugin, settings)
    if making.read_rows:
        weights.read_whole(model, making.read_rows, only=ignored)
    rank_0_loads = plugin.cpu_ram_efficient_loading and not making.read_rows
    rank_0_loads &= settings.rank_0_can_load_alone
    if rank_0_loads or settings.fsdp_sync_module_states:
        weights.broadcast_from_rank0(list(model.buffers()))
        if settings.is_fsdp2 and not rank_0_loads:
            weights.broadcast_from_rank0(list(model.parameters()))
    if plugin.activation_checkpointing:
        count, offload = settings.recomputed(len(units)), plugin.activation_checkpointing_offload
        units = [*recompute_units(model, units[:count], offload=offload), *units[count:]]
    fields = {"ignored_modules": ignored or None, "cpu_ram_efficient_loading": rank_0_loads}
    return Readied(units, fields)


def compile_blocks(model: nn.Module, dynamo: Any) -> None:
    """In place and below FSDP's hooks, so that no name changes and no graph breaks on them."""
    blocks = repeated_blocks(model) if dynamo.use_regional_compilation else []
    options = dynamo.to_kwargs() | {"backend": dynamo.backend.value.lower()}
    if options.get("backend") != "inductor":
        options.pop("mode", None)
    for block in blocks or [model]:
        block.forward = torch.compile(block.forward, **options)


def recompute_units(model: nn.Module, units: list[nn.Module], *, offload: bool) -> list[nn.Module]:
    """Recompute each unit, with the same dropout masks. Returns the units, now wrappers."""
    if getattr(model, "is_gradient_checkpointing", False):
        model.gradient_checkpointing_disable()  # type: ignore[operator]
    wrappers: dict[nn.Module, nn.Module] = {}
    for unit in units:
        wrapper = checkpoint_wrapper(unit, preserve_rng_state=True)
        wrappers[unit] = offload_wrapper(wrapper) if offload else wrapper
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if child in wrappers:
                setattr(parent, name, wrappers[child])
        if "PreTrainedModel" in class_names(parent):
            parent.register_forward_pre_hook(_train_without_cache, with_kwargs=True)
    return list(wrappers.values())


def _train_without_cache(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """A recomputed block would add its keys to the cache twice."""
    if module.training and torch.is_grad_enabled() and "use_cache" in kwargs:
        kwargs["use_cache"] = False
    return args, kwargs


def set_prefetch(model: nn.Module, units: list[Any], forward: int, backward: int) -> None:
    """`units` are in the order in which they run."""
    for index, unit in enumerate(units):
        unit.set_modules_to_forward_prefetch(units[index + 1 : index + 1 + forward])
        if backward > 1:  # 1 is what FSDP2 does unasked
            unit.set_modules_to_backward_prefetch(units[max(index - backward, 0) : index][::-1])
    if backward == 0:
        for module in model.modules():
            if isinstance(module, FSDPModule):  # naming itself switches the implicit prefetch off
                module.set_modules_to_backward_prefetch([module])


def reshard(model: nn.Module) -> None:
    """Without a backward pass, FSDP2 leaves gathered what it does not reshard after forward."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
