"""Which checkpoint a Trainer goes on from, and with which batch. Call it all on every rank."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch.utils.data import IterableDataset

from launcher.checkpoint.choosing import Choice, first_sound_checkpoint
from launcher.diagnostics import Diagnostic, LauncherError, error, note, warning
from launcher.fsdp.ranks import from_first_rank
from launcher.runs.checkpoints import Checkpoint
from launcher.scripts.trainer_checkpoints import TrainerCheckpoint, list_trainer_checkpoints
from launcher.terminal import counted

_START_OVER = "move the checkpoints away, or leave out --resume, to start over"


def choose(output_dir: Path, named: Any, record: dict[str, Any], stage: int) -> Choice:
    """`named` is the script's word: a path, True for the newest, or nothing under --resume."""
    listed = from_first_rank(list_trainer_checkpoints(output_dir))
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
        choice = first_sound_checkpoint(own, lambda each: _objections(each, stage))
    except LauncherError as refusal:
        found = (replace(each, hint=_START_OVER) for each in refusal.diagnostics)
        raise LauncherError(*found) from None
    if choice.checkpoint is None and named is True:
        raise LauncherError.of("no-checkpoint", f"there is no checkpoint in {output_dir}")
    return choice


def _the_named(checkpoint: TrainerCheckpoint) -> Choice:
    """The script may want the weights alone, so only real damage is refused."""
    damage = from_first_rank(None if any(checkpoint.lacks()) else checkpoint.damage())
    if damage or from_first_rank(checkpoint.is_unfinished):
        cause = damage or checkpoint.damage()
        raise LauncherError.of(
            "damaged-checkpoint", f"cannot go on from {checkpoint.path}: {cause}"
        )
    lacks = (
        warning("incomplete-checkpoint", f"{checkpoint.path}: {each}")
        for each in checkpoint.lacks()
    )
    return Choice(checkpoint, remarks=tuple(lacks))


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
    checkpoint: TrainerCheckpoint, args: Any, now: Batch
) -> tuple[Batch, list[Diagnostic]]:
    """Changes the accumulation in `args`. Trainer finds its place in the data by that batch."""
    then = from_first_rank(_saved_batch(checkpoint, args, now))
    if then is None:
        message = f"{checkpoint.path} is from another rank count, and does not tell its batch"
        hint = f"this run takes {counted(now.rows, 'row')} a step; make sure that it did too"
        return now, [warning("batch-unknown", message, hint=hint)]
    if then.rows == now.rows:
        return now, []
    was = f"{checkpoint.path} took {counted(then.rows, 'row')} a step"
    if then.ranks == now.ranks and then.asked != now.asked:
        message = f"{was}, and the script now asks for {now.rows}, so this epoch's rows will shift"
        return now, [warning("batch-changed", message)]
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
    if getattr(args, "sync_ref_model", False):
        message = "sync_ref_model: no checkpoint holds the reference model, so it starts anew"
        yield warning("not-restored", message)
    if isinstance(trainer.train_dataset, IterableDataset):
        message = "Trainer finds its place in a stream only during the first pass over it"
        yield warning("not-restored", message, hint="after that, the rows will differ")
    if 0 < (states := checkpoint.random_states) < args.world_size:
        message = f"{checkpoint.path} has the random state of {states} of {args.world_size} ranks"
        yield warning("not-restored", f"{message}, so dropout and sampling will differ")
    then = checkpoint.manifest().get("learning_rate") if checkpoint.is_sealed else None
    if then not in (None, args.learning_rate):
        message = f"learning_rate: Trainer goes on with the checkpoint's {then:g}"
        yield warning("no-effect", f"{message}, and not with {args.learning_rate:g}")


def obstacles(trainer: Any, *, trains_there_again: bool) -> Iterator[Diagnostic]:
    """What will keep this run from being resumed."""
    if trains_there_again:
        folder = Path(trainer.args.output_dir)
        message = f"this script trains in {folder} again, and --resume cannot tell the two apart"
        yield warning("no-resume", message, hint="give each train() its own output_dir")
    if trainer.args.optim == "adafactor" and trainer.is_fsdp_enabled:
        message = "optim: FSDP cannot save adafactor's state, so the first checkpoint will fail"
        yield warning("no-resume", message, hint="use adamw_torch")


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
