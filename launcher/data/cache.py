"""The token cache: each shard of a source is tokenized once, on every core of every machine.

An entry is a folder `SLOT-VERSION`. The slot says which files were read and how they were
tokenized, and the version what they held. An entry appears by one rename, whole or not at all, and
two that have one name are the same. So nothing here needs a lock to be right: a claim only spares
the other machines the work.
"""

import hashlib
import json
import os
import shutil
import socket
import time
import uuid
import weakref
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from launcher import terminal
from launcher.config.options import declared
from launcher.config.recipe import TokenOptions
from launcher.data.corpus import Corpus, Tape, as_a_block, checksum, samples_of
from launcher.data.findings import Findings, Kind
from launcher.data.rows import IGNORED_LABEL, Row, column_sets, with_shapes
from launcher.data.sources import DataSource
from launcher.data.tokenize import TOKENS_VERSION, TokenizeConfig
from launcher.data.workers import Batch, Results, Workers, batched
from launcher.diagnostics import LauncherError
from launcher.runs.files import sync_tree

_TEXT = "text.bin"  # uint16 or uint32: the plain text's tokens, one document after the other
_SAMPLES = "tokens.bin"  # int32: each other row's ids, then its labels
_INDEX = "index.npy"  # each such row's length, number of labels, checksum, and the text before it
_FINDINGS = "findings.json"
_USERS = "in-use"

_BYTES_HASHED = 2**28  # of a source, which takes under a second at each start
_HASHED = "h"  # begins a version that is a hash of the content
_SECONDS_WITHOUT_PROGRESS = 30  # after which another machine's claim is taken over
_DAYS_IN_USE = 30  # for a run on another machine, whose process we cannot see
_TOKENS_AT_ONCE = 2**14


@dataclass(frozen=True)
class _Entry:
    shard: DataSource
    folder: Path

    @property
    def claim(self) -> Path:
        """The folder in which each process that works on the entry has one of its own."""
        return self.folder.with_name(f"{self.folder.name}.partial")


@dataclass(frozen=True)
class Tokenized:
    """A source's entries, from which its rows follow."""

    source: DataSource
    config: TokenizeConfig
    folders: list[Path]
    in_use: object

    def corpus(self, *, keeps_left_over: bool = False) -> tuple[Corpus, Findings]:
        """Returns the rows. With `keeps_left_over`, text that fills no block is a short one."""
        try:
            return self._corpus(keeps_left_over)
        except (OSError, ValueError, EOFError) as damage:
            message = f"the token cache of {self.source.name} is damaged: {damage}"
            hint = f"delete that entry of {self.folders[0].parent}"
            raise LauncherError.of("bad-cache", message, hint=hint) from None

    def _corpus(self, keeps_left_over: bool) -> tuple[Corpus, Findings]:
        source, block, findings = self.source, self.config.max_length, Findings()
        indexes = [np.load(each / _INDEX) for each in self.folders]
        # An index's last line holds only the length of the text.
        counts = [int(each[-1, 3]) for each in indexes]
        text = self._tape(_TEXT, counts, _dtype(self.config))
        samples = self._tape(_SAMPLES, [2 * int(each[:, 0].sum()) for each in indexes], "i4")
        text_start, tables, block_sums = 0, [], []
        for folder, index, tokens in zip(self.folders, indexes, counts, strict=True):
            findings.update(Findings.read(folder / _FINDINGS))
            tables.append(index[:-1] + np.array([0, 0, 0, text_start]))
            block_sums.append(_checksums_of_blocks(folder, text, text_start, tokens, block))
            text_start += tokens
        lengths, labels, checksums, text_before = np.concatenate(tables).T
        starts = np.arange(len(text) // block) * block
        sizes, left_over = np.full(len(starts), block), len(text) % block
        # A block takes its place among the other rows where its last token was read.
        places = starts + block
        if keeps_left_over and left_over > 1:
            tail = len(text) - left_over
            block_sums.append(np.array([checksum(*as_a_block(text.read(tail, left_over)))]))
            starts, sizes = np.append(starts, tail), np.append(sizes, left_over)
            places = np.append(places, len(text) + 1)
        elif left_over:
            findings.add(Kind.TAIL, "", source.name, 1, left_over)
        corpus = Corpus(
            (text, samples),
            np.repeat(np.array([0, 1], np.uint32), [len(starts), len(lengths)]),
            np.concatenate([starts, 2 * (np.cumsum(lengths) - lengths)]),
            np.concatenate([sizes, lengths]).astype(np.int32),
            np.concatenate([sizes - 1, labels]).astype(np.int32),
            np.concatenate([*block_sums, checksums]).astype(np.uint32),
        )
        if len(starts) and len(lengths):
            corpus = corpus.select(np.argsort(np.append(places, text_before), kind="stable"))
        if source.max_rows and len(corpus) > source.max_rows:  # a text can give many blocks
            corpus = corpus.select(slice(source.max_rows))
            findings.found[Kind.CAPPED, ""] = [source.max_rows, source.name, 1]
        return corpus, findings

    def _tape(self, name: str, counts: list[int], dtype: str) -> Tape:
        paths = (folder / name for folder in self.folders)
        return Tape(list(zip(paths, counts, strict=True)), dtype, self.in_use)


class TokenCache:
    """The cache, as one run uses it. While this lives, no run deletes an entry that it has read."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._used = folder.absolute(), set[str]()
        self._marker = self._folder / _USERS / f"{_this_process()}.{uuid.uuid4().hex}"
        weakref.finalize(self, _remove_own_marker, self._marker, os.getpid())

    def load(self, source: DataSource, config: TokenizeConfig) -> Tokenized:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            versions = self._versions_by_slot()
            entries = self._entries(source, config, versions)
            self._fill(source, config, entries)
            # If one file's Alpaca rows are written as chats, so are those of all the others.
            forms = [_alpaca_forms(each.folder) for each in entries]
            if ["chat"] in forms and ["plain"] in forms:
                as_chats = replace(config, alpaca_has_history=True)
                pairs = zip(entries, self._entries(source, as_chats, versions), forms, strict=True)
                entries = [chat if form == ["plain"] else own for own, chat, form in pairs]
                self._fill(source, as_chats, entries)
        except OSError as failure:
            message = f"cannot write the token cache: {failure}"
            raise LauncherError.of("bad-cache", message, hint="pass another --cache_dir") from None
        with suppress(OSError):  # the cache may be someone else's
            self._delete_superseded(entries, versions)
        return Tokenized(source, config, [each.folder for each in entries], self)

    def _versions_by_slot(self) -> dict[str, set[str]]:
        found = defaultdict(set)
        for path in self._folder.iterdir():
            slot, _, version = path.name.partition("-")
            found[slot].add(version)
        return found

    def _entries(
        self, source: DataSource, config: TokenizeConfig, versions: dict[str, set[str]]
    ) -> list[_Entry]:
        how, is_small, entries = config_key(config), source.size <= _BYTES_HASHED, []
        for shard in source.shards():
            slot = _hash(how, shard.place())
            # A source that has outgrown hashing keeps the entries that it had.
            hashes = is_small or any(each.startswith(_HASHED) for each in versions.get(slot, ()))
            version = (_HASHED if hashes else "s") + _hash(shard.version(by_content=hashes))
            entries.append(_Entry(shard, self._folder / f"{slot}-{version}"))
        self._used.update(names := [each.folder.name for each in entries])
        with suppress(OSError):
            self._marker.parent.mkdir(exist_ok=True)
            # Appended, so that another run never finds the marker empty.
            with self._marker.open("a") as marker:
                marker.writelines(f"{name}\n" for name in names)
        return entries

    def _fill(self, source: DataSource, config: TokenizeConfig, entries: list[_Entry]) -> None:
        """Makes the entries that no other process is making, and waits for the others."""
        if not (missing := [each for each in entries if not each.folder.exists()]):
            return
        claims, total, dtype = _Claims(), max(source.size, 1), _dtype(config)
        with (
            terminal.progress(f"tokenizing {source.name}", source.extent) as show,
            Workers(config) as workers,
            claims,
        ):
            while missing:
                done = source.size - sum(each.shard.size for each in missing)
                writers = (_Writer(*each, config, dtype) for each in claims.take_free(missing))
                for writer, results in workers.encode(_batches(writers)):
                    if results:
                        writer.add(results)
                        show((done + results[-1][0].done * writer.size) / total)
                    else:
                        writer.finish()
                        done += writer.size
                if missing := [each for each in missing if not each.folder.exists()]:
                    time.sleep(0.2)

    def _delete_superseded(self, entries: list[_Entry], versions: dict[str, set[str]]) -> None:
        """Deletes the tokens of what these files held before, unless a run still uses them."""
        slots = (each.folder.name.partition("-")[0] for each in entries)
        others = {
            f"{slot}-{each}" for slot in slots for each in versions.get(slot, ())
        } - self._used
        for marker in (self._folder / _USERS).iterdir():
            if _is_alive(marker):
                others -= {
                    f"{n}{end}" for n in marker.read_text().split() for end in ("", ".partial")
                }
            else:
                marker.unlink(missing_ok=True)
        for name in others:
            # Renamed first, so that a kill cannot leave half of it under its name.
            with suppress(FileNotFoundError):
                shutil.rmtree((self._folder / name).rename(self._folder / f"{name}.deleted"))


def config_key(config: TokenizeConfig) -> str:
    """Returns a digest of everything but the rows that decides their tokens."""
    tokenizer = config.tokenizer
    described = [
        tokenizer.backend_tokenizer.to_str(),
        tokenizer.chat_template,
        tokenizer.special_tokens_map,
    ]
    options = {key: getattr(config.options, key) for key in declared(TokenOptions)}
    return _hash(TOKENS_VERSION, vars(config) | {"options": options, "tokenizer": described})


def _hash(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:24]


def _dtype(config: TokenizeConfig) -> str:
    return "u2" if max(config.tokenizer.get_vocab().values()) < 2**16 else "u4"


def _alpaca_forms(folder: Path) -> list[str]:
    with suppress(OSError, ValueError):  # damage is named when the rows are read
        return Findings.read(folder / _FINDINGS).subjects(Kind.ALPACA_AS)
    return []


def _checksums_of_blocks(folder: Path, text: Tape, start: int, tokens: int, block: int) -> Any:
    """Returns those of the blocks that end in this shard's text, and keeps them in its entry.

    They depend on the tokens that the shards before it have left over.
    """
    first, end = start - start % block, start + tokens - (start + tokens) % block
    if first == end:
        return np.zeros(0, np.uint32)
    before = text.read(first, start - first)
    path = folder / f"blocks-{len(before)}-{zlib.crc32(before.tobytes()):08x}.npy"
    if path.exists():
        return np.load(path)
    sums, stride = array("I"), max(_TOKENS_AT_ONCE // block, 1) * block
    trained = (np.arange(block) > 0).tobytes()
    for at in range(first, end, stride):
        blocks = text.read(at, min(stride, end - at)).reshape(-1, block)
        sums.extend(zlib.crc32(trained, zlib.crc32(each)) for each in blocks)  # as `checksum` does
    with suppress(OSError):  # the cache may be someone else's
        np.save(partial := folder / f"{uuid.uuid4().hex}.npy", np.array(sums, np.uint32))
        partial.replace(path)
    return np.array(sums, np.uint32)


class _Writer:
    """Writes one entry into a folder of this process's own, and then gives that its name."""

    def __init__(self, entry: _Entry, own: Path, config: TokenizeConfig, dtype: str) -> None:
        self._entry, self._own, self._config = entry, own, config
        self._dtype, self.size = dtype, entry.shard.size
        self._findings, self._index, self._text_tokens = Findings(), array("q"), 0

    def batches(self) -> Iterator[Batch]:
        shard, options = self._entry.shard, self._config.options
        again = _rows(shard, options, Findings())  # so that nothing is counted twice
        return batched(with_shapes(_rows(shard, options, self._findings), again, options))

    def add(self, results: Results) -> None:
        text, samples = [], []
        for row, encoded in results:
            if encoded.labels is None:
                text.append(encoded.ids.astype(self._dtype).tobytes())
                self._text_tokens += len(encoded.ids)
            for ids, labels in samples_of(row, encoded, self._config.longest_row, self._findings):
                samples += [ids.tobytes(), labels.tobytes()]
                count = int((labels != IGNORED_LABEL).sum())
                self._index.extend([len(ids), count, checksum(ids, labels), self._text_tokens])
        for name, pieces in {_TEXT: text, _SAMPLES: samples}.items():
            with (self._own / name).open("ab") as file:
                file.writelines(pieces)

    def finish(self) -> None:
        self._index.extend([0, 0, 0, self._text_tokens])
        np.save(self._own / _INDEX, np.array(self._index).reshape(-1, 4))
        self._findings.write(self._own / _FINDINGS)
        sync_tree(self._own)
        try:
            self._own.rename(self._entry.folder)
        except OSError:
            if not self._entry.folder.exists():  # else another machine was quicker
                raise
        _give_up(self._own)


def _batches(writers: Iterable[_Writer]) -> Iterator[tuple[_Writer, Batch]]:
    """Yields each writer's batches, and then an empty one to say that they have ended."""
    for writer in writers:
        yield from ((writer, batch) for batch in writer.batches())
        yield writer, []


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


class _Claims:
    """Shares the entries out among the processes that want them, and cleans up after its own."""

    def __init__(self) -> None:
        self._own: list[Path] = []
        self._seen: dict[Path, tuple[Any, float]] = {}  # others' progress, and since when

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: Any) -> None:
        for own in self._own:
            _give_up(own)

    def take_free(self, entries: list[_Entry]) -> Iterator[tuple[_Entry, Path]]:
        """Yields each entry that this process is to make, with a new folder to make it in."""
        for entry in entries:
            if entry.folder.exists():
                continue
            try:
                entry.claim.mkdir()
            except FileExistsError:
                if not self._is_abandoned(entry.claim):
                    continue
            self._own.append(own := entry.claim / f"{_this_process()}.{uuid.uuid4().hex}")
            # Its last holder may finish at any moment, and then removes the claim if it is empty.
            try:
                own.mkdir()
            except FileNotFoundError:
                continue
            if not entry.folder.exists():
                yield entry, own

    def _is_abandoned(self, claim: Path) -> bool:
        """Whether its holder is dead, or has written nothing for a while by our own clock."""
        try:
            holders = list(claim.iterdir())
            progress = {path: path.stat().st_size for path in claim.glob("*/*")}
        except FileNotFoundError:
            return False
        if holders and not any(map(_is_alive, holders)):
            for each in holders:
                shutil.rmtree(each, ignore_errors=True)
            return True
        if claim not in self._seen or self._seen[claim][0] != (holders, progress):
            self._seen[claim] = (holders, progress), time.monotonic()
        return time.monotonic() - self._seen[claim][1] > _SECONDS_WITHOUT_PROGRESS


def _give_up(own: Path) -> None:
    shutil.rmtree(own, ignore_errors=True)
    with suppress(OSError):  # another process may be in it
        own.parent.rmdir()


def _this_process() -> str:
    """Names the process by its machine, and by its namespace: containers may share a host name."""
    namespace = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return f"{_hash(socket.gethostname(), namespace)}.{os.getpid()}"


def _is_alive(mark: Path) -> bool:
    """Whether the process that made this file or folder may still be running."""
    machine, process, _ = mark.name.split(".")
    if machine == _this_process().partition(".")[0]:
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(int(process)).status() != psutil.STATUS_ZOMBIE
        return False
    with suppress(FileNotFoundError):
        return time.time() - mark.stat().st_mtime < _DAYS_IN_USE * 86400
    return False


def _remove_own_marker(marker: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked rank ends before its launcher
        with suppress(OSError):
            marker.unlink()
