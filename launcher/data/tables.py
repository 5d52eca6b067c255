"""CSV and TSV as rows. The header decides the delimiter, and what stands above it is a title."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from launcher.data.lines import MAX_ROW_CHARACTERS, Lines
from launcher.data.rows import ColumnSets, Row, matched_columns, refusal_at

_DELIMITERS = ",;\t|"
_LINES_SEARCHED = 32  # for the header
_EXCELS_DELIMITER = re.compile(r'\ufeff?"?sep=(.)"?[,;\s]*', re.IGNORECASE)
_QUOTING = "put a cell that has quotes in quotes, and double its own; or save the data as JSONL"


def read_table(path: Path, trainable: ColumnSets, usual: str) -> Iterator[Row]:
    """`usual` is the delimiter that the file's name stands for."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = Lines(path)
    rest = iter(lines)
    head = list(islice(rest, _LINES_SEARCHED))
    above, delimiter = _find_header(head, trainable, usual)
    titles = [_names(_cells(line, delimiter)) for line in head[:above]]
    width = len(_names(_cells("".join(head[above : above + 1]), delimiter)))
    if sum(len(title) == width > 1 for title in titles) > 1:
        problem = "this line looks like the header, but the lines above it look like a table too"
        raise refusal_at(path, above + 1, problem, "keep one table in a file, header first")
    for number, (text, title) in enumerate(zip(head, titles, strict=False), start=1):
        if title and not _EXCELS_DELIMITER.fullmatch(text):
            yield lines.row({}, number, passed_over="a title above the header")

    # A header such as "a, b" shows that the space after a delimiter is no content.
    later_names = _unpadded(_cells("".join(head[above : above + 1]), delimiter))[1:]
    is_spaced = bool(later_names) and all(name.startswith(" ") for name in later_names)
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
    """The number of lines above the header, and the delimiter."""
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
        names, *later = tables[delimiter][index:]
        widths = {len(each) for each in later[:2] if each}
        if len(names) > 1 and widths <= {len(names)} and (widths or index == start):
            return index, delimiter
    return start, delimiters[0]


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter), [])


def _names(cells: list[str]) -> list[str]:
    """Cells as they compare with a header, without the empty ones that pad a row's end."""
    names = [cell.strip().lstrip("\ufeff").strip('"').lower() for cell in cells]
    return names[: len(_unpadded(cells))]


def _unpadded(cells: list[str]) -> list[str]:
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return cells[:width]


def _checked_header(cells: list[str], path: Path, line: int) -> list[str]:
    named = list(filter(None, _names(cells)))
    if len(set(named)) < len(named):
        raise refusal_at(path, line, "the header names a column twice")
    return [cell.strip().lstrip("\ufeff").strip('"') for cell in _unpadded(cells)]


def _columns(header: list[str], cells: list[str]) -> dict[str, str]:
    """A column without a name gets its number, unless it only counts the rows, as pandas' does."""
    columns = {}
    for number, (name, cell) in enumerate(zip(header, cells + [""] * len(header), strict=False), 1):
        if name or not cell.strip().isdigit():
            columns[name or f"column {number}"] = cell
    return columns


def _may_be_several_rows(cells: list[str], header: list[str]) -> bool:
    """Many programs write TSV without quoting, so that a quote in it is only text."""
    lines = "\t".join(cells).split("\n")
    return (
        sum(line.count("\t") >= len(header) - 1 >= line.rstrip("\t").count("\t") for line in lines)
        > 1
    )
