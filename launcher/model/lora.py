"""LoRA through peft: adding a new adapter, or going on with a stored one.

Modules that are saved beside an adapter are simply trained in place. peft's own wrapper would keep
a frozen copy of each, and untie a tied pair.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from typing import Any, cast

import torch

from launcher.diagnostics import LauncherError, note
from launcher.libraries import import_extra
from launcher.model.safetensors_io import TensorFiles
from launcher.model.spec import MERGE_THE_ADAPTER, ModelBuild, SavedState
from launcher.model.state_dict_adapter import Layout, TextPart, all_outside, path_of
from launcher.model.stored import StoredAdapter, address_of, grown
from launcher.parallel.claims import Claim
from launcher.parallel.units import class_names
from launcher.parallel.weights import materialize

_ALL_LINEAR = "all-linear"
PEFT_PREFIX = "base_model.model."  # what peft puts before every name


def add_adapter(build: ModelBuild) -> Iterator[Claim]:
    recipe, earlier = build.spec.recipe, build.spec.stored.adapter
    if not recipe.lora_rank:
        return
    peft = import_extra("peft", extra="lora")
    whole = _trained_whole(build)
    config = _stored_config(peft, earlier, build.text_part) if earlier else _new_config(peft, build)
    config.lora_dropout = recipe.lora_dropout
    _exclude(config, build.text_part, whole)
    build.model = model = _wrap(peft, build, config)
    _refuse_bare_parameters_on_fsdp1(build, model.peft_config["default"])
    _refuse_what_is_adapted_and_saved(build, whole)
    _refuse_an_adapter_in_the_routers_loss(build)
    if build.has_values:
        _initialize(model, recipe.seed)
    for path in whole:
        build.base.get_submodule(path).requires_grad_(True)
    names = _saved_names(peft, build, whole)
    build.saved_state = SavedState("adapter", names, _saved_config(build, whole))
    if earlier:
        _load_stored_weights(earlier, build)
    total = sum(each.numel() for each in model.parameters())
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    build.options.remarks.append(
        f"LoRA trains {trained:,} parameters, {trained / total:.2%} of all"
    )
    yield _rank_claim(recipe.lora_rank, earlier)


def check_frozen_copies(layout: Layout) -> None:
    """Refuses a changed copy of an adapted embedding: peft saves one, and would load it."""
    if not (adapter := layout.stored.adapter):
        return
    files = TensorFiles.open([adapter.weights_file])
    keys = {layout.first_name(key): key for key in layout.names}
    for key in (key for key in files.entries if ".base_layer." in key):
        name = key.removeprefix(PEFT_PREFIX).replace(".base_layer", "")
        if own_key := keys.get(layout.aliases.get(name, name)):
            copy, own = files.read(key), layout.files.read(own_key)
            if not torch.equal(copy, own.to(copy.dtype)):
                message = f"{adapter.name} holds another {name} than its model"
                raise LauncherError.of("cannot-work", message, hint=MERGE_THE_ADAPTER)


def _trained_whole(build: ModelBuild) -> list[str]:
    """Returns the paths of the modules saved beside the adapter. A tied pair goes together."""
    spec, base = build.spec, build.base
    recipe, modules, earlier = spec.recipe, _modules(build), spec.stored.adapter
    named = list(recipe.lora_modules_to_save or ())
    if earlier:
        named += earlier.config.get("modules_to_save") or ()
    paths = [path for name in named for path in _matches(build, name)]
    if earlier and named:  # older peft took any suffix of a path, so "norm" was every norm
        held, own_name = TensorFiles.open([earlier.weights_file]).entries, build.text_part.own_name
        suffixed = (path for path in modules if path.endswith(tuple(named)))
        paths += [path for path in suffixed if f"{PEFT_PREFIX}{own_name(path)}.weight" in held]
    edges = [path_of(m, base) for m in (base.get_input_embeddings(), base.get_output_embeddings())]
    is_targeted = any(_is_called(p, name) for p in edges for name in recipe.lora_target_modules)
    is_left_to_us = recipe.lora_modules_to_save is None and not is_targeted
    has_new_tokens = spec.stored.vocabulary_in_files or (spec.has_new_tokens and is_left_to_us)
    if has_new_tokens and not set(edges) <= set(paths):
        if is_targeted or recipe.lora_modules_to_save == ():
            key = "lora_target_modules" if is_targeted else "lora_modules_to_save"
            message = f"new tokens need {' and '.join(edges)} trained in full, which {key} prevents"
            hint = "leave them out of it" if is_targeted else "leave it out"
            raise LauncherError.of("cannot-work", message, recipe.origin(key), hint=hint)
        message = f"the model has new tokens to learn, so {' and '.join(edges)} are trained whole"
        build.remarks.append(note("modules-to-save", message))
        paths += edges
    if modules[edges[0]].weight is modules[edges[1]].weight and set(edges) & set(paths):
        paths += edges
    return sorted(set(paths))


def _new_config(peft: Any, build: ModelBuild) -> Any:
    recipe = build.spec.recipe
    named = [name for name in recipe.lora_target_modules if name != _ALL_LINEAR]
    takes_all = _ALL_LINEAR in recipe.lora_target_modules or not named
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=recipe.lora_rank,
        lora_alpha=recipe.lora_alpha or 2 * recipe.lora_rank,
        target_modules=_ALL_LINEAR if takes_all else named,
    )
    if takes_all and any(hasattr(each, "A_log") for each in build.base.modules()):
        try:  # peft refuses the output projection of some families' Mamba layers
            peft.get_peft_model(build.spec.stored.empty_model(), deepcopy(config))
        except ValueError:
            config.exclude_modules = ["mixer.out_proj"]
    if named and takes_all:  # peft takes that word only alone
        config = peft.get_peft_model(build.spec.stored.empty_model(), config).peft_config["default"]
        config.target_modules = {*config.target_modules, *named}
    return config


def _stored_config(peft: Any, adapter: StoredAdapter, text_part: TextPart) -> Any:
    config = peft.LoraConfig.from_pretrained(str(adapter.folder))
    config.inference_mode, config.init_lora_weights, config.modules_to_save = False, True, None
    config.ensure_weight_tying = False
    if text_part.paths and config.exclude_modules == all_outside(text_part.paths.values()):
        config.exclude_modules = None
    return _with_names(config, text_part.trained_name)


def _exclude(config: Any, text_part: TextPart, whole: list[str]) -> None:
    """Keeps the adapter off what is not for text, and off what is trained whole."""
    patterns = [all_outside(text_part.paths)] if text_part.paths else []
    patterns += [rf"{re.escape(path)}(\..*)?" for path in whole]
    if patterns:
        names = config.exclude_modules or ()
        earlier = [names] if isinstance(names, str) else [rf"(.*\.)?{re.escape(n)}" for n in names]
        config.exclude_modules = "|".join(f"(?:{each})" for each in (*earlier, *patterns))


def _refuse_an_adapter_in_the_routers_loss(build: ModelBuild) -> None:
    paths = (path for path, _ in build.base.named_modules() if ".lora_" in path)
    if any(map(build.gives_router_logits, paths)):
        message = "this transformers would take the outputs of an adapter for the router's logits"
        hint = "upgrade transformers, or leave the router out of --lora_target_modules"
        raise LauncherError.of("cannot-work", message, hint=hint)


def _wrap(peft: Any, build: ModelBuild, config: Any) -> Any:
    key = "lora_target_modules"
    paths, layers = _modules(build), _layer_names(build)  # before peft adds its own
    try:
        model = peft.get_peft_model(build.base, config)
    except ValueError as refusal:
        raise _bad_value(build, key, str(refusal), layers) from None
    if not build.spec.stored.adapter:
        # peft is content when any one matches. Experts' names it takes out, and finds itself.
        kept = model.peft_config["default"].target_modules
        for name in build.spec.recipe.lora_target_modules:
            if name != _ALL_LINEAR and name in kept and not any(_is_called(p, name) for p in paths):
                raise _bad_value(build, key, f"{name} matches no module", layers)
    return model


def _refuse_bare_parameters_on_fsdp1(build: ModelBuild, config: Any) -> None:
    """Refuses them because peft parametrizes them, and FSDP1 puts plain views in their place."""
    settings = build.spec.settings
    if settings.is_fsdp1 and config.target_parameters:
        names = sorted({".".join(name.split(".")[-2:]) for name in config.target_parameters})
        message = f"fsdp_version: 1 cannot train an adapter on {', '.join(names)}"
        example = "--lora_target_modules q_proj,k_proj,v_proj,o_proj"
        hint = f"pass --fsdp_version 2, or name other layers, as in {example}"
        raise LauncherError.of("cannot-work", message, settings.origin("fsdp_version"), hint=hint)


def _refuse_what_is_adapted_and_saved(build: ModelBuild, whole: list[str]) -> None:
    """Refuses a router, say: peft adapts it even if it is excluded, and then cannot load it."""
    for path in whole:
        if any("LoraLayer" in class_names(m) for m in build.base.get_submodule(path).modules()):
            origin = build.spec.recipe.origin("lora_modules_to_save")
            message = f"{path} cannot be both adapted and in lora_modules_to_save"
            hint = "name the other layers in --lora_target_modules"
            raise LauncherError.of("cannot-work", message, origin, hint=hint)


def _initialize(model: Any, seed: int) -> None:
    """Draws the same fp32 adapter on every rank, whether the model is loaded or empty."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            owner, _, attribute = name.rpartition(".")
            value = torch.nn.Parameter(torch.empty(parameter.shape))
            model.get_submodule(owner).register_parameter(attribute, value)
    torch.manual_seed(seed)
    for module in model.modules():
        if hasattr(module, "reset_lora_parameters"):
            module.reset_lora_parameters("default", init_lora_weights=True)


def _saved_names(peft: Any, build: ModelBuild, whole: list[str]) -> dict[str, str]:
    state = build.model.state_dict(keep_vars=True)
    first_names = {id(tensor): name for name, tensor in reversed(state.items())}
    saved = peft.get_peft_model_state_dict(build.model, state, save_embedding_layers=False)
    prefixes = tuple(f"{PEFT_PREFIX}{path}." for path in whole)
    saved |= {name: each for name, each in state.items() if name.startswith(prefixes)}
    own_name = build.text_part.own_name
    return {
        PEFT_PREFIX + own_name(name.removeprefix(PEFT_PREFIX)): first_names[id(each)]
        for name, each in saved.items()
    }


def _saved_config(build: ModelBuild, whole: list[str]) -> Any:
    """Returns the adapter's config, with the names that the model has in its own class."""
    stored, part = build.spec.stored, build.text_part
    config = deepcopy(cast(Any, build.model).peft_config["default"])
    config.base_model_name_or_path, config.revision = address_of(stored.name), stored.commit
    config.inference_mode = True
    config.modules_to_save = list(map(part.own_name, whole)) or None
    config.exclude_modules = all_outside(part.paths.values()) if part.paths else None
    if stored.adapter and (excluded := stored.adapter.config.get("exclude_modules")):
        config.exclude_modules = excluded
    return _with_names(config, part.own_name)


def _with_names(config: Any, renamed: Callable[[str], str]) -> Any:
    for key in ("target_modules", "target_parameters"):
        if isinstance(names := getattr(config, key), set | list):
            setattr(config, key, sorted(map(renamed, names)))
    return config


def _load_stored_weights(adapter: StoredAdapter, build: ModelBuild) -> None:
    """Fills the model from the adapter's file. For a model without values, it only checks."""
    files, names = TensorFiles.open([adapter.weights_file]), build.saved_state.names
    # peft also saves the frozen embedding beneath an adapted one.
    unknown = [key for key in files.entries if key not in names and ".base_layer." not in key]
    whole = tuple(f".{name}.weight" for name in adapter.config.get("modules_to_save") or ())
    trained = (key for key in names if ".lora_" in key or key.endswith(whole))
    lacking = [key for key in trained if key not in files.entries]
    if unknown:
        message = f"{adapter.name} holds {unknown[0]}, which this model has no place for"
        raise LauncherError.of("bad-weights", message, hint=MERGE_THE_ADAPTER)
    if lacking:
        message = f"{adapter.name} lacks {lacking[0]}"
        raise LauncherError.of("bad-weights", message, hint=MERGE_THE_ADAPTER)
    values: dict[str, torch.Tensor] = {}
    for key, name in names.items():
        if key not in files.entries:
            continue
        value = files.read(key).float()
        if not torch.equal(values.setdefault(name, value), value):
            message = f"{adapter.name} has trained {name} apart from the weight that it is tied to"
            raise LauncherError.of("cannot-work", message, hint=MERGE_THE_ADAPTER)
    if build.has_values:
        state = build.model.state_dict(keep_vars=True)
        for name, value in values.items():
            materialize(state[name], grown(value, len(state[name])))


def _rank_claim(asked: int, earlier: StoredAdapter | None) -> Claim:
    own_ranks = set((earlier.config.get("rank_pattern") or {}).values()) if earlier else set()
    fused = ("gate_up_proj", 2 * asked)  # peft gives experts' fused projections the rank of both

    def compare(live: Any) -> tuple[list[int], list[int]]:
        layers = (vars(m) for m in live.model.modules() if "LoraLayer" in class_names(m))
        found = {(each.get("parameter_name"), r) for each in layers for r in each["r"].values()}
        ranks = {asked if (name, r) == fused or r in own_ranks else r for name, r in found}
        return [asked], sorted(ranks)

    return Claim(("lora_rank",), "the adapter's rank", compare)


def _modules(build: ModelBuild) -> dict[str, Any]:
    return {path: m for path, m in build.base.named_modules() if build.text_part.holds(path)}


def _is_called(path: str, name: str) -> bool:
    return path == name or path.endswith(f".{name}")


def _matches(build: ModelBuild, name: str) -> list[str]:
    """Returns the paths that a name in `lora_modules_to_save` stands for."""
    own_name, paths = build.text_part.own_name, _modules(build)
    if found := [p for p in paths if _is_called(p, name) or _is_called(own_name(p), name)]:
        return found
    problem = f"{name} matches no module"
    raise _bad_value(build, "lora_modules_to_save", problem, _layer_names(build))


def _layer_names(build: ModelBuild) -> Iterable[str]:
    return dict.fromkeys(
        path.rpartition(".")[2]
        for path, module in _modules(build).items()
        if getattr(getattr(module, "weight", None), "ndim", 0) == 2
    )


def _bad_value(build: ModelBuild, key: str, problem: str, layers: Iterable[str]) -> LauncherError:
    origin, hint = build.spec.recipe.origin(key), f"this model's layers are {', '.join(layers)}"
    return LauncherError.of("bad-value", f"{key}: {problem}", origin, hint=hint)
