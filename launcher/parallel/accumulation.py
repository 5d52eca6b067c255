"""Adding up the gradients of a step's passes: in fp32, and with no needless traffic."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from launcher.config.settings import Strategy
from launcher.distributed.torch_internals import add_up_unreduced_shards
from launcher.parallel.accelerator import ShardingAccelerator
from launcher.parallel.fsdp1 import unreduced_flat_gradients


class GradientAccumulation:
    """For one step. What is not yet reduced, FSDP itself would add up in 16 bits."""

    def __init__(self, model: Any, accelerator: ShardingAccelerator, passes: int) -> None:
        self._model, self._accelerator, self._passes = model, accelerator, passes
        self._settings = accelerator.settings
        self._sums: list[torch.Tensor] = []  # FSDP1's
        self._shards: dict[Any, torch.Tensor] = {}  # FSDP2's

    @contextmanager
    def of_pass(self, index: int) -> Iterator[None]:
        """Skips the traffic that a further pass makes needless, if that costs no sharded memory."""
        is_last = index == self._passes - 1
        if self._settings.is_fsdp2:
            reshards = self._settings.effective_strategy.reshards
            self._model.set_reshard_after_backward(is_last or reshards)
            if self._settings.mesh.replicas > 1:
                self._model.set_requires_all_reduce(is_last)
            yield
            if self._passes > 2 and not is_last:
                is_next_last = index == self._passes - 2
                add_up_unreduced_shards(self._model, self._shards, gives_back=is_next_last)
        elif is_last or not self._keeps_whole_gradients():
            yield
        else:
            with self._accelerator.no_sync(self._model):
                yield
            if self._passes > 2 and self._settings.mixed_precision != "no":
                self._add_up_whole_gradients(gives_back=index == self._passes - 2)

    def _keeps_whole_gradients(self) -> bool:
        """FSDP1 drops offloaded shards between passes, and torch.compile trips on shards."""
        settings = self._settings
        needs_them = settings.fsdp_offload_params or settings.dynamo_backend != "no"
        return needs_them or settings.effective_strategy is Strategy.NO_SHARD

    def _add_up_whole_gradients(self, *, gives_back: bool) -> None:
        """In place, since FSDP1's parameters hold views of them."""
        gradients = unreduced_flat_gradients(self._model)
        device = "cpu" if self._settings.fsdp_offload_params else self._accelerator.device
        self._sums = self._sums or [
            torch.zeros_like(each, dtype=torch.float32, device=device) for each in gradients
        ]
        for total, gradient in zip(self._sums, gradients, strict=True):
            total.add_(gradient.to(device))
            gradient.copy_(total) if gives_back else gradient.zero_()
        if gives_back:
            self._sums = []
