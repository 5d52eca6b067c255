"""Which checkpoint a Trainer goes on from, and with which batch. Call it all on every rank."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from launcher.checkpoint.manager import ResumePoint, latest_valid
from launcher.diagnostics import Diagnostic, LauncherError, error, note, warning
from launcher.distributed.utils import broadcast_object, is_rank0
from launcher.runs.checkpoints import Checkpoint
from launcher.scripts.trainer_checkpoints import TrainerCheckpoint, list_trainer_checkpoints
from launcher.scripts.trainer_reference import REFERENCE, syncs_its_reference
from launcher.terminal import counted

_START_OVER = "move the checkpoints away, or leave out --resume, to start over"


def choose(output_dir: Path, named: Any, record: dict[str, Any], stage: int) -> ResumePoint:
    """`named` is the script's word: a path, True for the newest, or nothing under --resume."""
    listed = broadcast_object(list_trainer_checkpoints(output_dir))
    superseded = record.get("superseded_checkpoints", ())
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
    """The script may want the weights alone, so only real damage is refused."""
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
class Batch:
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
    checkpoint: TrainerCheckpoint, args: Any, now: Batch, *, is_named: bool
) -> tuple[Batch, list[Diagnostic]]:
    """Changes the accumulation in `args`. Trainer finds its place in the data by that batch."""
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
    passes, rest = divmod(then.rows, now.ranks * args.per_device_train_batch_size)
    # Trainers that generate have derived more from the accumulation already.
    if rest or hasattr(args, "generation_batch_size"):
        message = f"{was}, and on {counted(now.ranks, 'rank')} the script would take {now.rows}"
        hint = (
            "make per_device_train_batch_size x gradient_accumulation_steps x ranks "
            f"equal {then.rows}"
        )
        raise LauncherError.of("batch-differs", message, hint=hint)
    change = f"gradient_accumulation_steps: {args.gradient_accumulation_steps} -> {passes}"
    args.gradient_accumulation_steps = passes
    return replace(now, rows=then.rows), [note("batch-kept", f"{was}, so {change}")]


def unless_named(found: Diagnostic, is_named: bool) -> Diagnostic:
    """Refuses a doubtful resume, and only warns if the script itself has named the checkpoint."""
    if is_named:
        return replace(found, severity="warning")
    hint = f"{found.hint}; to go on anyway, give the checkpoint as resume_from_checkpoint"
    raise LauncherError(replace(found, severity="error", hint=hint))


def _saved_batch(checkpoint: TrainerCheckpoint, args: Any, now: Batch) -> Batch | None:
    if checkpoint.is_sealed:
        return Batch(**checkpoint.manifest()["batch"])
    with suppress(Exception):  # the file, or its class, may be gone
        then = torch.load(checkpoint.path / "training_args.bin", weights_only=False)
        return Batch.of(then, then.world_size)
    return now if checkpoint.random_states in (0, now.ranks) else None


def caveats(trainer: Any, checkpoint: TrainerCheckpoint) -> Iterator[Diagnostic]:
    """Where going on from it is not what the script says, or not the unbroken run."""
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
    if trainer.args.optim == "adafactor" and trainer.is_fsdp_enabled:
        message = "optim: FSDP can neither compute nor save adafactor's factored state"
        raise LauncherError.of("cannot-work", message, hint="use adamw_torch")


def place_in_a_stream(checkpoint: TrainerCheckpoint, args: Any) -> tuple[int, int]:
    """The passes over a stream that are over, and the micro-batches of the one under way.

    Trainer would skip all steps in the first pass. Its `epoch` counts a pass as `max_steps` long.
    """
    state = checkpoint.state()
    passes = max(math.ceil(state["epoch"]) - 1, 0)
    steps = math.ceil(round((state["epoch"] - passes) * state["max_steps"], 4))
    return passes, steps * args.gradient_accumulation_steps


def find_the_best_beside(checkpoint: TrainerCheckpoint, state: Any) -> None:
    """Trainer keeps its path, which leads nowhere or to another run once the folder has moved."""
    if best := checkpoint.state().get("best_model_checkpoint"):
        beside = checkpoint.path.with_name(Path(best).name)
        if beside.is_dir():
            state.best_model_checkpoint = str(beside)


def restore_early_stopping(callbacks: list[Any], checkpoint: TrainerCheckpoint) -> bool:
    """Trainer would start its count anew. Returns whether that has ended the run already."""
    saved = checkpoint.state().get("stateful_callbacks") or {}
    has_ended = False
    for each in callbacks:
        then = saved.get(type(each).__name__)
        if hasattr(each, "early_stopping_patience") and isinstance(then, dict):
            vars(each).update(then["attributes"])
            has_ended |= each.early_stopping_patience_counter >= each.early_stopping_patience
    return has_ended
