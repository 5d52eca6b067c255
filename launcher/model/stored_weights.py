"""Reading slices of a model's parameters straight from its files, under whatever names."""

from collections import defaultdict
from copy import deepcopy
from typing import Any

import torch
from transformers.core_model_loading import Concatenate, MergeModulelist, dot_natural_key

from launcher.diagnostics import LauncherError
from launcher.model.layout import Layout
from launcher.model.text_part import TextPart, tied_names
from launcher.model.vocabulary import grown


class StoredWeights:
    def __init__(self, layout: Layout, model: Any) -> None:
        """`model` is an empty transformers model, before any adapter renames its parameters."""
        self._layout, self._files, self._model = layout, layout.files, model
        self._own_name = TextPart.of(layout.stored, model).own_name
        self._shapes = {name: each.shape for name, each in model.state_dict().items()}
        by_own_name, aliases = defaultdict(list), tied_names(model)
        for key in sorted(layout.names, key=dot_natural_key):
            by_own_name[layout.names[key]].append(key)
        self._keys: dict[str, list[str]] = defaultdict(list)
        for name in self._shapes:
            self._keys[aliases.get(name, name)] += by_own_name[self._own_name(name)]

    def obstacle(self) -> str | None:
        """Why only transformers can load them, if that is so."""
        if not self._files.can_be_mapped:
            return "they are in pickles of an old kind"
        for name, _ in self._model.named_parameters():
            if not (keys := self._keys[name]):
                return f"no tensor of theirs is {name}"
            if keys[0] not in self._layout.converted and not self._are_equal(keys):
                message = f"{' and '.join(keys)} differ, though the config ties them"
                hint = "set tie_word_embeddings to false in its config.json"
                raise LauncherError.of("bad-weights", message, hint=hint)
        return None

    def load_buffers(self) -> None:
        for name, buffer in self._model.named_buffers():
            if self._keys[name]:
                is_exact = any(part in name for part in self._layout.kept_in_fp32)
                dtype = torch.float32 if is_exact else buffer.dtype
                buffer.data = self.read(name, ...).to(dtype, copy=True)

    def read(self, name: str, rows: Any) -> torch.Tensor:
        key, wanted = self._keys[name][0], self._shapes[name]
        if key in self._layout.converted:
            return self._converted(name, rows)
        stored = self._files.entries[key].shape
        if stored != wanted and range(wanted[0])[rows].stop > stored[0]:  # rows of new tokens
            return grown(self._files.read(key), wanted[0])[rows]
        return self._files.read(key, rows)

    def _converted(self, name: str, rows: Any) -> torch.Tensor:
        """By transformers' own steps. Of experts that are stacked, only these rows' are read."""
        patterns, own_name = self._layout.converted, self._own_name(name)
        by_pattern = defaultdict(list)
        for key in self._keys[name]:
            by_pattern[patterns[key]].append(key)
        converter = deepcopy(self._layout.converter_of(self._keys[name][0]))
        early, late = (rows, ...) if rows is not ... and _stacks(converter) else (slice(None), rows)
        for pattern, keys in by_pattern.items():
            for key in keys[early]:
                converter.add_tensor(own_name, key, pattern, self._files.read(key))
        made = converter.convert(own_name, model=self._model, config=self._model.config)[own_name]
        return (made[0] if isinstance(made, list) else made)[late]

    def _are_equal(self, keys: list[str]) -> bool:
        (first, *others), read = keys, self._files.read
        height = self._files.entries[first].shape[0] if others else 0
        parts = (slice(start, min(start + 4096, height)) for start in range(0, height, 4096))
        return all(read(first, rows).equal(read(key, rows)) for rows in parts for key in others)


def _stacks(converter: Any) -> bool:
    first, *others = converter.operations
    joins_within_rows = all(isinstance(each, Concatenate) and each.dim > 0 for each in others)
    return isinstance(first, MergeModulelist) and first.dim == 0 and joins_within_rows
