"""Parallelizing a model. The built-in trainer's model and a script's both go through here."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from accelerate import FullyShardedDataParallelPlugin
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard

from launcher.config.settings import Settings
from launcher.diagnostics import LauncherError
from launcher.distributed.torch_internals import checkpoint_wrapper, offload_wrapper
from launcher.parallel import fsdp1, fsdp2, weights
from launcher.parallel.batch_norm import sync_batch_norms
from launcher.parallel.context_parallel import apply_cp
from launcher.parallel.dims import ParallelDims
from launcher.parallel.expert_parallel import ExpertParallelPlan, apply_ep, shard_experts
from launcher.parallel.tensor_parallel import TensorParallelPlan, apply_tp
from launcher.parallel.units import (
    blocks_of,
    choose_units,
    class_names,
    embeddings_of,
    has_forward,
    kept_in_fp32,
    norms_of,
    parameter_uses,
    repeated_blocks,
)


@dataclass
class ModelOptions:
    """What the built-in trainer knows of its model."""

    tp_plan: TensorParallelPlan = field(default_factory=dict)
    ep_plan: ExpertParallelPlan = field(default_factory=dict)
    ep_root: Any = None  # the module from which that plan's names start
    cp_config: Any = None  # the config of a model whose attention is to span context ranks
    read_rows: weights.ReadRows | None = None  # for the parameters that are on the meta device
    fp32_master_weights: bool = True  # under mixed precision
    is_a_scripts: bool = False
    remarks: list[str] = field(default_factory=list)  # for the banner


def parallelize(
    model: nn.Module,
    plugin: FullyShardedDataParallelPlugin | None,
    dims: ParallelDims,
    options: ModelOptions,
) -> nn.Module:
    """Applies model parallelism, torch.compile, activation checkpointing and FSDP.

    It returns the model, or FSDP1's wrapper of it.
    Each value comes from the plugin, or from the settings if the plugin has no field for it.
    Without a plugin nothing is sharded, and accelerate then wraps the model in DDP.
    """
    settings = dims.settings
    if options.tp_plan:
        apply_tp(options.tp_plan, dims.world_mesh["tp"])
    if options.cp_config:
        apply_cp(options.cp_config, dims.world_mesh["cp"])
    experts = apply_ep(options.ep_root, options.ep_plan, dims) if options.ep_plan else []
    if settings.mixed_precision != "no" and options.fp32_master_weights:
        weights.keep_fp32_master_weights(model)
    if plugin:
        sync_batch_norms(model)
    if settings.dynamo_backend != "no":
        apply_compile(model, settings)
    if plugin is None:
        if settings.fsdp_activation_checkpointing:
            apply_ac(model, blocks_of(model), offload=False)
        return model

    units, ignored = choose_units(model, plugin, settings)
    if plugin.activation_checkpointing:
        count = settings.recomputed(len(units))
        offload = plugin.activation_checkpointing_offload
        units[:count] = apply_ac(model, units[:count], offload=offload)
    if options.read_rows:
        weights.read_whole(model, options.read_rows, only=ignored)
    rank0_has_the_weights = (
        plugin.cpu_ram_efficient_loading
        and settings.rank_0_can_load_alone
        and not options.read_rows
    )
    if rank0_has_the_weights or settings.fsdp_sync_module_states:
        weights.broadcast_from_rank0(list(model.buffers()))
    # A script may use a model in any way, but the compiler cannot trace the hooks that allow it.
    is_free = options.is_a_scripts and settings.dynamo_backend == "no"
    if plugin.fsdp_version == 1:
        model = fsdp1.apply_fsdp1(model, plugin, dims, units, ignored, options.read_rows)
        if is_free:
            fsdp2.allow_changes_to_outputs(model)
        return model

    read_shard: weights.ReadShard | None = None
    if options.read_rows:
        read_shard = partial(weights.read_shard, options.read_rows)
    if rank0_has_the_weights and not _4bit_parameters(model):  # every rank loads those itself
        read_shard = weights.take_from_rank0(model, but=ignored)
    elif settings.fsdp_sync_module_states and not rank0_has_the_weights:
        weights.broadcast_from_rank0(list(model.parameters()))
    apply_fsdp2(model, plugin, dims, units, ignored, experts)
    if read_shard:
        weights.fill_shards(model, read_shard, keep_on_cpu=settings.fsdp_offload_params)
    if is_free and dims.tp_size == 1:  # tensor parallelism has DTensors of its own
        fsdp2.allow_assigning_data()
        fsdp2.allow_calls_of_parts(model)
        fsdp2.allow_changes_to_outputs(model)
        fsdp2.GatherOnUse(model, plugin.mixed_precision_policy.param_dtype)
    return model


def apply_compile(model: nn.Module, settings: Settings) -> None:
    """Compiles the model, or each of its blocks.

    It does so in place and below FSDP's hooks, so that no name changes and no graph breaks on them.
    """
    blocks = repeated_blocks(model) if settings.dynamo_use_regional_compilation else []
    for block in blocks or [model]:
        block.forward = torch.compile(
            block.forward,
            backend=settings.dynamo_backend,
            mode=settings.dynamo_mode if settings.dynamo_backend == "inductor" else None,
            fullgraph=settings.dynamo_use_fullgraph,
            dynamic=settings.dynamo_use_dynamic,
        )


def apply_ac(model: nn.Module, units: list[nn.Module], *, offload: bool) -> list[nn.Module]:
    """Applies activation checkpointing to each unit, and returns the wrappers that replace them.

    The recomputation replays dropout. accelerate's own does not, which spoils the gradients.
    """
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


def apply_fsdp2(
    model: nn.Module,
    plugin: FullyShardedDataParallelPlugin,
    dims: ParallelDims,
    units: Sequence[nn.Module],
    ignored: Sequence[nn.Module],
    experts: Sequence[nn.Module],
) -> None:
    """Shards split experts, each unit, the embedding, the last layers together, and the root."""
    whole = {parameter for module in ignored for parameter in module.to(dims.device).parameters()}
    if integers := {each for each in _4bit_parameters(model) if not each.is_floating_point()}:
        hint = "set bnb_4bit_quant_storage to a floating dtype to shard them"
        warnings.warn(f"{len(integers)} 4-bit weights stay whole; {hint}", stacklevel=2)
    scalars = {each for each in model.parameters() if each.ndim == 0} - whole
    for parameter in model.parameters():
        if parameter in scalars:
            fsdp2.replicate(parameter, dims.device)
        elif not parameter.numel():  # FSDP2 cannot reduce it, and it has nothing to learn
            parameter.requires_grad_(False)
        elif not parameter.is_contiguous():
            parameter.data = parameter.data.contiguous()
    embedding, last_layers = _ends_of(model, units)
    _require_one_dtype(model, [*units, *filter(None, [embedding]), *last_layers])
    shard = partial(
        fully_shard,
        mesh=dims.fsdp_mesh,
        mp_policy=plugin.mixed_precision_policy,
        offload_policy=plugin.cpu_offload,
        ignored_params=whole | integers | scalars,
    )
    for module in experts:
        reshards = plugin.reshard_after_forward
        shard_experts(module, dims, **shard.keywords, reshard_after_forward=reshards)
    for unit in reversed(units):  # so that a unit inside another comes before it
        if not isinstance(unit, FSDPModule):
            shard(unit, reshard_after_forward=plugin.reshard_after_forward)
    if embedding and not isinstance(embedding, FSDPModule):
        shard(embedding, reshard_after_forward=plugin.reshard_after_forward)
    # These run last, and the backward pass needs them first, so they stay gathered in between.
    if last_layers := [each for each in last_layers if not isinstance(each, FSDPModule)]:
        shard(last_layers, reshard_after_forward=False)
    shard(model)
    _set_prefetch(model, units, dims.settings)
    fsdp2.keep_class_names(model)
    fsdp2.gather_in_fp32(model, set(kept_in_fp32(model, plugin.mixed_precision_policy.param_dtype)))
    fsdp2.reduce_unused_parameters(model)


def free_gathered_weights(model: nn.Module) -> None:
    """Frees what FSDP1 or FSDP2 keeps gathered for a backward pass that will not come."""
    fsdp2.reshard(model)
    fsdp1.reshard(model)


def _ends_of(model: nn.Module, units: Sequence[nn.Module]) -> tuple[Any, list[nn.Module]]:
    """Returns the embedding if it can be a unit alone, and the layers that form the last unit.

    What lies in another unit, or shares a weight with some further module, stays where it is.
    """
    uses, taken = parameter_uses(model), {each for unit in units for each in unit.parameters()}

    def can_be_a_unit(*layers: Any) -> bool:
        own = sum(map(parameter_uses, layers), Counter())
        is_free = all(has_forward(each) and taken.isdisjoint(each.parameters()) for each in layers)
        return is_free and model not in layers and all(uses[key] == own[key] for key in own)

    embedding, head = embeddings_of(model)
    final_norm = list(filter(can_be_a_unit, norms_of(model)[-1:]))
    alone = embedding if embedding and embedding is not head and can_be_a_unit(embedding) else None
    if head is None:
        return alone, []
    if can_be_a_unit(head):
        return alone, [*final_norm, head]
    is_tied = getattr(embedding, "weight", None) is getattr(head, "weight", ...)
    if is_tied and embedding and can_be_a_unit(embedding, head):
        return None, [*final_norm, embedding, head]
    return alone, final_norm  # as when an adapter's copies lie over a tied pair


def _require_one_dtype(model: nn.Module, units: Sequence[nn.Module]) -> None:
    """Refuses a unit whose trained parameters FSDP2 could not reduce together."""
    seen: set[nn.Parameter] = set()
    for unit in [*reversed(units), model]:
        own = [each for each in unit.parameters() if each.requires_grad and each not in seen]
        seen.update(own)
        if len(dtypes := sorted({str(each.dtype) for each in own})) > 1:
            message = f"a {type(unit).__name__} trains weights in {' and '.join(dtypes)}"
            hint = "FSDP2 needs one dtype; pass --mixed_precision, or load the model in float32"
            raise LauncherError.of("cannot-work", message, hint=hint)


def _set_prefetch(model: nn.Module, units: Sequence[Any], settings: Settings) -> None:
    """Sets how far ahead each all-gather starts. `units` are in the order in which they run."""
    forward, backward = settings.fsdp_forward_prefetch_depth, settings.fsdp_backward_prefetch_depth
    for index, unit in enumerate(units):
        unit.set_modules_to_forward_prefetch(units[index + 1 : index + 1 + forward])
        if backward > 1:  # 1 is what FSDP2 does unasked
            unit.set_modules_to_backward_prefetch(units[max(index - backward, 0) : index][::-1])
    if backward == 0:
        for module in model.modules():
            if isinstance(module, FSDPModule):  # naming itself switches the implicit prefetch off
                module.set_modules_to_backward_prefetch([module])


def _4bit_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Returns the weights that a script has had bitsandbytes quantize."""
    return [each for each in model.parameters() if type(each).__name__ == "Params4bit"]


def _train_without_cache(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Turns the key-value cache off, to which a recomputed block would add its keys twice."""
    if module.training and torch.is_grad_enabled() and "use_cache" in kwargs:
        kwargs["use_cache"] = False
    return args, kwargs
