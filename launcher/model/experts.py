"""The router of a mixture of experts: its loss, row by row, and how evenly it spreads tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import nn

from launcher.data.loader import MicroBatch
from launcher.parallel.expert_parallel import expert_modules


@dataclass(frozen=True)
class RouterLoss:
    """The load-balancing loss of Switch Transformer (Fedus et al., 2021), as transformers has it.

    transformers takes it over a whole batch, so it would depend on how a step is split. Here each
    row has the loss that it has alone, and counts by its labels, as its cross-entropy does.
    """

    weight: float
    top_k: int

    @classmethod
    def of(cls, output: Any, batch: MicroBatch) -> Self | None:
        """Returns the loss that gives a model's `aux_loss` on a row, with its weight in `loss`."""
        own, logits = getattr(output, "aux_loss", None), getattr(output, "router_logits", None)
        if not (logits and torch.is_tensor(own) and own.requires_grad):
            return None
        weight = _slope(output.loss.grad_fn, own.grad_fn, torch.ones(()))
        for top_k in range(1, logits[0].shape[-1] + 1):
            found = cls(float(f"{weight:.7g}"), top_k)
            if torch.isclose(found(logits, batch) / len(batch.targets), own, rtol=1e-5):
                return found
        return None

    def __call__(self, layers: Sequence[torch.Tensor], batch: MicroBatch) -> torch.Tensor:
        """Returns the sum of the rows' losses, each times its labels, from the routers' logits."""
        rows, experts = batch.token_rows, layers[0].shape[-1]
        probabilities = layers[0].new_zeros((len(rows), experts), dtype=torch.float32)
        choices = torch.zeros_like(probabilities)
        for logits in layers:
            own = logits.reshape(-1, experts).softmax(-1)
            probabilities = probabilities + own
            choices.scatter_add_(
                1, own.topk(self.top_k).indices, choices.new_ones(()).expand_as(own)
            )

        def of_each_row(values: torch.Tensor, owners: torch.Tensor = rows) -> torch.Tensor:
            sums = values.new_zeros(batch.row_count + 1, *values.shape[1:])
            return sums.index_add(0, owners, values)[:-1]  # the last is the padding's

        ones = choices.new_ones(len(rows))
        routed = of_each_row(ones).clamp(min=1) * len(layers)
        balance = (of_each_row(choices) * of_each_row(probabilities)).sum(1) * experts / routed**2
        return (balance * of_each_row(ones[batch.positions], rows[batch.positions])).sum()


def _slope(node: Any, term: Any, gradient: torch.Tensor) -> float:
    """Returns a scalar's derivative by a scalar term of it, from their nodes in autograd's graph.

    It calls the nodes itself, since a process that has run autograd's engine cannot fork ranks.
    """
    if node is term:
        return gradient.item()
    gradients = node(gradient)
    gradients = gradients if isinstance(gradients, tuple) else (gradients,)
    pairs = zip(node.next_functions, gradients, strict=True)
    scalars = [(child, each) for (child, _), each in pairs if child and each.numel() == 1]
    return sum(_slope(child, term, each) for child, each in scalars)


class ExpertLoad:
    """Counts the tokens that each expert gets in a step."""

    def __init__(self, modules: Sequence[Any]) -> None:
        self._sizes = [each.num_experts for each in modules]
        self._modules = modules
        self._counts: torch.Tensor | None = None
        for module in modules:
            module.chosen_experts = None
            module.register_forward_pre_hook(_note_the_chosen_experts, with_kwargs=True)

    @property
    def _chosen(self) -> dict[int, torch.Tensor]:
        layers = enumerate(each.chosen_experts for each in self._modules)
        return {layer: chosen for layer, chosen in layers if chosen is not None}

    @classmethod
    def of(cls, model: nn.Module) -> Self | None:
        return cls(modules) if (modules := expert_modules(model)) else None

    def add(self, batch: MicroBatch) -> None:
        """Counts the forward pass that has just run."""
        is_real, widest = (batch.token_rows < batch.row_count).long(), max(self._sizes)
        if self._counts is None:
            self._counts = is_real.new_zeros(len(self._sizes), widest + 1)
        for layer, chosen in self._chosen.items():
            # Some routers have further choices, which stand for no expert.
            chosen = chosen.reshape(len(is_real), -1).clamp(max=widest)
            weights = is_real[:, None].expand_as(chosen)
            self._counts[layer].scatter_add_(0, chosen.flatten(), weights.flatten())

    def take_imbalance(self) -> torch.Tensor | None:
        """Returns the busiest expert's tokens over its layer's mean. Call it on every rank."""
        if self._counts is None or not self._chosen:
            return None
        dist.all_reduce(self._counts)
        counts, self._counts = self._counts[:, :-1], None
        ratios = counts.amax(1) / counts.sum(1).clamp(min=1)
        if len(set(self._sizes)) == 1:
            return ratios.max() * self._sizes[0]
        return torch.stack([ratios[layer] * size for layer, size in enumerate(self._sizes)]).max()


def _note_the_chosen_experts(module: Any, args: Any, kwargs: Any) -> None:
    """Keeps them on the module. A hook that knew its layer would be compiled once for each."""
    chosen = [*args, *kwargs.values(), None][1]  # the tokens come first
    if torch.is_tensor(chosen) and chosen.dtype is torch.int64:
        module.chosen_experts = chosen
