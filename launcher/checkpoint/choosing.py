"""Choosing the checkpoint to continue from."""

import torch.distributed as dist

from launcher import terminal
from launcher.checkpoint.identity import START_OVER, Objections
from launcher.diagnostics import LauncherError, warning
from launcher.fsdp.ranks import from_every_rank, from_first_rank, is_first_rank
from launcher.runs.checkpoints import Checkpoint, list_checkpoints
from launcher.runs.folder import RunFolder


def newest_sound_checkpoint(folder: RunFolder, objections: Objections) -> Checkpoint | None:
    """Call on every rank: they share the work of the checksums."""
    damaged = {}
    for checkpoint in from_first_rank(list_checkpoints(folder.checkpoints)):
        shares = from_every_rank(checkpoint.damage(dist.get_rank(), dist.get_world_size()))
        if damage := next(filter(None, shares), None):
            damaged[checkpoint] = f"{checkpoint.path.name} is damaged: {damage}"
            continue
        if refusals := list(objections(checkpoint)):
            raise LauncherError(*refusals)
        if is_first_rank():
            for passed_over, message in damaged.items():
                passed_over.set_aside()
                terminal.report([warning("damaged-checkpoint", f"{message}; passing over it")])
        return checkpoint
    if damaged:
        message = f"no checkpoint in {folder.checkpoints} is sound: {'; '.join(damaged.values())}"
        raise LauncherError.of("damaged-checkpoint", message, hint=START_OVER)
    return None
