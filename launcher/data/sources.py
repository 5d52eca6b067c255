"""DATA as a stream of rows: files, a folder saved by datasets, or a dataset on the Hub."""

import glob
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets

from launcher.config.options import HUB_NAME
from launcher.config.structures import SourceSpec
from launcher.data.columnar import read_dataset
from launcher.data.folders import Listing, list_folder, list_matches
from launcher.data.readers import COMPRESSIONS, READERS, format_of, read_file
from launcher.data.rows import Row
from launcher.diagnostics import LauncherError
from launcher.terminal import counted, size

TRAIN, HELD_OUT = ("train",), ("validation", "test")  # the splits that are taken unasked

_LIKE_A_SPLIT = re.compile(r"train|test|val", re.IGNORECASE)
_FORMATS = (
    f"{', '.join(f'.{each}' for each in READERS)}, the text ones also as {', '.join(COMPRESSIONS)}"
)


@dataclass(frozen=True)
class DataSource:
    name: str
    listing: Listing
    dataset: Any = None  # datasets' own, which is then read in place of the files
    max_rows: int | None = None
    split: str | None = None

    @property
    def files(self) -> tuple[Path, ...]:
        return self.listing.files

    @property
    def extent(self) -> str:
        if self.dataset is not None:
            return counted(len(self.dataset), "row")
        return size(sum(path.stat().st_size for path in self.files))

    def version(self) -> list[Any]:
        """Changes whenever the rows may have."""
        stats = [(path.resolve(), path.stat()) for path in self.files]
        files = [(str(path), stat.st_size, stat.st_mtime_ns) for path, stat in stats]
        return [files, self.max_rows, self.dataset is not None and self.dataset._fingerprint]

    def has_rows_of(self, other: "DataSource") -> bool:
        if self.dataset is not None and other.dataset is not None:  # slices share their files
            are_slices = all("[" in (each.split or "") for each in (self, other))
            if are_slices or self.files != other.files:
                return self.dataset._fingerprint == other.dataset._fingerprint
        return not {*map(file_identity, self.files)}.isdisjoint(map(file_identity, other.files))

    def rows(self) -> Iterator[Row]:
        if self.dataset is not None:
            yield from read_dataset(self.dataset, self.name)
            return
        sizes, before = [path.stat().st_size for path in self.files], 0
        total = max(sum(sizes), 1)
        for path, length in zip(self.files, sizes, strict=True):
            for row in read_file(path):
                yield row._replace(done=(before + row.done * length) / total)
            before += length


def is_on_the_hub(name: str) -> bool:
    path = Path(name)
    in_a_folder = bool(path.parent.name) and os.path.exists(path.parent)
    looks_local = os.path.lexists(path) or in_a_folder or format_of(path) in READERS
    return not looks_local and bool(HUB_NAME.fullmatch(name))


def has_splits(name: str) -> bool:
    return is_on_the_hub(name) or (
        os.path.isdir(name) and not os.path.isfile(Path(name, "state.json"))
    )


def find_source(
    spec: SourceSpec, unasked: tuple[str, ...] = TRAIN, outputs: Collection[Path] = ()
) -> DataSource:
    """`unasked` are the splits to look for if `spec` names none."""
    name, path = spec.path, Path(spec.path)
    for key in ("config", "revision"):
        if getattr(spec, key) and not is_on_the_hub(name):
            raise LauncherError.of(
                "cannot-work", f"a {key} is for a dataset on the Hub, and {name} is local"
            )
    if spec.split not in (None, *TRAIN) and not has_splits(name):
        raise LauncherError.of(
            "cannot-work", f"{name} has no splits, so none is called {spec.split}"
        )
    is_saved = any(os.path.isfile(path / each) for each in ("state.json", "dataset_dict.json"))
    if is_saved or is_on_the_hub(name):
        dataset = _load(spec, unasked, is_saved=is_saved)
        files = tuple(Path(each["filename"]) for each in dataset.cache_files)
        return DataSource(name, Listing(files), dataset, spec.max_rows, spec.split)
    return DataSource(name, _list_files(spec, outputs), max_rows=spec.max_rows)


def _list_files(spec: SourceSpec, outputs: Collection[Path]) -> Listing:
    name, path = spec.path, Path(spec.path).absolute()
    if os.path.isdir(path):
        listing = list_folder(path, outputs)
        of_the_split = listing.only_split(path, spec.split) if spec.split else listing
        is_all_of_it = spec.split in TRAIN and not any(
            _LIKE_A_SPLIT.match(f.name) for f in listing.files
        )
        if spec.split and not (of_the_split.files or is_all_of_it):
            raise LauncherError.of(
                "no-data", f"no file in {name} is named after the split {spec.split}"
            )
        listing = of_the_split if of_the_split.files else listing
    elif os.path.exists(path):
        listing = Listing((path,))
    else:
        listing = list_matches(sorted(map(Path, glob.glob(name, recursive=True))), outputs)  # noqa: PTH207
    if not listing.files:
        raise LauncherError.of(
            "no-data", f"no data at {name}", hint=f"check the path; we read {_FORMATS}"
        )
    for each in listing.files:
        if format_of(each) not in READERS:
            message = f"{each} is not in a format that we read"
            raise LauncherError.of("bad-data", message, hint=f"use {_FORMATS}")
        if not os.path.exists(each):
            raise LauncherError.of("bad-data", f"{each} is a link to nothing")
    return listing


def _load(spec: SourceSpec, unasked: tuple[str, ...], *, is_saved: bool) -> Any:
    try:
        if is_saved:
            loaded = datasets.load_from_disk(spec.path)
        else:  # datasets also reads slices, such as train[:10%]
            loaded = datasets.load_dataset(
                spec.path, spec.config, split=spec.split, revision=spec.revision
            )
    except Exception as failure:  # datasets and the Hub's client raise many kinds
        message = f"{spec.path} is not a file, a folder or a dataset that loads: {failure}"
        raise LauncherError.of("no-data", message) from None
    if isinstance(loaded, datasets.Dataset):
        return loaded
    wanted = (spec.split,) if spec.split else unasked
    if split := next((name for name in wanted if name in loaded), None):
        return loaded[split]
    message = f"{spec.path} has no {' or '.join(wanted)} split, only {', '.join(loaded)}"
    flag = "--dataset_train_split" if unasked == TRAIN else "--dataset_test_split"
    raise LauncherError.of("no-data", message, hint=f"name one with {flag}")


def file_identity(path: Path) -> tuple[int, int]:
    return (stat := path.stat()).st_dev, stat.st_ino
