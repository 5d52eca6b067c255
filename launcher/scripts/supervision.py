"""Watching a script's training: its metrics, stop signals, and weights that are not finite."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from launcher import terminal
from launcher.checkpoint.stateful import ModelState
from launcher.diagnostics import RunError, warning
from launcher.distributed.device import peak_memory
from launcher.distributed.utils import (
    all_gather_numbers,
    all_gather_object,
    is_rank0,
)
from launcher.distributed.watchdog import Watchdog
from launcher.parallel.accelerator import ShardingAccelerator
from launcher.parallel.units import plain_name
from launcher.runs.files import append_line
from launcher.runs.record import SCRIPT_TASK
from launcher.session import RunSession

# The usual first scale comes down to this after 30 overflows in a row.
_LEAST_LOSS_SCALE = 2**-14
_USE_BF16 = "use bf16 in place of fp16"

_SECONDS_FOR_AN_EVALUATION = 5  # that a stop signal lets it go on, in case it is nearly over


class Health:
    """Tells when training has gone wrong, by the weights, since Trainer replaces a NaN loss.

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
    """Names a trained weight whose shard on this rank holds a NaN or an infinity."""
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


def whole_state(model: Any, accelerator: ShardingAccelerator) -> ModelState:
    """Returns the state of the prepared model, or of a copy of it, with its frozen weights too."""
    aliases = {name: first for name, first in accelerator.trained.items() if name != first}
    return ModelState(model, set(accelerator.saved_names) - aliases.keys(), aliases)


class Supervision:
    """Watches one stretch of a script's training. Use it on every rank."""

    def __init__(self, session: RunSession, accelerator: ShardingAccelerator) -> None:
        self.session, self._accelerator = session, accelerator
        self.health = Health(accelerator.scaler)
        self.signal = 0  # once all ranks have agreed on it
        self._interruptions, self._row = session.interruptions, dict[str, Any]()
        self._last_step, self._signal_seen = time.monotonic(), math.inf
        self._measured: dict[str, float] = {}

    @property
    def watchdog(self) -> Watchdog:
        return self.session.watchdog

    @contextmanager
    def running(self) -> Iterator[None]:
        timeout = self._accelerator.settings.hang_timeout
        with self.session.supervising(timeout), self.health.counting_overflows():
            try:
                yield
            except RunError as raised:  # the script may catch it, and still end with status 0
                self.session.record_failure(raised)
                raise
            finally:
                self.write_row()

    def begin(self, step: int, **facts: Any) -> None:
        """Opens the run's record, once the model and any checkpoint are loaded."""
        accelerator, verdicts = self._accelerator, self._accelerator.verdicts
        self.session.begin(
            accelerator.placement,
            step,
            task=SCRIPT_TASK,
            observed=verdicts[-1].observed.to_json() if verdicts else None,
            differences=[each.to_json() for found in verdicts for each in found.differences],
            second_models=[each.observed.to_json() for each in accelerator.second_verdicts],
            **facts,
        )
        self._interruptions.catch_again()
        self._last_step = time.monotonic()
        self.watchdog.beat()

    def after_step(self) -> bool:
        """Whether a signal or the clock calls for a save. All ranks answer alike."""
        self.write_row()
        self._interruptions.catch_again()
        is_due = self.session.is_time_to_save
        memory = peak_memory(self._accelerator.device)
        signals, due, peaks = all_gather_numbers(self._interruptions.signal, is_due, memory)
        seconds, self._last_step = time.monotonic() - self._last_step, time.monotonic()
        self.signal = int(max(signals))
        self._measured = {"step_seconds": seconds, "peak_memory_bytes": int(max(peaks))}
        self.watchdog.beat(seconds)
        return bool(self.signal or any(due))

    def has_waited_too_long(self) -> bool:
        """Whether an evaluation has kept a stop signal waiting. All ranks answer alike."""
        self.watchdog.beat()
        if self._interruptions.signal:
            self._signal_seen = min(self._signal_seen, time.monotonic())
        patience = min(_SECONDS_FOR_AN_EVALUATION, self._accelerator.settings.grace_period / 10)
        is_late = time.monotonic() - self._signal_seen >= patience
        signals, late = all_gather_numbers(self._interruptions.signal, is_late)
        if any(late):
            self.signal = int(max(signals))
        return any(late)

    def log(self, step: int, values: dict[str, Any]) -> None:
        """Adds numbers to the step's line in the metrics."""
        if self._row.get("step") != step:
            self.write_row()
        numbers = {key: each for key, each in values.items() if isinstance(each, int | float)}
        self._row |= {"step": step} | self._measured | numbers | {"step": step}
        if self.health.was_skipped:
            self._row["skipped"] = True

    def exit_if_stopped(self, saved_step: int | None) -> None:
        if not self.signal:
            return
        self.session.record_stop()
        if is_rank0():
            kept = "no checkpoint" if saved_step is None else f"a checkpoint of step {saved_step}"
            terminal.err.print(f"stopped with {kept}; --resume continues")
        dist.barrier()
        raise SystemExit(128 + self.signal)

    def write_row(self) -> None:
        row, self._row = self._row, {}
        if row:
            with self.session.log.open("a", encoding="utf-8") as log:
                print(*(f"{key} {value:g}" for key, value in row.items()), sep="  ", file=log)
        if row and is_rank0():
            append_line(self.session.folder.metrics_path, row)
