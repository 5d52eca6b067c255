"""Seeing context parallelism. Ours is in the model's attention, and torch's around each pass."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn import functional as F


@dataclass(frozen=True)
class Split:
    ranks: int = 1  # that share a row
    exchange: str | None = None


_first_passes: WeakKeyDictionary[nn.Module, Split] = WeakKeyDictionary()


def watch_first_pass(model: nn.Module, then: Callable[[], None]) -> None:
    def look(*_: Any) -> None:
        if torch.is_grad_enabled():
            hook.remove()
            _first_passes[model] = _current_split(model)
            then()

    hook = model.register_forward_pre_hook(look, prepend=True)


def split_of_rows(model: nn.Module) -> Split | None:
    """None if only a training pass can tell, and none was watched."""
    if name := getattr(getattr(model, "config", None), "_attn_implementation", None):
        from transformers import AttentionInterface

        if group := getattr(AttentionInterface().get(name), "context_group", None):
            return Split(group.size(), "alltoall")
    return _first_passes.get(model)


def _current_split(model: nn.Module) -> Split:
    """torch replaces sdpa. Any other attention would see only its own rank's tokens."""
    attention = F.scaled_dot_product_attention
    held = inspect.getclosurevars(attention).nonlocals if inspect.isfunction(attention) else {}
    implementation = getattr(getattr(model, "config", None), "_attn_implementation", "sdpa")
    if "device_mesh" not in held or implementation != "sdpa":
        return Split()
    from torch.distributed.tensor.experimental._attention import _cp_options

    exchange = _cp_options.rotate_method.name.lower().replace("_", "")
    return Split(held["device_mesh"].size(), exchange)
