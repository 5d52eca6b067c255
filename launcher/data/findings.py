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
CUT_TOKENS = "tokens-cut"  # counts those that are lost
EMPTY_REPLY = "empty-reply"
FORM = "form"  # of a prompt: chat, alpaca, plain, or instruction for plain with a blank line
LOST = "not-rendered"  # a field
PASSED_OVER = "passed-over"  # what stands in a file and is no row
READ_TOKENS = "tokens-read"  # counts all, before any is cut
STOP = "stop"  # a token that ends a trained reply
STOP_IN_TEXT = "stop-in-text"  # a token
STOP_NOT_WRITTEN = "stop-not-written"  # a token
SWITCHED_OFF = "switched-off"  # the field that leaves a row out
TAIL = "text-left-over"  # counts tokens
UNLABELLED = "rows-skipped"
UNUSED = "unused-columns"  # a column

_REMARKS = {
    LOST: (
        warning,
        "{template} leaves out some or all of {subject} in {rows}",
        "another --chat_template may keep it",
    ),
    CUT: (
        warning,
        "{rows} cut at {limit} tokens, which loses {loss}",
        "raise --max_length to keep them whole",
    ),
    EMPTY_REPLY: (warning, "an empty reply is context only, in {rows}", None),
    STOP_IN_TEXT: (warning, "a turn's own text holds the stop token {subject}, in {rows}", None),
    STOP_NOT_WRITTEN: (
        note,
        "{template} ends a reply with no token that stops generation, "
        "so {subject} is taught there, in {rows}",
        None,
    ),
    UNLABELLED: (note, "{rows} left out, having no label", None),
    SWITCHED_OFF: (note, "{rows} left out, as the column {subject} says", None),
    PASSED_OVER: (note, "passing over {subject}, in {lines}", None),
    TAIL: (note, "the last {tokens} left out, which fill no block", None),
    CAPPED: (note, "all after the first {rows} is left out, by max_rows", None),
    f"{ALPACA_AS} chat": (
        note,
        "written as chats, since there are system prompts or histories",
        "--prompt_format chooses another form",
    ),
}

_CODES = {SWITCHED_OFF: UNLABELLED, PASSED_OVER: UNLABELLED}  # where a kind is not its own code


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
        lost, read = self.count(CUT_TOKENS), self.count(READ_TOKENS)
        loss = f"{lost:,} of {read:,} tokens ({100 * lost / max(read, 1):.3g}%)"
        for (kind, subject), (count, *first) in sorted(self.found.items()):
            if said := _REMARKS.get(kind) or _REMARKS.get(f"{kind} {subject}"):
                say, text, hint = said
                counts = {f"{unit}s": counted(count, unit) for unit in ("row", "line", "token")}
                text = text.format(
                    subject=subject, template=template, limit=max_length, loss=loss, **counts
                )
                places = [] if kind in (TAIL, CAPPED) else [place(*first)]
                yield say(_CODES.get(kind, kind), f"{source}: {text}", *places, hint=hint)
        if columns := self.subjects(UNUSED):
            message = f"{source}: text in these columns is not used: {', '.join(columns)}"
            yield warning(UNUSED, message)
