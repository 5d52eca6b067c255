"""Rendering a chat, in the forms of input that its template takes."""

import inspect
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from types import SimpleNamespace
from typing import Any

from transformers.utils import chat_template_utils

from launcher.data.chat.marks import Marked, Piece
from launcher.data.chat.turns import Chat, Turn

# Templates that write today's date get this one, which is Llama 3's own fallback.
_STOPPED_CLOCK = SimpleNamespace(now=lambda: datetime(2024, 7, 26))


class CannotRender(Exception):
    pass


@dataclass(frozen=True)
class Dialect:
    """What a template needs, where it differs from transformers' usual form."""

    content_as_parts: bool = False
    arguments_as_text: bool = False
    no_content_beside_calls: bool = False
    needs_call_ids: bool = False


@dataclass(frozen=True)
class Rendering:
    text: str
    pieces: list[Piece]
    sightings: list[tuple[float, Piece]]


@dataclass(frozen=True)
class Template:
    tokenizer: Any
    arguments: Mapping[str, Any]
    dialect: Dialect = Dialect()

    def render(self, chat: Chat, *, as_a_prompt: bool = False) -> Rendering:
        marked = Marked(chat)
        text = self._apply(chat, as_a_prompt)
        if marked.locate(self._apply(marked.chat, as_a_prompt)) != text:
            raise CannotRender("it rewrites the text, so that the turns cannot be told apart")
        return Rendering(text, marked.pieces, marked.sightings)

    def _apply(self, chat: Chat, as_a_prompt: bool) -> str:
        # transformers lets no function through as an argument, so its own clock is replaced.
        clock, chat_template_utils.datetime = chat_template_utils.datetime, _STOPPED_CLOCK
        try:
            return self.tokenizer.apply_chat_template(
                list(self._messages(chat.turns)),
                tools=chat.tools or None,
                tokenize=False,
                add_generation_prompt=as_a_prompt,
                **self.arguments,
            )
        except Exception as failure:  # a template is a program, and may raise anything
            raise CannotRender(str(failure)) from None
        finally:
            chat_template_utils.datetime = clock

    def _messages(self, turns: list[Turn]) -> Iterator[dict[str, Any]]:
        dialect, calls = self.dialect, 0
        unanswered: list[dict[str, Any]] = []
        for turn in turns:
            content = (
                [{"type": "text", "text": turn.text}] if dialect.content_as_parts else turn.text
            )
            message: dict[str, Any] = {**turn.extras, "role": turn.role, "content": content}
            if turn.reasoning:
                message |= dict.fromkeys(
                    ["reasoning_content", "reasoning", "thinking"], turn.reasoning
                )
            if turn.calls:
                message["tool_calls"] = list(self._calls(turn, first=calls))
                unanswered, calls = list(message["tool_calls"]), calls + len(turn.calls)
                if dialect.no_content_beside_calls and not turn.text:
                    del message["content"]
            if turn.role == "tool" and unanswered:
                message = _answering(unanswered, message.get("tool_call_id")) | message
            yield message

    def _calls(self, turn: Turn, first: int) -> Iterator[dict[str, Any]]:
        for number, call in enumerate(turn.calls, first):
            as_text = self.dialect.arguments_as_text
            arguments = (
                json.dumps(call.arguments, ensure_ascii=False) if as_text else call.arguments
            )
            name = call.id or (f"call{number:05d}" if self.dialect.needs_call_ids else None)
            function = {"name": call.name, "arguments": arguments}
            yield {"type": "function", "function": function} | ({"id": name} if name else {})


def _answering(unanswered: list[dict[str, Any]], call_id: Any) -> dict[str, Any]:
    """Some shapes of data do not say which call a result is for. It is then the next."""
    call = next((each for each in unanswered if each.get("id") == call_id), unanswered[0])
    unanswered.remove(call)
    return {"name": call["function"]["name"]} | (
        {"tool_call_id": call["id"]} if "id" in call else {}
    )


def is_reserved(tokenizer: Any, argument: str) -> bool:
    """For transformers, so that it would change the rendering and not reach the template."""
    taken = inspect.signature(tokenizer.apply_chat_template).parameters
    return argument in (*taken, "messages", "conversations")


def reads(tokenizer: Any, argument: str) -> bool:
    return bool(re.search(rf"\b{re.escape(argument)}\b", str(tokenizer.chat_template)))
