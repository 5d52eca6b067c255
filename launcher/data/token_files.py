"""Token files of Megatron and datatrove, read in place.

Each file is cut into rows of `max_length` tokens, which run across documents. So no index is read
but for its two ends, and opening a corpus costs the same whatever its size.

The order is that of Levanter: a permutation of runs of neighbouring rows, and then a shuffle of the
rows of a few such runs. Both are computed from the row's number, so none is stored, and each read
is of one run.
"""

import hashlib
import os
import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, count
from typing import Any, Self

import numpy as np
from tokenizers import Tokenizer

from launcher.data.blend import Cursor, Drawn
from launcher.data.corpus import as_a_block
from launcher.data.rows import IGNORED_LABEL, TokenRow
from launcher.diagnostics import Diagnostic, LauncherError, note, warning
from launcher.storage.remote import File, read_range, size_of

_MAGIC, _HEADER = b"MMIDIDX\0\0", struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_TOKENS_IN_A_RUN, _RUNS_IN_A_WINDOW = 2**18, 8
_FILES_AT_ONCE = 32
_ENDS_LOOKED_AT, _EXCERPT_BYTES = 8, 256


@dataclass(frozen=True)
class Shard:
    file: File  # of bare tokens
    dtype: np.dtype[Any]
    tokens: int
    ends: tuple[int, ...] = ()  # of its first few documents
    mask: File | None = None  # a byte for each token, which is 0 if it is not trained on
    tokenizer: str | None = None
    excerpt: bytes = b""  # of its middle and its mask's, which tells it from another of its size

    def read(self, start: int, count: int) -> np.ndarray:
        size = self.dtype.itemsize
        return np.frombuffer(_read(self.file, size * start, size * count), self.dtype)


def open_shards(files: Sequence[File], companions: Mapping[str, File]) -> list[Shard]:
    """Reads what describes each `.idx` or `.ds` file. `companions` are the others, by path."""

    def open_one(file: File) -> Shard:
        shard = (_megatron if file.suffix == ".idx" else _datatrove)(file, companions)
        halves = ((each, size_of(each) // 2) for each in (shard.file, shard.mask) if each)
        excerpts = (_read(each, half, min(half, _EXCERPT_BYTES)) for each, half in halves)
        return replace(shard, excerpt=b"".join(excerpts))

    with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:  # a bucket takes long for each request
        return list(threads.map(open_one, files))


def _megatron(index: File, companions: Mapping[str, File]) -> Shard:
    if not (tokens := companions.get(str(index).removesuffix(".idx") + ".bin")):
        raise _bad(index, "has no .bin file beside it")
    if size_of(index) < _HEADER.size:
        raise _bad(index, "is not an index of Megatron's")
    magic, version, code, sequences, documents = _HEADER.unpack(_read(index, 0, _HEADER.size))
    if (magic, version) != (_MAGIC, 1):
        raise _bad(index, "is not an index of Megatron's, in version 1")
    if code not in _MEGATRON_DTYPES:
        raise _bad(index, f"has the dtype {code}, which is not one of integers")
    if size_of(index) < _HEADER.size + 12 * sequences + 8 * documents:
        raise _bad(index, "is cut short")
    dtype, offsets = np.dtype(_MEGATRON_DTYPES[code]), _HEADER.size + 4 * sequences
    ends: Any = ()
    expected = 0
    if sequences:
        (length,) = struct.unpack("<i", _read(index, offsets - 4, 4))
        (start,) = struct.unpack("<q", _read(index, offsets + 8 * (sequences - 1), 8))
        expected = start + length * dtype.itemsize
        first = _read(index, _HEADER.size, 4 * min(sequences, _ENDS_LOOKED_AT))
        # Where documents are split into sentences, a sequence's end is no document's.
        ends = np.frombuffer(first, "<i4").cumsum().tolist() if documents > sequences else ()
    if (size := size_of(tokens)) != expected:
        raise _bad(tokens, f"has {size:,} bytes, and its index says {expected:,}")
    return Shard(tokens, dtype, size // dtype.itemsize, tuple(ends))


def _datatrove(tokens: File, companions: Mapping[str, File]) -> Shard:
    index, metadata, mask = (companions.get(f"{tokens}.{e}") for e in ("index", "metadata", "loss"))
    size, width, tokenizer, ends, expected = size_of(tokens), 0, None, [], None
    if metadata:
        first_line = (
            _read(metadata, 0, size_of(metadata)).decode(errors="replace").partition("\n")[0]
        )
        tokenizer, bar, digits = first_line.strip().rpartition("|")
        tokenizer, width = (tokenizer, int(digits)) if bar and digits.isdigit() else (digits, 0)
    if index and (documents := size_of(index) // 8):
        (expected,) = struct.unpack("<Q", _read(index, 8 * (documents - 1), 8))
        ends = np.frombuffer(_read(index, 0, 8 * min(documents, _ENDS_LOOKED_AT)), "<u8").tolist()
        width = width or size // max(expected, 1)
    if not size:
        return Shard(tokens, np.dtype("<u2"), 0)
    if not (width or index):
        raise _bad(tokens, "has no .index or .metadata beside it, to tell the size of a token")
    if width not in (2, 4) or size % width or expected not in (None, size // width):
        raise _bad(tokens, f"has {size:,} bytes, which its .index or .metadata does not match")
    if mask and size_of(mask) != size // width:
        raise _bad(mask, "does not have a byte for each token")
    return Shard(
        tokens, np.dtype(f"<u{width}"), size // width, tuple(ends), mask, tokenizer or None
    )


def _read(file: File, start: int, count: int) -> bytes:
    try:
        return read_range(file, start, count)
    except OSError as failure:
        raise LauncherError.of("bad-data", f"cannot read {file}: {failure}") from None


def _bad(file: File, problem: str) -> LauncherError:
    return LauncherError.of("bad-data", f"{file} {problem}", hint="copy or write it again")


def check_tokenizer(name: str, shards: Sequence[Shard], own: Any) -> Iterator[Diagnostic]:
    """Refuses files that name another tokenizer, and warns of what cannot be made sure of."""
    for recorded in sorted({each.tokenizer for each in shards if each.tokenizer}):
        if recorded == own.name_or_path:
            continue
        if (theirs := _tokenizer_named(recorded)) is None:
            message = f"{name} was tokenized by {recorded}, which cannot be loaded to compare"
            yield warning("tokenizer-unknown", message, hint="read some rows with --dry_run")
        elif _ordinary_tokens(theirs) != _ordinary_tokens(own.backend_tokenizer):
            message = f"{name} was tokenized by {recorded}, and the model's tokenizer is another"
            hint = "tokenize the corpus with the model's; for a new model, pass --tokenizer"
            raise LauncherError.of("other-tokenizer", message, hint=hint)
    shard = shards[0]
    ends = {int(shard.read(end - 1, 1)[0]) for end in shard.ends if 0 < end <= shard.tokens}
    starts = {int(shard.read(end, 1)[0]) for end in shard.ends if end < shard.tokens}
    special = own.added_tokens_decoder.keys()
    if ends and not (ends <= special or (starts and starts <= special)):
        message = f"{name}: its documents do not end in a special token of the model's tokenizer"
        hint = "they were written without one, or by another tokenizer; see them with --dry_run"
        yield warning("no-end-token", message, hint=hint)


def _tokenizer_named(name: str) -> Tokenizer | None:
    path = os.path.join(name, "tokenizer.json") if os.path.isdir(name) else name  # noqa: PTH118
    try:
        return (
            Tokenizer.from_file(path) if os.path.exists(path) else Tokenizer.from_pretrained(name)
        )
    except Exception:  # tokenizers raises the bare class
        return None


def _ordinary_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    """Returns the vocabulary without added tokens, which a model's variants rename and add to."""
    added = tokenizer.get_added_tokens_decoder()
    return {text: number for text, number in tokenizer.get_vocab().items() if number not in added}


@dataclass(frozen=True)
class TokenFiles:
    """The rows `first` to `end` of some shards, numbered one shard after the other."""

    shards: Sequence[Shard]
    length: int
    vocabulary: int
    first: int
    end: int
    _runs: dict[int, Any] = field(default_factory=dict, repr=False, compare=False)  # the latest

    @classmethod
    def of(cls, shards: Sequence[Shard], length: int, vocabulary: int, most: int | None) -> Self:
        rows = sum(each.tokens // length for each in shards)
        return cls(shards, length, vocabulary, 0, min(rows, most or rows))

    def __len__(self) -> int:
        return self.end - self.first

    def remarks(self, name: str) -> Iterator[Diagnostic]:
        if left_over := sum(each.tokens % self.length for each in self.shards):
            message = (
                f"{name}: {left_over:,} tokens at the ends of files fill no row, and are left out"
            )
            yield note("text-left-over", message)
        if self.end < self._starts[-1]:
            yield note("rows-capped", f"{name}: all after the first {self.end:,} rows is left out")

    def split(self, held: int) -> tuple[Self, Self]:
        """Returns the kept and the held-out rows. Those are the last, as in Megatron."""
        edge = max(self.end - held, self.first)
        return replace(self, end=edge, _runs={}), replace(self, first=edge, _runs={})

    @cached_property
    def digest(self) -> str:
        """A hash of the files' sizes and of excerpts. It is the same wherever they lie."""
        sizes = [self.length, self.first, self.end, *(each.tokens for each in self.shards)]
        rows = np.array(self.read([0, len(self) - 1]) if len(self) else []).tobytes()
        excerpts = b"".join(each.excerpt for each in self.shards)
        return hashlib.sha256(np.array(sizes).tobytes() + rows + excerpts).hexdigest()

    @property
    def lengths(self) -> np.ndarray:
        return np.broadcast_to(np.int32(self.length), len(self))

    @cached_property
    def labels(self) -> np.ndarray:
        """Each row's number of labels. With masks it reads them all, so it is for a few rows."""
        if not any(each.mask for each in self.shards):
            return np.broadcast_to(np.int32(self.length - 1), len(self))
        return np.array([self._label_count(row) for row in range(len(self))], np.int32)

    def sample(self) -> Self:
        """Returns the first rows, which stand for all in an audit and in a plan."""
        return replace(self, end=min(self.end, self.first + self._run_rows), _runs={})

    def read(self, rows: Iterable[int]) -> list[TokenRow]:
        return [self._row(int(row)) for row in rows]

    def rows_from(self, cursor: Cursor | None, seed: int) -> Iterator[tuple[Drawn, Cursor]]:
        """Yields the rows for ever, each with the cursor after it. A new seed waits for a pass."""
        cursor = cursor or {"pass": 0, "done": 0, "seed": seed}
        for number in count(cursor["pass"]):
            own_seed, done = (
                (cursor["seed"], cursor["done"]) if number == cursor["pass"] else (seed, 0)
            )
            for done, row in enumerate(self._order([own_seed, number], done), done + 1):  # noqa: B020
                drawn = Drawn(self.length, self._label_count(row), partial(self._row, row))
                yield drawn, {"pass": number, "done": done, "seed": own_seed}

    def skipped(self, cursor: Cursor | None, seed: int, rows: int) -> Cursor | None:
        cursor = cursor or {"pass": 0, "done": 0, "seed": seed}
        passes, done = divmod(cursor["done"] + rows, len(self))
        return {
            "pass": cursor["pass"] + passes,
            "done": done,
            "seed": seed if passes else cursor["seed"],
        }

    def _order(self, key: list[int], done: int) -> Iterator[int]:
        """Yields the rows of one pass, after the first `done`."""
        size = self._run_rows
        runs, rest = divmod(len(self), size)
        window, skipped = divmod(done, size * _RUNS_IN_A_WINDOW)
        for first in range(window * _RUNS_IN_A_WINDOW, runs + bool(rest), _RUNS_IN_A_WINDOW):
            slots = range(first, min(first + _RUNS_IN_A_WINDOW, runs + bool(rest)))
            # The short run stays last, so that every earlier window has the same size.
            starts = [size * (permuted(each, runs, key) if each < runs else runs) for each in slots]
            rows = np.concatenate([np.arange(at, min(at + size, len(self))) for at in starts])
            yield from np.random.default_rng([*key, first]).permutation(rows)[skipped:].tolist()
            skipped = 0

    @property
    def _run_rows(self) -> int:
        return max(_TOKENS_IN_A_RUN // self.length, 1)

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate((each.tokens // self.length for each in self.shards), initial=0))

    def _label_count(self, row: int) -> int:
        if not self._has_masks:
            return self.length - 1
        run, within = divmod(row, self._run_rows)
        return int(self._run(run)[1][within, 1:].sum())

    @cached_property
    def _has_masks(self) -> bool:
        return any(each.mask for each in self.shards)

    def _row(self, row: int) -> TokenRow:
        run, within = divmod(row, self._run_rows)
        tokens, trained = self._run(run)
        if len(
            beyond := np.flatnonzero((tokens[within] >= self.vocabulary) | (tokens[within] < 0))
        ):
            index = bisect_right(self._starts, self.first + row) - 1
            place = (self.first + row - self._starts[index]) * self.length + beyond[0]
            message = (
                f"token {place:,} of {self.shards[index].file} is {tokens[within, beyond[0]]}, "
                f"and the model has {self.vocabulary:,} tokens"
            )
            hint = "the file is damaged, or another tokenizer has written it"
            raise LauncherError.of("other-tokenizer", message, hint=hint)
        ids, labels = as_a_block(tokens[within])
        if trained is not None:
            labels[~trained[within]] = IGNORED_LABEL
        return ids, labels

    def _run(self, run: int) -> tuple[np.ndarray, Any]:
        """Returns a run's tokens and, if there are masks, which are trained, as [rows, length]."""
        if (found := self._runs.get(run)) is not None:
            return found
        start = self.first + run * self._run_rows
        end, tokens, masks = min(start + self._run_rows, self.end), [], []
        while start < end:  # it may lie in several files
            index = bisect_right(self._starts, start) - 1
            shard, rows = self.shards[index], min(end, self._starts[index + 1]) - start
            span = (start - self._starts[index]) * self.length, rows * self.length
            tokens.append(shard.read(*span))
            if self._has_masks:
                mask = _read(shard.mask, *span) if shard.mask else b"\1" * span[1]
                masks.append(np.frombuffer(mask, np.uint8) > 0)
            start += rows
        whole = np.concatenate(tokens).reshape(-1, self.length)
        found = whole, np.concatenate(masks).reshape(whole.shape) if masks else None
        if len(self._runs) >= 2 * _RUNS_IN_A_WINDOW:
            del self._runs[next(iter(self._runs))]
        self._runs[run] = found
        return found


def permuted(index: int, size: int, key: Sequence[int]) -> int:
    """Returns the place of `index` in a permutation of `size` numbers, by a Feistel network.

    The network permutes a power of 4, so it is applied until its result is in range.
    """
    bits = max((size - 1).bit_length() + 1, 2) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(4):
            mixed = hashlib.blake2b(repr((*key, turn, right)).encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(mixed) & mask)
        if (index := left << bits | right) < size:
            return index
