"""What one data rank gets for each step. The trainer knows no more of the data than this."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from typing import Self, TypeVar, cast

import numpy as np
import torch

from launcher.data.batches import Batch, Shaping, collate
from launcher.data.corpus import Corpus
from launcher.data.spreading import spread, spread_packs, spread_padded
from launcher.data.steps import DataOrder, Position

T = TypeVar("T")


@dataclass(frozen=True)
class Portion:
    """This rank's micro-batches, and the counts of all ranks together."""

    batches: list[Batch]
    labels: int
    lengths: np.ndarray

    def to(self, device: torch.device) -> Self:
        return replace(self, batches=[batch.to(device) for batch in self.batches])


@dataclass(frozen=True)
class Feed:
    data_rank: int
    data_size: int
    batch_size: int
    shaping: Shaping

    def portion(self, corpus: Corpus, items: list[np.ndarray], pack_tokens: int = 0) -> Portion:
        rows, ranks, size = np.concatenate(items), self.data_size, self.batch_size
        if not pack_tokens:
            shares = spread(rows, corpus.lengths, ranks, size, by_tokens=self.shaping.packed)
        elif self.shaping.packed:
            shares = spread_packs(items, ranks, size)
        else:
            shares = spread_padded(rows, corpus.lengths, ranks, size * pack_tokens)
        batches = [collate(corpus.read(share), self.shaping) for share in shares[self.data_rank]]
        return Portion(batches, int(corpus.labels[rows].sum()), corpus.lengths[rows])

    def steps(
        self, corpus: Corpus, order: DataOrder, start: Position, last: int, device: torch.device
    ) -> Iterator[tuple[Portion, Position]]:
        """Yields each step after `start`, with the position after it.

        By then the next step's micro-batches are on their way to the device too.
        """
        steps = islice(order.steps_from(start), max(last - start.step, 0))
        collated = _one_ahead(
            (self.portion(corpus, items, order.pack_tokens), after) for items, after in steps
        )
        sent = ((portion.to(device), after) for portion, after in collated)
        for step, _ in pairwise(chain(sent, [None])):
            yield cast(tuple[Portion, Position], step)

    def once_through(self, corpus: Corpus) -> Iterator[Portion]:
        """Every row once, one micro-batch at a time."""
        longest_first = np.argsort(-corpus.lengths, kind="stable")
        per_pass = self.data_size * self.batch_size
        for start in range(0, len(corpus), per_pass):
            yield self.portion(corpus, [longest_first[start : start + per_pass]])


def _one_ahead(items: Iterator[T]) -> Iterator[T]:
    """Make the next item in a thread while the caller works on this one."""
    with ThreadPoolExecutor(max_workers=1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
