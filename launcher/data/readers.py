"""Reads files as rows: text, JSON, CSV, Parquet and Arrow.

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
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pyzstd

from launcher.data.rows import JSON, ColumnSets, Row, matched_columns, refusal_at, texts_in
from launcher.diagnostics import LauncherError
from launcher.storage.remote import File, size_of

_MAX_ROW_CHARACTERS = 64 * 2**20  # also of a whole JSON array, which cannot be streamed
_ANY_WINDOW = {pyzstd.DParameter.windowLogMax: 31}

COMPRESSIONS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    # Some public corpora are packed with the largest window, which readers refuse by default.
    **dict.fromkeys([".zst", ".zstd"], partial(pyzstd.open, level_or_option=_ANY_WINDOW)),
}

TEXT_FORMATS = ("txt", "text", "md")

_READ_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    zlib.error,
    lzma.LZMAError,
    pyzstd.ZstdError,
    pa.ArrowException,
)
_BATCH_ROWS = 256
_PIECE_CHARACTERS = 32_768  # of a text file

_NEXT_VALUE = re.compile(r"[^\s\ufeff]")
_NEXT_MEMBER = re.compile(r"[^\s,:]")

_DELIMITERS = ",;\t|"
_LINES_SEARCHED = 32  # for the header
_EXCELS_DELIMITER = re.compile(r'\ufeff?"?sep=(.)"?[,;\s]*', re.IGNORECASE)
_QUOTING = "put a cell that has quotes in quotes, and double its own; or save the data as JSONL"


def format_of(path: File) -> str:
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in COMPRESSIONS else name).suffix[1:]


def read_file(path: File, trainable: ColumnSets, skip: int = 0) -> Iterator[Row]:
    """Yields a file's rows after the first `skip`, which only Parquet can pass without reading.

    `trainable` tells a header from a title, and a row from a wrapper.
    """
    try:
        if format_of(path) == "parquet":
            yield from _read_parquet(path, trainable, skip)
        else:
            yield from islice(READERS[format_of(path)](path, trainable), skip, None)
    except _READ_ERRORS as failure:
        raise LauncherError.of("bad-data", f"cannot read {path}: {failure}") from None


def read_dataset(dataset: Any, name: str) -> Iterator[Row]:
    """Reads a dataset in Arrow's form, so that no saved format applies and no picture decodes."""
    return _arrow_rows(dataset.with_format("arrow").iter(_BATCH_ROWS), name, len(dataset))


class _Lines:
    """A file's lines, with Unix endings. One that is longer than `limit` comes in pieces."""

    def __init__(self, path: File, limit: int = _MAX_ROW_CHARACTERS) -> None:
        self._path, self._limit = path, limit
        self.done = 0.0  # the share of the file that has been read

    def row(self, columns: Any, line: int, **details: Any) -> Row:
        return Row(columns, str(self._path), line, self.done, **details)

    def __iter__(self) -> Iterator[str]:
        path, number = self._path, 1
        with path.open("rb") as stored:
            size = size_of(path)
            unpacked = COMPRESSIONS.get(path.suffix.lower(), lambda file: file)(stored)
            text = io.TextIOWrapper(unpacked, encoding="utf-8-sig", errors="surrogateescape")
            for line in iter(partial(text.readline, self._limit), ""):
                if not line.isascii() and re.search("[\udc80-\udcff]", line):
                    raise refusal_at(path, number, "this is not UTF-8 text", "save it as UTF-8")
                if "\0" in line:
                    problem = "this line holds a NUL, as UTF-16 and binary files do"
                    raise refusal_at(path, number, problem, "save the file as UTF-8, without NULs")
                if len(line) == _MAX_ROW_CHARACTERS:
                    raise _too_long(path, number)
                number += line.endswith("\n")
                self.done = stored.tell() / size if size else 0.0
                yield line


def _too_long(path: File, line: int) -> LauncherError:
    problem = f"a row or a JSON array may hold {_MAX_ROW_CHARACTERS:,} characters"
    return refusal_at(path, line, problem, "write one JSON object per line")


def _read_text(path: File, _: ColumnSets) -> Iterator[Row]:
    """Yields the file as one document, in pieces and without its blank lines."""
    lines, piece, is_first = _Lines(path, _PIECE_CHARACTERS), "", True
    for line in filter(str.strip, lines):
        if len(piece) >= _PIECE_CHARACTERS:
            yield lines.row({"text": piece}, 1, starts_document=is_first, ends_document=False)
            piece, is_first = "", False
        piece += line
    yield lines.row({"text": piece.removesuffix("\n")}, 1, starts_document=is_first)


def _read_parquet(path: File, _: ColumnSets, skip: int = 0) -> Iterator[Row]:
    with path.open("rb") as stored:
        # With a buffer, a row group is read a page at a time and never whole.
        options = {"arrow_extensions_enabled": True, "buffer_size": 2**20, "pre_buffer": False}
        file = pyarrow.parquet.ParquetFile(stored, **options)
        groups = range(file.num_row_groups)
        ends = list(accumulate((file.metadata.row_group(n).num_rows for n in groups), initial=0))
        first = bisect_right(ends, skip) - 1
        # One group a call, or the reader would keep what it has read of all the earlier ones.
        batches = (b for n in groups[first:] for b in file.iter_batches(_BATCH_ROWS, [n]))
        rows = _arrow_rows(batches, str(path), ends[-1], before=ends[first])
        yield from islice(rows, skip - ends[first], None)


def _read_arrow(path: File, _: ColumnSets) -> Iterator[Row]:
    with path.open("rb") as stored:
        is_a_file = stored.read(6) == b"ARROW1"
        stored.seek(0)
        reader = (pa.ipc.open_file if is_a_file else pa.ipc.open_stream)(stored)
        whole = map(reader.get_batch, range(reader.num_record_batches)) if is_a_file else reader
        batches = (b.slice(at, _BATCH_ROWS) for b in whole for at in range(0, len(b), _BATCH_ROWS))
        for row in _arrow_rows(batches, str(path), total=1):
            yield row._replace(done=stored.tell() / size_of(path))


def _arrow_rows(batches: Iterable[Any], name: str, total: int, before: int = 0) -> Iterator[Row]:
    number = before
    for batch in batches:
        kinds = {field.name: field.type for field in batch.schema}
        for columns in batch.to_pylist():
            number += 1
            plain = {key: _from_arrow(value, kinds[key]) for key, value in columns.items()}
            yield Row(plain, name, number, number / total)


def _from_arrow(value: Any, kind: Any) -> Any:
    if isinstance(value, str):
        return JSON.decode(value) if isinstance(kind, pa.JsonType) else value
    if isinstance(value, float) and kind == pa.float32():  # else 1.1 has 16 digits
        return float(str(np.float32(value)))
    if isinstance(value, dict) and isinstance(kind, pa.StructType):
        # Arrow gives each object the keys of all the others, with null for those that it lacked.
        return {k: _from_arrow(v, kind.field(k).type) for k, v in value.items() if v is not None}
    if isinstance(value, list) and isinstance(kind, pa.MapType):
        return {str(key): _from_arrow(each, kind.item_type) for key, each in value}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [_from_arrow(each, getattr(kind, "value_type", None)) for each in value]
    return value


class _JsonValue(NamedTuple):
    """A parsed JSON value, and where in its text and its file it starts."""

    parsed: Any
    text: str
    start: int
    line: int
    done: float


def _read_json(path: File, trainable: ColumnSets) -> Iterator[Row]:
    """Reads rows by what the file holds, since `.json` and `.jsonl` are used for every form."""
    values = _top_level(path)
    first = list(islice(values, 2))
    if len(first) == 1 and (key := _key_of_the_rows(first[0], path, trainable)) is not None:
        wrapper = first[0]
        for other, value in wrapper.parsed.items():
            if other != key and any(texts_in(value)):
                yield Row({}, str(path), wrapper.line, passed_over=f"the key {other}")
        members = _members(wrapper)  # a key, its value, the next key
        first = [each for name, each in zip(members, members, strict=True) if name.parsed == key]
    for value in chain(first, values):
        members = _members(value) if isinstance(value.parsed, list) else iter([value])
        for each in members:
            yield Row(each.parsed, str(path), each.line, each.done)


def _key_of_the_rows(value: _JsonValue, path: File, trainable: ColumnSets) -> str | None:
    """Returns the key under which a file's only object holds its rows, unless it is a row."""
    if not isinstance(value.parsed, dict):
        return None
    firsts = {
        key: each[0]
        for key, each in value.parsed.items()
        if isinstance(each, list) and each and isinstance(each[0], dict)
    }
    keys = [key for key, row in firsts.items() if matched_columns(row, trainable)]
    if matched_columns(value.parsed, trainable):
        # A chat's turns, and the parts of its system prompt, may have a column's name too: `text`.
        for key in keys:
            is_a_part = firsts[key].get("type") == "text"
            if not (is_a_part or any(key.lower() in columns for columns in trainable)):
                problem = f"this object may be one row, or hold its rows under {key}"
                raise refusal_at(path, value.line, problem, "save the rows alone, as a list")
        return None
    keys = keys or list(firsts)
    if len(keys) > 1:
        problem = f"this object holds several lists of rows: {', '.join(keys)}"
        raise refusal_at(path, value.line, problem, "save each in a file of its own")
    return keys[0] if keys else None


def _top_level(path: File) -> Iterator[_JsonValue]:
    """Yields a file's JSON values a line at a time, unless the first goes on past its line."""
    lines, may_go_on = _Lines(path), True
    rest = iter(lines)
    for first_line, text in enumerate(map(str.rstrip, rest), start=1):
        line, counted, end = first_line, 0, 0
        while found := _NEXT_VALUE.search(text, end):
            start = found.start()
            line, counted = line + text.count("\n", counted, start), start
            try:
                parsed, end = JSON.raw_decode(text, start)
            except json.JSONDecodeError as broken:
                if not (may_go_on and broken.pos >= len(text)):
                    raise _invalid_json(broken, path, first_line, line) from None
                text = _joined(chain([text, "\n"], rest), path, first_line).rstrip()
            except RecursionError:
                raise refusal_at(path, line, "this JSON is nested too deeply") from None
            else:
                yield _JsonValue(parsed, text, start, line, lines.done)
            may_go_on = False


def _invalid_json(broken: json.JSONDecodeError, path: File, first: int, own: int) -> LauncherError:
    """Returns the refusal. The parsed text began on line `first`, and the value on line `own`."""
    problem = f"this is not valid JSON: {broken.msg}, at column {broken.colno}"
    at_fault = first + broken.lineno - 1
    hint = f"it is in the value that begins on line {own}" if own < at_fault else None
    return refusal_at(path, at_fault, problem, hint)


def _joined(lines: Iterator[str], path: File, first_line: int) -> str:
    parts, size = [], 0
    for line in lines:
        parts.append(line)
        if (size := size + len(line)) > _MAX_ROW_CHARACTERS:
            raise _too_long(path, first_line)
    return "".join(parts)


def _members(outer: _JsonValue) -> Iterator[_JsonValue]:
    """Parses a list's items, or an object's keys and values, again to find their lines."""
    text, line, counted, end = outer.text, outer.line, outer.start, outer.start + 1
    while (found := _NEXT_MEMBER.search(text, end)) and found[0] not in "]}":
        start = found.start()
        line, counted = line + text.count("\n", counted, start), start
        parsed, end = JSON.raw_decode(text, start)
        yield _JsonValue(parsed, text, start, line, outer.done * end / len(text))


def _read_table(path: File, trainable: ColumnSets, usual: str) -> Iterator[Row]:
    """Reads CSV or TSV. `usual` is the delimiter that the file's name stands for."""
    csv.field_size_limit(_MAX_ROW_CHARACTERS)
    lines = _Lines(path)
    rest = iter(lines)
    head = list(islice(rest, _LINES_SEARCHED))
    above, delimiter = _find_header(head, trainable, usual)
    titles = [_names(_cells(line, delimiter)) for line in head[:above]]
    first_header = _unpadded(_cells("".join(head[above : above + 1]), delimiter))
    if sum(len(title) == len(first_header) > 1 for title in titles) > 1:
        problem = "this line looks like the header, but the lines above it look like a table too"
        raise refusal_at(path, above + 1, problem, "keep one table in a file, header first")
    for number, (text, title) in enumerate(zip(head, titles, strict=False), start=1):
        if title and not _EXCELS_DELIMITER.fullmatch(text):
            yield lines.row({}, number, passed_over="a title above the header")

    # A header such as "a, b" shows that the space after a delimiter is no content.
    is_spaced = len(first_header) > 1 and all(name.startswith(" ") for name in first_header[1:])
    reader = csv.reader(
        chain(head[above:], rest), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
    )
    header: list[str] = []
    line = above + 1
    try:
        for cells in reader:
            first, last = line, above + reader.line_num
            line, names = last + 1, _names(cells)
            if delimiter == "\t" and last > first and _may_be_several_rows(cells, header):
                problem = f"a quote opens here, and takes in the rows up to line {last}"
                raise refusal_at(path, first, problem, _QUOTING)
            if not names:
                continue
            if not header:
                header, known = _checked_header(cells, path, first), set(names)
            elif set(names) == known and len(names) == len(header):  # files joined end to end
                header = _checked_header(cells, path, first)
                yield lines.row({}, first, passed_over="a repeated header")
            elif names in titles:
                yield lines.row({}, first, passed_over="a title above the header")
            elif len(names) > len(header):
                problem = f"this row has {len(names)} cells, and the header {len(header)}"
                hint = f"put a cell that holds {delimiter!r} in quotes, and name every column"
                raise refusal_at(path, first, f"{problem}: {header}", hint)
            else:
                yield lines.row(_columns(header, cells), first)
    except csv.Error as broken:
        raise refusal_at(path, line, f"this row is broken: {broken}", _QUOTING) from None


def _find_header(head: list[str], trainable: ColumnSets, usual: str) -> tuple[int, str]:
    """Returns the number of lines above the header, and the delimiter."""
    start, delimiters = 0, list(dict.fromkeys(usual + _DELIMITERS))
    if head and (declared := _EXCELS_DELIMITER.fullmatch(head[0])):
        start, delimiters = 1, [declared[1]]
    tables = {each: [_names(_cells(line, each)) for line in head] for each in delimiters}
    places = [(index, each) for index in range(start, len(head)) for each in delimiters]
    for index, delimiter in places:
        names, earlier = tables[delimiter][index], tables[delimiter][start:index]
        matched = matched_columns(names, trainable)
        # A lone cell such as "text" may be a value, unless the lines above are too narrow for rows.
        is_widest = all(len(each) < max(len(names), 2) for each in earlier)
        if matched > 1 or (matched and is_widest):
            return index, delimiter
    # With no column to train on, the likeliest header lets the refusal list the right names.
    for index, delimiter in places:
        names, later = tables[delimiter][index], csv.reader(head[index + 1 :], delimiter=delimiter)
        widths = {len(_unpadded(cells)) for cells in islice(later, 2)} - {0}
        if len(names) > 1 and widths <= {len(names)} and (widths or index == start):
            return index, delimiter
    return start, delimiters[0]


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter), [])


def _names(cells: list[str]) -> list[str]:
    """Returns cells as they compare with a header, without the empty ones that pad a row."""
    names = [cell.strip().lstrip("\ufeff").strip('"').lower() for cell in cells]
    return names[: len(_unpadded(cells))]


def _unpadded(cells: list[str]) -> list[str]:
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return cells[:width]


def _checked_header(cells: list[str], path: File, line: int) -> list[str]:
    named = list(filter(None, _names(cells)))
    if len(set(named)) < len(named):
        raise refusal_at(path, line, "the header names a column twice")
    return [cell.strip().lstrip("\ufeff").strip('"') for cell in _unpadded(cells)]


def _columns(header: list[str], cells: list[str]) -> dict[str, str]:
    """Names the cells. A nameless column gets its number, unless it is pandas' row index."""
    columns = {}
    for number, (name, cell) in enumerate(zip(header, cells + [""] * len(header), strict=False), 1):
        if name or not cell.strip().isdigit():
            columns[name or f"column {number}"] = cell
    return columns


def _may_be_several_rows(cells: list[str], header: list[str]) -> bool:
    """Whether a quoted cell may be rows. Many programs write TSV in which a quote is only text."""
    lines, tabs = "\t".join(cells).split("\n"), len(header) - 1
    return sum(line.count("\t") >= tabs >= line.rstrip("\t").count("\t") for line in lines) > 1


READERS: dict[str, Callable[[File, ColumnSets], Iterator[Row]]] = {
    **dict.fromkeys(TEXT_FORMATS, _read_text),
    **dict.fromkeys(["jsonl", "ndjson", "json"], _read_json),
    "csv": partial(_read_table, usual=","),
    "tsv": partial(_read_table, usual="\t"),
    "parquet": _read_parquet,
    "arrow": _read_arrow,
}
