"""OpenAI's, Anthropic's, ShareGPT's and transformers' forms of a chat, read as one."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from launcher.data.loss_mask import take_switches, truth_of
from launcher.data.rows import Row, as_written, fields_of, from_json, texts_in

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool", "developer")},
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "ipython"], "tool"),
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = (None, "text", "input_text", "output_text", "thinking")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_MEDIA = ("image", "image_url", "document", "audio", "input_audio")


def without_tool_parts(turn: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The turn as OpenAI writes it: calls beside the content, and a turn for each result."""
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
        if calls := [_call_of_a_part(part) for part in parts if _type(part) == "tool_use"]:
            rest["tool_calls"] = turn.get("tool_calls") or calls  # LangChain writes them twice
        yield rest


def with_parameters(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool's definition under the names that templates read."""
    if "input_schema" not in tool:
        return tool
    return {
        "parameters" if key == "input_schema" else key: value
        for key, value in tool.items()
        if key not in ("type", "cache_control")
    }


def _type(part: Any) -> str | None:
    return str(part.get("type")) if isinstance(part, dict) else None


def _call_of_a_part(part: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in part.items() if key not in ("cache_control", "caller")}


def _result(part: dict[str, Any]) -> dict[str, Any]:
    return {
        "role": "tool",
        "content": part.get("content") or "",
        "tool_call_id": part.get("tool_use_id"),
        "is_error": part.get("is_error") or None,
    }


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


def read_turns(row: Row, turns: Any) -> list[Turn]:
    turns = from_json(row, turns, "a chat")
    if not isinstance(turns, list):
        raise row.refusal("a chat must be a list of turns")
    if not all(isinstance(turn, dict) for turn in turns):
        raise row.refusal("a turn must be an object with a role and a content")
    return [_turn(row, each) for turn in turns for each in without_tool_parts(fields_of(turn))]


def read_system(row: Row, system: list[Any]) -> str:
    """A system prompt that is a list of text parts."""
    return _text(row, system, "system")[0]


def read_tools(row: Row, tools: Any) -> list[dict[str, Any]]:
    listed = map(with_parameters, _objects(row, tools, "tools"))
    return [
        each
        if "type" in each and "parameters" not in each
        else {"type": "function", "function": each.get("function", each)}
        for each in listed
    ]


def _objects(row: Row, value: Any, what: str) -> list[dict[str, Any]]:
    value = from_json(row, value, what)
    listed = [
        from_json(row, each, what) for each in (value if isinstance(value, list) else [value])
    ]
    if not all(isinstance(each, dict) for each in listed):
        raise row.refusal(f"{what} must be a list of objects")
    return listed


def _turn(row: Row, turn: dict[str, Any]) -> Turn:
    said = {name: value for name, value in turn.items() if value is not None}
    name = str(said.pop("role", None) or said.pop("from", None)).strip().lower()
    if name not in _ROLES:
        raise row.refusal(f"a turn has the role {name}", f"the roles are {', '.join(_ROLES)}")
    role, content = _ROLES[name], said.pop("content", said.pop("value", None))
    calls = [said.pop(key) for key in ("tool_calls", "function_call") if key in said]
    if name == "function_call":
        calls, content = [content], ""
    if (
        content is None
        and not calls
        and any(texts_in([said[key] for key in said.keys() - _REASONING]))
    ):
        raise row.refusal(f"a turn of {name} has no content; it has {', '.join(turn)}")
    text, thought = _text(row, content, role)
    reasoning = [as_written(said.pop(key)) for key in _REASONING if key in said]
    switches = _take_switches(row, said)
    # Datasets give every turn a weight or a label, so those do not ask for a prompt to be trained.
    asking = (key for key, is_on in switches.items() if is_on and re.search("^train|loss$", key))
    return Turn(
        role,
        text,
        reasoning=next(filter(str.strip, [*reasoning, thought]), ""),
        calls=tuple(
            _call(row, call) for each in calls for call in _objects(row, each, "a tool call")
        ),
        is_wanted=all(switches.values()),
        extras=said,
        trained_by=next(asking, None),
    )


def _text(row: Row, content: Any, role: str) -> tuple[str, str]:
    """The text, and any reasoning among its parts."""
    is_parts = isinstance(content, list) and all(map(_is_text_part, content))
    if is_parts and (content or role != "tool"):
        for part in content:
            for key, is_on in _take_switches(row, fields_of(part)).items():
                if not is_on:
                    problem = f"a part of a turn has {key}, which cannot be obeyed"
                    raise row.refusal(problem, "a turn is trained or kept as context whole")
        text, thought = (
            "".join(as_written(part.get(key)) for part in content) for key in ("text", "thinking")
        )
        return text, thought
    parts = content if isinstance(content, list) else []
    kinds = [str(part["type"]) for part in parts if isinstance(part, dict) and part.get("type")]
    if role == "tool" and isinstance(content, dict | list) and not set(kinds) & set(_MEDIA):
        return json.dumps(content, ensure_ascii=False, default=str), ""
    if not isinstance(content, str | int | float | None):
        other = next((f"a part of type {each}" for each in kinds if each not in _TEXT_PARTS), None)
        hint = "only text parts are read; pictures and sound need a script under `launcher run`"
        raise row.refusal(f"a turn of {role} has {other or 'no text'} as its content", hint)
    return as_written(content), ""


def _is_text_part(part: Any) -> bool:
    """Not a picture, nor a search result that has a text among its fields."""
    if not isinstance(part, dict) or part.get("type") not in _TEXT_PARTS:
        return False
    others = [value for key, value in part.items() if key not in ("type", "text", "thinking")]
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


def _take_switches(row: Row, said: dict[str, Any]) -> dict[str, bool]:
    """On a turn, a label of true or false is a switch too."""
    switches = take_switches(row, said, of_a_turn=True)
    if (truth := truth_of(said.get("label"))) is not None:
        switches["label"] = truth
        del said["label"]
    return switches


def looks_like_turns(value: Any) -> bool:
    """A list, or one of turns that is stored as JSON text."""
    if not (isinstance(value, str) and value.lstrip().startswith("[")):
        return isinstance(value, list)
    try:
        turns = json.loads(value)
    except (ValueError, RecursionError):  # as Python prints it, which is then refused as no JSON
        return bool(re.match(r"\s*\[\{'(role|content|from)':", value))
    return bool(turns) and all(
        isinstance(each, dict) and {"role", "from"} & each.keys() for each in turns
    )
