"""Copies of sharded state in CPU memory, which training can then leave behind.

Of the ranks that hold the same values, only the first makes one.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from launcher.diagnostics import LauncherError
from launcher.distributed.utils import is_rank0

_STRIP_ELEMENTS = 2**22
_copies = WeakTensorKeyDictionary()


def own_shards(state: dict[str, Any]) -> dict[str, Any]:
    """What this rank is to write."""
    own: dict[str, Any] = {}
    for key, each in state.items():
        if not isinstance(each, dict):
            own |= {key: on_the_host(each)} if is_first_holder(each) else {}
        elif inner := own_shards(each):
            own[key] = inner
    return own


def gathered(
    state: dict[str, Any], beat: Callable[[], None], dtype: torch.dtype | None = None
) -> dict[str, Any]:
    """Whole on rank 0's CPU, and empty elsewhere. The others hold one tensor at a time."""

    def gather(tensor: torch.Tensor) -> torch.Tensor | None:
        beat()
        wanted = dtype if dtype and tensor.is_floating_point() else tensor.dtype
        if isinstance(tensor, DTensor) and is_first_holder(tensor):
            return _gather_in_strips(tensor, wanted)
        return tensor.to("cpu", wanted, copy=tensor not in _copies) if is_rank0() else None

    whole_state = tree_map_only(torch.Tensor, gather, state)
    return whole_state if is_rank0() else {}


def _gather_in_strips(tensor: DTensor, dtype: torch.dtype) -> torch.Tensor | None:
    """A gather holds its result twice, on every rank. So a matrix comes some columns at a time."""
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
    """The other way: this rank's part of a whole tensor that every rank can read."""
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
    if not isinstance(value, DTensor):
        return is_rank0()
    places = zip(value.device_mesh.get_coordinate() or (), value.placements, strict=True)
    return not any(index for index, placement in places if placement.is_replicate())


def on_the_host(value: Any) -> Any:
    """A copy, unless it is one."""
    if not torch.is_tensor(value) or value in _copies:
        return value
    copy = with_local(value, lambda local: local.to("cpu", copy=True))
    _copies[copy] = True
    return copy


def with_local(tensor: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """On the local shard, which spares each tensor a trip through DTensor's dispatcher."""
    if not isinstance(tensor, DTensor):
        return change(tensor)
    return DTensor(change(tensor.to_local()), tensor._spec, requires_grad=False)
