"""Which rows of cached sources make up step k: shuffling, mixing and packing.

Sources take turns as evenly as their weights allow, so any stretch of rows holds their shares to
within a row or two. Each source runs through its own shuffles, on across the epochs, so none of its
rows comes twice before all have come once. It is all a function of the seed and the epoch.

The rows of a step depend on the seed and the global batch alone, never on how it is split.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from heapq import nlargest
from itertools import count, pairwise
from operator import itemgetter
from typing import Any

import numpy as np

# A row moves forward by at most this many packs, so a mixture keeps its shares.
OPEN_PACKS = 8

_ITEMS_SEARCHED, _EPOCHS_SEARCHED = 2**22, 256


@dataclass(frozen=True)
class Mixture:
    sizes: tuple[int, ...]  # the sources' rows are numbered one source after the other
    weights: tuple[float, ...] = ()  # without them, each row comes once an epoch

    @property
    def shares(self) -> np.ndarray:
        weights = np.array(self.weights or self.sizes, dtype=float)
        return weights / weights.sum()

    @property
    def repeats(self) -> np.ndarray:
        """The number of times that an epoch goes through each source."""
        return self.shares * sum(self.sizes) / self.sizes

    def epoch(self, seed: int, epoch: int) -> np.ndarray:
        rows = sum(self.sizes)
        if len(self.weights) < 2:
            return np.random.default_rng([seed, epoch]).permutation(rows)
        draws = list(map(np.arange, self.taken(epoch * rows), self.taken((epoch + 1) * rows)))
        drawn = [self._rows(source, each, seed) for source, each in enumerate(draws)]
        times = [(each + 0.5) / share for each, share in zip(draws, self.shares, strict=True)]
        return np.concatenate(drawn)[np.argsort(np.concatenate(times), kind="stable")]

    def taken(self, total: int) -> np.ndarray:
        """Counts each source's rows among the first `total`. Draw j is due at (j + 0.5) / share."""
        taken = np.maximum(np.floor((total - len(self.sizes)) * self.shares), 0).astype(np.int64)
        for _ in range(total - taken.sum()):
            taken[np.argmin((taken + 0.5) / self.shares)] += 1
        return taken

    def _rows(self, source: int, draws: np.ndarray, seed: int) -> np.ndarray:
        size = self.sizes[source]
        passes = np.unique(draws // size)
        shuffles = [
            np.random.default_rng([seed, source, each]).permutation(size) for each in passes
        ]
        if not shuffles:
            return draws
        return sum(self.sizes[:source]) + np.concatenate(shuffles)[draws - passes[0] * size]


def pack(rows: np.ndarray, lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the places in `rows` pack by pack, and where each pack starts and the last ends.

    A row that is longer than `capacity` is a pack of its own.
    """
    room: list[int] = []
    packs = np.empty(len(rows), dtype=np.int64)
    for position, length in enumerate(lengths[rows].tolist()):
        candidates = range(max(len(room) - OPEN_PACKS, 0), len(room))
        chosen = next((each for each in candidates if room[each] >= length), len(room))
        if chosen == len(room):
            room.append(capacity)
        room[chosen] -= length
        packs[position] = chosen
    edges = np.concatenate([[0], np.cumsum(np.bincount(packs))])
    return np.argsort(packs, kind="stable"), edges


@dataclass(frozen=True)
class Position:
    """The place in the data after `step` steps."""

    step: int = 0
    epoch: int = 0
    offset: int = 0  # rows or packs of this epoch that are done
    seed: int | None = None  # that ordered an epoch under way; a new seed waits for the next


@dataclass(frozen=True, eq=False)
class Sampler:
    """The order of a run's data. Its items are rows, or with `pack_tokens` packs of rows."""

    mixture: Mixture
    global_batch: int
    seed: int
    lengths: np.ndarray = field(default_factory=lambda: np.zeros(0))  # of the rows
    pack_tokens: int = 0
    _packs: dict[tuple[int, int], int] = field(default_factory=dict, repr=False)
    _latest: dict[tuple[int, int], Any] = field(default_factory=dict, repr=False)

    def steps_from(self, position: Position) -> Iterator[tuple[list[np.ndarray], Position]]:
        """Yields each step's items and the position after it. An epoch's last may be short."""
        step, offset, seed = position.step, position.offset, self._seed_at(position)
        for epoch in count(position.epoch):
            rows, edges = self._epoch(seed, epoch)
            for start in range(offset, len(edges) - 1, self.global_batch):
                step, end = step + 1, start + self.global_batch
                is_last = end >= len(edges) - 1
                after = Position(step, epoch + 1) if is_last else Position(step, epoch, end, seed)
                yield [rows[a:b] for a, b in pairwise(edges[start : end + 1])], after
            offset, seed = 0, self.seed

    def items(self, position: Position = Position()) -> int:
        """Returns the number of items in the position's epoch."""
        key = (self._seed_at(position), position.epoch)
        if self.pack_tokens and key not in self._packs:
            self._epoch(*key)
        return self._packs[key] if self.pack_tokens else sum(self.mixture.sizes)

    def epochs_done(self, position: Position) -> float:
        return position.epoch + (position.offset / self.items(position) if position.offset else 0.0)

    def last_step(self, epochs: float, position: Position) -> int:
        """Returns the step that ends `epochs`. The batch may have differed before `position`."""
        step = position.step
        for epoch in range(position.epoch, math.ceil(epochs)):
            here = position if epoch == position.epoch else Position(epoch=epoch)
            items = self.items(here)
            wanted = min(max(round(epochs * items), 1) - epoch * items, items)
            step += math.ceil(max(wanted - here.offset, 0) / self.global_batch)
        return step

    def heaviest_steps(self, start: Position, last_step: int) -> list[list[np.ndarray]]:
        """Returns the items of the steps with the most tokens, and of those with the longest row.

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

    def cursors(self, position: Position) -> list[dict[str, Any]]:
        """Returns where each source stands, as the cursors from which a `CachedFeed` goes on."""
        mixture, seed, epoch = self.mixture, self._seed_at(position), position.epoch
        rows, done, ahead = mixture.epoch(seed, epoch), position.offset, np.zeros(0, int)
        if self.pack_tokens and done:
            places, edges = self._packed(seed, epoch, rows)
            taken, done = places[: edges[done]], int(places[edges[done] :].min())
            ahead = rows[taken[taken > done]]
        firsts, is_weighted = np.cumsum([0, *mixture.sizes]), len(mixture.weights) > 1
        counts = np.histogram(rows[:done], firsts - 0.5)[0]
        counts += mixture.taken(epoch * len(rows)) if is_weighted else 0
        cursors = []
        for source, (first, end) in enumerate(pairwise(firsts.tolist())):
            cursor: dict[str, Any] = {"pass": epoch, "done": int(counts[source])}
            cursor |= {"shuffle": [seed, epoch], "among": [first, len(rows)]}
            if is_weighted:
                number, within = divmod(cursor["done"], end - first)
                cursor = {"pass": number, "done": within, "shuffle": [seed, source, number]}
            own = ahead[(ahead >= first) & (ahead < end)] - first
            cursors.append(cursor | {"ahead": own.tolist()})
        return cursors

    def _seed_at(self, position: Position) -> int:
        return position.seed if position.offset and position.seed is not None else self.seed

    def _epoch(self, seed: int, epoch: int) -> tuple[np.ndarray, Any]:
        rows = self.mixture.epoch(seed, epoch)
        if not self.pack_tokens:
            return rows, range(len(rows) + 1)
        places, edges = self._packed(seed, epoch, rows)
        return rows[places], edges

    def _packed(self, seed: int, epoch: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Packs an epoch. The latest is kept, since each checkpoint asks for it again."""
        if not (found := self._latest.get((seed, epoch))):
            found = pack(rows, self.lengths, self.pack_tokens)
            self._packs[seed, epoch] = len(found[1]) - 1
            self._latest.clear()
            self._latest[seed, epoch] = found
        return found
