"""The summed cross-entropy of a micro-batch: from all the logits, or a chunk of them at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from launcher.data.loader import MicroBatch
from launcher.distributed.device import has_bf16

# The objective and the cross-entropy of a micro-batch, each summed over its labels.
Loss = Callable[[nn.Module, MicroBatch], tuple[torch.Tensor, torch.Tensor]]

Score = Callable[..., tuple[torch.Tensor, torch.Tensor | None]]  # `_score`, compiled or not

BYTES_A_LOGIT = 8  # of a chunk at its peak: the softmax's input and output, in fp32
_LOGITS_IN_A_CHUNK = 2**23  # few enough for a CPU's allocator to reuse their memory
_LEAST_ROWS_ON_A_GPU = 512  # a shorter product leaves the matrix units waiting for the weight


def chunk_rows(vocabulary: int, device_type: str) -> int:
    """Returns the number of tokens whose logits are held at once."""
    least = _LEAST_ROWS_ON_A_GPU if device_type == "cuda" else 1
    return max(_LOGITS_IN_A_CHUNK // vocabulary, least)


class PlainLoss:
    """The loss of any model, from all its logits. An auxiliary loss is trained on, not reported."""

    def __init__(self, config: Any) -> None:
        self._auxiliary_weight = getattr(config, "router_aux_loss_coef", 0.0)

    def __call__(self, model: nn.Module, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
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

    def __init__(self, head: nn.Linear, device_type: str, dynamo_backend: str) -> None:
        self._head, self._rows = head, chunk_rows(head.out_features, device_type)
        self._score: Score = _score
        if dynamo_backend != "no":  # never as a CUDA graph, since the last chunk's length varies
            backend = "aot_eager" if dynamo_backend == "cudagraphs" else dynamo_backend
            self._score = torch.compile(_score, backend=backend)
        self._batch: MicroBatch | None = None
        head.forward = self._head_forward  # type: ignore[method-assign]

    def __call__(self, model: nn.Module, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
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
        targets, training = self._batch.targets, torch.is_grad_enabled()
        return _HeadAndLoss.apply(hidden, weight, targets, self._rows, self._score, training)


class _HeadAndLoss(torch.autograd.Function):
    """Takes the gradients in the forward pass, while each chunk's logits are at hand.

    That is before fp16's loss scale applies, so nothing here may overflow: a lower scale could
    not cure it. A token's error is at most 1, and the sum over tokens is taken in fp32.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        targets: torch.Tensor,
        rows: int,
        score: Score,
        training: bool,
    ) -> torch.Tensor:
        loss = hidden.new_zeros((), dtype=torch.float32)
        hidden_grad = torch.empty_like(hidden)
        trains_weight = training and ctx.needs_input_grad[1]
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if trains_weight else None
        for start in range(0, len(hidden), rows):
            chunk, wanted = hidden[start : start + rows], targets[start : start + rows, None]
            log_likelihood, error = score(chunk, weight, wanted, training)
            loss -= log_likelihood.sum()
            if error is None:
                continue
            error.scatter_(1, wanted, log_likelihood.expm1().to(error.dtype))
            torch.mm(error, weight, out=hidden_grad[start : start + rows])
            if weight_grad is not None:
                _add_product(weight_grad, error.T, chunk)
            del error  # or it would lie beside the next chunk's logits
        ctx.gradients = hidden_grad, weight_grad
        return loss

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden_grad, weight_grad = ctx.gradients
        del ctx.gradients
        if weight_grad is not None:
            weight_grad = weight_grad.mul_(scale).to(hidden_grad.dtype)
        hidden_grad = (hidden_grad.float() * scale).to(hidden_grad.dtype)
        return hidden_grad, weight_grad, None, None, None, None


def _score(
    hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, training: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Returns each target's log-probability and, in training, the probabilities of all tokens."""
    # The cast comes first, so that the 16-bit logits are freed before the softmax needs room.
    log_probabilities = F.log_softmax((hidden @ weight.T).float(), dim=1)
    of_targets = log_probabilities.gather(1, targets)
    return of_targets, log_probabilities.exp_().to(hidden.dtype) if training else None


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """Adds a matrix product to an fp32 total, without rounding it to 16 bits on the way."""
    can_widen = left.is_cuda and (left.dtype is torch.float16 or has_bf16(left.device))
    if left.dtype is not torch.float32 and can_widen:
        torch.addmm(total, left, right, torch.float32, out=total)
    else:
        total.addmm_(left.float(), right.float())
