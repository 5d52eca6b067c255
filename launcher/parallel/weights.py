"""Getting the right values into a model on every rank."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from launcher.distributed.utils import broadcast_object, is_rank0
from launcher.parallel.units import plain_name

# Rows of a stored parameter, by the parameter's name.
ReadRows = Callable[[str, Any], torch.Tensor]
# This rank's shard of an empty parameter, given the parameter's name and the parameter.
ReadShard = Callable[[str, DTensor], DTensor]


def keep_fp32_master_weights(model: nn.Module) -> None:
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.dtype in (torch.float16, torch.bfloat16):
            parameter.data = parameter.data.float()


def materialize(parameter: torch.Tensor, value: torch.Tensor) -> None:
    """Gives an empty parameter its value, and keeps its identity, which ties rely on."""
    if isinstance(parameter, nn.Parameter):
        value = nn.Parameter(value, requires_grad=parameter.requires_grad)
    vars(value).update(vars(parameter))  # they are swapped too
    torch.utils.swap_tensors(parameter, value)


def broadcast_from_rank0(tensors: list[torch.Tensor]) -> None:
    """Gives every rank rank 0's values, but for the tensors that rank 0 has not loaded yet."""
    loaded = broadcast_object([not (each.is_meta or isinstance(each, DTensor)) for each in tensors])
    for tensor, is_loaded in zip(tensors, loaded, strict=True):
        if is_loaded:
            if tensor.is_meta:
                materialize(tensor, torch.empty_like(tensor, device="cpu"))
            value = tensor.detach().contiguous()
            dist.broadcast(value, src=0)
            tensor.detach().copy_(value)


def read_whole(model: nn.Module, read: ReadRows, only: Sequence[nn.Module]) -> None:
    """Fills the empty parameters that will not be sharded: scalars, and those of `only`."""
    wanted = {id(parameter) for module in only for parameter in module.parameters()}
    for name, parameter in model.named_parameters():
        if parameter.is_meta and (id(parameter) in wanted or parameter.ndim == 0):
            value = read(plain_name(name), slice(None) if parameter.ndim else ...)
            materialize(parameter, value.to("cpu", parameter.dtype, copy=True))


def take_from_rank0(model: nn.Module, *, but: Sequence[nn.Module]) -> ReadShard:
    """Empties the parameters, and returns what hands each rank its shard of rank 0's values.

    Scalars and the modules in `but` will not be sharded, so they get their values at once.
    """
    kept = dict.fromkeys(parameter for module in but for parameter in module.parameters())
    kept |= dict.fromkeys(each for each in model.parameters() if each.ndim == 0)
    broadcast_from_rank0(list(kept))
    values, empties = {}, {}
    for name, parameter in model.named_parameters():
        if parameter not in kept:
            values[plain_name(name)] = parameter.detach() if is_rank0() else None
            empties[parameter] = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, empties.get(parameter, parameter))

    def broadcast_shard(name: str, parameter: DTensor) -> DTensor:
        device = parameter.device_mesh.device_type
        whole = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
        if (value := values.pop(name)) is not None:
            whole.copy_(value)
        dist.broadcast(whole, src=0)
        return read_shard(lambda _, rows: whole[rows], name, parameter)

    return broadcast_shard


def fill_shards(model: nn.Module, read: ReadShard, *, keep_on_cpu: bool) -> None:
    """Fills the empty parameters of a model that FSDP2 has sharded."""
    filled: dict[nn.Parameter, nn.Parameter] = {}
    state: dict[str, Any] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not parameter.is_meta:
            continue
        assert isinstance(parameter, DTensor), f"{name} is empty, and FSDP does not manage it"
        if parameter not in filled:
            shard = read(plain_name(name), parameter)
            value = shard.cpu() if keep_on_cpu else shard
            filled[parameter] = nn.Parameter(value, requires_grad=parameter.requires_grad)
        state[plain_name(name)] = filled[parameter]
    model.load_state_dict(state, assign=True, strict=False)


def read_shard(read: ReadRows, name: str, parameter: DTensor) -> DTensor:
    """Returns this rank's shard of a parameter, for which it reads only its own rows."""
    mesh, placements = parameter.device_mesh, parameter.placements
    spans = [range(size) for size in parameter.shape]
    for axis in reversed(range(mesh.ndim)):  # tensor ranks cut first
        if (dim := getattr(placements[axis], "dim", None)) is not None:
            count, index = math.ceil(len(spans[dim]) / mesh.size(axis)), mesh.get_local_rank(axis)
            spans[dim] = spans[dim][index * count : (index + 1) * count]
    local = torch.empty([*map(len, spans)], dtype=parameter.dtype, device=mesh.device_type)
    if spans[0]:
        rows, *others = (slice(span.start, span.stop) for span in spans)
        local.copy_(read(name, rows)[(slice(None), *others)])
    shape, stride = parameter.shape, parameter.stride()
    return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)
