"""FSDP1's state, straight to CPU memory.

Its parameters are flat, so a state dict cannot be views of them. torch clones every tensor on the
device, on every replica, frozen ones too.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import _optim_utils, _state_dict_utils
from torch.distributed.tensor import DTensor, Replicate, Shard

from launcher.checkpoint.copies import is_first_holder, on_the_host, with_local
from launcher.parallel.units import plain_name


@contextmanager
def copying_to_the_host(is_saved: Callable[[str], bool] | None) -> Iterator[None]:
    """While a state dict is made. What this rank will not save has a shape and no memory.

    Without `is_saved` everything is real, to be loaded into.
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
    """A view."""
    rows, index = -(-len(whole) // mesh.size(-1)), mesh.get_local_rank(mesh.ndim - 1)
    local = whole.detach()[index * rows : (index + 1) * rows]
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())
