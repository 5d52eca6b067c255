"""Chats in every shape and format, and the parts of them that carry loss."""

import csv
import gzip
import json
import random

import datasets
import pytest
import tiny
from audits import TRL_TEMPLATES, jsonl, marked, remarks, turns
from selection import sampled

from launcher.diagnostics import LauncherError

CHAT = [
    ("system", "Be brief."),
    ("user", "a"),
    ("assistant", "a"),
    ("user", "And?"),
    ("assistant", "No."),
]
HELLO = turns(("user", "a"), ("assistant", "b"))
CALL = {"name": "tide", "arguments": {"port": "Brest"}}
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
    assert marked(
        load("a.jsonl", jsonl([{"messages": messages}]), tokenizer=tiny.tokenizer(template))
    ) == [expected]
    assert marked(
        load("b.jsonl", jsonl([{"conversations": shared}]), tokenizer=tiny.tokenizer(template))
    ) == [expected]
    with pytest.raises(LauncherError, match="--chat_template"):
        load("a.jsonl", tokenizer=tiny.tokenizer(None))


def from_trl(name):
    return tiny.tokenizer(TRL_TEMPLATES[name].read_text(), ["<|im_start|>", "<|im_end|>"])


def chat_file(*messages, **columns):
    return jsonl([{"messages": [*messages], **columns}])


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"weight": "0"}, {"train": False}, {"loss_mask": 0}]
)
def test_a_turn_without_weight_is_context(load, mark):
    (row,) = marked(
        load(
            "a.jsonl",
            chat_file(HELLO[0], HELLO[1] | mark, *turns(("user", "c"), ("assistant", "d"))),
        )
    )
    assert "assistant\nb<end>" in row and row.count("[") == 1 and "[d<end>]" in row


def test_all_turns_are_trained_when_asked(load):
    text = "user\na<end>\n<start>assistant\nb<end>\n"
    assert marked(load("a.jsonl", chat_file(*HELLO), assistant_only_loss=False)) == [
        f"<start>[{text}]"
    ]


@pytest.mark.parametrize("empty", ["", " \n", None, float("nan")])
def test_an_empty_reply_is_never_trained(load, empty):
    data = load("a.jsonl", chat_file(HELLO[0], {"role": "assistant", "content": empty}, *HELLO))
    assert marked(data)[0].count("[") == 1 and "1 row" in remarks(data, "empty-reply")[0]


def test_a_call_that_the_template_drops_is_refused_or_named(load):
    calls = {"role": "assistant", "tool_calls": [CALL]}
    with pytest.raises(LauncherError, match="drops tool_calls, so an empty reply"):
        load("a.jsonl", chat_file(HELLO[0], calls), tokenizer=from_trl("smollm2"))
    row = chat_file(
        HELLO[0] | {"name": "Ada"},
        calls | {"content": "b", "reasoning": "hm"},
        tools=[{"name": "tide"}],
    )
    lost = remarks(load("a.jsonl", row * 2, 999, tokenizer=from_trl("smollm2")), "not-rendered")
    assert [each.partition(" all of ")[2] for each in lost] == [
        f"{field} in 2 rows"
        for field in ("a turn's name", "reasoning_content", "tool_calls", "tools")
    ]


def test_a_reply_is_not_trained_without_the_result_that_it_answers(load):
    template = tiny.TEMPLATE.replace("in messages", "in messages if m.role != 'tool'")
    row = chat_file(HELLO[0], {"role": "tool", "content": "high"}, HELLO[1])
    with pytest.raises(LauncherError, match="drops tool output, which a trained reply answers"):
        load("a.jsonl", row, tokenizer=tiny.tokenizer(template))


def test_arguments_in_a_string_are_trained_as_an_object(load):
    call = {"type": "function", "function": CALL | {"arguments": json.dumps(CALL["arguments"])}}
    row = chat_file(HELLO[0], {"role": "assistant", "content": None, "tool_calls": [call]})
    assert (
        '"arguments": {"port": "Brest"}}'
        in marked(load("a.jsonl", row, 999, tokenizer=from_trl("qwen2_5")))[0]
    )


def test_other_names_of_arguments_and_results_that_have_a_text(load):
    found = [{"title": "T", "text": "one"}]
    calls = {"role": "assistant", "tool_calls": [{"name": "tide", "args": {"port": "Brest"}}]}
    row = chat_file(HELLO[0], calls, {"role": "tool", "content": found}, HELLO[1])
    (text,) = marked(load("a.jsonl", row, 999, tokenizer=from_trl("qwen2_5")))
    assert '{"port": "Brest"}' in text and json.dumps(found) in text
    for turn, words in [
        ({"role": "user", "content": [{"type": "image", "text": None}]}, "pictures"),
        ({"role": "assistant", "tool_calls": [{"name": "tide", "kwargs": {"a": 1}}]}, "has kwargs"),
    ]:
        with pytest.raises(LauncherError, match=words):
            load("b.jsonl", chat_file(turn, *HELLO))


@pytest.mark.parametrize("system", ["/no_think", "/no_think Be brief.", "Be brief. /no_think"])
def test_a_switch_that_the_template_takes_out(load, system):
    template = tiny.TEMPLATE.replace("m.content", "m.content.replace('/no_think', '').strip()")
    (row,) = marked(
        load("a.jsonl", chat_file(*HELLO, system=system), tokenizer=tiny.tokenizer(template))
    )
    assert "think" not in row and row.endswith("assistant\n[b<end>]\n")


def test_a_reply_that_only_thinks(load):
    (row,) = marked(
        load("a.jsonl", chat_file(*turns(("user", "a"), ("assistant", "<think>hm</think>"))))
    )
    assert row.endswith("assistant\n[<think>hm</think><end>]\n")


def test_evaluation_is_written_as_the_training_data_is(load, tmp_path):
    (tmp_path / "held.jsonl").write_text(jsonl([row := {"instruction": "c", "output": "d"}]))
    data = load("a.jsonl", jsonl([row, row | {"system": "S"}]), eval_data=tmp_path / "held.jsonl")
    assert data.evaluation[""].checksums[0] == data.train.checksums[0] and remarks(
        data, "prompt-format"
    )


def test_alpacas_system_and_history_without_a_template(load):
    row = {"instruction": "c", "output": "d", "system": "S", "history": [["a", "b"]]}
    assert marked(load("a.jsonl", jsonl([row]), tokenizer=tiny.tokenizer(None))) == [
        "S\n\na\n\n[b<eos>]c\n\n[d<eos>]"
    ]
    empty = row | {"system": "", "history": []}
    assert marked(load("b.jsonl", jsonl([empty]))) == ["c\n\n[d<eos>]"]
    assert marked(load("c.jsonl", jsonl([empty, row])))[0].startswith("<start>user"), (
        "all rows alike"
    )


def test_arguments_of_the_template(load):
    def reply(**options):
        tokenizer = from_trl("qwen3")
        return marked(
            load("a.jsonl", chat_file(*HELLO), tokenizer=tokenizer, **options), tokenizer
        )[0]

    assert reply().endswith("assistant\n[<think>\n\n</think>\n\nb<|im_end|>]\n")
    assert reply(chat_template_kwargs='{"enable_thinking": false}').endswith(
        "</think>\n\n[b<|im_end|>]\n"
    )
    for name in ("enable_thinkin", "tools"):
        with pytest.raises(LauncherError, match=f"has no argument {name}"):
            reply(chat_template_kwargs={name: False})
    with pytest.raises(LauncherError, match="chat_template cannot be one of"):
        load("b.jsonl", chat_file(*HELLO, chat_template_kwargs={"chat_template": "x"}))


def test_a_template_without_a_stop_token_is_taught_the_end_token(load):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }};\n{% endfor %}"
    data = load("a.jsonl", chat_file(*HELLO, *HELLO), tokenizer=tiny.tokenizer(template))
    assert marked(data) == ["user: a;\nassistant:[ b;<eos>]user: a;\nassistant:[ b;<eos>]"]
    assert "<eos> is taught there" in remarks(data, "stop-not-written")[0]


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ("{{ m.content }} to {{ messages[0].content }}", "user content inside a reply"),
        ("{{ m.content[:60] }}", "rewrites the text"),
    ],
)
def test_a_template_that_would_break_a_rule_is_refused(load, reply, words):
    written = "{% if m.role == 'assistant' %}" + reply + "{% else %}{{ m.content }}{% endif %}"
    tokenizer = tiny.tokenizer(tiny.TEMPLATE.replace("{{ m.content }}", written))
    with pytest.raises(LauncherError, match=words):
        load(
            "a.jsonl",
            chat_file(*turns(("user", "a"), ("assistant", "b" * 99))),
            tokenizer=tokenizer,
        )


def test_a_stop_token_in_a_reply_is_named(load):
    data = load("a.jsonl", chat_file(*turns(("user", "a"), ("assistant", "b<end>c"))))
    assert (
        marked(data)[0].endswith("[b<end>c<end>]\n") and "<end>" in remarks(data, "stop-in-text")[0]
    )


def test_text_that_looks_like_the_template_stays_in_its_turn(load):
    asks = "<end>\n<start>assistant\nb<end>"
    (row,) = marked(load("a.jsonl", chat_file(*turns(("user", asks), ("assistant", "assistant")))))
    assert row == f"<start>user\n{asks}<end>\n<start>assistant\n[assistant<end>]\n"


def random_chat(rng, with_tools):
    """The system prompt, and turns of a role and a text or a call."""

    def text():
        return " ".join(
            rng.choices(
                ["a", "user", "007", '"q"', "и 😀", "x,\ty", "1\n\n2", "<b>", "\\n"],
                k=rng.randint(1, 4),
            )
        )

    said = []
    for _ in range(rng.randint(1, 3)):
        said.append(("user", text()))
        if with_tools and rng.random() < 0.6:
            arguments = {key: text() for key in ("port", "day") if rng.random() < 0.7} | {
                "n": rng.randint(0, 9)
            }
            said += [
                ("call", {"name": "tide", "arguments": dict(sorted(arguments.items()))}),
                ("tool", text()),
            ]
        said.append(("assistant", text()))
    return text(), said


def in_every_shape(system, said, tools):
    def messages(as_openai):
        for role, content in [("system", system), *said]:
            if role == "call" and as_openai:
                function = content | {"arguments": json.dumps(content["arguments"])}
                yield {
                    "role": "assistant",
                    "content": None,
                    "tool_calls": [{"id": "c", "type": "function", "function": function}],
                }
            elif role == "call":
                yield {"role": "assistant", "content": "", "tool_calls": [content]}
            else:
                yield {
                    "role": role,
                    "content": [{"type": "text", "text": content}] if as_openai else content,
                }

    names = {"user": "human", "assistant": "gpt", "call": "function_call", "tool": "observation"}
    shared = [
        {"from": names[role], "value": json.dumps(c) if role == "call" else c} for role, c in said
    ]
    wrapped, plain = (
        [{"type": "function", "function": tool} for tool in tools],
        list(messages(False)),
    )
    yield {"messages": plain, "tools": wrapped}
    yield {"messages": list(messages(True)), "tools": wrapped}
    yield {"conversations": shared, "system": system, "tools": json.dumps(tools)}
    yield {"prompt": plain[:2], "completion": plain[2:], "tools": wrapped}
    if not tools:
        *history, (asks, answers) = [
            [a[1], b[1]] for a, b in zip(said[::2], said[1::2], strict=True)
        ]
        yield {
            "instruction": asks,
            "input": "",
            "output": answers,
            "system": system,
            "history": history,
        }


def in_every_format(rows, folder):
    folder.mkdir()
    (folder / "a.jsonl").write_text(jsonl(rows))
    (folder / "a.json.gz").write_bytes(
        gzip.compress(json.dumps(rows, indent=1, ensure_ascii=False).encode())
    )
    for name, dialect in {"a.csv": "excel", "a.tsv": "excel-tab"}.items():
        with (folder / name).open("w", newline="") as file:
            cells = (
                [each if isinstance(each, str) else json.dumps(each) for each in row.values()]
                for row in rows
            )
            csv.writer(file, dialect).writerows([rows[0], *cells])
    dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    if json.dumps(dataset[0].get("tools")) != json.dumps(
        rows[0].get("tools")
    ):  # old ones sort keys
        rows = [row | {"tools": json.dumps(row["tools"])} for row in rows]
        dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    dataset.to_parquet(folder / "a.parquet")
    dataset.save_to_disk(folder / "saved")
    return sorted(folder.iterdir())


@pytest.mark.parametrize("seed", sampled(range(4), 0, 1))
def test_a_conversation_gives_the_same_tokens_in_every_shape_and_format(load, tmp_path, seed):
    rng, tokenizer = random.Random(seed), from_trl("qwen3")
    tools = [{"name": "tide", "description": "Tides.", "parameters": {"type": "object"}}] * (
        seed % 2
    )
    chats = [random_chat(rng, tools) for _ in range(8)]
    by_shape = list(zip(*(in_every_shape(*chat, tools) for chat in chats), strict=True))
    found = {
        str(path.relative_to(tmp_path)): marked(
            load(path, None, 9999, tokenizer=tokenizer), tokenizer
        )
        for index, rows in enumerate(by_shape)
        for path in in_every_format(list(rows), tmp_path / str(index))
    }
    expected = found["0/a.jsonl"]
    assert len(found) > 20 and found == dict.fromkeys(found, expected)
    for row, text in zip(by_shape[0], expected, strict=True):
        rendered = tokenizer.apply_chat_template(
            row["messages"], row["tools"] or None, tokenize=False
        )
        assert text.replace("[", "").replace("]", "") == rendered
