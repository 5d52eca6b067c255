"""Data as people save it, and the rows that come of it."""

import csv
import gzip
import io
import json
import tracemalloc
from dataclasses import replace
from itertools import pairwise

import datasets
import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from resolving import recipe_of

from launcher.config.options import declared
from launcher.config.recipe import TokenOptions
from launcher.data.corpus import cache_key, load_corpus
from launcher.data.sources import find_data
from launcher.data.steps import DataOrder, Position, spread
from launcher.diagnostics import LauncherError

ROWS = [{"prompt": "2, 2?", "completion": ' "4"\nи всё'}, {"prompt": "NA", "completion": "007"}]
MARKED = ['2, 2?[ "4"\nи всё<eos>]', "NA[007<eos>]"]
CHAT = [
    ("system", "Be brief."),
    ("user", "a"),
    ("assistant", "a"),
    ("user", "And?"),
    ("assistant", "No."),
]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_csv(rows):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


@pytest.fixture
def load(tmp_path):
    def corpus_of(name, content=None, max_length=200, template=tiny.TEMPLATE, **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        recipe = recipe_of(**options, cache_dir=tmp_path / ".cache")
        return load_corpus(
            find_data(str(tmp_path / name)),
            recipe,
            tiny.tokenizer(template),
            max_length,
            261,
            recipe.cache_dir,
        )

    return corpus_of


def marked(corpus):
    """Each row as text, with its trained tokens in brackets."""
    tokenizer, rows = tiny.tokenizer(), []
    for ids, trained in corpus.read(range(len(corpus))):
        edges = [0, *np.flatnonzero(np.diff(trained)) + 1, len(ids)]
        spans = [(tokenizer.decode(ids[a:b].tolist()), trained[a]) for a, b in pairwise(edges)]
        rows.append("".join(f"[{text}]" if is_trained else text for text, is_trained in spans))
    return rows


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: f"\n \n{text}\n\n".encode(),
        lambda text: text.replace("prompt", "Prompt ").replace("completion", "COMPLETION").encode(),
    ],
    ids=["clean", "bom", "crlf", "blank-lines", "header-case"],
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", jsonl(ROWS)),
        ("a.json", jsonl(ROWS)),
        ("a.json", json.dumps(ROWS, indent=1)),
        ("a.CSV", as_csv(ROWS)),
    ],
    ids=["jsonl", "json-lines", "json", "csv"],
)
def test_files_as_people_save_them(load, name, text, save):
    assert (
        marked(load(name, save(text)))
        == marked(load(f"{name}.gz", gzip.compress(save(text))))
        == MARKED
    )


def test_parquet_saved_folders_folders_and_globs(load, tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet(tmp_path / "a[1].parquet")
    dataset.save_to_disk(tmp_path / "saved")
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "splits")
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/README.md").write_text("not data")
    for index, row in enumerate(ROWS):
        (tmp_path / f"parts/{index}.jsonl").write_text(jsonl([row]))
    for name in ["a[1].parquet", "saved", "splits", "parts", "parts/*.jsonl"]:
        assert marked(load(name)) == MARKED, name


def test_a_hub_name_goes_to_datasets_with_its_config(monkeypatch):
    splits = datasets.DatasetDict(
        train=datasets.Dataset.from_list(ROWS), test=datasets.Dataset.from_list(ROWS[:1])
    )
    monkeypatch.setattr(datasets, "load_dataset", lambda *key: {("org/name", "main"): splits}[key])
    assert [row.columns for row in find_data("org/name", "main").rows()] == ROWS
    assert [row.columns for row in find_data("org/name", "main", "eval").rows()] == ROWS[:1]


def test_text_is_cut_into_full_blocks_with_an_end_token_between_documents(load):
    documents = load(
        "a.jsonl", jsonl([{"text": "abc"}, {"text": " "}, {"text": None}, {"text": "defghi"}]), 5
    )
    assert (marked(documents), documents.unlabelled) == (["a[bc<eos>d]", "e[fghi]"], 2)
    assert marked(load("a.txt", "\ufeffab\r\n\r\ncd\r\n", 3)) == ["a[b\n]", "c[d<eos>]"]


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"instruction": "Add.", "input": "2 2", "output": 4}, {}, "Add.\n\n2 2\n\n[4<eos>]"),
        ({"instruction": "Hi.", "input": "", "output": "Yo"}, {}, "Hi.\n\n[Yo<eos>]"),
        ({"Q": "a", "A": "b"}, {"prompt_column": "q", "completion_column": "A"}, "a[b<eos>]"),
        (
            {"input_ids": [1, 2, 1, 0], "labels": [-100, -100, 1, 0]},
            {},
            "<start><end>[<start><eos>]",
        ),
    ],
)
def test_row_shapes(load, row, options, expected):
    assert marked(load("a.jsonl", jsonl([row]), **options)) == [expected]


REASONING = tiny.TEMPLATE.replace(
    "{{ m.content }}", "{% if loop.last and m.role == 'assistant' %}(hm){% endif %}{{ m.content }}"
)


@pytest.mark.parametrize("template", [tiny.TEMPLATE, REASONING], ids=["plain", "rewrites-history"])
def test_only_the_assistants_turns_and_their_end_tokens_carry_loss(load, template):
    messages = [{"role": role, "content": content} for role, content in CHAT]
    names = {"user": "human", "assistant": "gpt"}
    shared = [{"from": names.get(role, role), "value": content} for role, content in CHAT]
    expected = (
        "<start>system\nBe brief.<end>\n<start>user\na<end>\n<start>assistant\n[a<end>]\n"
        f"<start>user\nAnd?<end>\n<start>assistant\n[{'(hm)' * (template == REASONING)}No.<end>]\n"
    )
    assert marked(load("a.jsonl", jsonl([{"messages": messages}]), template=template)) == [expected]
    assert marked(load("b.jsonl", jsonl([{"conversations": shared}]), template=template)) == [
        expected
    ]
    with pytest.raises(LauncherError, match="--chat_template"):
        load("a.jsonl", template=None)


def test_cut_and_unlabelled_rows_are_counted(load):
    rows = [
        {"prompt": "a" * length, "completion": completion}
        for length, completion in [(2, "b"), (6, "bbbb"), (9, "b"), (2, "")]
    ]
    corpus = load("a.jsonl", jsonl(rows), 8)
    assert (len(corpus), corpus.cut, corpus.unlabelled) == (2, 2, 2)


@pytest.mark.parametrize(
    ("name", "content", "line", "words"),
    [
        ("a.jsonl", '{"question": "a", "answer": "b"}', 1, "question, answer"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b}\n', 3, "not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"txt": "b"}\n', 2, "text is missing"),
        ("a.jsonl", '{"text": "\\ud800"}', 1, "half of a character"),
        ("a.jsonl", '{"input_ids": [1, 999]}', 1, "below 261"),
        ("a.jsonl", '{"messages": [{"role": "bot", "content": "a"}]}', 1, "role bot"),
        ("a.json", '[\n{"text": "a"},\n{"text": ["b"]}\n]', 3, "must be text"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', 4, "3 cells"),
        ("a.csv", 'text\n"never closed\nb\n', 2, "broken"),
        ("a.csv", "prompt;completion\na;b\n", 1, "separated by ';'"),
        ("a.txt", "a\ncafé".encode("latin-1"), 2, "UTF-8"),
    ],
)
def test_a_broken_row_gives_its_file_and_line(load, name, content, line, words):
    with pytest.raises(LauncherError, match=words) as refusal:
        load(name, content)
    assert refusal.value.diagnostics[0].places[0].where == f"{name}:{line}"


def test_the_cache_is_used_until_the_file_changes(load, monkeypatch):
    first = load("a.jsonl", jsonl(ROWS))
    with monkeypatch.context() as patched:
        patched.delattr("launcher.data.sources.DataSource.rows")
        assert load("a.jsonl").digest == first.digest
    assert load("a.jsonl", jsonl(ROWS[::-1])).digest != first.digest


@pytest.mark.parametrize("key", declared(TokenOptions))
def test_every_option_of_the_tokens_keys_the_cache(tmp_path, key):
    (tmp_path / "a.txt").write_text("abc")
    source = find_data(str(tmp_path / "a.txt"))
    recipes = (recipe_of(), replace(recipe_of(), **{key: "another"}))
    assert len({cache_key(source, each, tiny.tokenizer(), 8, 261) for each in recipes}) == 2


def test_ten_times_the_data_takes_about_the_same_memory(load, tmp_path, monkeypatch):
    monkeypatch.setattr("launcher.data.corpus._BATCH_CHARACTERS", 2**15)
    peaks = []
    for lines in (8_000, 80_000):
        tiny.write_text(tmp_path / f"{lines}.txt", lines)
        tracemalloc.start()
        load(f"{lines}.txt", max_length=4096)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


@given(
    st.lists(st.integers(2, 99), min_size=1, max_size=40),
    st.integers(1, 4),
    st.integers(1, 4),
    st.booleans(),
)
def test_spreading_keeps_every_row_once(lengths, ranks, batch_size, by_tokens):
    shares = spread(
        np.arange(len(lengths)), np.array(lengths), ranks, batch_size, by_tokens=by_tokens
    )
    batches = [batch for share in shares for batch in share]
    assert sorted(row for batch in batches for row in batch) == list(range(len(lengths)))
    assert len({len(share) for share in shares}) == 1
    loads = [sum(lengths[row] for row in batch) for batch in batches]
    assert (
        max(loads) - min(loads) <= max(lengths)
        if by_tokens
        else max(map(len, batches)) <= batch_size
    )


@given(st.integers(1, 30), st.integers(1, 9), st.integers(1, 3))
def test_epochs_cover_every_row_and_any_position_continues_them(rows, global_batch, epochs):
    order = DataOrder(rows, global_batch, seed=1)
    last = order.last_step(epochs, Position())
    steps = [step for step, _ in zip(order.steps_from(Position()), range(last + 1), strict=False)]
    assert sorted(np.concatenate([chosen for chosen, _ in steps[:last]])) == sorted(
        list(range(rows)) * epochs
    )
    for (_, position), (following, _) in pairwise(steps):
        assert next(order.steps_from(position))[0].tolist() == following.tolist()
        assert order.last_step(epochs, position) == last
