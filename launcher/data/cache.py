"""The token cache: a source is tokenized once, on every core, and stored whole or not at all."""

import hashlib
import json
import multiprocessing
import os
import pickle
import resource
import signal
import sys
import weakref
import zlib
from array import array
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from filelock import FileLock

from launcher import terminal
from launcher.config.options import declared
from launcher.config.recipe import TokenOptions
from launcher.data.findings import Findings, Kind
from launcher.data.rows import IGNORED_LABEL, Row, Shape, TokenRow, column_sets, with_shapes
from launcher.data.sources import DataSource
from launcher.data.tokenize import TOKENS_VERSION, Encoded, Encoder, TokenizeConfig
from launcher.diagnostics import LauncherError, RunError
from launcher.process import follow, usable_cores
from launcher.runs.files import appearing_whole

_SPARE_DESCRIPTORS = 1024  # for sockets, checkpoints and logs

_TOKENS = "tokens.bin"  # int32: each row's ids, then its labels
_INDEX = "index.npy"  # each row's length, number of labels and checksum
_PER_ROW = ("parts", "starts", "lengths", "labels", "checksums")

_FINDINGS = "findings.json"
_BATCH_BYTES = 2**19

_Batch = list[bytes]  # pickled rows, which gives each its size
_Results = list[tuple[Row, Encoded]]  # the rows without their columns

_encoder: Encoder  # in a worker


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
    """The cached tokens of one source or several. Only the rows' sizes are held in memory."""

    files: tuple[TokenFile, ...]
    parts: np.ndarray  # each row's file
    starts: np.ndarray
    lengths: np.ndarray
    labels: np.ndarray
    checksums: np.ndarray

    @classmethod
    def open(cls, folder: Path) -> Self:
        index = np.load(folder / _INDEX)
        lengths, labels = (index[:, column].astype(np.int32) for column in (0, 1))
        starts = 2 * (np.cumsum(lengths, dtype=np.int64) - lengths)
        tokens = TokenFile(folder / _TOKENS)
        if len(tokens) < 2 * lengths.sum(dtype=np.int64):
            raise ValueError(f"{_TOKENS} is cut short")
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


def cache_key(source: DataSource, config: TokenizeConfig) -> str:
    tokenizer = config.tokenizer
    inputs = vars(config) | {
        "options": {key: getattr(config.options, key) for key in declared(TokenOptions)},
        "tokenizer": [
            tokenizer.backend_tokenizer.to_str(),
            tokenizer.chat_template,
            tokenizer.special_tokens_map,
        ],
        "source": [TOKENS_VERSION, source.version()],
    }
    return hashlib.sha256(json.dumps(inputs, default=str).encode()).hexdigest()[:32]


def load_corpus(source: DataSource, config: TokenizeConfig, cache: Path) -> tuple[Corpus, Findings]:
    folder = cache.absolute() / cache_key(source, config)
    try:
        if not folder.exists():
            cache.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not folder.exists():
                    with appearing_whole(folder) as partial:
                        _write(source, config, partial)
    except OSError as failure:
        message = f"cannot write the token cache: {failure}"
        raise LauncherError.of("bad-cache", message, hint="pass another --cache_dir") from None
    try:
        return Corpus.open(folder), Findings.read(folder / _FINDINGS)
    except (OSError, ValueError, EOFError) as damage:
        message = f"the token cache in {folder} is damaged: {damage}"
        raise LauncherError.of("bad-cache", message, hint="delete that folder") from None


def _write(source: DataSource, config: TokenizeConfig, folder: Path) -> None:
    findings, options = Findings(), config.options
    again = _rows(source, options, Findings())  # so that nothing is counted twice
    rows = with_shapes(_rows(source, options, findings), again, options)
    with (
        (folder / _TOKENS).open("wb") as file,
        terminal.progress(f"tokenizing {source.name}", source.extent) as show,
        closing(_encode_all(rows, config)) as batches,
    ):
        writer = _Writer(file, config, findings)
        for batch in batches:
            for row, encoded in batch:
                writer.add(row, encoded)
            show(batch[-1][0].done)
        if config.keeps_left_over:
            writer.add_left_over()
    index = np.array(writer.index, dtype=np.uint32).reshape(-1, 3)
    if len(writer.left_over):
        findings.add(Kind.TAIL, "", source.name, 1, len(writer.left_over))
    if source.max_rows and len(index) > source.max_rows:  # a text can give many blocks
        index = index[: source.max_rows]
        findings.found[Kind.CAPPED, ""] = [source.max_rows, source.name, 1]
    np.save(folder / _INDEX, index)
    findings.write(folder / _FINDINGS)


def _rows(source: DataSource, options: TokenOptions, findings: Findings) -> Iterator[Row]:
    """Yields the source's rows, up to its max_rows."""
    documents = 0
    for row in source.rows(column_sets(options)):
        if row.passed_over:
            findings.add(Kind.PASSED_OVER, row.passed_over, row.file, row.line)
        elif source.max_rows and (documents := documents + row.starts_document) > source.max_rows:
            findings.found[Kind.CAPPED, ""] = [source.max_rows, row.file, row.line]
            return
        else:
            yield row


class _Writer:
    """Appends rows to the token file, keeps their index, and counts what is left out."""

    def __init__(self, file: IO[bytes], config: TokenizeConfig, findings: Findings) -> None:
        self._file, self._findings = file, findings
        self._block, self._longest_row = config.max_length, config.longest_row
        self.index = array("I")
        self.left_over = np.zeros(0, dtype=np.int32)

    def add(self, row: Row, encoded: Encoded) -> None:
        ids, labels, seen, lost = encoded
        self._findings.add(Kind.READ_TOKENS, "", row.file, row.line, len(ids) + lost)
        if labels is None:
            self._add_text(ids)
        elif not self._add_sample(ids, labels):
            if lost:  # the cut took all its labels, and so its prompt is lost too
                lost += len(ids)
            if not any(kind == Kind.SWITCHED_OFF for kind, _ in seen):
                seen.add((Kind.UNLABELLED, ""))
        elif len(ids) % self._longest_row == 1:  # alone in a row, nothing would predict it
            seen.add((Kind.TAIL, ""))
        if lost:
            self._findings.add(Kind.CUT_TOKENS, "", row.file, row.line, lost)
        for kind, subject in seen:
            self._findings.add(kind, subject, row.file, row.line)

    def add_left_over(self) -> None:
        """Makes a short row of the text that fills no block."""
        if self._add_row(self.left_over, self.left_over):
            self.left_over = self.left_over[:0]

    def _add_text(self, ids: np.ndarray) -> None:
        ids = np.concatenate([self.left_over, ids])
        whole = len(ids) - len(ids) % self._block
        for block in ids[:whole].reshape(-1, self._block):
            self._add_row(block, block)
        self.left_over = ids[whole:].copy()

    def _add_sample(self, ids: np.ndarray, labels: np.ndarray) -> bool:
        """Adds one row, or several for a longer document. Returns whether any had a label."""
        has_labels = False
        for start in range(0, len(ids), self._longest_row):
            piece = slice(start, start + self._longest_row)
            has_labels |= self._add_row(ids[piece], labels[piece])
        return has_labels

    def _add_row(self, ids: np.ndarray, labels: np.ndarray) -> bool:
        labels = labels.copy()
        labels[:1] = IGNORED_LABEL  # nothing predicts the first token
        trained = labels != IGNORED_LABEL
        if count := int(trained.sum()):
            other_labels = labels[trained & (labels != ids)]
            checksum = zlib.crc32(ids.tobytes() + trained.tobytes() + other_labels.tobytes())
            self._file.write(ids.tobytes() + labels.tobytes())
            self.index.extend([len(ids), count, checksum])
        return count > 0


def _encode_all(
    rows: Iterator[tuple[Shape, Row]], config: TokenizeConfig
) -> Generator[_Results, None, None]:
    """Yields the encoded rows in order, batch by batch. Workers start only for several batches."""
    batches, cores = _batched(rows), usable_cores()
    first = list(islice(batches, 2))
    if len(first) < 2 or cores == 1:
        encoder = Encoder(config)
        yield from (_encode(batch, encoder) for batch in chain(first, batches))
        return
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(cores, context, _start_worker, (config, os.getpid()))
    pending: deque[Future[_Results]] = deque()
    try:
        for batch in chain(first, batches):
            pending.append(pool.submit(_encode, batch))
            if len(pending) > 2 * cores:
                yield pending.popleft().result()
        yield from (each.result() for each in pending)
    except BrokenProcessPool:
        message = "a process that tokenizes was killed, probably for want of memory"
        raise RunError.of("out-of-memory", message) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _batched(rows: Iterator[tuple[Shape, Row]]) -> Iterator[_Batch]:
    batch, size = [], 0
    for shape, row in rows:
        try:
            batch.append(pickle.dumps((shape, row)))
        except RecursionError:
            raise row.refusal("this row is nested too deeply") from None
        if (size := size + len(batch[-1])) >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _start_worker(config: TokenizeConfig, parent: int) -> None:
    global _encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends us
    follow(parent, lambda: os._exit(1))
    _encoder = Encoder(config)


def _encode(batch: _Batch, encoder: Encoder | None = None) -> _Results:
    results = []
    for shape, row in map(pickle.loads, batch):
        try:
            results.append((row._replace(columns=None), (encoder or _encoder).encode(shape, row)))
        except RecursionError:
            raise row.refusal("this row is nested too deeply") from None
    return results
