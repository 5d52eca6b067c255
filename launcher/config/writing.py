"""Settings as a plain accelerate profile."""

import json
from collections.abc import Mapping
from typing import Any

import yaml

from launcher.config.settings import (
    FSDP,
    GROUP_SIZE,
    KEYS,
    MODEL_PARALLEL_SIZES,
    REPLICATE_SIZE,
    RESHARD,
    SETTINGS,
    SHARD_SIZE,
    STRATEGY,
    WRAP_POLICY,
    Settings,
)

_ALWAYS = ("distributed_type", "mixed_precision", "num_processes", "fsdp_version", WRAP_POLICY)


def profile_text(settings: Settings, comment: str) -> str:
    """What has no place in a profile, such as `device`, is left out."""
    said = {
        key: value
        for key, value in settings.values().items()
        if key in _ALWAYS or (settings.given(key) and not _goes_without_saying(settings, key))
    }
    for key in (STRATEGY, GROUP_SIZE, REPLICATE_SIZE, SHARD_SIZE):
        said.pop(key, None)
    if settings.history["num_processes"][-1].said_as and not _has_a_mesh(settings):
        said["num_processes"] = "auto"
    profile: dict[str, Any] = {}
    for key, value in (said | _sharding(settings)).items():
        section = KEYS[key].section
        if section is not None and (settings.use_fsdp or section != FSDP):
            (profile.setdefault(section, {}) if section else profile)[key] = value
    return yaml_text(dict(sorted(profile.items(), key=lambda each: type(each[1]) is dict)), comment)


def yaml_text(content: Mapping[str, Any], comment: str) -> str:
    lines = "".join(f"# {line}\n" for line in comment.splitlines())
    return lines + yaml.safe_dump(json.loads(json.dumps(content)), sort_keys=False)


def _goes_without_saying(settings: Settings, key: str) -> bool:
    """FSDP1 has defaults of its own."""
    is_usual = getattr(settings, key) == SETTINGS[key].default
    return is_usual and not (settings.is_fsdp1 and KEYS[key].section == FSDP)


def _has_a_mesh(settings: Settings) -> bool:
    is_split = any(getattr(settings, key) > 1 for key in MODEL_PARALLEL_SIZES)
    return is_split or (settings.is_fsdp2 and settings.mesh.replicas > 1)


def _sharding(settings: Settings) -> dict[str, Any]:
    """In the spelling that plain accelerate obeys for each version."""
    if not settings.use_fsdp:
        return {}
    strategy = settings.fsdp_sharding_strategy
    if settings.is_fsdp1:
        group = {GROUP_SIZE: settings.fsdp_shard_group_size} if settings.given(GROUP_SIZE) else {}
        return {RESHARD: strategy} | group
    sizes = {key: getattr(settings, key) for key in (REPLICATE_SIZE, SHARD_SIZE)}
    return {RESHARD: strategy.reshards} | (sizes if _has_a_mesh(settings) else {})
