"""Reading slices of a model's parameters straight from its safetensors files."""

from typing import Any

import torch

from launcher.fsdp.weights import ReadRows
from launcher.model.layout import converts_on_loading
from launcher.model.tensor_files import TensorFiles
from launcher.model.vocabulary import grown


class StoredWeights:
    def __init__(self, files: TensorFiles, model: Any) -> None:
        """`model` is an empty transformers model, before any adapter renames its parameters."""
        self._files, self._model = files, model
        self._keys: dict[int, set[str]] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}  # in the model
        prefix = f"{model.base_model_prefix}."
        for name, tensor in model.state_dict(keep_vars=True).items():
            keys = {name, name.removeprefix(prefix)} & files.entries.keys()
            self._keys.setdefault(id(tensor), set()).update(keys)
            self._shapes |= dict.fromkeys(keys, tuple(tensor.shape))

    def match_the_model(self) -> bool:
        """False if transformers must rename or convert them, as when it fuses experts."""
        is_each_stored_once = all(len(keys) == 1 for keys in self._keys.values())
        return (
            self._files.can_be_sliced
            and is_each_stored_once
            and not converts_on_loading(self._model)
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

    def read(self, key: str, rows: Any) -> torch.Tensor:
        stored, wanted = self._files.entries[key].shape, self._shapes[key]
        if stored != wanted and range(wanted[0])[rows].stop > stored[0]:  # rows of new tokens
            return grown(self._files.read(key), wanted[0])[rows]
        return self._files.read(key, rows)

    def _key_of(self, tensor: torch.Tensor) -> str:
        return next(iter(self._keys[id(tensor)]))
