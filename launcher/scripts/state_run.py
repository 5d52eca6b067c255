"""The run of a loop that calls `save_state`: its record, and its end after a stop signal.

Only the script knows where it saves, so the run folder opens at the first save. Whether it goes on
from there shows only at its next start, and that start is refused if it does not.
"""

import atexit
import math
import os
import signal
import sys
import time
from contextlib import ExitStack
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from launcher import terminal
from launcher.config.settings import Strategy
from launcher.diagnostics import LauncherError, RunError, note
from launcher.distributed.utils import all_gather_numbers, is_rank0, run_on_rank0
from launcher.parallel.accelerator import ShardingAccelerator
from launcher.process import Interruptions
from launcher.runs.files import write_atomically
from launcher.runs.record import SCRIPT_TASK
from launcher.scripts import runner
from launcher.scripts.state_folder import (
    PLACEHOLDER,
    StateFolder,
    has_placeholder,
    leave_directions,
    run_folder,
)
from launcher.session import RunSession

_SHARE_OF_THE_GRACE_PERIOD = 0.8  # that a stop waits for a save. The rest is for ending in order.

_runs: WeakSet["StateRun"] = WeakSet()
_ending = ExitStack()  # outside `launcher run`, which has one of its own


class StateRun:
    """Counts an accelerator's updates, and ends the script once a stop signal has had its save."""

    def __init__(self, accelerator: ShardingAccelerator) -> None:
        self._accelerator, self._context = accelerator, runner.current
        context = self._context
        self.arguments = context.script.arguments if context else tuple(sys.argv[1:])
        self.step = self._first_step = self._saved_step = 0
        self._interruptions = context.interruptions if context else Interruptions()
        self._session: RunSession | None = None
        self._home = Path()
        self._saves = bool(context) and has_placeholder(self.arguments)  # as far as is known
        self._is_holding = False
        self._signal, self._signal_seen = 0, math.inf
        self._is_ours: WeakKeyDictionary[torch.optim.Optimizer, bool] = WeakKeyDictionary()
        _runs.add(self)
        _hook_torch()

    def note_load(self, step: int) -> None:
        self._saves = True
        if self._session is None:  # else the script is going back, as to its best model
            self.step = self._first_step = self._saved_step = step
        if self._context:
            self._context.has_loaded_a_state = True

    def open(self, folder: StateFolder) -> RunSession:
        """Returns the session, which begins with the first save. Call it on every rank."""
        if self._session is None:
            context, self._home = self._context, folder.home
            if not context:
                _ending.close()
            if context and folder.home in context.state_sessions:  # an earlier accelerator's
                self._session = context.state_sessions[folder.home]
            else:
                self._session = self._begin()
        self._saves = True
        self._hold_signals()
        return self._session

    def keep_an_earlier_runs(self, folder: StateFolder) -> None:
        """Moves aside a checkpoint of another run, which this save would replace, on rank 0."""
        run = run_folder(self._home)
        is_own = os.path.relpath(folder.path, self._home) in run.record().saved_states
        if folder.facts() and not is_own:
            branches = (run.path / "branches" / str(number) for number in count(1))
            aside = next(each for each in branches if not (each / folder.path.name).exists())
            folder.move_to(aside)
            message = f"an earlier run's {folder.path.name} is now in {aside}"
            terminal.report([note("branch", message)])

    def note_save(self, folder: StateFolder) -> None:
        """Lists the folder as the run's newest."""
        if self._session and is_rank0():
            path = os.path.relpath(folder.path, self._home)
            earlier = self._session.folder.record().saved_states
            kept = [each for each in earlier if each != path and (self._home / each).exists()]
            self._session.record(saved_states=[*kept, path])

    def after_save(self, folder: StateFolder) -> None:
        """Arranges the stop, if one is asked for.

        It comes at the next forward pass, since the script may yet add its own files to the folder.
        """
        self._saved_step = self.step
        self.note_save(folder)
        if self._session:
            self._session.record_save(self.step, first_step=self._first_step)
        if self._is_in_charge and not self._signal:
            self._signal = int(max(all_gather_numbers(self._interruptions.signal)[0]))
            if self._signal:
                for model in self._accelerator.prepared_models:
                    model.register_forward_pre_hook(self._before_a_pass, prepend=True)

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._is_ours:
            held = {each for group in optimizer.param_groups for each in group["params"]}
            models = self._accelerator.prepared_models
            self._is_ours[optimizer] = any(not held.isdisjoint(m.parameters()) for m in models)
        if not self._is_ours[optimizer]:
            return
        self.step += 1
        if not (self._saves and self._is_in_charge):
            return
        self._hold_signals()
        if self._signal:
            self._stop(self._signal)
        if self._interruptions.signal:
            self._signal_seen = min(self._signal_seen, time.monotonic())
        patience = _SHARE_OF_THE_GRACE_PERIOD * self._accelerator.settings.grace_period
        is_late = time.monotonic() - self._signal_seen >= patience
        signals, late = all_gather_numbers(self._interruptions.signal, is_late)
        if any(late):
            self._stop(int(max(signals)))

    @property
    def _is_in_charge(self) -> bool:
        """Whether stops are ours to handle, and not those of a Trainer or `launcher.resumable`."""
        return not (self._context and self._context.runs)

    def _begin(self) -> RunSession:
        context, accelerator = self._context, self._accelerator
        ending = context.ending if context else _ending
        session = ending.enter_context(RunSession(run_folder(self._home), 0, self._interruptions))
        if problem := session.unshared():
            raise LauncherError(problem)
        run_on_rank0(lambda: self._refuse_to_start_over(session))
        observed = accelerator.verdicts[-1].observed.to_json() if accelerator.verdicts else None
        session.begin(accelerator.placement, self._first_step, task=SCRIPT_TASK, observed=observed)
        if not self._first_step:  # a resume must not fall back on what an earlier run has left
            session.record(saved_states=[], last_save=None)
        ending.callback(lambda: session.record(last_step=self.step))
        if context:
            context.state_sessions[self._home] = session
            if is_rank0():
                leave_directions(self._home, context.script.target, self.arguments)
            if context.pointer:
                write_atomically(context.pointer, str(session.folder.path))
        return session

    def _refuse_to_start_over(self, session: RunSession) -> None:
        """Refuses a resume that has begun no later than the last, before it overwrites anything."""
        context, record = self._context, session.folder.record()
        if not (context and context.resumes and record.last_save) or context.checkpoint:
            return
        is_unfinished = record.status in ("stopped", "running") or context.script.resume_is_typed
        is_there = any((self._home / each).exists() for each in record.saved_states)
        then, saved = record.last_save["first_step"], record.last_save["step"]
        if is_unfinished and is_there and self._first_step <= then < saved:
            message = (
                f"{context.script.target} has started at step {self._first_step} again, "
                f"though {self._home} holds a checkpoint of step {saved}"
            )
            hint = (
                f"give its resume flag {PLACEHOLDER} and keep its other arguments, "
                "name the checkpoint once, or save in another folder"
            )
            raise LauncherError.of("no-resume", message, hint=hint)

    def _hold_signals(self) -> None:
        if self._is_in_charge and not self._is_holding:
            context, self._is_holding = self._context, True
            (context.ending if context else _ending).enter_context(self._interruptions.caught())
            if context:
                context.stops_after_a_save = True

    @torch.compiler.disable
    def _before_a_pass(self, *_: Any) -> None:
        settings = self._accelerator.settings
        is_on_every_rank = settings.use_fsdp and settings.effective_strategy is Strategy.FULL_SHARD
        if is_on_every_rank or torch.is_grad_enabled():
            self._stop(self._signal)

    def _stop(self, number: int) -> None:
        would_requeue = self._context and self._context.resumes and number == signal.SIGUSR1
        if would_requeue and self._saved_step <= self._first_step:
            message = "the script was stopped before it had saved a step, and would start over"
            hint = "make it call save_state more often, or give the job more time"
            raise RunError.of("no-resume", message, hint=hint)
        if self._session:
            self._session.record_stop()
        if is_rank0():
            step = self._saved_step
            kept = f"a checkpoint of step {step}" if step else "no checkpoint"
            terminal.err.print(f"stopped at step {self.step}, with {kept}")
        dist.barrier()
        raise SystemExit(128 + number)


@cache
def _hook_torch() -> None:
    register_optimizer_step_post_hook(_after_any_step)
    atexit.register(_end)


def _after_any_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not vars(optimizer).get("is_a_trial"):
        for run in list(_runs):
            run.after_update(optimizer)


def _end() -> None:
    raised = getattr(sys, "last_value", None)  # Python keeps an exception that nothing has caught
    _ending.__exit__(type(raised) if raised else None, raised, None)
