"""The reference model in a checkpoint, for TRL's trainers that move it under `sync_ref_model`."""

from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import FullyShardedDataParallel

from launcher.checkpoint.stateful import own_shards
from launcher.distributed.utils import io_group
from launcher.parallel.parallelize import reshard
from launcher.scripts.supervision import whole_state

REFERENCE = "reference"  # its folder in a checkpoint


def syncs_its_reference(trainer: Any) -> bool:
    has_one = getattr(trainer, "ref_model", None) is not None
    return has_one and bool(getattr(trainer.args, "sync_ref_model", False))


def drop_gathered_reference(trainer: Any) -> None:
    """With no backward pass to free them, FSDP keeps gathered copies of its root's weights.

    TRL moves only the shards. FSDP2 would then crash, and FSDP1 go on with the stale copies.
    """
    reshard(trainer.ref_model)
    for unit in FullyShardedDataParallel.fsdp_modules(trainer.ref_model):
        if unit._handle and unit._handle.uses_sharded_strategy:
            unit._handle.reshard(free_unsharded_flat_param=True)


def save_reference(trainer: Any, checkpoint: Path) -> None:
    reshard(trainer.ref_model)
    state = own_shards(whole_state(trainer.ref_model, trainer.accelerator).state_dict())
    writer = dcp.FileSystemWriter(checkpoint / REFERENCE)
    dcp.save(state, storage_writer=writer, process_group=io_group())


def restore_reference(trainer: Any, checkpoint: Path) -> None:
    def fill(entries: dict[str, Any]) -> dict[str, Any]:
        dcp.load(entries, checkpoint_id=checkpoint / REFERENCE)
        return entries

    if (checkpoint / REFERENCE).exists():
        reshard(trainer.ref_model)
        whole_state(trainer.ref_model, trainer.accelerator).restore(fill)
