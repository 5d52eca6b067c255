"""From layers to settings: fold each layer, merge them, arrange the ranks, and apply the rules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from launcher.config import settings as keys
from launcher.config.layers import Layer, Merge
from launcher.config.options import Entry, Options
from launcher.config.profile import read_profile, shipped_profiles
from launcher.config.recipe import Recipe
from launcher.config.recipe_rules import GRAD_ACCUM, MICRO_BATCH
from launcher.config.settings import KEYS_BY_ANY_NAME, SETTINGS, Settings, Strategy
from launcher.config.spellings import AUTO_WRAP, fold_all
from launcher.config.topology import arrange_ranks
from launcher.diagnostics import LauncherError, Origin, Source, has_errors, spelled

_CHECKPOINT_OFFLOAD = "fsdp_activation_checkpointing_offload"
_RAM_EFFICIENT, _SYNC = "fsdp_cpu_ram_efficient_loading", "fsdp_sync_module_states"
# Checkpoints obey the state dict type with or without FSDP.
_ONLY_WITH_FSDP = [k for k in SETTINGS if k.startswith("fsdp_") and k != "fsdp_state_dict_type"]


@dataclass(frozen=True)
class Request:
    """Everything that was asked for, unmerged, so that a script can still add its layer."""

    base: Sequence[Layer] = ()  # the environment, and a profile or a saved run
    script: Sequence[Layer] = ()
    typed: Sequence[Layer] = ()
    running: Layer = field(default_factory=lambda: Layer(Source.ENVIRONMENT, KEYS_BY_ANY_NAME))
    gpus: int | None = None  # on this machine; None judges the settings for any machine
    is_planned: bool = False  # only estimated, and not to be run
    has_a_shipped_profile: bool = False  # whose number of ranks follows a scheduler's allocation

    @property
    def is_auto(self) -> bool:
        return any(layer.source is Source.AUTO for layer in self.base)

    def with_script(self, *layers: Layer) -> "Request":
        return replace(self, script=(*self.script, *layers))


def resolve(request: Request) -> Settings:
    settings = resolve_leniently(request)
    if has_errors(settings.diagnostics):
        raise LauncherError(*settings.diagnostics)
    return settings


def resolve_leniently(request: Request) -> Settings:
    """Returns settings whose diagnostics may hold errors. Those are only good for showing."""
    # Running ranks lie under the typed flags only to let a flag that agrees keep its origin.
    layers = [*_with_the_allocation(request), *request.script, request.running, *request.typed]
    merge = Merge(SETTINGS, fold_all(layers))
    _hold_to_running_ranks(merge, request.running)
    if request.running.get("num_processes"):
        _warn_of_launcher_keys(merge)
    if not (request.is_auto or request.is_planned):
        _warn_of_idle_budgets(merge)
    _complete_defaults(merge)
    arrange_ranks(merge, request.gpus)
    _apply_rules(merge)
    return merge.freeze(Settings)


def _with_the_allocation(request: Request) -> Sequence[Layer]:
    """Returns the base layers, with a rank for each GPU if a scheduler has allocated them."""
    machines = request.running.get("num_machines")
    is_allocated = machines and (request.gpus or machines > 1)
    if not (request.has_a_shipped_profile and is_allocated):
        return request.base
    every_gpu = [("num_processes", "auto", "the allocation")]
    after = next(at for at, layer in enumerate(request.base) if layer.source is Source.PROFILE) + 1
    allocation = Layer.of(Source.ENVIRONMENT, KEYS_BY_ANY_NAME, every_gpu)
    return [*request.base[:after], allocation, *request.base[after:]]


def because(reason: str) -> Origin:
    return Origin(Source.AUTO, f"auto: {reason}")


def auto_layer() -> Layer:
    """Returns the layer of `--profile auto` before it has chosen anything."""
    start = read_profile(shipped_profiles()["full_shard"]).entries
    entries = {key: Entry(each.value, because("its default")) for key, each in start.items()}
    del entries["num_processes"]  # it is the default
    return Layer(Source.AUTO, KEYS_BY_ANY_NAME, entries)


def with_choices(request: Request, chosen: Mapping[str, Entry]) -> Request:
    layer = request.base[0].copy()
    if keys.STRATEGY in chosen:
        layer.entries.pop(keys.RESHARD, None)
    layer.entries |= chosen
    if keys.RECOMPUTES in chosen:  # also where the user has turned FSDP off
        layer.entries[keys.GRADIENT_CHECKPOINTING] = chosen[keys.RECOMPUTES]
    return replace(request, base=[layer, *request.base[1:]])


def is_the_users(options: Options, key: str) -> bool:
    return options.origin(key).source not in (Source.DEFAULT, Source.AUTO)


def pinned_settings_hint(settings: Settings, recipe: Recipe) -> str:
    """Returns the start of a hint for when nothing fits, or "" if the user has pinned nothing."""
    engine = "fsdp_version" if settings.use_fsdp else "use_fsdp"
    memory = (keys.STRATEGY, keys.RECOMPUTES, keys.RECOMPUTED_SHARE, keys.OFFLOAD)
    searched = (engine, *memory, *keys.MODEL_PARALLEL_SIZES, keys.EXPERT_SIZE)
    pinned = [key for key in searched if is_the_users(settings, key)]
    if recipe.batch_size > 1:
        pinned += [key for key in (MICRO_BATCH, GRAD_ACCUM) if is_the_users(recipe, key)]
    return f"auto kept your {', '.join(pinned)}, which may be the cause; else " if pinned else ""


def _hold_to_running_ranks(merge: Merge, running: Layer) -> None:
    for key, fact in running.entries.items():
        if merge[key] == "auto" or (key == "main_process_port" and merge[key] == 0):
            merge.force(key, fact.value, fact.origin)
        elif merge[key] != fact.value:
            asked = f"{merge.origin(key).where} asks for {key}: {spelled(merge[key])}"
            message = f"{asked}, but the running ranks have {fact.value} ({fact.origin.where})"
            hint = "leave the flag out, or change how the ranks are started"
            merge.refuse("ranks-disagree", message, key, hint=hint)


def _warn_of_launcher_keys(merge: Merge) -> None:
    """Warns of keys for the process that starts the ranks, where that was not ours."""
    given = [key for key in ("grace_period", "join_timeout") if merge.given(key)]
    if merge["rdzv_backend"] != "static" and merge.origin("rdzv_backend").source is Source.PROFILE:
        given.append("rdzv_backend")
    for key in given:
        message = f"{key} has no effect: another launcher has started the ranks"
        hint = "give that launcher its own flag, or start the job with `launcher`"
        merge.warn("no-effect", message, key, hint=hint)


def _warn_of_idle_budgets(merge: Merge) -> None:
    for key in ("gpu_memory", "host_memory"):
        if merge[key]:
            message = f"{key} has no effect: a fixed profile runs as it is, and nothing caps it"
            hint = "pass --profile auto, or ask `launcher plan` whether this one fits"
            merge.warn("no-effect", message, key, hint=hint)


def _complete_defaults(merge: Merge) -> None:
    """Sets the defaults that depend on other values."""
    if any(layer.source is Source.PROFILE for layer in merge.layers):
        merge.defaults |= {"fsdp_version": 1, keys.WRAP_POLICY: "NO_WRAP"}
    if merge["fsdp_version"] == 1:
        merge.defaults |= {
            "fsdp_state_dict_type": "FULL_STATE_DICT",
            "fsdp_backward_prefetch": "NO_PREFETCH",
            "fsdp_backward_prefetch_depth": 0,
        }
    level = merge.level(AUTO_WRAP)
    if merge[keys.WRAP_POLICY] == "NO_WRAP" and level > merge.level(keys.WRAP_POLICY):
        origin = merge.layers[level].entries[AUTO_WRAP].origin
        merge.force(keys.WRAP_POLICY, "TRANSFORMER_BASED_WRAP", origin)
    if not merge["use_fsdp"]:
        merge.force(keys.STRATEGY, Strategy.NO_SHARD, merge.origin("use_fsdp"))


def _apply_rules(merge: Merge) -> None:
    _check_machines(merge)
    _check_compilation(merge)
    for key in keys.MODEL_PARALLEL_SIZES:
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
    if merge[keys.EXPERT_SIZE] > 1:
        _check_expert_parallel(merge)
    if not merge[keys.RECOMPUTES]:
        hint = f"set {keys.RECOMPUTES}: true"
        _forbid_checkpointing_options(merge, cause=keys.RECOMPUTES, hint=hint)


def _forbid_checkpointing_options(merge: Merge, *, cause: str, hint: str) -> None:
    for key in (_CHECKPOINT_OFFLOAD, keys.RECOMPUTED_SHARE):
        if merge[key] != merge.defaults[key]:
            _cannot(merge, key, merge.defaults[key], cause=cause, hint=hint)


def _cannot(merge: Merge, key: str, instead: Any, *, cause: str, hint: str) -> None:
    """Refuses `key`, or replaces it by `instead` if a later layer changed `cause`."""
    level = merge.level(key)
    if merge.level(cause) > level and merge.as_of(level, cause) != merge[cause]:
        merge.set_aside(key, instead, cause=cause)
    else:
        message = f"{key}: {spelled(merge[key])} cannot work with {cause}: {spelled(merge[cause])}"
        merge.refuse("cannot-work", message, key, cause, hint=hint)


def _no_effect(merge: Merge, key: str, *, cause: str) -> None:
    message = f"{key}: {spelled(merge[key])} has no effect with {cause}: {spelled(merge[cause])}"
    if merge.level(cause) > merge.level(key):
        merge.note("set-aside", message, key)
    else:
        merge.warn("no-effect", message, key, hint="remove it")


def _check_fsdp1(merge: Merge) -> None:
    hint = "FSDP1 looks one unit ahead at most; set fsdp_version: 2"
    for key in ("fsdp_forward_prefetch_depth", "fsdp_backward_prefetch_depth"):
        if merge[key] > 1:
            _cannot(merge, key, 1, cause="fsdp_version", hint=hint)
    _forbid_checkpointing_options(merge, cause="fsdp_version", hint="set fsdp_version: 2")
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


def _check_expert_parallel(merge: Merge) -> None:
    key, size = keys.EXPERT_SIZE, merge[keys.EXPERT_SIZE]
    shards = merge[keys.SHARD_SIZE] * merge[keys.CONTEXT_SIZE]
    is_compiled = merge["dynamo_backend"] != "no"
    if merge["fsdp_version"] == 1:
        merge.refuse("needs-fsdp2", f"{key} needs FSDP2", key, hint="set fsdp_version: 2")
    elif merge[keys.TENSOR_SIZE] > 1:
        _cannot(merge, key, 1, cause=keys.TENSOR_SIZE, hint="choose one of the two")
    elif is_compiled and merge["dynamo_use_fullgraph"]:
        hint = "its all-to-all causes a graph break"
        _cannot(merge, key, 1, cause="dynamo_use_fullgraph", hint=hint)
    elif shards % size:
        message = f"{key}: {size} does not divide the number of shards, which is {shards}"
        hint = f"choose a divisor of {shards}, or shard over more ranks"
        merge.refuse("mesh-size", message, key, keys.STRATEGY, "num_processes", hint=hint)


def _check_wrapping(merge: Merge) -> None:
    policy = merge[keys.WRAP_POLICY]
    if policy == "SIZE_BASED_WRAP" and merge[keys.WRAP_THRESHOLD] == 0:
        message = f"SIZE_BASED_WRAP with {keys.WRAP_THRESHOLD}: 0 has no size to go by"
        hint = "set a threshold of about one block's parameters"
        merge.refuse("nothing-wrapped", message, keys.WRAP_THRESHOLD, keys.WRAP_POLICY, hint=hint)
    if policy == "NO_WRAP":
        hint = f"it works on wrapped units; set {keys.WRAP_POLICY}: TRANSFORMER_BASED_WRAP"
        if merge[keys.RECOMPUTES]:
            _cannot(merge, keys.RECOMPUTES, False, cause=keys.WRAP_POLICY, hint=hint)
        for key in ("fsdp_forward_prefetch_depth", "fsdp_backward_prefetch_depth"):
            if merge[key] > 1:
                _no_effect(merge, key, cause=keys.WRAP_POLICY)
    for key, owner in {keys.WRAP_CLASSES: "TRANSFORMER", keys.WRAP_THRESHOLD: "SIZE"}.items():
        if merge.given(key) and merge[key] and not policy.startswith(owner):
            _no_effect(merge, key, cause=keys.WRAP_POLICY)


def _only_with_fsdp(merge: Merge) -> list[str]:
    is_anyway = merge.level(keys.GRADIENT_CHECKPOINTING) >= max(merge.level(keys.RECOMPUTES), 0)
    return [key for key in _ONLY_WITH_FSDP if not (key == keys.RECOMPUTES and is_anyway)]


def _check_idle_fsdp_keys(merge: Merge) -> None:
    idle = [key for key in _only_with_fsdp(merge) if merge.level(key) >= 0]
    switch = merge.origin("use_fsdp")
    same_layer = [key for key in idle if merge.level(key) == merge.level("use_fsdp")]
    if switch.source is not Source.PROFILE:
        for key in same_layer:
            if key != keys.STRATEGY and merge[key] != merge.defaults[key]:
                _cannot(merge, key, None, cause="use_fsdp", hint="turn FSDP on, or leave it out")
        if earlier := [key for key in idle if key not in same_layer]:
            message = f"FSDP is off ({switch.where}), which overrides {', '.join(earlier)}"
            merge.note("set-aside", message, "use_fsdp")
    elif same_layer:
        message = f"fsdp_config has no effect under distributed_type: {merge['distributed_type']}"
        hint = "set distributed_type: FSDP to shard"
        merge.warn("no-effect", message, "use_fsdp", hint=hint)


def _reset_idle_fsdp_keys(merge: Merge) -> None:
    """Resets the FSDP keys, so that no reader need ask whether FSDP is on to trust one."""
    merge.defaults[_RAM_EFFICIENT] = False
    for key in _only_with_fsdp(merge):
        # NO_SHARD is settled, and no version means off.
        if key not in (keys.STRATEGY, "fsdp_version"):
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
