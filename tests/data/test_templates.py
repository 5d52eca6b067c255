"""Every model's template in the installed TRL package keeps the rules, or is refused by name."""

import re
from collections import Counter
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from itertools import groupby, product

import pytest
import tiny
from audits import TRL_TEMPLATES, turns
from resolving import recipe_of
from selection import sampled

from launcher.data.rows import Row, Shape
from launcher.data.tokenize import Encoder, TokenizeConfig
from launcher.diagnostics import LauncherError

# The tokens at which each family stops generating. The first name that a template's starts with.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    ("gemma4", "diffusion_gemma"): ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    ("idefics", "smolvlm"): ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama3": ["<|eot_id|>", "<|eom_id|>"],
    ("llava", "mistral", "tinyllama"): ["</s>"],
    "muse": ["<|eot|>"],
    "olmo3": ["<|endoftext|>", "<|im_end|>"],
    ("phi3", "phi4_mini"): ["<|end|>"],
    ("lfm", "minicpm", "nemotron", "phi4", "qwen", "smollm"): ["<|im_end|>"],
}
SPECIAL = r"<[|｜][^<>\s'\"{}]+>|<\w+\|>|</?think>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]"
HEADER = re.compile(
    r"<\|im_start\|>|_header_id\|>|<start_of_turn>|<\|turn>|<｜(User|Assistant)｜>|\[/?INST\]"
    r"|<\|(assistant|system|START_OF_TURN_TOKEN|message_user|message_tool)\|>|<(user|assistant)>"
    r"|(User|Assistant):|<\|start\|>(user|tool|functions)|^<\|start\|>|tool_response>.|TOOL_RESULTS|▁output"
)
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "reply_tide", "arguments": {"port": "reply_brest"}}}  # fmt: skip
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A port"}}, "required": ["port"]}  # fmt: skip
TOOLS = [{"type": "function", "function": {"name": "reply_tide", "description": "ctx_tool", "parameters": PORT}}]  # fmt: skip
PLAIN = turns(
    ("user", "<s>ctx_a?"), ("assistant", "reply_a."), ("user", "ctx_b"), ("assistant", "reply_b")
)
CHATS = {
    "plain": {"messages": PLAIN},
    "system": {"messages": turns(("system", "ctx_system")) + PLAIN},
    "reasoning": {
        "messages": [
            turn | {"reasoning_content": f"reply_thought{index}"} if index % 2 else turn
            for index, turn in enumerate(PLAIN)
        ]
    },
    "tool": {
        "tools": TOOLS,
        "messages": [
            PLAIN[0],
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {
                "role": "tool",
                "content": "ctx_result",
                "name": "reply_tide",
                "tool_call_id": "abcdefghi",
            },
            *PLAIN[1:],
        ],
    },
}
CHATS["text-and-call"] = CHATS["tool"] | {
    "messages": [
        turn | {"content": turn["content"] or "reply_c"} for turn in CHATS["tool"]["messages"]
    ]
}
# With TRL 1.21: all is written, a dropped field is named, refused.
COUNTS = {
    "plain": (118, 0, 0),
    "system": (114, 2, 2),
    "reasoning": (21, 97, 0),
    "tool": (79, 5, 34),
}
CHATS["call"] = CHATS["tool"] | {"messages": CHATS["tool"]["messages"][:2]}


def stops_of(name):
    return next(stops for family, stops in STOPS.items() if name.startswith(family))


@cache
def tokenizer_of(name, eos=None):
    """`eos` is by default the family's first stop token."""
    template, stops = TRL_TEMPLATES[name].read_text(), stops_of(name)
    special = ["<s>", *stops, *sorted(set(re.findall(SPECIAL, template)))]
    return tiny.tokenizer(template, special, bos_token="<s>", eos_token=eos or stops[0])


@cache
def encoder_of(name):
    tokenizer = tokenizer_of(name)
    stop_ids = tuple(tokenizer.convert_tokens_to_ids(stops_of(name)))
    return Encoder(TokenizeConfig(recipe_of(), tokenizer, 10**5, len(tokenizer), stop_ids))


def encoded(encoder, row):
    return encoder.encode(Shape("chat", ("messages",)), Row(row, "chats.jsonl", 1))


def replies_of(tokenizer, labels):
    return [
        tokenizer.decode(list(map(int, run))) for on, run in groupby(labels, lambda x: x >= 0) if on
    ]


def can_express(tokenizer, row):
    """Whether transformers writes every reply's text and call with it, in any usual form."""
    for as_parts, as_text in product((False, True), repeat=2):
        call = CALL | {"function": CALL["function"] | {"arguments": '{"port": "reply_brest"}'}}
        messages = [
            turn
            | ({"content": [{"type": "text", "text": turn["content"]}]} if as_parts else {})
            | ({"tool_calls": [call]} if as_text and "tool_calls" in turn else {})
            for turn in row["messages"]
        ]
        with suppress(Exception):
            text = tokenizer.apply_chat_template(messages, tools=row.get("tools"), tokenize=False)
            if all(word in text for word in re.findall("reply_(?:a|b|brest)\\b", str(row))):
                return True
    return False


def outcome(name, row):
    """Asserts the rules, unless the row is refused."""
    tokenizer = tokenizer_of(name)
    try:
        ids, labels, seen, _ = encoded(encoder_of(name), row)
    except LauncherError as refusal:
        assert refusal.diagnostics[0].code == "chat-template" and "chat template" in str(refusal)
        # That one writes the text beside a call with neither a header nor an end.
        is_malformed = (name, row) == ("diffusion_gemma", CHATS["text-and-call"])
        is_needless = can_express(tokenizer, row) and not is_malformed
        assert not is_needless, str(refusal)
        return "refused"
    text, replies = tokenizer.decode(ids.tolist()), replies_of(tokenizer, labels)
    is_joined = row is CHATS["text-and-call"]  # Gemma 4 writes that text after the call's result
    assert is_joined or len(replies) == sum(turn["role"] == "assistant" for turn in row["messages"])
    for reply in replies:
        assert "ctx_" not in reply and not HEADER.search(reply), reply
        assert reply.endswith(tuple(stops_of(name))), reply
        assert sum(map(reply.count, stops_of(name))) == 1, reply
    words = set(re.findall(r"(?:ctx|reply)_\w+", str(row))) - {
        "reply_tide"
    }  # the tools name it too
    assert all(
        word in "".join(replies) for word in words if word.startswith("reply") and word in text
    )
    assert any(word not in text for word in words) == any(
        kind == "not-rendered" for kind, _ in seen
    )
    assert "<s>ctx_a" not in text
    return "whole" if all(word in text for word in words) else "named"


@pytest.mark.parametrize("chat", sampled(CHATS, "tool"))
def test_every_template_keeps_the_rules_or_is_refused(chat, subtests):
    counts = Counter()
    for name in TRL_TEMPLATES:
        with subtests.test(name):
            counts[outcome(name, CHATS[chat])] += 1
    assert counts["whole"] and counts.total() > 100
    if version("trl").startswith("1.21.") and chat in COUNTS:
        assert (counts["whole"], counts["named"], counts["refused"]) == COUNTS[chat]


@pytest.mark.parametrize("name", ["qwen3", "llama3_1_v2", "glm4moe", "gemma4", "phi3", "cohere2"])
@pytest.mark.parametrize("chat", ["plain", "tool", "call"])
def test_a_base_model_learns_the_stops_from_the_template(name, chat):
    """Its end token is another, and it has no generation config."""
    base = tokenizer_of(name, eos="<eos>")
    if can_express(base, CHATS[chat]):
        _, labels, _, _ = encoded(
            Encoder(TokenizeConfig(recipe_of(), base, 10**5, len(base))), CHATS[chat]
        )
        assert labels.tolist() == encoded(encoder_of(name), CHATS[chat]).labels.tolist()
    else:
        assert outcome(name, CHATS[chat]) == "refused"


def replies(name, messages):
    return replies_of(tokenizer_of(name), encoded(encoder_of(name), {"messages": messages}).labels)


def test_a_question_that_is_asked_twice_of_a_template_that_compares_turns():
    messages = turns(("user", "Yes"), ("assistant", "One"), ("user", "Yes"), ("assistant", "Two"))
    ids, labels, _, _ = encoded(encoder_of("mistral_nemo"), {"messages": messages, "tools": TOOLS})
    tokenizer = tokenizer_of("mistral_nemo")
    written = tokenizer.apply_chat_template(messages, tools=TOOLS, tokenize=False)
    assert tokenizer.decode(ids.tolist()) == written
    assert replies_of(tokenizer, labels) == ["One</s>", "Two</s>"]


def test_qwen3_with_reasoning_and_a_tool():
    messages = [*CHATS["tool"]["messages"]]
    messages[1] = messages[1] | {"reasoning_content": "hm"}
    assert replies("qwen3", messages) == [
        '<tool_call>\n{"name": "reply_tide", "arguments": {"port": "reply_brest"}}\n</tool_call><|im_end|>',
        "reply_a.<|im_end|>",
        "<think>\n\n</think>\n\nreply_b<|im_end|>",
    ]


def test_glm_ends_each_reply_in_the_next_roles_header():
    empty = "\n<think></think>\n"
    assert replies("glm4moe", PLAIN) == [f"{empty}reply_a.<|user|>", f"{empty}reply_b<|user|>"]
    assert replies("glm4moe", CHATS["call"]["messages"])[0].endswith("</tool_call><|observation|>")


def test_gpt_oss_reads_an_earlier_reply_as_history_and_is_taught_to_stop_there():
    ids, labels, _, _ = encoded(encoder_of("gptoss"), {"messages": PLAIN})
    tokenizer = tokenizer_of("gptoss")
    assert "reply_a.<|end|><|start|>user" in tokenizer.decode(ids.tolist())
    assert replies_of(tokenizer, labels)[0] == "<|channel|>final<|message|>reply_a.<|return|>"


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4_7", "qwen3_thinking_2507"])
def test_a_thought_gives_the_same_reply_inside_the_text(name):
    inline = turns(("user", "ctx"), ("assistant", "<think>\nhm.\n</think>\n\n(4)"))
    apart = [inline[0], {"role": "assistant", "content": "(4)", "reasoning_content": "hm."}]
    assert replies(name, inline) == replies(name, apart) and "hm." in replies(name, inline)[0]


@pytest.mark.parametrize("name", ["llama3_2", "gptoss"])
def test_rendering_does_not_depend_on_the_day(name):
    text = tokenizer_of(name).decode(encoded(encoder_of(name), {"messages": PLAIN}).ids.tolist())
    assert "26 Jul 2024" in text or "2024-07-26" in text
