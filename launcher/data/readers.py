"""Files as rows, each with its line.

datasets' text loaders cannot say on which line a broken row stands, so line formats go through
the standard library's readers.
"""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from launcher.data.columnar import read_arrow, read_parquet
from launcher.data.rows import Row, refusal_at
from launcher.diagnostics import LauncherError

MAX_ROW_CHARACTERS = 64 * 2**20  # also of a whole JSON array, which cannot be streamed
_TOO_LONG = f"a row or a JSON array may hold {MAX_ROW_CHARACTERS:,} characters"
_PIECE_CHARACTERS = 32_768
_QUOTING = "put a cell that has quotes in quotes, and double its own; or save the data as JSONL"

COMPRESSIONS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(pa.input_stream, compression="zstd"),
}


def format_of(path: Path) -> str:
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in COMPRESSIONS else name).suffix[1:]


def read_file(path: Path) -> Iterator[Row]:
    try:
        yield from READERS[format_of(path)](path)
    except (
        OSError,
        EOFError,
        ValueError,
        zlib.error,
        lzma.LZMAError,
        pa.ArrowException,
    ) as failure:
        raise LauncherError.of("bad-data", f"cannot read {path}: {failure}") from None


class _Lines:
    """Lines with Unix endings. One that is longer than `limit` comes in pieces."""

    def __init__(self, path: Path, limit: int = MAX_ROW_CHARACTERS) -> None:
        self._path, self._limit = path, limit
        self._done = 0.0

    def row(self, columns: Any, line: int, **details: bool) -> Row:
        return Row(columns, str(self._path), line, self._done, **details)

    def __iter__(self) -> Iterator[str]:
        path, number = self._path, 1
        with path.open("rb") as stored:
            size = path.stat().st_size
            unpacked = COMPRESSIONS.get(path.suffix.lower(), lambda file: file)(stored)
            text = io.TextIOWrapper(unpacked, encoding="utf-8-sig", errors="surrogateescape")
            for line in iter(partial(text.readline, self._limit), ""):
                if "\0" in line or (not line.isascii() and re.search("[\udc80-\udcff]", line)):
                    raise refusal_at(
                        path, number, "this is not UTF-8 text", "save the file as UTF-8"
                    )
                if len(line) == MAX_ROW_CHARACTERS:
                    raise refusal_at(path, number, _TOO_LONG, "write one JSON object per line")
                number += line.endswith("\n")
                self._done = stored.tell() / size if size else 0.0
                yield line


def _read_text(path: Path) -> Iterator[Row]:
    """One document, without its blank lines, in pieces."""
    lines, piece, is_first = _Lines(path, _PIECE_CHARACTERS), "", True
    for line in filter(str.strip, lines):
        if len(piece) >= _PIECE_CHARACTERS:
            yield lines.row({"text": piece}, 1, starts_document=is_first, ends_document=False)
            piece, is_first = "", False
        piece += line
    yield lines.row({"text": piece.removesuffix("\n")}, 1, starts_document=is_first)


def _read_json_lines(path: Path) -> Iterator[Row]:
    for number, line in enumerate(lines := _Lines(path), start=1):
        if not line.isspace():
            yield lines.row(_parse_json(line.lstrip("\ufeff").rstrip(), path, number), number)


def _read_json(path: Path) -> Iterator[Row]:
    lines, head = iter(_Lines(path)), ""
    while not head.strip() and (line := next(lines, None)):
        head += line
    if not head.strip() or head.strip().endswith("}"):  # datasets writes JSON lines as .json
        yield from _read_json_lines(path)
        return
    parts, size = [], 0
    for line in chain([head], lines):
        parts.append(line)
        if (size := size + len(line)) > MAX_ROW_CHARACTERS:
            raise refusal_at(path, 1, _TOO_LONG, "write one JSON object per line")
    text = "".join(parts)
    if not isinstance(_parse_json(text, path, 1), list):
        raise refusal_at(path, 1, "a JSON file must hold a list of rows, or one row per line")
    decoder, position = json.JSONDecoder(), text.index("[") + 1  # again, now with line numbers
    number = text.count("\n", 0, position) + 1
    while start := re.compile(r"[^\s,\]]").search(text, position):
        number += text.count("\n", position, start.start())
        row, position = decoder.raw_decode(text, start.start())
        yield Row(row, str(path), number, position / len(text))
        number += text.count("\n", start.start(), position)


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as broken:
        problem = f"this is not valid JSON: {broken.msg}, at column {broken.colno}"
        raise refusal_at(path, first_line + broken.lineno - 1, problem) from None
    except RecursionError:
        raise refusal_at(path, first_line, "this JSON is nested too deeply") from None


def _read_table(path: Path, delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    reader = csv.reader(lines := _Lines(path), delimiter=delimiter, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            if delimiter == "\t" and reader.line_num > line and _may_be_several_rows(cells, header):
                problem = f"a quote opens here, and takes in the rows up to line {reader.line_num}"
                raise refusal_at(path, line, problem, _QUOTING)
            if any(map(str.strip, cells)) and not header:
                header = _checked_header(cells, path, line, delimiter)
            elif any(cells[len(header) :]) and header:
                problem = f"this row has {len(cells)} cells, and the header {len(header)}"
                hint = f"quote cells that hold {delimiter!r}; the first row must be the header"
                raise refusal_at(path, line, f"{problem}: {header}", hint)
            elif any(map(str.strip, cells)):
                yield lines.row(dict(zip(header, cells + [""] * len(header), strict=False)), line)
            line = reader.line_num + 1
    except csv.Error as broken:
        raise refusal_at(path, line, f"this row is broken: {broken}", _QUOTING) from None


def _checked_header(cells: list[str], path: Path, line: int, delimiter: str) -> list[str]:
    if len(cells) == 1 and (other := re.search("[;\t]", cells[0])):
        problem = f"the cells are separated by {other[0]!r}, not by {delimiter!r}"
        raise refusal_at(path, line, problem, "use commas in .csv, and tabs in .tsv")
    if len({cell.strip().lower() for cell in cells if cell}) < sum(map(bool, cells)):
        raise refusal_at(path, line, "the header names a column twice")
    return cells


def _may_be_several_rows(cells: list[str], header: list[str]) -> bool:
    """Many programs write TSV without quoting, so that a quote in it is only text."""
    lines = "\t".join(cells).split("\n")
    return sum(line.count("\t") == len(header) - 1 for line in lines) > 1


READERS: dict[str, Callable[[Path], Iterator[Row]]] = {
    **dict.fromkeys(["txt", "text", "md"], _read_text),
    **dict.fromkeys(["jsonl", "ndjson"], _read_json_lines),
    "json": _read_json,
    "csv": partial(_read_table, delimiter=","),
    "tsv": partial(_read_table, delimiter="\t"),
    "parquet": read_parquet,
    "arrow": read_arrow,
}
