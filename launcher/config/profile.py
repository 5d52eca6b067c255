"""Reading accelerate's config files and environment variables as layers, and writing a profile."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from launcher.config import settings as keys
from launcher.config.document import Item, YamlDocument, read_document
from launcher.config.layers import Layer, canonical
from launcher.config.options import Option
from launcher.config.settings import KEYS, KEYS_BY_ANY_NAME, SETTINGS, Settings
from launcher.config.spellings import is_trainer_config, read_fsdp_string
from launcher.diagnostics import LauncherError, Origin, Source, did_you_mean, spelled

AUTO = "auto"
FOR_YOUR_SCRIPT = "give it to your script as fsdp_config, and start that with `launcher run`"
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the profiles inside the package; a checkout keeps them beside it.
SHIPPED = next(
    folder
    for folder in (_PACKAGE / "accelerate_configs", _PACKAGE.parent / "accelerate_configs")
    if folder.is_dir()
)

# Keys of other back ends, each with the value that accelerate's wizard writes regardless.
FOREIGN_KEYS = {
    "compute_environment": "local_machine",
    "downcast_bf16": "no",
    "main_training_function": "main",
    **dict.fromkeys(["tpu_use_cluster", "tpu_use_sudo"], "false"),
    **dict.fromkeys(["tpu_env", "tpu_name", "tpu_zone", "tpu_vm", "commands", "command_file"], ""),
    **dict.fromkeys(["deepspeed_config", "megatron_lm_config", "ipex_config"], ""),
    **dict.fromkeys(["fp8_config", "mpirun_config"], ""),
    "parallelism_config_sp_size": "1",
    "parallelism_config_sp_backend": "deepspeed",
    "parallelism_config_sp_seq_length": "",
    "parallelism_config_sp_seq_length_is_variable": "true",
    "parallelism_config_sp_attn_implementation": "sdpa",
}
# Those of them that ask for a different run, with the way out.
_UNSUPPORTED = {
    "compute_environment": "only LOCAL_MACHINE runs here, not SageMaker",
    "fp8_config": "use mixed_precision: bf16",
    "mpirun_config": "start the launcher once on each machine, with --machine_rank",
    "parallelism_config_sp_size": "sequence parallelism needs DeepSpeed; FSDP2 has cp_size",
}
# Keys that people expect accelerate to have.
_WISHED_FOR = {
    "fsdp_mixed_precision_policy": "use mixed_precision and fsdp_reduce_dtype",
    "fsdp_device_mesh_shape": "use fsdp_shard_group_size, or parallelism_config",
    "fsdp_device_mesh_dim_names": "remove it; the mesh is always replicas by shards",
    "gradient_accumulation_steps": "it is a training option: pass it as a flag, or in a recipe",
}

_OUR_PREFIXES = ("FSDP_", "PARALLELISM_CONFIG_")
# accelerate would let these beat the arguments of a script.
_NEVER_APPLIED = (
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
    "ACCELERATE_TORCH_DEVICE",
    "ACCELERATE_USE_DEEPSPEED",
    "ACCELERATE_USE_MEGATRON_LM",
)

_exported: dict[str, str] = {}
_displaced: dict[str, str] = {}

_ALWAYS = ("distributed_type", "mixed_precision", "num_processes", "fsdp_version", keys.WRAP_POLICY)


_SHIPPED_RANKS = 4


def shipped_profiles() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}


def is_auto(name: str | Path | None) -> bool:
    return name is not None and canonical(str(name)) == AUTO and not os.path.isfile(name)


def find_profile(name: str | Path) -> Path:
    if is_auto(name):
        message = "the auto profile chooses by the model and the data, which are not known here"
        hint = "`launcher plan --profile auto --output FILE` writes its choice as a profile"
        raise LauncherError.of("no-profile", message, hint=hint)
    shipped = shipped_profiles()
    short_name = canonical(str(name)).removesuffix(".yaml")
    path = Path(os.path.expanduser(name))
    if short_name in shipped and not os.path.isfile(path):
        return shipped[short_name]
    if not os.path.exists(path):
        nearest = did_you_mean(short_name, [*shipped, AUTO])
        hint = nearest or f"the shipped ones are {', '.join(shipped)}"
        raise LauncherError.of("no-profile", f"{name} is not a file or a profile's name", hint=hint)
    return path


def is_shipped_as_it_is(name: str | Path) -> bool:
    """Whether it is a shipped profile whose number of ranks is only the least to show its mesh."""
    is_shipped = find_profile(name).resolve() in map(Path.resolve, shipped_profiles().values())
    return is_shipped and read_profile(name).get("num_processes") == _SHIPPED_RANKS


def read_profile(name: str | Path) -> Layer:
    return profile_layer(read_document(find_profile(name), Source.PROFILE))


def profile_layer(document: YamlDocument) -> Layer:
    if is_trainer_config(document):
        message = f"{document.top.name} is an fsdp_config for transformers' Trainer, not a profile"
        raise LauncherError.of("trainer-config", message, document.top, hint=FOR_YOUR_SCRIPT)
    layer = Layer(Source.PROFILE, KEYS_BY_ANY_NAME, diagnostics=list(document.diagnostics))
    for name, item in document.items.items():
        section = canonical(name)
        if section not in keys.SECTION_PREFIXES:
            _read_key(layer, keys.TOP, name, item)
        elif isinstance(item.value, dict):
            for inner_name, inner_item in item.value.items():
                _read_key(layer, section, inner_name, inner_item)
        elif item.value:
            layer.refuse("bad-value", f"{name} takes indented `key: value` lines", item.origin)
    with_values = [canonical(name) for name, item in document.items.items() if item.value]
    if "distributed_type" not in with_values:
        hint = "add `distributed_type: FSDP`"
        layer.refuse("missing-key", "distributed_type is missing", document.top, hint=hint)
    return layer


def full_name(section: str, name: str) -> str:
    """Returns a key's name with its section's prefix, which a file may leave out."""
    key, prefix = canonical(name), keys.SECTION_PREFIXES.get(section, "")
    return key if key.startswith(prefix.rstrip("_")) else prefix + key


def _read_key(layer: Layer, section: str, name: str, item: Item) -> None:
    key = full_name(section, name)
    option = KEYS_BY_ANY_NAME.get(key)
    if key in FOREIGN_KEYS:
        _read_foreign_key(layer, key, item)
    elif (section, key) == (keys.FSDP, "fsdp"):
        read_fsdp_string(layer, item.plain(), item.origin)
    elif option and (option.section == section or key == "dynamo_backend"):
        layer.read(key, item.plain(), item.origin)
        if key != option.name:
            message = f"{name} is read as {option.name}"
            layer.warn("legacy-key", message, item.origin, hint=f"rename it to {option.name}")
    elif elsewhere := option or KEYS_BY_ANY_NAME.get(canonical(name)):
        _refuse_misplaced(layer, name, elsewhere, item.origin)
    elif not _only_holds_an_anchor(item):
        nearest = did_you_mean(key, [*KEYS, *keys.SECTION_PREFIXES, *FOREIGN_KEYS])
        hint = _WISHED_FOR.get(key) or nearest or "remove it; `launcher schema` lists the keys"
        layer.refuse("unknown-key", f"{name} is not a setting", item.origin, hint=hint)


def _only_holds_an_anchor(item: Item) -> bool:
    """Whether the item is as in `common: &common ...`, whose keys are read where it is merged."""
    uses = item.value_node.start_mark.buffer or ""
    anchor = item.origin.text.partition("&")[2].split()[:1]
    return bool(anchor) and isinstance(item.value, dict) and f"*{anchor[0]}" in uses


def _refuse_misplaced(layer: Layer, name: str, option: Option, origin: Origin) -> None:
    if option.section is None:
        hint = f"accelerate has no such key; pass --{option.name} instead"
    elif option.section == keys.TOP:
        hint = "move it to the top level, without indentation"
    else:
        hint = f"indent it under {option.section}"
    layer.refuse("misplaced-key", f"{name} does not belong here", origin, hint=hint)


def _read_foreign_key(layer: Layer, key: str, item: Item) -> None:
    value = item.plain()
    text = spelled(value).lower().replace("false", "no")
    if not value or text == FOREIGN_KEYS[key].replace("false", "no") or value == {"ipex": "false"}:
        return
    subject = key if isinstance(value, dict) else f"{key}: {spelled(value)}"
    if key in _UNSUPPORTED:
        message = f"{subject} is not supported"
        layer.refuse("unsupported", message, item.origin, hint=_UNSUPPORTED[key])
    else:
        message = f"{subject} has no effect: only another back end reads it"
        layer.warn("no-effect", message, item.origin, hint="remove it")


def _variable(option: Option) -> str | None:
    prefixes = {keys.FSDP: "", keys.PARALLELISM: "", keys.DYNAMO: "ACCELERATE_"}
    prefix = prefixes.get(option.section or "")
    return option.variable or (None if prefix is None else prefix + option.name.upper())


VARIABLES = {name: option for option in KEYS.values() if (name := _variable(option))}


def steers_accelerate(name: str) -> bool:
    return (
        name in VARIABLES
        or name in (*_NEVER_APPLIED, "ACCELERATE_USE_PARALLELISM_CONFIG")
        or name.startswith(_OUR_PREFIXES)
    )


def take_variables() -> dict[str, str]:
    return {name: os.environ.pop(name) for name in list(os.environ) if steers_accelerate(name)}


def export(variables: Mapping[str, str]) -> None:
    """Replaces accelerate's variables in this process, and remembers what the user had set."""
    _displaced.update(users_variables())
    take_variables()
    os.environ.update(variables)
    _exported.update(variables)


def users_variables() -> dict[str, str]:
    """Returns the variables without our exports, which must not leak into the next resolution."""
    current = {name: value for name, value in os.environ.items() if steers_accelerate(name)}
    return _displaced | dict(current.items() - _exported.items())


def read_environment(environ: Mapping[str, str], *, beside_profile: bool) -> Layer:
    layer = Layer(Source.ENVIRONMENT, KEYS_BY_ANY_NAME)
    for name, value in sorted(environ.items()):
        if not (value and steers_accelerate(name)):
            continue
        origin, option = Origin(Source.ENVIRONMENT, name), VARIABLES.get(name)
        if option and not beside_profile:
            layer.read(option.name, value, origin)
        elif option:
            message = f"{name}={value} is not used, because there is a profile"
            hint = f"unset it, or pass --{option.name}"
            layer.warn("set-aside", message, origin, hint=hint)
        elif name != "ACCELERATE_USE_PARALLELISM_CONFIG":  # the sizes speak for themselves
            message = f"{name}={value} is not used: it is not one of the settings"
            nearest = did_you_mean(name, VARIABLES) if name.startswith(_OUR_PREFIXES) else None
            layer.warn("set-aside", message, origin, hint=nearest or "unset it")
    return layer


def profile_text(settings: Settings, comment: str) -> str:
    """Returns the settings as a profile, without those that have no place there, like `device`."""
    values = {
        key: value
        for key, value in settings.values().items()
        if key in _ALWAYS or (settings.given(key) and not _is_default(settings, key))
    }
    for key in (keys.STRATEGY, keys.GROUP_SIZE, keys.REPLICATE_SIZE, keys.SHARD_SIZE):
        values.pop(key, None)
    if settings.history["num_processes"][-1].written_as and not _has_a_mesh(settings):
        values["num_processes"] = "auto"
    profile: dict[str, Any] = {}
    for key, value in (values | _sharding(settings)).items():
        section = KEYS[key].section
        if section is not None and (settings.use_fsdp or section != keys.FSDP):
            (profile.setdefault(section, {}) if section else profile)[key] = value
    return yaml_text(dict(sorted(profile.items(), key=lambda each: type(each[1]) is dict)), comment)


def yaml_text(content: Mapping[str, Any], comment: str) -> str:
    lines = "".join(f"# {line}\n" for line in comment.splitlines())
    return lines + yaml.safe_dump(json.loads(json.dumps(content)), sort_keys=False)


def _is_default(settings: Settings, key: str) -> bool:
    """Whether a profile may leave `key` out. FSDP1 has defaults of its own, so its keys stay."""
    is_usual = getattr(settings, key) == SETTINGS[key].default
    return is_usual and not (settings.is_fsdp1 and KEYS[key].section == keys.FSDP)


def _has_a_mesh(settings: Settings) -> bool:
    is_split = any(getattr(settings, key) > 1 for key in keys.MODEL_PARALLEL_SIZES)
    return is_split or (settings.is_fsdp2 and settings.mesh.replicas > 1)


def _sharding(settings: Settings) -> dict[str, Any]:
    """Returns the strategy and the mesh as plain accelerate needs them for this FSDP version."""
    if not settings.use_fsdp:
        return {}
    strategy = settings.fsdp_sharding_strategy
    if settings.is_fsdp1:
        group = {keys.GROUP_SIZE: settings.fsdp_shard_group_size}
        return {keys.RESHARD: strategy} | (group if settings.given(keys.GROUP_SIZE) else {})
    sizes = {key: getattr(settings, key) for key in (keys.REPLICATE_SIZE, keys.SHARD_SIZE)}
    return {keys.RESHARD: strategy.reshards} | (sizes if _has_a_mesh(settings) else {})
