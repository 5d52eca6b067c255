"""OpenAI's, ShareGPT's and transformers' shapes of a chat, as one."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from launcher.data.rows import Row, fields_of, is_no, texts_in

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool", "developer")},
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "ipython"], "tool"),
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = (None, "text", "input_text", "output_text", "thinking")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_WEIGHTS = ("weight", "train", "training", "loss", "loss_mask")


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
    return [_turn(row, turn) for turn in turns]


def read_tools(row: Row, tools: Any) -> list[dict[str, Any]]:
    listed = _objects(row, tools, "tools")
    return [
        each
        if "type" in each and "parameters" not in each
        else {"type": "function", "function": each.get("function", each)}
        for each in listed
    ]


def from_json(row: Row, value: Any, what: str) -> Any:
    """Tables, and many datasets, keep a list or an object as text."""
    if not isinstance(value, str):
        return [] if value is None else value
    try:
        return json.loads(value) if value.strip() else []
    except (ValueError, RecursionError):
        raise row.refusal(f"{what} is text that is not valid JSON: {value[:60]}") from None


def _objects(row: Row, value: Any, what: str) -> list[dict[str, Any]]:
    value = from_json(row, value, what)
    listed = [
        from_json(row, each, what) for each in (value if isinstance(value, list) else [value])
    ]
    if not all(isinstance(each, dict) for each in listed):
        raise row.refusal(f"{what} must be a list of objects")
    return listed


def _turn(row: Row, turn: Any) -> Turn:
    if not isinstance(turn, dict):
        raise row.refusal("a turn must be an object with a role and a content")
    said = {name: value for name, value in fields_of(turn).items() if value is not None}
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
    reasoning = [str(said.pop(key)) for key in _REASONING if key in said]
    return Turn(
        role,
        text,
        reasoning=next(filter(str.strip, [*reasoning, thought]), "").replace("\r\n", "\n"),
        calls=tuple(
            _call(row, call) for each in calls for call in _objects(row, each, "a tool call")
        ),
        is_wanted=_is_wanted(row, said),
        extras=said,
    )


def _text(row: Row, content: Any, role: str) -> tuple[str, str]:
    """The text, and any reasoning among its parts."""
    is_parts = isinstance(content, list) and all(map(_is_text_part, content))
    if is_parts and (content or role != "tool"):
        text, thought = (
            "".join(str(part.get(key) or "") for part in content) for key in ("text", "thinking")
        )
        return text.replace("\r\n", "\n"), thought
    if role == "tool" and isinstance(content, dict | list):
        return json.dumps(content, ensure_ascii=False, default=str), ""
    if not isinstance(content, str | int | float | None):
        hint = "only text parts are read; pictures and sound need a script under `launcher run`"
        raise row.refusal(f"a turn of {role} has no text as its content", hint)
    return "" if content is None else str(content).replace("\r\n", "\n"), ""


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


def _is_wanted(row: Row, said: dict[str, Any]) -> bool:
    """Takes the keys that say so out of `said`."""
    marks = {key: said.pop(key) for key in _WEIGHTS if key in said}
    for key, value in marks.items():
        if str(value).strip().lower() not in ("0", "0.0", "false", "1", "1.0", "true"):
            raise row.refusal(f"a turn has {key}: {value}", "a turn is trained (1) or context (0)")
    return not any(is_no(value) or value in (0, "0", "0.0") for value in marks.values())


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
