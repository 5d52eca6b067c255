"""Tables and JSON in the forms that other programs write, which give the clean file's tokens."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet
import pytest
import tiny
from audits import TRL_TEMPLATES, jsonl, marked, remarks

from launcher.diagnostics import LauncherError

ROWS = [
    {"prompt": "a;b, c\td|?", "completion": 'In Lima, "here";\nyes'},
    {"prompt": "text", "completion": "1,5"},
]
MARKED = [f"{row['prompt']}[{row['completion']}<eos>]" for row in ROWS]


def table(delimiter=",", rows=ROWS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "above",
    [
        "",
        "sep={}\n",
        '\ufeff"sep={}"\n',
        "My data\n",
        "Export, May; 2024{0}{0}\n\n",
        "sep={}\nA\nB\n",
    ],
)
def test_any_delimiter_and_whatever_stands_above_the_header(load, name, delimiter, above):
    data = load(name, above.format(delimiter) + table(delimiter))
    assert marked(data) == MARKED
    has_a_title = above.split("}")[-1].strip('"\n') != "" or "Export" in above
    assert ("a title above the header" in str(remarks(data, "rows-skipped"))) == has_a_title


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.csv", "q,a\nWhy?,So\nprompt,completion\nx,y\n", "look like a table too"),
        ("a.json", '{"text": "about", "data": [{"text": "a"}]}', "hold its rows under data"),
    ],
)
def test_a_guess_that_could_lose_rows_is_refused(load, name, content, problem):
    with pytest.raises(LauncherError, match=problem):
        load(name, content)


def test_one_column_keeps_its_semicolons_and_a_value_is_no_header(load):
    assert marked(load("a.csv", "Notes\n\ntext\na;b\n", 4)) == ["a[;b<eos>]"]
    with pytest.raises(LauncherError, match="the columns are kind, body"):
        load("a.csv", "kind,body\ntext,hello\ntext,again\n", 4)
    named = load("b.csv", "Title\nQ;A\na;b\n", prompt_column="q", completion_column="a")
    assert marked(named) == ["a[b<eos>]"]


@pytest.mark.parametrize(
    "header", ["prompt,completion,", "prompt,completion, ,", "prompt,completion"]
)
def test_a_cell_under_no_name_is_refused_with_its_line(load, header):
    with pytest.raises(LauncherError, match="3 cells, and the header 2") as refusal:
        load("a.csv", f"Title\n{header}\na,b,\nWhere?,In Lima, on the coast\n")
    assert refusal.value.diagnostics[0].places[0].where == "a.csv:4"


def test_a_space_after_a_comma_is_content_unless_the_header_has_it_too(load):
    assert marked(load("a.csv", 'prompt, completion\na, "b, c"\n')) == ["a[b, c<eos>]"]
    assert marked(load("b.csv", "prompt,completion, \na, b\n")) == ["a[ b<eos>]"]


def test_an_index_is_no_content_and_an_unnamed_column_is_named(load):
    assert not load("a.csv", ",prompt,completion,\n0,a,b,\n").remarks
    data = load("b.csv", "prompt,,completion\na,lost,b\n")
    assert remarks(data, "unused-columns")[0].endswith("column 2")


@pytest.mark.parametrize(
    "second",
    [
        "prompt,completion\nc,d\n",
        '\ufeff"Prompt","Completion"\nc,d\n',
        "completion,prompt\nd,c\n",
        "Title\nprompt,completion,\nc,d\n",
    ],
)
def test_a_repeated_header_is_passed_over_and_named(load, second):
    data = load("a.csv", "Title\nprompt,completion\na,b\n" + second)
    assert marked(data) == ["a[b<eos>]", "c[d<eos>]"]
    (said,) = [each for each in data.remarks if "a repeated header" in each.message]
    assert said.places[0].line == 4 + second.startswith("Title")


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        json.dumps({"data": ROWS}),
        json.dumps({"fields": [{"name": "prompt"}], "n": 2, "rows": ROWS, "z": {}}, indent=1),
        "".join(json.dumps(row, indent=1) + "\n" for row in ROWS),
        "".join(json.dumps(row) for row in ROWS),
        jsonl([row] for row in ROWS),
        f"[{json.dumps(ROWS[0])}\n,{json.dumps(ROWS[1])}]",
        "\ufeff".join(jsonl([row]) for row in ROWS),
    ],
    ids=[
        "list",
        "indented",
        "wrapped",
        "with-keys",
        "objects",
        "no-breaks",
        "lists",
        "commas",
        "cat",
    ],
)
def test_json_is_read_by_what_it_holds(load, name, text):
    data = load(name, text)
    assert marked(data) == MARKED
    assert ("the key fields" in str(remarks(data, "rows-skipped"))) == ("fields" in text)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (json.dumps({"train": ROWS, "test": ROWS}), 1, "several lists of rows: train, test"),
        ('{"v": 1,\n"data": [\n{"text": "a"},\n{"txt": "b"}]}', 4, "text is missing"),
        ('{"data": [{"q": "a"}]}', 1, "the columns are q"),
        ('{"q": "a", "answers": [{"text": "b"}]}\n' * 2, 1, "the columns are q, answers"),
        ('{"text": "a\n{"text": "b"}\n', 1, "not valid JSON"),
        ('{"text": "a"\n{"text": "b"}\n', 2, "begins on line 1"),
        ('{"text": "a"}\n{"text": "b"\n{"text": "c"}', 2, "not valid JSON"),
        ('[\n{"text": "a"},\n{"text": "b"}\n', 3, "not valid JSON"),
    ],
)
def test_json_that_is_broken_or_ambiguous_is_refused_with_its_cause(load, text, line, words):
    with pytest.raises(LauncherError, match=words) as refusal:
        load("a.jsonl", text)
    assert refusal.value.diagnostics[0].places[0].line == line


@pytest.mark.parametrize(
    "written",
    ["1.10", "true", "false", "1e3", "1E+400", "-0.50", "Infinity", "0.12345678901234567890"],
)
def test_a_number_or_a_truth_value_is_trained_as_the_file_writes_it(load, written):
    row = f'{{"prompt": "a", "completion": {written}}}'
    chat = f'[{{"role": "user", "content": "a"}}, {{"role": "assistant", "content": {written}}}]'
    assert (
        marked(load("a.jsonl", row)) == marked(load("a.json", f"[{row}]")) == [f"a[{written}<eos>]"]
    )
    for name, text in {
        "b.jsonl": f'{{"messages": {chat}}}',
        "b.csv": table(rows=[{"messages": chat}]),
    }.items():
        assert marked(load(name, text))[0].endswith(f"[{written}<end>]\n")


def test_parquets_numbers_gain_no_digits(load, tmp_path):
    columns = {"prompt": [True], "completion": pa.array([1.1], pa.float32())}
    pa.parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert marked(load("a.parquet")) == ["true[1.1<eos>]"]


@pytest.mark.parametrize("form", ["auto", "alpaca", "chat"])
@pytest.mark.parametrize("more", [{}, {"system": "S"}])
def test_dollys_columns_are_alpacas(load, form, more):
    def rows(*names):
        values = [("Add.", "2 2", "4"), ("Hi.", "", "Yo")]
        return jsonl(dict(zip(names, each, strict=True)) | more for each in values)

    dolly = load("a.jsonl", rows("instruction", "context", "response"), 999, prompt_format=form)
    alpaca = load("b.jsonl", rows("instruction", "input", "output"), 999, prompt_format=form)
    assert marked(dolly) == marked(alpaca) and "2 2" in marked(dolly)[0]


def test_a_system_prompt_beside_a_plain_prompt_is_context(load):
    row = {"system": "S", "prompt": "a", "completion": "b"}
    assert marked(load("a.jsonl", jsonl([row]))) == ["S\n\na[b<eos>]"]


@pytest.mark.parametrize("template", ["qwen3", "qwen2_5"])
def test_anthropics_tool_parts_are_calls_and_results(load, template):
    def text(words):
        return {"type": "text", "text": words}

    schema, ports = {"type": "object"}, {"c1": "Brest", "c2": "Lima"}
    uses = [
        {"type": "tool_use", "id": k, "name": "tide", "input": {"port": v}}
        for k, v in ports.items()
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "c1", "content": "high"},
        {"type": "tool_result", "tool_use_id": "c2", "content": [text("low")], "is_error": False},
    ]
    anthropic = {
        "system": [text("Be brief.") | {"cache_control": {"type": "ephemeral"}}],
        "tools": [{"name": "tide", "description": "Tides.", "input_schema": schema}],
        "messages": [
            {"role": "user", "content": "When?"},
            {"role": "assistant", "content": [text("Looking."), *uses]},
            {"role": "user", "content": [*results, text("And?")]},
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": "hm"}, text("Now.")],
            },
        ],
    }
    calls = [{"id": k, "name": "tide", "arguments": {"port": v}} for k, v in ports.items()]
    clean = {
        "tools": [{"name": "tide", "description": "Tides.", "parameters": schema}],
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "When?"},
            {"role": "assistant", "content": "Looking.", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "c1", "content": "high"},
            {"role": "tool", "tool_call_id": "c2", "content": "low"},
            {"role": "user", "content": "And?"},
            {"role": "assistant", "content": "Now.", "reasoning_content": "hm"},
        ],
    }
    tokenizer = tiny.tokenizer(TRL_TEMPLATES[template].read_text(), ["<|im_start|>", "<|im_end|>"])

    def read(row):
        return load("a.jsonl", jsonl([row]), 9999, tokenizer=tokenizer)

    (expected,) = marked(read(clean), tokenizer)
    assert marked(read(anthropic), tokenizer) == [expected] and '"Lima"' in expected
    results[0]["is_error"] = True
    assert "is_error" in str(remarks(read(anthropic), "not-rendered"))
    results[0]["content"] = [{"type": "image", "source": {"data": "AAAA"}}]
    with pytest.raises(LauncherError, match="a part of type image"):
        read(anthropic)
