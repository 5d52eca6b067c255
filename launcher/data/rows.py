"""A row as it was read, its shape (which columns it is trained on), and the sample it becomes."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from launcher.config.recipe import TokenOptions
from launcher.diagnostics import LauncherError, Origin, Source, did_you_mean

IGNORED_LABEL = -100
TokenRow = tuple[np.ndarray, np.ndarray]  # ids and labels
ColumnSets = Sequence[tuple[str, ...]]  # the columns of each shape that a row may have
_PREFERENCES = ("chosen", "rejected")

# Stanford Alpaca's prompt. Models that were tuned on it expect it to the letter.
_ALPACA_OPENING = (
    "Below is an instruction that describes a task{}. "
    "Write a response that appropriately completes the request."
)
_ALPACA_INPUT = ", paired with an input that provides further context"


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
        """Refuses half of a surrogate pair, which JSON can escape and no tokenizer takes."""
        if not text.isascii() and (half := re.search("[\ud800-\udfff]", text)):
            raise self.refusal(f"{half[0]!a} is half of a character")
        return text


def place(file: object, line: int) -> Origin:
    return Origin(Source.COMMAND_LINE, str(file), line)


def refusal_at(
    file: object, line: int, problem: str, hint: str | None = None, code: str = "bad-row"
) -> LauncherError:
    return LauncherError.of(code, problem, place(file, line), hint=hint)


def preference_refusal(row: Row, problem: str) -> LauncherError:
    hint = (
        "train on preferences with your own script, under `launcher run`; "
        "if the column means something else, rename it"
    )
    return row.refusal(problem, hint, "preference-data")


class _WrittenNumber(float):
    """A number that prints as its file wrote it, such as 1.10 or 1e3."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.text,)


def _number(text: str) -> float:
    number = float(text)
    return number if repr(number) == text else _WrittenNumber(text)


JSON = json.JSONDecoder(parse_float=_number, parse_constant=_number)


def as_written(value: Any) -> str:
    """Returns text as it is, a number or a truth value as JSON writes it, and None as empty."""
    if value is None or value != value:
        return ""
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    return text.replace("\r\n", "\n")


def from_json(row: Row, value: Any, what: str) -> Any:
    """Returns a list or an object, which tables and many datasets keep as JSON text."""
    if not isinstance(value, str):
        return [] if value is None else value
    try:
        return JSON.decode(value) if value.strip() else []
    except (ValueError, RecursionError):
        raise row.refusal(f"{what} is text that is not valid JSON: {value[:60]}") from None


def matched_columns(names: Iterable[str], trainable: ColumnSets) -> int:
    """Returns the size of the largest column set that is all among `names`, or else 0."""
    found = {name.strip().lower() for name in names}
    return max((len(each) for each in trainable if found.issuperset(each)), default=0)


def fields_of(mapping: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields under lower-case names, with None for NaN, pandas' missing value."""
    return {key.strip().lower(): None if each != each else each for key, each in mapping.items()}


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value.strip():
        yield value.strip()
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from texts_in(each)


class Shape(NamedTuple):
    kind: Literal["tokens", "chat", "pair", "text"]
    columns: tuple[str, ...]
    options: tuple[str, ...] = ()  # that named its columns
    has_history: bool = False  # anywhere in the source, so that all its rows are written alike


# The first whose columns a file's first row has.
_SHAPES = (
    Shape("tokens", ("input_ids",)),
    Shape("chat", ("messages",)),
    Shape("chat", ("conversations",)),
    Shape("pair", ("prompt", "completion")),
    ALPACA := Shape("pair", ("instruction", "output")),
    Shape("text", ("text",)),
    Shape("chat", ("conversation",)),
    _DOLLY := Shape("pair", ("instruction", "response")),
)


def column_sets(options: TokenOptions) -> ColumnSets:
    """Returns the columns that make a row, or that get it refused for the right cause."""
    named = _named_shape(options)
    shapes = [named, *_SHAPES] if named else _SHAPES
    return [*(each.columns for each in shapes), _PREFERENCES]


def with_shapes(
    rows: Iterator[Row], again: Iterator[Row], options: TokenOptions
) -> Iterator[tuple[Shape, Row]]:
    """Yields each row with its file's shape. `again` is read if that depends on all rows."""
    has_history = cache(lambda: any(map(_has_history, again)))
    file, shape = None, ALPACA
    for row in rows:
        if row.file != file:
            file, shape = row.file, _shape(row, options)
            is_alpaca = shape.columns == ALPACA.columns or shape is _DOLLY
            if is_alpaca and options.prompt_format == "auto":
                shape = shape._replace(has_history=has_history())
        yield shape, row


def columns_of(row: Row, shape: Shape) -> dict[str, Any]:
    columns = _columns(row)
    for name in shape.columns:
        if name not in columns:
            problem = f"the column {name} is missing; the columns are {', '.join(row.columns)}"
            raise row.refusal(problem, did_you_mean(name, row.columns))
    return columns


def _shape(row: Row, options: TokenOptions) -> Shape:
    """Returns a file's shape. One without the named columns may be another part of a mixture."""
    columns, named = _columns(row), _named_shape(options)
    usual = next((each for each in _SHAPES if columns.keys() >= set(each.columns)), None)
    if named and (usual is None or columns.keys() & set(named.columns)):
        return named
    if usual:
        return usual
    if columns.keys() >= set(_PREFERENCES):
        raise preference_refusal(row, "chosen and rejected make this preference data")
    problem = f"there is no column to train on; the columns are {', '.join(row.columns)}"
    hint = "pass --text_column, or --prompt_column and --completion_column; a table needs a header"
    raise row.refusal(problem, hint)


def _named_shape(options: TokenOptions) -> Shape | None:
    if options.prompt_column or options.completion_column:
        names = (options.prompt_column or "prompt", options.completion_column or "completion")
        columns = tuple(name.strip().lower() for name in names)
        return Shape("pair", columns, ("prompt_column", "completion_column"))
    if options.text_column:
        return Shape("text", (options.text_column.strip().lower(),), ("text_column",))
    return None


def _columns(row: Row) -> dict[str, Any]:
    if not isinstance(row.columns, dict):
        raise row.refusal("a row must be a JSON object", 'such as {"text": "..."}')
    return fields_of(row.columns)


def _has_history(row: Row) -> bool:
    columns = _columns(row)
    return any(text != "[]" for text in texts_in([columns.get("system"), columns.get("history")]))


class Span(NamedTuple):
    """The characters of an `Example` that carry loss."""

    start: int
    end: int
    last: int | None = None  # the token that it must end in
    then: int | None = None  # a stop token to teach after it, whatever the text goes on with


@dataclass(frozen=True)
class PlainText:
    """A document, or a piece of one, whose tokens run on into blocks."""

    text: str
    starts_document: bool
    ends_document: bool


@dataclass(frozen=True)
class Example:
    """A text that stays one row, with the spans of it that are trained on."""

    text: str
    trained: list[Span]
    is_templated: bool = False  # a template brings its own start and end tokens


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    trained: list[bool]
    is_a_document: bool = False  # nothing says what to train, so it may go on in another row


Sample = PlainText | Example | Tokens


@dataclass(frozen=True)
class Pair:
    prompt: str
    completion: str
    input: str = ""
    system: str = ""
    history: list[tuple[str, str]] = field(default_factory=list)

    @property
    def request(self) -> str:
        return "\n\n".join(filter(None, [self.prompt, self.input]))


def plain_prompt(pair: Pair, end: str, *, gap: str) -> Example:
    """Writes the pair as it is, with `gap` after each prompt and `end` after earlier replies."""
    asked = [*pair.history, (pair.request, pair.completion)]
    opening = f"{pair.system}\n\n" if pair.system else ""
    return _joined(opening, [(prompt and prompt + gap, reply) for prompt, reply in asked], end)


def alpaca_prompt(pair: Pair, end: str) -> Example:
    opening = pair.system or _ALPACA_OPENING.format(_ALPACA_INPUT if pair.input else "")
    last = pair.prompt + (f"\n\n### Input:\n{pair.input}" if pair.input else "")
    asked = [*pair.history, (last, pair.completion)]
    turns = [(f"\n\n### Instruction:\n{ask}\n\n### Response:\n", reply) for ask, reply in asked]
    return _joined(opening, turns, end)


def _joined(text: str, turns: list[tuple[str, str]], end: str) -> Example:
    spans = []
    for number, (prompt, reply) in enumerate(turns, start=1):
        if reply.rstrip().endswith(end):
            reply = reply.rstrip().removesuffix(end)
        start = len(text) + len(prompt)
        text += prompt + reply + (end if number < len(turns) else "")
        if reply.strip():
            spans.append(Span(start, len(text)))
    return Example(text, spans)
