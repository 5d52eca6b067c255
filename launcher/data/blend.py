"""The order of sources that are too large to list, and of a run's later stages.

Each source is a `Feed`: an endless sequence of rows, with a small cursor that says where it stands.
The feeds take turns as evenly as their weights allow. A step takes their next rows, with packing as
many as fill its packs. So the state after a step is the cursors and the number of turns.

As under `sampler.py`, a step's rows depend on the data, the seed and the global batch alone.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle, islice
from typing import Any, NamedTuple, Protocol

import numpy as np

from launcher.data.corpus import Corpus, Rows
from launcher.data.rows import TokenRow
from launcher.data.sampler import OPEN_PACKS, Mixture

Cursor = dict[str, Any]  # of JSON values
State = dict[str, Any]

_ROWS_SIMULATED = 2**14


class Drawn(NamedTuple):
    length: int
    labels: int
    read: Callable[[], TokenRow]  # called only by the rank that trains on it


Draws = Iterator[tuple[Drawn, Cursor]]  # each row, and the cursor after it


class Feed(Protocol):
    @property
    def digest(self) -> str: ...

    def sample(self) -> Rows:
        """Returns rows that stand for all of them."""

    def rows_from(self, cursor: Cursor | None, seed: int) -> Draws: ...

    def skipped(self, cursor: Cursor | None, seed: int, rows: int) -> Cursor | None:
        """Returns the cursor after so many more rows, or None if only reading them can tell."""


@dataclass(frozen=True)
class Step:
    """The rows of one step, and how they form its items: single rows, or packs."""

    rows: Rows
    items: list[np.ndarray]
    sources: np.ndarray  # the number of each item's rows' source, in the items' order

    @property
    def numbers(self) -> np.ndarray:
        return np.concatenate(self.items)


@dataclass(frozen=True)
class DrawnRows:
    drawn: Sequence[Drawn]

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.array([each.length for each in self.drawn], np.int32)

    @cached_property
    def labels(self) -> np.ndarray:
        return np.array([each.labels for each in self.drawn], np.int32)

    def read(self, rows: Iterable[int]) -> list[TokenRow]:
        return [self.drawn[row].read() for row in rows]


def drawn_from(rows: Rows, row: int) -> Drawn:
    return Drawn(int(rows.lengths[row]), int(rows.labels[row]), partial(_read_one, rows, row))


def _read_one(rows: Rows, row: int) -> TokenRow:
    return rows.read([row])[0]


@dataclass(frozen=True)
class CachedFeed:
    """A cached source, shuffled anew for each pass.

    A cursor holds the seed of its pass's shuffle. One that `Sampler` began may be a shuffle of all
    that stage's rows, in which this source's are `among` the others. Packing may have taken some
    rows `ahead` of their turn.
    """

    corpus: Corpus

    @cached_property
    def digest(self) -> str:
        return self.corpus.digest

    def sample(self) -> Corpus:
        return self.corpus

    def rows_from(self, cursor: Cursor | None, seed: int) -> Draws:
        cursor = cursor or self._start_of(0, seed)
        while True:
            size, ahead = len(self.corpus), set(cursor.get("ahead", ()))
            first, total = cursor.get("among", (0, size))
            order = np.random.default_rng(cursor["shuffle"]).permutation(total) - first
            order = order[(order >= 0) & (order < size)]
            for done in range(cursor["done"], size):
                if (row := int(order[done])) not in ahead:
                    yield drawn_from(self.corpus, row), cursor | {"done": done + 1}
            cursor = self._start_of(cursor["pass"] + 1, seed)

    def skipped(self, cursor: Cursor | None, seed: int, rows: int) -> Cursor | None:
        if (cursor := cursor or self._start_of(0, seed)).get("ahead"):
            return None
        passes, done = divmod(cursor["done"] + rows, len(self.corpus))
        return (self._start_of(cursor["pass"] + passes, seed) if passes else cursor) | {
            "done": done
        }

    def _start_of(self, number: int, seed: int) -> Cursor:
        return {"pass": number, "done": 0, "shuffle": [seed, number, int(self.digest[:8], 16)]}


@dataclass(frozen=True, eq=False)
class Blend:
    """Draws steps from feeds. Its part of a state is `cursors`, by their keys, and `turns`."""

    feeds: Mapping[str, Feed]  # by a key that a later stage knows them by
    shares: np.ndarray  # of the rows
    global_batch: int
    seed: int
    pack_tokens: int = 0

    def steps_from(
        self, state: Mapping[str, Any], opened: Mapping[str, Draws] | None = None
    ) -> Iterator[tuple[Step, State]]:
        """Yields each step, and the state after it. `opened` are feeds that have been started."""
        cursors, keys = dict(state.get("cursors", {})), list(self.feeds)
        turns = list(state.get("turns") or [0] * len(keys))
        draws = [
            (opened or {}).get(key) or feed.rows_from(cursors.get(key), self.seed)
            for key, feed in self.feeds.items()
        ]
        for step, latest in self._steps(draws, turns):
            cursors |= {keys[source]: cursor for source, cursor in latest.items()}
            yield step, {"cursors": dict(cursors), "turns": list(turns)}

    def skipped(self, state: Mapping[str, Any], steps: int) -> State | None:
        """Returns the state after so many more steps, or None if only drawing them can tell."""
        if self.pack_tokens and any(isinstance(each, CachedFeed) for each in self.feeds.values()):
            return None  # a row of token files fills a pack, but these may be shorter
        cursors, before = (
            dict(state.get("cursors", {})),
            state.get("turns") or [0] * len(self.feeds),
        )
        mixture = Mixture((1,) * len(before), tuple(self.shares))
        turns = mixture.taken(sum(before) + steps * self.global_batch).tolist()
        for (key, feed), old, new in zip(self.feeds.items(), before, turns, strict=True):
            if (cursor := feed.skipped(cursors.get(key), self.seed, new - old)) is None:
                return None
            cursors[key] = cursor
        return {"cursors": cursors, "turns": turns}

    @cached_property
    def simulated(self) -> list[Step]:
        """Some steps of the feeds' samples, which stand for the run's. No seed changes them."""

        def draws_of(sample: Rows) -> Draws:
            rows = np.random.default_rng(0).permutation(len(sample.lengths))[:_ROWS_SIMULATED]
            return ((drawn_from(sample, row), {}) for row in cycle(rows.tolist()))

        draws = [draws_of(feed.sample()) for feed in self.feeds.values()]
        steps = (step for step, _ in self._steps(draws, [0] * len(draws)))
        first = next(steps)
        return [first, *islice(steps, _ROWS_SIMULATED // len(first.sources))]

    def _steps(self, draws: list[Draws], turns: list[int]) -> Iterator[tuple[Step, dict[int, Any]]]:
        """Yields each step with the latest cursor of each source in it, and counts the `turns`."""
        # Draw j of a source is due at (j + 0.5) / share, as in `Mixture`.
        due = sorted(((turns[n] + 0.5) / share, n) for n, share in enumerate(self.shares))
        waiting: tuple[Drawn, Cursor] | None = None  # a row that did not fit the last step's packs
        while True:
            drawn, sources, cursors = list[Drawn](), [], {}
            items: list[list[int]] = []
            room: list[int] = []
            while len(items) < self.global_batch or any(room[-OPEN_PACKS:]):
                source = due[0][1]
                row, cursor = waiting = waiting or next(draws[source])
                open_packs = range(max(len(room) - OPEN_PACKS, 0), len(room))
                item = next((each for each in open_packs if room[each] >= row.length), len(items))
                if item == self.global_batch:
                    break
                if item == len(items):
                    items.append([])
                    room.append(self.pack_tokens)
                room[item] = max(room[item] - row.length, 0)
                items[item].append(len(drawn))
                drawn.append(row)
                sources.append(source)
                cursors[source], waiting = cursor, None
                turns[source] += 1
                heapq.heapreplace(due, ((turns[source] + 0.5) / self.shares[source], source))
            arrays = list(map(np.array, items))
            yield Step(DrawnRows(drawn), arrays, np.array(sources)[np.concatenate(arrays)]), cursors
