"""FSDP1: wrapping a model on a mesh, and the mends that FSDP1 needs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import CustomPolicy

from launcher.diagnostics import LauncherError
from launcher.parallel.dims import ParallelDims
from launcher.parallel.units import can_stand_alone, kept_in_fp32, parameter_uses, plain_name
from launcher.parallel.weights import ReadRows, broadcast_from_rank0, materialize


def apply_fsdp1(
    model: nn.Module,
    plugin: Any,
    dims: ParallelDims,
    units: list[nn.Module],
    ignored: list[nn.Module],
    read: ReadRows | None,
) -> nn.Module:
    """Wraps the model on a mesh. accelerate gives FSDP1 none, and leaves a wrapped model alone."""
    whole = {parameter for module in ignored for parameter in module.parameters()}
    for name, parameter in model.named_parameters():
        if parameter.ndim == 0 and parameter not in whole:
            message = f"FSDP1 cannot hold {plain_name(name)}, a parameter without dimensions"
            raise LauncherError.of("cannot-work", message, hint="pass --fsdp_version 2")
    device = dims.device
    on_cpu = device.type == "cpu"
    if plugin.sync_module_states:  # torch syncs only on GPUs, and only what it manages
        unsynced = [model] if on_cpu else ignored
        broadcast_from_rank0([each for module in unsynced for each in module.parameters()])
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
    # torch would make each batch norm a unit in fp32. Ours computes in fp32 by itself.
    precision = replace(plugin.mixed_precision_policy, _module_classes_to_ignore=())
    uncast = replace(precision, param_dtype=None, cast_root_forward_inputs=False)
    exact = {
        each: {"mixed_precision": uncast} for each in _exact_modules(model, precision, ignored)
    }
    wrapped = FullyShardedDataParallel(
        model,
        device_mesh=dims.fsdp_mesh,
        device_id=device,
        auto_wrap_policy=CustomPolicy(lambda module: exact.get(module, module in chosen)),
        ignored_modules=[module.to(device) for module in ignored] or None,
        param_init_fn=plugin.param_init_fn or fill_empty_parameters,
        sync_module_states=plugin.sync_module_states and not on_cpu,
        sharding_strategy=plugin.sharding_strategy,
        cpu_offload=plugin.cpu_offload,
        mixed_precision=precision,
        backward_prefetch=plugin.backward_prefetch,
        forward_prefetch=plugin.forward_prefetch,
        limit_all_gathers=plugin.limit_all_gathers,
        use_orig_params=plugin.use_orig_params,
    )
    if on_cpu:
        keep_gathered_weights_on_cpu_ranks(wrapped)
    else:
        pin_offloaded_shards_now(wrapped)
    restore_frozen_parameters_after_backward(wrapped)
    keep_units_trainable_across_a_reference_pass(wrapped)
    let_tied_weights_take_any_gradient(wrapped)
    run_summoned_units_as_plain_modules(wrapped)
    return wrapped


def _exact_modules(model: nn.Module, precision: Any, ignored: list[nn.Module]) -> list[nn.Module]:
    """Returns the modules that must be units in fp32, since the model keeps a weight of theirs so.

    Autocast still runs their matrix products in 16 bits, unless the model turns it off.
    """
    exact, uses = set(kept_in_fp32(model, precision.param_dtype)), parameter_uses(model)
    exact -= {parameter for module in ignored for parameter in module.parameters()}
    owners = (m for m in model.modules() if not exact.isdisjoint(m.parameters(recurse=False)))
    parents = {child: parent for parent in model.modules() for child in parent.children()}

    def can_be_a_unit(module: nn.Module) -> bool:
        return module is not model and can_stand_alone(module, uses)

    def called(owner: nn.Module) -> nn.Module:
        """Models read the weights of torch's own layers without a call, which gathers nothing."""
        is_torchs = type(owner).__module__.startswith("torch.nn")
        return parents[owner] if is_torchs and can_be_a_unit(parents[owner]) else owner

    return [called(each) for each in owners if can_be_a_unit(each)]


def _odd_leaves(
    model: nn.Module, units: list[nn.Module], ignored: list[nn.Module], use_orig_params: bool
) -> list[nn.Module]:
    """Returns the modules that must be units too, since they differ from the rest of their unit.

    A flat parameter has one dtype, and without original parameters one `requires_grad`.
    """

    def kind(parameter: torch.Tensor) -> tuple[torch.dtype, bool]:
        return parameter.dtype, parameter.requires_grad and not use_orig_params

    def members(module: nn.Module) -> Iterator[nn.Module]:
        if next(module.parameters(recurse=False), None) is not None:
            yield module
        for child in module.children():
            if child not in apart:
                yield from members(child)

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


def keep_gathered_weights_on_cpu_ranks(model: nn.Module) -> None:
    """Keeps FSDP1 from freeing gathered weights after a move to the CPU, where they are already."""
    for module in FullyShardedDataParallel.fsdp_modules(model):
        if module._handle:
            module._handle.to_cpu = nullcontext  # type: ignore[method-assign,assignment]


def pin_offloaded_shards_now(model: nn.Module) -> None:
    """Keeps each parameter a view of the shard that FSDP1 trains.

    FSDP1 pins a shard at its first use, which makes a copy, and moves the parameters over only
    after a forward pass. A checkpoint that is loaded in between would go into the old memory.
    """
    for module in FullyShardedDataParallel.fsdp_modules(model):
        handle: Any = module._handle
        if handle and handle._offload_params:
            handle.flat_param.data = handle.flat_param.data.pin_memory()
            if handle._use_orig_params:
                handle._use_sharded_views()


def restore_frozen_parameters_after_backward(model: nn.Module) -> None:
    """Puts back a frozen unit's parameters, which FSDP1 leaves as plain views under NO_SHARD."""
    handles: list[Any] = [each._handle for each in FullyShardedDataParallel.fsdp_modules(model)]
    frozen = [
        handle
        for handle in handles
        if handle and not handle.flat_param.requires_grad and not handle.uses_sharded_strategy
    ]

    def restore(*_: Any) -> None:
        for handle in frozen:
            if handle._use_orig_params:
                handle._use_sharded_views()

    model.register_forward_pre_hook(restore)
    model.register_state_dict_pre_hook(restore)


def keep_units_trainable_across_a_reference_pass(model: nn.Module) -> None:
    """Keeps FSDP1 from noticing that peft freezes the adapter for DPO's reference pass.

    It would freeze its flat parameters too, and recompute activations with that pass's views.
    """

    def reset_for_training_only(reset: Callable[[], None]) -> None:
        if torch.is_grad_enabled():
            reset()

    for module in FullyShardedDataParallel.fsdp_modules(model):
        if handle := cast(Any, module._handle):
            reset = handle._reset_flat_param_grad_info_if_needed
            handle._reset_flat_param_grad_info_if_needed = partial(reset_for_training_only, reset)


def let_tied_weights_take_any_gradient(model: nn.Module) -> None:
    """Lets tied weights take the 16-bit gradients that FSDP1 gives them, which torch refuses."""
    for module in FullyShardedDataParallel.fsdp_modules(model):
        if module._handle:
            for tied in module._handle.flat_param._shared_params or ():
                tied.grad_dtype = None


def run_summoned_units_as_plain_modules(model: nn.Module) -> None:
    """Keeps FSDP1 out of a forward pass under `summon_full_params`, as Seq2SeqTrainer generates.

    It would free the summoned weights, and then write that memory back into the shards.
    """

    def forward(unit: Any, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return (unit.module if is_summoned(unit) else own)(*args, **kwargs)

    for unit in FullyShardedDataParallel.fsdp_modules(model)[1:]:
        unit.forward = partial(forward, unit, unit.forward)  # type: ignore[method-assign]


def is_summoned(unit: Any) -> bool:
    return unit.training_state.name == "SUMMON_FULL_PARAMS"


@torch.no_grad()
def clip_grad_norm(
    model: Any, parameters: list[Any], max_norm: float, norm_type: float = 2.0, *_: Any, **__: Any
) -> torch.Tensor:
    """Clips some of the model's gradients by their norm over all shards. FSDP1 clips only all."""
    gradients = [each.grad for each in parameters if each.grad is not None and each.grad.numel()]
    norm = nn.utils.get_total_norm(gradients, norm_type).to(model.compute_device, torch.float32)
    if model.sharding_strategy.name != "NO_SHARD":
        norms = [torch.empty_like(norm) for _ in range(model.world_size)]
        dist.all_gather(norms, norm, model.process_group)
        norm = torch.linalg.vector_norm(torch.stack(norms), float(norm_type))
    nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    return norm


def start_optimizer_state(optimizer: torch.optim.Optimizer, parameter: nn.Parameter) -> None:
    """Gives a parameter that has had no gradient the state of step 0.

    FSDP1 cannot save a unit in which only some trained parameters have optimizer state.
    """
    if optimizer.state.get(parameter) or not parameter.numel():
        return
    for key, value in next(filter(None, optimizer.state.values()), {}).items():
        if torch.is_tensor(value) and value.ndim:
            value = torch.zeros_like(parameter, dtype=value.dtype)
        elif key == "step":
            value = value * 0
        optimizer.state[parameter][key] = deepcopy(value)


class Reach:
    """Notes which parameters this rank's loss depends on. FSDP1 gives all others zeros."""

    def __init__(self, model: nn.Module) -> None:
        self.used_as_shards: set[str] = set()  # by an operation outside their unit's forward pass
        self._reached: set[str] = set()
        self._hooks: list[Any] = []
        for name, each in model.named_parameters():
            if each.requires_grad and "_flat_param" not in name:
                note = partial(_add, self.used_as_shards, plain_name(name))
                self._hooks.append(each.register_hook(note))
        for name, unit in model.named_modules():
            if isinstance(unit, FullyShardedDataParallel) and unit._handle:
                watch = partial(self._watch_views, name, unit._handle.flat_param)
                self._hooks.append(unit.module.register_forward_pre_hook(watch))

    def take_unreached(self, names: Iterable[str]) -> set[str]:
        """Returns those of the names that have not been reached since they were last asked for."""
        unreached = set(names) - self._reached
        self._reached.difference_update(names)
        return unreached

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @torch.compiler.disable
    def _watch_views(self, prefix: str, flat: Any, *_: Any) -> None:
        for name, (attribute, module, _) in zip(flat._fqns, flat._param_infos, strict=True):
            view = getattr(module, attribute)
            if view.grad_fn:
                whole_name = plain_name(f"{prefix}.{name}").lstrip(".")
                view.register_hook(partial(_add, self._reached, whole_name))


def _add(names: set[str], name: str, _: Any) -> None:
    names.add(name)


def reshard(model: nn.Module) -> None:
    """Frees the gathered weights that FSDP1 keeps for a backward pass that will not come."""
    for unit in FullyShardedDataParallel.fsdp_modules(model):
        if unit._handle and unit._handle.uses_sharded_strategy and not unit._handle.needs_unshard():
            unit._handle.reshard(free_unsharded_flat_param=True)


def unreduced_flat_gradients(model: nn.Module) -> list[torch.Tensor]:
    """Returns the gradients that FSDP1 holds after a backward pass under `no_sync`."""
    handles = (each._handle for each in FullyShardedDataParallel.fsdp_modules(model))
    gradients = (handle.flat_param.grad for handle in handles if handle)
    return [gradient for gradient in gradients if gradient is not None]
