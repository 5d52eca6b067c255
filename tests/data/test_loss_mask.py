"""Fields that say what to train: each is obeyed, or refused by its name."""

import pytest
from audits import jsonl, marked, remarks, turns

from launcher.data.mask_fields import LOSS_MASKS
from launcher.diagnostics import LauncherError

IDS = {"input_ids": [1, 2, 1, 0]}
PAIR = {"prompt": "a", "completion": "b"}
CHAT = turns(("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d"))
SHAPES = {"pair": PAIR, "chat": {"messages": CHAT}, "tokens": IDS, "text": {"text": "abcd" * 30}}


def chat_with(index, mark):
    return jsonl([{"messages": [t | mark if i == index else t for i, t in enumerate(CHAT)]}])


@pytest.mark.parametrize("name", LOSS_MASKS)
@pytest.mark.parametrize("mask", [[0, 0, 1, 1], [False, False, True, True], "[0.0, 0, 1.0, 1]"])
def test_a_mask_beside_tokens_is_obeyed(load, name, mask):
    data = load("a.jsonl", jsonl([IDS | {name: mask}]))
    assert marked(data) == ["<start><end>[<start><eos>]"] and not data.remarks


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, value) for name in ("labels", "loss_mask") for value in (None, [], "", [1])),
        ("labels", float("nan")),
        ("loss_mask", [0, 0.5, 1, 1]),
        ("attention_mask", [1, 1, 2, 2]),
        ("position_ids", [0, 1, 0, 1]),
        ("position_ids", "[5, 6, 7, 8]"),
        ("seq_lengths", [2, 2]),
        ("cu_seqlens", [0, 2, 4]),
        ("document_ids", [0, 0, 1, 1]),
        ("token_type_ids", [0, 0, 1, 1]),
        ("a_name_of_tomorrow", [0, 0, 0, 0]),
        ("loss_weights", [2, 2, 2, 2]),
        ("action_mask", [1, 1]),
        ("prompt_length", 2),
    ],
)
def test_any_other_column_that_sets_tokens_apart_is_refused(load, name, value):
    with pytest.raises(LauncherError, match=name) as refusal:
        load("a.jsonl", jsonl([IDS, IDS | {name: value}]))
    assert refusal.value.diagnostics[0].places[0].line == 2


def test_columns_that_set_no_token_apart_change_nothing(load):
    row = {
        "input_ids": [0, 1, 2, 0],
        "attention_mask": [0, 1, 1, 1],
        "position_ids": [1, 0, 1, 2],
        "seq_lengths": [3],
        "token_type_ids": [0, 0, 0, 0],
        "special_tokens_mask": [1, 0, 0, 1],
        "length": 3,
        "weight": 1.0,
        "loss": 0,
        "molecular_weight": 180.1,
        "is_train": True,
        "label": 1,
    }
    assert marked(data := load("a.jsonl", jsonl([row]))) == ["<start>[<end><eos>]"]
    assert not data.remarks
    named = load("b.jsonl", jsonl([row | {"text": "ab"}]), 3, text_column="text")
    assert marked(named) == ["a[b<eos>]"]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"Sample_Weight": "0.0"}, {"train": False}, {"skip": True}]
)
def test_a_row_that_is_switched_off_is_left_out_and_named(load, shape, mark):
    row, (name,) = SHAPES[shape], mark
    data = load("a.jsonl", jsonl([row | mark, row | {name: None}]), 100)
    assert marked(data) == marked(load("b.jsonl", jsonl([row]), 100))
    (said,) = remarks(data, "rows-skipped")
    assert f"1 row left out, as the column {name.lower()} says" in said


@pytest.mark.parametrize("shape", ["pair", "chat", "tokens"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("weight", 0.5),
        ("weight", -1),
        ("label", 0),
        ("label", "0.0"),
        ("label", -1),
        ("mask", "User"),
        ("use_for_training", False),
        ("train_on", "last"),
        ("loss_spans", [[0, 1]]),
    ],
)
def test_what_a_row_says_and_cannot_be_obeyed_is_refused(load, shape, name, value):
    with pytest.raises(LauncherError, match=f"{name}: "):
        load("a.jsonl", jsonl([SHAPES[shape] | {name: value}]))


def test_a_column_that_the_user_trains_on_is_no_switch(load):
    row = {"weight": 0, "label": False}
    data = load("a.jsonl", jsonl([row]), prompt_column="weight", completion_column="label")
    assert marked(data) == ["0[false<eos>]"]


@pytest.mark.parametrize(
    "mark", [{"label": False}, {"label": 0}, {"masked": True}, {"trainable": "no"}, {"has_loss": 0}]
)
def test_a_turn_that_is_switched_off_is_context(load, mark):
    (row,) = marked(data := load("a.jsonl", chat_with(1, mark)))
    assert "assistant\nb<end>" in row and row.count("[") == 1 and not data.remarks


@pytest.mark.parametrize(
    ("index", "mark", "name"),
    [
        (1, {"mask": True}, "mask"),  # some tools train such a turn, and others hide it
        (1, {"mask": 0}, "mask"),
        (1, {"loss": 0.5}, "loss"),
        (1, {"train_detail": [{"begin_offset": 0, "train": False}]}, "train_detail"),
        (1, {"content": [{"type": "text", "text": "b", "train": False}]}, "train"),
        (2, {"train": True}, "train"),
    ],
)
def test_what_a_turn_says_and_cannot_be_obeyed_is_refused(load, index, mark, name):
    with pytest.raises(LauncherError, match=f"has {name}"):
        load("a.jsonl", chat_with(index, mark))


def test_an_option_for_pairs_is_named_where_there_are_none(load):
    assert not load("a.jsonl", jsonl([PAIR]), completion_only_loss=True).remarks
    assert remarks(load("b.jsonl", chat_with(0, {}), completion_only_loss=True), "no-effect")
