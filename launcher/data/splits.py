"""Which files are named like training data or like test data, and which rows are held out."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from launcher.data.folders import Listing

LIKE_TEST_DATA = "named like test data; list it as DATA to train on it"

_TRAIN = r"train(ing)?(set)?"
_VALIDATION = r"(val|valid|validation|dev|eval)(set)?"
HELD_OUT_WORD = re.compile(rf"{_VALIDATION}|test(set)?", re.IGNORECASE)
# With no training split beside it, these leave no doubt. `dev/` and `test_api.md` may be a corpus.
_A_WHOLE_SPLIT = re.compile(r"(test|val|valid|validation|eval)([-_]?\d+(-of-\d+)?)?", re.IGNORECASE)


def to_train_on(listing: Listing, root: Path) -> Listing:
    """Without the files that are named like test data, unless there are no others."""
    named = {path: _split_of(path, root) for path in listing.files}
    if "train" in named.values():
        tests = [path for path, split in named.items() if split in ("validation", "test")]
    else:
        tests = [path for path in named if any(map(_A_WHOLE_SPLIT.fullmatch, _names(path, root)))]
    return listing.without(tests, LIKE_TEST_DATA) if len(tests) < len(named) else listing


def to_evaluate_on(listing: Listing, root: Path) -> Listing:
    """Of a folder that has a training split, its validation split, or else its test split."""
    named = {path: _split_of(path, root) for path in listing.files}
    splits = set(named.values())
    if "train" not in splits or splits.isdisjoint(("validation", "test")):
        return listing
    wanted = "validation" if "validation" in splits else "test"
    others = [path for path, split in named.items() if split != wanted]
    return listing.without(others, f"not of the split {wanted}")


def _names(path: Path, root: Path) -> list[str]:
    """The folders below `root`, and the file's name without its extensions."""
    *folders, name = path.relative_to(root).parts
    return [*folders, name.partition(".")[0]]


def _split_of(path: Path, root: Path) -> str | None:
    """The outermost name decides, so that `train/test_api.md` is training data."""
    patterns = {"train": _TRAIN, "validation": _VALIDATION, "test": "test(set)?"}
    for name in path.relative_to(root).parts:
        words = re.findall("[a-z]+", name.lower())
        for split, pattern in patterns.items():
            if any(re.fullmatch(pattern, word) for word in words):
                return split
    return None


def rows_to_hold_out(sizes: Sequence[int], share: float) -> list[int]:
    """How many of each source's rows. Each gives one at least, if that keeps near the share."""
    exact = np.array(sizes) * share
    wanted = max(round(exact.sum()), 1)
    rounded = np.maximum(exact.round(), 1).astype(int)
    spare = np.maximum(np.array(sizes) - 1, 0)  # a source must keep a row to train on
    is_near = abs(rounded.sum() - wanted) <= max(2, wanted / 5)
    if (is_near and (rounded <= spare).all()) or wanted > spare.sum():
        return rounded.tolist()
    held = np.minimum(exact.astype(int), spare)
    shuffled = np.random.default_rng(0).permutation(len(sizes))  # which breaks ties evenly
    for _ in range(wanted - held.sum()):
        owed = np.where(held < spare, exact - held, -np.inf)
        held[shuffled[owed[shuffled].argmax()]] += 1
    return held.tolist()
