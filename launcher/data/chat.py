"""A conversation through the model's template, and where the assistant speaks in it.

The spans come from rendering prefixes of the conversation, so a template needs no markers.
"""

import re
from typing import Any

from jinja2 import TemplateError

from launcher.data.sources import Row
from launcher.diagnostics import LauncherError

Span = tuple[int, int]

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool", "developer")},
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "observation": "tool",
}


class ChatRenderer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        special = {
            token.content for token in tokenizer.added_tokens_decoder.values() if token.special
        }
        self._special = re.compile("|".join(map(re.escape, special)) or r"(?!)")

    def render(
        self, row: Row, turns: Any, train_from: int = 0, tools: Any = None
    ) -> tuple[str, list[Span]]:
        if not self._tokenizer.chat_template:
            message = (
                f"the data holds chats, and {self._tokenizer.name_or_path} has no chat template"
            )
            hint = "pass --chat_template FILE.jinja, or use an instruction-tuned model"
            raise LauncherError.of("no-chat-template", message, hint=hint)
        if not isinstance(turns, list):
            raise row.refusal("a chat must be a list of turns")
        messages = [_message(row, turn) for turn in turns]
        speaks = [
            index
            for index, message in enumerate(messages)
            if message["role"] == "assistant" and index >= max(train_from, 1)
        ]
        if not speaks:
            return "", []
        try:
            text = row.checked(self._apply(messages, tools))
            return text, [self._span(row, text, messages[: i + 1], tools) for i in speaks]
        except (TemplateError, TypeError, ValueError) as refusal:
            raise row.refusal(f"the chat template refuses this row: {refusal}") from None

    def _apply(self, messages: list[Any], tools: Any, *, prompt: bool = False) -> str:
        return self._tokenizer.apply_chat_template(
            messages, tools=tools or None, tokenize=False, add_generation_prompt=prompt
        )

    def _span(self, row: Row, text: str, messages: list[Any], tools: Any) -> Span:
        """From after the generation prompt through the end-of-turn token of the last message."""
        start = _shared_length(self._apply(messages[:-1], tools, prompt=True), text)
        so_far = self._apply(messages, tools)
        if text.startswith(so_far.rstrip()):
            return start, len(so_far.rstrip())
        # The template writes a last turn differently from an earlier one, as with reasoning.
        last_line = messages[-1]["content"].strip().rpartition("\n")[2]
        content = text.find(last_line, start)
        if content >= 0 and (closing := self._special.search(text, content + len(last_line))):
            return start, closing.end()
        raise row.refusal("the assistant's turn cannot be found in the rendered chat")


def _message(row: Row, turn: Any) -> dict[str, Any]:
    if not isinstance(turn, dict):
        raise row.refusal("a turn must be an object with a role and a content")
    fields = {name.strip().lower(): value for name, value in turn.items() if value is not None}
    role = str(fields.pop("role", None) or fields.pop("from", None)).strip().lower()
    content = fields.pop("content", fields.pop("value", "" if "tool_calls" in fields else None))
    if role not in _ROLES:
        raise row.refusal(f"a turn has the role {role}", f"the roles are {', '.join(_ROLES)}")
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        content = "".join(str(part["text"]) for part in content)
    if not isinstance(content, str | int | float):
        raise row.refusal(f"a turn of {role} has no text as its content")
    return fields | {"role": _ROLES[role], "content": str(content).replace("\r\n", "\n")}


def _shared_length(prefix: str, text: str) -> int:
    if text.startswith(prefix):
        return len(prefix)
    return next(
        (i for i, (a, b) in enumerate(zip(prefix, text, strict=False)) if a != b), len(text)
    )
