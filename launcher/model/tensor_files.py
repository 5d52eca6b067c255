"""A model's weight files: what each holds, and its tensors one at a time."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self
from zipfile import is_zipfile

import torch
from safetensors import safe_open
from transformers.modeling_utils import str_to_torch_dtype

from launcher.diagnostics import LauncherError


class Entry(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class TensorFiles:
    entries: dict[str, Entry]

    @classmethod
    def open(cls, paths: Iterable[Path]) -> Self:
        """Reads the headers alone, which shows a file that is cut short."""
        entries: dict[str, Entry] = {}
        for path in paths:
            try:
                entries |= _entries(path)
            except Exception as damage:  # safetensors and pickle each have their own
                message = f"cannot read {path}: {str(damage).splitlines()[0]}"
                raise LauncherError.of(
                    "bad-weights", message, hint="copy or download it again"
                ) from None
        return cls(entries)

    @property
    def can_be_sliced(self) -> bool:
        return all(entry.file.suffix == ".safetensors" for entry in self.entries.values())

    def read(self, key: str, rows: Any = ...) -> torch.Tensor:
        path = self.entries[key].file
        if path.suffix != ".safetensors":
            return _unpickled(path)[key][rows].clone()
        # Opened for each read: an open file keeps every page that was touched in our memory.
        with safe_open(path, "pt") as file:
            return file.get_tensor(key) if rows is ... else file.get_slice(key)[rows]


def _entries(path: Path) -> dict[str, Entry]:
    if path.suffix != ".safetensors":
        return {
            key: Entry(path, tuple(each.shape), each.dtype)
            for key, each in _unpickled(path).items()
        }
    with safe_open(path, "pt") as file:
        slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        return {
            key: Entry(path, tuple(each.get_shape()), str_to_torch_dtype[each.get_dtype()])
            for key, each in slices.items()
        }


def _unpickled(path: Path) -> dict[str, torch.Tensor]:
    return torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
