"""The `fsdp` and `fsdp_config` arguments of transformers' Trainer, in our spellings."""

from collections.abc import Mapping
from typing import Any

from launcher.config.document import Document, Item
from launcher.config.layers import Layer, canonical
from launcher.config.settings import FSDP, KEYS_BY_ANY_NAME, STRATEGY, WRAP_POLICY, Strategy
from launcher.diagnostics import Origin, did_you_mean, spelled

# Not a key: it turns wrapping on without choosing a policy, so that a profile's policy stands.
AUTO_WRAP = "auto_wrap"

_STRATEGY_WORDS = {strategy.lower(): strategy for strategy in Strategy}


def is_trainer_config(document: Document) -> bool:
    """A profile nests its FSDP keys and names a `distributed_type`. Trainer's file does neither."""
    names = {canonical(name) for name in document.items}
    if names & {"distributed_type", "compute_environment", "num_processes", "mixed_precision"}:
        return False
    return "fsdp" in names or any(_full_name(name) in KEYS_BY_ANY_NAME for name in names)


def read_fsdp_string(layer: Layer, fsdp: Any, origin: Origin) -> None:
    """Read `fsdp=True`, `fsdp="shard_grad_op auto_wrap"`, or a list of such words."""
    parts = fsdp if isinstance(fsdp, list | tuple) else [] if fsdp is None else [fsdp]
    for word in " ".join(spelled(getattr(part, "value", part)) for part in parts).lower().split():
        if word in _STRATEGY_WORDS:
            layer.say(STRATEGY, _STRATEGY_WORDS[word], origin)
        elif word in ("true", "false"):
            layer.say("use_fsdp", word == "true", origin)
        elif word == "offload":
            layer.say("fsdp_offload_params", True, origin)
        elif word == AUTO_WRAP:
            layer.say(AUTO_WRAP, True, origin)
        else:
            hint = did_you_mean(word, [*_STRATEGY_WORDS, "offload", AUTO_WRAP])
            layer.refuse("bad-value", f"{word} is not an option of fsdp", origin, hint=hint)


def read_fsdp_config(layer: Layer, config: Mapping[str, Any], origin: Origin) -> None:
    """Read Trainer's `fsdp_config`: the items of a file, or a dict given at `origin`."""
    for name, value in config.items():
        place = Origin(origin.source, f"{origin.name}[{name!r}]")
        if isinstance(value, Item):
            place, value = value.origin, value.value
        key = _full_name(name)
        if name.startswith("_"):  # JSON has no comments, so people write keys like `_note`
            continue
        if key == "fsdp":
            read_fsdp_string(layer, value, place)
        elif key == FSDP and isinstance(value, Mapping):
            read_fsdp_config(layer, value, place)
        elif not key.startswith("fsdp_xla"):
            layer.read(key, value, place)
        elif value and spelled(value).lower() != "false":
            hint = f"remove it; {WRAP_POLICY} and the other FSDP keys apply on CUDA and CPUs"
            layer.refuse("unsupported", f"{name} asks for XLA's FSDP", place, hint=hint)


def _full_name(name: str) -> str:
    key = canonical(name)
    return key if key.startswith("fsdp") else f"fsdp_{key}"
