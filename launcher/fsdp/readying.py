"""The stages that every model passes just before it is sharded, ours or a script's."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from launcher.config.settings import Settings
from launcher.fsdp import weights
from launcher.fsdp.compiling import compile_blocks
from launcher.fsdp.recompute import recompute_units
from launcher.fsdp.units import ignored_modules, select_units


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


def ready_for_sharding(
    model: nn.Module, settings: Settings, state: Any, *, reads_own_shards: bool
) -> Readied:
    """`state` is accelerate's, which holds the plugins."""
    if settings.mixed_precision != "no":
        weights.keep_fp32_master_weights(model)
    if settings.dynamo_backend != "no":
        compile_blocks(model, state.dynamo_plugin)
    if not settings.use_fsdp:
        return Readied()
    plugin = state.fsdp_plugin
    units, ignored = choose_units(model, plugin, settings)
    rank_0_loads = plugin.cpu_ram_efficient_loading and not reads_own_shards
    if rank_0_loads or settings.fsdp_sync_module_states:
        weights.broadcast_from_first_rank(list(model.buffers()))
        if settings.is_fsdp2 and not rank_0_loads:
            weights.broadcast_from_first_rank(list(model.parameters()))
    if plugin.activation_checkpointing:
        units = recompute_units(model, units, offload=plugin.activation_checkpointing_offload)
    fields = {"ignored_modules": ignored or None, "cpu_ram_efficient_loading": rank_0_loads}
    return Readied(units, fields)
