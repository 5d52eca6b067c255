"""Tensor parallelism by the model's own plan, with torch's styles.

What the plan does not name, and the embeddings, stay whole on each tensor rank.
"""

from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from launcher.config.settings import TENSOR_SIZE
from launcher.diagnostics import LauncherError
from launcher.model.spec import ModelBuild
from launcher.parallel.claims import Claim
from launcher.parallel.units import class_names

_STYLES: dict[str, Callable[[], Any]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": partial(ColwiseParallel, output_layouts=Replicate()),
    "rowwise_split_input": partial(RowwiseParallel, input_layouts=Replicate()),
}
_PER_HEAD = "replicated_with_grad_allreduce"  # a norm that sees only this rank's heads


def split_layers(build: ModelBuild) -> Iterator[Claim]:
    size = build.spec.settings.parallelism_config_tp_size
    if size == 1:
        return
    plan = _plan(build)
    layers = {
        part: style
        for module, style in plan.items()
        if style in _STYLES
        for part in _parts(module, style)
    }
    _check(build, layers, size)
    _check_neighbours(build, plan)
    build.split = {layer: int(style.startswith("rowwise")) for layer, style in layers.items()}

    def split(mesh: Any) -> None:
        for layer, style in layers.items():
            trained = {name: each.requires_grad for name, each in layer.named_parameters()}
            parallelize_module(layer, mesh["tp"], _STYLES[style](), src_data_rank=None)
            for name, parameter in layer.named_parameters():
                parameter.requires_grad_(trained[name])
        for norm in (module for module, style in plan.items() if style == _PER_HEAD):
            _sum_gradients_of(norm, mesh["tp"].get_group())

    build.on_the_mesh.append(split)
    yield Claim(
        (TENSOR_SIZE,),
        "the number of split matrices",
        lambda live: (len(layers), sum(map(_is_split, live.model.parameters()))),
    )


def _plan(build: ModelBuild) -> dict[nn.Module, str]:
    """Experts that a plan would split stay whole, since they come fused in one tensor."""
    said = build.base.config.get_text_config().base_model_tp_plan or {}
    plan = {
        module: style
        for path, module in build.base.get_decoder().named_modules()
        for pattern, style in said.items()
        if path.count(".") == pattern.count(".") and fnmatch(path, pattern)
        if pattern.startswith("layers.") and ".experts" not in pattern
    }
    if unknown := set(plan.values()) - {*_STYLES, _PER_HEAD}:
        raise _refusal(build, f"its plan has the style {min(unknown)}, which torch lacks")
    if not plan:
        raise _refusal(build, "its config has no base_model_tp_plan")
    return plan


def _parts(module: Any, style: str) -> list[nn.Module]:
    """Of an adapter, the matrix that has the split side is split too."""
    if "LoraLayer" not in class_names(module):
        return [module]
    side = module.lora_B if style.startswith("colwise") else module.lora_A
    return [module.base_layer, *side.values()]


def _check(build: ModelBuild, layers: dict[nn.Module, str], size: int) -> None:
    config = build.base.config.get_text_config()
    if build.spec.recipe.load_in_4bit:
        raise _refusal(build, "4-bit matrices cannot be split")
    for key in ("num_attention_heads", "num_key_value_heads"):
        if (heads := getattr(config, key, None) or size) % size:
            raise _refusal(build, f"{size} does not divide its {key}: {heads}")
    for layer, style in layers.items():
        if type(layer) is not nn.Linear:
            raise _refusal(build, f"its plan splits a {type(layer).__name__}, which is not linear")
        width = layer.out_features if style.startswith("colwise") else layer.in_features
        if width % size:
            raise _refusal(build, f"{size} does not divide a layer's width of {width}")


def _check_neighbours(build: ModelBuild, plan: dict[nn.Module, str]) -> None:
    """A weight on split activations, unknown to the plan, would get part of a gradient."""
    for module in build.base.modules():
        if any(plan.get(child) == "colwise" for child in module.children()):
            known = {
                id(p) for child in module.children() if child in plan for p in child.parameters()
            }
            for name in (name for name, each in module.named_parameters() if id(each) not in known):
                raise _refusal(build, f"its plan says nothing of {name} in {type(module).__name__}")


def _refusal(build: ModelBuild, cause: str) -> LauncherError:
    settings = build.spec.settings
    message = f"{TENSOR_SIZE}: {settings.parallelism_config_tp_size} cannot work for this model"
    return LauncherError.of("cannot-work", f"{message}: {cause}", settings.origin(TENSOR_SIZE))


def _is_split(parameter: torch.Tensor) -> bool:
    if not (isinstance(parameter, DTensor) and parameter.ndim == 2):
        return False
    axes = parameter.device_mesh.mesh_dim_names or ()
    return axes[-1:] == ("tp",) and not parameter.placements[-1].is_replicate()


def _sum_gradients_of(module: nn.Module, group: Any) -> None:
    forward = module.forward

    def with_summed_gradients(*args: Any, **kwargs: Any) -> Any:
        own = module._parameters
        summed = {
            name: _Summed.apply(each, group) for name, each in own.items() if each is not None
        }
        with patch.dict(own, summed):
            return forward(*args, **kwargs)

    module.forward = torch.compiler.disable(with_summed_gradients)


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group = group
        return weight.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        dist.all_reduce(total := gradient.clone(), group=ctx.group)
        return total, None
