"""The device mesh, and the roles that a rank's place in it gives it."""

from dataclasses import dataclass
from typing import Any, Self

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from launcher.config.settings import Settings

_meshes: dict[Any, DeviceMesh] = {}


@dataclass(frozen=True)
class ParallelDims:
    """All that a training loop may know of the ranks. Nothing in one asks for the world's size."""

    data_rank: int  # whose rows this rank takes
    data_size: int
    loss_size: int  # so many ranks hold different tokens, and FSDP averages their gradients
    seed_rank: int  # ranks that hold the same tokens must draw the same dropout
    context_rank: int  # which slice of those rows' tokens

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """The axes are replicas, shards, context and tensor, and the last runs fastest."""
        tensor_size = settings.parallelism_config_tp_size
        token_rank = dist.get_rank() // tensor_size
        data_rank, context_rank = divmod(token_rank, settings.parallelism_config_cp_size)
        loss_size = dist.get_world_size() // tensor_size
        return cls(data_rank, settings.data_ranks, loss_size, token_rank, context_rank)


def device_mesh(settings: Settings, parallelism: Any, device_type: str) -> DeviceMesh:
    """Made once for each shape: a mesh's process groups, and their threads, are never freed."""
    axes = (settings.mesh, settings.parallelism_config_tp_size, settings.parallelism_config_cp_size)
    key = (dist.group.WORLD, device_type, settings.fsdp_version, settings.hang_timeout, axes)
    if key not in _meshes:
        _meshes[key] = _new_mesh(settings, parallelism, device_type)
    return _meshes[key]


def _new_mesh(settings: Settings, parallelism: Any, device_type: str) -> DeviceMesh:
    replicas, shards = settings.mesh
    if settings.is_fsdp1:  # it takes two dimensions for its hybrid strategies only
        is_hybrid = min(replicas, shards) > 1
        sizes = {"dp_replicate": replicas} if is_hybrid else {}
        sizes["dp_shard"] = shards if is_hybrid else replicas * shards
    elif shards > 1:
        return parallelism.get_device_mesh(device_type)
    else:  # accelerate drops a dimension of size 1, and then finds nothing to shard over
        sizes = {"dp_replicate": replicas, "dp_shard_cp": 1, "tp": parallelism.tp_size}
        sizes = {name: size for name, size in sizes.items() if size > 1 or name == "dp_shard_cp"}
    return init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
