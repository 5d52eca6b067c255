"""Checking a profile by itself, and finding where plain `accelerate launch` would run it otherwise.

This is a model of accelerate, so that `check` need not import it. `tests/config/test_stock.py`
compares the model with the installed version.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.config import profile
from launcher.config import settings as keys
from launcher.config.document import YamlDocument, load_as_accelerate_does, read_document
from launcher.config.layers import Layer
from launcher.config.resolve import Request, resolve_leniently
from launcher.config.settings import KEYS, KEYS_BY_ANY_NAME, SETTINGS, Mesh, Settings, Strategy
from launcher.config.spellings import is_trainer_config, read_fsdp_config
from launcher.diagnostics import (
    DEFAULT,
    Diagnostic,
    LauncherError,
    Origin,
    Source,
    has_errors,
    note,
    spelled,
    warning,
)

_ONLY_HERE = "plain accelerate has no spelling for it; `launcher train` and `launcher run` apply it"
_TOP_LEVEL = {name for name, key in KEYS.items() if key.section == keys.TOP}
_TOP_LEVEL |= {*keys.SECTION_PREFIXES, *profile.FOREIGN_KEYS, "dynamo_backend"} - {"ipex_config"}
_TAKES_NULL = {keys.WRAP_POLICY, keys.WRAP_CLASSES, keys.WRAP_THRESHOLD, keys.STRATEGY}
_TAKES_NULL |= {"fsdp_backward_prefetch", "fsdp_state_dict_type", "fsdp_ignored_modules"}
# The keys that accelerate reads on both versions, under exactly these names.
_PLAIN_KEYS = (
    keys.WRAP_POLICY,
    keys.WRAP_CLASSES,
    keys.WRAP_THRESHOLD,
    "fsdp_offload_params",
    "fsdp_activation_checkpointing",
    "fsdp_activation_checkpointing_offload",
    "fsdp_state_dict_type",
)


@dataclass(frozen=True)
class Difference:
    key: str
    instead: Any  # what would run; None if accelerate would fail
    fix: str


def check_file(name: str | Path) -> tuple[Settings | None, list[Diagnostic]]:
    """Returns the file's settings, or None if it is refused, and all its diagnostics."""
    try:
        document = read_document(profile.find_profile(name), Source.PROFILE)
    except LauncherError as refusal:
        return None, list(refusal.diagnostics)
    return check_document(document)


def check_document(document: YamlDocument) -> tuple[Settings | None, list[Diagnostic]]:
    for_trainer = is_trainer_config(document)
    layer = _trainer_layer(document) if for_trainer else profile.profile_layer(document)
    settings = resolve_leniently(Request(base=[layer]))
    diagnostics = list(settings.diagnostics)
    if has_errors(diagnostics):
        return None, diagnostics
    if not for_trainer:
        for difference in stock_differences(document, settings):
            diagnostics.append(_stock_warning(difference, document, settings))
    return settings, diagnostics


def _trainer_layer(document: YamlDocument) -> Layer:
    what = "an fsdp_config for transformers' Trainer, and is checked as one"
    message = f"{document.top.name} is {what}"
    recognised = note("trainer-config", message, hint=profile.FOR_YOUR_SCRIPT)
    layer = Layer(Source.SCRIPT, KEYS_BY_ANY_NAME, diagnostics=[recognised, *document.diagnostics])
    read_fsdp_config(layer, document.items, document.top)
    return layer


def _stock_warning(
    difference: Difference, document: YamlDocument, settings: Settings
) -> Diagnostic:
    key = difference.key
    if difference.instead is None:
        message = f"plain accelerate would fail on {key}"
    else:
        instead, asked = spelled(difference.instead) or "unset", spelled(getattr(settings, key))
        message = f"plain accelerate would run {key}: {instead}, not {asked}"
    return warning("stock-differs", message, _place(document, settings, key), hint=difference.fix)


def stock_differences(document: YamlDocument, settings: Settings) -> list[Difference]:
    if (top := load_as_accelerate_does(document)) is None:
        return [Difference("a YAML tag or date", None, "write every value as plain text")]
    differences = list(_top_level(top, settings))
    if settings.use_fsdp:
        fsdp = {
            key if str(key).startswith("fsdp") else f"fsdp_{key}": value
            for key, value in _section(top, keys.FSDP).items()
        }
        differences += _fsdp_failures(fsdp, settings)
        differences += _strategy(fsdp, _section(top, keys.PARALLELISM), settings)
        differences += _dropped_keys(fsdp, settings)
    return differences


def _section(top: dict[str, Any], name: str) -> dict[str, Any]:
    return top[name] if isinstance(top.get(name), dict) else {}


def _place(document: YamlDocument, settings: Settings, key: str) -> Origin:
    if key in settings.history and settings.origin(key) != DEFAULT:
        return settings.origin(key)
    section = document.items.get(keys.FSDP)
    inner = section.value if section and isinstance(section.value, dict) else {}
    items = {profile.full_name(keys.FSDP, name): item for name, item in inner.items()}
    items |= document.items
    return items[key].origin if key in items else document.top


def _write(key: str, value: Any) -> str:
    return f"write {key}: {spelled(value)}"


def _top_level(top: dict[str, Any], settings: Settings) -> Iterator[Difference]:
    for key in top.keys() - _TOP_LEVEL:
        yield Difference(str(key), None, "it refuses top-level keys that it does not know")
    kind = top.get("distributed_type")
    if isinstance(kind, str) and kind != settings.distributed_type:
        yield Difference("distributed_type", None, _write("distributed_type", kind.upper()))
    if str(top.get("mixed_precision")).lower() not in ("none", "no", "bf16", "fp16"):
        fix = _write("mixed_precision", repr(settings.mixed_precision))
        yield Difference("mixed_precision", None, fix)
    elif settings.mixed_precision != "no" and not (top.get("mixed_precision") or top.get("fp16")):
        fix = f"{_write('mixed_precision', settings.mixed_precision)} at the top level"
        yield Difference("mixed_precision", "no", fix)
    if top.get("dynamo_backend") is False:
        yield Difference("dynamo_backend", None, "write dynamo_backend: 'NO'")
    if top.get("num_processes", -1) == -1 and kind != "NO":
        yield Difference("num_processes", None, "write num_processes: auto, or a number")
    elif settings.distributed_type in ("NO", "MULTI_CPU") and settings.ranks_per_machine > 1:
        yield Difference("num_processes", 1, "write distributed_type: MULTI_GPU")
    if not isinstance(top.get("gpu_ids"), str | None):
        yield Difference("gpu_ids", None, _write("gpu_ids", repr(spelled(settings.gpu_ids))))
    if settings.rdzv_backend != "static":
        yield Difference("rdzv_backend", "static", "also pass it --rdzv_backend c10d")
    if settings.enable_cpu_affinity:
        yield Difference("enable_cpu_affinity", False, "also pass it --enable_cpu_affinity")
    if settings.dynamo_backend != "no" and not settings.given("dynamo_use_regional_compilation"):
        fix = _write("dynamo_use_regional_compilation", True)
        yield Difference("dynamo_use_regional_compilation", False, f"{fix} in dynamo_config")


def _fsdp_failures(fsdp: dict[str, Any], settings: Settings) -> Iterator[Difference]:
    fsdp1_only = ("fsdp_forward_prefetch", "fsdp_use_orig_params", "fsdp_sync_module_states")
    unread = {keys.RESHARD} if settings.fsdp_version == 1 else set(fsdp1_only)
    both = ("fsdp_version", keys.RESHARD, "fsdp_cpu_ram_efficient_loading")
    for key in (*both, *fsdp1_only, *_PLAIN_KEYS):
        if key in fsdp and fsdp[key] is None and key not in _TAKES_NULL | unread:
            yield Difference(key, None, "remove the key, or give it a value")
    if settings.fsdp_auto_wrap_policy == "SIZE_BASED_WRAP":
        if not str(fsdp.get(keys.WRAP_THRESHOLD, 1)).isdigit():
            fix = _write(keys.WRAP_THRESHOLD, settings.fsdp_min_num_params)
            yield Difference(keys.WRAP_THRESHOLD, None, fix)
    elif settings.fsdp_auto_wrap_policy != "NO_WRAP" and fsdp.get(keys.WRAP_CLASSES):
        names = settings.fsdp_transformer_layer_cls_to_wrap
        if fsdp[keys.WRAP_CLASSES] != ",".join(names):
            fix = f"{_write(keys.WRAP_CLASSES, names)}, with no spaces"
            yield Difference(keys.WRAP_CLASSES, None, fix)
    loading = fsdp.get("fsdp_cpu_ram_efficient_loading", True)
    if loading and not fsdp.get("fsdp_sync_module_states", True):
        fix = "set it to true, or write fsdp_cpu_ram_efficient_loading: false"
        yield Difference("fsdp_sync_module_states", None, fix)


def _strategy(
    fsdp: dict[str, Any], parallelism: dict[str, Any], settings: Settings
) -> Iterator[Difference]:
    asked = settings.fsdp_sharding_strategy
    mesh = Mesh(*(_count(parallelism.get(key)) for key in (keys.REPLICATE_SIZE, keys.SHARD_SIZE)))
    if settings.fsdp_version == 1:
        if mesh != (1, 1):
            fix = f"FSDP1 takes no mesh there; remove it and {_write(keys.STRATEGY, asked)}"
            yield Difference(keys.PARALLELISM, None, fix)
        elif asked != Strategy.FULL_SHARD and keys.STRATEGY not in fsdp:
            yield Difference(keys.STRATEGY, Strategy.FULL_SHARD, _write(keys.STRATEGY, asked))
        elif asked.is_hybrid and settings.mesh.shards != settings.ranks_per_machine:
            fix = "`launcher migrate` moves the mesh to FSDP2's parallelism_config"
            yield Difference(keys.GROUP_SIZE, settings.ranks_per_machine, fix)
        return

    fix = _write(keys.RESHARD, asked.reshards)
    if asked is Strategy.NO_SHARD:
        fix = "write distributed_type: MULTI_GPU, or fsdp_version: 1 and NO_SHARD"
    elif asked.is_hybrid:
        sizes = f"{keys.REPLICATE_SIZE}: {settings.mesh.replicas} and {keys.SHARD_SIZE}"
        fix += f", and in {keys.PARALLELISM}, {sizes}: {settings.parallelism_config_dp_shard_size}"
    reshard = KEYS[keys.RESHARD].spellings.get(spelled(fsdp.get(keys.RESHARD, True)).lower())
    mesh = Mesh(mesh.replicas, mesh.shards * settings.parallelism_config_cp_size)
    if fsdp.get(keys.RESHARD, True) is not None and not isinstance(reshard, bool):
        yield Difference(keys.RESHARD, None, fix)
    elif mesh.replicas > 1 and (mesh != settings.mesh or mesh.shards == 1):
        yield Difference(keys.PARALLELISM, None, fix)
    elif settings.num_processes > 1:
        shards = settings.mesh.replicas * settings.mesh.shards // mesh.replicas
        runs = Mesh(mesh.replicas, shards).strategy(reshards=reshard is not False)
        if runs != settings.effective_strategy:
            yield Difference(keys.STRATEGY, runs, fix)


def _count(raw: Any) -> int:
    return int(raw) if str(raw).isdigit() else 1


def _dropped_keys(fsdp: dict[str, Any], settings: Settings) -> Iterator[Difference]:
    defaults = {key: SETTINGS[key].default for key in _PLAIN_KEYS} | {keys.WRAP_POLICY: "NO_WRAP"}
    if settings.is_fsdp1:
        defaults["fsdp_state_dict_type"] = "FULL_STATE_DICT"
        defaults |= {"fsdp_backward_prefetch": "NO_PREFETCH", "fsdp_forward_prefetch": False}
        unread: dict[str, Any] = {"fsdp_limit_all_gathers": True}
    else:
        unread = {"fsdp_forward_prefetch_depth": 0, "fsdp_backward_prefetch_depth": 1}
        unread[keys.EXPERT_SIZE] = 1
    for key, default in defaults.items():
        if fsdp.get(key) is None and (value := getattr(settings, key)) != default:
            yield Difference(key, default, _write(key, value))

    if settings.fsdp_reduce_dtype:
        unread["fsdp_reduce_dtype"] = settings.compute_dtype
    for key, fixed in unread.items():
        if getattr(settings, key) == fixed:
            continue
        switch = key.removesuffix("_depth")
        if key in fsdp or switch == key:
            yield Difference(key, fixed, _ONLY_HERE)
        else:
            yield Difference(switch, SETTINGS[switch].default, _ONLY_HERE)
