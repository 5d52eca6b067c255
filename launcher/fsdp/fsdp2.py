"""What FSDP2 needs beyond accelerate's plugin: a mesh in every case, and prefetching."""

from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule


def build_mesh(parallelism: Any, device_type: str) -> DeviceMesh:
    if parallelism.dp_shard_cp_dim_names:
        return parallelism.get_device_mesh(device_type)
    # accelerate drops a dimension of size 1, and then finds nothing to shard over.
    sizes = {
        "dp_replicate": parallelism.dp_replicate_size,
        "dp_shard_cp": 1,
        "tp": parallelism.tp_size,
    }
    kept = {name: size for name, size in sizes.items() if size > 1 or name == "dp_shard_cp"}
    parallelism.device_mesh = init_device_mesh(
        device_type, tuple(kept.values()), mesh_dim_names=tuple(kept)
    )
    return parallelism.device_mesh


def set_prefetch(model: nn.Module, units: list[Any], forward: int, backward: int) -> None:
    """`units` are in the order in which they run."""
    for index, unit in enumerate(units):
        unit.set_modules_to_forward_prefetch(units[index + 1 : index + 1 + forward])
        if backward > 1:  # 1 is what FSDP2 does unasked
            unit.set_modules_to_backward_prefetch(units[max(index - backward, 0) : index][::-1])
    if backward == 0:
        for module in model.modules():
            if isinstance(module, FSDPModule):  # naming itself switches the implicit prefetch off
                module.set_modules_to_backward_prefetch([module])
