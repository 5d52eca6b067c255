"""Which rank takes which of a step's rows, and in which pass."""

import heapq
import math

import numpy as np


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
    return _dealt(bins, ranks)


def spread_packs(packs: list[np.ndarray], ranks: int, batch_size: int) -> list[list[list[int]]]:
    """Packs are about equally long, so each micro-batch takes as many."""
    count = ranks * math.ceil(len(packs) / (ranks * batch_size))
    return _dealt(
        [[int(row) for each in packs[i::count] for row in each] for i in range(count)], ranks
    )


def spread_padded(
    rows: np.ndarray, lengths: np.ndarray, ranks: int, tokens: int
) -> list[list[list[int]]]:
    """For a model that cannot keep a pack's rows apart. Padding included, each has `tokens`."""
    bins: list[list[int]] = []
    for row in sorted(map(int, rows), key=lambda row: -lengths[row]):
        if not bins or (len(bins[-1]) + 1) * lengths[bins[-1][0]] > tokens:
            bins.append([])
        bins[-1].append(row)
    return _dealt(bins + [[] for _ in range(-len(bins) % ranks)], ranks)


def _dealt(bins: list[list[int]], ranks: int) -> list[list[list[int]]]:
    return [bins[rank::ranks] for rank in range(ranks)]
