"""Which rows make up step k.

The rows of a step depend on the seed and the global batch alone, never on how it is split.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from heapq import nlargest
from itertools import pairwise
from operator import itemgetter
from typing import Any

import numpy as np

from launcher.data.mixing import Mixture
from launcher.data.packing import pack

_ITEMS_SEARCHED, _EPOCHS_SEARCHED = 2**22, 256


@dataclass(frozen=True)
class Position:
    """The place in the data after `step` steps."""

    step: int = 0
    epoch: int = 0
    offset: int = 0  # rows or packs of this epoch that are done
    seed: int | None = None  # that ordered an epoch under way; a new seed waits for the next


@dataclass(frozen=True, eq=False)
class DataOrder:
    """Counts in items: rows, or with `pack_tokens` packs of rows."""

    mixture: Mixture
    global_batch: int
    seed: int
    lengths: np.ndarray = field(default_factory=lambda: np.zeros(0))  # of the rows
    pack_tokens: int = 0
    _packs: dict[tuple[int, int], int] = field(default_factory=dict, repr=False)

    @property
    def unit(self) -> str:
        return "pack" if self.pack_tokens else "row"

    def steps_from(self, position: Position) -> Iterator[tuple[list[np.ndarray], Position]]:
        """Each step's items as rows, and the position after it. An epoch's last may be short."""
        step, epoch, offset, seed = (
            position.step,
            position.epoch,
            position.offset,
            self._seed_at(position),
        )
        while True:
            rows, edges = self._epoch(seed, epoch)
            for start in range(offset, len(edges) - 1, self.global_batch):
                step, end = step + 1, start + self.global_batch
                items = [rows[a:b] for a, b in pairwise(edges[start : end + 1])]
                is_last = end >= len(edges) - 1
                yield (
                    items,
                    Position(step, epoch + 1) if is_last else Position(step, epoch, end, seed),
                )
            epoch, offset, seed = epoch + 1, 0, self.seed

    def items(self, position: Position = Position()) -> int:
        """In the position's epoch."""
        key = (self._seed_at(position), position.epoch)
        if self.pack_tokens and key not in self._packs:
            self._epoch(*key)
        return self._packs[key] if self.pack_tokens else sum(self.mixture.sizes)

    def epochs_done(self, position: Position) -> float:
        return position.epoch + (position.offset / self.items(position) if position.offset else 0.0)

    def last_step(self, epochs: float, position: Position) -> int:
        """Counted from `position`, since the batch may have been another before it."""
        step = position.step
        for epoch in range(position.epoch, math.ceil(epochs)):
            here = position if epoch == position.epoch else Position(epoch=epoch)
            items = self.items(here)
            wanted = min(max(round(epochs * items), 1) - epoch * items, items)
            step += math.ceil(max(wanted - here.offset, 0) / self.global_batch)
        return step

    def heaviest_steps(self, start: Position, last_step: int) -> list[list[np.ndarray]]:
        """The items of those with the most tokens, and of those with the longest row.

        The search ends with the epoch in which it has seen a few million items.
        """
        found, position, seen = [], start, 0
        while position.step < last_step and seen < _ITEMS_SEARCHED:
            rows, edges = self._epoch(self._seed_at(position), position.epoch)
            edges = np.arange(len(edges)) if isinstance(edges, range) else np.asarray(edges)
            edges = edges[position.offset :][: (last_step - position.step) * self.global_batch + 1]
            items = np.add.reduceat(self.lengths[rows[: edges[-1]]].astype(np.int64), edges[:-1])
            firsts = np.arange(0, len(items), self.global_batch)
            totals, longest = (each.reduceat(items, firsts) for each in (np.add, np.maximum))
            for index in {*totals.argsort()[-2:], *np.lexsort((totals, longest))[-2:]}:
                own = edges[firsts[index] :][: self.global_batch + 1]
                found.append((totals[index], longest[index], [rows[a:b] for a, b in pairwise(own)]))
            position = Position(position.step + len(firsts), position.epoch + 1)
            seen += max(len(items), _ITEMS_SEARCHED // _EPOCHS_SEARCHED)
        best = [*nlargest(2, found, itemgetter(0)), *nlargest(2, found, itemgetter(1, 0))]
        return list({id(items): items for *_, items in best}.values())

    def _seed_at(self, position: Position) -> int:
        return position.seed if position.offset and position.seed is not None else self.seed

    def _epoch(self, seed: int, epoch: int) -> tuple[np.ndarray, Any]:
        rows = self.mixture.epoch(seed, epoch)
        if not self.pack_tokens:
            return rows, range(len(rows) + 1)
        rows, edges = pack(rows, self.lengths, self.pack_tokens)
        self._packs[seed, epoch] = len(edges) - 1
        return rows, edges
