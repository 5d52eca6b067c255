"""What a prepared model really does, read from the model alone."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from launcher.config.settings import Mesh
from launcher.fsdp import torch_internals
from launcher.fsdp.context_parallel import Split, split_of_rows
from launcher.fsdp.placement import DTYPES
from launcher.fsdp.torch_internals import Compilation, Unit
from launcher.fsdp.units import class_names, packed_away, plain_name

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Observation:
    """One rank's view. Where units disagree, a field holds their values joined by `+`."""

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
    context_split: Split | None = None  # None unless a forward pass was watched

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"mesh": list(self.mesh)}


def observe(model: nn.Module) -> Observation:
    units = list(torch_internals.live_units(model))
    checkpointed = torch_internals.checkpointed_modules(model)
    compiled = {m: found for m in model.modules() if (found := torch_internals.compilation(m))}
    tensors = len(list(model.parameters()))
    return Observation(
        **(_sharding(model, units) if units else _replication(model)),
        checkpointed_modules=tuple(checkpointed),
        checkpoints_replay_dropout=all(checkpointed.values()),
        fsdp_activation_checkpointing_offload=torch_internals.offloads_activations(model),
        compiled_modules=len(compiled),
        compiled_whole=any(len(list(module.parameters())) == tensors for module in compiled),
        compilations=tuple(dict.fromkeys(compiled.values())),
        device=_common(parameter.device.type for parameter in model.parameters()),
        context_split=split_of_rows(model),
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
        "param_dtype": _dtypes([torch_internals.autocast_dtype(model)]),
        "master_dtype": _dtypes(each.dtype for each in model.parameters() if each.requires_grad),
    }


def _sharding(model: nn.Module, units: list[Unit]) -> dict[str, Any]:
    edges = edge_modules(model) if units[0].version == 2 else set()
    blocks = [unit for unit in units if unit.name not in edges]
    # With nothing but edges, only an untied embedding or the root can show the reshard flag.
    deciding = blocks or [max(units, key=lambda unit: unit.reshards)]
    parameters = sum(unit.parameters for unit in units)
    return {
        "fsdp_version": units[0].version,
        "fsdp_sharding_strategy": _common(
            unit.mesh.strategy(reshards=unit.reshards).value for unit in deciding
        ),
        "mesh": min(unit.mesh for unit in units),
        "units": {unit.name: unit.parameters for unit in units},
        "ignored_modules": torch_internals.ignored_modules(model),
        "tensor_parallel_size": max(unit.tensor_parallel_size for unit in units),
        "tensor_share": sum(unit.gathered for unit in units) / parameters,
        "parameters": parameters + packed_away(model),
        "parameter_share": sum(unit.held for unit in units) / parameters,
        "master_dtype": _dtypes(dtype for unit in units for dtype in unit.trained_dtypes),
        "param_dtype": _dtypes(unit.param_dtype for unit in units),
        "reduce_dtype": _dtypes(unit.reduce_dtype or unit.param_dtype for unit in units),
        "fsdp_offload_params": _common(unit.offload for unit in units),
        "fsdp_forward_prefetch_depth": max(unit.forward_prefetch_depth for unit in units),
        "fsdp_backward_prefetch": _common(unit.backward_prefetch for unit in units),
        "fsdp_backward_prefetch_depth": max(unit.backward_prefetch_depth for unit in units),
        "fsdp_use_orig_params": _common(unit.use_orig_params for unit in units),
        "fsdp_limit_all_gathers": _common(unit.limit_all_gathers for unit in units),
    }


def edge_modules(model: nn.Module) -> set[str]:
    """The root, the embeddings and the final norm, which accelerate shards in its own way.

    The last of them run last and are needed first in the backward pass, so they never reshard.
    """
    getters = (getattr(model, f"get_{side}_embeddings", None) for side in ("input", "output"))
    edges = {model, *(getter() for getter in getters if getter)}
    base = getattr(model, getattr(model, "base_model_prefix", ""), model)
    edges |= {child for child in base.children() if "Norm" in "".join(class_names(child))}
    return {plain_name(name) for name, module in model.named_modules() if module in edges}


def _common(values: Iterable[Any]) -> Any:
    distinct = sorted(set(values))
    return distinct[0] if len(distinct) == 1 else "+".join(map(str, distinct))


def _dtypes(dtypes: Iterable[torch.dtype | None]) -> str:
    names = (_DTYPE_NAMES.get(dtype or torch.float32, str(dtype)) for dtype in dtypes)
    return _common(names) or "fp32"
