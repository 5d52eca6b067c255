"""A learner's tensors under names that no strategy, version or wrapper changes."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from launcher.fsdp.ranks import is_first_rank
from launcher.train.learner import Learner

TENSORS = "state"  # the folder inside a checkpoint


def trained_weights(learner: Learner) -> dict[str, Any]:
    """Still sharded, without an adapter's frozen model, and with a tied weight once."""
    return {
        name: value
        for name, value in get_model_state_dict(learner.model).items()
        if name not in learner.aliases and (".lora_" in name or not learner.recipe.lora_rank)
    }


def training_state(learner: Learner) -> dict[str, Any]:
    """AdamW's hyperparameters are left out: those given at a resume are the ones that count."""
    optimizer = get_optimizer_state_dict(learner.model, learner.optimizer)
    return {"model": trained_weights(learner), "optimizer": optimizer["state"]}


def gathered(state: dict[str, Any], dtype: torch.dtype | None = None) -> dict[str, Any]:
    """Whole on rank 0's CPU, and empty elsewhere. The others hold one tensor at a time."""

    def gather(tensor: torch.Tensor) -> torch.Tensor | None:
        whole: Any = tensor
        if isinstance(tensor, DTensor):  # an offloaded shard must first return to its device
            whole = whole.to(tensor.device_mesh.device_type).full_tensor()
        wanted = dtype if dtype and whole.is_floating_point() else whole.dtype
        return whole.to("cpu", wanted, copy=True) if is_first_rank() else None

    whole_state = tree_map_only(torch.Tensor, gather, state)
    return whole_state if is_first_rank() else {}


def load_training_state(learner: Learner, checkpoint: Path) -> None:
    stored = dcp.FileSystemReader(checkpoint / TENSORS).read_metadata().state_dict_metadata
    weights = get_model_state_dict(learner.model)
    optimizer: Any = get_optimizer_state_dict(learner.model, learner.optimizer)
    moments = optimizer["state"]
    for name in [name for name in moments if f"optimizer.{name}.step" not in stored]:
        moments[name]["step"].zero_()  # it has never had a gradient
    wanted = {
        "model": {name: value for name, value in weights.items() if f"model.{name}" in stored},
        "optimizer": {n: each for n, each in moments.items() if f"optimizer.{n}.step" in stored},
    }
    dcp.load(wanted, checkpoint_id=checkpoint / TENSORS)
    weights |= wanted["model"]
    weights |= {alias: weights[name] for alias, name in learner.aliases.items()}
    set_model_state_dict(learner.model, weights)
    optimizer["state"] = moments | wanted["optimizer"]
    set_optimizer_state_dict(learner.model, learner.optimizer, optimizer)
