"""Taking a run folder for one run, and keeping its record true."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any

import psutil
import torch.distributed as dist

from launcher.checkpoint.choosing import (
    check_folder_is_free,
    newest_sound_checkpoint,
    report_resume,
)
from launcher.diagnostics import LauncherError, VerificationError
from launcher.fsdp.ranks import from_every_rank, from_first_rank, is_first_rank
from launcher.runs.checkpoints import Checkpoint, remove_partial_checkpoints
from launcher.runs.folder import RunFolder
from launcher.train.preparation import Job

_LIBRARIES = ("fsdp-launcher", "torch", "accelerate", "transformers", "datasets")


@contextmanager
def claim_folder(job: Job, folder: RunFolder) -> Iterator[Checkpoint | None]:
    """Call on every rank. Yields the checkpoint to start from."""
    recipe = job.recipe
    if from_first_rank(_is_a_restart(folder)):
        recipe = replace(recipe, resume=True, overwrite_output_dir=False)
    with ExitStack() as stack:
        _on_first_rank(lambda: stack.enter_context(folder.locked()))
        _on_first_rank(lambda: check_folder_is_free(folder, recipe))
        _check_folder_is_shared(folder)
        checkpoint = newest_sound_checkpoint(job, folder) if recipe.resume else None
        _on_first_rank(lambda: _open_record(job, folder, checkpoint, resumes=recipe.resume))
        try:
            yield checkpoint
        except Exception as failure:
            if is_first_rank():
                _record_failure(folder, failure)
            raise


def _launch_id() -> str:
    """The same for every restart of one launcher's ranks."""
    launcher = psutil.Process(os.getppid())
    return f"{launcher.pid}@{launcher.create_time():.0f}"


def _is_a_restart(folder: RunFolder) -> bool:
    """Of this very run: torchrun also restarts ranks that have refused another run's folder."""
    restarted = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")) > 0
    return restarted and (folder.record() or {}).get("launch_id") == _launch_id()


def _on_first_rank(action: Callable[[], Any]) -> None:
    """The others wait, and share its refusal."""
    refusal = None
    if is_first_rank():
        try:
            action()
        except LauncherError as raised:
            refusal = raised
    if refusal := from_first_rank(refusal):
        raise refusal


def _check_folder_is_shared(folder: RunFolder) -> None:
    probe = folder.path / f".probe-{from_first_rank(uuid.uuid4().hex)}"
    _on_first_rank(probe.touch)
    # Listing the folder makes a network file system look again.
    seen = from_every_rank(folder.path.is_dir() and probe in list(folder.path.iterdir()))
    _on_first_rank(probe.unlink)
    if not all(seen):
        message = f"rank {seen.index(False)} does not see rank 0's run folder, {folder.path}"
        hint = "give an --output_dir on a file system that all machines share"
        raise LauncherError.of("folder-not-shared", message, hint=hint)


def _open_record(job: Job, folder: RunFolder, checkpoint: Checkpoint | None, resumes: bool) -> None:
    if resumes:
        report_resume(job, folder, checkpoint)
        remove_partial_checkpoints(folder.checkpoints)
    else:
        folder.clear()
    folder.update_record(
        status="running",
        failure=None,
        task=job.task,
        launch_id=_launch_id(),
        settings=job.placement.asked.to_json(),
        adapted=[asdict(each) for each in job.placement.adapted],
        device=job.placement.device,
        recipe=job.recipe.to_json(),
        observed=None,
        versions={name: version(name) for name in _LIBRARIES},
    )
    folder.drop_metrics_after(checkpoint.manifest()["position"]["step"] if checkpoint else 0)


def _record_failure(folder: RunFolder, failure: Exception) -> None:
    cause = str(failure) if isinstance(failure, LauncherError) else repr(failure)
    differences = failure.diagnostics if isinstance(failure, VerificationError) else ()
    try:
        folder.update_record(
            status="failed", failure=cause, differences=[each.to_json() for each in differences]
        )
    except OSError as unwritable:  # on a full disk, the first cause is the one to tell
        print(f"rank {dist.get_rank()} cannot update the record: {unwritable}")
