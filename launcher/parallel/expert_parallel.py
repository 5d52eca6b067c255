"""Expert parallelism: each rank holds some of a layer's experts, and the tokens travel to them.

transformers splits the experts and exchanges the tokens, by the model's own plan. Each layer's
experts are then an FSDP unit of their own, sharded over the ranks that hold the same ones.
"""

import inspect
from fnmatch import fnmatch
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from launcher.config.settings import EXPERT_SIZE, Settings
from launcher.diagnostics import LauncherError
from launcher.parallel.claims import Claim
from launcher.parallel.dims import ParallelDims
from launcher.parallel.units import class_names

# The style of each module or parameter of the experts, by its name and transformers' for the style.
ExpertParallelPlan = dict[str, str]

_DISPATCH, _SPLIT = "ep_dispatch_experts", "grouped_gemm"


def expert_modules(model: nn.Module) -> list[Any]:
    """Returns the modules that each hold all the experts of a layer, stacked in one tensor."""
    stacked = (m for m in model.modules() if any(p.ndim == 3 for p in m.parameters(recurse=False)))
    counted = (module for module in stacked if hasattr(module, "num_experts"))
    return [module for module in counted if len(inspect.signature(module.forward).parameters) > 1]


def plan_ep(model: Any, expert_counts: frozenset[int], settings: Settings) -> ExpertParallelPlan:
    """Returns what the model's own plan says to split, or refuses."""
    _transformers_module(settings)
    if not expert_counts:
        raise _refusal(settings, "it has no experts that are stacked in one tensor")
    for count in expert_counts:
        if count % settings.fsdp_expert_parallel_size:
            raise _refusal(settings, f"it does not divide a layer's {count} experts")
    plan: ExpertParallelPlan = {}
    paths = {module: path for path, module in model.named_modules()}
    for module in expert_modules(model):
        path = paths[module]
        if "ParamWrapper" in class_names(model.get_submodule(path.rpartition(".")[0])):
            hint = "name other layers in --lora_target_modules, such as q_proj,v_proj"
            raise _refusal(settings, "the experts have an adapter", hint)
        # The parameters come first: splitting them tells the module how many experts it keeps.
        wanted = {f"{path}.{name}": _SPLIT for name, _ in module.named_parameters()}
        for name, style in (wanted | {path: _DISPATCH}).items():
            declared = {each for rule, each in model.ep_plan.items() if fnmatch(name, rule)}
            if style not in declared:
                raise _refusal(settings, f"its config's base_model_ep_plan leaves out {name}")
            plan[name] = style
    return plan


def apply_ep(model: nn.Module, plan: ExpertParallelPlan, dims: ParallelDims) -> list[nn.Module]:
    """Leaves this rank its own experts, and returns the modules that hold them."""
    meshes, upstream = dims.expert_meshes, _transformers_module(dims.settings)
    upstream.apply_expert_parallelism(model, meshes.ep, meshes.tp, plan, "all_to_all")
    modules = [model.get_submodule(name) for name, style in plan.items() if style == _DISPATCH]
    for module in modules:  # the exchange reads its sizes on the host
        module.forward = torch.compiler.disable(module.forward)
    return modules


def shard_experts(module: Any, dims: ParallelDims, **options: Any) -> None:
    """Makes a layer's experts a unit, on the mesh of the ranks that hold the same ones."""
    mesh = dims.expert_meshes.fsdp
    placement = partial(_placement, dims.ep_size, mesh.size(-1))
    options |= {"mesh": mesh, "shard_placement_fn": placement}
    fully_shard(module, **options)
    # A rank's gradient is of its whole expert group's rows, and FSDP's mean is over its own mesh.
    # A divide factor would do as well, but takes a reduction that gloo lacks and NCCL gets wrong.
    module.set_all_reduce_hook(partial(_divide, dims.ep_size))


def ep_claim(plan: ExpertParallelPlan) -> Claim:
    expected = list(plan.values()).count(_DISPATCH)
    return Claim(
        (EXPERT_SIZE,),
        "the number of layers whose experts are split",
        lambda live: (expected, len(live.observed.expert_units)),
    )


def _divide(expert_ranks: int, gradients: torch.Tensor) -> None:
    gradients.div_(expert_ranks)
    if gradients.is_cuda:  # FSDP frees them as if only the reduce-scatter's stream had read them
        gradients.record_stream(torch.cuda.current_stream())


def _placement(expert_ranks: int, shards: int, parameter: nn.Parameter) -> Shard | None:
    """Shards within each expert if a rank has too few to share out, which would leave padding."""
    has_too_few = len(parameter) % (expert_ranks * shards)
    return Shard(1) if has_too_few and parameter.shape[1] % shards == 0 else None


def _transformers_module(settings: Settings) -> Any:
    try:
        return import_module("transformers.distributed.expert_parallel")
    except ImportError:
        version = import_module("transformers").__version__
        message = f"{EXPERT_SIZE} needs transformers' expert parallelism, which {version} lacks"
        origin, hint = settings.origin(EXPERT_SIZE), "upgrade transformers; 5.27 has it"
        raise LauncherError.of("cannot-work", message, origin, hint=hint) from None


def _refusal(settings: Settings, cause: str, hint: str | None = None) -> LauncherError:
    message = f"{EXPERT_SIZE}: {settings.fsdp_expert_parallel_size} cannot work for this model"
    origin = settings.origin(EXPERT_SIZE)
    return LauncherError.of("cannot-work", f"{message}: {cause}", origin, hint=hint)
