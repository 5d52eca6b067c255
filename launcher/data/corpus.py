"""Cached rows of one source or several. Only their sizes are in memory."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from launcher.data.token_file import TokenFile

TOKENS = "tokens.bin"  # int32: each row's ids, then its labels
INDEX = "index.npy"  # each row's length, number of labels and checksum

IGNORED_LABEL = -100
TokenRow = tuple[np.ndarray, np.ndarray]  # ids and labels

_PER_ROW = ("parts", "starts", "lengths", "labels", "checksums")


@dataclass(frozen=True)
class Corpus:
    files: tuple[TokenFile, ...]
    parts: np.ndarray  # each row's file
    starts: np.ndarray
    lengths: np.ndarray
    labels: np.ndarray
    checksums: np.ndarray

    @classmethod
    def open(cls, folder: Path) -> Self:
        index = np.load(folder / INDEX)
        lengths, labels = (index[:, column].astype(np.int32) for column in (0, 1))
        starts = 2 * (np.cumsum(lengths, dtype=np.int64) - lengths)
        tokens = TokenFile(folder / TOKENS)
        if len(tokens) < 2 * lengths.sum(dtype=np.int64):
            raise ValueError(f"{TOKENS} is cut short")
        return cls(
            (tokens,),
            np.zeros(len(index), np.uint16),
            starts,
            lengths,
            labels,
            index[:, 2].copy(),
        )

    @classmethod
    def join(cls, corpora: Sequence[Self]) -> Self:
        """Of corpora that have one file each."""
        numbered = [replace(each, parts=each.parts + part) for part, each in enumerate(corpora)]
        arrays = (np.concatenate([getattr(each, name) for each in numbered]) for name in _PER_ROW)
        return cls(tuple(each.files[0] for each in corpora), *arrays)

    def __len__(self) -> int:
        return len(self.starts)

    def read(self, rows: Iterable[int]) -> list[TokenRow]:
        found = []
        for row in rows:
            file, start, length = self.files[self.parts[row]], self.starts[row], self.lengths[row]
            both = file.read(int(start), 2 * int(length))
            found.append((both[:length], both[length:]))
        return found

    @property
    def digest(self) -> str:
        """Of the tokens, so that data is the same wherever it lies and however it was saved."""
        return hashlib.sha256(self.checksums.tobytes()).hexdigest()

    def select(self, rows: np.ndarray) -> Self:
        return replace(self, **{name: getattr(self, name)[rows] for name in _PER_ROW})

    def split(self, held: int) -> tuple[Self, Self]:
        """The held-out rows do not depend on --seed, so that runs can be compared."""
        order = np.random.default_rng(0).permutation(len(self))
        return self.select(np.sort(order[held:])), self.select(np.sort(order[:held]))
