"""Tokenized rows on the disk, and how encoded rows become rows to train on.

Plain text is one run of tokens through all of a source's shards, cut into blocks as it is read.
Every other row is stored whole, as its ids and then its labels.
"""

import hashlib
import os
import resource
import weakref
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from launcher.data.findings import Findings, Kind
from launcher.data.rows import IGNORED_LABEL, Row, TokenRow
from launcher.data.tokenize import Encoded
from launcher.diagnostics import RunError

_SPARE_DESCRIPTORS = 1024  # for sockets, checkpoints and logs
_PER_ROW = ("parts", "starts", "lengths", "labels", "checksums")


class Rows(Protocol):
    """Rows by their numbers. Their sizes are at hand, and their tokens are read when asked for."""

    @property
    def lengths(self) -> np.ndarray: ...

    @property
    def labels(self) -> np.ndarray: ...  # how many each has

    def read(self, rows: Iterable[int]) -> list[TokenRow]: ...


def as_a_block(ids: np.ndarray) -> TokenRow:
    """Returns plain text with its labels. Nothing predicts the first token."""
    labels = (ids := ids.astype(np.int32)).copy()
    labels[:1] = IGNORED_LABEL
    return ids, labels


def checksum(ids: np.ndarray, labels: np.ndarray) -> int:
    trained = labels != IGNORED_LABEL
    other_labels = labels[trained & (labels != ids)]
    return zlib.crc32(ids.tobytes() + trained.tobytes() + other_labels.tobytes())


def samples_of(row: Row, encoded: Encoded, longest: int, findings: Findings) -> list[TokenRow]:
    """Counts what was seen in a row, and returns its rows to train on. Plain text has none yet.

    A document that is longer than `longest` gives several.
    """
    ids, labels, seen, lost = encoded
    findings.add(Kind.READ_TOKENS, "", row.file, row.line, len(ids) + lost)
    samples = [] if labels is None else list(_with_a_label(ids, labels, longest))
    if labels is not None and not samples:
        if lost:  # the cut took all its labels, and so its prompt is lost too
            lost += len(ids)
        if not any(kind == Kind.SWITCHED_OFF for kind, _ in seen):
            seen.add((Kind.UNLABELLED, ""))
    elif samples and len(ids) % longest == 1:  # alone in a row, nothing would predict it
        seen.add((Kind.TAIL, ""))
    if lost:
        findings.add(Kind.CUT_TOKENS, "", row.file, row.line, lost)
    for kind, subject in seen:
        findings.add(kind, subject, row.file, row.line)
    return samples


def _with_a_label(ids: np.ndarray, labels: np.ndarray, longest: int) -> Iterator[TokenRow]:
    for start in range(0, len(ids), longest):
        own = labels[start : start + longest].copy()
        own[:1] = IGNORED_LABEL
        if (own != IGNORED_LABEL).any():
            yield ids[start : start + longest], own


class Tape:
    """Files of tokens, read as one. Forked ranks and threads share them: no read moves a position.

    They are held open, so that a run trains on if its cache is deleted.
    """

    def __init__(self, files: Sequence[tuple[Path, int]], dtype: Any, keeps: object = None) -> None:
        """Takes each file with its number of tokens. `keeps` stays alive as long as this does."""
        self._files, self._dtype = [each for each in files if each[1]], np.dtype(dtype)
        self._starts = list(accumulate((count for _, count in self._files), initial=0))
        self._descriptors, self._keeps = list[int](), keeps
        weakref.finalize(self, _close_all, self._descriptors)
        for path, count in self._files:
            self._descriptors.append(descriptor := os.open(path, os.O_RDONLY))
            _allow_descriptors(descriptor + _SPARE_DESCRIPTORS)
            if os.fstat(descriptor).st_size < count * self._dtype.itemsize:
                raise ValueError(f"{path} is cut short")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._files, self._dtype)  # a descriptor means nothing elsewhere

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, count: int) -> np.ndarray:
        pieces, size = [], self._dtype.itemsize
        while count:
            index = bisect_right(self._starts, start) - 1
            here, offset = min(count, self._starts[index + 1] - start), start - self._starts[index]
            try:
                pieces.append(os.pread(self._descriptors[index], size * here, size * offset))
                if len(pieces[-1]) < size * here:
                    raise OSError("it is cut short")
            except OSError as failure:
                message = f"cannot read the token cache {self._files[index][0]} any more: {failure}"
                hint = "delete its folder; --resume then makes the tokens again"
                raise RunError.of("bad-cache", message, hint=hint) from None
            start, count = start + here, count - here
        return np.frombuffer(b"".join(pieces), self._dtype).astype(np.int32)


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _allow_descriptors(count: int) -> None:
    """Raises the limit on open files, since each shard holds one and the usual is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count:
        allowed = count if hard == resource.RLIM_INFINITY else min(count, hard)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


@dataclass(frozen=True)
class Corpus:
    """The cached tokens of one source or several. Only the rows' sizes are held in memory."""

    tapes: tuple[Tape, ...]  # each source has two: its text, and then its other rows
    parts: np.ndarray  # each row's tape
    starts: np.ndarray
    lengths: np.ndarray
    labels: np.ndarray
    checksums: np.ndarray

    @classmethod
    def join(cls, corpora: Sequence[Self]) -> Self:
        """Returns the rows of all these corpora, which must be of one source each."""
        if len(corpora) == 1:
            return corpora[0]
        numbered = [replace(each, parts=each.parts + 2 * n) for n, each in enumerate(corpora)]
        arrays = (np.concatenate([getattr(each, name) for each in numbered]) for name in _PER_ROW)
        return cls(tuple(tape for each in corpora for tape in each.tapes), *arrays)

    def __len__(self) -> int:
        return len(self.starts)

    def read(self, rows: Iterable[int]) -> list[TokenRow]:
        found = []
        for row in rows:
            part, start, length = self.parts[row], int(self.starts[row]), int(self.lengths[row])
            if part % 2:
                both = self.tapes[part].read(start, 2 * length)
                found.append((both[:length], both[length:]))
            else:
                found.append(as_a_block(self.tapes[part].read(start, length)))
        return found

    @property
    def digest(self) -> str:
        """A hash of the tokens, which is the same wherever and however the data was saved."""
        return hashlib.sha256(self.checksums.tobytes()).hexdigest()

    def select(self, rows: np.ndarray | slice) -> Self:
        return replace(self, **{name: getattr(self, name)[rows] for name in _PER_ROW})

    def split(self, held: int) -> tuple[Self, Self]:
        """Returns the kept and the held-out rows, whatever the seed, so that runs compare."""
        order = np.random.default_rng(0).permutation(len(self))
        return self.select(np.sort(order[held:])), self.select(np.sort(order[:held]))
