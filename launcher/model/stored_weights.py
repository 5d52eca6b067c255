"""Reading slices of a model's parameters straight from its safetensors files."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from launcher.fsdp.weights import ReadRows


class StoredWeights:
    def __init__(self, files: list[Path], model: Any) -> None:
        """`model` is an empty transformers model, before any adapter renames its parameters."""
        self._stored: dict[str, tuple[Path, list[int]]] = {}
        for path in files:
            with safe_open(path, "pt") as file:
                names = file.keys()
                self._stored |= {name: (path, file.get_slice(name).get_shape()) for name in names}
        self._keys: dict[int, set[str]] = {}
        self._model = model
        prefix = f"{model.base_model_prefix}."
        for name, tensor in model.state_dict(keep_vars=True).items():
            spellings = {name, name.removeprefix(prefix)}
            self._keys.setdefault(id(tensor), set()).update(spellings & self._stored.keys())

    def match_the_model(self) -> bool:
        """False if transformers must convert them on loading, as when it fuses experts."""
        conversions = get_model_conversion_mapping(self._model)
        return not any(isinstance(each, WeightConverter) for each in conversions) and all(
            [self._stored[key][1] for key in self._keys[id(tensor)]] == [list(tensor.shape)]
            for tensor in self._model.state_dict(keep_vars=True).values()
        )

    def load_buffers(self) -> None:
        for buffer in self._model.buffers():
            if id(buffer) in self._keys:
                buffer.copy_(self.read(self._key_of(buffer), ...))

    def reader_for(self, model: torch.nn.Module) -> ReadRows:
        """By the names in `model`, which may be an adapter around the one that we were given."""
        every = model.named_parameters(remove_duplicate=False)
        keys = {name: self._key_of(parameter) for name, parameter in every if parameter.is_meta}
        return lambda name, rows: self.read(keys[name], rows)

    def _key_of(self, tensor: torch.Tensor) -> str:
        return next(iter(self._keys[id(tensor)]))

    def read(self, key: str, rows: Any) -> torch.Tensor:
        # Opened for each read: an open file keeps every page that was touched in our memory.
        with safe_open(self._stored[key][0], "pt") as file:
            return file.get_slice(key)[rows]
