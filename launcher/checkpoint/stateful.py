"""The state dicts of a model and its optimizer, and their copies in CPU memory.

Of the ranks that hold the same values, only the first copies them.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol
from unittest.mock import patch

import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import _optim_utils, _state_dict_utils
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from launcher.diagnostics import LauncherError
from launcher.distributed.utils import is_rank0
from launcher.parallel.units import plain_name

_STRIP_ELEMENTS = 2**22
_copies = WeakTensorKeyDictionary()

# Takes entries to load into, and returns those of them that the checkpoint has, loaded.
Fill = Callable[[dict[str, Any]], dict[str, Any]]


class Stateful(Protocol):
    """Something that a checkpoint saves and restores.

    torch's own protocol builds the state twice for one load, which under FSDP1 is two copies.
    """

    def state_dict(self) -> dict[str, Any]: ...

    def restore(self, fill: Fill) -> None: ...


@dataclass(frozen=True)
class ModelState:
    """The weights of a model that a checkpoint holds, by their names in the unwrapped model."""

    model: nn.Module
    names: Collection[str]  # of the tensors that are saved
    aliases: Mapping[str, str]  # the second name of each tied weight, and its first

    def state_dict(self) -> dict[str, Any]:
        with copying_to_the_host(is_saved=self.names.__contains__):
            state = dcp_state.get_model_state_dict(self.model)
        return {name: value for name, value in state.items() if name in self.names}

    def restore(self, fill: Fill) -> None:
        with copying_to_the_host(is_saved=None):
            weights = dcp_state.get_model_state_dict(self.model)
        saved = fill({name: value for name, value in weights.items() if name in self.names})
        if absent := sorted(set(self.names) - saved.keys()):
            raise LauncherError.of("other-job", f"the checkpoint has no {absent[0]}")
        weights |= saved
        weights |= {alias: weights[name] for alias, name in self.aliases.items()}
        # bitsandbytes lists its scales beneath their weight, and will not take them back.
        weights = {name: each for name, each in weights.items() if not _is_a_scale(name, weights)}
        dcp_state.set_model_state_dict(self.model, weights)


@dataclass(frozen=True)
class OptimizerState:
    """An optimizer's state. It omits the hyperparameters, so that a resume can change them."""

    model: nn.Module
    optimizer: torch.optim.Optimizer

    def state_dict(self) -> dict[str, Any]:
        with copying_to_the_host(is_saved=lambda _: True):
            whole: Any = dcp_state.get_optimizer_state_dict(self.model, self.optimizer)
        return whole["state"]

    def restore(self, fill: Fill) -> None:
        with copying_to_the_host(is_saved=None):
            whole: Any = dcp_state.get_optimizer_state_dict(self.model, self.optimizer)
        saved = fill(whole["state"])
        for name in whole["state"].keys() - saved.keys():  # it has never had a gradient
            for value in filter(torch.is_tensor, whole["state"][name].values()):
                value.zero_()  # torch took an empty step to make the state, and counted it
        whole["state"] |= saved
        dcp_state.set_optimizer_state_dict(self.model, self.optimizer, whole)


def _is_a_scale(name: str, names: Collection[str]) -> bool:
    return ".weight." in name and name.partition(".weight.")[0] + ".weight" in names


def own_shards(state: dict[str, Any]) -> dict[str, Any]:
    """Returns CPU copies of the entries that this rank is to write."""
    own: dict[str, Any] = {}
    for key, each in state.items():
        if not isinstance(each, dict):
            if is_first_holder(each):
                own[key] = on_the_host(each)
        elif inner := own_shards(each):
            own[key] = inner
    return own


def gathered(
    state: dict[str, Any], beat: Callable[[], None], dtype: torch.dtype | None = None
) -> dict[str, Any]:
    """Returns the full state on rank 0's CPU. Others hold one tensor at a time, and get nothing."""

    def gather(tensor: torch.Tensor) -> torch.Tensor | None:
        beat()
        wanted = dtype if dtype and tensor.is_floating_point() else tensor.dtype
        if isinstance(tensor, DTensor) and is_first_holder(tensor):
            return _gather_in_strips(tensor, wanted)
        return tensor.to("cpu", wanted, copy=tensor not in _copies) if is_rank0() else None

    whole_state = tree_map_only(torch.Tensor, gather, state)
    return whole_state if is_rank0() else {}


def _gather_in_strips(tensor: DTensor, dtype: torch.dtype) -> torch.Tensor | None:
    """All-gathers some columns at a time, since every rank holds a gather's result twice."""
    mesh, placements = tensor.device_mesh, tensor.placements
    whole = torch.empty(tensor.shape, dtype=dtype) if is_rank0() else None
    last_is_split = any(getattr(each, "dim", None) == tensor.ndim - 1 for each in placements)
    strips = 1 if last_is_split else math.ceil(tensor.numel() / _STRIP_ELEMENTS)
    columns = [(Ellipsis, slice(None))[: tensor.ndim + 1]]
    if strips > 1:
        width = math.ceil(tensor.shape[-1] / strips)
        columns = [(Ellipsis, slice(at, at + width)) for at in range(0, tensor.shape[-1], width)]
    for index in columns:
        outline = torch.empty(tensor.shape, device="meta")[index].contiguous()
        local = tensor.to_local()[index].to(mesh.device_type).contiguous()  # it may be offloaded
        strip = DTensor.from_local(
            local, mesh, placements, shape=outline.shape, stride=outline.stride()
        ).full_tensor()
        if whole is not None:
            whole[index] = strip.detach()
    return whole


def split_like(entry: Any, whole: Any) -> Any:
    """Returns this rank's shard of a full tensor that all ranks have, sharded as `entry` is."""
    if not (torch.is_tensor(entry) and torch.is_tensor(whole)):
        return whole
    if entry.shape != whole.shape:
        message = f"the checkpoint has a tensor of {list(whole.shape)} for {list(entry.shape)}"
        raise LauncherError.of("other-job", message)
    if not isinstance(entry, DTensor):
        return whole.to(entry, copy=True)
    own = distribute_tensor(whole, entry.device_mesh, entry.placements, src_data_rank=None)
    return with_local(entry, lambda local: own.to_local().to(local, copy=True))


def is_first_holder(value: Any) -> bool:
    """Whether this rank is the first of those that hold the same shard of `value`."""
    if not isinstance(value, DTensor):
        return is_rank0()
    places = zip(value.device_mesh.get_coordinate() or (), value.placements, strict=True)
    return not any(index for index, placement in places if placement.is_replicate())


def on_the_host(value: Any) -> Any:
    """Returns a copy in CPU memory, unless `value` is already such a copy."""
    if not torch.is_tensor(value) or value in _copies:
        return value
    copy = with_local(value, lambda local: local.to("cpu", copy=True))
    _copies[copy] = True
    return copy


def with_local(tensor: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Applies `change` to the local shard, which spares a trip through DTensor's dispatcher."""
    if not isinstance(tensor, DTensor):
        return change(tensor)
    return DTensor(change(tensor.to_local()), tensor._spec, requires_grad=False)


@contextmanager
def copying_to_the_host(is_saved: Callable[[str], bool] | None) -> Iterator[None]:
    """Makes FSDP1 build its state dicts in CPU memory.

    Its parameters are flat, so a state dict cannot be views of them, and torch would clone every
    tensor on the device, on every replica, frozen ones too. Here, what this rank will not save has
    a shape and no memory. Without `is_saved` every tensor is real, to be loaded into.
    """
    post_hook = _state_dict_utils._common_unshard_post_state_dict_hook

    def place(tensor: torch.Tensor, name: str | None = None) -> torch.Tensor:
        if not is_saved or (is_first_holder(tensor) and (name is None or is_saved(name))):
            return on_the_host(tensor)
        return with_local(tensor, lambda t: torch.empty((), dtype=t.dtype).expand(t.shape))

    def take_parameters(module: Any, unit: Any, state: Any, prefix: str, _: Any) -> Any:
        def take(state: dict[str, Any], _: str, name: str) -> None:
            whole, is_sharded = state[name], unit._handle.uses_sharded_strategy
            own = _own_rows(whole, unit._device_mesh) if is_sharded else whole.detach()
            state[name] = place(own, plain_name(name))

        return post_hook(module, unit, state, prefix, take)

    def take_moment(whole: torch.Tensor, rank: int, mesh: DeviceMesh, _: Any = None) -> Any:
        return place(_own_rows(whole, mesh))

    with (
        patch.object(_state_dict_utils, "_common_unshard_post_state_dict_hook", take_parameters),
        patch.object(_optim_utils, "_ext_chunk_dtensor", take_moment),
    ):
        yield


def _own_rows(whole: torch.Tensor, mesh: DeviceMesh) -> DTensor:
    """Returns this rank's rows of a full tensor, as a DTensor that is a view of it."""
    rows, index = -(-len(whole) // mesh.size(-1)), mesh.get_local_rank(mesh.ndim - 1)
    local = whole.detach()[index * rows : (index + 1) * rows]
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def unwrapped(optimizer: Any) -> torch.optim.Optimizer:
    """Returns the optimizer inside accelerate's wrappers, of which each `prepare` adds one."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer
