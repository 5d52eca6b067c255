"""`--streaming`: rows that are tokenized just ahead of the steps, and kept nowhere.

A pass shuffles the shards, and reads a few of them at once, each in a lane. A window takes the next
piece of every lane, tokenizes it, and shuffles its rows. So a window follows from where the lanes
stood before it, and a cursor is that place and the number of the window's rows that are done.

One process on each machine makes the windows, and hands them to the machine's ranks.
"""

import base64
import hashlib
import json
import math
import multiprocessing
import os
import pickle
import signal
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property, partial
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, Self

import numpy as np
import torch.distributed as dist

from launcher import terminal
from launcher.data.blend import Cursor, Drawn, DrawnRows, Draws
from launcher.data.corpus import as_a_block, checksum, samples_of
from launcher.data.findings import Findings, Kind
from launcher.data.readers import read_file
from launcher.data.rows import IGNORED_LABEL, Row, Shape, TokenRow, column_sets, with_shapes
from launcher.data.sources import DataSource
from launcher.data.tokenize import Encoded, TokenizeConfig
from launcher.data.workers import Workers, batched
from launcher.diagnostics import LauncherError, RunError
from launcher.distributed.utils import all_gather_object, is_rank0
from launcher.process import STOP_SIGNALS, follow
from launcher.storage.remote import File

_LANES = 8
_WINDOW_CHARACTERS, _SAMPLE_CHARACTERS = 2**23, 2**18

Place = dict[str, Any]  # of the lanes, between two windows


@dataclass
class Window:
    start: Place
    rows: list[TokenRow]
    findings: Findings
    checksum: int  # of its tokens, in their order


@dataclass(frozen=True)
class Stream:
    source: DataSource
    config: TokenizeConfig
    findings: Findings  # in the sample
    _sample: list[TokenRow] = field(repr=False)

    @classmethod
    def of(cls, source: DataSource, config: TokenizeConfig) -> Self:
        """Tokenizes the start of some shards from all over it, to see what its rows are like."""
        findings, rows = Findings(), list[TokenRow]()
        stride = math.ceil(len(source.files) / _LANES)
        with Workers(config) as workers:
            for first in range(stride):
                lanes = [_Lane(file, {}, config) for file in source.files[first::stride]]
                while lanes and not rows:
                    rows = _tokenized(lanes, _SAMPLE_CHARACTERS // len(lanes), workers, findings)
                    lanes = [each for each in lanes if not each.has_ended]
                if rows:
                    break
        return cls(source, config, findings, rows)

    @cached_property
    def digest(self) -> str:
        """A hash of the sample, and of the shards' names unless the sample is of them all."""
        files = self.source.files
        names = [each.name for each in files] if len(files) > _LANES else len(files)
        described = json.dumps([names, self.sample_digest])
        return hashlib.sha256(described.encode()).hexdigest()

    @cached_property
    def sample_digest(self) -> str:
        return hashlib.sha256(
            json.dumps([checksum(*row) for row in self._sample]).encode()
        ).hexdigest()

    def sample(self) -> DrawnRows:
        return DrawnRows(list(map(_drawn, self._sample)))

    def skipped(self, cursor: Cursor | None, seed: int, rows: int) -> None:
        return None

    def rows_from(self, cursor: Cursor | None, seed: int) -> Draws:
        """Yields the rows in this very process. A run's ranks take them from `streaming`."""
        with Workers(self.config) as workers:
            yield from self.draws(self.windows(cursor, seed, workers), cursor)

    def draws(self, windows: Iterator[Window], cursor: Cursor | None) -> Draws:
        done, told = cursor["done"] if cursor else 0, set(self.findings.found)
        for window in windows:
            if is_rank0() and not window.findings.found.keys() <= told:
                terminal.report(self._news(window.findings, told))
                told |= window.findings.found.keys()
            if done and cursor and cursor["checksum"] != window.checksum:
                message = f"{self.source.name} has changed within the rows that are being shuffled"
                hint = "put those back as they were, and leave bad ones out with --skip_steps"
                raise LauncherError.of("other-job", message, hint=hint)
            place = {"window": window.start, "checksum": window.checksum}
            for index in range(done, len(window.rows)):
                yield _drawn(window.rows[index]), place | {"done": index + 1}
            done = 0

    def _news(self, findings: Findings, told: set[tuple[str, str]]) -> list[Any]:
        """Returns the remarks on what a window is the first to show."""
        counts = (Kind.READ_TOKENS, Kind.CUT_TOKENS)
        new = {k: v for k, v in findings.found.items() if k not in told or k[0] in counts}
        name, config = f"{self.source.name}, further on", self.config
        return list(Findings(new).remarks(name, config.template_name, config.max_length))

    def windows(self, cursor: Cursor | None, seed: int, workers: Workers) -> Iterator[Window]:
        """Yields the windows for ever, from the cursor's on. A new seed waits for the next pass."""
        files = self.source.files
        place = deepcopy(cursor["window"]) if cursor else _start_of_pass(0, seed)
        while True:
            key = [place["seed"], place["pass"]]
            order = np.random.default_rng(key).permutation(len(files)).tolist()
            lanes = [_Lane(files[each["shard"]], each, self.config) for each in place["lanes"]]
            while lanes or place["opened"] < len(files):
                start, findings = deepcopy(place), Findings()
                for shard in order[place["opened"] :][: _LANES - len(lanes)]:
                    lanes.append(_Lane(files[shard], {"shard": shard}, self.config))
                    place["opened"] += 1
                rows = _tokenized(lanes, _WINDOW_CHARACTERS // len(lanes), workers, findings)
                shuffle = np.random.default_rng([*key, place["number"]]).permutation(len(rows))
                yield Window(
                    start, [rows[index] for index in shuffle], findings, _checksum_of(rows)
                )
                lanes = [each for each in lanes if not each.has_ended]
                place |= {"number": place["number"] + 1, "lanes": [e.place() for e in lanes]}
            place = _start_of_pass(place["pass"] + 1, seed)


def _start_of_pass(number: int, seed: int) -> Place:
    return {"pass": number, "seed": seed, "number": 0, "opened": 0, "lanes": []}


def _checksum_of(rows: list[TokenRow]) -> int:
    return zlib.crc32(
        np.array([zlib.crc32(ids.astype("<i4").data) for ids, _ in rows], "<u4").tobytes()
    )


def _drawn(row: TokenRow) -> Drawn:
    return Drawn(len(row[0]), int((row[1] != IGNORED_LABEL).sum()), lambda: row)


class _Lane:
    """One shard that is being read, with the tokens of its text that fill no block yet."""

    def __init__(self, file: File, place: Mapping[str, Any], config: TokenizeConfig) -> None:
        self._file, self.config, self._shard = file, config, place.get("shard")
        self._done, self._last = place.get("rows", 0), place.get("last_row")
        self._left_over = np.frombuffer(base64.b64decode(place.get("left_over", "")), "<i4")
        self._rows = self._read()
        self.has_ended = False

    def place(self) -> dict[str, Any]:
        left_over = base64.b64encode(self._left_over.astype("<i4").tobytes()).decode()
        read = {"rows": self._done, "last_row": self._last}
        return {"shard": self._shard, **read, "left_over": left_over}

    def take(self, characters: int, findings: Findings) -> Iterator[tuple[Shape, Row]]:
        """Yields the next rows, until they have so many characters."""
        for shape, row in self._rows:
            self._done += 1
            characters -= _characters(row.columns) + 1
            if row.passed_over:
                findings.add(Kind.PASSED_OVER, row.passed_over, row.file, row.line)
            else:
                yield shape, row
            if characters <= 0:
                self._last = _digest_of(row)
                return
        self.has_ended = True

    def blocks(self, text: list[np.ndarray]) -> list[TokenRow]:
        """Cuts the text into blocks. At the shard's end, what is left over is a short row."""
        tokens, block = np.concatenate([self._left_over, *text]), self.config.max_length
        end = len(tokens) if self.has_ended else len(tokens) - len(tokens) % block
        self._left_over = tokens[end:]
        return [as_a_block(tokens[at : min(at + block, end)]) for at in range(0, end - 1, block)]

    def _read(self) -> Iterator[tuple[Shape, Row]]:
        options = self.config.options
        read = partial(read_file, self._file, column_sets(options))
        head, again = ((each for each in read() if not each.passed_over) for _ in range(2))
        shape, _ = next(with_shapes(head, again, options), (None, None))
        del head, again
        if shape is None:
            return
        rows = read(skip=max(self._done - 1, 0))
        if self._done and _digest_of(next(rows, None)) != self._last:
            message = f"{self._file} has changed within the {self._done:,} rows that are trained"
            hint = "put those back as they were; only later rows may be fixed or removed"
            raise LauncherError.of("other-job", message, hint=hint)
        yield from ((shape, row) for row in rows)


def _characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 4


def _digest_of(row: Row | None) -> int:
    return zlib.crc32(ascii(row and row.columns).encode())


def _tokenized(
    lanes: Sequence[_Lane], characters: int, workers: Workers, findings: Findings
) -> list[TokenRow]:
    """Returns the rows of the next so many characters of each lane."""
    texts: dict[_Lane, list[np.ndarray]] = {lane: [] for lane in lanes}
    batches = ((lane, b) for lane in lanes for b in batched(lane.take(characters, findings)))
    rows = []
    for lane, results in workers.encode(batches):
        for row, encoded in results:
            _require_known_tokens(row, encoded, lane.config)
            rows += samples_of(row, encoded, lane.config.longest_row, findings)
            if encoded.labels is None:
                texts[lane].append(encoded.ids)
    return rows + [block for lane, text in texts.items() for block in lane.blocks(text)]


def _require_known_tokens(row: Row, encoded: Encoded, config: TokenizeConfig) -> None:
    if (Kind.BEYOND, "") in encoded.seen:
        problem = (
            f"this row has the token {encoded.ids.max()}, which the model has no embedding for"
        )
        hint = f"pass --tokenizer {config.tokenizer.name_or_path} to a new run, so that they grow"
        raise row.refusal(problem, hint)


@contextmanager
def streaming(
    streams: Mapping[str, Stream], cursors: Mapping[str, Cursor], seed: int, local_ranks: int
) -> Iterator[dict[str, Draws]]:
    """Starts each machine's process, and yields this rank's rows. Call it on every rank."""
    if not streams:
        yield {}
        return
    rank = dist.get_rank() if dist.is_initialized() else 0
    with ExitStack() as stack:
        address: Any = None
        if rank % local_ranks == 0:
            listener = Listener(family="AF_UNIX", backlog=1024, authkey=(key := os.urandom(32)))
            address = stack.enter_context(listener).address, key
            arguments = (listener, local_ranks, streams, cursors, seed, os.getpid())
            # Not a daemon, which could have no workers. It follows its parent by itself.
            process = multiprocessing.get_context("fork").Process(target=_serve, args=arguments)
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        path, key = all_gather_object(address)[rank - rank % local_ranks]
        opened = {}
        for name, stream in streams.items():
            connection = stack.enter_context(Client(path, "AF_UNIX", key))
            connection.send(name)
            opened[name] = stream.draws(_received(connection), cursors.get(name))
        yield opened


def _received(connection: Connection) -> Iterator[Window]:
    while True:
        try:
            window = connection.recv()
        except (EOFError, OSError):
            message = "the process that streams the data has ended, probably for lack of memory"
            raise RunError.of("out-of-memory", message) from None
        if isinstance(window, Exception):
            raise window
        yield window


def _serve(
    listener: Listener,
    readers: int,
    streams: Mapping[str, Stream],
    cursors: Mapping[str, Cursor],
    seed: int,
    parent: int,
) -> None:
    for number in STOP_SIGNALS:  # the ranks need rows until they have saved
        signal.signal(number, signal.SIG_IGN)
    workers = Workers(next(iter(streams.values())).config)
    workers.start()
    follow(parent, lambda: os._exit(1))
    connections: dict[str, list[Any]] = {name: [] for name in streams}
    for _ in range(readers * len(streams)):
        connections[(connection := listener.accept()).recv()].append(connection)
    for name, stream in streams.items():
        windows = stream.windows(cursors.get(name), seed, workers)
        threading.Thread(target=_send, args=(windows, connections[name]), daemon=True).start()
    threading.Event().wait()


def _send(windows: Iterator[Window], connections: list[Connection]) -> None:
    """Makes each window while the ranks train on the last. Sending waits until they want it."""
    with suppress(ConnectionError):  # the ranks have ended
        try:
            for window in windows:
                pickled = pickle.dumps(window)
                for connection in connections:
                    connection.send_bytes(pickled)
        except Exception as failure:
            for connection in connections:
                connection.send(failure)
