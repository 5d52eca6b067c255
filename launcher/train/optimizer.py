"""AdamW and its schedule. The rate is a function of the step, so it has no state to lose."""

import math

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


def learning_rate(recipe: Recipe, step: int, last_step: int) -> float:
    """`step` counts from 1. No step is wasted on a rate of zero."""
    share = recipe.warmup_steps
    warmup = math.ceil(share * last_step) if share < 1 else int(share)
    if step <= warmup:
        return recipe.learning_rate * step / warmup
    progress = (step - warmup - 1) / max(last_step - warmup, 1)
    factors = {
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "inverse_sqrt": math.sqrt(max(warmup, 1) / step),
    }
    return recipe.learning_rate * factors.get(recipe.lr_scheduler_type, 1.0)
