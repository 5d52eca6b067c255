"""Rewriting a profile for FSDP2, with the same meaning here and under plain accelerate."""

from collections.abc import Iterator
from typing import Any

from launcher.config.check import check_document
from launcher.config.document import Document, parse_document
from launcher.config.editing import Editor
from launcher.config.layers import canonical
from launcher.config.profile import FOREIGN_KEYS, full_name, profile_layer
from launcher.config.resolve import Request, resolve
from launcher.config.settings import (
    DYNAMO,
    GROUP_SIZE,
    KEYS_BY_ANY_NAME,
    PARALLELISM,
    REPLICATE_SIZE,
    RESHARD,
    SECTION_PREFIXES,
    SETTINGS,
    SHARD_SIZE,
    STRATEGY,
    TOP,
    WRAP_POLICY,
    Settings,
    Strategy,
)
from launcher.diagnostics import (
    Diagnostic,
    LauncherError,
    Source,
    has_errors,
    note,
    spelled,
    warning,
)

_FSDP1_ONLY = {
    "fsdp_use_orig_params": "FSDP2 always keeps the original parameters",
    "fsdp_limit_all_gathers": "FSDP2 always bounds the gathered units",
}
_SHORTHANDS = ("fsdp", "fsdp_mixed_precision", "fp16")


def migrate(document: Document) -> tuple[str, list[Diagnostic]]:
    """The new text, and what did not carry over."""
    layer = profile_layer(document)
    settings = resolve(Request(base=[layer]))
    if not settings.use_fsdp:
        return document.text, [note("no-fsdp", "this profile does not use FSDP: nothing changes")]

    count_is_open = layer.get("num_processes") in (None, "auto")
    values = {key: getattr(settings, key) for key in layer.entries if key in SETTINGS}
    if count_is_open:  # the resolved sizes are those of a made-up count
        values |= {key: layer.get(key) for key in (REPLICATE_SIZE, SHARD_SIZE) if key in values}
    values |= {"num_processes": layer.get("num_processes") or "auto"}
    values |= {"gpu_ids": spelled(settings.gpu_ids) or "all"} if "gpu_ids" in values else {}
    values |= _implied(settings) | _for_fsdp2(settings)
    values |= _strategy(settings, count_is_open=count_is_open)

    editor = Editor(document)
    _use_current_names(editor, strategy_key=RESHARD if values[STRATEGY] is None else STRATEGY)
    for key, value in values.items():
        section = KEYS_BY_ANY_NAME[key].section or TOP
        if value is None:
            editor.remove(section, key)
        else:
            editor.set(section, key, spelled(value) if isinstance(value, str | tuple) else value)

    text = editor.result()
    _, remaining = check_document(parse_document(text, document.top.name, Source.PROFILE))
    if has_errors(remaining):
        causes = "; ".join(found.message for found in remaining if found.severity == "error")
        message = f"the migrated file would be refused: {causes}"
        raise LauncherError.of("cannot-migrate", message, document.top, hint="mend that first")
    differs = [
        warning(found.code, found.message, hint=found.hint)  # its lines are not in the old file
        for found in remaining
        if found.code == "stock-differs"
    ]
    return text, [*_losses(settings, values, text), *differs]


def _use_current_names(editor: Editor, strategy_key: str) -> None:
    for name in editor.items(TOP):
        if name != canonical(name):
            editor.rename(TOP, name, canonical(name))
    for section in (TOP, *SECTION_PREFIXES):
        for name, item in editor.items(section).items():
            key = full_name(section, name)
            option = KEYS_BY_ANY_NAME.get(key)
            if option is None and (key in SECTION_PREFIXES or key in FOREIGN_KEYS):
                continue
            current = option.name if option else key
            if current == STRATEGY:
                current = strategy_key
            obsolete = not option or key in _SHORTHANDS or option.section != section
            repeated = name != current and current in editor.items(section)
            if obsolete or repeated or (item.value is None and section != TOP):
                editor.remove(section, name)
            elif name != current:
                editor.rename(section, name, current)


def _implied(settings: Settings) -> dict[str, Any]:
    """Values that we infer, and plain accelerate must be told."""
    keys = (WRAP_POLICY, "fsdp_offload_params", "mixed_precision")
    values = {key: getattr(settings, key) for key in keys if settings.given(key)}
    if settings.dynamo_backend != "no":
        key = "dynamo_use_regional_compilation"
        values[key] = settings.dynamo_use_regional_compilation
    elif settings.given("dynamo_backend"):
        values |= {key: None for key, each in SETTINGS.items() if each.section == DYNAMO}
    return values


def _for_fsdp2(settings: Settings) -> dict[str, Any]:
    """The defaults that differ between the versions are spelled out."""
    values: dict[str, Any] = {"fsdp_version": 2, **dict.fromkeys(_FSDP1_ONLY)}
    if settings.fsdp_sync_module_states or settings.fsdp_cpu_ram_efficient_loading:
        values["fsdp_sync_module_states"] = None
    else:
        values["fsdp_cpu_ram_efficient_loading"] = False
    if settings.fsdp_version == 1:
        backward = settings.fsdp_backward_prefetch
        values["fsdp_backward_prefetch"] = backward if backward == "NO_PREFETCH" else None
        values["fsdp_state_dict_type"] = settings.fsdp_state_dict_type
    return values


def _strategy(settings: Settings, *, count_is_open: bool) -> dict[str, Any]:
    strategy, mesh = settings.fsdp_sharding_strategy, settings.mesh
    if strategy is Strategy.NO_SHARD:
        values: dict[str, Any] = {STRATEGY: strategy, RESHARD: None}
        if not _needs_fsdp(settings):  # DDP is plain accelerate's NO_SHARD without FSDP1
            values |= {"distributed_type": "MULTI_GPU", REPLICATE_SIZE: None, SHARD_SIZE: None}
        return values
    values = {STRATEGY: strategy if strategy.is_hybrid else None, RESHARD: strategy.reshards}
    is_known = not count_is_open or settings.given(REPLICATE_SIZE)
    if strategy.is_hybrid and is_known and mesh.replicas > 1 and mesh.shards > 1:
        values |= {
            STRATEGY: None,
            GROUP_SIZE: None,
            REPLICATE_SIZE: mesh.replicas,
            SHARD_SIZE: settings.parallelism_config_dp_shard_size,
        }
    return values


def _needs_fsdp(settings: Settings) -> bool:
    return bool(
        settings.fsdp_offload_params
        or settings.fsdp_activation_checkpointing
        or settings.fsdp_reduce_dtype
    )


def _losses(settings: Settings, values: dict[str, Any], text: str) -> Iterator[Diagnostic]:
    for key, reason in _FSDP1_ONLY.items():
        if settings.given(key):
            say = note if getattr(settings, key) else warning
            yield say("dropped", f"{key} is dropped: {reason}", settings.origin(key))
    key = "fsdp_sync_module_states"
    if settings.given(key) and values.get(key) is None:
        message = f"{key} is dropped: plain accelerate does not read it on FSDP2"
        yield note("dropped", message, settings.origin(key))
    key = "fsdp_backward_prefetch"
    if settings.fsdp_backward_prefetch == "BACKWARD_POST":
        message = f"{key}: BACKWARD_POST does not exist on FSDP2, and becomes BACKWARD_PRE"
        yield warning("dropped", message, settings.origin(key))
    elif settings.given(key) and key in values and values[key] is None:
        message = f"{key} is dropped: BACKWARD_PRE is FSDP2's default"
        yield note("dropped", message, settings.origin(key))
    if settings.fsdp_version == 1 and "FSDP1" in text.upper():
        yield note("comments", "comments are kept as they were, and some still speak of FSDP1")
    if values["distributed_type"] == "MULTI_GPU":
        message = "NO_SHARD becomes distributed_type: MULTI_GPU, which plain accelerate can run"
        hint = f"fsdp_config stays for when you turn FSDP on; {PARALLELISM} cannot say NO_SHARD"
        yield note("no-shard", message, settings.origin(STRATEGY), hint=hint)
