"""The optimizers: how each is made, and what its state weighs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from launcher.config.recipe import Recipe
from launcher.fsdp.units import class_names


@dataclass(frozen=True)
class OptimizerKind:
    """In a checkpoint, its state goes by parameter and by the optimizer's own keys."""

    build: Callable[[nn.Module, Recipe, bool], torch.optim.Optimizer]  # may it use a fused kernel?
    bytes_per_parameter: float


def optimizer_kind(recipe: Recipe) -> OptimizerKind:
    return OptimizerKind(_adamw, bytes_per_parameter=8)


def _adamw(model: nn.Module, recipe: Recipe, fused: bool) -> torch.optim.Optimizer:
    # By name and class, since under FSDP1 every parameter looks flat.
    spared = {
        id(parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if name.endswith("bias") or any("Norm" in each for each in class_names(module))
    }
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {
            "params": [p for p in trained if id(p) not in spared],
            "weight_decay": recipe.weight_decay,
        },
        {"params": [p for p in trained if id(p) in spared], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(
        [group for group in groups if group["params"]],
        lr=recipe.learning_rate,
        betas=(recipe.adam_beta1, recipe.adam_beta2),
        eps=recipe.adam_epsilon,
        fused=fused,
    )
