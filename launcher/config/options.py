"""Declaring an option once. Its parser, flag, schema entry and line in the docs follow."""

import math
import os
import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, fields, replace
from decimal import Decimal
from enum import Enum
from functools import cache, cached_property
from pathlib import Path, PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Self, Union, cast, get_args, get_origin

from pydantic import ByteSize, TypeAdapter, ValidationError

from launcher.diagnostics import Diagnostic, LauncherError, Origin, Source, did_you_mean, spelled

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# pathlib leaves one slash of a URL's two, and fsspec chains schemes with "::".
URL_SCHEME = re.compile(r"(\w+::)*[a-z][\w+.-]+:(?=/)", re.IGNORECASE | re.ASCII)
USE_A_DISK = "use a folder on a disk or a mounted file system"
REPEATED_FLAGS = ("eval_data",)  # each use adds an item, where any other flag's last use counts
_COMMA_IN_BRACKETS = re.compile(r"<[^<>]*,[^<>]*>|\[[^][]*,[^][]*\]")
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d"


class BadValue(ValueError):
    def __init__(self, reason: str, hint: str | None = None) -> None:
        super().__init__(reason)
        self.hint = hint


@dataclass(frozen=True)
class Option:
    name: str
    annotation: Any
    default: Any
    help: str
    section: str | None = None  # of a profile: "" is its top level, None is "a flag only"
    aliases: tuple[str, ...] = ()
    variable: str | None = None
    spellings: Mapping[str, Any] = field(default_factory=dict)  # in lower case
    refused: Mapping[str, str] = field(default_factory=dict)  # a value in lower case: the way out
    parser: Callable[[Any], Any] | None = None  # for a value with a structure of its own
    verbatim: bool = False  # a list whose items would mean something else if split or trimmed
    remote: bool = True  # whether a request over HTTP may set it
    # Each default below is the safe one, so a declaration that leaves it out does no harm.
    means: Literal["input", "input or Hub name", "output", "checkpoint", "words"] = "input"
    per_start: bool = False  # a resumed run does not inherit it
    per_machine: bool = False  # the machines of one job may differ in it
    affects_training: bool = False  # going back to a checkpoint with another value is another try

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.annotation)

    @cached_property
    def kind(self) -> Any:
        """Returns the annotation without its constraints and its None."""
        return _bare(self.annotation)

    @cached_property
    def choices(self) -> tuple[Any, ...]:
        if get_origin(self.kind) is Literal:
            return get_args(self.kind)
        return tuple(self.kind) if isinstance(self.kind, type(Enum)) else ()

    @property
    def is_list(self) -> bool:
        return get_origin(self.kind) is tuple

    @property
    def is_path(self) -> bool:
        """Whether the value is a path. Free text is, unless it is declared to be words."""
        kind = _bare(get_args(self.kind)[0]) if self.is_list else self.kind
        return kind is str and self.means != "words"

    def parse(self, raw: object) -> Any:
        """Returns the value that `raw` means, from YAML, a flag, a variable, JSON or Python."""
        if self.parser:
            return self.parser(raw)
        if isinstance(raw, PurePath):
            raw = str(raw)
        if isinstance(raw, Mapping) or (isinstance(raw, list | tuple) and not self.is_list):
            raise BadValue("it takes a single value")
        text = spelled(raw).strip()
        if "\0" in text:
            raise BadValue("it holds a NUL character")
        if text and text[0] in _CURLY_QUOTES:
            raise BadValue("it has curly quotes", f"write {text.strip(_CURLY_QUOTES)}")
        if text.lower() in self.refused:
            raise BadValue("it is not supported", self.refused[text.lower()])
        if text.lower() in self.spellings:
            return self.spellings[text.lower()]
        if self.choices:
            return self._choose(text)
        if self.is_list:
            raw = self._items(text, raw)
        elif self.is_path and text.startswith("~"):
            raw = os.path.expanduser(text)
        elif self.kind in (int, float):
            raw = _number(text, whole=self.kind is int)
        elif self.kind is bool:
            raw = text
        try:
            return self.adapter.validate_python(raw)
        except ValidationError as invalid:
            reason = "it takes true or false" if self.kind is bool else reason_of(invalid)
            raise BadValue(reason) from None

    def _items(self, text: str, raw: object) -> tuple[str, ...]:
        items = tuple(filter(None, (part.strip() for part in text.split(","))))
        if self.verbatim and isinstance(raw, list | tuple) and items != tuple(map(spelled, raw)):
            raise BadValue("an item is empty, holds a comma, or has a space at one end")
        if self.verbatim and (found := _COMMA_IN_BRACKETS.search(text)):
            raise BadValue(f"{found[0]} would be split at its comma, which separates the items")
        return items

    def _choose(self, text: str) -> Any:
        names = [str(choice) for choice in self.choices]
        for name, choice in zip(names, self.choices, strict=True):
            if name.lower() == text.lower().replace("-", "_") or name == text.lower():
                return choice
        raise BadValue(f"it takes {', '.join(names)}", did_you_mean(text, names))


def reason_of(invalid: ValidationError) -> str:
    return invalid.errors()[0]["msg"].replace("Input", "it").replace("Value error, ", "")


def _bare(kind: Any) -> Any:
    while get_origin(kind) in (Annotated, Union, UnionType):
        kind = next(part for part in get_args(kind) if part is not NoneType)
    return kind


def _number(text: str, *, whole: bool) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (whole and not number.is_integer()):
        raise BadValue(f"it takes a {'whole ' if whole else ''}number")
    return int(Decimal(text)) if whole else number


def option(default: Any, help: str, **details: Any) -> Any:
    """Returns a field for an `Options` class. `details` are fields of `Option`."""
    return field(default=default, metadata={"help": help, **details})


@dataclass(frozen=True)
class Entry:
    value: Any
    origin: Origin
    written_as: str | None = None  # a word such as `auto`, which stands for the value

    def to_json(self) -> dict[str, Any]:
        value = list(self.value) if isinstance(self.value, tuple) else self.value
        return {"value": value, "source": self.origin.source.value, "where": self.origin.where}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Resolved values, and for each the entries that set it, the winner last."""

    history: Mapping[str, tuple[Entry, ...]] = field(repr=False, compare=False)
    diagnostics: tuple[Diagnostic, ...] = field(default=(), repr=False, compare=False)

    @property
    def declarations(self) -> dict[str, Option]:
        return declared(cast(Hashable, type(self)))

    def origin(self, key: str) -> Origin:
        return self.history[key][-1].origin

    def where(self, key: str) -> str:
        word, where = self.history[key][-1].written_as, self.origin(key).where
        return f"{word}, {where}" if word else where

    def given(self, key: str) -> bool:
        return self.origin(key).source is not Source.DEFAULT

    def overrode(self, key: str) -> list[Entry]:
        """Returns the other values that were given for `key`, the latest first."""
        *earlier, winner = self.history[key]
        return [entry for entry in reversed(earlier) if entry.value != winner.value]

    def amended(self, key: str, value: Any, origin: Origin) -> Self:
        """Returns a copy with a value that was worked out after the merge."""
        given = (each for each in self.history[key] if each.origin.source is not Source.DEFAULT)
        history = {**self.history, key: (*given, Entry(value, origin))}
        return replace(self, history=history, **{key: value})

    def values(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self.history}

    def to_json(self) -> dict[str, Any]:
        return {
            key: entries[-1].to_json()
            | {"overrode": [entry.to_json() for entry in reversed(entries[:-1])]}
            for key, entries in self.history.items()
        }


@cache
def declared(options: Any) -> dict[str, Option]:
    """Returns the options of a dataclass, by name."""
    own = (each for each in fields(options) if each.metadata)
    return {each.name: Option(each.name, each.type, each.default, **each.metadata) for each in own}


def by_any_name(options: Mapping[str, Option]) -> dict[str, Option]:
    return {name: each for each in options.values() for name in (each.name, *each.aliases)}


def as_flags(values: Mapping[str, Any]) -> list[str]:
    """Returns one word for each value, so that none can be taken for a flag or an operand."""
    flags = []
    for key, value in values.items():
        if key in REPEATED_FLAGS and isinstance(value, list | tuple):
            flags += [f"--{key}={spelled(each)}" for each in value]
        else:  # an empty word would be taken for an unset shell variable
            flags.append(f"--{key}={',' if value in ([], ()) else spelled(value)}")
    return flags


def bytes_in(text: str) -> int:
    binary = re.sub(r"([KMGT])(I?B?)$", r"\1iB", text.strip().upper())
    if binary[-1:].isdigit():
        binary += "GiB"
    try:
        count = TypeAdapter(ByteSize).validate_python(binary)
    except ValidationError:
        count = ByteSize(0)
    if count <= 0:
        raise BadValue("it takes an amount of memory", "write it like 80GB")
    return int(count)


def parse_size(raw: object) -> str:
    """Checks an amount of memory, and returns it as typed, so that users know it in a record."""
    bytes_in(text := spelled(raw).strip())
    return text


def local_path(name: str | Path, what: str = "the output") -> Path:
    """Reads a place to write to. A URL is refused, since it would become a folder such as `s3:`."""
    if scheme := URL_SCHEME.match(str(name)):
        message = f"{what} takes a local path, not a URL such as {scheme[0]}//"
        raise LauncherError.of("unsupported", message, hint=USE_A_DISK)
    return Path(name)
