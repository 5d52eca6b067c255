"""Whether a checkpoint's weights would still compute what they were trained to."""

import json
from collections.abc import Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from launcher.diagnostics import Diagnostic, error, spelled
from launcher.model.assets import CONFIG
from launcher.model.stored import ADAPTER_CONFIG
from launcher.runs.checkpoints import DESCRIPTION, Checkpoint
from launcher.train.preparation import PreparedRun

# These say how a model is stored, found or decoded, or the checkpoint's identity has them.
_NOT_COMPUTED_WITH = {
    *("transformers_version", "architectures", "auto_map", "dtype", "quantization_config"),
    *("use_cache", "bos_token_id", "eos_token_id", "vocab_size"),
}


def model_config(run: PreparedRun) -> dict[str, Any]:
    """Returns the model's config as a checkpoint's manifest keeps it."""
    return json.loads(run.blueprint.stored.config.to_json_string())


def changes_of_the_model(run: PreparedRun, checkpoint: Checkpoint) -> Iterator[Diagnostic]:
    then, now, folder = {}, {}, checkpoint.path / DESCRIPTION
    saved = checkpoint.manifest().get("model_config") or _read(folder / CONFIG)
    config_class = type(run.blueprint.stored.config)
    if saved.get("model_type") == config_class.model_type:  # else the identity differs, and says so
        then, now = (_meaning(config_class, each) for each in (saved, model_config(run)))
    if (adapter := _read(folder / ADAPTER_CONFIG)).get("r") == run.recipe.lora_rank:
        then["lora_alpha"] = adapter["lora_alpha"]
        now["lora_alpha"] = run.recipe.lora_alpha or 2 * run.recipe.lora_rank
    changes = "".join(
        f"\n  {key}: {spelled(then.get(key))} -> {spelled(now.get(key))}"
        for key in then | now
        if then.get(key) != now.get(key)
    )
    if changes:
        message = f"these would make another model of the weights in {checkpoint.path}:{changes}"
        hint = "keep the earlier values, or train anew in another --output_dir"
        yield error("other-job", message, hint=hint)


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _meaning(config_class: Any, said: dict[str, Any]) -> dict[str, Any]:
    """Reads a config as this transformers does, so that defaults and old spellings compare."""
    return dict(_flat(json.loads(config_class.from_dict(deepcopy(said)).to_json_string(False))))


def _flat(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if key in _NOT_COMPUTED_WITH or key.startswith("_"):
            continue
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
