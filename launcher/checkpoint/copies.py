"""Copies of sharded state in CPU memory, which training can then leave behind."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from launcher.fsdp.ranks import is_first_rank


def own_shards(state: dict[str, Any]) -> dict[str, Any]:
    return tree_map_only(torch.Tensor, _copy_to_cpu, state)


def gathered(state: dict[str, Any], dtype: torch.dtype | None = None) -> dict[str, Any]:
    """Whole on rank 0's CPU, and empty elsewhere. The others hold one tensor at a time."""

    def gather(tensor: torch.Tensor) -> torch.Tensor | None:
        whole: Any = tensor
        if isinstance(tensor, DTensor):  # an offloaded shard must first return to its device
            whole = whole.to(tensor.device_mesh.device_type).full_tensor()
        wanted = dtype if dtype and whole.is_floating_point() else whole.dtype
        return whole.to("cpu", wanted, copy=True) if is_first_rank() else None

    whole_state = tree_map_only(torch.Tensor, gather, state)
    return whole_state if is_first_rank() else {}


def _copy_to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """On the local shard, which spares each tensor a trip through DTensor's dispatcher."""
    if not isinstance(tensor, DTensor):
        return tensor.to("cpu", copy=True)
    local = tensor.to_local().to("cpu", copy=True)
    return DTensor(local, tensor._spec, requires_grad=False)
