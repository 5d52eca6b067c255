"""The cached tokens of one source or several. Only the rows' sizes are held in memory."""

import hashlib
import os
import resource
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from launcher.data.rows import TokenRow
from launcher.diagnostics import RunError

_SPARE_DESCRIPTORS = 1024  # for sockets, checkpoints and logs

TOKENS = "tokens.bin"  # int32: each row's ids, then its labels
INDEX = "index.npy"  # each row's length, number of labels and checksum
_PER_ROW = ("parts", "starts", "lengths", "labels", "checksums")


class TokenFile:
    """An open token file. Forked ranks and threads share it, as no read moves its position."""

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        _allow_descriptors(self._descriptor + _SPARE_DESCRIPTORS)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._path,)  # a descriptor means nothing to another process

    def __len__(self) -> int:
        return os.fstat(self._descriptor).st_size // 4

    def read(self, start: int, count: int) -> np.ndarray:
        try:
            stored = os.pread(self._descriptor, 4 * count, 4 * start)
            if len(stored) < 4 * count:
                raise OSError("it is cut short")
        except OSError as failure:
            message = f"cannot read the token cache {self._path} any more: {failure}"
            hint = "delete its folder; --resume then makes the tokens again"
            raise RunError.of("bad-cache", message, hint=hint) from None
        return np.frombuffer(stored, dtype=np.int32).copy()


def _allow_descriptors(count: int) -> None:
    """Raises the limit on open files, since each source holds one and the usual is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count:
        allowed = count if hard == resource.RLIM_INFINITY else min(count, hard)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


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
        parts, checksums = np.zeros(len(index), np.uint16), index[:, 2].copy()
        return cls((tokens,), parts, starts, lengths, labels, checksums)

    @classmethod
    def join(cls, corpora: Sequence[Self]) -> Self:
        """Returns the rows of all these corpora, which must have one file each."""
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
        """A hash of the tokens, which is the same wherever and however the data was saved."""
        return hashlib.sha256(self.checksums.tobytes()).hexdigest()

    def select(self, rows: np.ndarray) -> Self:
        return replace(self, **{name: getattr(self, name)[rows] for name in _PER_ROW})

    def split(self, held: int) -> tuple[Self, Self]:
        """Returns the kept and the held-out rows, whatever the seed, so that runs compare."""
        order = np.random.default_rng(0).permutation(len(self))
        return self.select(np.sort(order[held:])), self.select(np.sort(order[:held]))
