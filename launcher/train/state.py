"""A learner's tensors under names that no strategy, version or wrapper changes."""

from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)

from launcher.train.learner import Learner

TENSORS = "state"  # the folder inside a checkpoint


def trained_weights(learner: Learner, *, gathered: bool) -> dict[str, Any]:
    """Without frozen weights, and with a tied weight once. Gathered, they are on rank 0's CPU."""
    if learner.recipe.lora_rank:
        return _adapter(learner, gathered)
    options = StateDictOptions(full_state_dict=gathered, cpu_offload=gathered)
    weights = get_model_state_dict(learner.model, options=options)
    return {name: value for name, value in weights.items() if name not in learner.aliases}


def _adapter(learner: Learner, gathered: bool) -> dict[str, Any]:
    """Picked out while still sharded, so that the frozen model is never gathered."""
    weights = get_model_state_dict(learner.model)
    adapter = {name: value for name, value in weights.items() if ".lora_" in name}
    if not gathered:
        return adapter
    return {
        name: getattr(value, "full_tensor", value.clone)().cpu() for name, value in adapter.items()
    }


def training_state(learner: Learner, *, gathered: bool) -> dict[str, Any]:
    """AdamW's hyperparameters are left out: those given at a resume are the ones that count."""
    options = StateDictOptions(full_state_dict=gathered, cpu_offload=gathered)
    optimizer = get_optimizer_state_dict(learner.model, learner.optimizer, options=options)
    return {
        "model": trained_weights(learner, gathered=gathered),
        "optimizer": optimizer.get("state", {}),
    }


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
