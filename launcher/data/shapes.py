"""Which columns of a file say what."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Literal, NamedTuple

from launcher.config.recipe import TokenOptions
from launcher.data.rows import Row, fields_of, is_no, texts_in
from launcher.diagnostics import did_you_mean

_PREFERENCES = "train on preferences with your own script, under `launcher run`"


class Shape(NamedTuple):
    kind: Literal["tokens", "chat", "pair", "text"]
    columns: tuple[str, ...]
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
)


def with_shapes(
    rows: Callable[[], Iterator[Row]], options: TokenOptions
) -> Iterator[tuple[Shape, Row]]:
    """`rows` starts at the source's first row each time that it is called."""
    has_history = cache(lambda: any(map(_has_history, rows())))
    file, shape = None, ALPACA
    for row in rows():
        if row.file != file:
            file, shape = row.file, _shape(row, options)
            if shape == ALPACA and options.prompt_format == "auto":
                shape = shape._replace(has_history=has_history())
        yield shape, row


def columns_of(row: Row, shape: Shape) -> dict[str, Any]:
    columns = _columns(row)
    for name in shape.columns:
        if name not in columns:
            problem = f"the column {name} is missing; the columns are {', '.join(row.columns)}"
            raise row.refusal(problem, did_you_mean(name, row.columns))
    if shape.kind != "text" and is_no(columns.get("label")):
        raise row.refusal("label: false marks a reply to avoid", _PREFERENCES, "preference-data")
    return columns


def _shape(row: Row, options: TokenOptions) -> Shape:
    if options.prompt_column or options.completion_column:
        names = (options.prompt_column or "prompt", options.completion_column or "completion")
        return Shape("pair", tuple(name.strip().lower() for name in names))
    if options.text_column:
        return Shape("text", (options.text_column.strip().lower(),))
    columns = _columns(row)
    if shape := next((each for each in _SHAPES if columns.keys() >= set(each.columns)), None):
        return shape
    if {"chosen", "rejected"} <= columns.keys():
        raise row.refusal(
            "chosen and rejected make this preference data", _PREFERENCES, "preference-data"
        )
    raise row.refusal(
        f"there is no column to train on; the columns are {', '.join(row.columns)}",
        "pass --text_column, or --prompt_column and --completion_column; "
        "a table's first row must be its header",
    )


def _columns(row: Row) -> dict[str, Any]:
    if not isinstance(row.columns, dict):
        raise row.refusal("a row must be a JSON object", 'such as {"text": "..."}')
    return fields_of(row.columns)


def _has_history(row: Row) -> bool:
    columns = _columns(row)
    return any(text != "[]" for text in texts_in([columns.get("system"), columns.get("history")]))
