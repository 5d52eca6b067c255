"""Activation checkpointing. accelerate's own does not replay dropout, which spoils gradients."""

from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    checkpoint_wrapper,
    offload_wrapper,
)

from launcher.fsdp.units import class_names


def recompute_units(model: nn.Module, units: list[nn.Module], *, offload: bool) -> list[nn.Module]:
    """Recompute each unit, with the same dropout masks. Returns the units, now wrappers."""
    if getattr(model, "is_gradient_checkpointing", False):
        model.gradient_checkpointing_disable()  # type: ignore[operator]
    wrappers: dict[nn.Module, nn.Module] = {}
    for unit in units:
        wrapper = checkpoint_wrapper(unit, preserve_rng_state=True)
        wrappers[unit] = offload_wrapper(wrapper) if offload else wrapper
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if child in wrappers:
                setattr(parent, name, wrappers[child])
        if "PreTrainedModel" in class_names(parent):
            parent.register_forward_pre_hook(_train_without_cache, with_kwargs=True)
    return list(wrappers.values())


def _train_without_cache(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """A recomputed block would add its keys to the cache twice."""
    if module.training and torch.is_grad_enabled() and "use_cache" in kwargs:
        kwargs["use_cache"] = False
    return args, kwargs
