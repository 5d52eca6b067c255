"""Which columns of a file say what."""

from collections.abc import Iterator
from functools import cache
from typing import Any, Literal, NamedTuple

from launcher.config.recipe import TokenOptions
from launcher.data.rows import ColumnSets, Row, fields_of, texts_in
from launcher.diagnostics import LauncherError, did_you_mean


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
_PREFERENCES = ("chosen", "rejected")


def column_sets(options: TokenOptions) -> ColumnSets:
    """The columns that make a row, or that get it refused for the right cause."""
    named = _named_shape(options)
    shapes = [named, *_SHAPES] if named else _SHAPES
    return [*(each.columns for each in shapes), _PREFERENCES]


def with_shapes(
    rows: Iterator[Row], again: Iterator[Row], options: TokenOptions
) -> Iterator[tuple[Shape, Row]]:
    """`again` gives the same rows, and is read only if a shape depends on all of them."""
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


def preference_refusal(row: Row, problem: str) -> LauncherError:
    hint = (
        "train on preferences with your own script, under `launcher run`; "
        "if the column means something else, rename it"
    )
    return row.refusal(problem, hint, "preference-data")


def _shape(row: Row, options: TokenOptions) -> Shape:
    """A file with none of the columns that the user named may be another source of a mixture."""
    columns, named = _columns(row), _named_shape(options)
    usual = next((each for each in _SHAPES if columns.keys() >= set(each.columns)), None)
    if named and (usual is None or columns.keys() & set(named.columns)):
        return named
    if usual:
        return usual
    if columns.keys() >= set(_PREFERENCES):
        raise preference_refusal(row, "chosen and rejected make this preference data")
    raise row.refusal(
        f"there is no column to train on; the columns are {', '.join(row.columns)}",
        "pass --text_column, or --prompt_column and --completion_column; a table needs a header",
    )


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
