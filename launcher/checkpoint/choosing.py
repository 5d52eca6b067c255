"""Choosing the checkpoint to continue from."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch.distributed as dist

from launcher.checkpoint.identity import Objections
from launcher.diagnostics import Diagnostic, LauncherError, has_errors, warning
from launcher.distributed.utils import all_gather_object, broadcast_object, is_rank0
from launcher.runs.checkpoints import Checkpoint


@dataclass(frozen=True)
class Choice:
    checkpoint: Checkpoint | None = None
    damaged: tuple[Checkpoint, ...] = ()  # newer ones
    remarks: tuple[Diagnostic, ...] = ()
    branches: bool = False  # whether what the folder holds after the checkpoint must move aside


def shared_damage(checkpoint: Checkpoint) -> str | None:
    """Returns what is wrong with it. Call on every rank, if there are any: they share the work."""
    share = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return next(filter(None, all_gather_object(checkpoint.damage(*share))), None)


def first_sound_checkpoint(candidates: Sequence[Checkpoint], objections: Objections) -> Choice:
    """Changes nothing. Call on every rank, if there are any."""
    damaged = {}
    for checkpoint in broadcast_object(candidates):
        if damage := shared_damage(checkpoint):
            damaged[checkpoint] = f"{checkpoint.path.name} is damaged: {damage}"
            continue
        remarks = broadcast_object(list(objections(checkpoint)) if is_rank0() else [])
        if has_errors(remarks):
            raise LauncherError(*remarks)
        passed = (
            warning("damaged-checkpoint", f"{each}; passing over it") for each in damaged.values()
        )
        return Choice(checkpoint, tuple(damaged), (*passed, *remarks))
    if damaged:
        message = f"no checkpoint to go on from is sound: {'; '.join(damaged.values())}"
        hint = "put a copy of one in its place, or start anew in another --output_dir"
        raise LauncherError.of("damaged-checkpoint", message, hint=hint)
    return Choice()
