"""The private state of FSDP, torch.compile, autocast and process groups."""

import json
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial
from math import prod
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointWrapper,
    OffloadWrapper,
)
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp import ShardingStrategy as Fsdp1Strategy
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.tensor import DTensor

from launcher.config.settings import Mesh
from launcher.fsdp.units import plain_name


@dataclass(frozen=True)
class Unit:
    """One group of parameters that FSDP gathers and reduces together."""

    name: str
    version: int
    mesh: Mesh
    reshards: bool
    parameters: int
    gathered: int  # fewer, where tensor ranks split them
    held: int  # by this rank
    trained_dtypes: frozenset[torch.dtype]
    offload: bool
    param_dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    forward_prefetch_depth: int
    backward_prefetch: str
    backward_prefetch_depth: int
    use_orig_params: bool = True
    limit_all_gathers: bool = True
    tensor_parallel_size: int = 1


def live_units(model: nn.Module) -> Iterator[Unit]:
    seen = set()
    for name, module in model.named_modules():
        if isinstance(module, FullyShardedDataParallel) and module._handle:
            yield _fsdp1_unit(plain_name(name), module)
        elif isinstance(module, FSDPModule) and (state := module._get_fsdp_state()) not in seen:
            seen.add(state)  # modules that were sharded as a list share one state
            if state._fsdp_param_group:
                yield _fsdp2_unit(plain_name(name), state)


def _fsdp1_unit(name: str, module: Any) -> Unit:
    strategy, flat = module.sharding_strategy, module._flat_param
    group = dist.get_world_size(module.process_group)
    across = getattr(module, "_inter_node_pg", None)
    replicas = dist.get_world_size(across) if across else 1
    backward = module.backward_prefetch
    return Unit(
        name=name,
        version=1,
        mesh=Mesh(group, 1) if strategy is Fsdp1Strategy.NO_SHARD else Mesh(replicas, group),
        reshards=strategy in (Fsdp1Strategy.FULL_SHARD, Fsdp1Strategy.HYBRID_SHARD),
        parameters=flat._unpadded_unsharded_size.numel(),
        gathered=flat._unpadded_unsharded_size.numel(),
        held=flat.numel(),
        trained_dtypes=frozenset([flat.dtype] if flat.requires_grad else []),
        offload=module.cpu_offload.offload_params,
        param_dtype=module.mixed_precision.param_dtype,
        reduce_dtype=module.mixed_precision.reduce_dtype,
        forward_prefetch_depth=int(module.forward_prefetch),
        backward_prefetch=backward.name if backward else "NO_PREFETCH",
        backward_prefetch_depth=int(bool(backward)),
        use_orig_params=bool(module._use_orig_params),
        limit_all_gathers=bool(module.limit_all_gathers),
    )


def _fsdp2_unit(name: str, state: Any) -> Unit:
    group = state._fsdp_param_group
    mesh = group.mesh_info.mesh
    parameters = [each.sharded_param for each in group.fsdp_params]
    ahead = state._states_to_backward_prefetch
    backward_depth = 0 if ahead == [state] else len(ahead) or 1
    return Unit(
        name=name,
        version=2,
        mesh=Mesh(mesh.size() // mesh.size(-1), mesh.size(-1)),
        reshards=group.post_forward_mesh_info is not None,
        parameters=sum(each.numel() for each in parameters),
        gathered=sum(each._orig_size.numel() for each in group.fsdp_params),
        held=sum(each._local_tensor.numel() for each in parameters),
        trained_dtypes=frozenset(each.dtype for each in parameters if each.requires_grad),
        offload=isinstance(group.offload_policy, CPUOffloadPolicy),
        param_dtype=state._mp_policy.param_dtype,
        reduce_dtype=state._mp_policy.reduce_dtype,
        forward_prefetch_depth=len(state._states_to_forward_prefetch),
        backward_prefetch="BACKWARD_PRE" if backward_depth else "NO_PREFETCH",
        backward_prefetch_depth=backward_depth,
        tensor_parallel_size=max(_ranks_that_split(each, beyond=mesh.ndim) for each in parameters),
    )


def _ranks_that_split(parameter: DTensor, *, beyond: int) -> int:
    """FSDP's own dimensions come first in a parameter's mesh."""
    dimensions = list(zip(parameter.device_mesh.shape, parameter.placements, strict=True))
    return prod(size for size, placement in dimensions[beyond:] if not placement.is_replicate())


def ignored_modules(model: nn.Module) -> tuple[str, ...]:
    def is_ignored(module: nn.Module) -> bool:
        if isinstance(model, FullyShardedDataParallel):
            return module in model._ignored_modules
        parameters = list(module.parameters())
        whole = not any(each.requires_grad or isinstance(each, DTensor) for each in parameters)
        return bool(parameters) and whole

    return tuple(plain_name(name) for name, module in model.named_modules() if is_ignored(module))


def checkpointed_modules(model: nn.Module) -> dict[str, bool]:
    """Their names, and whether each replays its random numbers."""
    return {
        plain_name(name): module.checkpoint_fn.keywords.get("preserve_rng_state", True)
        for name, module in model.named_modules()
        if isinstance(module, CheckpointWrapper)
    }


def offloads_activations(model: nn.Module) -> bool:
    return any(isinstance(module, OffloadWrapper) for module in model.modules())


@dataclass(frozen=True)
class Compilation:
    backend: str
    mode: str
    fullgraph: bool
    dynamic: bool | None


def compilation(module: nn.Module) -> Compilation | None:
    context = _held_by_wrappers(module._compiled_call_impl or module.forward, "OptimizeContext")
    if context is None:
        return None
    backend = context.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    config = getattr(backend, "config", {})
    modes = {"max_autotune": "max-autotune", "triton.cudagraphs": "reduce-overhead"}
    return Compilation(
        getattr(backend, "compiler_name", str(backend)),
        next((mode for option, mode in modes.items() if config.get(option)), "default"),
        bool(context.fullgraph),
        context._dynamic,
    )


def autocast_dtype(model: nn.Module) -> torch.dtype | None:
    """That of the autocast which accelerate wraps around a model's forward."""
    roots = (m for name, m in model.named_modules() if plain_name(name) in ("", "module"))
    casts = (_held_by_wrappers(root.forward, "autocast") for root in roots)
    return next((cast.fast_dtype for cast in casts if cast and cast._enabled), None)


def _held_by_wrappers(function: Any, class_name: str) -> Any:
    """The object of that class in the closure of `function`, or of one that it wraps."""
    while function is not None:
        for cell in getattr(function, "__closure__", None) or ():
            with suppress(ValueError):  # an empty cell
                if type(cell.cell_contents).__name__ == class_name:
                    return cell.cell_contents
        function = getattr(function, "__wrapped__", None)
    return None


def keep_gathered_weights_on_cpu_ranks(model: nn.Module) -> None:
    """FSDP1 moves gathered weights to the CPU and frees the original, which there is the same."""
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
    """Under NO_SHARD, FSDP1 leaves plain views in a frozen unit, and then takes them as its own."""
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
    """peft freezes the adapter for DPO's reference pass, between forward and backward.

    FSDP1 would take that over for its flat parameters, and recompute with that pass's frozen views.
    """

    def reset_for_training_only(reset: Callable[[], None]) -> None:
        if torch.is_grad_enabled():
            reset()

    for module in FullyShardedDataParallel.fsdp_modules(model):
        if handle := cast(Any, module._handle):
            reset = handle._reset_flat_param_grad_info_if_needed
            handle._reset_flat_param_grad_info_if_needed = partial(reset_for_training_only, reset)


def let_tied_weights_take_any_gradient(model: nn.Module) -> None:
    """Between passes FSDP1 gives them 16-bit gradients, which torch's own check then refuses."""
    for module in FullyShardedDataParallel.fsdp_modules(model):
        flat: Any = module._handle and module._handle.flat_param
        for tied in (flat is not None and flat._shared_params) or ():
            tied.grad_dtype = None


def add_up_unreduced_shards(model: nn.Module, sums: dict[Any, Any], *, gives_back: bool) -> None:
    """Takes what FSDP2 keeps for the replicas to reduce, to which it would add in 16 bits."""
    for module in model.modules():
        group: Any = isinstance(module, FSDPModule) and module._get_fsdp_state()._fsdp_param_group
        if group and group._partial_reduce_output is not None:
            shard, group._partial_reduce_output = group._partial_reduce_output, None
            sums[group] = sums[group].add_(shard) if group in sums else shard.float()
            if shard.is_cuda:  # or memory could be reused while the other stream still reads it
                shard.record_stream(torch.cuda.current_stream())
                sums[group].record_stream(group.comm_ctx.reduce_scatter_stream)
    while gives_back and sums:
        group, group._partial_reduce_output = sums.popitem()


@cache
def gather_as_bytes() -> None:
    """From now on. CUDA copies 16-bit floats by value, and so changes the bits of a NaN."""
    describe = _fsdp_collectives._get_all_gather_input_metadatas
    as_bytes: Any = lambda inputs: (*describe(inputs)[:2], torch.uint8)  # noqa: E731
    _fsdp_collectives._get_all_gather_input_metadatas = as_bytes


def unreduced_flat_gradients(model: nn.Module) -> list[torch.Tensor]:
    """FSDP1's, after a pass under `no_sync`."""
    handles = (each._handle for each in FullyShardedDataParallel.fsdp_modules(model))
    gradients = (handle.flat_param.grad for handle in handles if handle)
    return [gradient for gradient in gradients if gradient is not None]


def set_timeout(timeout: timedelta) -> None:
    """For the groups that a device mesh makes later, and for a default group that exists."""
    c10d = dist.distributed_c10d
    c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = timeout
    if dist.is_initialized() and dist.get_backend() != "fake":
        change = getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout  # public from 2.14
        change(timeout)


def open_collective() -> str | None:
    """The oldest that this rank has begun and not finished, by torch's flight recorders."""
    c10d = torch._C._distributed_c10d
    dumps = (getattr(c10d, name, None) for name in ("_dump_nccl_trace_json", "_dump_fr_trace_json"))
    records = (json.loads(dump(includeCollectives=True, onlyActive=True)) for dump in dumps if dump)
    entries = (each for record in records for each in record.get("entries", ()))
    entry = next((each for each in entries if not each["retired"]), None)
    return entry and f"{entry['profiling_name']} number {entry['collective_seq_id']}"
