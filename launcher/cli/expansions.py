"""Several words after one --eval_data: a pattern that the shell expanded, or DATA out of place."""

import os
from collections.abc import Sequence
from pathlib import Path

from launcher.diagnostics import LauncherError

_TELLING_CHARACTERS = 3  # that names must share at their start or their end


def check_are_one_pattern(words: Sequence[str], data: Sequence[str]) -> None:
    """Refuses `words` unless they have something in common that sets them apart from `data`."""
    from launcher.data.files import split_named_in  # numpy and pyarrow take a moment to import

    paths, others = ([Path(os.path.abspath(w)) for w in each] for each in (words, data))  # noqa: PTH100
    folder = Path(os.path.commonpath(paths))
    if folder != Path.cwd() and split_named_in(folder.name) in ("validation", "test"):
        return
    is_their_own = not any(each.is_relative_to(folder) for each in (Path.cwd(), *others))
    is_like_training_data = any(split_named_in(path.name) == "train" for path in paths[1:])
    if others and not is_like_training_data and (is_their_own or _share_a_name(paths, others)):
        return
    raise LauncherError.of(
        "usage",
        f"{words[1]} follows --eval_data {words[0]}, and may be to train on or to evaluate on",
        hint="put DATA before the flags, and repeat --eval_data for each set or quote the pattern",
    )


def _share_a_name(paths: list[Path], others: list[Path]) -> bool:
    """Whether the names begin or end alike, as `val_*` and `*_val` do, and unlike the others."""
    for direction in (1, -1):
        ours, theirs = (
            [path.name.partition(".")[0][::direction] for path in each] for each in (paths, others)
        )
        shared = os.path.commonprefix(ours)  # noqa: RUF071
        if len(shared) >= _TELLING_CHARACTERS and not any(n.startswith(shared) for n in theirs):
            return True
    return False
