"""Tokenizing rows in worker processes, in batches whose order is kept."""

import multiprocessing
import os
import pickle
import signal
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Self, TypeVar

from launcher.data.rows import Row, Shape
from launcher.data.tokenize import Encoded, Encoder, TokenizeConfig
from launcher.diagnostics import RunError
from launcher.process import follow, usable_cores

_BATCH_BYTES = 2**19

T = TypeVar("T")
Batch = list[bytes]  # pickled rows, which gives each its size
Results = list[tuple[Row, Encoded]]  # the rows without their columns

_encoder: Encoder  # in a worker


def batched(rows: Iterable[tuple[Shape, Row]]) -> Iterator[Batch]:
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


class Workers:
    """Encodes batches inside `with`. The processes start only once there is a batch's worth."""

    def __init__(self, config: TokenizeConfig) -> None:
        self._config, self._count = config, usable_cores()
        self._pool: ProcessPoolExecutor | None = None
        self._encoder: Encoder | None = None
        self._bytes_seen = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def start(self) -> None:
        """Starts the processes now, which must come before the caller starts any thread."""
        context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        arguments = (self._config, os.getpid())
        self._pool = ProcessPoolExecutor(self._count, context, _start_worker, arguments)
        self._pool.submit(int)

    def encode(self, batches: Iterable[tuple[T, Batch]]) -> Iterator[tuple[T, Results]]:
        """Yields each batch's results in order, with the tag that came with it."""
        pending: deque[tuple[T, Future[Results]]] = deque()
        try:
            for tag, batch in batches:
                self._bytes_seen += sum(map(len, batch))
                if not self._pool and self._count > 1 and self._bytes_seen >= _BATCH_BYTES:
                    self.start()
                if self._pool:
                    pending.append((tag, self._pool.submit(_encode, batch)))
                else:
                    self._encoder = self._encoder or Encoder(self._config)
                    yield tag, _encode(batch, self._encoder)
                if len(pending) > 2 * self._count:
                    tag, oldest = pending.popleft()
                    yield tag, oldest.result()
            yield from ((tag, each.result()) for tag, each in pending)
        except BrokenProcessPool:
            message = "a process that tokenizes was killed, probably for lack of memory"
            raise RunError.of("out-of-memory", message) from None


def _start_worker(config: TokenizeConfig, parent: int) -> None:
    global _encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends us
    follow(parent, lambda: os._exit(1))
    _encoder = Encoder(config)


def _encode(batch: Batch, encoder: Encoder | None = None) -> Results:
    results = []
    for shape, row in map(pickle.loads, batch):
        try:
            results.append((row._replace(columns=None), (encoder or _encoder).encode(shape, row)))
        except RecursionError:
            raise row.refusal("this row is nested too deeply") from None
    return results
