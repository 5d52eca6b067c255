"""What a row says: plain text, a prompt and its completion, a chat, or ready tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from launcher.config.recipe import TokenOptions
from launcher.data.chat import ChatRenderer, Span
from launcher.data.sources import Row
from launcher.diagnostics import did_you_mean

IGNORED_LABEL = -100


@dataclass(frozen=True)
class Passage:
    """Text that runs on into blocks."""

    text: str
    ends_document: bool


@dataclass(frozen=True)
class Exchange:
    """Text that stays one row, with loss on `trained`."""

    text: str
    trained: list[Span]
    is_templated: bool = False  # a template brings its own start and end tokens


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    trained: list[bool]


Sample = Passage | Exchange | Tokens

# The first shape whose columns a source's first row has.
_SHAPES: tuple[tuple[str, ...], ...] = (
    ("input_ids",),
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("text",),
)


class SampleReader:
    def __init__(self, options: TokenOptions, tokenizer: Any, vocabulary: int) -> None:
        self._options, self._vocabulary = options, vocabulary
        self._chat = ChatRenderer(tokenizer)

    def read(self, rows: Iterator[Row]) -> Iterator[Sample]:
        source, shape = "", _SHAPES[-1]
        for row in rows:
            columns = _columns(row)
            if row.source != source:
                source, shape = row.source, self._shape(row, columns)
            _require(row, columns, shape)
            sample = self._sample(row, columns, shape)
            if self._options.chat_template and not getattr(sample, "is_templated", False):
                raise row.refusal("--chat_template has no effect: this row is not a chat")
            yield sample

    def _shape(self, row: Row, columns: dict[str, Any]) -> tuple[str, ...]:
        options = self._options
        if options.prompt_column or options.completion_column:
            names = (options.prompt_column or "prompt", options.completion_column or "completion")
            return tuple(name.strip().lower() for name in names)
        if options.text_column:
            return (options.text_column.strip().lower(),)
        if shape := next((each for each in _SHAPES if columns.keys() >= set(each)), None):
            return shape
        raise row.refusal(
            f"there is no column to train on; the columns are {', '.join(row.columns)}",
            "pass --text_column, or --prompt_column and --completion_column; "
            "a table's first row must be its header",
        )

    def _sample(self, row: Row, columns: dict[str, Any], shape: tuple[str, ...]) -> Sample:
        if len(shape) == 2:
            return self._exchange(row, columns, *shape)
        if self._options.text_column or shape == ("text",):
            return Passage(_text(row, columns, shape[0]), ends_document=not row.continued)
        if shape == ("input_ids",):
            return self._tokens(row, columns)
        text, trained = self._chat.render(row, columns[shape[0]] or [], tools=columns.get("tools"))
        return Exchange(text, trained, is_templated=True)

    def _exchange(self, row: Row, columns: dict[str, Any], asks: str, answers: str) -> Exchange:
        if isinstance(columns[asks], list) and isinstance(columns[answers], list):
            turns = columns[asks] + columns[answers]
            text, trained = self._chat.render(row, turns, train_from=len(columns[asks]))
            return Exchange(text, trained, is_templated=True)
        prompt, completion = _text(row, columns, asks), _text(row, columns, answers)
        if asks == "instruction":
            parts = [prompt, _text(row, columns, "input")]
            prompt = "".join(f"{part}\n\n" for part in parts if part)
        text = prompt + completion
        return Exchange(text, [(len(prompt), len(text))] if completion.strip() else [])

    def _tokens(self, row: Row, columns: dict[str, Any]) -> Tokens:
        ids = columns["input_ids"] or []
        if not (isinstance(ids, list) and all(self._is_token(each) for each in ids)):
            raise row.refusal(f"input_ids must be a list of numbers below {self._vocabulary}")
        labels, mask = columns.get("labels") or ids, columns.get("attention_mask") or [1] * len(ids)
        if not all(isinstance(each, list) and len(each) == len(ids) for each in (labels, mask)):
            raise row.refusal("labels and attention_mask must be lists as long as input_ids")
        kept = [
            (token, label) for token, label, real in zip(ids, labels, mask, strict=True) if real
        ]
        if any(label not in (token, IGNORED_LABEL) for token, label in kept):
            raise row.refusal("each label must be its own token or -100", "do not shift labels")
        return Tokens([token for token, _ in kept], [label == token for token, label in kept])

    def _is_token(self, value: Any) -> bool:
        return isinstance(value, int) and 0 <= value < self._vocabulary


def _columns(row: Row) -> dict[str, Any]:
    if not isinstance(row.columns, dict):
        raise row.refusal("a row must be a JSON object", 'such as {"text": "..."}')
    return {name.strip().lower(): value for name, value in row.columns.items()}


def _require(row: Row, columns: dict[str, Any], names: tuple[str, ...]) -> None:
    for name in names:
        if name not in columns:
            problem = f"the column {name} is missing; the columns are {', '.join(row.columns)}"
            raise row.refusal(problem, did_you_mean(name, row.columns))


def _text(row: Row, columns: dict[str, Any], name: str) -> str:
    value = columns.get(name)
    if isinstance(value, list | dict | bytes):
        raise row.refusal(f"{name} must be text, not a {type(value).__name__}")
    return row.checked("" if value is None else str(value)).replace("\r\n", "\n")
