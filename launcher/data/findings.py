"""What was seen in a source's rows, counted, and what there is to say about it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from launcher.data.rows import place
from launcher.diagnostics import Diagnostic, note, warning
from launcher.terminal import counted

Seen = set[tuple[str, str]]  # in one row: a kind of finding, and its subject

APPLIED = "applied"  # an option
CAPPED = "rows-capped"
CUT = "rows-cut"
EMPTY_REPLY = "empty-reply"
LOST = "not-rendered"  # a field
STOP = "stop"  # a token that ends a trained reply
STOP_NOT_WRITTEN = "stop-not-written"  # a token
TAIL = "text-left-over"  # counts tokens
UNLABELLED = "rows-skipped"
UNUSED = "unused-columns"  # a column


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
            rows = counted(count, "row")
            if kind == LOST:
                message = f"{source}: {template} leaves {subject} out of {rows}"
                yield warning(
                    kind, message, place(*first), hint="another --chat_template may keep it"
                )
            elif kind == CUT:
                message = f"{source}: {rows} cut at {max_length} tokens"
                yield warning(
                    kind, message, place(*first), hint="raise --max_length to keep them whole"
                )
            elif kind == EMPTY_REPLY:
                message = f"{source}: an empty reply is context only, in {rows}"
                yield warning(kind, message, place(*first))
            elif kind == STOP_NOT_WRITTEN:
                message = f"{source}: {template} ends a reply with no token that stops generation, "
                yield note(kind, f"{message}so {subject} is taught there, in {rows}")
            elif kind == UNLABELLED:
                yield note(kind, f"{source}: {rows} left out, having no label", place(*first))
            elif kind == TAIL:
                tokens = counted(count, "token")
                yield note(kind, f"{source}: the last {tokens} left out, which fill no block")
            elif kind == CAPPED:
                yield note(kind, f"{source}: all after the first {rows} is left out, by max_rows")
        if columns := self.subjects(UNUSED):
            message = f"{source}: text in these columns is not used: {', '.join(columns)}"
            yield warning(UNUSED, message)
