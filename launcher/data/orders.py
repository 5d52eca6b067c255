"""The two orders of a run's data, behind one interface.

A run on cached sources goes through `Epochs`. A run with token files or streams, and every later
stage of a run, is an `Endless` blend. A state has `step` and `tokens`, and its order's own keys.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from launcher.data.blend import Blend, Cursor, State, Step
from launcher.data.corpus import Corpus
from launcher.data.sampler import Position, Sampler
from launcher.data.stream import Stream, streaming

Steps = Iterator[tuple[Step, State]]  # each step, and its order's part of the state after it


@dataclass(frozen=True)
class Epochs:
    sampler: Sampler
    corpus: Corpus
    keys: Sequence[str]  # of the sources

    @contextmanager
    def steps_from(self, state: Mapping[str, Any], local_ranks: int | None) -> Iterator[Steps]:
        steps = self.sampler.steps_from(position_of(state))
        yield ((self._step(items), asdict(after)) for items, after in steps)

    def skipped(self, state: Mapping[str, Any], steps: int) -> None:
        return None

    def size(self, state: Mapping[str, Any]) -> int:
        return self.sampler.items(position_of(state))

    def last_step(self, epochs: float, state: Mapping[str, Any]) -> int:
        return self.sampler.last_step(epochs, position_of(state))

    def epochs_done(self, state: Mapping[str, Any]) -> float | None:
        return self.sampler.epochs_done(position_of(state))

    @cached_property
    def tokens_a_step(self) -> float:
        return self._first_epoch.sum(dtype=np.int64) / self._steps_an_epoch

    def first_step(self, state: Mapping[str, Any]) -> Step:
        return self._step(next(self.sampler.steps_from(position_of(state)))[0])

    def heaviest_steps(self, state: Mapping[str, Any], last_step: int) -> list[Step]:
        return list(map(self._step, self.sampler.heaviest_steps(position_of(state), last_step)))

    def typical_lengths(self) -> np.ndarray:
        rows = np.sort(self._first_epoch)
        count = max(round(len(rows) * min(self.sampler.global_batch / self.size({}), 1)), 1)
        return rows[((np.arange(count) + 0.5) * len(rows) / count).astype(int)]

    def cursors(self, state: Mapping[str, Any]) -> dict[str, Cursor]:
        return dict(zip(self.keys, self.sampler.cursors(position_of(state)), strict=True))

    @property
    def _first_epoch(self) -> np.ndarray:
        return self.corpus.lengths[self.sampler.mixture.epoch(self.sampler.seed, 0)]

    @property
    def _steps_an_epoch(self) -> int:
        return math.ceil(self.size({}) / self.sampler.global_batch)

    def _step(self, items: list[np.ndarray]) -> Step:
        return Step(self.corpus, items, self.corpus.parts[np.concatenate(items)] // 2)


def position_of(state: Mapping[str, Any]) -> Position:
    return Position(
        **{each.name: state[each.name] for each in fields(Position) if each.name in state}
    )


@dataclass(frozen=True)
class Endless:
    """Its epochs count from the state's `stage`: the step and the tokens at which it began."""

    blend: Blend
    rows: int | None  # of all sources together, unless one is a stream

    @contextmanager
    def steps_from(self, state: Mapping[str, Any], local_ranks: int | None) -> Iterator[Steps]:
        """With `local_ranks`, every rank must call it, and a machine's ranks share its streams."""
        blend = self.blend
        streams = {key: feed for key, feed in blend.feeds.items() if isinstance(feed, Stream)}
        shared = streams if local_ranks else {}
        with streaming(shared, self.cursors(state), blend.seed, local_ranks or 1) as opened:
            yield blend.steps_from(state, opened)

    def skipped(self, state: Mapping[str, Any], steps: int) -> State | None:
        return self.blend.skipped(state, steps)

    def size(self, state: Mapping[str, Any]) -> int | None:
        """Returns about how many rows or packs an epoch has."""
        return self.rows and round(self.rows * self.blend.global_batch / self._rows_a_step)

    def last_step(self, epochs: float, state: Mapping[str, Any]) -> int:
        assert self.rows, "a stream needs max_steps or max_tokens"
        if not self.blend.pack_tokens:  # exactly, whatever the global batch has been
            left = epochs * self.rows - sum(state.get("turns", ()))
            return state.get("step", 0) + max(math.ceil(left / self.blend.global_batch), 0)
        tokens = epochs * self.rows * self.tokens_a_step / self._rows_a_step
        return step_at(state.get("stage", {}).get("tokens", 0) + tokens, state, self.tokens_a_step)

    def epochs_done(self, state: Mapping[str, Any]) -> float | None:
        return self.rows and sum(state.get("turns", ())) / self.rows

    @cached_property
    def tokens_a_step(self) -> float:
        return float(np.mean([step.rows.lengths.sum() for step in self.blend.simulated]))

    def first_step(self, state: Mapping[str, Any]) -> Step:
        return self.blend.simulated[0]

    def heaviest_steps(self, state: Mapping[str, Any], last_step: int) -> list[Step]:
        steps = self.blend.simulated
        with_most_tokens = max(steps, key=lambda step: step.rows.lengths.sum())
        return [with_most_tokens, max(steps, key=lambda step: step.rows.lengths.max())]

    def typical_lengths(self) -> np.ndarray:
        return np.sort(self.blend.simulated[0].rows.lengths)

    def cursors(self, state: Mapping[str, Any]) -> dict[str, Cursor]:
        return state.get("cursors", {})

    @cached_property
    def _rows_a_step(self) -> float:
        return float(np.mean([len(step.sources) for step in self.blend.simulated]))


Order = Epochs | Endless


def pace_of(state: Mapping[str, Any], tokens_a_step: float) -> list[float]:
    """Returns the step and the tokens from which steps have had this size, and that size.

    Steps of unequal rows stray from their mean. A run's length is worked out from here and not from
    where it stands, or each resume would move its last step, and with it the learning rate.
    """
    if (pace := state.get("pace")) and math.isclose(pace[2], tokens_a_step):
        return pace
    return [state.get("step", 0), state.get("tokens", 0), tokens_a_step]


def step_at(tokens: float, state: Mapping[str, Any], tokens_a_step: float) -> int:
    """Returns the step by which a run is to have seen so many tokens."""
    step, seen, _ = pace_of(state, tokens_a_step)
    return max(
        int(step) + math.ceil(round((tokens - seen) / tokens_a_step, 6)), state.get("step", 0)
    )


def step_number(order: Order, number: int, state: Mapping[str, Any]) -> Step:
    """Returns the rows of a step that comes after `state`."""
    between = number - 1 - state.get("step", 0)
    if later := order.skipped(state, between):
        state, between = later, 0
    with order.steps_from(state, None) as steps:
        return next(islice(steps, between, None))[0]
