"""What was seen in a source's rows, counted, and what there is to say about it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from launcher.data.rows import place
from launcher.diagnostics import Diagnostic, note, warning
from launcher.terminal import counted

Seen = set[tuple[str, str]]  # in one row: a kind of finding, and its subject

ALPACA_AS = "prompt-format"  # the format that auto chose
APPLIED = "applied"  # an option
BEYOND = "beyond"  # a token that the model has no row for
CAPPED = "rows-capped"
CUT = "rows-cut"
EMPTY_REPLY = "empty-reply"
FORM = "form"  # of a prompt: chat, alpaca, plain, or instruction for plain with a blank line
LOST = "not-rendered"  # a field
STOP = "stop"  # a token that ends a trained reply
STOP_IN_TEXT = "stop-in-text"  # a token
STOP_NOT_WRITTEN = "stop-not-written"  # a token
TAIL = "text-left-over"  # counts tokens
UNLABELLED = "rows-skipped"
UNUSED = "unused-columns"  # a column
ZERO_LABEL = "label-zero"

_REMARKS = {
    LOST: (
        warning,
        "{template} leaves out some or all of {subject} in {rows}",
        "another --chat_template may keep it",
    ),
    CUT: (warning, "{rows} cut at {limit} tokens", "raise --max_length to keep them whole"),
    EMPTY_REPLY: (warning, "an empty reply is context only, in {rows}", None),
    STOP_IN_TEXT: (warning, "a turn's own text holds the stop token {subject}, in {rows}", None),
    ZERO_LABEL: (
        warning,
        "{rows} with label: 0 trained like any other",
        "if 0 marks a reply to avoid, use your own script under `launcher run`",
    ),
    STOP_NOT_WRITTEN: (
        note,
        "{template} ends a reply with no token that stops generation, "
        "so {subject} is taught there, in {rows}",
        None,
    ),
    UNLABELLED: (note, "{rows} left out, having no label", None),
    TAIL: (note, "the last {tokens} left out, which fill no block", None),
    CAPPED: (note, "all after the first {rows} is left out, by max_rows", None),
    f"{ALPACA_AS} chat": (
        note,
        "written as chats, since there are system prompts or histories",
        "--prompt_format chooses another form",
    ),
}


@dataclass
class Findings:
    # By kind and subject: the count, and the file and line of the first.
    found: dict[tuple[str, str], list[Any]] = field(default_factory=dict)

    def add(self, kind: str, subject: str, file: str, line: int, count: int = 1) -> None:
        self.found.setdefault((kind, subject), [0, file, line])[0] += count

    def count(self, kind: str) -> int:
        return sum(entry[0] for (each, _), entry in self.found.items() if each == kind)

    def subjects(self, kind: str) -> list[str]:
        return sorted(subject for each, subject in self.found if each == kind)

    def to_json(self) -> list[Any]:
        return [[*key, *entry] for key, entry in self.found.items()]

    @classmethod
    def from_json(cls, listed: list[Any]) -> Self:
        return cls({(kind, subject): entry for kind, subject, *entry in listed})

    def remarks(self, source: str, template: str, max_length: int) -> Iterator[Diagnostic]:
        for (kind, subject), (count, *first) in sorted(self.found.items()):
            if said := _REMARKS.get(kind) or _REMARKS.get(f"{kind} {subject}"):
                say, text, hint = said
                counts = {"rows": counted(count, "row"), "tokens": counted(count, "token")}
                text = text.format(subject=subject, template=template, limit=max_length, **counts)
                yield say(
                    kind,
                    f"{source}: {text}",
                    *[place(*first)] * (kind not in (TAIL, CAPPED)),
                    hint=hint,
                )
        if columns := self.subjects(UNUSED):
            message = f"{source}: text in these columns is not used: {', '.join(columns)}"
            yield warning(UNUSED, message)
