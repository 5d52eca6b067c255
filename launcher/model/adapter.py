"""LoRA adapters, through peft."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch

from launcher.config.recipe import Recipe
from launcher.diagnostics import LauncherError
from launcher.extras import import_extra
from launcher.fsdp.claims import Claim
from launcher.fsdp.units import class_names
from launcher.model.blueprint import Draft, Product


def add_adapter(draft: Draft) -> Iterator[Claim]:
    recipe = draft.blueprint.recipe
    if not recipe.lora_rank:
        return
    peft = import_extra("peft", extra="lora")
    draft.model = model = _wrap(peft, draft.base, recipe)
    if draft.has_values:
        _initialize(model, recipe.seed)
    config = deepcopy(model.peft_config["default"])
    config.base_model_name_or_path, config.inference_mode = draft.blueprint.stored.address, True
    draft.product = Product(
        "adapter", _saved_names(peft, model), torch.float32, config.save_pretrained
    )
    yield Claim(
        ("lora_rank",),
        "the adapter's rank",
        lambda live: ([recipe.lora_rank], _ranks(live.model, recipe.lora_rank)),
    )


def _saved_names(peft: Any, model: Any) -> dict[str, str]:
    state = model.state_dict()
    live_names = {id(tensor): name for name, tensor in state.items()}
    saved = peft.get_peft_model_state_dict(model, state, save_embedding_layers=False)
    return {live_names[id(tensor)]: name for name, tensor in saved.items()}


def _ranks(model: torch.nn.Module, asked: int) -> list[int]:
    """peft gives experts' fused gate and up projections the rank of both together."""
    layers = (vars(module) for module in model.modules() if "LoraLayer" in class_names(module))
    found = {
        (layer.get("parameter_name"), rank) for layer in layers for rank in layer["r"].values()
    }
    return sorted({asked if each == ("gate_up_proj", 2 * asked) else each[1] for each in found})


def _wrap(peft: Any, model: Any, recipe: Recipe) -> Any:
    layers = {name.rpartition(".")[2]: name for name, m in model.named_modules() if _is_layer(m)}
    names = [name for name, _ in model.named_modules()]
    targets = [target for target in recipe.lora_target_modules if target != "all-linear"]
    for target in targets:  # peft is content when any one of them matches
        if not any(name == target or name.endswith(f".{target}") for name in names):
            raise LauncherError.of(
                "bad-value",
                f"lora_target_modules: {target} matches no module",
                recipe.origin("lora_target_modules"),
                hint=f"this model's layers are {', '.join(layers)}",
            )
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=recipe.lora_rank,
        lora_alpha=recipe.lora_alpha or 2 * recipe.lora_rank,
        lora_dropout=recipe.lora_dropout,
        target_modules=targets or "all-linear",
    )
    try:
        return peft.get_peft_model(model, config)
    except ValueError as refusal:
        raise LauncherError.of("bad-value", f"lora_target_modules: {refusal}") from None


def _initialize(model: Any, seed: int) -> None:
    """The same fp32 values on every rank, whether the model around them is loaded or empty."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            owner, _, attribute = name.rpartition(".")
            value = torch.nn.Parameter(torch.empty(parameter.shape))
            model.get_submodule(owner).register_parameter(attribute, value)
    torch.manual_seed(seed)
    for module in model.modules():
        if hasattr(module, "reset_lora_parameters"):
            module.reset_lora_parameters("default", init_lora_weights=True)


def _is_layer(module: torch.nn.Module) -> bool:
    return getattr(getattr(module, "weight", None), "ndim", 0) == 2
