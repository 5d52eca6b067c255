"""Stops and checkpoints for a hand-written loop, on the store that `launcher train` uses."""

import io
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from launcher import terminal
from launcher.checkpoint.choosing import first_sound_checkpoint
from launcher.checkpoint.claiming import unshared
from launcher.checkpoint.identity import differences
from launcher.checkpoint.parts import ModelState, OptimizerState, unwrapped
from launcher.checkpoint.store import CheckpointStore
from launcher.diagnostics import LauncherError, note, warning
from launcher.fsdp.accelerator import ShardingAccelerator
from launcher.fsdp.ranks import from_every_rank, from_first_rank, is_first_rank, on_first_rank
from launcher.runs.checkpoints import DESCRIPTION, list_checkpoints, remove_partial_checkpoints
from launcher.scripts import session as sessions
from launcher.scripts.supervision import Supervision, script_folder
from launcher.signals import Interruptions

_REST = "rest.pt"


@contextmanager
def supervised_loop(
    accelerator: ShardingAccelerator, output_dir: Path, keep: int, parts: dict[str, Any]
) -> Iterator["Resumable"]:
    session = sessions.current
    with ExitStack() as stack:
        folder = (
            session.run_in(output_dir)[0]
            if session
            else stack.enter_context(script_folder(output_dir))
        )
        if problem := unshared(folder):
            raise LauncherError(problem)
        shared = (
            (session.save_minutes, session.interruptions) if session else (0.0, Interruptions())
        )
        run = Supervision(folder, accelerator, *shared)
        loop = Resumable(accelerator, run, keep, parts)
        with run.running(), loop.store:
            yield loop
        run.exit_if_stopped(loop.saved_step)


class Resumable:
    """Call its methods on every rank. Leaving it after a stop signal N exits with 128 + N."""

    def __init__(
        self, accelerator: ShardingAccelerator, run: Supervision, keep: int, parts: dict[str, Any]
    ) -> None:
        model, self._optimizer = parts.pop("model"), unwrapped(parts.pop("optimizer"))
        self._run, self._others = (
            run,
            parts | ({"scaler": accelerator.scaler} if accelerator.scaler else {}),
        )
        self._accelerator = accelerator
        self._has_begun = self._is_due = False
        self.saved_step: int | None = None
        self.store = CheckpointStore(
            run.folder.checkpoints,
            {
                "model": _state_of(model, accelerator),
                "optimizer": OptimizerState(model, self._optimizer),
            },
            {"list of parts": sorted(self._others)},
            run.watch,
            sharded=accelerator.settings.fsdp_state_dict_type == "SHARDED_STATE_DICT",
            keep=keep,
        )

    def restore(self) -> int:
        """Loads the newest sound checkpoint. Returns its step, or 0 if there has been none."""
        listed = list_checkpoints(self.store.folder)
        choice = first_sound_checkpoint(listed, partial(differences, self.store.identity))
        remarks, step = list(choice.remarks), 0
        if checkpoint := choice.checkpoint:
            self.store.restore(checkpoint)
            ranks = self._restore_the_rest(checkpoint.path / DESCRIPTION / _REST)
            step = self.saved_step = checkpoint.step
            remarks.append(note("resume", f"continuing from {checkpoint.path}"))
            if ranks != dist.get_world_size():
                message = f"it was saved on {ranks} ranks, and the loop must keep its own batch"
                remarks.append(warning("batch-changed", message))
        terminal.report(remarks if is_first_rank() else ())
        for damaged in choice.damaged:
            on_first_rank(damaged.set_aside)
        self._begin(step)
        return step

    def should_stop(self) -> bool:
        """Ask once a step. All ranks say yes at the same one, and never in mid-accumulation."""
        self._begin_afresh()
        if not self._accelerator.sync_gradients:
            self._run.watch.beat()
            return False
        self._is_due = self._run.after_step()
        return bool(self._run.signal)

    def should_save(self) -> bool:
        """Whether `should_stop` has found a stop signal, or `--save_minutes` over."""
        return self._is_due and self._accelerator.sync_gradients

    def log(self, step: int, **metrics: float) -> None:
        self._begin_afresh()
        numbers = {
            name: torch.as_tensor(each, dtype=torch.float64).item()
            for name, each in metrics.items()
        }
        self._run.log(step, numbers)

    def save(self, step: int) -> None:
        self._begin_afresh()
        if not self._accelerator.sync_gradients and is_first_rank():
            message = f"step {step} is in mid-accumulation, and no checkpoint holds gradients"
            terminal.report([warning("not-restored", message, hint="save when they are synced")])
        rest = {name: part.state_dict() for name, part in self._others.items()}
        groups = [group | {"params": None} for group in self._optimizer.param_groups]
        torch.save((rest, groups, from_every_rank(_random_state())), frozen := io.BytesIO())
        self._run.before_save()
        self.store.wait()
        self.store.describe = partial(_write_the_rest, frozen.getvalue())
        self.store.save(step, {"position": {"step": step}})
        self.saved_step, self._is_due = step, False
        self._run.after_save(step)

    def _restore_the_rest(self, path: Path) -> int:
        """Returns the number of ranks that saved it."""
        rest, groups, randoms = torch.load(path, "cpu", weights_only=False)
        for name, part in self._others.items():
            part.load_state_dict(rest[name])
        for group, then in zip(self._optimizer.param_groups, groups, strict=True):
            group |= then | {"params": group["params"]}
        if dist.get_rank() < len(randoms):
            _set_random_state(*randoms[dist.get_rank()])
        return len(randoms)

    def _begin_afresh(self) -> None:
        if not self._has_begun:
            if from_first_rank(list_checkpoints(self.store.folder)):
                message = f"{self._run.folder.path} holds checkpoints"
                hint = "call restore() first, or choose another folder"
                raise LauncherError.of("folder-taken", message, hint=hint)
            self._begin(0)

    def _begin(self, step: int) -> None:
        on_first_rank(partial(remove_partial_checkpoints, self.store.folder))
        self._run.begin(step)
        self._has_begun = True


def _state_of(model: Any, accelerator: ShardingAccelerator) -> ModelState:
    """All of it, since a loop may change a frozen weight by hand."""
    aliases = {name: first for name, first in accelerator.trained.items() if name != first}
    return ModelState(model, set(accelerator.saved_names) - aliases.keys(), aliases)


def _write_the_rest(content: bytes, folder: Path) -> None:
    folder.mkdir()
    (folder / _REST).write_bytes(content)


def _random_state() -> tuple[Any, ...]:
    on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), on_gpu


def _set_random_state(python: Any, numpy: Any, cpu: Any, gpu: Any) -> None:
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(cpu)
    if gpu is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(gpu)
