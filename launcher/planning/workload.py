"""What a job's steps weigh, and what that makes of a pass under each way of splitting them."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from launcher.data.loader import spread
from launcher.train.setup import PreparedRun


@dataclass(frozen=True)
class Load:
    batch_size: int
    passes: int
    lengths: tuple[int, ...]  # of rows that weigh as much as the heaviest pass
    waste: float = 1.0  # a step's time with padding and waiting, over that without

    @property
    def tokens(self) -> int:
        return sum(self.lengths)


@dataclass(frozen=True, eq=False)
class Workload:
    """Counts in items: rows, or packs of rows."""

    global_batch: int
    heaviest: list[np.ndarray]  # a few steps, as the lengths of their items
    typical: np.ndarray  # the lengths of one step's rows
    steps: int | None = None
    tokens: int | None = None  # in all of them
    _passes: dict[tuple[int, int, bool], tuple[tuple[int, ...], float]] = field(
        default_factory=dict, repr=False
    )

    @classmethod
    def of_full_rows(cls, global_batch: int, length: int, steps: int | None = None) -> Self:
        step = np.full(global_batch, length)
        return cls(global_batch, [step], step, steps, steps and steps * global_batch * length)

    @classmethod
    def of(cls, run: PreparedRun) -> Self:
        """Of the whole run, even if a part of it is done."""
        last = run.last_step({})
        heaviest, typical, tokens = run.data.step_lengths(last)
        return cls(run.data.global_batch, heaviest, typical, last, tokens)

    def cut_to(self, length: int) -> "Workload":
        heaviest = [np.minimum(step, length) for step in self.heaviest]
        return Workload(self.global_batch, heaviest, np.minimum(self.typical, length))

    def load(self, data_ranks: int, batch_size: int, *, packed: bool) -> Load:
        """`packed` is whether the model takes a pass's rows as one sequence."""
        passes = math.ceil(self.global_batch / (data_ranks * batch_size))
        if (key := (data_ranks, passes, packed)) not in self._passes:
            tables = [_passes(step, data_ranks, batch_size, packed) for step in self.heaviest]
            tokens = max(int(table.max()) for table in tables)
            longest = max(int(step.max()) for step in self.heaviest)
            rows = list(rows_of(tokens, longest))
            if len(rows) > 1 and not packed and any(np.ptp(step) for step in self.heaviest):
                rows[-1] -= 1  # padding brings a mask
            waste = tables[0].max(axis=0).sum() * data_ranks / self.heaviest[0].sum()
            self._passes[key] = tuple(rows), float(waste)
        return Load(batch_size, passes, *self._passes[key])


def rows_of(tokens: int, longest: int) -> tuple[int, ...]:
    """As few as hold them, which is the worst case for attention."""
    return (longest,) * (tokens // longest) + (tokens % longest,) * (tokens % longest > 0)


def _passes(lengths: np.ndarray, ranks: int, batch_size: int, packed: bool) -> np.ndarray:
    """The tokens of each rank in each pass, padding included."""

    def tokens(rows: list[int]) -> int:
        return lengths[rows].sum() if packed else len(rows) * lengths[rows].max(initial=0)

    shares = spread(np.arange(len(lengths)), lengths, ranks, batch_size, by_tokens=packed)
    return np.array([[tokens(rows) for rows in share] for share in shares])
