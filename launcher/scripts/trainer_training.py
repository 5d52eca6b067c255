"""`Trainer.train` under supervision: a callback that stops, seals and records."""

import os
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from transformers import TrainerCallback
from transformers import trainer as trainer_module

from launcher.checkpoint.choosing import Choice
from launcher.checkpoint.claiming import unshared
from launcher.checkpoint.recording import record
from launcher.checkpoint.store import Writer, naming_the_cause
from launcher.diagnostics import Diagnostic, LauncherError, note
from launcher.fsdp.ranks import from_first_rank, on_first_rank, patient_group
from launcher.runs.checkpoints import remove_partial_checkpoints
from launcher.scripts.session import Session
from launcher.scripts.supervision import Supervision
from launcher.scripts.trainer_checkpoints import TrainerCheckpoint, list_trainer_checkpoints, prune
from launcher.scripts.trainer_resuming import (
    Batch,
    caveats,
    choose,
    keep_the_batch,
    obstacles,
    restore_early_stopping,
)


def train_supervised(
    session: Session, trainer: Any, named: Any, train: Callable[[Any], Any]
) -> Any:
    """`train` takes the checkpoint to go on from. `named` is the script's own."""
    args, output_dir = trainer.args, Path(trainer.args.output_dir)
    folder, stage = session.run_in(output_dir)
    if problem := unshared(folder):
        if session.resumes:
            raise LauncherError(problem)
        hint = "so a stop signal will not save, and checkpoints are not sealed"
        session.tell((replace(problem, severity="warning", hint=hint),))
        return train(named)
    earlier = from_first_rank(folder.record() or {})
    origin = os.path.realpath(named) if isinstance(named, str | os.PathLike) else None
    resumes = session.resumes and stage == 0
    choice = Choice()
    if resumes and (not named or origin == earlier.get("branched_from", ...)):
        choice = choose(output_dir, None, earlier, stage)  # a repeated command continues its branch
    if named and not choice.checkpoint:
        choice = choose(output_dir, named, earlier, stage)
    start = TrainerCheckpoint(choice.checkpoint.path) if choice.checkpoint else None
    batch, said = Batch.of(args, trainer.accelerator.settings.data_ranks), list[Diagnostic]()
    if start:
        batch, said = keep_the_batch(start, args, batch)
        said = [note("resume", f"continuing from {start.path}"), *said, *caveats(trainer, start)]
    elif resumes:
        said = [note("resume", "there is no checkpoint yet, so the run starts afresh")]
    again = session.resumes and stage > 0
    session.tell((*choice.remarks, *said, *obstacles(trainer, trains_there_again=again)))

    supervision = Supervision(
        folder, trainer.accelerator, session.save_minutes, session.interruptions
    )
    facts = {"stage": stage, "batch": asdict(batch), "learning_rate": args.learning_rate}
    branch = earlier.get("branched_from") if start else None
    keeper = _Keeper(trainer, supervision, choice, facts, branch, origin or branch, session.resumes)
    trainer.add_callback(keeper)
    try:
        with (
            supervision.running(),
            patch.object(
                trainer, "_save_checkpoint", partial(keeper.save, trainer._save_checkpoint)
            ),
            patch.object(trainer, "_run_epoch", partial(keeper.run_epoch, trainer._run_epoch)),
        ):
            return train(start and str(start.path))
    finally:
        trainer.remove_callback(keeper)


@dataclass(eq=False)
class _Keeper(TrainerCallback):
    """It comes last, so it has the last word, and seals what other callbacks have saved."""

    trainer: Any
    run: Supervision
    choice: Choice
    facts: dict[str, Any]  # for each manifest
    branch: str | None  # the checkpoint that the script named, as recorded so far
    branch_once_saved: str | None
    saves_the_end: bool  # so that a resume does not train a finished run again

    def __post_init__(self) -> None:
        self._folder, self._is_due = Path(self.trainer.args.output_dir), False
        self._has_ended, self._saved_step = False, 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        on_first_rank(self._clear_the_way)
        if start := self.choice.checkpoint:
            callbacks = self.trainer.callback_handler.callbacks
            has_run_out = restore_early_stopping(callbacks, TrainerCheckpoint(start.path))
            self._has_ended = has_run_out or state.global_step >= state.max_steps
        facts = {"last_step": state.max_steps, "batch": self.facts["batch"]}
        self.run.begin(state.global_step, **facts, branched_from=self.branch)

    def _clear_the_way(self) -> None:
        for damaged in self.choice.damaged:
            damaged.set_aside()
        remove_partial_checkpoints(self._folder, "checkpoint")
        for unfinished in (c for c in list_trainer_checkpoints(self._folder) if c.is_unfinished):
            shutil.rmtree(unfinished.path)

    def run_epoch(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """From a checkpoint of its last step, Trainer would take one more."""
        if self._has_ended:
            self.trainer.control.should_training_stop = True
        else:
            original(*args, **kwargs)

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self.run.watch.beat()

    on_prediction_step = on_substep_end

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_due = self.run.after_step()
        if self._is_due and state.epoch % 1:  # else after the epoch's own evaluation
            self._ask_for_a_save(args, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_unsaved_end = control.should_training_stop and self._saved_step != state.global_step
        self._is_due |= is_unsaved_end and self.saves_the_end
        if self._is_due:
            self._ask_for_a_save(args, control)

    def _ask_for_a_save(self, args: Any, control: Any) -> None:
        control.should_save = True
        if args.save_strategy == "best":  # where the evaluation would decide
            control.should_evaluate &= not self.run.signal

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "train_runtime" not in logs:
            self.run.log(state.global_step, logs)

    def save(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """Without Trainer's pruning: ours waits until the new one is sealed."""
        arguments = self.trainer.args
        self.run.before_save()
        on_first_rank(self._current().begin)
        with (
            self.run.watch.at_the_disk(),
            naming_the_cause(self._current()),
            patch.object(dcp, "FileSystemWriter", partial(Writer, watch=self.run.watch)),
            patch.object(trainer_module, "rotate_checkpoints", lambda *_, **__: None),
            patch.object(
                arguments, "save_only_model", arguments.save_only_model and not self._is_due
            ),
        ):
            original(*args, **kwargs)
            dist.barrier(patient_group())  # a callback on rank 0 may copy or upload it next
        if not self.trainer.control.should_save:  # a script's own call, with no `on_save` to come
            self._seal()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._seal()
        self._is_due = False
        self.run.exit_if_stopped(state.global_step)

    def _seal(self) -> None:
        self._saved_step = self.trainer.state.global_step
        with self.run.watch.at_the_disk():
            self._current().seal(**self.facts)
            on_first_rank(self._take_the_lead)
        self.run.after_save(self._saved_step)

    def _take_the_lead(self) -> None:
        """Higher numbers are from an earlier start, and a resume must not go to them."""
        listed = list_trainer_checkpoints(self._folder)
        higher = [each.path.name for each in listed if each.step > self._current().step]
        record(self.run.folder, superseded_checkpoints=higher, branched_from=self.branch_once_saved)
        best = self.trainer.state.best_model_checkpoint
        prune(self._current(), self.trainer.args.save_total_limit, best)

    def _current(self) -> TrainerCheckpoint:
        return TrainerCheckpoint(self._folder / f"checkpoint-{self.trainer.state.global_step}")
