"""Rotary embeddings whose angles depend on the length of the row, as LongRoPE's do.

transformers goes by the longest row of a batch, so a row's loss would depend on its neighbours.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from launcher.model.attention import inputs_of_each_pass


@contextmanager
def watching_rotary_embeddings(model: nn.Module) -> Iterator[Callable[[int], bool]]:
    """Yields what tells, after a forward pass, whether a row of some length gets other angles."""
    calls: list[Callable[..., Any]] = []

    def note(module: nn.Module, args: Any, kwargs: Any) -> None:
        calls.append(partial(_call, module.forward, _arguments(module.forward, args, kwargs)))

    def follow_the_length(length: int) -> bool:
        short, long = torch.tensor([[0, 1, 2]]), torch.tensor([[0, 1, length - 1]])
        return any(
            not torch.allclose(one[..., :2, :], other[..., :2, :])
            for call in calls
            for one, other in zip(call(short), call(long), strict=True)
        )

    with ExitStack() as hooks:
        for module in _rotary_embeddings(model):
            hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        yield follow_the_length


def rotate_row_by_row(model: nn.Module) -> None:
    """Gives each row of a packed or a padded batch the angles that it has alone."""
    inputs = inputs_of_each_pass(model)

    @torch.compiler.disable
    def rotate(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        arguments = _arguments(own, args, kwargs)
        positions, mask = arguments["position_ids"], inputs.get("attention_mask")
        if rows := inputs.get("row_lengths"):
            parts = positions.split(list(filter(None, rows.lengths)), dim=-1)
            angles = zip(*(_call(own, arguments, each) for each in parts), strict=True)
            return tuple(torch.cat(each, dim=-2) for each in angles)
        if mask is None:
            return own(*args, **kwargs)
        parts = (positions[..., :1, :length] for length in mask.sum(1).tolist())
        angles = zip(*(_call(own, arguments, each) for each in parts), strict=True)
        width = mask.shape[1]
        padded = ([F.pad(row, (0, 0, 0, width - row.shape[-2])) for row in each] for each in angles)
        return tuple(torch.cat(each, dim=-3) for each in padded)

    for module in _rotary_embeddings(model):
        module.forward = partial(rotate, module.forward)


def _rotary_embeddings(model: nn.Module) -> list[nn.Module]:
    named = (each for each in model.modules() if "Rotary" in type(each).__name__)
    return [each for each in named if "position_ids" in inspect.signature(each.forward).parameters]


def _arguments(forward: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip(inspect.signature(forward).parameters, args, strict=False)) | kwargs


def _call(forward: Callable[..., Any], arguments: dict[str, Any], positions: Any) -> Any:
    """Returns the cosines and the sines of other positions, which may have an axis for images."""
    leading = arguments["position_ids"].shape[:-2]
    angles = forward(**arguments | {"position_ids": positions.expand(*leading, 1, -1)})
    return angles if isinstance(angles, tuple) else (angles,)
