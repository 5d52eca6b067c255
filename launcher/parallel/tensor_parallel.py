"""Tensor parallelism by the model's own plan, with torch's styles.

What the plan does not name, and the embeddings, stay whole on each tensor rank.
"""

from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from launcher.config.settings import TENSOR_SIZE, Settings
from launcher.diagnostics import LauncherError
from launcher.parallel.claims import Claim
from launcher.parallel.units import class_names

TensorParallelPlan = dict[nn.Module, str]  # each layer's style, by transformers' names for them

_STYLES: dict[str, Callable[[], Any]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": partial(ColwiseParallel, output_layouts=Replicate()),
    "rowwise_split_input": partial(RowwiseParallel, input_layouts=Replicate()),
}
_PER_HEAD = "replicated_with_grad_allreduce"  # a norm that sees only this rank's heads


def plan_tp(model: Any, settings: Settings) -> TensorParallelPlan:
    """Returns the style of each layer that the model's config says to split, or refuses."""
    plan = _declared_plan(model, settings)
    layers = {
        part: style
        for module, style in plan.items()
        if style in _STYLES
        for part in _parts(module, style)
    }
    _check_sizes(model, layers, settings)
    _check_neighbours(model, plan, settings)
    return layers | {norm: style for norm, style in plan.items() if style == _PER_HEAD}


def apply_tp(plan: TensorParallelPlan, mesh: DeviceMesh) -> None:
    for layer, style in plan.items():
        if style == _PER_HEAD:
            layer.register_forward_pre_hook(partial(_sum_its_gradients, mesh.get_group()))
            continue
        trained = {name: each.requires_grad for name, each in layer.named_parameters()}
        parallelize_module(layer, mesh, _STYLES[style](), src_data_rank=None)
        for name, parameter in layer.named_parameters():
            parameter.requires_grad_(trained[name])


def split_dimensions(plan: TensorParallelPlan) -> dict[Any, int]:
    """Returns each layer that the plan splits, with the dimension along which its weight is."""
    split = {layer: style for layer, style in plan.items() if style in _STYLES}
    return {layer: int(style.startswith("rowwise")) for layer, style in split.items()}


def tp_claim(plan: TensorParallelPlan) -> Claim:
    expected = len(split_dimensions(plan))
    return Claim(
        (TENSOR_SIZE,),
        "the number of split matrices",
        lambda live: (expected, sum(map(_is_split, live.model.parameters()))),
    )


def tp_refusal(settings: Settings, cause: str) -> LauncherError:
    message = f"{TENSOR_SIZE}: {settings.parallelism_config_tp_size} cannot work for this model"
    return LauncherError.of("cannot-work", f"{message}: {cause}", settings.origin(TENSOR_SIZE))


def _declared_plan(model: Any, settings: Settings) -> TensorParallelPlan:
    """Reads the config's plan. Experts stay whole, since they come fused in one tensor."""
    declared = model.config.get_text_config().base_model_tp_plan or {}
    plan = {
        module: style
        for path, module in model.get_decoder().named_modules()
        for pattern, style in declared.items()
        if path.count(".") == pattern.count(".") and fnmatch(path, pattern)
        if pattern.startswith("layers.") and ".experts" not in pattern
    }
    if unknown := set(plan.values()) - {*_STYLES, _PER_HEAD}:
        raise tp_refusal(
            settings, f"its tensor parallel plan has the style {min(unknown)}, which torch lacks"
        )
    if not plan:
        raise tp_refusal(settings, "its config has no base_model_tp_plan")
    return plan


def _parts(module: Any, style: str) -> list[nn.Module]:
    """Returns the layers to split. Of an adapter, the matrix on the split side is one of them."""
    if "LoraLayer" not in class_names(module):
        return [module]
    side = module.lora_B if style.startswith("colwise") else module.lora_A
    return [module.base_layer, *side.values()]


def _check_sizes(model: Any, layers: TensorParallelPlan, settings: Settings) -> None:
    config, size = model.config.get_text_config(), settings.parallelism_config_tp_size
    for key in ("num_attention_heads", "num_key_value_heads"):
        if (heads := getattr(config, key, None) or size) % size:
            raise tp_refusal(settings, f"{size} does not divide its {key}: {heads}")
    for layer, style in layers.items():
        if type(layer) is not nn.Linear:
            cause = f"its tensor parallel plan splits a {type(layer).__name__}, which is not linear"
            raise tp_refusal(settings, cause)
        width = layer.out_features if style.startswith("colwise") else layer.in_features
        if width % size:
            raise tp_refusal(settings, f"{size} does not divide a layer's width of {width}")


def _check_neighbours(model: nn.Module, plan: TensorParallelPlan, settings: Settings) -> None:
    """Refuses a weight that the plan leaves among split activations, for it would mistrain."""
    for module in model.modules():
        if any(plan.get(child) == "colwise" for child in module.children()):
            known = {p for child in module.children() if child in plan for p in child.parameters()}
            if unknown := [name for name, each in module.named_parameters() if each not in known]:
                cause = (
                    f"its tensor parallel plan leaves out {unknown[0]} in {type(module).__name__}"
                )
                raise tp_refusal(settings, cause)


def _is_split(parameter: torch.Tensor) -> bool:
    if not (isinstance(parameter, DTensor) and parameter.ndim == 2):
        return False
    axes = parameter.device_mesh.mesh_dim_names or ()
    return axes[-1:] == ("tp",) and not parameter.placements[-1].is_replicate()


@torch.compiler.disable
def _sum_its_gradients(group: dist.ProcessGroup, norm: nn.Module, _: Any) -> None:
    """Hooks each weight of a norm once. FSDP makes the gathered weights only as the norm runs."""

    def all_reduce(gradient: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(total := gradient.clone(), group=group)
        return total

    for weight in norm.parameters(recurse=False):
        if weight.requires_grad and "summing_hook" not in vars(weight):
            vars(weight)["summing_hook"] = weight.register_hook(all_reduce)
