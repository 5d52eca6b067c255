"""`--config_overrides`: changes to a model's config, made as if in its config.json."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from launcher.diagnostics import LauncherError, Origin, did_you_mean, spelled
from launcher.model.stored import StoredModel

_ROPE = "rope_parameters"
# Keys that an option of ours stands for, and that option.
_OPTIONS = {
    "attn_implementation": "--attn_implementation",
    "dtype": "--mixed_precision, --param_dtype or --save_dtype",
    "torch_dtype": "--mixed_precision, --param_dtype or --save_dtype",
    "quantization_config": "--load_in_4bit",
    "vocab_size": "--add_tokens or --tokenizer",
    "eos_token_id": "--eos_token",
    **dict.fromkeys(["model_type", "architectures", "auto_map"], "another --model"),
}


def with_overrides(
    stored: StoredModel, overrides: Mapping[str, Any] | None, *origins: Origin
) -> StoredModel:
    """Returns the model with a changed config. It refuses a key that would change nothing."""
    if not overrides:
        return stored
    try:
        changes = _in_the_configs_words(stored.config, overrides)
        values = merged(stored.config.to_dict(), changes)
        config = _config_of(type(stored.config), values)
        _require_all_to_hold(config.to_dict(), changes)
        changed = replace(stored, config=config, overrides=merged(stored.overrides, changes))
        config = _config_of(type(config), merged(values, _effects_in_the_file(stored, changed)))
        _require_no_stale_layer_types(stored.config, config, changes)
    except _Refused as refused:
        cause, hint = refused.args
        message = f"config_overrides: {cause}"
        raise LauncherError.of("bad-value", message, *origins, hint=hint) from None
    config.name_or_path = stored.config.name_or_path
    return replace(changed, config=config)


def merged(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `values` with the changes. An inner object keeps the keys that they leave out."""
    result = deepcopy(dict(values))
    for key, change in changes.items():
        are_objects = isinstance(change, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], change) if are_objects else change
    return result


def write_overrides(saved: dict[str, Any], stored: StoredModel) -> dict[str, Any]:
    """Returns the content of a config.json with the model's overrides in it."""
    return _with_live_values(
        saved, json.loads(stored.config.to_json_string(False)), stored.overrides
    )


def _with_live_values(
    saved: Mapping[str, Any], live: Mapping[str, Any], changes: Mapping[str, Any]
) -> dict[str, Any]:
    result = dict(saved)
    for key, change in changes.items():
        is_a_config = isinstance(change, Mapping) and "model_type" in (live[key] or {})
        result[key] = live[key]
        if is_a_config:
            result[key] = _with_live_values(saved.get(key) or {}, live[key], change)
    if _ROPE in changes:  # an older file has these instead, and transformers would prefer them
        result.pop("rope_scaling", None)
        if "rope_theta" in result and "rope_theta" in live[_ROPE]:
            result["rope_theta"] = live[_ROPE]["rope_theta"]
    return result


class _Refused(Exception):
    """Holds the cause and the hint."""


def _in_the_configs_words(config: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the overrides under the config's own keys, and in the part that each belongs to."""
    known, changes = config.to_dict(), dict[str, Any]()
    text = config.get_text_config()
    text_key = next((key for key in config.sub_configs if getattr(config, key) is text), None)
    for given, value in overrides.items():
        key = config.attribute_map.get(given, given)
        if key in _OPTIONS:
            raise _Refused(f"{given} cannot be changed here", f"use {_OPTIONS[key]}")
        if key in config.sub_configs and isinstance(value, Mapping) and getattr(config, key):
            change = {key: _in_the_configs_words(getattr(config, key), value)}
        elif _ROPE in known and key in (_ROPE, "rope_scaling", "rope_theta"):
            rope = {key: value} if key == "rope_theta" else value
            change = {_ROPE: _rope_changes(known[_ROPE] or {}, rope)}
        elif text_key and (key not in known or key in text.to_dict()):
            change = {text_key: _in_the_configs_words(text, {given: value})}
            change |= {key: value} if key in known else {}
        elif key in known and not key.startswith("_"):
            change = {key: value}
        else:
            hint = did_you_mean(given, known) or "its config.json shows the keys"
            raise _Refused(f"{given} is not a key of {type(config).__name__}", hint)
        changes = merged(changes, change)
    return changes


def _rope_changes(own: Mapping[str, Any], given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        example = '{"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}'
        raise _Refused(f"{_ROPE} takes an object", f"such as {example}")
    layer_types = [key for key, value in own.items() if isinstance(value, Mapping)]
    keys = layer_types or [*own, *RopeParameters.__annotations__, "mscale", "mscale_all_dim"]
    changes = {}
    for name, value in given.items():
        key = "rope_type" if name == "type" else name
        if key not in keys:
            hint = f"this model has them for each of {', '.join(layer_types)}"
            hint = hint if layer_types else did_you_mean(key, keys) or f"they are {', '.join(keys)}"
            raise _Refused(f"{name} is not a key of {_ROPE}", hint)
        if key == "rope_type" and value not in (types := ["default", *ROPE_INIT_FUNCTIONS]):
            raise _Refused(f"{spelled(value)} is not a rope_type", f"they are {', '.join(types)}")
        changes[key] = _rope_changes(own[key], value) if layer_types else value
    if (
        not layer_types
        and {**own, **changes}.get("rope_type", "default") == "default"
        and "factor" in changes
    ):
        raise _Refused("factor has no effect under rope_type: default", "give a rope_type too")
    return changes | (
        {"type": changes["rope_type"]} if "type" in own and "rope_type" in changes else {}
    )


def _config_of(config_class: Any, values: dict[str, Any]) -> Any:
    try:
        return config_class.from_dict(deepcopy(values))
    except Exception as raised:  # its validators raise classes of several libraries
        raise _Refused(
            f"transformers refuses them: {' '.join(str(raised).split())}", None
        ) from None


def _effects_in_the_file(stored: StoredModel, changed: StoredModel) -> dict[str, Any]:
    """Returns all that the overrides change in config.json's meaning, as the saved model is read.

    A loaded config has lost some of the file, such as the size of a window that is turned off.
    """
    if stored.folder is None:
        return {}
    saved, _ = stored.config.get_config_dict(stored.folder)
    before, after = (
        _config_of(type(each.config), write_overrides(saved, each)).to_dict()
        for each in (stored, changed)
    )
    return _differences(before, after)


def _differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    changed = {key: value for key, value in after.items() if value != before.get(key)}
    for key, value in changed.items():
        if isinstance(value, Mapping) and isinstance(before.get(key), Mapping):
            changed[key] = _differences(before[key], value)
    return changed


def _require_all_to_hold(values: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
    for path, wanted in _leaves(changes):
        found: Any = values
        for key in path:
            found = found.get(key) if isinstance(found, Mapping) else None
        if json.loads(json.dumps(found)) != wanted:
            cause = f"{'.'.join(path)} stays {spelled(found)}, since it follows from other keys"
            raise _Refused(cause, "override the key that turns it on too, as config.json shows it")


def _require_no_stale_layer_types(before: Any, after: Any, changes: Mapping[str, Any]) -> None:
    """Refuses a change that acts only through `layer_types`, which the config already lists."""
    old, new = before.get_text_config(), after.get_text_config()
    is_given = any("layer_types" in path for path, _ in _leaves(changes))
    if is_given or not getattr(old, "layer_types", None):
        return
    with suppress(StrictDataclassError, TypeError, ValueError):  # it cannot work them out itself
        then, now = (
            type(each).from_dict(each.to_dict() | {"layer_types": None}) for each in (old, new)
        )
        if then.layer_types != now.layer_types != new.layer_types:
            hint = f"override layer_types too, with {json.dumps(now.layer_types)}"
            raise _Refused("the config lists its layer_types, so these would not change", hint)


def _leaves(values: Mapping[str, Any], *path: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, *path, key)
        else:
            yield (*path, key), value
