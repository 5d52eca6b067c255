"""Encoding rows on every core, in their order, with a few megabytes in flight."""

import multiprocessing
import os
import pickle
import signal
import sys
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice

from launcher.data.encoding import Encoded, Encoder
from launcher.data.rows import Row
from launcher.data.samples import Tokenizing
from launcher.data.shapes import Shape
from launcher.diagnostics import RunError
from launcher.process import follow, usable_cores

_BATCH_BYTES = 2**19

Batch = list[bytes]  # pickled rows, which gives each its size
Results = list[tuple[Row, Encoded]]  # the rows without their columns

_encoder: Encoder  # in a worker


def encode_rows(
    rows: Iterator[tuple[Shape, Row]], tokenizing: Tokenizing
) -> Generator[Results, None, None]:
    batches, cores = _batched(rows), usable_cores()
    first = list(islice(batches, 2))
    if len(first) < 2 or cores == 1:
        encoder = Encoder(tokenizing)
        yield from (_encode(batch, encoder) for batch in chain(first, batches))
        return
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(cores, context, _start_worker, (tokenizing, os.getpid()))
    pending: deque[Future[Results]] = deque()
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


def _batched(rows: Iterator[tuple[Shape, Row]]) -> Iterator[Batch]:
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


def _start_worker(tokenizing: Tokenizing, parent: int) -> None:
    global _encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends us
    follow(parent, lambda: os._exit(1))
    _encoder = Encoder(tokenizing)


def _encode(batch: Batch, encoder: Encoder | None = None) -> Results:
    results = []
    for shape, row in map(pickle.loads, batch):
        try:
            results.append((row._replace(columns=None), (encoder or _encoder).encode(shape, row)))
        except RecursionError:
            raise row.refusal("this row is nested too deeply") from None
    return results
