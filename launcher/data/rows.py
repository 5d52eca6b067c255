"""A row as it was read, with its place."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from launcher.diagnostics import LauncherError, Origin, Source


class Row(NamedTuple):
    columns: Any
    file: str
    line: int  # or the row's number, in a format without lines
    done: float = 0.0  # the share of its file or source that has been read
    # A text file is one document, and comes in several rows.
    starts_document: bool = True
    ends_document: bool = True

    def refusal(
        self, problem: str, hint: str | None = None, code: str = "bad-row"
    ) -> LauncherError:
        return refusal_at(self.file, self.line, problem, hint, code)

    def checked(self, text: str) -> str:
        """JSON can escape half of a surrogate pair, which no tokenizer takes."""
        if not text.isascii() and (half := re.search("[\ud800-\udfff]", text)):
            raise self.refusal(f"{half[0]!a} is half of a character")
        return text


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


def is_no(value: Any) -> bool:
    """False, also as a table writes it."""
    return value is False or (isinstance(value, str) and value.strip().lower() == "false")


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value.strip():
        yield value.strip()
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from texts_in(each)
