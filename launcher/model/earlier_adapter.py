"""Going on with a stored adapter: its options, its config and its weights."""

from collections.abc import Callable
from typing import Any

import torch

from launcher.config.layers import Layer
from launcher.config.recipe import RECIPE_BY_ANY_NAME, Recipe
from launcher.config.recipe_rules import GRAD_ACCUM, MICRO_BATCH, check_trainable, resolve_recipe
from launcher.config.settings import Settings
from launcher.diagnostics import LauncherError, Source, error, has_errors, spelled
from launcher.model.layout import Layout
from launcher.model.stored import ADAPTER_CONFIG, StoredAdapter
from launcher.model.tensor_files import TensorFiles
from launcher.model.text_part import TextPart, all_outside
from launcher.model.vocabulary import grown
from launcher.parallel.weights import materialize

_MERGE_IT = "merge it with `launcher export --merge`, and train on from that model"
# peft's names for what we do not train, each with its plain value.
_PLAIN = {
    "peft_type": "LORA",
    "bias": "none",
    "use_dora": False,
    "trainable_token_indices": None,
    "layer_replication": None,
}
# With PiSSA, OLoRA and their like, peft changes the base's weights as it loads the adapter.
_STARTS_THAT_SPARE_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal")


def with_the_adapters_options(recipe: Recipe, adapter: StoredAdapter, settings: Settings) -> Recipe:
    """Its shape is fixed, so an option that says otherwise is refused."""
    config = adapter.config
    unusual = [key for key, plain in _PLAIN.items() if (config.get(key) or plain) != plain]
    if config.get("init_lora_weights") not in _STARTS_THAT_SPARE_THE_BASE:
        unusual.append("init_lora_weights")
    for key in unusual:
        message = f"{adapter.name} has {key}: {spelled(config[key])}, and only plain LoRA trains on"
        raise LauncherError.of("cannot-work", message, hint=_MERGE_IT)
    fixed = {"lora_rank": config["r"], "lora_alpha": config["lora_alpha"]}
    said = fixed | {"lora_dropout": config.get("lora_dropout")}
    stored = Layer.of(
        Source.RECIPE, RECIPE_BY_ANY_NAME, ((k, v, ADAPTER_CONFIG) for k, v in said.items())
    )
    given = {key: entries[-1] for key, entries in recipe.history.items() if recipe.given(key)}
    adopted = resolve_recipe(
        "train", [stored, Layer(Source.COMMAND_LINE, RECIPE_BY_ANY_NAME, given)]
    )
    targets = {name.rpartition(".")[2] for name in config.get("target_modules") or ()}
    others = [key for key, value in fixed.items() if getattr(adopted, key) != value]
    is_the_same = set(recipe.lora_target_modules) in (set(), {"all-linear"}, targets)
    others += ["lora_target_modules"] * (not is_the_same)
    found = [
        error(
            "cannot-work",
            f"{adapter.name} has another {key}",
            recipe.origin(key),
            hint=f"leave it out, or {_MERGE_IT}",
        )
        for key in others
    ]
    if has_errors(found := [*found, *check_trainable(settings, adopted)]):
        raise LauncherError(*found)
    for key in (MICRO_BATCH, GRAD_ACCUM):  # which may have followed from the global batch
        if getattr(adopted, key) != getattr(recipe, key):
            adopted = adopted.amended(key, getattr(recipe, key), recipe.origin(key))
    return adopted


def config_for_training(peft: Any, adapter: StoredAdapter, text_part: TextPart) -> Any:
    config = peft.LoraConfig.from_pretrained(str(adapter.folder))
    config.inference_mode, config.init_lora_weights, config.modules_to_save = False, True, None
    config.ensure_weight_tying = False
    if text_part.paths and config.exclude_modules == all_outside(text_part.paths.values()):
        config.exclude_modules = None
    return with_names(config, text_part.trained_name)


def with_names(config: Any, renamed: Callable[[str], str]) -> Any:
    for key in ("target_modules", "target_parameters"):
        if isinstance(names := getattr(config, key), set | list):
            setattr(config, key, sorted(map(renamed, names)))
    return config


def check_frozen_copies(layout: Layout) -> None:
    """peft saves the embedding beneath an adapted one, and would load it over the model's."""
    if not (adapter := layout.stored.adapter):
        return
    files = TensorFiles.open([adapter.weights_file])
    keys = {layout.first_name(key): key for key in layout.names}
    for key in (key for key in files.entries if ".base_layer." in key):
        name = key.removeprefix("base_model.model.").replace(".base_layer", "")
        if own_key := keys.get(layout.aliases.get(name, name)):
            copy, own = files.read(key), layout.files.read(own_key)
            if not torch.equal(copy, own.to(copy.dtype)):
                message = f"{adapter.name} holds another {name} than its model"
                raise LauncherError.of("cannot-work", message, hint=_MERGE_IT)


def load_adapter_weights(
    adapter: StoredAdapter, model: torch.nn.Module, names: dict[str, str], *, has_values: bool
) -> None:
    """`names` are those in the adapter's file, and live. Without values, it only checks."""
    files, state = TensorFiles.open([adapter.weights_file]), model.state_dict(keep_vars=True)
    # peft also saves the frozen embedding beneath an adapted one.
    unknown = [key for key in files.entries if key not in names and ".base_layer." not in key]
    whole = tuple(f".{name}.weight" for name in adapter.config.get("modules_to_save") or ())
    trained = (key for key in names if ".lora_" in key or key.endswith(whole))
    lacking = [key for key in trained if key not in files.entries]
    if unknown or lacking:
        problem = (
            f"holds {unknown[0]}, which this model has no place for"
            if unknown
            else f"lacks {lacking[0]}"
        )
        raise LauncherError.of("bad-weights", f"{adapter.name} {problem}", hint=_MERGE_IT)
    values: dict[str, torch.Tensor] = {}
    for key, name in names.items():
        if key not in files.entries:
            continue
        value = files.read(key).float()
        if not torch.equal(values.setdefault(name, value), value):
            message = f"{adapter.name} has trained {name} apart from the weight that it is tied to"
            raise LauncherError.of("cannot-work", message, hint=_MERGE_IT)
    for name, value in values.items() if has_values else ():
        materialize(state[name], grown(value, len(state[name])))
