"""DATA as a stream of rows, each with its file and line.

datasets reads Parquet, Arrow, saved folders and the Hub. Its text loaders cannot say on which
line a broken row stands, so line formats go through the standard library's readers.
"""

import csv
import glob
import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import datasets

from launcher.config.options import HUB_NAME
from launcher.diagnostics import LauncherError, Origin, Source

MAX_ROW_CHARACTERS = 64 * 2**20  # also of a whole JSON array, which cannot be streamed
_TOO_LONG = f"a row or a JSON array may hold {MAX_ROW_CHARACTERS:,} characters"
_PIECE_CHARACTERS = 32_768


@dataclass(frozen=True)
class Row:
    columns: Any
    source: str
    line: int  # or the row's number, in a format without lines
    continued: bool = False  # the next row is more of the same text

    def refusal(self, problem: str, hint: str | None = None) -> LauncherError:
        return _refusal(self.source, self.line, problem, hint)

    def checked(self, text: str) -> str:
        """JSON can escape half of a surrogate pair, which no tokenizer takes."""
        if half := re.search("[\ud800-\udfff]", text):
            raise self.refusal(f"{half[0]!a} is half of a character")
        return text


@dataclass(frozen=True)
class DataSource:
    name: str
    files: tuple[Path, ...] = ()  # empty for a dataset on the Hub
    config: str | None = None
    split: str = "train"

    def without(self, files: tuple[Path, ...]) -> "DataSource":
        return replace(self, files=tuple(each for each in self.files if each not in files))

    def version(self) -> list[Any]:
        """Changes whenever the rows may have."""
        if not self.files:
            return [self._load()._fingerprint]
        stats = [(path.resolve(), path.stat()) for path in self.files]
        return [(str(path), stat.st_size, stat.st_mtime_ns) for path, stat in stats]

    def rows(self) -> Iterator[Row]:
        if not self.files or _is_saved_dataset(Path(self.name)):
            yield from _numbered(self._load(), self.name)
            return
        for path in self.files:
            try:
                yield from _READERS[_format(path)](path)
            except (OSError, EOFError, zlib.error, ValueError) as failure:
                raise LauncherError.of("bad-data", f"cannot read {path}: {failure}") from None

    def _load(self) -> Any:
        try:
            if self.files:
                loaded = datasets.load_from_disk(self.name)
            else:
                loaded = datasets.load_dataset(self.name, self.config)
        except (OSError, ValueError, RuntimeError) as failure:
            message = f"{self.name} is not a file, a folder or a dataset that loads: {failure}"
            raise LauncherError.of("no-data", message) from None
        if isinstance(loaded, datasets.Dataset):
            return loaded
        splits = ["train"] if self.split == "train" else ["validation", "test"]
        if split := next((name for name in splits if name in loaded), None):
            return loaded[split]
        message = f"{self.name} has no {' or '.join(splits)} split, only {', '.join(loaded)}"
        raise LauncherError.of("no-data", message)


def find_data(name: str, config: str | None = None, split: str = "train") -> DataSource:
    path = Path(name)
    if _is_saved_dataset(path):
        saved = tuple(sorted(path.rglob("data-*.arrow")))
        return DataSource(str(path), saved, split=split)
    if path.is_dir():
        files = [each for each in sorted(path.rglob("*")) if _is_data(each.relative_to(path))]
    elif path.exists():
        files = [path]
    else:
        files = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    files = [each.absolute() for each in files if not each.is_dir()]
    formats = ", ".join(f".{each}" for each in _READERS)
    for unknown in (each for each in files if _format(each) not in _READERS):
        message = f"{unknown} is not in a format that we read"
        raise LauncherError.of("bad-data", message, hint=f"use {formats}, also gzipped")
    if files:
        return DataSource(name, tuple(files))
    in_a_folder = bool(path.parent.name) and path.parent.exists()
    looks_local = path.exists() or in_a_folder or _format(path) in _READERS
    if looks_local or not HUB_NAME.fullmatch(name):
        raise LauncherError.of(
            "no-data", f"no data at {name}", hint=f"check the path; we read {formats}"
        )
    return DataSource(name, config=config, split=split)


def _is_saved_dataset(path: Path) -> bool:
    return any((path / name).is_file() for name in ("state.json", "dataset_dict.json"))


def _is_data(path: Path) -> bool:
    hidden = any(part.startswith((".", "__")) for part in path.parts)
    return (
        _format(path) in _READERS and not hidden and path.stem.upper() not in ("README", "LICENSE")
    )


def _format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix[1:]


def _refusal(source: Any, line: int, problem: str, hint: str | None = None) -> LauncherError:
    place = Origin(Source.COMMAND_LINE, str(source), line)
    return LauncherError.of("bad-row", problem, place, hint=hint)


def _lines(path: Path, limit: int = MAX_ROW_CHARACTERS) -> Iterator[str]:
    """Lines with Unix endings. One that is longer than `limit` comes in pieces."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        number = 1
        for line in iter(partial(file.readline, limit), ""):
            if re.search("[\0\udc80-\udcff]", line):
                raise _refusal(path, number, "this is not UTF-8 text", "save the file as UTF-8")
            if len(line) == MAX_ROW_CHARACTERS:
                raise _refusal(path, number, _TOO_LONG, "write one JSON object per line")
            number += line.endswith("\n")
            yield line


def _read_text(path: Path) -> Iterator[Row]:
    """One document, without its blank lines, in pieces."""
    piece = ""
    for line in filter(str.strip, _lines(path, _PIECE_CHARACTERS)):
        if len(piece) >= _PIECE_CHARACTERS:
            yield Row({"text": piece}, str(path), 1, continued=True)
            piece = ""
        piece += line
    yield Row({"text": piece.removesuffix("\n")}, str(path), 1)


def _read_json_lines(path: Path) -> Iterator[Row]:
    for number, line in enumerate(_lines(path), start=1):
        if line.strip():
            yield Row(_parse_json(line.lstrip("\ufeff").rstrip(), path, number), str(path), number)


def _read_json(path: Path) -> Iterator[Row]:
    lines, head = _lines(path), ""
    while not head.strip() and (line := next(lines, None)):
        head += line
    if not head.strip() or head.strip().endswith("}"):  # datasets writes JSON lines as .json
        yield from _read_json_lines(path)
        return
    parts, size = [], 0
    for line in chain([head], lines):
        parts.append(line)
        if (size := size + len(line)) > MAX_ROW_CHARACTERS:
            raise _refusal(path, 1, _TOO_LONG, "write one JSON object per line")
    text = "".join(parts)
    if not isinstance(_parse_json(text, path, 1), list):
        raise _refusal(path, 1, "a JSON file must hold a list of rows, or one row per line")
    decoder, position = json.JSONDecoder(), text.index("[") + 1  # again, now with line numbers
    number = text.count("\n", 0, position) + 1
    while start := re.compile(r"[^\s,\]]").search(text, position):
        number += text.count("\n", position, start.start())
        row, position = decoder.raw_decode(text, start.start())
        yield Row(row, str(path), number)
        number += text.count("\n", start.start(), position)


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as broken:
        problem = f"this is not valid JSON: {broken.msg}, at column {broken.colno}"
        raise _refusal(path, first_line + broken.lineno - 1, problem) from None
    except RecursionError:
        raise _refusal(path, first_line, "this JSON is nested too deeply") from None


def _read_table(path: Path, delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    reader = csv.reader(_lines(path), delimiter=delimiter, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and not header:
                header = cells
                if len(cells) == 1 and (other := re.search("[;\t]", cells[0])):
                    problem = f"the cells are separated by {other[0]!r}, not by {delimiter!r}"
                    raise _refusal(path, line, problem, "use commas in .csv, and tabs in .tsv")
                if len({cell.strip().lower() for cell in cells if cell}) < sum(map(bool, cells)):
                    raise _refusal(path, line, "the header names a column twice")
            elif any(cells[len(header) :]) and header:
                problem = f"this row has {len(cells)} cells, and the header {len(header)}"
                hint = f"quote cells that hold {delimiter!r}; the first row must be the header"
                raise _refusal(path, line, f"{problem}: {header}", hint)
            elif any(map(str.strip, cells)):
                yield Row(
                    dict(zip(header, cells + [""] * len(header), strict=False)), str(path), line
                )
            line = reader.line_num + 1
    except csv.Error as broken:
        raise _refusal(path, line, f"this row is broken: {broken}", "check its quotes") from None


def _read_with_datasets(path: Path, builder: str) -> Iterator[Row]:
    files = glob.escape(str(path))
    stream = datasets.load_dataset(builder, data_files=files, split="train", streaming=True)
    return _numbered(stream, str(path))


def _numbered(dataset: Any, name: str) -> Iterator[Row]:
    return (Row(columns, name, number) for number, columns in enumerate(dataset, start=1))


_READERS: dict[str, Callable[[Path], Iterator[Row]]] = {
    **dict.fromkeys(["txt", "text", "md"], _read_text),
    **dict.fromkeys(["jsonl", "ndjson"], _read_json_lines),
    "json": _read_json,
    "csv": partial(_read_table, delimiter=","),
    "tsv": partial(_read_table, delimiter="\t"),
    "parquet": partial(_read_with_datasets, builder="parquet"),
    "arrow": partial(_read_with_datasets, builder="arrow"),
}
