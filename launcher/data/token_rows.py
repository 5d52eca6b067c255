"""Rows that are tokenized already, and the columns that say which of their tokens to train."""

import re
from typing import Any

from launcher.data.chat.turns import from_json
from launcher.data.corpus import IGNORED_LABEL
from launcher.data.loss_fields import number_of
from launcher.data.rows import Row
from launcher.data.spans import Tokens

# In each, 1 trains the token at its place. The first two are TRL's.
LOSS_MASKS = (
    "completion_mask",
    "assistant_masks",
    "assistant_mask",
    "loss_mask",
    "loss_masks",
    "label_mask",
    "labels_mask",
    "response_mask",
)
_OF_THE_TOKENIZER = ("special_tokens_mask", "word_ids")  # they say nothing of the loss
_BOUNDARIES = re.compile(r"(cu_)?(seq|sequence|doc|document)_?(lengths|lens)(_[qk])?")
_PROMPTS_END = re.compile(r"(prompt|prefix|source|response|completion)_(len|length|start|end)")
_UNPACK = "save each document as a row of its own; --packing packs rows and keeps them apart"


def read_tokens(row: Row, columns: dict[str, Any], vocabulary: int) -> Tokens:
    """Takes the columns that it uses out of `columns`."""
    ids = from_json(row, columns.pop("input_ids"), "input_ids")
    if not (isinstance(ids, list) and all(_is_token(each, vocabulary) for each in ids)):
        raise row.refusal(f"input_ids must be a list of numbers below {vocabulary}")

    def beside(name: str) -> list[Any]:
        values = from_json(row, columns.pop(name), name)
        if ids and values == []:
            hint = "fill it in, or take the column out to train on every token"
            raise row.refusal(f"{name} is empty, so it does not say what to train", hint)
        if not (isinstance(values, list) and len(values) == len(ids)):
            raise row.refusal(f"{name} must be a list as long as input_ids")
        if name != "labels" and not all(each in (0, 1) for each in values):
            numbers_documents = name == "attention_mask"
            raise row.refusal(
                f"{name} must hold only 0 and 1", _UNPACK if numbers_documents else None
            )
        return values

    is_a_document = columns.keys().isdisjoint(("labels", *LOSS_MASKS))
    real = beside("attention_mask") if columns.get("attention_mask") else [1] * len(ids)
    labels = beside("labels") if "labels" in columns else ids
    masks = [beside(name) for name in LOSS_MASKS if name in columns]
    kept = [
        (token, label if all(wanted) else IGNORED_LABEL)
        for token, label, is_real, *wanted in zip(ids, labels, real, *masks, strict=True)
        if is_real
    ]
    if any(label not in (token, IGNORED_LABEL) for token, label in kept):
        raise row.refusal("each label must be its own token or -100", "do not shift labels")
    _check_the_rest(row, columns, real, is_a_document=is_a_document)
    trained = [label == token for token, label in kept]
    return Tokens([token for token, _ in kept], trained, is_a_document)


def _is_token(value: Any, vocabulary: int) -> bool:
    return isinstance(value, int) and 0 <= value < vocabulary


def _check_the_rest(
    row: Row, columns: dict[str, Any], real: list[int], *, is_a_document: bool
) -> None:
    """Refuses any other column that would set some of the row's tokens apart from the others."""
    for name, stored in list(columns.items()):
        if is_a_document and _PROMPTS_END.fullmatch(name) and number_of(stored):
            hint = "mark the tokens to train with labels or loss_mask"
            raise row.refusal(f"{name} cannot be obeyed, so every token would be trained", hint)
        values = _numbers(row, stored, name)
        if not values:
            continue
        if _BOUNDARIES.fullmatch(name):
            if len(list(filter(None, values))) > 1:
                raise row.refusal(f"{name} says that this row packs several documents", _UNPACK)
        elif len(values) != len(real) and name != "position_ids":
            continue
        elif name not in _OF_THE_TOKENIZER:
            own = [value for value, is_real in zip(values, real, strict=False) if is_real]
            _check_per_token(row, name, own, sum(real))
        del columns[name]


def _check_per_token(row: Row, name: str, values: list[float], length: int) -> None:
    if name == "position_ids":
        if values != list(range(length)):
            raise row.refusal(
                "position_ids does not count up from 0, as one document's do", _UNPACK
            )
    elif len(set(values)) > 1 or ("type" not in name and set(values) - {1}):
        hint = "labels and loss_mask say what to train; take other such columns out"
        raise row.refusal(f"{name} has a value for each token, and cannot be obeyed", hint)


def _numbers(row: Row, value: Any, name: str) -> list[float]:
    """The value if it is a list of numbers, also one that a table keeps as text."""
    if isinstance(value, str) and re.fullmatch(r"\s*\[[\d\s,.-]*\]\s*", value):
        value = from_json(row, value, name)
    if isinstance(value, list) and all(isinstance(each, int | float) for each in value):
        return value
    return []
