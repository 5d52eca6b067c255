"""Taking a run folder for one run, and refusing to start where something would be lost."""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from launcher import terminal
from launcher.checkpoint.manager import START_OVER, ResumeCheck, ResumePoint, latest_valid
from launcher.config.recipe_rules import run_of
from launcher.diagnostics import Diagnostic, LauncherError, error, note
from launcher.distributed.device import Placement
from launcher.distributed.utils import all_gather_object, broadcast_object, is_rank0, run_on_rank0
from launcher.runs.checkpoints import Checkpoint, list_checkpoints, remove_partial_checkpoints
from launcher.runs.files import check_replaceable
from launcher.runs.folder import RunFolder
from launcher.runs.record import Attempt
from launcher.session import open_record, recording_failure, resume_note


@dataclass(frozen=True)
class Intent:
    """What to do with a run that the folder already holds."""

    resume: bool = False
    overwrite: bool = False
    checkpoint: str | None = None  # to go on from, in place of the newest
    inputs: Sequence[tuple[str, str]] = ()  # paths that must survive, each with its option
    writes_samples: bool = False
    trains_differently: bool = False  # whether it would train otherwise than the folder's run did


@dataclass(frozen=True)
class Claim:
    checkpoint: Checkpoint | None  # to start from
    origin: str | None  # the checkpoint that this line of training branched from
    begin: Callable[[], None]  # until all ranks call it, the run being continued is untouched


@contextmanager
def claim_folder(
    folder: RunFolder,
    intent: Intent,
    placement: Placement,
    objections: ResumeCheck,
    **facts: Any,
) -> Iterator[Claim]:
    """Call on every rank. `facts` go into run.json."""
    if broadcast_object(_is_a_restart(folder)):
        intent = replace(intent, resume=True, overwrite=False)
    with ExitStack() as stack:
        run_on_rank0(lambda: stack.enter_context(folder.locked()))
        run_on_rank0(lambda: check_folder_is_free(folder, intent))
        if refusal := unshared(folder):
            raise LauncherError(refusal)
        choice = (
            choose_start(folder, intent, placement, objections, facts)
            if intent.resume
            else ResumePoint()
        )
        origin = broadcast_object(_origin(folder, intent))
        terminal.report(choice.remarks if is_rank0() else ())

        def start() -> None:
            _make_way(folder, intent, choice)
            own = {
                "branched_from": origin,
                "has_samples": intent.writes_samples or folder.has_samples,
            }
            open_record(folder, placement, facts | own)
            is_own = choice.checkpoint is None or _is_in(folder, choice.checkpoint)
            history = folder if is_own or not origin else RunFolder(run_of(origin))
            folder.keep_history(choice.checkpoint.step if choice.checkpoint else 0, of=history)

        @cache
        def begin() -> None:
            run_on_rank0(start)
            stack.enter_context(recording_failure(folder))

        if not broadcast_object(intent.resume and folder.holds_results()):
            begin()  # so that a failure to load is recorded too
        yield Claim(choice.checkpoint, origin, begin)


def _make_way(folder: RunFolder, intent: Intent, choice: ResumePoint) -> None:
    for damaged in choice.damaged:
        damaged.set_aside()
    if choice.checkpoint and choice.branches:
        aside = folder.set_aside_after(step := choice.checkpoint.step)
        terminal.report([note("branch", f"what came after step {step} is now in {aside}")])
    if not intent.resume:
        folder.clear()
    remove_partial_checkpoints(folder.checkpoints)


def choose_start(
    folder: RunFolder,
    intent: Intent,
    placement: Placement,
    objections: ResumeCheck,
    facts: Mapping[str, Any],
) -> ResumePoint:
    """What a resume does, and says. Nothing is changed."""
    origin, candidates = _origin(folder, intent), list_checkpoints(folder.checkpoints)
    goes_back = _goes_back(folder, intent)
    if origin and (goes_back or not candidates):
        candidates = [Checkpoint(Path(origin))]
    choice = latest_valid(candidates, objections)
    earlier = RunFolder(run_of(origin)) if origin and goes_back else folder
    said = resume_note(earlier, choice.checkpoint, {"settings": placement.requested, **facts})
    return replace(
        choice, remarks=(*choice.remarks, said), branches=goes_back and folder.holds_results()
    )


def _origin(folder: RunFolder, intent: Intent) -> str | None:
    """The checkpoint that the folder's line of training branched from, or is to."""
    if intent.checkpoint:
        return os.path.realpath(intent.checkpoint)
    return (folder.record() or {}).get("branched_from") if intent.resume else None


def _goes_back(folder: RunFolder, intent: Intent) -> bool:
    """False when the same command is repeated, which continues the branch."""
    is_a_new_origin = _origin(folder, intent) != (folder.record() or {}).get("branched_from")
    return bool(intent.checkpoint) and (is_a_new_origin or intent.trains_differently)


def _is_in(folder: RunFolder, checkpoint: Checkpoint) -> bool:
    return checkpoint.path.resolve().parent == folder.checkpoints.resolve()


def check_folder_is_free(folder: RunFolder, intent: Intent) -> None:
    for key, name in intent.inputs:
        path = Path(name).resolve()
        replaced = (
            folder.model,
            folder.checkpoints,
            folder.metrics_path,
            *[folder.path / "branches"] * intent.overwrite,
        )
        is_the_run = key == "model" and path == folder.path.resolve() and folder.record()
        if is_the_run or any(path.is_relative_to(each.resolve()) for each in replaced):
            message = f"the {key} lies in {folder.path}, where this run would replace it"
            raise LauncherError.of("folder-taken", message, hint="choose another --output_dir")
    check_replaceable(folder.model)
    if intent.writes_samples and folder.samples_path.exists() and not folder.has_samples:
        message = f"eval_samples would write to {folder.samples_path}, which we did not make"
        raise LauncherError.of("folder-taken", message, hint="move it")
    is_anothers = intent.checkpoint and not _is_in(folder, Checkpoint(Path(intent.checkpoint)))
    if is_anothers and _goes_back(folder, intent) and folder.holds_results():
        message = f"{folder.path} holds another run than that of {intent.checkpoint}"
        raise LauncherError.of("folder-taken", message, hint="choose another --output_dir")
    if intent.overwrite and folder.record():
        return
    has_one_to_resume = intent.resume and list_checkpoints(folder.checkpoints)
    if folder.record() is None and folder.holds_results() and not has_one_to_resume:
        message = f"{folder.path} holds a model, checkpoints or metrics that we did not write"
        raise LauncherError.of("folder-taken", message, hint="choose another --output_dir")
    if intent.resume and folder.model.exists() and not list_checkpoints(folder.checkpoints):
        message = f"the run in {folder.path} is finished, and kept no checkpoint to continue from"
        raise LauncherError.of("folder-taken", message, hint=START_OVER)
    if folder.holds_results() and not intent.resume:
        hint = f"pass --resume to continue it, or {START_OVER}"
        raise LauncherError.of("folder-taken", f"{folder.path} holds another run", hint=hint)


def _is_a_restart(folder: RunFolder) -> bool:
    """Of this very run: torchrun also restarts ranks that have refused another run's folder."""
    launch_id, restart = Attempt.of_this_rank()
    return restart > 0 and (folder.record() or {}).get("launch_id") == launch_id


def unshared(folder: RunFolder) -> Diagnostic | None:
    """Call on every rank."""
    probe = folder.path / f".probe-{broadcast_object(uuid.uuid4().hex)}"
    run_on_rank0(probe.touch)
    # Listing the folder makes a network file system look again.
    seen = all_gather_object(folder.path.is_dir() and probe in list(folder.path.iterdir()))
    run_on_rank0(probe.unlink)
    if all(seen):
        return None
    message = f"rank {seen.index(False)} does not see rank 0's run folder, {folder.path}"
    hint = "give an --output_dir on a file system that all machines share"
    return error("folder-not-shared", message, hint=hint)
