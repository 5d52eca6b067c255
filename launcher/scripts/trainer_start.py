"""Where a call of `Trainer.train` starts, and what must make way for it in its `output_dir`."""

import os
import shutil
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from launcher.checkpoint.manager import ResumePoint
from launcher.diagnostics import Diagnostic, note
from launcher.distributed.utils import broadcast_object, is_rank0, run_on_rank0
from launcher.runs.checkpoints import remove_partial_checkpoints, settle_replacements
from launcher.runs.folder import RunFolder
from launcher.scripts.earlier_run import EarlierRun
from launcher.scripts.job import Job, another_model_or_data, model_source
from launcher.scripts.session import Session
from launcher.scripts.trainer_checkpoints import TrainerCheckpoint, list_trainer_checkpoints
from launcher.scripts.trainer_job import job_of, saved_job
from launcher.scripts.trainer_resuming import Batch, caveats, choose, keep_the_batch, unless_named


@dataclass(frozen=True)
class Start:
    choice: ResumePoint
    earlier: EarlierRun
    stage: int  # how often the script has trained in this folder before
    job: Job
    batch: Batch
    checkpoint: TrainerCheckpoint | None = None
    saved_job: Job = field(default_factory=dict)  # the checkpoint's
    branch: str | None = None  # the checkpoint that the script named, as recorded so far
    origin: str | None = None  # the one that it names now
    is_another_run: bool = False  # than the one that the folder holds

    def facts(self, args: Any) -> dict[str, Any]:
        """What each manifest says of the run."""
        batch, rate = asdict(self.batch), args.learning_rate
        return {"stage": self.stage, "batch": batch, "learning_rate": rate, "job": self.job}

    def clear_the_way(self) -> None:
        """Call it on rank 0 once nothing more can be refused."""
        output_dir = self.earlier.output_dir
        for damaged in self.choice.damaged:
            damaged.set_aside()
        remove_partial_checkpoints(output_dir, "checkpoint")
        for each in list_trainer_checkpoints(output_dir):
            if each.is_unfinished:
                shutil.rmtree(each.path)
        listed = list_trainer_checkpoints(output_dir)
        if self.is_another_run:
            self.earlier.set_aside([each.path for each in listed])
        elif self.checkpoint and self.stage == 0:
            step = self.checkpoint.state()["global_step"]
            # A resume passes over saves of the weights alone, and then makes them again.
            later = (each for each in listed if self.origin or not each.is_weights_only)
            self.earlier.set_aside_after(step, [each.path for each in later if each.step > step])


def find_start(session: Session, trainer: Any, named: Any, folder: RunFolder, stage: int) -> Start:
    """Refuses a resume that would go wrong, and tells of any other. Call it on every rank.

    `named` is the script's own `resume_from_checkpoint`.
    """
    output_dir = Path(trainer.args.output_dir)
    run_on_rank0(partial(settle_replacements, output_dir, TrainerCheckpoint))
    record = broadcast_object(folder.record() or {})
    origin = os.path.realpath(named) if isinstance(named, str | os.PathLike) else None
    resumes = session.resumes and stage == 0
    choice = ResumePoint()
    if resumes and (not named or origin == record.get("branched_from", ...)):
        choice = choose(output_dir, None, record, stage)  # a repeated command continues its branch
    is_named = bool(named) and not choice.checkpoint
    if is_named:
        choice = choose(output_dir, named, record, stage)

    output_dir = output_dir.resolve()
    job = broadcast_object(job_of(trainer, output_dir) if is_rank0() else {})
    batch = Batch.of(trainer.args, trainer.accelerator.settings.data_ranks)
    earlier = EarlierRun(output_dir, folder, model_source(trainer.model), session.started)
    start = Start(choice, earlier, stage, _with(job, batch), batch, origin=origin)
    # A resume that finds no checkpoint here only takes the steps again that a failure has lost.
    has_a_result = broadcast_object(bool(earlier.model_files()))
    is_a_retry = resumes and record.get("status") not in (None, "succeeded") and not has_a_result
    if choice.checkpoint is None:
        if resumes:
            session.tell((note("resume", "there is no checkpoint yet, so the run starts afresh"),))
        return replace(start, is_another_run=stage == 0 and not is_a_retry)

    checkpoint = TrainerCheckpoint(choice.checkpoint.path)
    start, said = _going_on_from(checkpoint, start, trainer, is_named=is_named)
    session.tell((*choice.remarks, note("resume", f"continuing from {checkpoint.path}"), *said))
    branch = record.get("branched_from")
    is_from_elsewhere = checkpoint.path.parent.resolve() != output_dir
    has_checkpoints = broadcast_object(bool(list_trainer_checkpoints(output_dir)))
    is_another_run = stage == 0 and is_from_elsewhere and (has_checkpoints or not is_a_retry)
    return replace(start, branch=None if is_another_run else branch, is_another_run=is_another_run)


def _going_on_from(
    checkpoint: TrainerCheckpoint, start: Start, trainer: Any, *, is_named: bool
) -> tuple[Start, list[Diagnostic]]:
    then, now = broadcast_object(saved_job(checkpoint) if is_rank0() else {}), dict(start.job)
    if start.earlier.model_source == checkpoint.path.resolve():
        now.pop("model", None)
    if "model" in then and "model" not in now:  # it is loaded from the run, which keeps its start
        now["model"] = then["model"]
    said = []
    if found := another_model_or_data(checkpoint.path, then, now):
        said.append(unless_named(found, is_named))
    batch, remarks = keep_the_batch(checkpoint, trainer.args, start.batch, is_named=is_named)
    start = replace(
        start, checkpoint=checkpoint, saved_job=then, job=_with(now, batch), batch=batch
    )
    return start, [*said, *remarks, *caveats(trainer, checkpoint)]


def _with(job: Job, batch: Batch) -> Job:
    return job | {"arguments": job["arguments"] | {"the global batch": batch.rows}}
