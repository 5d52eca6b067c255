"""Layers of values, and their merge: a later layer wins, key by key."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from launcher.config.foreign import hint_for
from launcher.config.options import BadValue, Entry, Option, Options
from launcher.diagnostics import DEFAULT, Diagnostic, Origin, Source, error, note, spelled, warning

Resolved = TypeVar("Resolved", bound=Options)


def canonical(name: str) -> str:
    return name.strip().lower().replace("-", "_")


@dataclass
class Layer:
    """The values from one source. Problems are collected, so that the user sees all at once."""

    source: Source
    known: Mapping[str, Option] = field(repr=False)
    entries: dict[str, Entry] = field(default_factory=dict)
    diagnostics: list[Diagnostic] = field(default_factory=list)

    @classmethod
    def of(
        cls, source: Source, known: Mapping[str, Option], values: Iterable[tuple[str, Any, str]]
    ) -> Self:
        """Returns a layer from triples of a key, its raw value and where it was given."""
        layer = cls(source, known)
        for name, raw, where in values:
            layer.read(name, raw, Origin(source, where))
        return layer

    def copy(self) -> Self:
        return type(self)(self.source, self.known, dict(self.entries), list(self.diagnostics))

    def get(self, key: str) -> Any:
        return self.entries[key].value if key in self.entries else None

    def read(self, name: str, raw: Any, origin: Origin) -> None:
        """Parses `raw` as the option `name`, and sets it or records why it is refused."""
        option = self.known.get(canonical(name))
        if option is None:
            hint = hint_for(canonical(name), (each.name for each in self.known.values()))
            self.refuse("unknown-key", f"{name} is not a setting", origin, hint=hint)
        elif raw == "" and self.source is Source.COMMAND_LINE:
            self.refuse("bad-value", f"{name} is empty", origin, hint="is a shell variable unset?")
        elif raw is not None and raw != "":
            try:
                self.assign(option.name, option.parse(raw), origin)
            except BadValue as bad:
                is_section = isinstance(raw, Mapping) and not option.parser
                shown = "a section" if is_section else spelled(raw)[:80]
                message = f"{name} cannot be {shown}: {bad}"
                self.refuse("bad-value", message, origin, hint=bad.hint or option.help)

    def assign(self, key: str, value: Any, origin: Origin) -> None:
        """Sets `key`. If this layer already has another value for it, that is a conflict."""
        first = self.entries.setdefault(key, Entry(value, origin))
        if first.value != value:
            self.conflict(key, first, Entry(value, origin))

    def imply(self, key: str, value: Any, origin: Origin) -> None:
        """Sets `key`, unless this layer has it."""
        self.entries.setdefault(key, Entry(value, origin))

    def conflict(self, subject: str, first: Entry, second: Entry) -> None:
        one, other = (f"{spelled(each.value)} ({each.origin.where})" for each in (first, second))
        message = f"{subject} is given twice and the two disagree: {one} and {other}"
        self.refuse("conflict", message, second.origin, first.origin, hint="remove one of the two")

    def refuse(self, code: str, message: str, *places: Origin, hint: str | None = None) -> None:
        self.diagnostics.append(error(code, message, *places, hint=hint))

    def warn(self, code: str, message: str, *places: Origin, hint: str | None = None) -> None:
        self.diagnostics.append(warning(code, message, *places, hint=hint))


class Merge:
    """A stack of layers that the rules complete and check, before `freeze` ends it."""

    def __init__(self, options: Mapping[str, Option], layers: Iterable[Layer]) -> None:
        self.layers = list(layers)
        self.defaults = {key: option.default for key, option in options.items()}
        self.diagnostics = [found for layer in self.layers for found in layer.diagnostics]
        self._history = {
            key: [layer.entries[key] for layer in self.layers if key in layer.entries]
            for key in options
        }

    def __getitem__(self, key: str) -> Any:
        return self._history[key][-1].value if self._history[key] else self.defaults[key]

    def origin(self, key: str) -> Origin:
        return self._history[key][-1].origin if self._history[key] else DEFAULT

    def given(self, key: str) -> bool:
        return self.origin(key).source is not Source.DEFAULT

    def level(self, key: str) -> int:
        """Returns the index of the last layer that has `key`, or -1 if none does."""
        return max((i for i, layer in enumerate(self.layers) if key in layer.entries), default=-1)

    def as_of(self, level: int, key: str) -> Any:
        """Returns the value that `key` had before any layer after `level`."""
        values = [layer.get(key) for layer in self.layers[: level + 1] if key in layer.entries]
        return values[-1] if values else self.defaults[key]

    def force(self, key: str, value: Any, origin: Origin) -> None:
        """Sets a value that follows from others. The given one stays in the history."""
        if self[key] != value:
            self._history[key].append(Entry(value, origin))

    def restate(self, key: str, value: Any) -> None:
        """Replaces a word such as `auto` by the value that it stands for."""
        origin = self.origin(key)
        self._history[key][-1:] = [Entry(value, origin, written_as=self[key])]

    def set_aside(self, key: str, value: Any, *, cause: str) -> None:
        """Replaces an earlier layer's value, because a later layer changed `cause`."""
        message = (
            f"{key}: {spelled(self[key])} becomes {spelled(value) or 'none'}, because {cause} is "
            f"now {spelled(self[cause])} ({self.origin(cause).where})"
        )
        self.note("set-aside", message, key)
        self.force(key, value, self.origin(cause))

    def withdraw(self, key: str, *, cause: str) -> None:
        """Returns `key` to its default, as if never given, because a later layer set `cause`."""
        message = (
            f"{key}: {spelled(self[key])} is overridden by {cause} ({self.origin(cause).where})"
        )
        self.note("set-aside", message, key)
        self._history[key].append(Entry(self.defaults[key], DEFAULT))

    def warn(self, code: str, message: str, key: str, hint: str | None = None) -> None:
        self.diagnostics.append(warning(code, message, self.origin(key), hint=hint))

    def note(self, code: str, message: str, key: str, hint: str | None = None) -> None:
        self.diagnostics.append(note(code, message, self.origin(key), hint=hint))

    def refuse(self, code: str, message: str, *keys: str, hint: str | None = None) -> None:
        self.diagnostics.append(error(code, message, *map(self.origin, keys), hint=hint))

    def freeze(self, into: type[Resolved]) -> Resolved:
        history = {
            key: tuple(entries) or (Entry(self.defaults[key], DEFAULT),)
            for key, entries in self._history.items()
        }
        values = {key: self[key] for key in history}
        return into(history=history, diagnostics=tuple(self.diagnostics), **values)
