"""The optimizers, and the memory that their state takes."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from launcher.config.recipe import Recipe
from launcher.config.settings import TENSOR_SIZE
from launcher.diagnostics import Diagnostic, LauncherError, warning
from launcher.distributed.device import DTYPES
from launcher.libraries import require_extra
from launcher.model.spec import ModelBuild, ModelSpec, ModelStats, block_matrices
from launcher.parallel.tensor_parallel import split_dimensions
from launcher.parallel.units import class_names
from launcher.terminal import size
from launcher.train.low_precision_adamw import BYTES_IN_8_BITS, LowPrecisionAdamW, block_of


@dataclass(frozen=True)
class OptimizerKind:
    """How an optimizer is built, and the bytes of state that it keeps for each parameter.

    A checkpoint stores that state by parameter and by the optimizer's own keys.
    """

    build: Callable[[nn.Module, Recipe, bool], torch.optim.Optimizer]  # the bool is `fused`
    bytes_per_parameter: float
    bytes_in_blocks: float  # for the blocks' matrices

    def state_bytes(self, stats: ModelStats) -> float:
        others = stats.trained - stats.trained_in_blocks
        return self.bytes_per_parameter * others + self.bytes_in_blocks * stats.trained_in_blocks


def optimizer_kind(recipe: Recipe) -> OptimizerKind:
    if recipe.optim == "muon":
        return OptimizerKind(_muon, bytes_per_parameter=8, bytes_in_blocks=4)
    if recipe.optim == "adamw_8bit":
        return OptimizerKind(_low_precision_adamw, BYTES_IN_8_BITS, BYTES_IN_8_BITS)
    return OptimizerKind(_low_precision_adamw if recipe.param_dtype == "bf16" else _adamw, 8, 8)


def check_optimizer(build: ModelBuild) -> None:
    """Refuses an optimizer that cannot train this model, and warns of options it will ignore."""
    recipe, ranks = build.spec.recipe, build.spec.settings.parallelism_config_tp_size
    if optimizer_kind(recipe).build is _low_precision_adamw:
        require_extra("torchao", extra="optim")
    trained = sum(each.requires_grad for each in build.model.parameters())
    if recipe.optim == "muon" and trained == len(block_matrices(build.base)):
        for key in filter(recipe.given, ("adam_beta1", "adam_beta2", "adam_epsilon")):
            message = f"{key} has no effect: Muon takes all that is trained here, and AdamW nothing"
            build.remarks.append(warning("no-effect", message, recipe.origin(key)))
    if recipe.optim != "adamw_8bit":
        return
    split = split_dimensions(build.options.tp_plan)
    cut_within_rows = [layer.weight for layer, dimension in split.items() if dimension]
    for weight in cut_within_rows:
        block, width = block_of(weight), weight.shape[1] // ranks
        if weight.requires_grad and block and width % block:
            message = (
                f"optim: adamw_8bit needs a multiple of {block} columns on each tensor-parallel "
                f"rank, and a weight of {list(weight.shape)} gives each {width}"
            )
            hint = f"lower {TENSOR_SIZE}"
            raise LauncherError.of("cannot-work", message, recipe.origin("optim"), hint=hint)


def _adamw(model: nn.Module, recipe: Recipe, fused: bool) -> torch.optim.Optimizer:
    return torch.optim.AdamW(_param_groups(model, recipe), **_adam_options(recipe), fused=fused)


def _low_precision_adamw(model: nn.Module, recipe: Recipe, _: bool) -> torch.optim.Optimizer:
    groups, in_8_bits = _param_groups(model, recipe), recipe.optim == "adamw_8bit"
    return LowPrecisionAdamW(groups, _adam_options(recipe), in_8_bits, recipe.seed)


def _muon(model: nn.Module, recipe: Recipe, fused: bool) -> torch.optim.Optimizer:
    """Returns Muon for the blocks' matrices and AdamW for the rest, at one learning rate."""
    matrices = {id(each) for each in block_matrices(model)}
    for_muon = _param_groups(model, recipe, lambda each: id(each) in matrices)
    rest = _param_groups(model, recipe, lambda each: id(each) not in matrices)
    if not for_muon:
        message = "optim: muon finds no trained matrix in this model's blocks"
        raise LauncherError.of("cannot-work", message, recipe.origin("optim"))
    # Its updates are scaled to AdamW's size, which is why one rate serves both.
    muon = torch.optim.Muon(for_muon, lr=recipe.learning_rate, adjust_lr_fn="match_rms_adamw")
    if not rest:
        return muon
    return OptimizersContainer(muon, torch.optim.AdamW(rest, **_adam_options(recipe), fused=fused))


def _adam_options(recipe: Recipe) -> dict[str, Any]:
    betas = (recipe.adam_beta1, recipe.adam_beta2)
    return {"lr": recipe.learning_rate, "betas": betas, "eps": recipe.adam_epsilon}


def _param_groups(
    model: nn.Module, recipe: Recipe, takes: Callable[[nn.Parameter], bool] = lambda _: True
) -> list[dict[str, Any]]:
    """Groups the parameters by weight decay and by mesh, since a kernel takes only one mesh."""
    # Biases and norms are told by name and class, since under FSDP1 every parameter looks flat.
    spared = {
        id(parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if name.endswith("bias") or any("Norm" in each for each in class_names(module))
    }
    groups = defaultdict(list)
    for each in model.parameters():
        if each.requires_grad and takes(each):
            axes = each.device_mesh.mesh_dim_names if isinstance(each, DTensor) else None
            groups[id(each) in spared, len(axes or ()), axes].append(each)
    return [
        {"params": parameters, "weight_decay": 0.0 if is_spared else recipe.weight_decay}
        for (is_spared, *_), parameters in sorted(groups.items())
    ]


class OptimizersContainer(torch.optim.Optimizer):
    """Several optimizers as one, with one state."""

    def __init__(self, *parts: torch.optim.Optimizer) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self._parts = parts

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = iter(self.param_groups)  # loading a checkpoint replaces these, and the state
        for part in self._parts:
            part.param_groups, part.state = [next(groups) for _ in part.param_groups], self.state
            part.step()


def state_bytes(spec: ModelSpec, stats: ModelStats) -> dict[str, int]:
    """Returns one rank's bytes of each kind of state, from one tensor-parallel rank's `stats`."""
    trained = _trained_bytes(spec, stats)
    whole = {
        "parameters": trained + stats.frozen_bytes,
        "gradients": trained,
        "optimizer": optimizer_kind(spec.recipe).state_bytes(stats),
    }
    return {part: int(count // spec.settings.mesh.shards) for part, count in whole.items()}


def checkpoint_bytes(spec: ModelSpec, stats: ModelStats) -> int:
    """Returns the size of a checkpoint, with the files of all ranks."""
    state = optimizer_kind(spec.recipe).state_bytes(stats)
    return int(_trained_bytes(spec, stats) + state)


def _trained_bytes(spec: ModelSpec, stats: ModelStats) -> int:
    return DTYPES[spec.recipe.param_dtype].itemsize * stats.trained


def check_state_fits(spec: ModelSpec, stats: ModelStats, gpu_memory: int) -> Iterator[Diagnostic]:
    state = sum(state_bytes(spec, stats).values())
    if state > gpu_memory and not spec.settings.fsdp_offload_params:
        message = f"the model's state alone takes {size(state)} a GPU, of {size(gpu_memory)}"
        yield warning("will-not-fit", message, hint="--profile auto finds what fits")
