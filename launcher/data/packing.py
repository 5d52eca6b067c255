"""Whole rows in packs of up to so many tokens."""

import numpy as np

# A row moves forward by at most this many packs, so a mixture keeps its shares.
_OPEN_PACKS = 8


def pack(rows: np.ndarray, lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows pack by pack, and where each pack starts and the last one ends.

    A row that is longer than `capacity` is a pack of its own.
    """
    room: list[int] = []
    packs = np.empty(len(rows), dtype=np.int64)
    for position, length in enumerate(lengths[rows].tolist()):
        candidates = range(max(len(room) - _OPEN_PACKS, 0), len(room))
        chosen = next((each for each in candidates if room[each] >= length), len(room))
        if chosen == len(room):
            room.append(capacity)
        room[chosen] -= length
        packs[position] = chosen
    edges = np.concatenate([[0], np.cumsum(np.bincount(packs))])
    return rows[np.argsort(packs, kind="stable")], edges
