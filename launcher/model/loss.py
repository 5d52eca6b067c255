"""The summed cross-entropy of a batch: from all the logits, or a chunk of them at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from launcher.data.batches import Batch

# The objective and the cross-entropy of a batch, each summed over its labels.
Loss = Callable[[nn.Module, Batch], tuple[torch.Tensor, torch.Tensor]]

# Logits held at once. CPUs like a chunk that the allocator can reuse, GPUs a long product.
CHUNK_ELEMENTS = {"cpu": 2**23, "cuda": 2**27}


class PlainLoss:
    """For any model. An auxiliary loss is trained on, and is not part of the reported loss."""

    def __init__(self, config: Any) -> None:
        self._auxiliary_weight = getattr(config, "router_aux_loss_coef", 0.0)

    def __call__(self, model: nn.Module, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        output = model(**batch.inputs, use_cache=False)
        logits = output.logits.flatten(0, 1)[batch.positions].float()
        loss = F.cross_entropy(logits, batch.targets, reduction="sum")
        if (auxiliary := getattr(output, "aux_loss", None)) is None:
            return loss, loss.detach()
        return loss + self._auxiliary_weight * len(batch.targets) * auxiliary, loss.detach()


class ChunkedLoss:
    """Makes the head return the loss in place of the logits.

    It has to happen inside the head's own forward, which is when FSDP has its weight gathered.
    """

    def __init__(self, head: nn.Linear, device_type: str) -> None:
        self._head = head
        self._rows = max(CHUNK_ELEMENTS[device_type] // head.out_features, 1)
        self._batch: Batch | None = None
        head.forward = self._head_forward  # type: ignore[method-assign]

    def __call__(self, model: nn.Module, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        self._batch = batch
        try:
            loss = model(**batch.inputs, use_cache=False).logits
        finally:
            self._batch = None
        return loss, loss.detach()

    def is_in(self, model: nn.Module) -> bool:
        return any(module.forward == self._head_forward for module in model.modules())

    @torch.compiler.disable
    def _head_forward(self, hidden: torch.Tensor) -> torch.Tensor:
        weight = self._head.weight
        if self._batch is None:
            return F.linear(hidden, weight)
        hidden = hidden.flatten(0, 1).index_select(0, self._batch.positions)
        if torch.is_autocast_enabled(hidden.device.type):
            dtype = torch.get_autocast_dtype(hidden.device.type)
            hidden, weight = hidden.to(dtype), weight.to(dtype)
        training = torch.is_grad_enabled()
        return _HeadAndLoss.apply(hidden, weight, self._batch.targets, self._rows, training)


class _HeadAndLoss(torch.autograd.Function):
    """Takes the gradients in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        targets: torch.Tensor,
        rows: int,
        training: bool,
    ) -> torch.Tensor:
        loss = hidden.new_zeros((), dtype=torch.float32)
        hidden_grad = torch.empty_like(hidden)
        trains_weight = training and ctx.needs_input_grad[1]
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if trains_weight else None
        for start in range(0, len(hidden), rows):
            chunk, wanted = hidden[start : start + rows], targets[start : start + rows, None]
            log_odds = F.log_softmax(chunk @ weight.T, dim=1, dtype=torch.float32)
            loss -= log_odds.gather(1, wanted).sum()
            if not training:
                continue
            error = log_odds.exp_().scatter_add_(1, wanted, log_odds.new_full(wanted.shape, -1.0))
            error = error.to(hidden.dtype)
            torch.mm(error, weight, out=hidden_grad[start : start + rows])
            if weight_grad is not None and hidden.dtype == torch.float32:
                weight_grad.addmm_(error.T, chunk)
            elif weight_grad is not None:
                weight_grad += error.T @ chunk
        ctx.gradients = hidden_grad, weight_grad
        return loss

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden_grad, weight_grad = ctx.gradients
        del ctx.gradients
        if weight_grad is not None:
            weight_grad = weight_grad.mul_(scale).to(hidden_grad.dtype)
        return (hidden_grad.float() * scale).to(hidden_grad.dtype), weight_grad, None, None, None
