"""Which files are named like training data or like test data, and which rows are held out."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from launcher.data.folders import Listing
from launcher.data.readers import format_of

LIKE_TEST_DATA = "named like test data; list it as DATA to train on it"

_SPLIT_WORDS = {
    "train": re.compile(r"train(ing)?(set)?"),
    "validation": re.compile(r"(val|valid|validation|dev|eval|evaluation)(set)?"),
    "test": re.compile(r"(test|testing|holdout|heldout)(set)?"),
}
# With no training split beside it, these leave no doubt. `dev/` and `test_api.md` may be a corpus.
_A_WHOLE_SPLIT = re.compile(r"(test|val|valid|validation|eval)([-_]?\d+(-of-\d+)?)?", re.IGNORECASE)


def to_train_on(listing: Listing, root: Path) -> Listing:
    """Leaves out the files that are named like test data, unless there are no others."""
    held_out = _held_out_files(listing.files, root)
    if len(held_out) == len(listing.files):
        return listing
    return listing.without(list(held_out), LIKE_TEST_DATA)


def to_evaluate_on(listing: Listing, root: Path) -> Listing:
    """Keeps a folder's validation split, or else its test split, if it has training data too."""
    held_out = _held_out_files(listing.files, root)
    if len(held_out) in (0, len(listing.files)):
        return listing
    wanted = "validation" if "validation" in held_out.values() else "test"
    others = [path for path in listing.files if held_out.get(path) != wanted]
    return listing.without(others, f"not of the split {wanted}")


def split_named_in(name: str) -> str | None:
    """Returns the split that a word of this name stands for, as in `sql_val` or `trainData`."""
    for split, pattern in _SPLIT_WORDS.items():
        if any(map(pattern.fullmatch, _words(name))):
            return split
    return None


def _held_out_files(files: Sequence[Path], root: Path) -> dict[Path, str]:
    """Returns the files that are named like validation or test data, each with its split.

    Documents are named in free words, such as `blood_test.txt` and `training-guide.txt`. So a text
    file needs a counterpart, such as `blood_train.txt`, and a Markdown file a split's very name.
    """
    parts = {path: path.relative_to(root).parts for path in files}
    splits = {path: _split_of(parts[path]) for path in files}
    stems = {_stem(parts[path]) for path in files if splits[path] in ("train", None)}
    has_a_train_split = "train" in splits.values()
    held_out = {}
    for path, split in splits.items():
        if split is None or split == "train":
            continue
        is_whole = any(_A_WHOLE_SPLIT.fullmatch(name.partition(".")[0]) for name in parts[path])
        has_a_counterpart = _stem(parts[path]) in stems and format_of(path) != "md"
        holds_rows = format_of(path) not in ("md", "txt", "text")
        if is_whole or has_a_counterpart or (holds_rows and has_a_train_split):
            held_out[path] = split
    return held_out


def _split_of(parts: Sequence[str]) -> str | None:
    """Returns the split of a file, given the folders above it and its name.

    The outermost name decides, so `train/test_api.md` is training data. A name that says nothing
    else comes first, so `training_data/test.jsonl` is test data.
    """
    bare = [name for name in parts if not _stem([name.partition(".")[0]])]
    return next(filter(None, map(split_named_in, [*bare, *parts])), None)


def _stem(parts: Sequence[str]) -> tuple[str, ...]:
    """Returns the words of a path that its counterpart in another split would have too."""
    words = (word for name in parts for word in _words(name))
    return tuple(word for word in words if word != "of" and not split_named_in(word))


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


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
