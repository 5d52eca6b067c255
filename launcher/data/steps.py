"""Which rows make up step k, and which rank takes which.

The rows of a step depend on the seed and the global batch alone, never on how it is split.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Position:
    """The place in the data after `step` steps."""

    step: int = 0
    epoch: int = 0
    offset: int = 0  # rows of this epoch that are done
    seed: int | None = None  # that ordered an epoch under way; a new seed waits for the next


@dataclass(frozen=True)
class DataOrder:
    rows: int
    global_batch: int
    seed: int

    def steps_from(self, position: Position) -> Iterator[tuple[np.ndarray, Position]]:
        """The rows of each step, and the position after it. An epoch's last step may be short."""
        step, epoch, offset = position.step, position.epoch, position.offset
        seed = position.seed if offset and position.seed is not None else self.seed
        while True:
            order = np.random.default_rng([seed, epoch]).permutation(self.rows)
            for start in range(offset, self.rows, self.global_batch):
                step, end = step + 1, start + self.global_batch
                is_last = end >= self.rows
                yield (
                    order[start:end],
                    Position(step, epoch + 1) if is_last else Position(step, epoch, end, seed),
                )
            epoch, offset, seed = epoch + 1, 0, self.seed

    def last_step(self, epochs: float, position: Position) -> int:
        """Counted from `position`, since the batch may have been another before it."""
        whole, rest = divmod(max(round(epochs * self.rows), 1), self.rows)
        step, epoch, offset = position.step, position.epoch, position.offset
        if epoch < whole:
            step += self._steps(self.rows - offset) + (whole - epoch - 1) * self._steps(self.rows)
            epoch, offset = whole, 0
        return step + (self._steps(max(rest - offset, 0)) if epoch == whole else 0)

    def _steps(self, rows: int) -> int:
        return math.ceil(rows / self.global_batch)


def spread(
    rows: np.ndarray, lengths: np.ndarray, ranks: int, batch_size: int, *, by_tokens: bool
) -> list[list[list[int]]]:
    """Each rank's micro-batches. All ranks get as many, though some may be empty.

    Packed rows are balanced by tokens, the longest first, since a pass waits for its slowest rank.
    Padded rows are sorted by length, which wastes the least.
    """
    passes = math.ceil(len(rows) / (ranks * batch_size))
    longest_first = sorted(map(int, rows), key=lambda row: -lengths[row])
    if by_tokens:
        bins: list[list[int]] = [[] for _ in range(ranks * passes)]
        loads = [(0, index) for index in range(len(bins))]
        for row in longest_first:
            load, index = loads[0]
            bins[index].append(row)
            heapq.heapreplace(loads, (load + int(lengths[row]), index))
    else:
        bins = [part.tolist() for part in np.array_split(longest_first, ranks * passes)]
    return [bins[rank::ranks] for rank in range(ranks)]
