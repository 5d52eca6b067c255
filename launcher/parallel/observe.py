"""Observing what a prepared model really does, from the live model alone."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointWrapper,
    OffloadWrapper,
)
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp import ShardingStrategy as Fsdp1Strategy
from torch.distributed.tensor import DTensor
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from launcher.config.settings import Mesh
from launcher.distributed.device import DTYPES
from launcher.parallel.units import (
    embeddings_of,
    fp32_rule,
    is_unit,
    norms_of,
    packed_away,
    plain_name,
)

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class ContextSplit:
    ranks: int = 1  # that share a row
    exchange: str | None = None


_first_passes: WeakKeyDictionary[nn.Module, ContextSplit] = WeakKeyDictionary()


def watch_first_pass(model: nn.Module, then: Callable[[], None]) -> None:
    """Notes how the first training pass splits its rows, and then calls `then`."""

    def look(*_: Any) -> None:
        if torch.is_grad_enabled():
            hook.remove()
            _first_passes[model] = _current_split(model)
            then()

    hook = model.register_forward_pre_hook(look, prepend=True)


def context_split_of(model: nn.Module) -> ContextSplit | None:
    """Returns how rows are split, or None if only a training pass can tell, and none has run."""
    if name := getattr(getattr(model, "config", None), "_attn_implementation", None):
        from transformers import AttentionInterface

        if group := getattr(AttentionInterface().get(name), "context_group", None):
            return ContextSplit(group.size(), "alltoall")
    return _first_passes.get(model)


def _current_split(model: nn.Module) -> ContextSplit:
    """Reads torch's context parallelism, which replaces sdpa and serves no other attention."""
    attention = F.scaled_dot_product_attention
    held = inspect.getclosurevars(attention).nonlocals if inspect.isfunction(attention) else {}
    implementation = getattr(getattr(model, "config", None), "_attn_implementation", "sdpa")
    if "device_mesh" not in held or implementation != "sdpa":
        return ContextSplit()
    from torch.distributed.tensor.experimental._attention import _cp_options

    exchange = _cp_options.rotate_method.name.lower().replace("_", "")
    return ContextSplit(held["device_mesh"].size(), exchange)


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
    expert_parallel_size: int = 1  # its mesh and `gathered` are of all those ranks together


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
    gathered = sum(each._orig_size.numel() for each in group.fsdp_params)
    of_experts = "ep" in (parameters[0].device_mesh.mesh_dim_names or ())
    # By what an all-gather gives, so that a rank which gathered another's experts would show.
    expert_ranks = sum(each.numel() for each in parameters) // gathered if of_experts else 1
    tensor_ranks = max(_ranks_that_split(each, beyond=mesh.ndim) for each in parameters)
    return Unit(
        name=name,
        version=2,
        mesh=Mesh(mesh.size() // mesh.size(-1), mesh.size(-1) * expert_ranks),
        reshards=group.post_forward_mesh_info is not None,
        parameters=sum(each.numel() for each in parameters),
        gathered=gathered * expert_ranks,
        held=sum(each._local_tensor.numel() for each in parameters),
        trained_dtypes=frozenset(each.dtype for each in parameters if each.requires_grad),
        offload=isinstance(group.offload_policy, CPUOffloadPolicy),
        param_dtype=state._mp_policy.param_dtype,
        reduce_dtype=state._mp_policy.reduce_dtype,
        forward_prefetch_depth=len(state._states_to_forward_prefetch),
        backward_prefetch="BACKWARD_PRE" if backward_depth else "NO_PREFETCH",
        backward_prefetch_depth=backward_depth,
        tensor_parallel_size=1 if of_experts else tensor_ranks,
        expert_parallel_size=expert_ranks,
    )


def _ranks_that_split(parameter: DTensor, *, beyond: int) -> int:
    """Counts the tensor-parallel ranks of a parameter, whose mesh has FSDP's dimensions first."""
    dimensions = list(zip(parameter.device_mesh.shape, parameter.placements, strict=True))
    return prod(size for size, placement in dimensions[beyond:] if not placement.is_replicate())


def _ignored_modules(model: nn.Module) -> tuple[str, ...]:
    def is_ignored(module: nn.Module) -> bool:
        if isinstance(model, FullyShardedDataParallel):
            return module in model._ignored_modules
        parameters = list(module.parameters())
        whole = not any(each.requires_grad or isinstance(each, DTensor) for each in parameters)
        return bool(parameters) and whole

    return tuple(plain_name(name) for name, module in model.named_modules() if is_ignored(module))


def checkpointed_modules(model: nn.Module) -> dict[str, bool]:
    """Maps each module under activation checkpointing to whether it replays its dropout."""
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
    """Returns the dtype of the autocast that accelerate wraps around a model's forward pass."""
    roots = (m for name, m in model.named_modules() if plain_name(name) in ("", "module"))
    casts = (_held_by_wrappers(root.forward, "autocast") for root in roots)
    return next((cast.fast_dtype for cast in casts if cast and cast._enabled), None)


def _held_by_wrappers(function: Any, class_name: str) -> Any:
    """Returns the object of that class in the closure of `function`, or of one that it wraps."""
    while function is not None:
        for cell in getattr(function, "__closure__", None) or ():
            with suppress(ValueError):  # an empty cell
                if type(cell.cell_contents).__name__ == class_name:
                    return cell.cell_contents
        function = getattr(function, "__wrapped__", None)
    return None


@dataclass(frozen=True)
class Observation:
    """What one rank sees. Where units disagree, a field holds their values joined by `+`."""

    fsdp_version: int | None  # None without FSDP
    fsdp_sharding_strategy: str
    mesh: Mesh
    units: dict[str, int]  # name: parameters
    parameters: int
    parameter_share: float
    master_dtype: str
    fsdp_offload_params: bool = False
    param_dtype: str = "fp32"
    reduce_dtype: str = "fp32"
    fsdp_forward_prefetch_depth: int = 0
    fsdp_backward_prefetch: str = "NO_PREFETCH"
    fsdp_backward_prefetch_depth: int = 0
    fsdp_use_orig_params: bool = True
    fsdp_limit_all_gathers: bool = True
    ignored_modules: tuple[str, ...] = ()  # frozen, and left whole on every rank
    checkpointed_modules: tuple[str, ...] = ()
    checkpoints_replay_dropout: bool = True
    fsdp_activation_checkpointing_offload: bool = False
    compiled_modules: int = 0
    compiled_whole: bool = False
    compilations: tuple[Compilation, ...] = ()
    device: str = "cpu"  # of the parameters
    tensor_parallel_size: int = 1
    tensor_share: float = 1.0  # of the parameters, that tensor parallelism leaves to shard
    expert_parallel_size: int = 1
    expert_units: tuple[str, ...] = ()  # those that hold only this rank's experts
    exact_units: tuple[str, ...] = ()  # FSDP1's, of weights that the model keeps in fp32
    context_split: ContextSplit | None = None  # None unless a forward pass was watched

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"mesh": list(self.mesh)}


def observe(model: nn.Module) -> Observation:
    units = list(live_units(model))
    checkpointed = checkpointed_modules(model)
    compiled = {m: found for m in model.modules() if (found := compilation(m))}
    tensors = len(list(model.parameters()))
    return Observation(
        **(_sharding(model, units) if units else _replication(model)),
        checkpointed_modules=tuple(checkpointed),
        checkpoints_replay_dropout=all(checkpointed.values()),
        fsdp_activation_checkpointing_offload=offloads_activations(model),
        compiled_modules=len(compiled),
        compiled_whole=any(len(list(module.parameters())) == tensors for module in compiled),
        compilations=tuple(dict.fromkeys(compiled.values())),
        device=_common(parameter.device.type for parameter in model.parameters()),
        context_split=context_split_of(model),
    )


def _replication(model: nn.Module) -> dict[str, Any]:
    ddp = next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)
    return {
        "fsdp_version": None,
        "fsdp_sharding_strategy": "NO_SHARD",
        "mesh": Mesh(dist.get_world_size(ddp.process_group) if ddp else 1, 1),
        "units": {},
        "parameters": sum(each.numel() for each in model.parameters()),
        "parameter_share": 1.0,
        "param_dtype": _dtypes([autocast_dtype(model)]),
        "master_dtype": _dtypes(each.dtype for each in model.parameters() if each.requires_grad),
    }


def _sharding(model: nn.Module, units: list[Unit]) -> dict[str, Any]:
    edges = edge_modules(model) if units[0].version == 2 else set()
    blocks = [unit for unit in units if unit.name not in edges]
    # With nothing but edges, only an untied embedding or the root can show the reshard flag.
    deciding = blocks or [max(units, key=lambda unit: unit.reshards)]
    parameters = sum(unit.parameters for unit in units)
    experts = [unit for unit in units if unit.expert_parallel_size > 1]
    exact = _exact_units(model, units)
    return {
        "fsdp_version": units[0].version,
        "fsdp_sharding_strategy": _common(
            unit.mesh.strategy(reshards=unit.reshards).value for unit in deciding
        ),
        "mesh": min(unit.mesh for unit in units),
        "units": {unit.name: unit.parameters for unit in units},
        "ignored_modules": _ignored_modules(model),
        "tensor_parallel_size": max(unit.tensor_parallel_size for unit in units),
        "tensor_share": sum(unit.gathered for unit in units) / parameters,
        "expert_parallel_size": _common(unit.expert_parallel_size for unit in experts or units),
        "expert_units": tuple(unit.name for unit in experts),
        "exact_units": tuple(unit.name for unit in exact),
        "parameters": parameters + packed_away(model),
        "parameter_share": sum(unit.held for unit in units) / parameters,
        "master_dtype": _dtypes(dtype for unit in units for dtype in unit.trained_dtypes),
        "param_dtype": _dtypes(unit.param_dtype for unit in units if unit not in exact),
        "reduce_dtype": _dtypes(unit.reduce_dtype or unit.param_dtype for unit in units),
        "fsdp_offload_params": _common(unit.offload for unit in units),
        "fsdp_forward_prefetch_depth": max(unit.forward_prefetch_depth for unit in units),
        "fsdp_backward_prefetch": _common(unit.backward_prefetch for unit in units),
        "fsdp_backward_prefetch_depth": max(unit.backward_prefetch_depth for unit in units),
        "fsdp_use_orig_params": _common(unit.use_orig_params for unit in units),
        "fsdp_limit_all_gathers": _common(unit.limit_all_gathers for unit in units),
    }


def _exact_units(model: nn.Module, units: list[Unit]) -> list[Unit]:
    """Returns FSDP1's units that are not cast, since the model keeps a weight of theirs in fp32."""
    cast = next((unit.param_dtype for unit in units if unit.param_dtype), None)
    uncast = [unit for unit in units if unit.version == 1 and unit.param_dtype is None]
    if not (cast and uncast):
        return []
    rule = fp32_rule(model, cast)
    inner: Any = {plain_name(name): each for name, each in model.named_modules() if is_unit(each)}

    def is_kept(unit: Unit) -> bool:
        names = inner[unit.name]._flat_param._fqns
        return any(rule(f"{unit.name}.{plain_name(each)}") for each in names)

    return list(filter(is_kept, uncast))


def edge_modules(model: nn.Module) -> set[str]:
    """Names the root, the embeddings and the final norm, which FSDP2 shards under any policy.

    The last of them run last and are needed first in the backward pass, so they never reshard.
    """
    edges = {model, *embeddings_of(model)}
    edges |= set(norms_of(model))
    return {plain_name(name) for name, module in model.named_modules() if module in edges}


def _common(values: Iterable[Any]) -> Any:
    distinct = sorted(set(values))
    return distinct[0] if len(distinct) == 1 else "+".join(map(str, distinct))


def _dtypes(dtypes: Iterable[torch.dtype | None]) -> str:
    names = (_DTYPE_NAMES.get(dtype or torch.float32, str(dtype)) for dtype in dtypes)
    return _common(names) or "fp32"
