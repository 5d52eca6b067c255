"""A stored model with its adapter, in this one process, as its users would load it."""

import warnings
from functools import partial
from typing import Any

import torch

from launcher.diagnostics import LauncherError
from launcher.extras import import_extra
from launcher.model.blueprint import Blueprint
from launcher.model.build import build_model
from launcher.model.finding import weight_files
from launcher.model.layout import Layout
from launcher.model.loading_errors import explained
from launcher.model.stored import StoredModel
from launcher.model.stored_weights import StoredWeights
from launcher.model.tensor_files import TensorFiles
from launcher.model.weights import whole_weights
from launcher.parallel.weights import read_whole


def load_whole(stored: StoredModel, dtype: torch.dtype) -> Any:
    return with_its_adapter(load_base(stored, dtype), stored)


def load_base(stored: StoredModel, dtype: torch.dtype) -> Any:
    if not stored.is_4bit:
        weights = partial(whole_weights, in_own_class=_fits_the_own_class(stored))
        return build_model(Blueprint.plain(stored, dtype), weights).draft.base
    model = empty_base(stored, dtype)
    source = StoredWeights(Layout.of(stored, weight_files(stored)), model)
    source.load_buffers()
    read_whole(model, source.read, only=[model])
    return model


def empty_base(stored: StoredModel, dtype: torch.dtype) -> Any:
    model = stored.outline(dtype) if _fits_the_own_class(stored) else stored.empty_model(dtype)
    model.generation_config = stored.generation_config or model.generation_config
    return model


def with_its_adapter(model: Any, stored: StoredModel) -> Any:
    if stored.adapter is None:
        return model.eval()
    peft = import_extra("peft", extra="lora")
    with explained(f"the adapter {stored.adapter.name}"), warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        folder = str(stored.adapter.folder)
        adapted = peft.PeftModel.from_pretrained(model, folder)
        # peft drops the tensors that it has no place for, and only this way of loading names them.
        dropped = adapted.load_adapter(folder, "default").unexpected_keys
    if unplaced := [key for key in dropped if ".lora_" in key]:
        message = f"{stored.adapter.name} holds {unplaced[0]}, which this model has no place for"
        hint = f"check that {stored.name} is the model that it was trained on"
        raise LauncherError.of("bad-weights", message, hint=hint)
    return adapted.eval()


def _fits_the_own_class(stored: StoredModel) -> bool:
    """An adapter may have been made on a multimodal model's text part alone."""
    if stored.adapter is None or stored.wrapper_class is None:
        return True
    modules = dict(stored.outline().named_modules())
    keys = TensorFiles.open([stored.adapter.weights_file]).entries
    paths = (
        key.removeprefix("base_model.model.").partition(".lora_")[0]
        for key in keys
        if ".lora_" in key
    )
    return all(path.replace(".base_layer", "") in modules for path in paths)
