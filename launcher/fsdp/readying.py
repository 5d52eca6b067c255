"""The stages that every model passes just before it is sharded, ours or a script's."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from launcher.config.settings import Settings
from launcher.fsdp import weights
from launcher.fsdp.claims import Claim
from launcher.fsdp.compiling import compile_blocks
from launcher.fsdp.recompute import recompute_units
from launcher.fsdp.units import blocks_of, ignored_modules, select_units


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
        weights.broadcast_from_first_rank(list(model.buffers()))
        if settings.is_fsdp2 and not rank_0_loads:
            weights.broadcast_from_first_rank(list(model.parameters()))
    if plugin.activation_checkpointing:
        count, offload = settings.recomputed(len(units)), plugin.activation_checkpointing_offload
        units = [*recompute_units(model, units[:count], offload=offload), *units[count:]]
    fields = {"ignored_modules": ignored or None, "cpu_ram_efficient_loading": rank_0_loads}
    return Readied(units, fields)
