"""What we tell users about their input, as data. `terminal` renders it."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from enum import StrEnum
from itertools import islice
from pathlib import Path, PurePath
from typing import Any, Literal, Self

from launcher.redaction import redact, redact_assignments

_NEIGHBOURS_READ = 5000


class Source(StrEnum):
    DEFAULT = "default"
    AUTO = "auto"
    ENVIRONMENT = "environment"
    PROFILE = "profile"
    RECIPE = "recipe"
    SCRIPT = "script"
    COMMAND_LINE = "command line"


@dataclass(frozen=True)
class Origin:
    """Where a value was given: a flag, a variable, an argument, or a line of a file."""

    source: Source
    name: str = ""
    line: int | None = None
    text: str = ""
    saved: bool = False  # given to an earlier start of this run

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", redact(self.name))
        object.__setattr__(self, "text", redact_assignments(self.text))

    @property
    def where(self) -> str:
        if self.line is None:
            return self.name or self.source.value
        return f"{PurePath(self.name).name}:{self.line}"


DEFAULT = Origin(Source.DEFAULT)


@dataclass(frozen=True)
class Diagnostic:
    """A message for the user. It holds no secret, so it may be printed and recorded anywhere."""

    severity: Literal["error", "warning", "note"]
    code: str
    message: str
    places: tuple[Origin, ...] = ()
    hint: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", redact(self.message))
        object.__setattr__(self, "hint", self.hint and redact(self.hint))

    def to_json(self) -> dict[str, Any]:
        in_file = next((place for place in self.places if place.line is not None), None)
        return {
            "severity": self.severity,
            "code": self.code,
            "file": in_file and in_file.name,
            "line": in_file and in_file.line,
            "message": self.message,
            "hint": self.hint,
        }


def error(code: str, message: str, *places: Origin, hint: str | None = None) -> Diagnostic:
    return Diagnostic("error", code, message, places, hint)


def warning(code: str, message: str, *places: Origin, hint: str | None = None) -> Diagnostic:
    return Diagnostic("warning", code, message, places, hint)


def note(code: str, message: str, *places: Origin, hint: str | None = None) -> Diagnostic:
    return Diagnostic("note", code, message, places, hint)


def has_errors(diagnostics: Iterable[Diagnostic]) -> bool:
    return any(diagnostic.severity == "error" for diagnostic in diagnostics)


def did_you_mean(word: str, known: Iterable[str], closeness: float = 0.6) -> str | None:
    by_lower = {name.lower(): name for name in known}
    word = word.lower()
    stem = 2 if closeness <= 0.6 else 5  # a start this long may stand for its one name
    longer = [name for name in by_lower if len(word) > stem and name.startswith(word)]
    close = longer if len(longer) == 1 else get_close_matches(word, by_lower, 1, closeness)
    return f"did you mean {by_lower[close[0]]}?" if close else None


def did_you_mean_path(missing: str) -> str | None:
    """Returns a hint that names a similar entry of the same folder, if there is one."""
    path = Path(missing)
    try:
        beside = [each.name for each in islice(path.parent.iterdir(), _NEIGHBOURS_READ)]
    except (OSError, ValueError):
        return None
    close = get_close_matches(path.name, beside, 1, 0.8)
    return f"did you mean {path.with_name(close[0])}?" if close and close != [path.name] else None


def spelled(value: object) -> str:
    """Returns a value as a user would type it."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Mapping):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, tuple | list):
        return ",".join(map(spelled, value))
    return "unset" if value is None else str(value)


class LauncherError(Exception):
    """An error in the user's input. It is shown as diagnostics, with no traceback."""

    exit_status = 2

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    @classmethod
    def of(cls, code: str, message: str, *places: Origin, hint: str | None = None) -> Self:
        return cls(error(code, message, *places, hint=hint))

    def __str__(self) -> str:
        return "\n".join(
            f"{found.message} ({found.hint})" if found.hint else found.message
            for found in self.diagnostics
            if found.severity == "error"
        )


class RunError(LauncherError):
    """The run started and could not go on."""

    exit_status = 1


class VerificationError(LauncherError):
    """The live model differs from the settings."""

    exit_status = 3
