"""Merging a LoRA adapter into its model."""

from pathlib import Path

import torch
from transformers import AutoTokenizer

from launcher.extras import import_extra
from launcher.model.blueprint import Blueprint
from launcher.model.build import build_model
from launcher.model.stored import find_model
from launcher.model.weights import whole_weights


def merge_adapter(
    adapter: Path, folder: Path, dtype: torch.dtype | None, trust_remote_code: bool
) -> None:
    peft = import_extra("peft", extra="lora")
    name = peft.PeftConfig.from_pretrained(str(adapter)).base_model_name_or_path
    stored = find_model(name, trust_remote_code=trust_remote_code)
    base = build_model(
        Blueprint.plain(stored, dtype or stored.stored_dtype), whole_weights
    ).draft.base
    peft.PeftModel.from_pretrained(base, str(adapter)).merge_and_unload().save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(adapter, trust_remote_code=trust_remote_code)
    tokenizer.save_pretrained(folder)
