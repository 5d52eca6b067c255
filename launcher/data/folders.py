"""Which files of a folder or a glob are data, and why the others are not."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from launcher.data.readers import READERS, format_of
from launcher.diagnostics import LauncherError
from launcher.runs.folder import RunFolder

UNKNOWN_FORMAT = "in no format that we read"
_ABOUT_THE_DATA = re.compile(
    r"readme|licen[cs]e|copying|notice|change(s|log)|contributing|citation|dataset_infos?", re.I
)


@dataclass(frozen=True)
class Listing:
    files: tuple[Path, ...] = ()
    passed_over: dict[Path, str] = field(default_factory=dict)  # with the reason

    def without(self, files: Iterable[Path], reason: str) -> "Listing":
        dropped = dict.fromkeys(files, reason)
        return Listing(tuple(f for f in self.files if f not in dropped), self.passed_over | dropped)

    def only_split(self, root: Path, split: str) -> "Listing":
        """By name, as on the Hub: `test.jsonl`, `test-00001.parquet`, `test/a.jsonl`."""
        named = re.compile(rf"(^|[/._-]){re.escape(split)}([/.-]|_?\d)")
        others = [f for f in self.files if not named.search(f.relative_to(root).as_posix())]
        return self.without(others, f"not of the split {split}")


def list_folder(folder: Path, outputs: Collection[Path]) -> Listing:
    """`outputs` are real paths that a run writes to."""
    passed_over: dict[Path, str] = {}
    found = sorted(_walk(folder, outputs, passed_over, seen={folder.resolve()}))
    listing = Listing(tuple(found), passed_over)
    listing = listing.without((f for f in found if format_of(f) not in READERS), UNKNOWN_FORMAT)
    documents = [f for f in listing.files if _ABOUT_THE_DATA.fullmatch(f.name.partition(".")[0])]
    listing = listing.without(documents, "about the data")
    if any(READERS[format_of(f)] is not READERS["md"] for f in listing.files):
        listing = listing.without(
            (f for f in listing.files if format_of(f) == "md"), "about the data"
        )
    return listing


def list_matches(paths: Iterable[Path], outputs: Collection[Path]) -> Listing:
    """The user chose these, so only what a run wrote is passed over."""
    files = tuple(path.absolute() for path in paths if not path.is_dir())
    written = [f for f in files if any(_is_written(each, outputs) for each in (f, *f.parents))]
    return Listing(files).without(written, "written by a run")


def _walk(
    folder: Path, outputs: Collection[Path], passed_over: dict[Path, str], seen: set[Path]
) -> Iterator[Path]:
    try:  # links last, so that a file is known by its own name
        entries = sorted(folder.iterdir(), key=lambda path: (path.is_symlink(), path))
    except OSError as failure:
        raise LauncherError.of("bad-data", f"cannot read {folder}: {failure.strerror}") from None
    for path in entries:
        real = Path(os.path.realpath(path))
        if _is_written(path, outputs):
            passed_over[path] = "written by a run"
        elif path.name.startswith((".", "__")):
            passed_over[path] = "hidden"
        elif os.path.isdir(path) and real in seen:
            passed_over[path] = "a second way to the same folder"
        elif os.path.isdir(path):
            seen.add(real)
            yield from _walk(path, outputs, passed_over, seen)
        else:
            yield path


def _is_written(path: Path, outputs: Collection[Path]) -> bool:
    return Path(os.path.realpath(path)) in outputs or RunFolder(path.parent).owns(path.name)
