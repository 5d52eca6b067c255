"""The pinned host memory that offload uses, which torch rounds up to a power of two a block."""

import re

import torch

from launcher.config.settings import Settings

_OPTION, _THRESHOLD_MIB = "pinned_max_round_threshold_mb", 1


def can_avoid_rounding(settings: Settings) -> bool:
    """Whether blocks past the threshold can be allocated at their own size.

    torch 2.13 has the option too, but there the cache can then return too small a block
    (pytorch/pytorch#192722). Offloaded activations have ever new sizes, and need the rounding to
    find a cached block.
    """
    return torch.__version__ >= "2.14" and not settings.fsdp_activation_checkpointing_offload


def avoid_rounding(settings: Settings) -> None:
    """Sets the allocator's option, beside those that the user has set, unless it is among them."""
    if can_avoid_rounding(settings):
        given = torch._C._accelerator_getAllocatorSettings()
        if _OPTION not in given:
            options = filter(None, [given, f"{_OPTION}:{_THRESHOLD_MIB}"])
            torch._C._accelerator_setAllocatorSettings(",".join(options))


def bytes_lost_to_rounding(size: int, settings: Settings) -> int:
    """Returns what the allocator adds to a block of `size` bytes."""
    if size < 1 or (can_avoid_rounding(settings) and size > _threshold_mib() * 2**20):
        return 0
    return (1 << (size - 1).bit_length()) - size


def _threshold_mib() -> int:
    """Returns the threshold that the user has set, or else ours."""
    given = re.search(rf"{_OPTION}:(\d+)", torch._C._accelerator_getAllocatorSettings())
    return int(given[1]) if given else _THRESHOLD_MIB
