"""How a model's files name and store its tensors, which is often not how the live model does."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from launcher.diagnostics import Diagnostic, LauncherError, warning
from launcher.model.stored import StoredModel
from launcher.model.tensor_files import TensorFiles
from launcher.model.text_part import tied_names
from launcher.terminal import counted


@dataclass(frozen=True)
class Layout:
    """A key is a tensor's name in the files. A name is that in the model's own class."""

    stored: StoredModel
    files: TensorFiles
    names: dict[str, str]  # of the keys that the model loads
    converted: dict[str, str]  # keys that loading fuses or splits, each with its pattern
    converters: list[Any]
    aliases: dict[str, str]  # the second name of each tied weight, and its first
    missing: tuple[str, ...]  # names that no key gives
    kept_in_fp32: tuple[str, ...]  # parts of names

    @classmethod
    def of(cls, stored: StoredModel, files: TensorFiles) -> Self:
        model = stored.outline()
        state, conversions = model.state_dict(), get_model_conversion_mapping(model)
        renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        converters = converters_of(model)
        names, converted, aliases = {}, {}, tied_names(model)
        for key, entry in files.entries.items():
            name, pattern = rename_source_key(
                key, renamings, converters, model.base_model_prefix, state
            )
            if name not in state and key in state:
                name, pattern = key, None
            if name in state:
                names[key] = name
                if pattern:
                    converted[key] = pattern
                else:
                    _check_shape(stored, key, entry.shape, tuple(state[name].shape))
        given = {aliases.get(name, name) for name in names.values()}
        is_split = any(len(each.target_patterns) > 1 for each in converters)  # into unnamed parts
        missing = (
            ()
            if is_split
            else tuple(name for name, _ in model.named_parameters() if name not in given)
        )
        strict = tuple(model._keep_in_fp32_modules_strict or ())
        return cls(stored, files, names, converted, converters, aliases, missing, strict)

    def remarks(self) -> Iterator[Diagnostic]:
        if self.missing:
            lacks = f"{counted(len(self.missing), 'tensor')}, such as {self.missing[0]}"
            yield warning(
                "weights-missing", f"{self.stored.name} lacks {lacks}; they start at random"
            )

    def dtype_of(self, key: str, asked: torch.dtype | None) -> torch.dtype:
        """What is stored more exactly than the rest, such as a router, is not made coarser."""
        stored = self.files.entries[key].dtype
        if asked is None or not stored.is_floating_point:
            return stored
        is_special = stored.itemsize > self.usual_dtype.itemsize
        is_special |= any(part in self.names.get(key, key) for part in self.kept_in_fp32)
        return stored if is_special and stored.itemsize > asked.itemsize else asked

    def dtypes_by_name(self, asked: torch.dtype | None) -> dict[str, torch.dtype]:
        finest_last = sorted(self.names, key=lambda key: self.dtype_of(key, asked).itemsize)
        return {self.first_name(key): self.dtype_of(key, asked) for key in finest_last}

    def size(self, asked: torch.dtype | None) -> int:
        entries = self.files.entries
        return sum(
            math.prod(entries[key].shape) * self.dtype_of(key, asked).itemsize for key in entries
        )

    def first_name(self, key: str) -> str:
        return self.aliases.get(self.names[key], self.names[key])

    def converter_of(self, key: str) -> Any:
        return next(each for each in self.converters if self.converted[key] in each.source_patterns)

    @cached_property
    def usual_dtype(self) -> torch.dtype:
        sizes: Counter[torch.dtype] = Counter()
        for entry in self.files.entries.values():
            sizes[entry.dtype] += math.prod(entry.shape)
        return sizes.most_common(1)[0][0]


def converters_of(model: Any) -> list[Any]:
    return [
        each for each in get_model_conversion_mapping(model) if isinstance(each, WeightConverter)
    ]


def _check_shape(
    stored: StoredModel, key: str, shape: tuple[int, ...], wanted: tuple[int, ...]
) -> None:
    has_grown = shape[:1] == (stored.vocabulary_in_files,) and shape[1:] == wanted[1:]
    if shape != wanted and not has_grown:
        message = (
            f"{stored.name} stores {key} as {list(shape)}, and its config asks for {list(wanted)}"
        )
        raise LauncherError.of(
            "bad-weights", message, hint="restore the config; --add_tokens adds tokens"
        )
