"""An accelerate config file as a layer."""

import os
from pathlib import Path

from launcher.config.document import Document, Item, read_document
from launcher.config.layers import Layer, canonical
from launcher.config.options import Option
from launcher.config.settings import FSDP, KEYS, KEYS_BY_ANY_NAME, SECTION_PREFIXES, TOP
from launcher.config.trainer_arguments import is_trainer_config, read_fsdp_string
from launcher.diagnostics import LauncherError, Origin, Source, did_you_mean, spelled, warning

AUTO = "auto"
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


def read_profile(name: str | Path) -> Layer:
    return profile_layer(read_document(find_profile(name), Source.PROFILE))


def profile_layer(document: Document) -> Layer:
    if is_trainer_config(document):
        raise LauncherError.of(
            "trainer-config",
            f"{document.top.name} is an fsdp_config for transformers' Trainer, not a profile",
            document.top,
            hint="give it to your script as fsdp_config, and start that with `launcher run`",
        )
    layer = Layer(Source.PROFILE, KEYS_BY_ANY_NAME, diagnostics=list(document.diagnostics))
    for name, item in document.items.items():
        section = canonical(name)
        if section not in SECTION_PREFIXES:
            _read_key(layer, TOP, name, item)
        elif isinstance(item.value, dict):
            for inner_name, inner_item in item.value.items():
                _read_key(layer, section, inner_name, inner_item)
        elif item.value:
            layer.refuse("bad-value", f"{name} takes indented `key: value` lines", item.origin)
    if not any(canonical(name) == "distributed_type" and item.value
               for name, item in document.items.items()):  # fmt: skip
        hint = "add `distributed_type: FSDP`"
        layer.refuse("missing-key", "distributed_type is missing", document.top, hint=hint)
    return layer


def full_name(section: str, name: str) -> str:
    """Inside a section, a key may go without the section's prefix."""
    key, prefix = canonical(name), SECTION_PREFIXES.get(section, "")
    return key if key.startswith(prefix.rstrip("_")) else prefix + key


def _read_key(layer: Layer, section: str, name: str, item: Item) -> None:
    key = full_name(section, name)
    option = KEYS_BY_ANY_NAME.get(key)
    if key in FOREIGN_KEYS:
        _read_foreign_key(layer, key, item)
    elif (section, key) == (FSDP, "fsdp"):
        read_fsdp_string(layer, item.plain(), item.origin)
    elif option and (option.section == section or key == "dynamo_backend"):
        layer.read(key, item.plain(), item.origin)
        if key != option.name:
            message = f"{name} is read as {option.name}"
            hint = f"rename it to {option.name}"
            layer.diagnostics.append(warning("legacy-key", message, item.origin, hint=hint))
    elif elsewhere := option or KEYS_BY_ANY_NAME.get(canonical(name)):
        _refuse_misplaced(layer, name, elsewhere, item.origin)
    elif not _only_holds_an_anchor(item):
        nearest = did_you_mean(key, [*KEYS, *SECTION_PREFIXES, *FOREIGN_KEYS])
        hint = _WISHED_FOR.get(key) or nearest or "remove it; `launcher schema` lists the keys"
        layer.refuse("unknown-key", f"{name} is not a setting", item.origin, hint=hint)


def _only_holds_an_anchor(item: Item) -> bool:
    """As in `common: &common ...`. Its keys are read where it is merged."""
    uses = item.value_node.start_mark.buffer or ""
    anchor = item.origin.text.partition("&")[2].split()[:1]
    return bool(anchor) and isinstance(item.value, dict) and f"*{anchor[0]}" in uses


def _refuse_misplaced(layer: Layer, name: str, option: Option, origin: Origin) -> None:
    if option.section is None:
        hint = f"accelerate has no such key; pass --{option.name} instead"
    elif option.section == TOP:
        hint = "move it to the top level, without indentation"
    else:
        hint = f"indent it under {option.section}"
    layer.refuse("misplaced-key", f"{name} does not belong here", origin, hint=hint)


def _read_foreign_key(layer: Layer, key: str, item: Item) -> None:
    value = item.plain()
    text = spelled(value).lower().replace("false", "no")
    if not value or text == FOREIGN_KEYS[key].replace("false", "no") or value == {"ipex": "false"}:
        return
    said = key if isinstance(value, dict) else f"{key}: {spelled(value)}"
    if key in _UNSUPPORTED:
        layer.refuse("unsupported", f"{said} is not supported", item.origin, hint=_UNSUPPORTED[key])
    else:
        message = f"{said} has no effect: only another back end reads it"
        layer.diagnostics.append(warning("no-effect", message, item.origin, hint="remove it"))
