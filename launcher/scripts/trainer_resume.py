"""Resuming a Trainer script: from which checkpoint, with which batch, and with which new values."""

import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch.optim.lr_scheduler import LambdaLR

from launcher.checkpoint.manager import ResumePoint, latest_valid
from launcher.diagnostics import Diagnostic, LauncherError, error, note, warning
from launcher.distributed.utils import broadcast_object, is_rank0, run_on_rank0
from launcher.runs.checkpoints import Checkpoint
from launcher.runs.folder import RunFolder
from launcher.runs.record import RunRecord
from launcher.scripts import job as jobs
from launcher.scripts.folder import EarlierRun
from launcher.scripts.job import JobDescription, plain
from launcher.scripts.runner import ScriptContext
from launcher.scripts.trainer_checkpoints import TrainerCheckpoint, trainer_storage
from launcher.scripts.trainer_state import REFERENCE, syncs_its_reference
from launcher.terminal import counted

# Trainer's and TRL's arguments that leave the trained weights as they are. The batch is compared as
# a whole, since other ranks split it otherwise.
_IDLE = re.compile(
    r"(dataloader|ddp|do|eval|fsdp|hub|log|logging|push_to_hub|save|torch|trackio|vllm|wandb)(_.*)?"
    r"|(activation|gradient)_(checkpointing|offloading).*|.*_(dir|full_eval|num_proc)"
    r"|per_device_.*|gradient_accumulation_steps|auto_find_batch_size|accelerator_config"
    r"|parallelism_config|deepspeed|local_rank|use_cpu|use_cache|debug|disable_tqdm|report_to"
    r"|run_name|project|include_.*|batch_eval_metrics|prediction_loss_only|skip_memory_metrics"
    r"|enable_jit_checkpoint|.*resume_from_checkpoint|restore_callback_states_from_checkpoint"
    r"|ignore_data_skip|label_names|steps_per_generation|trust_remote_code"
)
_SHAPES_THE_SCHEDULE = {
    *("max_steps", "num_train_epochs", "warmup_steps", "lr_scheduler_type", "lr_scheduler_kwargs")
}
_GROUP_KEYS = {
    "weight_decay": "weight_decay",
    "adam_beta1": "betas",
    "adam_beta2": "betas",
    "adam_epsilon": "eps",
}

_START_OVER = "move the checkpoints away, or leave out --resume, to start over"


def job_of(trainer: Any, output_dir: Path) -> JobDescription:
    names = [each.name for each in fields(trainer.args)]
    job = jobs.describe(trainer.model, output_dir, [*names, *(f"no_{name}" for name in names)])
    data = jobs.describe_data(trainer.train_dataset)
    return job | {"data": data, "arguments": _arguments(trainer.args)}


def saved_job(checkpoint: TrainerCheckpoint) -> JobDescription:
    """Returns the checkpoint's job. Without a record of it, only the arguments are known."""
    manifest = checkpoint.facts()
    if "job" in manifest:
        return manifest["job"]
    with suppress(Exception):  # the file, or its class, may be gone
        args = torch.load(checkpoint.path / "training_args.bin", weights_only=False)
        return {"arguments": _arguments(args)}
    return {"arguments": {key: manifest[key] for key in manifest.keys() & {"learning_rate"}}}


def load_with_new_values(
    trainer: Any,
    then: JobDescription,
    now: JobDescription,
    load: Callable[[Any], None],
    checkpoint: Any,
) -> None:
    """Loads the optimizer, and applies the script's hyperparameters over the checkpoint's."""
    before, after = then["arguments"], now["arguments"]
    changed = {key for key in before.keys() & after.keys() if before[key] != after[key]}
    if "optim" in changed:
        message = f"{checkpoint} has the state of {before['optim']}, and not of {after['optim']}"
        raise LauncherError.of("other-job", message, hint=f"keep optim at {before['optim']}")
    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
    rates = list(getattr(scheduler, "base_lrs", ()))
    asked = [dict(group) for group in trainer.optimizer.param_groups]
    load(checkpoint)
    groups = trainer.optimizer.param_groups
    keys = {_GROUP_KEYS[name] for name in changed & _GROUP_KEYS.keys()}
    for group, wanted in zip(groups, asked, strict=True):
        group |= {key: wanted[key] for key in keys & wanted.keys()}
    # With more steps, the first would still have the rate of the old schedule's end, often 0.
    has_a_new_shape = bool(changed & _SHAPES_THE_SCHEDULE) and isinstance(scheduler, LambdaLR)
    if rates and (has_a_new_shape or scheduler.base_lrs != rates):
        _set_learning_rates(scheduler, groups, rates)
    elif not rates and "learning_rate" in changed:
        raise _cannot_change(scheduler, before["learning_rate"], after["learning_rate"])


def _set_learning_rates(scheduler: Any, groups: list[Any], rates: list[float]) -> None:
    """Scales a schedule to new rates. It must be a function of the step, as most are."""
    if not isinstance(scheduler, LambdaLR):
        raise _cannot_change(scheduler, scheduler.base_lrs[0], rates[0])
    scheduler.base_lrs = list(rates)
    for group, rate, factor in zip(groups, rates, scheduler.lr_lambdas, strict=True):
        group |= {"initial_lr": rate, "lr": rate * factor(scheduler.last_epoch)}
    scheduler.get_last_lr()[:] = [group["lr"] for group in groups]  # Trainer logs this list


def _cannot_change(scheduler: Any, then: float, now: float) -> LauncherError:
    message = f"learning_rate: {type(scheduler).__name__} began at {then:g}, and cannot use {now:g}"
    hint = "keep the earlier value, or train the checkpoint's model in another output_dir"
    return LauncherError.of("other-job", message, hint=hint)


def _arguments(args: Any) -> dict[str, Any]:
    names = (each.name for each in fields(args) if each.init and not _IDLE.fullmatch(each.name))
    values = plain({name: getattr(args, name) for name in names if hasattr(args, name)})
    # Whether AdamW is fused follows from the hardware, and leaves its state as it is.
    return values | {"optim": values["optim"].removesuffix("_fused")}


def choose(output_dir: Path, named: Any, record: RunRecord, stage: int) -> ResumePoint:
    """Chooses the checkpoint. `named` is a path, True for the newest, or None under --resume."""
    listed = broadcast_object(trainer_storage(output_dir).list())
    superseded = set(record.superseded_checkpoints)
    finished = [each for each in listed if not each.is_unfinished]
    if isinstance(named, str | os.PathLike):
        # Many a script names the highest number that it finds, sound or not.
        if not (listed and os.path.realpath(listed[0].path) == os.path.realpath(named)):
            return _the_named(TrainerCheckpoint(Path(named)))
        superseded = set(superseded) - {listed[0].path.name}
    own = [each for each in finished if each.path.name not in superseded]
    is_no_choice = own and (own[0].is_weights_only or not (own[0].is_sealed or own[1:]))
    if named and is_no_choice:
        return _the_named(own[0])
    if own and all(each.is_weights_only for each in own):
        message = f"the checkpoints in {output_dir} hold the weights alone, by save_only_model"
        raise LauncherError.of("no-checkpoint", message, hint=_START_OVER)
    own = [each for each in own if not each.is_weights_only]
    try:
        choice = latest_valid(own, lambda each: _objections(each, stage))
    except LauncherError as refusal:
        found = (replace(each, hint=_START_OVER) for each in refusal.diagnostics)
        raise LauncherError(*found) from None
    if choice.checkpoint is None and named is True:
        raise LauncherError.of("no-checkpoint", f"there is no checkpoint in {output_dir}")
    return choice


def _the_named(checkpoint: TrainerCheckpoint) -> ResumePoint:
    """Takes a checkpoint that the script names. It may want only weights, so gaps only warn."""
    if damage := broadcast_object(_real_damage(checkpoint) if is_rank0() else None):
        message = f"cannot go on from {checkpoint.path}: {damage}"
        raise LauncherError.of("damaged-checkpoint", message)
    lacks = (
        warning("incomplete-checkpoint", f"{checkpoint.path}: {each}")
        for each in checkpoint.lacks()
    )
    return ResumePoint(checkpoint, remarks=tuple(lacks))


def _real_damage(checkpoint: TrainerCheckpoint) -> str | None:
    if checkpoint.is_unfinished or checkpoint.is_weights_only or not any(checkpoint.lacks()):
        return checkpoint.damage()
    if checkpoint.has_an_optimizer and not checkpoint.holds("scheduler.pt"):
        return "it lacks scheduler.pt, without which Trainer would drop the optimizer's state too"
    return None


def _objections(checkpoint: Checkpoint, stage: int) -> Iterator[Diagnostic]:
    if not TrainerCheckpoint(checkpoint.path).is_sealed:
        message = f"{checkpoint.path} is stock Trainer's: its files are complete, with no checksums"
        yield warning("unsealed-checkpoint", message)
    elif checkpoint.manifest()["stage"] > stage:
        message = f"{checkpoint.path} is from a later call of train() with the same output_dir"
        yield error("other-job", f"{message}; give each call its own")


@dataclass(frozen=True)
class GlobalBatch:
    """The rows of one optimizer step."""

    ranks: int
    rows: int  # of all ranks
    asked: int  # by the script, for each rank

    @classmethod
    def of(cls, args: Any, ranks: int) -> Self:
        ranks = 1 if args.accelerator_config.split_batches else ranks
        asked = args.per_device_train_batch_size * args.gradient_accumulation_steps
        return cls(ranks, ranks * asked, asked)


def keep_the_batch(
    checkpoint: TrainerCheckpoint, args: Any, now: GlobalBatch, *, is_named: bool
) -> tuple[GlobalBatch, list[Diagnostic]]:
    """Changes the accumulation in `args` to keep the global batch, by which Trainer skips data."""
    then = broadcast_object(_saved_batch(checkpoint, args, now))
    if then is None:
        message = f"{checkpoint.path} is from another rank count, and does not tell its batch"
        hint = f"this run takes {counted(now.rows, 'row')} a step; make sure that it did too"
        return now, [unless_named(warning("batch-unknown", message, hint=hint), is_named)]
    if then.rows == now.rows:
        return now, []
    was = f"{checkpoint.path} took {counted(then.rows, 'row')} a step"
    if then.ranks == now.ranks and then.asked != now.asked:
        message = f"{was}, and the script now asks for {now.rows}, so Trainer will lose its place"
        found = warning("batch-changed", message, hint="keep the batch, or rows repeat or drop out")
        return now, [unless_named(found, is_named)]
    accumulation, rest = divmod(then.rows, now.ranks * args.per_device_train_batch_size)
    # Trainers that generate have derived more from the accumulation already.
    if rest or hasattr(args, "generation_batch_size"):
        message = f"{was}, and on {counted(now.ranks, 'rank')} the script would take {now.rows}"
        product = "per_device_train_batch_size x gradient_accumulation_steps x ranks"
        raise LauncherError.of("batch-differs", message, hint=f"make {product} equal {then.rows}")
    change = f"gradient_accumulation_steps: {args.gradient_accumulation_steps} -> {accumulation}"
    args.gradient_accumulation_steps = accumulation
    return replace(now, rows=then.rows), [note("batch-kept", f"{was}, so {change}")]


def unless_named(found: Diagnostic, is_named: bool) -> Diagnostic:
    """Refuses a doubtful resume, and only warns if the script itself has named the checkpoint."""
    if is_named:
        return replace(found, severity="warning")
    hint = f"{found.hint}; to go on anyway, give the checkpoint as resume_from_checkpoint"
    raise LauncherError(replace(found, severity="error", hint=hint))


def _saved_batch(checkpoint: TrainerCheckpoint, args: Any, now: GlobalBatch) -> GlobalBatch | None:
    if checkpoint.is_sealed:
        return GlobalBatch(**checkpoint.manifest()["batch"])
    with suppress(Exception):  # the file, or its class, may be gone
        then = torch.load(checkpoint.path / "training_args.bin", weights_only=False)
        return GlobalBatch.of(then, then.world_size)
    return now if checkpoint.random_states in (0, now.ranks) else None


def caveats(trainer: Any, checkpoint: TrainerCheckpoint) -> Iterator[Diagnostic]:
    """Yields a warning for each way in which resuming will differ from the unbroken run."""
    args = trainer.args
    if syncs_its_reference(trainer) and not (checkpoint.path / REFERENCE).exists():
        message = f"sync_ref_model: {checkpoint.path} has no reference model, so it starts anew"
        yield warning("not-restored", message)
    if 0 < (states := checkpoint.random_states) < args.world_size:
        message = f"{checkpoint.path} has the random state of {states} of {args.world_size} ranks"
        yield warning("not-restored", f"{message}, so dropout and sampling will differ")


def refuse_what_cannot_resume(trainer: Any, *, resumes_there_again: bool) -> None:
    """Refuses before the first step what would lose the run at its first save or stop."""
    if resumes_there_again:
        folder = Path(trainer.args.output_dir)
        message = f"this script trains in {folder} again, and --resume cannot tell the two apart"
        hint = "give each train() its own output_dir; --resume then keeps what is trained so far"
        raise LauncherError.of("no-resume", message, hint=hint)


def place_in_a_stream(checkpoint: TrainerCheckpoint, args: Any) -> tuple[int, int]:
    """Returns the finished epochs of a stream, and the micro-batches of the one under way.

    Trainer would skip all steps in the first epoch. It counts an epoch as `max_steps` long.
    """
    state = checkpoint.state()
    epochs = max(math.ceil(state["epoch"]) - 1, 0)
    steps = math.ceil(round((state["epoch"] - epochs) * state["max_steps"], 4))
    return epochs, steps * args.gradient_accumulation_steps


def find_the_best_beside(checkpoint: TrainerCheckpoint, state: Any) -> None:
    """Points Trainer at the best checkpoint beside this one, since the folder may have moved."""
    if best := checkpoint.state().get("best_model_checkpoint"):
        beside = checkpoint.path.with_name(Path(best).name)
        if beside.is_dir():
            state.best_model_checkpoint = str(beside)


def restore_early_stopping(callbacks: list[Any], checkpoint: TrainerCheckpoint) -> bool:
    """Restores early stopping's count, and returns whether that has ended the run already."""
    saved = checkpoint.state().get("stateful_callbacks") or {}
    has_ended = False
    for each in callbacks:
        then = saved.get(type(each).__name__)
        if hasattr(each, "early_stopping_patience") and isinstance(then, dict):
            vars(each).update(then["attributes"])
            has_ended |= each.early_stopping_patience_counter >= each.early_stopping_patience
    return has_ended


@dataclass(frozen=True)
class Start:
    """Where a call of `Trainer.train` starts, and what must make way for it."""

    choice: ResumePoint
    earlier: EarlierRun
    stage: int  # how often the script has trained in this folder before
    job: JobDescription
    batch: GlobalBatch
    checkpoint: TrainerCheckpoint | None = None
    saved_job: JobDescription = field(default_factory=dict)  # the checkpoint's
    branch: str | None = None  # the checkpoint that the script named, as recorded so far
    origin: str | None = None  # the one that it names now
    is_another_run: bool = False  # than the one that the folder holds

    def facts(self, args: Any) -> dict[str, Any]:
        """Returns what each checkpoint's manifest says of the run."""
        batch, rate = asdict(self.batch), args.learning_rate
        return {"stage": self.stage, "batch": batch, "learning_rate": rate, "job": self.job}

    def clear_the_way(self) -> None:
        """Moves aside what the run would write over. Call it on rank 0, after the last refusal."""
        output_dir = self.earlier.output_dir
        for damaged in self.choice.damaged:
            damaged.set_aside()
        trainer_storage(output_dir).remove_unfinished()
        listed = trainer_storage(output_dir).list()
        if self.is_another_run:
            self.earlier.set_aside([each.path for each in listed])
        elif self.checkpoint and self.stage == 0:
            step = self.checkpoint.state()["global_step"]
            # A resume passes over saves of the weights alone, and then makes them again.
            later = (each for each in listed if self.origin or not each.is_weights_only)
            self.earlier.set_aside_after(step, [each.path for each in later if each.step > step])


def find_start(
    context: ScriptContext, trainer: Any, named: Any, folder: RunFolder, stage: int
) -> Start:
    """Refuses a resume that would go wrong, and tells of any other. Call it on every rank.

    `named` is the script's own `resume_from_checkpoint`.
    """
    output_dir = Path(trainer.args.output_dir)
    run_on_rank0(trainer_storage(output_dir).settle_replacements)
    record = broadcast_object(folder.record())
    origin = os.path.realpath(named) if isinstance(named, str | os.PathLike) else None
    resumes = context.resumes and stage == 0
    choice = ResumePoint()
    if resumes and (not named or (record.exists and origin == record.branched_from)):
        choice = choose(output_dir, None, record, stage)  # a repeated command continues its branch
    is_named = bool(named) and not choice.checkpoint
    if is_named:
        choice = choose(output_dir, named, record, stage)

    output_dir = output_dir.resolve()
    job = broadcast_object(job_of(trainer, output_dir) if is_rank0() else {})
    batch = GlobalBatch.of(trainer.args, trainer.accelerator.settings.data_ranks)
    earlier = EarlierRun(output_dir, folder, jobs.model_source(trainer.model), context.started)
    start = Start(choice, earlier, stage, _with(job, batch), batch, origin=origin)
    # A resume that finds no checkpoint here only takes the steps again that a failure has lost.
    has_a_result = broadcast_object(bool(earlier.model_files()))
    is_a_retry = resumes and record.status not in (None, "succeeded") and not has_a_result
    if choice.checkpoint is None:
        if resumes:
            context.report(
                (note("resume", "there is no checkpoint yet, so the run starts afresh"),)
            )
        return replace(start, is_another_run=stage == 0 and not is_a_retry)

    checkpoint = TrainerCheckpoint(choice.checkpoint.path)
    start, remarks = _going_on_from(checkpoint, start, trainer, is_named=is_named)
    context.report(
        (*choice.remarks, note("resume", f"continuing from {checkpoint.path}"), *remarks)
    )
    branch = record.branched_from
    is_from_elsewhere = checkpoint.path.parent.resolve() != output_dir
    has_checkpoints = broadcast_object(bool(trainer_storage(output_dir).list()))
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
    warnings = []
    if found := jobs.another_model_or_data(checkpoint.path, then, now):
        warnings.append(unless_named(found, is_named))
    batch, remarks = keep_the_batch(checkpoint, trainer.args, start.batch, is_named=is_named)
    start = replace(
        start, checkpoint=checkpoint, saved_job=then, job=_with(now, batch), batch=batch
    )
    return start, [*warnings, *remarks, *caveats(trainer, checkpoint)]


def _with(job: JobDescription, batch: GlobalBatch) -> JobDescription:
    return job | {"arguments": job["arguments"] | {"the global batch": batch.rows}}
