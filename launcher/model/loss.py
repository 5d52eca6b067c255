"""A micro-batch's loss: from all the logits, from a chunk of them at a time, or the model's own."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from launcher.data.loader import MicroBatch
from launcher.data.rows import IGNORED_LABEL
from launcher.distributed.device import has_bf16
from launcher.model.experts import RouterLoss

Model = Callable[..., Any]
Score = Callable[..., tuple[torch.Tensor, ...]]  # `_score`, compiled or not

BYTES_A_LOGIT = 8  # of a chunk at its peak: the softmax's input and output, in fp32
_LOGITS_IN_A_CHUNK = 2**23  # few enough for a CPU's allocator to reuse their memory
_LEAST_ROWS_ON_A_GPU = 512  # a shorter product leaves the matrix units waiting for the weight


def chunk_rows(vocabulary: int, device_type: str) -> int:
    """Returns the number of tokens whose logits are held at once."""
    least = _LEAST_ROWS_ON_A_GPU if device_type == "cuda" else 1
    return max(_LOGITS_IN_A_CHUNK // vocabulary, least)


class LossTerms(NamedTuple):
    objective: torch.Tensor  # what is trained on, summed over the labels
    token_losses: torch.Tensor  # the cross-entropy of each label
    auxiliary: torch.Tensor | None = None  # the router's loss or the like, summed over the labels


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: `cap * tanh(scale * output / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, output: torch.Tensor) -> torch.Tensor:
        logits = output if self.scale == 1 else output * self.scale
        return logits if self.cap is None else (logits / self.cap).tanh_().mul_(self.cap)


class Loss:
    """The cross-entropy of all the logits, with the router's loss if the model has one."""

    def __init__(self, router: RouterLoss | None = None) -> None:
        self._router = router

    def __call__(self, model: Model, batch: MicroBatch) -> LossTerms:
        output, total, token_losses = self._cross_entropy(model, batch)
        if self._router is None or not torch.is_grad_enabled():
            return LossTerms(total, token_losses)
        balance = self._router(output.router_logits, batch)
        return LossTerms(total + self._router.weight * balance, token_losses, balance.detach())

    def _cross_entropy(self, model: Model, batch: MicroBatch) -> tuple[Any, Any, Any]:
        """Returns the model's output, the summed loss, and each label's without a gradient."""
        output = model(**batch.inputs, use_cache=False)
        token_losses = _token_losses(output.logits, batch)
        return output, token_losses.sum(), token_losses.detach()


@dataclass(frozen=True)
class OwnLoss:
    """The loss that the model itself returns, for micro-batches of one row."""

    shifts: bool  # whether it moves the labels by one token itself

    def __call__(self, model: Model, batch: MicroBatch) -> LossTerms:
        output = model(**batch.inputs, labels=self.labels(batch), use_cache=False)
        token_losses = _token_losses(output.logits, batch)
        # Without a label the mean is not a number, and the rank must still run its backward pass.
        objective = output.loss * len(batch.targets) if len(batch.targets) else token_losses.sum()
        return LossTerms(
            objective, token_losses.detach(), (objective - token_losses.sum()).detach()
        )

    def labels(self, batch: MicroBatch) -> torch.Tensor:
        labels = torch.full_like(batch.inputs["input_ids"], IGNORED_LABEL)
        labels.view(-1)[batch.positions + self.shifts] = batch.targets
        return labels


def _token_losses(logits: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
    chosen = logits.flatten(0, 1)[batch.positions].float()
    return F.cross_entropy(chosen, batch.targets, reduction="none")


class ChunkedLoss(Loss):
    """Makes the model return the loss in place of the logits.

    It has to be taken inside the head's own forward, which is when FSDP has its weight gathered.
    """

    def __init__(
        self,
        model: Any,
        transform: LogitTransform,
        router: RouterLoss | None = None,
        device_type: str = "cpu",
        dynamo_backend: str = "no",
    ) -> None:
        super().__init__(router)
        self._head, self._transform = model.get_output_embeddings(), transform
        self._rows = chunk_rows(self._head.out_features, device_type)
        self._score: Score = _score
        if dynamo_backend != "no":  # never as a CUDA graph, since the last chunk's length varies
            backend = "aot_eager" if dynamo_backend == "cudagraphs" else dynamo_backend
            self._score = torch.compile(_score, backend=backend)
        self._batch: MicroBatch | None = None
        self._losses: Any = None  # of the head's latest pass: their sum, and each label's
        self._head.forward = self._head_forward
        if transform != LogitTransform():
            model.forward = self._with_the_loss_as_it_was(model.forward)

    def is_in(self, model: nn.Module) -> bool:
        return any(module.forward == self._head_forward for module in model.modules())

    def _cross_entropy(self, model: Model, batch: MicroBatch) -> tuple[Any, Any, Any]:
        self._batch = batch
        try:
            output = model(**batch.inputs, use_cache=False)
            return output, output.logits.view(()), self._losses[1]
        finally:
            self._batch = self._losses = None

    def _with_the_loss_as_it_was(self, own: Model) -> Model:
        """Wraps a forward pass that scales or caps the loss, which it takes for the logits."""

        @wraps(own)
        def forward(*args: Any, **kwargs: Any) -> Any:
            output = own(*args, **kwargs)
            if self._batch is not None:
                output["logits"] = self._losses[0]
            return output

        return forward

    @torch.compiler.disable
    def _head_forward(self, hidden: torch.Tensor) -> torch.Tensor:
        weight, bias = self._head.weight, self._head.bias
        if self._batch is None:
            return F.linear(hidden, weight, bias)
        hidden = hidden.flatten(0, 1).index_select(0, self._batch.positions)
        if torch.is_autocast_enabled(hidden.device.type):
            dtype = torch.get_autocast_dtype(hidden.device.type)
            hidden, weight = hidden.to(dtype), weight.to(dtype)
            bias = None if bias is None else bias.to(dtype)
        score = (self._rows, self._score, self._transform, torch.is_grad_enabled())
        self._losses = _HeadAndLoss.apply(hidden, weight, bias, self._batch.targets, *score)
        return self._losses[0].clone()  # which the model may scale in place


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
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        rows: int,
        score: Score,
        transform: LogitTransform,
        training: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        token_losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        hidden_grad = torch.empty_like(hidden)
        weight_grad, bias_grad = (
            torch.zeros_like(each, dtype=torch.float32) if training and is_needed else None  # type: ignore[arg-type]
            for each, is_needed in zip((weight, bias), ctx.needs_input_grad[1:], strict=False)
        )
        for start in range(0, len(hidden), rows):
            span = slice(start, start + rows)
            chunk, wanted = hidden[span], targets[span, None]
            log_likelihood, *errors = score(chunk, weight, bias, wanted, transform, training)
            torch.neg(log_likelihood[:, 0], out=token_losses[span])
            if not training:
                continue
            torch.mm(error := errors.pop(), weight, out=hidden_grad[span])
            if weight_grad is not None:
                _add_product(weight_grad, error.T, chunk)
            if bias_grad is not None:
                bias_grad += error.sum(0, dtype=torch.float32)
            del error  # or it would lie beside the next chunk's logits
        ctx.gradients, ctx.logit_scale = (hidden_grad, weight_grad, bias_grad), transform.scale
        ctx.mark_non_differentiable(token_losses)
        ctx.set_materialize_grads(False)
        return token_losses.sum().reshape(1, 1, 1).clone(), token_losses

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor, _: None) -> tuple[torch.Tensor | None, ...]:
        hidden_grad, *others = ctx.gradients
        del ctx.gradients
        scale, dtype = upstream.view(()), hidden_grad.dtype
        scale = scale if ctx.logit_scale == 1 else scale * ctx.logit_scale
        others = [None if each is None else each.mul_(scale).to(dtype) for each in others]
        return (hidden_grad.float() * scale).to(dtype), *others, None, None, None, None, None


def _score(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    transform: LogitTransform,
    training: bool,
) -> tuple[torch.Tensor, ...]:
    """Returns each target's log-probability and, in training, the loss's slope at each logit."""
    # The cast comes first, so that the 16-bit logits are freed before the softmax needs room.
    logits = transform(F.linear(hidden, weight, bias).float())
    log_probabilities = F.log_softmax(logits, dim=1)
    of_targets = log_probabilities.gather(1, targets)
    if not training:
        return (of_targets,)
    error = log_probabilities.exp_().scatter_(1, targets, of_targets.expm1())
    if transform.cap is not None:  # the slope of tanh
        error.mul_(logits.div_(transform.cap).square_().neg_().add_(1))
    del logits
    return of_targets, error.to(hidden.dtype)


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """Adds a matrix product to an fp32 total, without rounding it to 16 bits on the way."""
    can_widen = left.is_cuda and (left.dtype is torch.float16 or has_bf16(left.device))
    if left.dtype is not torch.float32 and can_widen:
        torch.addmm(total, left, right, torch.float32, out=total)
    else:
        total.addmm_(left.float(), right.float())
