"""Wrapping with FSDP1 on a mesh. accelerate gives it none, and leaves a wrapped model alone."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import CustomPolicy

from launcher.fsdp import torch_internals
from launcher.fsdp.units import can_stand_alone, parameter_uses, plain_name
from launcher.fsdp.weights import ReadRows, broadcast_from_first_rank, materialize


def wrap_with_fsdp1(
    model: nn.Module,
    plugin: Any,
    units: list[nn.Module],
    ignored: list[nn.Module],
    mesh: DeviceMesh,
    device: torch.device,
    read: ReadRows | None,
) -> nn.Module:
    on_cpu = device.type == "cpu"
    if plugin.sync_module_states:  # torch syncs only on GPUs, and only what it manages
        unsynced = [model] if on_cpu else ignored
        broadcast_from_first_rank([each for module in unsynced for each in module.parameters()])
    names = {id(parameter): plain_name(name) for name, parameter in model.named_parameters()}

    def fill_empty_parameters(module: nn.Module) -> None:
        """FSDP calls this unit by unit, and shards each unit before it takes the next."""
        for parameter in module.parameters(recurse=False):
            if parameter.is_meta:
                value = torch.empty_like(parameter, device=device)
                if read:
                    value.copy_(read(names[id(parameter)], slice(None)))
                materialize(parameter, value)

    chosen = {*units, *_odd_leaves(model, units, ignored, plugin.use_orig_params)}
    wrapped = FullyShardedDataParallel(
        model,
        device_mesh=mesh,
        device_id=device,
        auto_wrap_policy=CustomPolicy(lambda module: module in chosen),
        ignored_modules=[module.to(device) for module in ignored] or None,
        param_init_fn=plugin.param_init_fn or fill_empty_parameters,
        sync_module_states=plugin.sync_module_states and not on_cpu,
        sharding_strategy=plugin.sharding_strategy,
        cpu_offload=plugin.cpu_offload,
        mixed_precision=plugin.mixed_precision_policy,
        backward_prefetch=plugin.backward_prefetch,
        forward_prefetch=plugin.forward_prefetch,
        limit_all_gathers=plugin.limit_all_gathers,
        use_orig_params=plugin.use_orig_params,
    )
    if on_cpu:
        torch_internals.keep_gathered_weights_on_cpu_ranks(wrapped)
    else:
        torch_internals.pin_offloaded_shards_now(wrapped)
    torch_internals.restore_frozen_parameters_after_backward(wrapped)
    torch_internals.keep_units_trainable_across_a_reference_pass(wrapped)
    torch_internals.let_tied_weights_take_any_gradient(wrapped)
    return wrapped


def _odd_leaves(
    model: nn.Module, units: list[nn.Module], ignored: list[nn.Module], use_orig_params: bool
) -> list[nn.Module]:
    """A flat parameter has one dtype, and without original parameters one `requires_grad`.

    So a module whose parameters are of another kind than its unit's becomes a unit too.
    """

    def kind(parameter: torch.Tensor) -> tuple[torch.dtype, bool]:
        return parameter.dtype, parameter.requires_grad and not use_orig_params

    def members(module: nn.Module) -> Iterator[nn.Module]:
        if next(module.parameters(recurse=False), None) is not None:
            yield module
        for child in module.children():
            yield from () if child in apart else members(child)

    apart, uses, odd = {*units, *ignored}, parameter_uses(model), []
    for unit in (model, *units):
        held = {module: list(module.parameters(recurse=False)) for module in members(unit)}
        bound = [module for module in held if module is unit or not can_stand_alone(module, uses)]
        largest = max(
            (p for module in bound or held for p in held[module]), key=torch.numel, default=None
        )
        odd += [
            module
            for module, parameters in held.items()
            if largest is not None and module not in bound and kind(parameters[0]) != kind(largest)
        ]
    return odd
