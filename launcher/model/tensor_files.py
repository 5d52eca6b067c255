"""A model's weight files: what each holds, and its tensors one at a time."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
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

    @cached_property
    def fingerprint(self) -> str:
        """Of every tensor's first and last row, which is quick and shows further training."""
        digest, unpickled = hashlib.sha256(), cache(_unpickled)
        for key, entry in sorted(self.entries.items()):
            is_a_matrix = len(entry.shape) > 1
            for rows in (slice(1), slice(entry.shape[0] - 1, None)) if is_a_matrix else (...,):
                part = (
                    self.read(key, rows) if self.can_be_sliced else unpickled(entry.file)[key][rows]
                )
                digest.update(part.detach().flatten()[: 2**16].float().numpy().tobytes())
        return digest.hexdigest()[:16]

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
