"""Samples as tokens, in a memory-mapped cache that machines can share.

Tokenizing streams: it holds one batch of about a million characters, whatever the data's size.
"""

import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import datasets
import numpy as np

from launcher.config.options import declared
from launcher.config.recipe import TokenOptions
from launcher.data.samples import Exchange, Passage, Sample, SampleReader, Tokens
from launcher.data.sources import DataSource
from launcher.diagnostics import LauncherError

_CACHE_VERSION = 2
_BATCH_CHARACTERS = 2**20
_FEATURES = datasets.Features(
    ids=datasets.List(datasets.Value("int32")),
    trained=datasets.List(datasets.Value("bool")),
    length=datasets.Value("int32"),
    labels=datasets.Value("int32"),
    cut=datasets.Value("bool"),
    checksum=datasets.Value("uint32"),
)


@dataclass(frozen=True)
class Corpus:
    """The rows that have a label. Only their sizes are in memory."""

    dataset: Any
    indices: np.ndarray
    lengths: np.ndarray
    labels: np.ndarray
    checksums: np.ndarray
    cut: int = 0
    unlabelled: int = 0

    def __len__(self) -> int:
        return len(self.indices)

    def read(self, rows: Iterable[int]) -> list[tuple[np.ndarray, np.ndarray]]:
        """The tokens of each row, and which of them are trained."""
        batch = self.dataset[[int(self.indices[row]) for row in rows]]
        return list(zip(batch["ids"], batch["trained"], strict=True))

    @property
    def digest(self) -> str:
        """Of the tokens, so that data is the same wherever it lies and however it was saved."""
        return hashlib.sha256(self.checksums.tobytes()).hexdigest()

    def select(self, rows: np.ndarray) -> "Corpus":
        arrays = ("indices", "lengths", "labels", "checksums")
        return replace(self, **{name: getattr(self, name)[rows] for name in arrays})

    def split(self, fraction: float) -> tuple["Corpus", "Corpus"]:
        """The held-out rows do not depend on --seed, so that runs can be compared."""
        order = np.random.default_rng(0).permutation(len(self))
        held = max(round(len(self) * fraction), 1)
        return self.select(np.sort(order[held:])), self.select(np.sort(order[:held]))


def load_corpus(
    source: DataSource,
    options: TokenOptions,
    tokenizer: Any,
    max_length: int,
    vocabulary: int,
    cache_dir: str | None,
) -> Corpus:
    def generate() -> Iterator[dict[str, Any]]:
        samples = SampleReader(options, tokenizer, vocabulary).read(source.rows())
        rows = _Encoder(tokenizer, max_length).encode(samples)
        for tokens in chain([next(rows, Tokens([], []))], rows):  # datasets cannot store no rows
            yield _stored(tokens, max_length)

    try:
        dataset = datasets.Dataset.from_generator(
            generate,
            features=_FEATURES,
            cache_dir=cache_dir,
            fingerprint=cache_key(source, options, tokenizer, max_length, vocabulary),
            writer_batch_size=max(2**18 // max_length, 1),
        )
    except (datasets.exceptions.DatasetGenerationError, OSError) as failure:
        cause = failure.__cause__ or failure
        if isinstance(cause, OSError):
            message = f"cannot write the token cache: {cause}"
            raise LauncherError.of("bad-cache", message, hint="pass another --cache_dir") from None
        raise cause from None

    sizes = (dataset.data.column(name).to_numpy() for name in list(_FEATURES)[2:])
    lengths, labels, cut, checksums = sizes
    corpus = Corpus(
        dataset.select_columns(["ids", "trained"]).with_format("numpy"),
        *(np.arange(len(lengths)), lengths, labels, checksums),
        cut=int(cut.sum()),
        unlabelled=int((labels == 0).sum()),
    )
    return corpus.select(labels > 0)


def cache_key(
    source: DataSource, options: TokenOptions, tokenizer: Any, max_length: int, vocabulary: int
) -> str:
    said = {key: getattr(options, key) for key in declared(TokenOptions)}
    inputs = [_CACHE_VERSION, source.version(), source.split, said, max_length, vocabulary]
    inputs += [tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.eos_token]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:32]


def _stored(tokens: Tokens, max_length: int) -> dict[str, Any]:
    ids = np.array(tokens.ids[:max_length], dtype=np.int32)
    trained = np.array(tokens.trained[:max_length], dtype=bool)
    trained[:1] = False  # nothing predicts the first token
    return {
        "ids": ids,
        "trained": trained,
        "length": len(ids),
        "labels": int(trained.sum()),
        "cut": len(tokens.ids) > max_length,
        "checksum": zlib.crc32(ids.tobytes() + trained.tobytes()),
    }


class _Encoder:
    def __init__(self, tokenizer: Any, block: int) -> None:
        self._tokenizer, self._block = tokenizer, block
        self._end = [tokenizer.eos_token_id]
        begins = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        self._start = [tokenizer.bos_token_id] if begins else []
        self._pending: list[int] = []
        self._in_document = False

    def encode(self, samples: Iterator[Sample]) -> Iterator[Tokens]:
        for batch in _batched(samples):
            texts = ["" if isinstance(sample, Tokens) else sample.text for sample in batch]
            # One call for the batch, which tokenizers spreads over all cores.
            encoded = self._tokenizer(texts, add_special_tokens=False, verbose=False).encodings
            for sample, encoding in zip(batch, encoded, strict=True):
                if isinstance(sample, Passage):
                    yield from self._blocks(sample, encoding.ids)
                else:
                    yield sample if isinstance(sample, Tokens) else self._row(sample, encoding)

    def _blocks(self, passage: Passage, ids: list[int]) -> Iterator[Tokens]:
        if not (self._in_document or passage.text.strip()):
            yield Tokens([], [])
            return
        self._pending += ids if self._in_document else self._start + ids
        self._pending += self._end if passage.ends_document else []
        self._in_document = not passage.ends_document
        whole = len(self._pending) - len(self._pending) % self._block
        for start in range(0, whole, self._block):
            yield Tokens(self._pending[start : start + self._block], [True] * self._block)
        del self._pending[:whole]

    def _row(self, exchange: Exchange, encoding: Any) -> Tokens:
        trained = [
            any(start < last <= end for start, end in exchange.trained)
            for _, last in encoding.offsets
        ]
        if exchange.is_templated:
            return Tokens(encoding.ids, trained)
        end = [] if encoding.ids[-1:] == self._end else self._end
        return Tokens(
            self._start + encoding.ids + end,
            [False] * len(self._start) + trained + [bool(exchange.trained)] * len(end),
        )


def _batched(samples: Iterator[Sample]) -> Iterator[list[Sample]]:
    batch, size = [], 0
    for sample in samples:
        batch.append(sample)
        size += 64 + len(sample.ids if isinstance(sample, Tokens) else sample.text)
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
