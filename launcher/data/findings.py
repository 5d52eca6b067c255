"""Counts what was seen in a source's rows, and turns the counts into notes and warnings."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

from launcher.data.rows import place
from launcher.diagnostics import Diagnostic, note, warning
from launcher.terminal import counted

Seen = set[tuple[str, str]]  # in one row: a kind of finding, and its subject


class Kind(StrEnum):
    """What can be found in a row. The comments name a finding's subject, or what it counts."""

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


# The severity and the message of each kind that the user is told of.
_REMARKS: dict[str, tuple[Callable[..., Diagnostic], str]] = {
    Kind.LOST: (warning, "{template} leaves out some or all of {subject} in {rows}"),
    Kind.CUT: (warning, "{rows} cut at {limit} tokens, which loses {loss}"),
    Kind.EMPTY_REPLY: (warning, "an empty reply is not trained on, in {rows}"),
    Kind.STOP_IN_TEXT: (warning, "a turn's own text holds the stop token {subject}, in {rows}"),
    Kind.STOP_NOT_WRITTEN: (
        note,
        "{template} ends a reply with no token that stops generation, "
        "so {subject} is taught there, in {rows}",
    ),
    Kind.UNLABELLED: (note, "{rows} left out, having no label"),
    Kind.SWITCHED_OFF: (note, "{rows} left out, as the column {subject} says"),
    Kind.PASSED_OVER: (note, "passing over {subject}, in {lines}"),
    Kind.TAIL: (note, "the last {tokens} left out, because they do not fill a block"),
    Kind.CAPPED: (note, "all after the first {rows} is left out, by max_rows"),
    "prompt-format chat": (note, "written as chats, since there are system prompts or histories"),
}
_HINTS: dict[str, str] = {
    Kind.LOST: "another --chat_template may keep it",
    Kind.CUT: "raise --max_length to keep them whole",
    Kind.ALPACA_AS: "--prompt_format chooses another form",
}


@dataclass
class Findings:
    # By kind and subject: the count, and the file and line of the first.
    found: dict[tuple[str, str], list[Any]] = field(default_factory=dict)

    def add(self, kind: str, subject: str, file: str, line: int, count: int = 1) -> None:
        self.found.setdefault((kind, subject), [0, file, line])[0] += count

    def update(self, later: Self) -> None:
        for (kind, subject), (count, file, line) in later.found.items():
            self.add(kind, subject, file, line, count)

    def count(self, kind: str) -> int:
        return sum(entry[0] for (each, _), entry in self.found.items() if each == kind)

    def subjects(self, kind: str) -> list[str]:
        return sorted(subject for each, subject in self.found if each == kind)

    def write(self, path: Path) -> None:
        path.write_text(json.dumps([[*key, *entry] for key, entry in self.found.items()]))

    @classmethod
    def read(cls, path: Path) -> Self:
        listed = json.loads(path.read_bytes())
        return cls({(kind, subject): entry for kind, subject, *entry in listed})

    def remarks(self, source: str, template: str, max_length: int) -> Iterator[Diagnostic]:
        lost, read = self.count(Kind.CUT_TOKENS), self.count(Kind.READ_TOKENS)
        loss = f"{lost:,} of {read:,} tokens ({100 * lost / max(read, 1):.3g}%)"
        facts = {"template": template, "limit": max_length, "loss": loss}
        for (kind, subject), (count, *first) in sorted(self.found.items()):
            if remark := _REMARKS.get(kind) or _REMARKS.get(f"{kind} {subject}"):
                severity, text = remark
                counts = {f"{unit}s": counted(count, unit) for unit in ("row", "line", "token")}
                message = f"{source}: {text.format(subject=subject, **facts, **counts)}"
                code = "rows-skipped" if kind in (Kind.SWITCHED_OFF, Kind.PASSED_OVER) else kind
                places = [] if kind in (Kind.TAIL, Kind.CAPPED) else [place(*first)]
                yield severity(code, message, *places, hint=_HINTS.get(kind))
        if columns := self.subjects(Kind.UNUSED):
            message = f"{source}: text in these columns is not used: {', '.join(columns)}"
            yield warning("unused-columns", message)
