"""Where a run starts in its folder: afresh, from the newest checkpoint, or on a new branch."""

import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from launcher import terminal
from launcher.checkpoint.manager import START_OVER, ResumePoint, latest_valid
from launcher.config.recipe import Recipe
from launcher.config.recipe_rules import run_of
from launcher.diagnostics import Diagnostic, LauncherError, note
from launcher.distributed.utils import broadcast_object, is_rank0, run_on_rank0
from launcher.model.stored import StoredModel
from launcher.runs.checkpoints import Checkpoint
from launcher.runs.files import check_replaceable
from launcher.runs.folder import RunFolder
from launcher.runs.record import Attempt
from launcher.runs.saved import changes_since, record_from_here
from launcher.session import RunSession
from launcher.train.resume import resume_errors
from launcher.train.setup import PreparedRun


@dataclass(frozen=True)
class RunStart:
    """The checkpoint that a run starts from, if any, and what must make way in its folder."""

    resumes: bool = False  # else what an earlier run has left is cleared away
    resume_point: ResumePoint = ResumePoint()
    origin: str | None = None  # the checkpoint that this line of training branched from
    branches: bool = False  # whether what the folder holds after the checkpoint must move aside

    def begin(self, session: RunSession, run: PreparedRun) -> None:
        """Makes way in the folder and opens the record, unless that is done. Call on every rank."""
        if session.has_begun:
            return
        folder, checkpoint = run.folder, self.resume_point.checkpoint
        run_on_rank0(partial(self._make_way, folder))
        is_anothers = checkpoint and not _is_in(folder, checkpoint)
        session.begin(
            run.placement,
            step=checkpoint.step if checkpoint else 0,
            history=RunFolder(run_of(self.origin)) if self.origin and is_anothers else None,
            task=run.task,
            recipe=run.recipe,
            model_commit=run.identity()["model revision"],
            branched_from=self.origin,
            has_samples=bool(run.recipe.eval_samples) or folder.has_samples,
            best_step=None,
            best_eval_loss=None,
            stopped_early=False,
        )

    def _make_way(self, folder: RunFolder) -> None:
        for damaged in self.resume_point.damaged:
            damaged.set_aside()
        if self.branches and (checkpoint := self.resume_point.checkpoint):
            aside = folder.set_aside_after(step := checkpoint.step)
            terminal.report([note("branch", f"what came after step {step} is now in {aside}")])
        if not self.resumes:
            folder.clear()
        folder.storage.remove_unfinished()


def claim_folder(session: RunSession, run: PreparedRun) -> RunStart:
    """Finds the start, or refuses where something would be lost. Call it on every rank."""
    recipe, folder = run.recipe, run.folder
    if broadcast_object(_is_a_restart(folder)):
        recipe = replace(recipe, resume=True, overwrite_output_dir=False)
    run_on_rank0(lambda: check_folder_is_free(recipe, run.spec.stored))
    if refusal := session.unshared():
        raise LauncherError(refusal)
    start = broadcast_object(find_resume(run, recipe)) if recipe.resume else RunStart()
    if is_rank0():
        terminal.report(start.resume_point.remarks)
    if not broadcast_object(recipe.resume and folder.holds_results()):
        start.begin(session, run)  # nothing is at stake, so a failure to load is recorded too
    return start


def find_resume(run: PreparedRun, recipe: Recipe) -> RunStart:
    """Returns where a resume would start, with its notes and warnings. It changes nothing."""
    folder = run.folder
    origin, goes_back = _origin(folder, recipe), _goes_back(folder, recipe)
    candidates = folder.storage.list()
    if origin and (goes_back or not candidates):
        candidates = [Checkpoint(Path(origin))]
    point = latest_valid(candidates, partial(resume_errors, run))
    earlier = RunFolder(run_of(origin)) if origin and goes_back else folder
    point = replace(point, remarks=(*point.remarks, _resume_note(run, earlier, point.checkpoint)))
    return RunStart(True, point, origin, branches=goes_back and folder.holds_results())


def check_folder_is_free(recipe: Recipe, stored: StoredModel | None = None) -> None:
    """Refuses a run that would replace one of its own inputs, or anything of another run's."""
    folder, inputs = RunFolder(Path(recipe.output_dir)), list(recipe.inputs())
    if stored and stored.adapter:
        inputs.append(("adapter's model", stored.name))
    replaced = [folder.model, folder.checkpoints, folder.metrics_path]
    if recipe.overwrite_output_dir:
        replaced.append(folder.path / "branches")
    for key, name in inputs:
        path = Path(name).resolve()
        is_the_run = key == "model" and path == folder.path.resolve() and folder.record().exists
        if is_the_run or any(path.is_relative_to(each.resolve()) for each in replaced):
            raise _taken(f"the {key} lies in {folder.path}, where this run would replace it")
    check_replaceable(folder.model)
    if recipe.eval_samples and folder.samples_path.exists() and not folder.has_samples:
        message = f"eval_samples would write to {folder.samples_path}, which we did not make"
        raise _taken(message, "move it")
    named = recipe.resume_from_checkpoint
    is_anothers = named and not _is_in(folder, Checkpoint(Path(named)))
    if is_anothers and _goes_back(folder, recipe) and folder.holds_results():
        raise _taken(f"{folder.path} holds another run than that of {named}")
    if recipe.overwrite_output_dir and folder.record().exists:
        return
    has_one_to_resume = recipe.resume and folder.storage.list()
    if not folder.record().exists and folder.holds_results() and not has_one_to_resume:
        raise _taken(f"{folder.path} holds a model, checkpoints or metrics that we did not write")
    if recipe.resume and folder.model.exists() and not folder.storage.list():
        message = f"the run in {folder.path} is finished, and kept no checkpoint to continue from"
        raise _taken(message, START_OVER)
    if folder.holds_results() and not recipe.resume:
        hint = f"pass --resume to continue it, or {START_OVER}"
        raise _taken(f"{folder.path} holds another run", hint)


def _taken(message: str, hint: str = "choose another --output_dir") -> LauncherError:
    return LauncherError.of("folder-taken", message, hint=hint)


def _resume_note(run: PreparedRun, earlier: RunFolder, checkpoint: Checkpoint | None) -> Diagnostic:
    if checkpoint is None:
        return note("resume", "there is no checkpoint yet, so the run starts afresh")
    record = record_from_here(earlier)
    changes = changes_since(record.settings, run.placement.requested)
    changes += changes_since(record.recipe, run.recipe)
    return note("resume", f"continuing from {checkpoint.path}{changes}")


def _origin(folder: RunFolder, recipe: Recipe) -> str | None:
    """Returns the checkpoint that the folder's line of training branched from, or is to."""
    named = recipe.resume_from_checkpoint
    return os.path.realpath(named) if named else folder.record().branched_from


def _goes_back(folder: RunFolder, recipe: Recipe) -> bool:
    """Whether the run starts a new branch. Repeating a command continues the branch it began."""
    record = folder.record()
    trains_differently = any(
        recipe.given(key) and getattr(recipe, key) != record.recipe[key]["value"]
        for key, option in recipe.declarations.items()
        if option.affects_training and key in record.recipe
    )
    is_a_new_origin = _origin(folder, recipe) != record.branched_from
    return bool(recipe.resume_from_checkpoint) and (is_a_new_origin or trains_differently)


def _is_in(folder: RunFolder, checkpoint: Checkpoint) -> bool:
    return checkpoint.path.resolve().parent == folder.checkpoints.resolve()


def _is_a_restart(folder: RunFolder) -> bool:
    """Whether this very run is restarted. torchrun also restarts ranks that refused the folder."""
    launch_id, restart = Attempt.of_this_rank()
    return restart > 0 and folder.record().launch_id == launch_id
