"""A row as it was read, with its place."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from launcher.diagnostics import LauncherError, Origin, Source

ColumnSets = Sequence[tuple[str, ...]]  # the columns of each shape that a row may have


class Row(NamedTuple):
    columns: Any
    file: str
    line: int  # or the row's number, in a format without lines
    done: float = 0.0  # the share of its file or source that has been read
    # A text file is one document, and comes in several rows.
    starts_document: bool = True
    ends_document: bool = True
    passed_over: str = ""  # what stands here in place of a row, such as a title

    def refusal(
        self, problem: str, hint: str | None = None, code: str = "bad-row"
    ) -> LauncherError:
        return refusal_at(self.file, self.line, problem, hint, code)

    def checked(self, text: str) -> str:
        """JSON can escape half of a surrogate pair, which no tokenizer takes."""
        if not text.isascii() and (half := re.search("[\ud800-\udfff]", text)):
            raise self.refusal(f"{half[0]!a} is half of a character")
        return text


class _WrittenNumber(float):
    """A number that prints as its file wrote it, such as 1.10 or 1e3."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.text,)


def _number(text: str) -> float:
    number = float(text)
    return number if repr(number) == text else _WrittenNumber(text)


JSON = json.JSONDecoder(parse_float=_number, parse_constant=_number)


def as_written(value: Any) -> str:
    """Text as it is, and a number or a truth value as JSON writes it. No value gives no text."""
    if value is None or value != value:
        return ""
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    return text.replace("\r\n", "\n")


def matched_columns(names: Iterable[str], trainable: ColumnSets) -> int:
    """The most columns that a shape finds among `names`, or 0 if none finds all of its own."""
    found = {name.strip().lower() for name in names}
    return max((len(each) for each in trainable if found.issuperset(each)), default=0)


def place(file: object, line: int) -> Origin:
    return Origin(Source.COMMAND_LINE, str(file), line)


def refusal_at(
    file: object, line: int, problem: str, hint: str | None = None, code: str = "bad-row"
) -> LauncherError:
    return LauncherError.of(code, problem, place(file, line), hint=hint)


def fields_of(mapping: dict[str, Any]) -> dict[str, Any]:
    """Under names in lower case, and with None for NaN, which is how pandas says "no value"."""
    return {
        name.strip().lower(): None if value != value else value for name, value in mapping.items()
    }


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value.strip():
        yield value.strip()
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from texts_in(each)
