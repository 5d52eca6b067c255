"""FSDP2's prefetching and resharding, which accelerate does not reach."""

from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule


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


def reshard(model: nn.Module) -> None:
    """Without a backward pass, FSDP2 leaves gathered what it does not reshard after forward."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
