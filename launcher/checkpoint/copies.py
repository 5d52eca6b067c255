"""Copies of sharded state in CPU memory, which training can then leave behind.

Of the ranks that hold the same values, only the first makes one.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from launcher.diagnostics import LauncherError
from launcher.fsdp.ranks import is_first_rank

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
        whole: Any = tensor
        if isinstance(tensor, DTensor) and is_first_holder(tensor):
            whole = whole.to(tensor.device_mesh.device_type).full_tensor()  # it may be offloaded
        wanted = dtype if dtype and whole.is_floating_point() else whole.dtype
        return whole.to("cpu", wanted, copy=whole not in _copies) if is_first_rank() else None

    whole_state = tree_map_only(torch.Tensor, gather, state)
    return whole_state if is_first_rank() else {}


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
        return is_first_rank()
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
