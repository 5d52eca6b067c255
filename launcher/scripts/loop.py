"""Stops and checkpoints for a hand-written loop, on the store that `launcher train` uses."""

import io
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from launcher import terminal
from launcher.checkpoint.manager import CheckpointManager, identity_errors, latest_valid
from launcher.checkpoint.stateful import OptimizerState, unwrapped
from launcher.diagnostics import Diagnostic, LauncherError, note, warning
from launcher.distributed.utils import all_gather_object, broadcast_object, is_rank0, run_on_rank0
from launcher.parallel.accelerator import ShardingAccelerator
from launcher.runs.checkpoints import DESCRIPTION, Checkpoint
from launcher.scripts import job as jobs
from launcher.scripts import runner
from launcher.scripts.folder import EarlierRun, script_session
from launcher.scripts.job import JobDescription, plain
from launcher.scripts.model_description import write_description
from launcher.scripts.supervision import Supervision, whole_state

_REST = "rest.pt"
_HYPERPARAMETERS = ("lr", "betas", "eps", "momentum", "weight_decay")


@contextmanager
def supervised_loop(
    accelerator: ShardingAccelerator, output_dir: Path, keep: int, parts: dict[str, Any]
) -> Iterator["Resumable"]:
    context = runner.current
    with ExitStack() as stack:
        if context:
            session, stage = context.run_in(output_dir)
        else:
            session, stage = stack.enter_context(script_session(output_dir)), 0
        if problem := session.unshared():
            raise LauncherError(problem)
        run = Supervision(session, accelerator)
        source = jobs.model_source(accelerator.unwrap_model(parts["model"]))
        started = context.started if context else time.time()
        earlier = EarlierRun(output_dir.resolve(), session.folder, source, started)
        with run.running():
            loop = Resumable(accelerator, run, keep, parts, earlier, stage)
            with loop.manager:
                yield loop
            loop.check_the_end()
            if context:
                context.hold_signals(is_unsaved=not loop.has_saved_its_end)
        run.exit_if_stopped(loop.saved_step)


class Resumable:
    """The stops and checkpoints of a loop. Call its methods on every rank.

    Leaving its context after a stop signal N exits with 128 + N.
    """

    def __init__(
        self,
        accelerator: ShardingAccelerator,
        run: Supervision,
        keep: int,
        parts: dict[str, Any],
        earlier: EarlierRun,
        stage: int,
    ) -> None:
        model, self._optimizer = parts.pop("model"), unwrapped(parts.pop("optimizer"))
        self._model, self._earlier, self._stage = model, earlier, stage
        self._asked = [_hyperparameters(group) for group in self._optimizer.param_groups]
        self._job = broadcast_object(self._describe(accelerator) if is_rank0() else {})
        self._step: int | None = None  # the latest that the loop has named
        # From a restore until the next step: the checkpoint's job, and run.json as it was.
        self._untrained: tuple[JobDescription, dict[str, Any]] | None = None
        self._run, self._others, self._accelerator = run, parts, accelerator
        if accelerator.scaler:
            self._others["scaler"] = accelerator.scaler
        self._has_begun = self._is_due = False
        self.has_saved_its_end = True
        self.saved_step: int | None = None
        self._identity, self._session = {"list of parts": sorted(self._others)}, run.session
        self._storage = run.session.folder.storage
        self.manager = CheckpointManager(
            self._storage,
            run.watchdog,
            states={
                "model": whole_state(model, accelerator),  # a loop may change frozen weights
                "optimizer": OptimizerState(model, self._optimizer),
            },
            sharded=accelerator.settings.fsdp_state_dict_type == "SHARDED_STATE_DICT",
            keep=keep,
        )

    def restore(self) -> int:
        """Loads the newest valid checkpoint. Returns its step, or 0 if there has been none."""
        run_on_rank0(self._storage.settle_replacements)
        choice = latest_valid(self._storage.list(), self._objections)
        remarks, step = list(choice.remarks), 0
        if checkpoint := choice.checkpoint:
            self.manager.restore(checkpoint)
            manifest = checkpoint.manifest()
            ranks = self._restore_the_rest(checkpoint.path / DESCRIPTION / _REST)
            self._apply_new_values(manifest["hyperparameters"] or self._asked)
            step = self._step = self.saved_step = checkpoint.step
            self._run.health.go_on_from(manifest)
            self._untrained = manifest["job"], self._session.folder.record_json() or {}
            self._job = manifest["job"] | self._job
            remarks.append(note("resume", f"continuing from {checkpoint.path}"))
            if ranks != dist.get_world_size():
                message = f"it was saved on {ranks} ranks, so the global batch size may change"
                hint = "to keep it, adjust the loop's batch size or gradient accumulation"
                remarks.append(warning("batch-changed", message, hint=hint))
        terminal.report(remarks if is_rank0() else ())
        for damaged in choice.damaged:
            run_on_rank0(damaged.set_aside)
        self._begin(step)
        return step

    def should_stop(self) -> bool:
        """Whether a stop signal has come. Ask once a step; all ranks say yes at the same one."""
        self._begin_afresh()
        self._untrained = None
        if not self._accelerator.sync_gradients:
            self._run.watchdog.beat()
            return False
        self._run.health.check(self._model, None)
        self._is_due, self.has_saved_its_end = self._run.after_step(), False
        return bool(self._run.signal)

    def should_save(self) -> bool:
        """Whether `should_stop` has found a stop signal, or `--save_minutes` over."""
        return self._is_due and self._accelerator.sync_gradients

    def log(self, step: int, **metrics: float) -> None:
        self._reach(step)
        numbers = {
            name: torch.as_tensor(each, dtype=torch.float64).item()
            for name, each in metrics.items()
        }
        self._run.log(step, numbers)

    def save(self, step: int) -> None:
        """Saves a checkpoint, which replaces an earlier one of the same step."""
        self._reach(step)
        if self.saved_step is not None and step < self.saved_step:
            message = f"save({step}) follows step {self.saved_step}, where a resume would go on"
            hint = "count the steps of all epochs, from the one that restore() returns"
            raise LauncherError.of("cannot-work", message, hint=hint)
        self._require_the_same_job()
        self.manager.wait()
        self._run.health.check(self._model, step)
        if not self._accelerator.sync_gradients and is_rank0():
            message = f"step {step} has accumulated gradients, which no checkpoint holds"
            terminal.report([warning("not-restored", message, hint="save when they are synced")])
        rest = {name: part.state_dict() for name, part in self._others.items()}
        groups = [group | {"params": None} for group in self._optimizer.param_groups]
        torch.save((rest, groups, all_gather_object(_random_state())), frozen := io.BytesIO())
        self._run.write_row()
        facts = {"position": {"step": step}, "job": self._job, "hyperparameters": self._asked}
        facts |= {"identity": self._identity, "has_updated": self._run.health.has_updated}
        self.manager.save(step, facts, partial(self._write_the_rest, frozen.getvalue()))
        self.saved_step, self._is_due, self.has_saved_its_end = step, False, True
        self._session.record_save(step)

    def check_the_end(self) -> None:
        """Raises if the loop has ended with weights that are spoilt, or are another job's."""
        if self._has_begun and not self._run.signal and dist.is_initialized():
            self._require_the_same_job()
            self._run.health.check_the_end(self._model, self._step)

    def _describe(self, accelerator: ShardingAccelerator) -> JobDescription:
        job = jobs.describe(accelerator.unwrap_model(self._model), self._earlier.output_dir)
        precision = {"mixed_precision": accelerator.placement.requested.mixed_precision}
        return job | {"arguments": precision | self._asked[0]}

    def _objections(self, checkpoint: Checkpoint) -> Iterator[Diagnostic]:
        yield from identity_errors(self._identity, checkpoint)
        then = checkpoint.manifest()["job"]
        if found := jobs.another_model_or_data(checkpoint.path, then, self._job):
            yield found

    def _require_the_same_job(self) -> None:
        """Refuses new arguments if the loop takes no step. Only it knows which is its last."""
        if self._untrained is None:
            return
        (then, earlier_record), self._untrained = self._untrained, None
        try:
            remarks = jobs.require_the_same_job(then, self._job, self.saved_step or 0)
        except LauncherError:
            self._session.record(**earlier_record)
            raise
        terminal.report(remarks if is_rank0() else ())

    def _apply_new_values(self, then: list[dict[str, Any]]) -> None:
        """Applies the script's hyperparameters, since the restored groups hold the checkpoint's."""
        for group, before, now in zip(self._optimizer.param_groups, then, self._asked, strict=True):
            for key in sorted(before.keys() & now.keys()):
                if before[key] == now[key]:
                    continue
                is_scheduled = key == "lr" and "initial_lr" in group
                if is_scheduled or plain(group[key]) != before[key]:
                    message = f"{key}: the checkpoint's schedule began at {before[key]}"
                    hint = "keep the earlier value, and change the schedule after restore()"
                    raise LauncherError.of("other-job", f"{message}, not {now[key]}", hint=hint)
                group[key] = tuple(now[key]) if isinstance(now[key], list) else now[key]

    def _write_the_rest(self, content: bytes, folder: Path) -> None:
        write_description(self._accelerator.unwrap_model(self._model), folder)
        (folder / _REST).write_bytes(content)

    def _restore_the_rest(self, path: Path) -> int:
        """Restores all but weights and moments, and returns the number of ranks that saved it."""
        rest, groups, randoms = torch.load(path, "cpu", weights_only=False)
        for name, part in self._others.items():
            part.load_state_dict(rest[name])
        for group, then in zip(self._optimizer.param_groups, groups, strict=True):
            group |= then | {"params": group["params"]}
        if dist.get_rank() < len(randoms):
            _set_random_state(*randoms[dist.get_rank()])
        return len(randoms)

    def _reach(self, step: int) -> None:
        self._begin_afresh()
        self._step = step
        if step != self.saved_step:
            self._untrained = None

    def _begin_afresh(self) -> None:
        if not self._has_begun:
            run_on_rank0(self._storage.settle_replacements)
            if broadcast_object(self._storage.list()):
                message = f"{self._session.folder.path} holds checkpoints"
                hint = "call restore() first, or choose another folder"
                raise LauncherError.of("folder-taken", message, hint=hint)
            self._begin(0)

    def _begin(self, step: int) -> None:
        run_on_rank0(self._storage.remove_unfinished)
        if self.saved_step is None and self._stage == 0:
            run_on_rank0(self._keep_a_finished_run)
        group = self._optimizer.param_groups[0]
        rate = group.get("initial_lr", group.get("lr"))
        self._run.begin(step, learning_rate=None if rate is None else float(rate))
        self._has_begun = True

    def _keep_a_finished_run(self) -> None:
        """Moves aside a finished run without checkpoints, whose metrics and model are results."""
        if self._session.folder.record().status == "succeeded":
            self._earlier.set_aside(checkpoints=[])


def _hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    """Returns a parameter group's hyperparameters as the script set them, before any schedule."""
    values = {key: group[key] for key in _HYPERPARAMETERS if key in group}
    if "initial_lr" in group:
        values["lr"] = group["initial_lr"]
    return plain(values)


def _random_state() -> tuple[Any, ...]:
    on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), on_gpu


def _set_random_state(python: Any, numpy: Any, cpu: Any, gpu: Any) -> None:
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(cpu)
    if gpu is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(gpu)
