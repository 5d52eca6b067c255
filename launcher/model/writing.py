"""Adding the weights to a model folder that plain transformers or peft is to load."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from launcher.model.blueprint import Blueprint
from launcher.model.build import build_model
from launcher.model.stored import StoredModel
from launcher.model.weights import meta_weights

ADAPTER_CONFIG = "adapter_config.json"


def holds_an_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists()


def saved_dtype(stored: torch.dtype, wanted: torch.dtype) -> torch.dtype:
    return wanted if stored.is_floating_point else stored


def write_adapter(folder: Path, weights: dict[str, Any]) -> None:
    contiguous = {name: value.contiguous() for name, value in weights.items()}
    save_file(contiguous, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def write_model(
    folder: Path, weights: dict[str, Any], stored: StoredModel, dtype: torch.dtype
) -> None:
    model = build_model(Blueprint.plain(stored, dtype), meta_weights).draft.base
    model.load_state_dict(weights, assign=True, strict=False)
    model.tie_weights()
    generation = folder / "generation_config.json"
    kept = generation.read_bytes() if generation.exists() else None
    model.save_pretrained(folder)
    if kept:  # copied as it is: saving it would refuse settings that loading accepts
        generation.write_bytes(kept)
