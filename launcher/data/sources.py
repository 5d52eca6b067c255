"""DATA as a stream of rows: files, a folder saved by datasets, or a dataset on the Hub."""

import hashlib
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets

from launcher.config.recipe import SourceSpec
from launcher.data.columnar import read_dataset
from launcher.data.folders import Listing
from launcher.data.locating import TRAIN, has_splits, is_on_the_hub, list_files
from launcher.data.readers import read_file
from launcher.data.rows import ColumnSets, Row
from launcher.diagnostics import LauncherError
from launcher.terminal import counted, size

_BYTES_HASHED = 2**28  # of a source, which takes under a second at each start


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
        """Changes whenever the rows may have, even if a file keeps its size and its mtime.

        A large source is not read for this. The kernel sets a file's ctime at each write, and
        no program can set it back.
        """
        stats = [(path.resolve(), path.stat()) for path in self.files]
        is_small = sum(stat.st_size for _, stat in stats) <= _BYTES_HASHED
        files: list[Any] = []
        for path, stat in stats:
            if is_small and path.is_file():
                files.append((str(path), _digest(path)))
            else:
                files.append((str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        return [files, self.max_rows, self.dataset is not None and self.dataset._fingerprint]

    def has_rows_of(self, other: "DataSource") -> bool:
        if self.dataset is not None and other.dataset is not None:  # slices share their files
            are_slices = all("[" in (each.split or "") for each in (self, other))
            if are_slices or self.files != other.files:
                return self.dataset._fingerprint == other.dataset._fingerprint
        return not {*map(file_identity, self.files)}.isdisjoint(map(file_identity, other.files))

    def rows(self, trainable: ColumnSets) -> Iterator[Row]:
        if self.dataset is not None:
            yield from read_dataset(self.dataset, self.name)
            return
        sizes, before = [path.stat().st_size for path in self.files], 0
        total = max(sum(sizes), 1)
        for path, length in zip(self.files, sizes, strict=True):
            for row in read_file(path, trainable):
                yield row._replace(done=(before + row.done * length) / total)
            before += length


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
    return DataSource(name, list_files(spec, outputs, unasked), max_rows=spec.max_rows)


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


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as failure:
        raise LauncherError.of("bad-data", f"cannot read {path}: {failure.strerror}") from None


def file_identity(path: Path) -> tuple[int, int]:
    return (stat := path.stat()).st_dev, stat.st_ino
