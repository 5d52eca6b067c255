"""Rules across keys. What a later layer made impossible is set aside; the rest is refused."""

from typing import Any

from launcher.config.layers import Merge
from launcher.config.settings import (
    MODEL_PARALLEL_SIZES,
    RECOMPUTED_SHARE,
    RECOMPUTES,
    RECOMPUTES_ANYWAY,
    SETTINGS,
    STRATEGY,
    WRAP_CLASSES,
    WRAP_POLICY,
    WRAP_THRESHOLD,
)
from launcher.diagnostics import Source, note, spelled, warning

_CHECKPOINT_OFFLOAD = "fsdp_activation_checkpointing_offload"
_RAM_EFFICIENT, _SYNC = "fsdp_cpu_ram_efficient_loading", "fsdp_sync_module_states"
# Checkpoints obey the state dict type with or without FSDP.
_ONLY_WITH_FSDP = [k for k in SETTINGS if k.startswith("fsdp_") and k != "fsdp_state_dict_type"]


def apply_rules(merge: Merge) -> None:
    _check_machines(merge)
    _check_compilation(merge)
    for key in MODEL_PARALLEL_SIZES:
        if merge[key] > 1 and not (merge["use_fsdp"] and merge["fsdp_version"] == 2):
            merge.refuse("needs-fsdp2", f"{key} needs FSDP2", key, hint="set fsdp_version: 2")
    if not merge["use_fsdp"]:
        _check_idle_fsdp_keys(merge)
        _reset_idle_fsdp_keys(merge)
        return
    if merge["fsdp_version"] == 1:
        _check_fsdp1(merge)
    else:
        _check_fsdp2(merge)
    _check_wrapping(merge)
    if merge[_CHECKPOINT_OFFLOAD] and not merge[RECOMPUTES]:
        hint = f"set {RECOMPUTES}: true"
        _cannot(merge, _CHECKPOINT_OFFLOAD, False, cause=RECOMPUTES, hint=hint)
    if merge[RECOMPUTED_SHARE] < 1 and not merge[RECOMPUTES]:
        hint = f"set {RECOMPUTES}: true"
        _cannot(merge, RECOMPUTED_SHARE, 1.0, cause=RECOMPUTES, hint=hint)


def _cannot(merge: Merge, key: str, instead: Any, *, cause: str, hint: str) -> None:
    level = merge.level(key)
    if merge.level(cause) > level and merge.as_of(level, cause) != merge[cause]:
        merge.set_aside(key, instead, cause=cause)
    else:
        message = f"{key}: {spelled(merge[key])} cannot work with {cause}: {spelled(merge[cause])}"
        merge.refuse("cannot-work", message, key, cause, hint=hint)


def _no_effect(merge: Merge, key: str, *, cause: str) -> None:
    message = f"{key}: {spelled(merge[key])} has no effect with {cause}: {spelled(merge[cause])}"
    if merge.level(cause) > merge.level(key):
        merge.report(note("set-aside", message, merge.origin(key)))
    else:
        merge.report(warning("no-effect", message, merge.origin(key), hint="remove it"))


def _check_fsdp1(merge: Merge) -> None:
    hint = "FSDP1 looks one unit ahead at most; set fsdp_version: 2"
    for key in ("fsdp_forward_prefetch_depth", "fsdp_backward_prefetch_depth"):
        if merge[key] > 1:
            _cannot(merge, key, 1, cause="fsdp_version", hint=hint)
    if merge[_CHECKPOINT_OFFLOAD]:
        _cannot(merge, _CHECKPOINT_OFFLOAD, False, cause="fsdp_version", hint="set fsdp_version: 2")
    if merge[RECOMPUTED_SHARE] < 1:
        _cannot(merge, RECOMPUTED_SHARE, 1.0, cause="fsdp_version", hint="set fsdp_version: 2")
    if merge[_RAM_EFFICIENT] and not merge[_SYNC]:
        hint = f"ranks that load no weights must receive them; set {_SYNC}: true"
        if not merge.given(_RAM_EFFICIENT):
            merge.defaults[_RAM_EFFICIENT] = False
        elif merge.level(_SYNC) < merge.level(_RAM_EFFICIENT):
            merge.set_aside(_SYNC, True, cause=_RAM_EFFICIENT)
        else:
            _cannot(merge, _RAM_EFFICIENT, False, cause=_SYNC, hint=hint)


def _check_fsdp2(merge: Merge) -> None:
    if merge["fsdp_backward_prefetch"] == "BACKWARD_POST":
        hint = "use BACKWARD_PRE or NO_PREFETCH, or set fsdp_version: 1"
        _cannot(merge, "fsdp_backward_prefetch", "BACKWARD_PRE", cause="fsdp_version", hint=hint)
    for key in ("fsdp_use_orig_params", "fsdp_limit_all_gathers"):
        if not merge[key]:
            _no_effect(merge, key, cause="fsdp_version")
    if merge[_RAM_EFFICIENT] and not merge[_SYNC]:
        _no_effect(merge, _SYNC, cause=_RAM_EFFICIENT)


def _check_wrapping(merge: Merge) -> None:
    policy = merge[WRAP_POLICY]
    if policy == "SIZE_BASED_WRAP" and merge[WRAP_THRESHOLD] == 0:
        message = f"SIZE_BASED_WRAP with {WRAP_THRESHOLD}: 0 has no size to go by"
        hint = "set a threshold of about one block's parameters"
        merge.refuse("nothing-wrapped", message, WRAP_THRESHOLD, WRAP_POLICY, hint=hint)
    if policy == "NO_WRAP":
        hint = f"it works on wrapped units; set {WRAP_POLICY}: TRANSFORMER_BASED_WRAP"
        if merge[RECOMPUTES]:
            _cannot(merge, RECOMPUTES, False, cause=WRAP_POLICY, hint=hint)
        for key in ("fsdp_forward_prefetch_depth", "fsdp_backward_prefetch_depth"):
            if merge[key] > 1:
                _no_effect(merge, key, cause=WRAP_POLICY)
    for key, owner in {WRAP_CLASSES: "TRANSFORMER", WRAP_THRESHOLD: "SIZE"}.items():
        if merge.given(key) and merge[key] and not policy.startswith(owner):
            _no_effect(merge, key, cause=WRAP_POLICY)


def _only_with_fsdp(merge: Merge) -> list[str]:
    is_anyway = merge.level(RECOMPUTES_ANYWAY) >= max(merge.level(RECOMPUTES), 0)
    return [key for key in _ONLY_WITH_FSDP if not (key == RECOMPUTES and is_anyway)]


def _check_idle_fsdp_keys(merge: Merge) -> None:
    idle = [key for key in _only_with_fsdp(merge) if merge.level(key) >= 0]
    switch = merge.origin("use_fsdp")
    same_layer = [key for key in idle if merge.level(key) == merge.level("use_fsdp")]
    if switch.source is not Source.PROFILE:
        for key in same_layer:
            if key != STRATEGY and merge[key] != merge.defaults[key]:
                _cannot(merge, key, None, cause="use_fsdp", hint="turn FSDP on, or leave it out")
        if earlier := [key for key in idle if key not in same_layer]:
            message = f"FSDP is off ({switch.where}), which sets aside {', '.join(earlier)}"
            merge.report(note("set-aside", message, switch))
    elif same_layer:
        message = f"fsdp_config has no effect under distributed_type: {merge['distributed_type']}"
        hint = "set distributed_type: FSDP to shard"
        merge.report(warning("no-effect", message, switch, hint=hint))


def _reset_idle_fsdp_keys(merge: Merge) -> None:
    """Then no reader need ask whether FSDP is on before it trusts an FSDP key."""
    merge.defaults[_RAM_EFFICIENT] = False
    for key in _only_with_fsdp(merge):
        if key not in (STRATEGY, "fsdp_version"):  # NO_SHARD is settled, and no version means off
            merge.force(key, merge.defaults[key], merge.origin("use_fsdp"))


def _check_compilation(merge: Merge) -> None:
    if merge["dynamo_backend"] != "inductor" and merge["dynamo_mode"] != "default":
        _no_effect(merge, "dynamo_mode", cause="dynamo_backend")
    for key in ("dynamo_use_fullgraph", "dynamo_use_dynamic"):
        if merge["dynamo_backend"] == "no" and merge[key]:
            _no_effect(merge, key, cause="dynamo_backend")


def _check_machines(merge: Merge) -> None:
    rank, machines = merge["machine_rank"], merge["num_machines"]
    if rank >= machines:
        hint = f"machines are numbered from 0 to {machines - 1}"
        _cannot(merge, "machine_rank", 0, cause="num_machines", hint=hint)
    if len(set(merge["gpu_ids"])) < len(merge["gpu_ids"]):
        merge.refuse("bad-value", "gpu_ids names a GPU twice", "gpu_ids", hint="name each once")
