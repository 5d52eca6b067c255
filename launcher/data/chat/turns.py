"""Reads OpenAI's, Anthropic's, ShareGPT's and transformers' forms of a chat as one form."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from launcher.data.mask_fields import take_switches, truth_of
from launcher.data.rows import Row, as_written, fields_of, from_json, texts_in

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool", "developer")},
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "ipython"], "tool"),
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = (None, "text", "input_text", "output_text", "thinking")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_MEDIA = ("image", "image_url", "document", "audio", "input_audio")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str | None = None


@dataclass(frozen=True)
class Turn:
    role: str
    text: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    is_wanted: bool = True  # false if the data says that it is context only
    extras: dict[str, Any] = field(default_factory=dict)  # for the template, as they are
    trained_by: str | None = None  # the field that asks to train it, if any

    @property
    def is_empty(self) -> bool:
        return not (self.calls or re.sub(r"</?think>", "", self.text).strip())


@dataclass(frozen=True)
class Chat:
    turns: list[Turn]
    tools: list[dict[str, Any]] = field(default_factory=list)


def looks_like_turns(value: Any) -> bool:
    """Whether the value is a list, or a list of turns that is stored as JSON text."""
    if not (isinstance(value, str) and value.lstrip().startswith("[")):
        return isinstance(value, list)
    try:
        turns = json.loads(value)
    except (ValueError, RecursionError):  # as Python prints it, which is then refused as no JSON
        return bool(re.match(r"\s*\[\{'(role|content|from)':", value))
    have_roles = all(isinstance(each, dict) and {"role", "from"} & each.keys() for each in turns)
    return bool(turns) and have_roles


def read_turns(row: Row, turns: Any) -> list[Turn]:
    turns = from_json(row, turns, "a chat")
    if not isinstance(turns, list):
        raise row.refusal("a chat must be a list of turns")
    if not all(isinstance(turn, dict) for turn in turns):
        raise row.refusal("a turn must be an object with a role and a content")
    return [_turn(row, each) for turn in turns for each in _without_tool_parts(fields_of(turn))]


def read_tools(row: Row, listed: Any) -> list[dict[str, Any]]:
    """Returns the tools' definitions in the form that templates read."""
    tools = []
    for tool in _objects(row, listed, "tools"):
        if "input_schema" in tool:  # Anthropic's form
            fields = _without(tool, "type", "cache_control")
            tool = {"parameters" if k == "input_schema" else k: v for k, v in fields.items()}
        if "type" not in tool or "parameters" in tool:
            tool = {"type": "function", "function": tool.get("function", tool)}
        tools.append(tool)
    return tools


def read_text(row: Row, content: Any, role: str) -> tuple[str, str]:
    """Returns a turn's content as text, and any reasoning among its parts."""
    is_parts = isinstance(content, list) and all(map(_is_text_part, content))
    if is_parts and (content or role != "tool"):
        for part in content:
            for key, is_on in _take_switches(row, fields_of(part)).items():
                if not is_on:
                    problem = f"a part of a turn has {key}, which is not supported"
                    raise row.refusal(problem, "a turn is trained or kept as context whole")
        text = "".join(as_written(part.get("text")) for part in content)
        return text, "".join(as_written(part.get("thinking")) for part in content)
    parts = content if isinstance(content, list) else []
    kinds = [str(part["type"]) for part in parts if isinstance(part, dict) and part.get("type")]
    if role == "tool" and isinstance(content, dict | list) and not set(kinds) & set(_MEDIA):
        return json.dumps(content, ensure_ascii=False, default=str), ""
    if not isinstance(content, str | int | float | None):
        other = next((f"a part of type {each}" for each in kinds if each not in _TEXT_PARTS), None)
        hint = "only text parts are read; pictures and sound need a script under `launcher run`"
        raise row.refusal(f"a turn of {role} has {other or 'no text'} as its content", hint)
    return as_written(content), ""


def _objects(row: Row, value: Any, what: str) -> list[dict[str, Any]]:
    value = from_json(row, value, what)
    members = value if isinstance(value, list) else [value]
    listed = [from_json(row, each, what) for each in members]
    if not all(isinstance(each, dict) for each in listed):
        raise row.refusal(f"{what} must be a list of objects")
    return listed


def _turn(row: Row, turn: dict[str, Any]) -> Turn:
    fields = {name: value for name, value in turn.items() if value is not None}
    name = str(fields.pop("role", None) or fields.pop("from", None)).strip().lower()
    if name not in _ROLES:
        raise row.refusal(f"a turn has the role {name}", f"the roles are {', '.join(_ROLES)}")
    role, content = _ROLES[name], fields.pop("content", fields.pop("value", None))
    calls = [fields.pop(key) for key in ("tool_calls", "function_call") if key in fields]
    if name == "function_call":
        calls, content = [content], ""
    if content is None and not calls and any(texts_in(_without(fields, *REASONING_KEYS))):
        raise row.refusal(f"a turn of {name} has no content; it has {', '.join(turn)}")
    text, thought = read_text(row, content, role)
    reasoning = [as_written(fields.pop(key)) for key in REASONING_KEYS if key in fields]
    switches = _take_switches(row, fields)
    # Datasets give every turn a weight or a label, so those do not ask for a prompt to be trained.
    asking = (key for key, is_on in switches.items() if is_on and re.search("^train|loss$", key))
    return Turn(
        role,
        text,
        reasoning=next(filter(str.strip, [*reasoning, thought]), ""),
        calls=tuple(_call(row, c) for each in calls for c in _objects(row, each, "a tool call")),
        is_wanted=all(switches.values()),
        extras=fields,
        trained_by=next(asking, None),
    )


def _is_text_part(part: Any) -> bool:
    """Whether a part is text, and not a picture or a search result that has a text field."""
    if not isinstance(part, dict) or part.get("type") not in _TEXT_PARTS:
        return False
    others = _without(part, "type", "text", "thinking").values()
    return ("text" in part or "thinking" in part) and (bool(part.get("type")) or not any(others))


def _call(row: Row, call: dict[str, Any]) -> Call:
    function = from_json(row, call.get("function") or call, "a tool call")
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise row.refusal("a tool call has no name")
    arguments = next((function[key] for key in _ARGUMENTS if function.get(key)), None)
    known = (*_ARGUMENTS, "name", "id", "call_id", "type", "index")
    if unknown := [key for key, value in function.items() if value and key not in known]:
        raise row.refusal(f"a tool call has {unknown[0]}", "it takes a name and arguments")
    arguments = from_json(row, arguments, "a tool call's arguments") or {}
    if not isinstance(arguments, dict):
        raise row.refusal("a tool call's arguments must be an object")
    return Call(function["name"], arguments, call.get("id"))


def _take_switches(row: Row, fields: dict[str, Any]) -> dict[str, bool]:
    """Takes a turn's switches out of `fields`. There, a label of true or false is one too."""
    switches = take_switches(row, fields, of_a_turn=True)
    if (truth := truth_of(fields.get("label"))) is not None:
        switches["label"] = truth
        del fields["label"]
    return switches


def _without_tool_parts(turn: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields Anthropic's turn as OpenAI's: calls beside the content, a turn for each result."""
    content = turn.get("content")
    if not (isinstance(content, list) and {"tool_use", "tool_result"} & set(map(_type, content))):
        yield turn
        return
    for are_results, group in groupby(content, key=lambda part: _type(part) == "tool_result"):
        parts = list(group)
        if are_results:
            yield from (turn | _result(part) for part in parts)
            continue
        rest = turn | {"content": [part for part in parts if _type(part) != "tool_use"]}
        uses = [part for part in parts if _type(part) == "tool_use"]
        if calls := [_without(use, "cache_control", "caller") for use in uses]:
            rest["tool_calls"] = turn.get("tool_calls") or calls  # LangChain writes them twice
        yield rest


def _result(part: dict[str, Any]) -> dict[str, Any]:
    return {
        "role": "tool",
        "content": part.get("content") or "",
        "tool_call_id": part.get("tool_use_id"),
        "is_error": part.get("is_error") or None,
    }


def _type(part: Any) -> str | None:
    return str(part.get("type")) if isinstance(part, dict) else None


def _without(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}
