"""Deciding where a run starts, and refusing to start where something would be lost."""

from pathlib import Path

import torch.distributed as dist

from launcher import terminal
from launcher.config.recipe import Recipe
from launcher.diagnostics import LauncherError, error, note, warning
from launcher.fsdp.ranks import from_every_rank, from_first_rank, is_first_rank
from launcher.runs.checkpoints import Checkpoint, list_checkpoints
from launcher.runs.folder import RunFolder
from launcher.runs.saved import changes_since
from launcher.train.preparation import Job

_START_OVER = "choose another --output_dir, or pass --overwrite_output_dir to start over"


def newest_sound_checkpoint(job: Job, folder: RunFolder) -> Checkpoint | None:
    """Call on every rank: they share the work of the checksums."""
    damaged = {}
    for checkpoint in from_first_rank(list_checkpoints(folder.checkpoints)):
        shares = from_every_rank(checkpoint.damage(dist.get_rank(), dist.get_world_size()))
        if damage := next(filter(None, shares), None):
            damaged[checkpoint] = f"{checkpoint.path.name} is damaged: {damage}"
            continue
        _check_same_job(job, checkpoint)
        if is_first_rank():
            for passed_over, message in damaged.items():
                passed_over.set_aside()
                terminal.report([warning("damaged-checkpoint", f"{message}; passing over it")])
        return checkpoint
    if damaged:
        message = f"no checkpoint in {folder.checkpoints} is sound: {'; '.join(damaged.values())}"
        raise LauncherError.of("damaged-checkpoint", message, hint=_START_OVER)
    return None


def _check_same_job(job: Job, checkpoint: Checkpoint) -> None:
    saved, now = checkpoint.manifest()["identity"], job.identity()
    refusals = [
        error(
            "other-job",
            f"{checkpoint.path} was trained on other data, or on data tokenized another way"
            if key == "data"
            else f"{checkpoint.path} has another {key}: {saved[key]}, not {now[key]}",
            hint=_START_OVER,
        )
        for key in now
        if saved[key] != now[key]
    ]
    step, wanted = checkpoint.manifest()["position"]["step"], job.recipe.max_steps
    if wanted and wanted < step:
        message = f"max_steps is {wanted}, and the run is already at step {step}"
        refusals.append(error("bad-value", message, hint="it counts from the run's start"))
    if refusals:
        raise LauncherError(*refusals)


def report_resume(job: Job, folder: RunFolder, checkpoint: Checkpoint | None) -> None:
    record = folder.record() or {}
    if checkpoint is None:
        terminal.report([note("resume", "there is no checkpoint yet, so the run starts afresh")])
        return
    changes = [
        *changes_since(record.get("settings", {}), job.placement.asked),
        *changes_since(record.get("recipe", {}), job.recipe),
    ]
    changed = "".join(f"\n  {change}" for change in changes)
    terminal.report([note("resume", f"continuing from {checkpoint.path}{changed}")])


def check_folder_is_free(folder: RunFolder, recipe: Recipe) -> None:
    for key, name in recipe.inputs().items():
        path = Path(name).resolve()
        if any(path.is_relative_to(each.resolve()) for each in (folder.model, folder.checkpoints)):
            message = f"the {key} lies in {folder.path}, where this run would replace it"
            raise LauncherError.of("folder-taken", message, hint="choose another --output_dir")
    if recipe.overwrite_output_dir and folder.record():
        return
    if folder.record() is None and folder.holds_results():
        message = f"{folder.path} holds a model, checkpoints or metrics that we did not write"
        raise LauncherError.of("folder-taken", message, hint="choose another --output_dir")
    if recipe.resume and folder.model.exists() and not list_checkpoints(folder.checkpoints):
        message = f"the run in {folder.path} is finished, and kept no checkpoint to continue from"
        raise LauncherError.of("folder-taken", message, hint=_START_OVER)
    if folder.holds_results() and not recipe.resume:
        hint = f"pass --resume to continue it, or {_START_OVER}"
        raise LauncherError.of("folder-taken", f"{folder.path} holds another run", hint=hint)
