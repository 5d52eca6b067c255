"""Data as people save it, and the rows that come of it."""

import bz2
import csv
import gzip
import io
import json
import lzma

import datasets
import pyarrow as pa
import pyarrow.parquet
import pytest
import tiny
from audits import jsonl, loaded, marked, remarks
from tokenizers import processors

from launcher.data.files import is_on_the_hub
from launcher.diagnostics import LauncherError

ROWS = [{"prompt": "2, 2?", "completion": ' "4"\nи всё'}, {"prompt": "NA", "completion": "007"}]
MARKED = ['2, 2?[ "4"\nи всё<eos>]', "NA[007<eos>]"]


def as_csv(rows):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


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


def test_text_is_cut_into_full_blocks_with_an_end_token_between_documents(load):
    documents = load(
        "a.jsonl", jsonl([{"text": "abc"}, {"text": " "}, {"text": None}, {"text": "defghi"}]), 5
    )
    assert marked(documents) == ["a[bc<eos>d]", "e[fghi]"]
    assert "2 rows left out" in remarks(documents, "rows-skipped")[0]
    assert "1 token left out" in remarks(documents, "text-left-over")[0]
    assert marked(load("a.txt", "\ufeffab\r\n\r\ncd\r\n", 3)) == ["a[b\n]", "c[d<eos>]"]


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"instruction": "Add.", "input": "2 2", "output": 4}, {}, "Add.\n\n2 2\n\n[4<eos>]"),
        ({"instruction": "Hi.", "input": "", "output": "Yo"}, {}, "Hi.\n\n[Yo<eos>]"),
        ({"prompt": "a", "completion": "b<eos>\n"}, {}, "a[b<eos>]"),
        ({"prompt": "ab", "completion": "c"}, {"assistant_only_loss": False}, "a[bc<eos>]"),
        (
            {"prompt": "a", "completion": "b"},
            {"prompt_format": "chat"},
            "<start>user\na<end>\n<start>assistant\n[b<end>]\n",
        ),
        (
            {"input_ids": [1, 2, 1, 0], "completion_mask": [0, 0, 0, 1]},
            {},
            "<start><end><start>[<eos>]",
        ),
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


def test_cut_and_unlabelled_rows_are_counted(load):
    rows = [
        {"prompt": "a" * length, "completion": completion}
        for length, completion in [(2, "b"), (6, "bbbb"), (9, "b"), (2, "")]
    ]
    data = load("a.jsonl", jsonl(rows), 8)
    findings = data.parts[0].findings
    assert (len(data.train), findings.count("rows-cut"), findings.count("rows-skipped")) == (
        2,
        2,
        2,
    )


@pytest.mark.parametrize(
    ("name", "content", "line", "words"),
    [
        ("a.jsonl", '{"question": "a", "answer": "b"}', 1, "question, answer"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b}\n', 3, "not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"txt": "b"}\n', 2, "text is missing"),
        ("a.jsonl", '{"text": "\\ud800"}', 1, "half of a character"),
        ("a.jsonl", '{"input_ids": [1, 999]}', 1, "below 259"),
        ("a.jsonl", '{"messages": [{"role": "bot", "content": "a"}]}', 1, "role bot"),
        ("a.json", '[\n{"text": "a"},\n{"text": ["b"]}\n]', 3, "must be text"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', 4, "3 cells"),
        ("a.csv", 'text\n"never closed\nb\n', 2, "broken"),
        ("a.tsv", 'prompt\tcompletion\n"Hi\ta\nb\tc\nd"\te\n', 2, "a quote opens here"),
        ("a.tsv", 'prompt\tcompletion\nx\ty\na\t"b\nc\td\ne\t5"\n', 3, "up to line 5"),
        ("a.tsv", 'text\n"a\nb\nc"\n', 2, "a quote opens here"),
        ("a.jsonl", '{"prompt": "a", "completion": "b", "label": false}', 1, "launcher run"),
        ("a.csv", "prompt,completion,label\na,b,TRUE\na,c,FALSE", 3, "launcher run"),
        ("a.jsonl", '{"prompt": "a", "chosen": "b", "rejected": "c"}', 1, "preference data"),
        (
            "a.jsonl",
            '{"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}',
            1,
            "weight: 0.5",
        ),
        (
            "a.csv",
            "prompt,completion\n[{'role': 'user'}],[{'role': 'assistant'}]",
            2,
            "not valid JSON",
        ),
        (
            "a.jsonl",
            '{"conversations": [{"from": "human", "value": "a"}], "chosen": 1, "rejected": 2}',
            1,
            "preference",
        ),
        ("a.csv", "My list\nquestion;answer\na;b\n", 3, "the columns are question, answer"),
        ("a.csv", 'answer,id\n"a\nb",1\nc,2\nd,3\n', 2, "the columns are answer, id"),
        ("a.txt", "a\nb\0\n", 2, "holds a NUL"),
        ("a.txt", "a\nb".encode("utf-16"), 1, "not UTF-8"),
        ("a.txt", "a\ncafé".encode("latin-1"), 2, "UTF-8"),
    ],
)
def test_a_broken_row_gives_its_file_and_line(load, name, content, line, words):
    with pytest.raises(LauncherError, match=words) as refusal:
        load(name, content)
    assert refusal.value.diagnostics[0].places[0].where == f"{name}:{line}"


def test_nan_is_no_value_and_other_text_is_named_once(load):
    rows = [*ROWS, {"prompt": "a", "completion": float("nan")}]
    data = load(
        "a.jsonl",
        jsonl(row | {"id": 7, "Note": "x", "meta": {"a": ["b"]}, "blank": ""} for row in rows),
    )
    assert marked(data) == MARKED and "1 row left out" in remarks(data, "rows-skipped")[0]
    assert [each.partition("not used: ")[2] for each in remarks(data, "unused-columns")] == [
        "meta, note"
    ]


def test_a_label_beside_plain_text_is_no_preference(load):
    assert marked(load("a.jsonl", jsonl([{"text": "ab", "label": False}]), 3)) == ["a[b<eos>]"]


def test_the_usual_alpaca_prompt(load):
    rows = [{"instruction": "Add.", "input": given, "output": "4"} for given in ("", "2 2")]
    bare, with_input = marked(load("a.jsonl", jsonl(rows), 999, prompt_format="alpaca"))
    assert bare.startswith("Below is an instruction that describes a task. Write a response")
    assert bare.endswith("request.\n\n### Instruction:\nAdd.\n\n### Response:\n[4<eos>]")
    assert "task, paired with an input that provides further context. Write" in with_input
    assert with_input.endswith("Add.\n\n### Input:\n2 2\n\n### Response:\n[4<eos>]")


@pytest.mark.parametrize("start", ["", "<start>"])
@pytest.mark.parametrize("end", ["", "<eos>", "<eos>\n"])
def test_a_start_or_an_end_is_not_doubled(load, start, end):
    tokenizer = tiny.tokenizer("{{ bos_token }}" + tiny.TEMPLATE, bos_token="<start>")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<start> $A", special_tokens=[("<start>", 1)]
    )
    chat = [{"role": "user", "content": f"{start}a"}, {"role": "assistant", "content": f"b{end}"}]
    for row, length, expected in [
        ({"text": f"{start}ab{end}"}, 4, "<start>[ab<eos>]"),
        ({"prompt": f"{start}a", "completion": f"b{end}"}, 99, "<start>a[b<eos>]"),
        ({"messages": chat}, 99, "<start><start>user\na<end>\n<start>assistant\n[b<end>]\n"),
    ]:
        assert (
            marked(load("a.jsonl", jsonl([row] * 2), length, tokenizer=tokenizer)) == [expected] * 2
        )


def test_every_shard_of_a_folder_is_read_and_the_rest_is_listed(load, tmp_path):
    (folder := tmp_path / "d").mkdir()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    packers = {"a.jsonl": bytes, "b.jsonl.zst": lambda b: pa.compress(b, "zstd", asbytes=True)}
    packers |= {"c.jsonl.xz": lzma.compress, "d.jsonl.bz2": bz2.compress, "linked/e.jsonl": bytes}
    (folder / "linked").symlink_to(elsewhere)
    (elsewhere / "loop").symlink_to(folder)
    for name, packed in packers.items():
        (folder / name).write_bytes(packed(jsonl([{"prompt": "?", "completion": name}]).encode()))
    for name in ("CHANGELOG.md", "notes.md", "LICENSE.txt", "f.jsonl.7z"):
        (folder / name).write_text("not data\n" * 99)
    data = load("d")
    assert marked(data) == [f"?[{name}<eos>]" for name in packers]
    assert ", ".join(packers) in remarks(data, "files-read")[0]
    passed = " ".join(remarks(data, "files-passed-over"))
    assert all(
        name in passed for name in ("CHANGELOG.md", "notes.md", "LICENSE.txt", "f.jsonl.7z", "loop")
    )
    (folder / "b.jsonl.zst").write_bytes((folder / "b.jsonl.zst").read_bytes()[:-5])
    with pytest.raises(LauncherError, match=r"cannot read .*b.jsonl.zst"):
        load("d")


def test_a_saved_format_and_an_unused_map_column(load, tmp_path):
    dataset = datasets.Dataset.from_dict({"input_ids": [[1, 2, 0]], "other": [1]})
    dataset.set_format("torch", columns=["other"])
    dataset.save_to_disk(tmp_path / "saved")
    assert marked(load("saved")) == ["<start>[<end><eos>]"]
    tags = pa.array([[("k", "v")], []], pa.map_(pa.string(), pa.string()))
    pa.parquet.write_table(
        pa.Table.from_pylist(ROWS).append_column("tags", tags), tmp_path / "a.parquet"
    )
    assert (
        marked(data := load("a.parquet")) == MARKED and "tags" in remarks(data, "unused-columns")[0]
    )


def test_evaluation_data_is_held_out_however_it_is_reached(tmp_path, monkeypatch):
    for name in ("d", "here"):
        (tmp_path / name).mkdir()
    for name, row in zip(("a", "b"), ROWS, strict=True):
        (tmp_path / f"d/{name}.jsonl").write_text(jsonl([row]))
    (tmp_path / "link.jsonl").symlink_to(tmp_path / "d/b.jsonl")
    monkeypatch.chdir(tmp_path / "here")
    for held_out in (tmp_path / "d/b.jsonl", "../link.jsonl", "../d/b*"):
        assert marked(loaded("../d", tmp_path / "cache", eval_data=held_out)) == MARKED[:1]
    both = loaded("../d/b.jsonl", tmp_path / "cache", eval_data=tmp_path / "link.jsonl")
    assert "both trained and evaluated on" in remarks(both, "trains-on-test")[0]


def test_named_columns_apply_to_the_sources_that_have_them(load, tmp_path):
    files = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    for path, row in zip(files, ({"q": "a", "r": "b", "label": 1}, ROWS[1]), strict=True):
        path.write_text(jsonl([row] * 2))
    data = loaded(files, tmp_path / ".cache", prompt_column="q", completion_column="r")
    assert marked(data)[::2] == ["a[b<eos>]", MARKED[1]]
    with pytest.raises(LauncherError, match="text_column has no effect"):
        load("b.jsonl", text_column="txt")
    with pytest.raises(LauncherError, match="share rows"):
        loaded(files[1:] * 2, tmp_path / ".cache", eval_fraction=0.5)


def test_a_file_that_may_be_test_data_is_named(load, tmp_path):
    (tmp_path / "d").mkdir()
    for name in ("d/a.jsonl", "d/test_api.jsonl"):
        (tmp_path / name).write_text(jsonl(ROWS))
    assert marked(data := load("d")) == MARKED * 2
    assert "test_api.jsonl is part of the training data" in remarks(data, "trains-on-test")[0]


def test_a_neighbours_spelling_is_a_hint_and_decides_nothing(tmp_path, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("offline")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "load_dataset", offline)
    on_the_hub = {"chats": True, "org/chats-v1.5": True, "chats.jsnl": False, "org/a.csv": False}
    assert {name: is_on_the_hub(name) for name in on_the_hub} == on_the_hub
    (tmp_path / "chats.jsonl").touch()
    (tmp_path / "chats2").mkdir()
    assert {name: is_on_the_hub(name) for name in on_the_hub} == on_the_hub
    for name, meant in {"chats": "chats2", "chats.jsnl": "chats.jsonl"}.items():
        with pytest.raises(LauncherError, match=f"did you mean {meant}"):
            loaded(name, tmp_path / "cache")


def test_splits_by_name(load, tmp_path):
    splits = {"train_sft": ROWS[:1], "test_sft": ROWS[1:], "train_gen": ROWS}
    datasets.DatasetDict(
        {k: datasets.Dataset.from_list(v) for k, v in splits.items()}
    ).save_to_disk(tmp_path / "saved")
    (tmp_path / "files").mkdir()
    for name, rows in splits.items():
        (tmp_path / f"files/{name}-00000.jsonl").write_text(jsonl(rows))
    for name in ("saved", "files"):
        data = load(name, dataset_train_split="train_sft", dataset_test_split="test_sft")
        assert marked(data) == MARKED[:1] and data.evaluation[name].lengths.tolist() == [6]
        with pytest.raises(LauncherError, match="split"):
            load(name, dataset_train_split="train")
    with pytest.raises(LauncherError, match=r"no train split.*--dataset_train_split"):
        load("saved")


@pytest.mark.parametrize(
    "options",
    [
        {"dataset_config_name": "main"},
        {"dataset_train_split": "dev"},
        {"dataset_test_split": "test"},
        {"chat_template_kwargs": {"role": 1}},
        {"prompt_format": "alpaca"},
        {"assistant_only_loss": False},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_no_row_takes_is_refused_by_name(load, options):
    with pytest.raises(LauncherError, match=next(iter(options))):
        load("a.txt", "text", 2, **options)
