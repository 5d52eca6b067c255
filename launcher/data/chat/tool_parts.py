"""Anthropic's form of tool use, where calls and results are parts of a turn's content."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any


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
        if calls := [_call(part) for part in parts if _type(part) == "tool_use"]:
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


def _call(part: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in part.items() if key not in ("cache_control", "caller")}


def _result(part: dict[str, Any]) -> dict[str, Any]:
    return {
        "role": "tool",
        "content": part.get("content") or "",
        "tool_call_id": part.get("tool_use_id"),
        "is_error": part.get("is_error") or None,
    }
