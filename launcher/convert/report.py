"""A foreign config's keys, what became of each, and the layers that they make."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from launcher.config.document import Item
from launcher.config.foreign import FOREIGN, hint_for
from launcher.config.layers import Layer, canonical
from launcher.config.recipe import OPTIONS_BY_ANY_NAME, RECIPE_BY_ANY_NAME
from launcher.config.settings import KEYS_BY_ANY_NAME
from launcher.diagnostics import Diagnostic, LauncherError, Origin, Source, error, spelled, warning

Verdict = Literal["carried over", "the default", "no effect", "refused"]


@dataclass(frozen=True)
class Key:
    """A key of the foreign config that has a value. Inside a section it is `section.key`."""

    name: str
    item: Item

    @property
    def own_name(self) -> str:
        """Returns the name without that of its section."""
        return self.name.rpartition(".")[2]

    @property
    def value(self) -> Any:
        return self.item.plain()

    @property
    def word(self) -> str:
        return spelled(self.value).strip().lower()

    @property
    def number(self) -> float:
        try:
            return TypeAdapter(FiniteFloat).validate_python(self.value)
        except ValidationError:
            message = f"{self.name} cannot be {self.word[:60]}: it takes a number"
            raise LauncherError.of("bad-value", message, self.item.origin) from None

    @property
    def is_on(self) -> bool:
        return self.word not in ("false", "no", "off", "none", "0", "0.0")


@dataclass(frozen=True)
class ReportLine:
    key: str
    line: int | None
    verdict: Verdict
    detail: str


@dataclass
class ConversionReport:
    """The verdict on each key so far, and the settings and recipe that they make."""

    top: Origin
    lines: list[ReportLine] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    files: dict[str, tuple[str, Origin]] = field(default_factory=dict)  # text, by its option
    settings: Layer = field(default_factory=lambda: Layer(Source.RECIPE, KEYS_BY_ANY_NAME))
    recipe: Layer = field(default_factory=lambda: Layer(Source.RECIPE, RECIPE_BY_ANY_NAME))

    def carry(self, key: Key, remark: str = "", /, **ours: Any) -> None:
        """Sets our options `ours` on behalf of `key`."""
        for name, value in ours.items():
            self._layer_of(name).read(name, value, key.item.origin)
        values = ", ".join(f"{name}: {spelled(value)[:60]}" for name, value in ours.items())
        self.note(key, "carried over", f"{values}; {remark}" if remark else values)

    def carry_as_a_file(self, key: Key, option: str, text: str) -> None:
        self.files[option] = text, key.item.origin
        self.note(key, "carried over", f"{option}, as a file")

    def has(self, option: str) -> bool:
        return option in self.files or option in self._layer_of(option).entries

    def assume(self, remark: str, **ours: Any) -> None:
        """Sets our options to the other tool's defaults, where the file does not give them."""
        for name, value in ours.items():
            if name not in (layer := self._layer_of(name)).entries:
                layer.read(name, value, Origin(Source.RECIPE, f"{remark} ({self.top.name})"))
                detail = f"{name}: {spelled(value)}; {remark}"
                self.lines.append(ReportLine("(not given)", None, "carried over", detail))

    def note(self, key: Key, verdict: Verdict, detail: str) -> None:
        self.lines.append(ReportLine(key.name, key.item.origin.line, verdict, detail))

    def already(self, key: Key, reason: str) -> None:
        """Records that `key` asks for what we do by default."""
        self.note(key, "the default", reason)

    def ignore(self, key: Key, reason: str) -> None:
        """Records that `key` does not change what is learned."""
        self.note(key, "no effect", reason)

    def refuse(self, key: Key, hint: str) -> None:
        self.note(key, "refused", hint)
        subject = f"{key.name}: {key.value[:60]}" if isinstance(key.value, str) else key.name
        message = f"{subject} cannot be carried over"
        self.diagnostics.append(error("not-convertible", message, key.item.origin, hint=hint))

    def differs(self, message: str, key: Key | None = None, hint: str | None = None) -> None:
        """Warns of a small difference that the user should know of."""
        places = [key.item.origin] if key else []
        self.diagnostics.append(warning("converted-differs", message, *places, hint=hint))

    def judge(self, key: Key) -> None:
        """Gives `key` the verdict that the table of foreign names has for it."""
        name = key.own_name
        if (known := FOREIGN.get(name)) is None:
            names = [*FOREIGN, *RECIPE_BY_ANY_NAME]
            nearest = hint_for(name, (each for each in names if each != name))
            self.refuse(key, nearest or "this key is unknown; remove it if the run can do without")
        elif known.kind == "renamed":
            self.carry(key, **{known.text: key.value})
        elif known.kind == "idle":
            self.ignore(key, known.text)
        elif key.word in known.harmless:
            self.already(key, known.text if known.kind == "always" else "it is off")
        else:
            self.refuse(key, known.hint("--"))

    def _layer_of(self, name: str) -> Layer:
        return self.recipe if name in RECIPE_BY_ANY_NAME else self.settings


class Section:
    """The keys of one mapping that have no verdict yet. `take` hands each out once."""

    def __init__(self, report: ConversionReport, items: Mapping[str, Item], path: str = "") -> None:
        self._report, self._keys = report, dict[str, Key]()
        for name, item in items.items():
            key = Key(path + canonical(name), item)
            if item.value is None and key.name in ("max_length", "max_seq_length"):
                report.refuse(key, "null means rows of any length; give the longest to allow")
            elif item.value in (None, "", [], {}):
                report.ignore(key, "it has no value")
            elif self._keys.setdefault(canonical(name), key) is not key:
                report.refuse(key, "it is given twice, in two spellings")

    def take(self, name: str) -> Key | None:
        return self._keys.pop(name, None)

    def take_all(self, names: str) -> Iterator[Key]:
        return filter(None, map(self.take, names.split()))

    def names(self) -> list[str]:
        return list(self._keys)

    def carry(self, names: str) -> None:
        """Carries over those of `names` that are given. Each is also a name of our option."""
        for key in self.take_all(names):
            self._report.carry(key, **{OPTIONS_BY_ANY_NAME[key.name].name: key.value})

    def ignore(self, names: str, reason: str) -> None:
        for key in self.take_all(names):
            self._report.ignore(key, reason)

    def inside(self, key: Key | None) -> list["Section"]:
        """Returns the mapping under `key` as a section, or a section for each item of its list."""
        if key is None:
            return []
        value = key.item.value
        if isinstance(value, dict):
            return [Section(self._report, value, f"{key.name}.")]
        if isinstance(value, list) and all(isinstance(each, dict) for each in value):
            items = enumerate(value)
            return [Section(self._report, item, f"{key.name}[{i}].") for i, item in items]
        self._report.refuse(key, "it takes indented `key: value` lines")
        return []

    def judge_the_rest(self) -> None:
        while self._keys:
            self._report.judge(self._keys.pop(next(iter(self._keys))))
