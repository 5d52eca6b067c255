"""A row as text or as tokens, just before it is encoded."""

from dataclasses import dataclass
from typing import NamedTuple


class Span(NamedTuple):
    """Characters that carry loss."""

    start: int
    end: int
    last: int | None = None  # the token that it must end in
    then: int | None = None  # a stop token to teach after it, whatever the text goes on with


@dataclass(frozen=True)
class Passage:
    """Text that runs on into blocks."""

    text: str
    starts_document: bool
    ends_document: bool


@dataclass(frozen=True)
class Exchange:
    """Text that stays one row."""

    text: str
    trained: list[Span]
    is_templated: bool = False  # a template brings its own start and end tokens


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    trained: list[bool]
    is_a_document: bool = False  # nothing says what to train, so it may go on in another row


Sample = Passage | Exchange | Tokens
