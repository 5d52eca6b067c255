"""Where a source lies: on the Hub, or in which files. This imports no large library."""

import glob
import os
import re
from collections.abc import Collection
from pathlib import Path

from launcher.config.options import HUB_NAME
from launcher.config.recipe import SourceSpec
from launcher.data.folders import Listing, list_folder, list_matches
from launcher.data.lines import COMPRESSIONS
from launcher.data.readers import READERS, format_of
from launcher.data.splits import to_evaluate_on, to_train_on
from launcher.diagnostics import LauncherError, did_you_mean_path

TRAIN, HELD_OUT = ("train",), ("validation", "test")  # the splits that are taken unasked

_LIKE_A_SPLIT = re.compile(r"train|test|val", re.IGNORECASE)
_FORMATS = (
    f"{', '.join(f'.{each}' for each in READERS)}, the text ones also as {', '.join(COMPRESSIONS)}"
)


def is_on_the_hub(name: str) -> bool:
    path = Path(name)
    in_a_folder = bool(path.parent.name) and os.path.exists(path.parent)
    is_a_file_name = format_of(path) in READERS or (path.suffix and did_you_mean_path(name))
    looks_local = os.path.lexists(path) or in_a_folder or is_a_file_name
    return not looks_local and bool(HUB_NAME.fullmatch(name))


def has_splits(name: str) -> bool:
    return is_on_the_hub(name) or (
        os.path.isdir(name) and not os.path.isfile(Path(name, "state.json"))
    )


def list_files(
    spec: SourceSpec, outputs: Collection[Path], unasked: tuple[str, ...] = TRAIN
) -> Listing:
    """`unasked` says whether the files are to train on or to evaluate on."""
    name, path = spec.path, Path(spec.path).absolute()
    of_the_purpose = to_train_on if unasked == TRAIN else to_evaluate_on
    if os.path.isdir(path):
        listing = list_folder(path, outputs)
        of_the_split = listing.only_split(path, spec.split) if spec.split else Listing()
        is_all_of_it = spec.split in TRAIN and not any(
            _LIKE_A_SPLIT.match(f.name) for f in listing.files
        )
        if spec.split and not (of_the_split.files or is_all_of_it):
            raise LauncherError.of(
                "no-data", f"no file in {name} is named after the split {spec.split}"
            )
        listing = of_the_split if of_the_split.files else of_the_purpose(listing, path)
    elif os.path.exists(path):
        listing = Listing((path,))
    else:
        listing = list_matches(sorted(map(Path, glob.glob(name, recursive=True))), outputs)  # noqa: PTH207
        if unasked == TRAIN and len(listing.files) > 1:
            root = Path(os.path.commonpath([each.parent for each in listing.files]))
            listing = to_train_on(listing, root)
    if not listing.files:
        hint = did_you_mean_path(name) or f"check the path; we read {_FORMATS}"
        raise LauncherError.of("no-data", f"no data at {name}", hint=hint)
    for each in listing.files:
        if format_of(each) not in READERS:
            message = f"{each} is not in a format that we read"
            raise LauncherError.of("bad-data", message, hint=f"use {_FORMATS}")
        if not os.path.exists(each):
            raise LauncherError.of("bad-data", f"{each} is a link to nothing")
    return listing
