"""Whether a script's training is sound: its weights stay finite, and its updates are applied."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from launcher import terminal
from launcher.diagnostics import RunError, warning
from launcher.distributed.utils import all_gather_numbers, all_gather_object, is_rank0
from launcher.parallel.units import plain_name

# The usual first scale comes down to this after 30 overflows in a row.
_LEAST_LOSS_SCALE = 2**-14
_USE_BF16 = "use bf16 in place of fp16"


class Health:
    """Judges the weights and not the loss, which Trainer replaces when it is NaN.

    Call its checks on every rank. They raise on all of them together.
    """

    def __init__(self, scaler: Any) -> None:
        self._scaler = scaler
        # Whether any step of the run was applied, or None before the loss scaler's first.
        self.has_updated: bool | None = None
        self.was_skipped = False  # whether fp16 overflowed at the latest step
        self._steps = self._skipped = 0

    @contextmanager
    def counting_overflows(self) -> Iterator[None]:
        """Watches the loss scale, since accelerate does not see a fused optimizer skip a step."""
        if self._scaler is None or not self._scaler.is_enabled():
            self.has_updated = True
            yield
            return
        with patch.object(self._scaler, "update", partial(self._update, self._scaler.update)):
            yield

    def go_on_from(self, manifest: Mapping[str, Any]) -> None:
        self.has_updated = self.has_updated or manifest.get("has_updated", True)

    def check(self, model: nn.Module, step: int | None) -> None:
        """Raises `not-finite` if the weights are spoilt, or no loss scale stops the overflows."""
        when = "" if step is None else f" at step {step}"
        spoilt = _first_not_finite(model)
        is_hopeless = self.was_skipped and self._scaler.get_scale() <= _LEAST_LOSS_SCALE
        any_spoilt, any_hopeless = map(any, all_gather_numbers(spoilt is not None, is_hopeless))
        if any_spoilt:
            name = next(filter(None, all_gather_object(spoilt)))
            hint = "any checkpoints are untouched; try --resume with a lower learning rate"
            raise RunError.of("not-finite", f"the weight {name} is not finite{when}", hint=hint)
        if any_hopeless:
            message = f"the gradients are not finite{when}, however far the loss is scaled down"
            raise RunError.of("not-finite", message, hint=_USE_BF16)

    def check_the_end(self, model: nn.Module, step: int | None) -> None:
        """Also raises `not-finite` for a run whose every step was skipped."""
        self.check(model, step)
        if self.has_updated is False:
            message = "every step overflowed in fp16 and was skipped, so no weight has moved"
            raise RunError.of("not-finite", message, hint=f"start afresh, and {_USE_BF16}")
        if self._skipped and is_rank0():
            message = f"{self._skipped} of {self._steps} steps overflowed in fp16 and were skipped"
            hint = "a few at the start are usual"
            terminal.report([warning("steps-skipped", message, hint=hint)])

    def _update(self, original: Any, *args: Any, **kwargs: Any) -> None:
        before = self._scaler.get_scale()
        original(*args, **kwargs)
        self.was_skipped = self._scaler.get_scale() < before
        self.has_updated = self.has_updated or not self.was_skipped
        self._steps += 1
        self._skipped += self.was_skipped


@torch.no_grad()
def _first_not_finite(model: nn.Module) -> str | None:
    """The name of a trained weight whose shard on this rank holds a NaN or an infinity."""
    shards = {
        name: each.to_local() if isinstance(each, DTensor) else each
        for name, each in model.named_parameters()
        if each.requires_grad
    }
    # One fused read of the shards. A norm may overflow by itself, so it only raises the doubt.
    if nn.utils.get_total_norm([each for each in shards.values() if each.numel()]).isfinite():
        return None
    spoilt = (name for name, each in shards.items() if not each.isfinite().all())
    return next(map(plain_name, spoilt), None)
