"""`Trainer.train` under supervision: the callbacks that stop, save and record it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from transformers import TrainerCallback
from transformers import trainer as trainer_module
from transformers.trainer_utils import has_length

from launcher.checkpoint.manager import CheckpointManager, naming_the_cause
from launcher.checkpoint.shard_files import WatchedWriter
from launcher.config.options import local_path
from launcher.diagnostics import LauncherError
from launcher.distributed.utils import all_gather_numbers, io_group, is_rank0, run_on_rank0
from launcher.runs.checkpoints import DESCRIPTION
from launcher.scripts import trainer_resume as resume
from launcher.scripts import trainer_state
from launcher.scripts.job import require_the_same_job
from launcher.scripts.model_description import write_description
from launcher.scripts.runner import ScriptContext
from launcher.scripts.supervision import Health, Supervision
from launcher.scripts.trainer_checkpoints import TrainerCheckpoint, trainer_storage
from launcher.scripts.trainer_resume import Start
from launcher.scripts.trainer_state import syncs_its_reference
from launcher.session import RunSession


class UnsavedEnd(TrainerCallback):
    """Lets a stop signal wait until the script has saved its model, or until it evaluates.

    An evaluation may outlast the grace period. There the ranks are in step, and so they call
    `save_and_stop` with the signal's number.
    """

    def __init__(
        self, context: ScriptContext, trainer: Any, save_and_stop: Callable[[int], None]
    ) -> None:
        self._context, self._save_and_stop = context, save_and_stop
        trainer.add_callback(self)
        trainer.save_model = partial(self._save_model, trainer.save_model)

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        (signals,) = all_gather_numbers(self._context.interruptions.signal)
        if any(signals):
            self._save_and_stop(int(max(signals)))

    def _save_model(self, original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        # Only rank 0 knows that the files are written, and its end is the end of all ranks.
        if is_rank0() and not kwargs.get("_internal_call"):
            self._context.hold_signals(is_unsaved=False)


def train_supervised(
    context: ScriptContext, trainer: Any, train: Callable[..., Any], given: dict[str, Any]
) -> Any:
    """Calls Trainer's own `train` with the script's arguments, from the checkpoint that we find."""
    trainer.remove_callback(UnsavedEnd)
    named, ignore_keys = given.get("resume_from_checkpoint"), given.get("ignore_keys_for_eval")
    session, stage = context.run_in(local_path(trainer.args.output_dir, "a script's output_dir"))
    resume.refuse_what_cannot_resume(trainer, resumes_there_again=context.resumes and stage > 0)
    if problem := session.unshared():
        if context.resumes or context.save_minutes:
            raise LauncherError(problem)
        hint = "so a stop signal will not save, and checkpoints get no checksums"
        context.report((replace(problem, severity="warning", hint=hint),))
        health = Health(trainer.accelerator.scaler)
        if named:
            health.go_on_from({})
        with _calling(trainer, HealthCallback(health)), health.counting_overflows():
            return train(**given)

    start = resume.find_start(context, trainer, named, session.folder, stage)
    callback = CheckpointCallback(context, session, trainer, start, ignore_keys)
    path = str(start.checkpoint.path) if start.checkpoint else None
    with callback.supervising():
        result = train(**given | {"resume_from_checkpoint": path})
        context.hold_signals(is_unsaved=not callback.has_saved_the_result)
    if not callback.has_saved_the_result:
        UnsavedEnd(context, trainer, callback.stop_after_training)
    return result


@contextmanager
def _calling(trainer: Any, callback: TrainerCallback) -> Iterator[None]:
    trainer.add_callback(callback)
    try:
        yield
    finally:
        trainer.remove_callback(callback)


class HealthCallback(TrainerCallback):
    """Ends a run that has gone wrong, before Trainer saves it and prunes the good checkpoints."""

    def __init__(self, health: Health) -> None:
        self._health = health

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self._health.check(model, state.global_step)

    def on_train_end(
        self, args: Any, state: Any, control: Any, model: Any = None, **_: Any
    ) -> None:
        self._health.check_the_end(model, state.global_step)


class CheckpointCallback(TrainerCallback):
    """Stops, saves and records the run. It is the last callback, so it seals what others save."""

    run: Supervision

    def __init__(
        self, context: ScriptContext, session: RunSession, trainer: Any, start: Start, ignored: Any
    ) -> None:
        self.context, self.session, self.trainer, self.start = context, session, trainer, start
        self._ignore_keys = ignored  # the outputs that an evaluation leaves out
        self._storage = trainer_storage(Path(trainer.args.output_dir))
        self._facts = start.facts(trainer.args)
        self._saved_step = 0
        self._is_due = False  # whether the next save is one that a resume will need
        self._has_ended = self._is_evaluating = self._owes_an_evaluation = False

    @property
    def has_saved_the_result(self) -> bool:
        state = self.trainer.state
        is_the_best = self.trainer.args.load_best_model_at_end and state.best_model_checkpoint
        return bool(is_the_best or self._has_ended or self._saved_step == state.global_step)

    @contextmanager
    def supervising(self) -> Iterator[None]:
        trainer = self.trainer
        self.run = Supervision(self.session, trainer.accelerator)
        wrappers: dict[str, Callable[..., Any]] = {
            "_init_training_state": self._find_the_place,
            "_load_optimizer_and_scheduler": self._load_optimizer,
            "_run_epoch": self._run_epoch,
            "_save_checkpoint": self._save,
        }
        with ExitStack() as stack:
            stack.enter_context(_calling(trainer, HealthCallback(self.run.health)))
            stack.enter_context(_calling(trainer, self))
            stack.enter_context(self.run.running())
            for name, wrapper in wrappers.items():
                wrapped = partial(wrapper, getattr(trainer, name))
                stack.enter_context(patch.object(trainer, name, wrapped))
            # With a limit of 1, Trainer would end by deleting all but the best, the last one too.
            stack.enter_context(patch.object(trainer_module, "sort_checkpoints", return_value=[]))
            yield

    def _find_the_place(self, original: Any, *args: Any, **kwargs: Any) -> tuple[int, int]:
        place, trainer = original(*args, **kwargs), self.trainer
        is_a_stream = not has_length(trainer.train_dataset) and trainer.train_dataset is not None
        if self.start.checkpoint and is_a_stream and not trainer.args.ignore_data_skip:
            return resume.place_in_a_stream(self.start.checkpoint, trainer.args)
        return place

    def _load_optimizer(self, original: Any, checkpoint: Any) -> None:
        start = self.start
        if start.checkpoint and start.checkpoint.has_an_optimizer:
            resume.load_with_new_values(
                self.trainer, start.saved_job, start.job, original, checkpoint
            )
        else:
            original(checkpoint)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        start, checkpoint = self.start, self.start.checkpoint
        if checkpoint:
            self._restore_the_rest(checkpoint, state)
        run_on_rank0(start.clear_the_way)
        facts = {"last_step": state.max_steps, "batch": self._facts["batch"]}
        facts["learning_rate"] = self.trainer.args.learning_rate
        self.run.begin(state.global_step, **facts, branched_from=start.branch)
        if checkpoint and checkpoint.facts().get("owes_an_evaluation"):
            self._evaluate_again(checkpoint, state)

    def _restore_the_rest(self, checkpoint: TrainerCheckpoint, state: Any) -> None:
        has_run_out = resume.restore_early_stopping(
            self.trainer.callback_handler.callbacks, checkpoint
        )
        self._has_ended = has_run_out or state.global_step >= state.max_steps
        if self._has_ended:
            then, now = self.start.saved_job, self.start.job
            self.context.report(tuple(require_the_same_job(then, now, state.global_step)))
        self.run.health.go_on_from(checkpoint.facts())
        resume.find_the_best_beside(checkpoint, state)
        if syncs_its_reference(self.trainer):
            trainer_state.restore_reference(self.trainer, checkpoint.path)

    def _evaluate_again(self, checkpoint: TrainerCheckpoint, state: Any) -> None:
        """Repeats an evaluation that a stop cut short, for the best model and early stopping."""
        trainer = self.trainer
        metrics = trainer._evaluate(None, self._ignore_keys)
        is_the_best = trainer._determine_best_metric(metrics=metrics, trial=None)
        if is_the_best and state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(checkpoint.path)
        self._has_ended |= trainer.control.should_training_stop

    def _run_epoch(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """Runs an epoch unless the run has ended, when Trainer would take one more step."""
        if self._has_ended:
            self.trainer.control.should_training_stop = True
        else:
            original(*args, **kwargs)
            self._is_evaluating = False

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._is_evaluating = False

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self.run.watchdog.beat()

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        if syncs_its_reference(self.trainer):
            trainer_state.drop_gathered_reference(self.trainer)

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if not self._is_evaluating:  # as at the start, when there is nothing new to save
            self.run.watchdog.beat()
        elif self.run.has_waited_too_long():
            self._owes_an_evaluation = True
            self._save_and_stop()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_due = self.run.after_step()
        if self.run.health.was_skipped:
            self.run.log(state.global_step, {})
        if self._is_due and state.epoch % 1:  # else after the epoch's own evaluation
            self._ask_for_a_save(args, control)
        self._is_evaluating = control.should_evaluate

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The end is saved so that a resume does not train a finished run again.
        is_unsaved_end = control.should_training_stop and self._saved_step != state.global_step
        self._is_due |= is_unsaved_end and self.context.resumes
        if self._is_due:
            self._ask_for_a_save(args, control)
        self._is_evaluating = control.should_evaluate

    def _ask_for_a_save(self, args: Any, control: Any) -> None:
        control.should_save = True
        if args.save_strategy == "best":  # where the evaluation would decide
            control.should_evaluate &= not self.run.signal

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "train_runtime" not in logs:
            self.run.log(state.global_step, logs)

    def stop_after_training(self, signal: int) -> None:
        """Saves the last step, which `train` did not, and exits."""
        with self.supervising():
            self.run.signal, self.run.health.has_updated = signal, True
            self.run.watchdog.beat()
            self._save_and_stop()

    def _save_and_stop(self) -> None:
        trainer = self.trainer
        self._is_due = trainer.control.should_save = True
        trainer._save_checkpoint(trainer.model_wrapped, None)
        trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)

    def _save(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """Saves a checkpoint without Trainer's pruning. Ours waits until the new one is sealed."""
        trainer = self.trainer
        is_the_end = trainer.control.should_training_stop and self.context.resumes
        weights_only = trainer.args.save_only_model and not (self._is_due or is_the_end)
        self._is_evaluating = False
        self.run.write_row()
        run_on_rank0(self._current().begin)
        writer = partial(WatchedWriter, watchdog=self.run.watchdog)
        with (
            self.run.watchdog.io_in_progress(),
            naming_the_cause(self._current()),
            patch.object(dcp, "FileSystemWriter", writer),
            patch.object(trainer_module, "rotate_checkpoints", lambda *_, **__: None),
            patch.object(trainer.args, "save_only_model", weights_only),
        ):
            original(*args, **kwargs)
            if syncs_its_reference(trainer) and not weights_only:
                trainer_state.save_reference(trainer, self._current().path)
            if is_rank0():
                self._describe_the_model(self._current().path)
            dist.barrier(io_group())  # a callback on rank 0 may copy or upload it next
        if not trainer.control.should_save:  # a script's own call, with no `on_save` to come
            self._seal()

    def _describe_the_model(self, checkpoint: Path) -> None:
        """Adds what `launcher export` needs, of which Trainer saves nothing beside shards."""
        trainer, folder = self.trainer, checkpoint / DESCRIPTION
        write_description(trainer.accelerator.unwrap_model(trainer.model), folder)
        if trainer.processing_class is not None and not any(checkpoint.glob("*.safetensors")):
            trainer.processing_class.save_pretrained(folder)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._seal()
        self._is_due = False
        self.run.exit_if_stopped(state.global_step)

    def _seal(self) -> None:
        current = self._current()
        self._saved_step = current.step
        with self.run.watchdog.io_in_progress():
            files = current.own_files()
            facts = self._facts | {
                "has_updated": self.run.health.has_updated,
                "owes_an_evaluation": self._owes_an_evaluation,
                "weights_only": any(current.lacks()),
            }
            CheckpointManager(self._storage, self.run.watchdog).commit(current, files, facts)
            run_on_rank0(partial(self._take_the_lead, current))
        self.session.record_save(current.step)

    def _take_the_lead(self, current: TrainerCheckpoint) -> None:
        """Marks higher steps, which an earlier call of `train` has left, as none to resume from."""
        higher = [each.path.name for each in self._storage.list() if each.step > current.step]
        branch = self.start.origin or self.start.branch
        self.session.record(superseded_checkpoints=higher, branched_from=branch)
        limit, best = self.trainer.args.save_total_limit, self.trainer.state.best_model_checkpoint
        self._storage.prune(current, limit, best)

    def _current(self) -> TrainerCheckpoint:
        return self._storage.at(self.trainer.state.global_step)
