"""Fields that say what to train. Each is obeyed, or refused by its name."""

import re
from functools import lru_cache
from typing import Any

from launcher.data.rows import Row, as_written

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


def take_switches(row: Row, fields: dict[str, Any], *, of_a_turn: bool = False) -> dict[str, bool]:
    """Takes the switches out of a row's or a turn's `fields`, each with whether it says to train.

    Any other field that seems to speak of the loss is refused. A row, unlike a turn, may
    hold a score or a remark under a switch's name, such as `loss: 2.3`.
    """
    switches = {}
    for name in [each for each in fields if is_about_the_loss(each)]:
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
            problem = f"{owner} has {name}: {as_written(value)[:60]}, which cannot be obeyed"
            raise row.refusal(problem, f"use weight: 1 to train it, or 0 not to; {_RENAME}")
    return switches


def truth_of(value: Any) -> bool | None:
    """True for 1 and false for 0, also as a table writes them. None for any other value."""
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
def is_about_the_loss(name: str) -> bool:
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
