"""The fields of a row that say which tokens to train on. Each is obeyed, or refused by its name.

The loss mask of text is made in `tokenize.py`, and that of a chat from `chat/masks.py`'s spans.
"""

import re
from functools import lru_cache
from typing import Any

from launcher.data.rows import IGNORED_LABEL, Row, Tokens, as_written, from_json

# Each of these leaves its row or turn untrained when it has the value that is given here.
_SWITCHES = {
    **dict.fromkeys(["weight", "loss_weight", "sample_weight", "loss", "loss_mask"], False),
    **dict.fromkeys(["train", "training", "trainable", "is_train"], False),
    **dict.fromkeys(["has_loss", "compute_loss"], False),
    **dict.fromkeys(["masked", "ignore", "skip", "exclude"], True),
}
_ABOUT_THE_LOSS = re.compile(r"mask(s|ed)?|weights?|loss|train(ed|ing|able)?|learn|ignored?")
_NAMES_WHAT_IS_TRAINED = re.compile(r"mask|train_(on|detail).*|.*_to_train")
# Any other weight, such as `molecular_weight`, is a fact about the row's subject.
_A_FACTOR_OF_THE_LOSS = re.compile(
    r"((sample|example|row|turn|message|token|label|class|loss|train(ing)?|importance|data)_)?weights?"
    r"|.*masks?"
)
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}
_RENAME = "if it means something else, rename it or take it out"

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


def take_switches(row: Row, fields: dict[str, Any], *, of_a_turn: bool = False) -> dict[str, bool]:
    """Takes the switches out of a row's or a turn's `fields`, each with whether it says to train.

    Any other field that seems to speak of the loss is refused. A row, unlike a turn, may
    hold a score or a remark under a switch's name, such as `loss: 2.3`.
    """
    switches = {}
    for name in [each for each in fields if _is_about_the_loss(each)]:
        value = fields[name]
        truth = truth_of(value)
        if not as_written(value).strip() or value == []:
            continue
        is_a_score = name == "loss" and not of_a_turn and as_written(value).lower() not in _TRUTHS
        if name in _SWITCHES and truth is not None and not is_a_score:
            switches[name] = truth != _SWITCHES[name]
            del fields[name]
        elif _could_steer(name, value) or (of_a_turn and name in _SWITCHES):
            owner = "a turn" if of_a_turn else "this row"
            problem = f"{owner} has {name}: {as_written(value)[:60]}, which is not supported"
            raise row.refusal(problem, f"use weight: 1 to train it, or 0 not to; {_RENAME}")
    return switches


def read_tokens(row: Row, columns: dict[str, Any], vocabulary: int) -> Tokens:
    """Reads a row that is tokenized already, and takes the columns it uses out of `columns`."""
    ids = from_json(row, columns.pop("input_ids"), "input_ids")
    if not (isinstance(ids, list) and all(isinstance(i, int) and 0 <= i < vocabulary for i in ids)):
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
            problem = f"{name} must hold only 0 and 1"
            raise row.refusal(problem, _UNPACK if numbers_documents else None)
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


def truth_of(value: Any) -> bool | None:
    """Returns True for 1 and False for 0, also as a table writes them, and otherwise None."""
    if isinstance(value, str) and value.strip().lower() in _TRUTHS:
        return _TRUTHS[value.strip().lower()]
    number = number_of(value)
    return bool(number) if number in (0, 1) else None


def number_of(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


@lru_cache(maxsize=1024)
def _is_about_the_loss(name: str) -> bool:
    return name in _SWITCHES or any(map(_ABOUT_THE_LOSS.fullmatch, re.split(r"[\W_]+", name)))


def _could_steer(name: str, value: Any) -> bool:
    """Whether the value is a flag, a weight or a list of spans, and not a score or a remark."""
    if _NAMES_WHAT_IS_TRAINED.fullmatch(name) or as_written(value).strip().lower() in _TRUTHS:
        return True
    if isinstance(value, str) and re.match(r"\s*\[\s*([\d\[{]|true|false)", value, re.IGNORECASE):
        return True
    if isinstance(value, list):
        return not all(isinstance(each, str) for each in value)
    return bool(_A_FACTOR_OF_THE_LOSS.fullmatch(name)) and number_of(value) not in (None, 1)


def _check_the_rest(
    row: Row, columns: dict[str, Any], real: list[int], *, is_a_document: bool
) -> None:
    """Refuses any other column that would set some of the row's tokens apart from the others."""
    for name, stored in list(columns.items()):
        if is_a_document and _PROMPTS_END.fullmatch(name) and number_of(stored):
            hint = "mark the tokens to train with labels or loss_mask"
            raise row.refusal(f"{name} is not supported, so every token would be trained", hint)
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
            problem = "position_ids does not count up from 0, as one document's do"
            raise row.refusal(problem, _UNPACK)
    elif len(set(values)) > 1 or ("type" not in name and set(values) - {1}):
        hint = "labels and loss_mask say what to train; take other such columns out"
        raise row.refusal(f"{name} has a value for each token, and is not supported", hint)


def _numbers(row: Row, value: Any, name: str) -> list[float]:
    """Returns the value if it is a list of numbers, also one that a table keeps as text."""
    if isinstance(value, str) and re.fullmatch(r"\s*\[[\d\s,.-]*\]\s*", value):
        value = from_json(row, value, name)
    if isinstance(value, list) and all(isinstance(each, int | float) for each in value):
        return value
    return []
