"""The dimensions along which the ranks work in parallel, and their device meshes.

The ranks form a grid with four axes, of which the last runs fastest:

dp_replicate  Replicas hold the same shards and take different rows. They all-reduce gradients.
dp_shard      FSDP's ranks each hold a shard of every parameter, and take different rows.
cp            Context-parallel ranks share their rows, and each holds a slice of the tokens.
              They hold shards too, so FSDP shards over `dp_shard_cp`, which joins both axes.
tp            Tensor-parallel ranks share their tokens, and each holds a part of a layer.

The experts of a mixture see the same ranks as another grid, in which `dp_shard_cp` has two parts:

ep_shard      FSDP's ranks each hold a shard of the same experts.
ep            Expert-parallel ranks hold different experts, and send each other their tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from accelerate import ParallelismConfig
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from launcher.config.settings import Settings
from launcher.parallel.plugin import build_parallelism

# A mesh's process groups and their threads are never freed, so each shape is made only once.
_meshes: dict[Any, DeviceMesh] = {}


class ExpertMeshes(NamedTuple):
    fsdp: DeviceMesh  # the replicas and shards of this rank's experts
    ep: DeviceMesh
    tp: DeviceMesh  # this rank alone, for transformers


@dataclass(frozen=True)
class ParallelDims:
    """The grid of ranks, and this rank's place in it. No training loop asks for the world size."""

    settings: Settings
    device: torch.device

    @property
    def tp_size(self) -> int:
        return self.settings.parallelism_config_tp_size

    @property
    def cp_size(self) -> int:
        return self.settings.parallelism_config_cp_size

    @property
    def ep_size(self) -> int:
        return self.settings.fsdp_expert_parallel_size

    @property
    def dp_size(self) -> int:
        """The number of ranks that take different rows."""
        return self.settings.data_ranks

    @property
    def dp_rank(self) -> int:
        return self.dp_cp_rank // self.cp_size

    @property
    def cp_rank(self) -> int:
        return self.dp_cp_rank % self.cp_size

    @property
    def dp_cp_size(self) -> int:
        """The number of ranks that hold different tokens. FSDP averages their gradients."""
        return self.dp_size * self.cp_size

    @property
    def dp_cp_rank(self) -> int:
        """This rank's number among those. Ranks with the same tokens must draw the same dropout."""
        return dist.get_rank() // self.tp_size

    @cached_property
    def parallelism_config(self) -> ParallelismConfig:
        """The same dimensions, in the form that accelerate takes."""
        return build_parallelism(self.settings)

    @property
    def fsdp_mesh(self) -> DeviceMesh:
        """The mesh of replicas and shards that FSDP is given."""
        if self.settings.is_fsdp1:
            return self.world_mesh
        return self.world_mesh[tuple(self.parallelism_config.fsdp_dim_names)]

    @cached_property
    def world_mesh(self) -> DeviceMesh:
        """The mesh of all ranks. Making it is a collective, so every rank must ask for it."""
        settings = self.settings
        shape = (settings.fsdp_version, settings.mesh, self.cp_size, self.tp_size)
        return self._once(shape, self._new_mesh)

    @cached_property
    def expert_meshes(self) -> ExpertMeshes:
        """The meshes of the experts' grid. Making them is a collective too."""
        replicas, shards = self.settings.mesh
        shape = (replicas, shards // self.ep_size, self.ep_size, 1)
        names = ("dp_replicate", "ep_shard", "ep", "tp")
        make = partial(init_device_mesh, self.device.type, shape, mesh_dim_names=names)
        mesh = self._once((names, shape), make)
        return ExpertMeshes(mesh[names[:2] if replicas > 1 else "ep_shard"], mesh["ep"], mesh["tp"])

    def _once(self, shape: Any, make: Callable[[], DeviceMesh]) -> DeviceMesh:
        key = (dist.group.WORLD, self.device.type, self.settings.hang_timeout, shape)
        if key not in _meshes:
            _meshes[key] = make()
        return _meshes[key]

    def _new_mesh(self) -> DeviceMesh:
        replicas, shards = self.settings.mesh
        if self.settings.is_fsdp1 and min(replicas, shards) > 1:
            sizes = {"dp_replicate": replicas, "dp_shard": shards}
        elif self.settings.is_fsdp1:  # it takes two dimensions for its hybrid strategies only
            sizes = {"dp_shard": replicas * shards}
        elif shards > 1:
            return self.parallelism_config.get_device_mesh(self.device.type)
        else:  # accelerate drops a dimension of size 1, and then finds nothing to shard over
            axes = {"dp_replicate": replicas, "dp_shard_cp": 1, "tp": self.tp_size}
            sizes = {name: size for name, size in axes.items() if size > 1 or name == "dp_shard_cp"}
        return init_device_mesh(self.device.type, (*sizes.values(),), mesh_dim_names=tuple(sizes))
