"""JSON as rows: one object a line, a list of objects, or an object that holds such a list.

What the file holds decides, since `.json` and `.jsonl` are both used for each of these.
"""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from launcher.data.lines import MAX_ROW_CHARACTERS, Lines, too_long
from launcher.data.rows import JSON, ColumnSets, Row, matched_columns, refusal_at, texts_in

_NEXT_VALUE = re.compile(r"[^\s\ufeff]")
_NEXT_MEMBER = re.compile(r"[^\s,:]")


class _Value(NamedTuple):
    """A parsed value, and where it starts."""

    parsed: Any
    text: str
    start: int
    line: int
    done: float


def read_json(path: Path, trainable: ColumnSets) -> Iterator[Row]:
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


def _key_of_the_rows(value: _Value, path: Path, trainable: ColumnSets) -> str | None:
    """The key under which a file's only object holds its rows, unless it is a row itself."""
    if not isinstance(value.parsed, dict):
        return None
    firsts = {
        key: each[0]
        for key, each in value.parsed.items()
        if isinstance(each, list) and each and isinstance(each[0], dict)
    }
    keys = [key for key, row in firsts.items() if matched_columns(row, trainable)]
    if matched_columns(value.parsed, trainable):
        # A chat's turns may have a column's name too, such as `text`.
        for key in keys:
            if not any(key.lower() in columns for columns in trainable):
                problem = f"this object may be one row, or hold its rows under {key}"
                raise refusal_at(path, value.line, problem, "save the rows alone, as a list")
        return None
    keys = keys or list(firsts)
    if len(keys) > 1:
        problem = f"this object holds several lists of rows: {', '.join(keys)}"
        raise refusal_at(path, value.line, problem, "save each in a file of its own")
    return keys[0] if keys else None


def _top_level(path: Path) -> Iterator[_Value]:
    """Streams a line at a time, unless the first value goes on past its line."""
    lines = Lines(path)
    numbered, is_first = enumerate(lines, start=1), True
    for number, line in numbered:
        if not line.lstrip("\ufeff").strip():
            continue
        if is_first and _is_unfinished(line):
            text = _joined(chain([line], (each for _, each in numbered)), path, number)
        else:
            text = line
        is_first = False
        yield from _values_in(text.rstrip(), path, number, lines.done)


def _is_unfinished(line: str) -> bool:
    """Whether nothing is wrong with the line's JSON but that it ends too soon."""
    text = line.lstrip("\ufeff").strip()
    try:
        JSON.decode(text)
    except json.JSONDecodeError as broken:
        return broken.pos >= len(text)
    except RecursionError:
        return False
    return False


def _joined(lines: Iterator[str], path: Path, first_line: int) -> str:
    parts, size = [], 0
    for line in lines:
        parts.append(line)
        if (size := size + len(line)) > MAX_ROW_CHARACTERS:
            raise too_long(path, first_line)
    return "".join(parts)


def _values_in(text: str, path: Path, first_line: int, done: float) -> Iterator[_Value]:
    line, counted, end = first_line, 0, 0
    while found := _NEXT_VALUE.search(text, end):
        start = found.start()
        line, counted = line + text.count("\n", counted, start), start
        try:
            parsed, end = JSON.raw_decode(text, start)
        except json.JSONDecodeError as broken:
            problem = f"this is not valid JSON: {broken.msg}, at column {broken.colno}"
            at_fault = first_line + broken.lineno - 1
            hint = f"it is in the value that begins on line {line}" if line < at_fault else None
            raise refusal_at(path, at_fault, problem, hint) from None
        except RecursionError:
            raise refusal_at(path, line, "this JSON is nested too deeply") from None
        yield _Value(parsed, text, start, line, done)


def _members(outer: _Value) -> Iterator[_Value]:
    """Parses a list's items, or an object's keys and values, again to find their lines."""
    text, line, counted, end = outer.text, outer.line, outer.start, outer.start + 1
    while (found := _NEXT_MEMBER.search(text, end)) and found[0] not in "]}":
        start = found.start()
        line, counted = line + text.count("\n", counted, start), start
        parsed, end = JSON.raw_decode(text, start)
        yield _Value(parsed, text, start, line, outer.done * end / len(text))
