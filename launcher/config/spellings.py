"""Folding the other spellings of settings, such as legacy keys and Trainer's `fsdp` arguments.

With two keys for one fact, a default on one can beat the user's value on the other. So a layer
leaves here with one answer for each fact that it speaks of, under every key that shows the fact.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from launcher.config import settings as keys
from launcher.config.document import Item, YamlDocument
from launcher.config.layers import Layer, canonical
from launcher.config.options import Entry
from launcher.config.settings import KEYS_BY_ANY_NAME, Strategy
from launcher.diagnostics import Origin, Source, did_you_mean, spelled

# Not a key: it turns wrapping on without choosing a policy, so that a profile's policy stands.
AUTO_WRAP = "auto_wrap"

_STRATEGY_WORDS = {strategy.lower(): strategy for strategy in Strategy}


def is_trainer_config(document: YamlDocument) -> bool:
    """Whether the file is Trainer's fsdp_config. A profile names a type and nests its keys."""
    names = {canonical(name) for name in document.items}
    if names & {"distributed_type", "compute_environment", "num_processes", "mixed_precision"}:
        return False
    return "fsdp" in names or any(_full_name(name) in KEYS_BY_ANY_NAME for name in names)


def read_fsdp_string(layer: Layer, fsdp: Any, origin: Origin) -> None:
    """Reads `fsdp=True`, `fsdp="shard_grad_op auto_wrap"`, or a list of such words."""
    parts = fsdp if isinstance(fsdp, list | tuple) else [] if fsdp is None else [fsdp]
    for word in " ".join(spelled(getattr(part, "value", part)) for part in parts).lower().split():
        if word in _STRATEGY_WORDS:
            layer.assign(keys.STRATEGY, _STRATEGY_WORDS[word], origin)
        elif word in ("true", "false"):
            layer.assign("use_fsdp", word == "true", origin)
        elif word == "offload":
            layer.assign("fsdp_offload_params", True, origin)
        elif word == AUTO_WRAP:
            layer.assign(AUTO_WRAP, True, origin)
        else:
            hint = did_you_mean(word, [*_STRATEGY_WORDS, "offload", AUTO_WRAP])
            layer.refuse("bad-value", f"{word} is not an option of fsdp", origin, hint=hint)


def read_fsdp_config(layer: Layer, config: Mapping[str, Any], origin: Origin) -> None:
    """Reads Trainer's `fsdp_config`: the items of a file, or a dict given at `origin`."""
    for name, value in config.items():
        place = Origin(origin.source, f"{origin.name}[{name!r}]")
        if isinstance(value, Item):
            place, value = value.origin, value.value
        key = _full_name(name)
        if name.startswith("_"):  # JSON has no comments, so people write keys like `_note`
            continue
        if key == "fsdp":
            read_fsdp_string(layer, value, place)
        elif key == keys.FSDP and isinstance(value, Mapping):
            read_fsdp_config(layer, value, place)
        elif not key.startswith("fsdp_xla"):
            layer.read(key, value, place)
        elif value and spelled(value).lower() != "false":
            hint = f"remove it; {keys.WRAP_POLICY} and the other FSDP keys apply on CUDA and CPUs"
            layer.refuse("unsupported", f"{name} asks for XLA's FSDP", place, hint=hint)


def _full_name(name: str) -> str:
    key = canonical(name)
    return key if key.startswith("fsdp") else f"fsdp_{key}"


def fold_all(layers: Iterable[Layer]) -> Iterator[Layer]:
    strategy, precision = Strategy.FULL_SHARD, "no"
    for layer in layers:
        yield (folded := _fold(layer, strategy, precision))
        strategy = folded.get(keys.STRATEGY) or strategy
        precision = folded.get("mixed_precision") or precision


def _fold(layer: Layer, strategy_below: Strategy, precision_below: str) -> Layer:
    layer = layer.copy()
    _fold_mesh(layer)
    _fold_strategy(layer, strategy_below)
    _fold_fsdp_switch(layer)
    _fold_precision(layer, precision_below)
    _fold_device(layer)
    _fold_prefetch(layer, "fsdp_forward_prefetch", on=True, off=False)
    _fold_prefetch(layer, "fsdp_backward_prefetch", on="BACKWARD_PRE", off="NO_PREFETCH")
    _fold_wrap_policy(layer)
    if share := layer.entries.get(keys.RECOMPUTED_SHARE):
        layer.imply(keys.RECOMPUTES, True, share.origin)
    # Only now, so that it turns no FSDP on. Its entry stays, to tell the rules that it needs none.
    if anyway := layer.entries.get(keys.GRADIENT_CHECKPOINTING):
        layer.assign(keys.RECOMPUTES, anyway.value, anyway.origin)
    if compiles := layer.entries.pop("torch_compile", None):
        if compiles.value:
            layer.imply("dynamo_backend", "inductor", compiles.origin)
        else:
            layer.assign("dynamo_backend", "no", compiles.origin)
    return layer


def _fold_mesh(layer: Layer) -> None:
    entries = layer.entries
    axes = (keys.REPLICATE_SIZE, keys.SHARD_SIZE, *keys.MODEL_PARALLEL_SIZES)
    sizes = {layer.get(key) or 1 for key in axes}
    if layer.source in (Source.PROFILE, Source.ENVIRONMENT) and sizes == {1}:
        # accelerate writes a mesh of ones to mean no mesh.
        entries.pop(keys.REPLICATE_SIZE, None)
        entries.pop(keys.SHARD_SIZE, None)
    group, shards = entries.get(keys.GROUP_SIZE), entries.get(keys.SHARD_SIZE)
    if group and shards and group.value != shards.value:
        layer.conflict(f"the shard size ({keys.GROUP_SIZE}, {keys.SHARD_SIZE})", group, shards)


def _fold_strategy(layer: Layer, below: Strategy) -> None:
    """Names the layer's strategy. Mesh sizes leave resharding open, so there `below` decides."""
    entries = layer.entries
    reshard = entries.pop(keys.RESHARD, None)
    if reshard and isinstance(reshard.value, Strategy):
        if (named := entries.setdefault(keys.STRATEGY, reshard)).value != reshard.value:
            layer.conflict(f"the strategy ({keys.STRATEGY}, {keys.RESHARD})", named, reshard)
        reshard = None

    if keys.STRATEGY in entries:
        _check_named_strategy(layer, reshard)
    elif (layer.get(keys.REPLICATE_SIZE) or 1) > 1:
        shards = layer.get(keys.SHARD_SIZE) or layer.get(keys.GROUP_SIZE)
        if shards == 1 or (shards is None and layer.source is Source.PROFILE):
            strategy = Strategy.NO_SHARD
        elif reshard.value if reshard else below.reshards or below is Strategy.NO_SHARD:
            strategy = Strategy.HYBRID_SHARD
        else:
            strategy = Strategy.HYBRID_SHARD_ZERO2
        layer.assign(keys.STRATEGY, strategy, entries[keys.REPLICATE_SIZE].origin)
    elif reshard:
        strategy = Strategy.FULL_SHARD if reshard.value else Strategy.SHARD_GRAD_OP
        layer.assign(keys.STRATEGY, strategy, reshard.origin)
    elif below is Strategy.NO_SHARD and (layer.get(keys.SHARD_SIZE) or 1) > 1:
        layer.assign(keys.STRATEGY, Strategy.FULL_SHARD, entries[keys.SHARD_SIZE].origin)


def _check_named_strategy(layer: Layer, reshard: Entry | None) -> None:
    named = layer.entries[keys.STRATEGY]
    if named.value is Strategy.NO_SHARD:
        must_be_one = keys.SHARD_SIZE
    else:
        must_be_one = "" if named.value.is_hybrid else keys.REPLICATE_SIZE
        if reshard and reshard.value != named.value.reshards:
            layer.conflict(f"the strategy ({keys.STRATEGY}, {keys.RESHARD})", named, reshard)
    if (size := layer.entries.get(must_be_one)) and size.value > 1:
        message = f"{keys.STRATEGY}: {named.value} contradicts {must_be_one}: {size.value}"
        hint = "a mesh with replicas and shards is HYBRID_SHARD or HYBRID_SHARD_ZERO2"
        layer.refuse("conflict", message, size.origin, named.origin, hint=hint)


def _fold_fsdp_switch(layer: Layer) -> None:
    entries = layer.entries
    if kind := entries.get("distributed_type"):
        layer.assign("use_fsdp", kind.value == "FSDP", kind.origin)
    for key, entry in list(entries.items()):
        shards = key == keys.SHARD_SIZE and entry.value > 1
        if key.startswith("fsdp_") or key == AUTO_WRAP or shards:
            layer.imply("use_fsdp", True, entry.origin)
    if switch := entries.get("use_fsdp"):
        layer.imply("distributed_type", "FSDP" if switch.value else "MULTI_GPU", switch.origin)
        strategy = entries.get(keys.STRATEGY)
        sharded = strategy and strategy.value is not Strategy.NO_SHARD
        # A profile often keeps an idle fsdp_config; `resolve.py` warns of that.
        if strategy and sharded and not switch.value and layer.source is not Source.PROFILE:
            asked = f"{keys.STRATEGY}: {strategy.value}"
            message = f"use_fsdp: false means NO_SHARD, and contradicts {asked}"
            hint = "remove one of the two"
            layer.refuse("conflict", message, switch.origin, strategy.origin, hint=hint)


def _fold_precision(layer: Layer, below: str) -> None:
    if named := layer.entries.pop("fsdp_mixed_precision", None):
        layer.assign("mixed_precision", named.value, named.origin)
    switches = {name: layer.entries.pop(name) for name in ("bf16", "fp16") if name in layer.entries}
    for name, switch in switches.items():
        if switch.value:
            layer.assign("mixed_precision", name, switch.origin)
    if bf16 := layer.entries.pop("use_bf16", None):
        layer.imply("mixed_precision", "bf16" if bf16.value else "no", bf16.origin)
    for name, switch in switches.items():
        if below in (name, "no"):  # turning one off says nothing of the other
            layer.imply("mixed_precision", "no", switch.origin)


def _fold_device(layer: Layer) -> None:
    if use_cpu := layer.entries.pop("use_cpu", None):
        if use_cpu.value:
            layer.assign("device", "cpu", use_cpu.origin)
        elif layer.source is Source.COMMAND_LINE:
            layer.imply("device", "auto", use_cpu.origin)
    kind = layer.entries.get("distributed_type")
    if kind and kind.value == "MULTI_CPU":
        layer.assign("device", "cpu", kind.origin)
    if kind and kind.value == "NO":
        layer.imply("num_processes", 1, kind.origin)


def _fold_prefetch(layer: Layer, key: str, *, on: object, off: object) -> None:
    switch, depth = layer.entries.get(key), layer.entries.get(f"{key}_depth")
    if switch and depth and (switch.value == off) != (depth.value == 0):
        layer.conflict(f"the prefetch ({key}, {key}_depth)", switch, depth)
    elif switch:
        layer.imply(f"{key}_depth", int(switch.value != off), switch.origin)
    elif depth:
        layer.imply(key, on if depth.value else off, depth.origin)


def _fold_wrap_policy(layer: Layer) -> None:
    """Sets the policy that classes or a threshold imply. accelerate would wrap nothing."""
    asked = {keys.WRAP_CLASSES: "TRANSFORMER_BASED_WRAP", keys.WRAP_THRESHOLD: "SIZE_BASED_WRAP"}
    given = [key for key in asked if layer.get(key)]
    if keys.WRAP_POLICY in layer.entries or not given:
        return
    origins = [layer.entries[key].origin for key in given]
    if len(given) == 1:
        layer.assign(keys.WRAP_POLICY, asked[given[0]], origins[0])
    else:
        message = f"{keys.WRAP_CLASSES} and {keys.WRAP_THRESHOLD} belong to different wrap policies"
        layer.refuse("conflict", message, *origins, hint=f"choose one with {keys.WRAP_POLICY}")
