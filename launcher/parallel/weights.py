"""Getting the right values into a model on every rank."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from launcher.distributed.utils import broadcast_object
from launcher.parallel.units import plain_name

# Rows of a stored parameter, by the parameter's name.
ReadRows = Callable[[str, Any], torch.Tensor]


def keep_fp32_master_weights(model: nn.Module) -> None:
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.dtype in (torch.float16, torch.bfloat16):
            parameter.data = parameter.data.float()


def materialize(parameter: torch.Tensor, value: torch.Tensor) -> None:
    """Keep the parameter's identity, which tied modules and optimizers rely on."""
    if isinstance(parameter, nn.Parameter):
        value = nn.Parameter(value, requires_grad=parameter.requires_grad)
    torch.utils.swap_tensors(parameter, value)


def broadcast_from_rank0(tensors: list[torch.Tensor]) -> None:
    """Empty tensors get storage first. What rank 0 has not loaded yet is left alone."""
    loaded = broadcast_object([not (each.is_meta or isinstance(each, DTensor)) for each in tensors])
    for tensor, is_loaded in zip(tensors, loaded, strict=True):
        if is_loaded:
            if tensor.is_meta:
                materialize(tensor, torch.empty_like(tensor, device="cpu"))
            value = tensor.detach().contiguous()
            dist.broadcast(value, src=0)
            tensor.detach().copy_(value)


def read_whole(model: nn.Module, read: ReadRows, only: Sequence[nn.Module]) -> None:
    """Fill the empty parameters of these modules."""
    wanted = {id(parameter) for module in only for parameter in module.parameters()}
    for name, parameter in model.named_parameters():
        if parameter.is_meta and id(parameter) in wanted:
            value = read(plain_name(name), slice(None) if parameter.ndim else ...)
            materialize(parameter, value.to("cpu", parameter.dtype, copy=True))


def read_own_shards(model: nn.Module, read: ReadRows, *, keep_on_cpu: bool) -> None:
    """Fill the empty parameters of an FSDP2 model, reading only this rank's rows."""
    filled: dict[int, nn.Parameter] = {}
    state: dict[str, Any] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not parameter.is_meta:
            continue
        if id(parameter) not in filled:
            value = _read_shard(parameter, plain_name(name), read)
            value = value.cpu() if keep_on_cpu and isinstance(value, DTensor) else value
            filled[id(parameter)] = nn.Parameter(value, requires_grad=parameter.requires_grad)
        state[plain_name(name)] = filled[id(parameter)]
    model.load_state_dict(state, assign=True, strict=False)


def _read_shard(parameter: torch.Tensor, name: str, read: ReadRows) -> torch.Tensor:
    assert isinstance(parameter, DTensor), f"{name} is empty, and FSDP does not manage it"
    mesh = parameter.device_mesh
    spans = [range(size) for size in parameter.shape]
    for axis, placement in reversed(
        list(enumerate(parameter.placements))
    ):  # tensor ranks cut first
        if (dim := getattr(placement, "dim", None)) is not None:
            count, index = -(-len(spans[dim]) // mesh.size(axis)), mesh.get_local_rank(axis)
            spans[dim] = spans[dim][index * count : (index + 1) * count]
    rows, *others = (slice(span.start, span.stop) for span in spans)
    local = (
        read(name, rows)[(slice(None), *others)] if spans[0] else torch.empty([*map(len, spans)])
    )
    return DTensor.from_local(
        local.to(
            mesh.device_type, parameter.dtype, copy=True, memory_format=torch.contiguous_format
        ),
        mesh,
        parameter.placements,
        shape=parameter.shape,
        stride=parameter.stride(),
    )
