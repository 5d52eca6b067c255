"""Renders a chat with its template, and finds each piece of content in the result.

A mark is made of digits, which no escaping or change of case alters. It goes inside any tags and
punctuation at the edges of a text, since templates look at those.
"""

import inspect
import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from types import SimpleNamespace
from typing import Any

from transformers.utils import chat_template_utils

from launcher.data.chat.turns import REASONING_KEYS, Call, Chat, Turn

TOOL_LIST, CALL, REASONING = "tools", "tool_calls", "reasoning_content"
_CONTENT_NAMES = {"tool": "tool output", "system": "system prompt"}

_SALT = "7391506248173"
_MARK = re.compile(rf"{_SALT}(\d{{8}})")
_OPENING = re.compile(r"(?:<[^<>\s]{1,40}>|/\w{1,20}|\W)*+")  # also switches such as /think
_SWITCHES = re.compile(r"\s*(/\w{1,20}\s*)+")
_CLOSING_REVERSED = re.compile(r"(?:>[^<>\s]{1,40}<|\w{1,20}/|\W)*+")
_LONGEST_CLOSING = 256

# Templates that write today's date get this one, which is Llama 3's own fallback.
_STOPPED_CLOCK = SimpleNamespace(now=lambda: datetime(2024, 7, 26))


@dataclass
class Piece:
    """One piece of a chat's content, such as a turn's text, and its place in the rendering."""

    turn: int  # -1 for the list of tools
    field: str
    before: str  # its own text outside the marks
    after: str
    start: int | None = None  # in the rendering; None if that end of it is lost
    end: int | None = None

    @property
    def place(self) -> tuple[int, int] | None:
        known = [each for each in (self.start, self.end) if each is not None]
        return (known[0], known[-1]) if known else None


class CannotRender(Exception):
    """The template fails on a chat, or writes it so that its replies cannot be found."""


@dataclass(frozen=True)
class Dialect:
    """The form of input that a template needs, where it differs from transformers' usual one."""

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
        text = self._apply(chat, as_a_prompt)
        # Some templates find the last question by comparing turns, so a repeated one must be equal.
        for keeps_repeats_equal in (False, True):
            marked = _MarkedChat(chat, keeps_repeats_equal)
            if marked.locate(self._apply(marked.chat, as_a_prompt)) == text:
                return Rendering(text, marked.pieces, marked.sightings)
        raise CannotRender("it rewrites the text, so that the turns cannot be told apart")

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
            message: dict[str, Any] = {**turn.extras, "role": turn.role, "content": turn.text}
            if dialect.content_as_parts:
                message["content"] = [{"type": "text", "text": turn.text}]
            if turn.reasoning:
                message |= dict.fromkeys(REASONING_KEYS, turn.reasoning)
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
            function: dict[str, Any] = {"name": call.name, "arguments": call.arguments}
            if self.dialect.arguments_as_text:
                function["arguments"] = json.dumps(call.arguments, ensure_ascii=False)
            name = call.id or (f"call{number:05d}" if self.dialect.needs_call_ids else None)
            yield {"type": "function", "function": function} | ({"id": name} if name else {})


def is_reserved(tokenizer: Any, argument: str) -> bool:
    """Whether transformers takes this argument itself, so that it never reaches the template."""
    taken = inspect.signature(tokenizer.apply_chat_template).parameters
    return argument in (*taken, "messages", "conversations")


def reads(tokenizer: Any, argument: str) -> bool:
    return bool(re.search(rf"\b{re.escape(argument)}\b", str(tokenizer.chat_template)))


def _answering(unanswered: list[dict[str, Any]], call_id: Any) -> dict[str, Any]:
    """Returns the name and id of a result's call. If the data names none, it is the next one."""
    call = next((each for each in unanswered if each.get("id") == call_id), unanswered[0])
    unanswered.remove(call)
    name = {"name": call["function"]["name"]}
    return name | {"tool_call_id": call["id"]} if "id" in call else name


class _MarkedChat:
    """A copy of a chat that has a numbered mark at both ends of each piece of content."""

    def __init__(self, chat: Chat, keeps_repeats_equal: bool) -> None:
        self._keeps_repeats_equal = keeps_repeats_equal
        self._numbers: dict[str | int, int] = {}
        self._sharing: dict[int, deque[Piece]] = defaultdict(deque)  # the pieces with a number
        self.pieces: list[Piece] = []
        self.sightings: list[tuple[float, Piece]] = []  # every place inside a piece, repeats too
        turns = [self._turn(index, turn) for index, turn in enumerate(chat.turns)]
        self.chat = Chat(turns, [self._tool(tool) for tool in chat.tools])

    def locate(self, marked: str) -> str:
        """Gives each piece its place, and returns the rendering without the marks."""
        text, removed = _MARK.sub("", marked), 0
        for mark in _MARK.finditer(marked):
            position, (number, is_end) = mark.start() - removed, divmod(int(mark[1]), 2)
            sharing, removed = self._sharing[number], removed + len(mark[0])
            if len(sharing) > 1 and sharing[0].end is not None:
                sharing.popleft()
            piece = sharing[0]
            self.sightings.append((position + (-0.5 if is_end else 0.5), piece))
            if is_end and piece.end is None:
                is_written = text.startswith(piece.after, position)
                piece.end = position + len(piece.after) if is_written else position
            elif not is_end and piece.place is None:
                is_written = text.endswith(piece.before, 0, position)
                piece.start = position - len(piece.before) if is_written else position
        return text

    def _turn(self, index: int, turn: Turn) -> Turn:
        thought, closing, text = "", "", turn.text
        if turn.role == "assistant":  # many templates keep the answer and drop the thought
            thought, closing, text = text.rpartition("</think>")
        label = _CONTENT_NAMES.get(turn.role, f"{turn.role} content")
        reasoning = self._mark(turn.reasoning, index, REASONING)
        text = self._mark(thought, index, REASONING) + closing + self._mark(text, index, label)
        calls = tuple(
            Call(self._mark(call.name, index, CALL), self._leaves(call.arguments, index), call.id)
            for call in turn.calls
        )
        return replace(turn, reasoning=reasoning, text=text, calls=calls)

    def _leaves(self, value: Any, turn: int) -> Any:
        if isinstance(value, dict):
            return {key: self._leaves(each, turn) for key, each in value.items()}
        if isinstance(value, list):
            return [self._leaves(each, turn) for each in value]
        return self._mark(value, turn, CALL) if isinstance(value, str) else value

    def _tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        """Marks a tool by its description if it has one, since templates may look a name up."""
        if isinstance(function := tool.get("function"), dict):
            for key in ("description", "name"):
                if isinstance(text := function.get(key), str) and text.strip():
                    return tool | {"function": function | {key: self._mark(text, -1, TOOL_LIST)}}
        return tool

    def _mark(self, text: str, turn: int, field: str) -> str:
        head = _OPENING.match(text).end()  # type: ignore[union-attr]
        tail = len(text) - _CLOSING_REVERSED.match(text[:-_LONGEST_CLOSING:-1]).end()  # type: ignore[union-attr]
        if head >= tail:  # it has no word outside of tags
            is_switches = field in ("system prompt", "user content") and _SWITCHES.fullmatch(text)
            if field == REASONING or is_switches or not text.strip():
                return text
            head, tail = len(text) - len(text.lstrip()), len(text.rstrip())
        key = text if self._keeps_repeats_equal and field == "user content" else len(self.pieces)
        number = self._numbers.setdefault(key, len(self.pieces))
        before = "" if field == REASONING else text[:head].lstrip()  # <think> may be the prompt's
        self.pieces.append(Piece(turn, field, before, text[tail:].rstrip()))
        self._sharing[number].append(self.pieces[-1])
        opening, closing = f"{_SALT}{2 * number:08d}", f"{_SALT}{2 * number + 1:08d}"
        return text[:head] + opening + text[head:tail] + closing + text[tail:]
