"""AdamW and its schedule. The rate is a function of the step, so it has no state to lose."""

import torch
from torch import nn

from launcher.config.recipe import Recipe
from launcher.fsdp.units import class_names


def build_optimizer(model: nn.Module, recipe: Recipe, *, fused: bool) -> torch.optim.Optimizer:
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
