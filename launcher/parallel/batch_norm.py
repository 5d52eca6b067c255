"""Batch normalization over the rows of all ranks, as one process would compute it.

torch's `SyncBatchNorm` runs only on GPUs, and its conversion drops what a subclass adds.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, _BATCH_NORMS)]


def sync_batch_norms(model: nn.Module) -> None:
    """Makes each batch norm take its statistics from all ranks while it trains."""

    @torch.compiler.disable
    def synced(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _AcrossRanks():
            return forward(*args, **kwargs)

    for norm in batch_norms(model):
        norm.forward = partial(synced, norm.forward)


class _AcrossRanks(TorchFunctionMode):
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_batch_norm if func is F.batch_norm else func)(*args, **kwargs or {})


def _batch_norm(
    input: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> torch.Tensor:
    if not training or dist.get_world_size() == 1:
        # FSDP casts the weights and not the statistics, and torch wants them alike.
        like = running_mean if running_mean is not None else input
        weight, bias = (each if each is None else each.to(like.dtype) for each in (weight, bias))
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    values = input.movedim(1, -1).to(torch.promote_types(input.dtype, torch.float32))
    rows = values.flatten(end_dim=-2)
    sums = _Sum.apply(torch.cat([rows.sum(0), rows.new_full([1], len(rows))]))
    count, mean = sums[-1].detach(), sums[:-1] / sums[-1].detach()
    variance = _Sum.apply((rows - mean).square().sum(0)) / count
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var), momentum)
    scale = torch.rsqrt(variance + eps) * (1 if weight is None else weight)
    output = (values - mean) * scale + (0 if bias is None else bias)
    return torch.empty_like(input).copy_(output.movedim(-1, 1))  # in the input's dtype and layout


class _Sum(torch.autograd.Function):
    """An all-reduce. Every rank's loss depends on the sum, so its gradient is all-reduced too."""

    @staticmethod
    def forward(_: Any, own: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(total := own.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return _Sum.forward(context, *gradients)
