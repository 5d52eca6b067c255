"""YAML or JSON text as a tree that knows its lines.

Scalars stay text, so that `no`, `1e8` and `"True"` mean what their key needs and not what
YAML 1.1 guesses.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from launcher.diagnostics import Diagnostic, LauncherError, Origin, Source, error

MAX_BYTES = 64 * 1024
MAX_DEPTH = 16
MAX_VALUES = 5_000  # counted after aliases are expanded

_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


@dataclass(frozen=True)
class Item:
    """One key of a mapping. Its value is text, None, a list of values, or a dict of items."""

    value: Any
    origin: Origin
    key_node: yaml.Node
    value_node: yaml.Node

    def plain(self, scalar: Callable[[str], Any] = str) -> Any:
        """Returns the value without origins, with `scalar` applied to the text of each scalar."""

        def strip(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: strip(item.value) for key, item in value.items()}
            if isinstance(value, list):
                return [strip(each) for each in value]
            return None if value is None else scalar(value)

        return strip(self.value)


@dataclass(frozen=True)
class YamlDocument:
    text: str
    top: Origin
    items: dict[str, Item]
    diagnostics: list[Diagnostic]

    @property
    def is_json(self) -> bool:
        return self.top.name.lower().endswith(".json")


def read_document(path: Path, source: Source) -> YamlDocument:
    top = Origin(source, str(path), 1)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as failure:
        raise LauncherError.of("unreadable", f"cannot read {path}: {failure.strerror}") from None
    if len(data) > MAX_BYTES:
        raise LauncherError.of("too-large", f"{path} is larger than {MAX_BYTES // 1024} KiB", top)
    try:
        return parse_document(data.decode("utf-8-sig"), str(path), source)
    except UnicodeDecodeError as failure:
        place = Origin(source, str(path), data.count(b"\n", 0, failure.start) + 1)
        message = f"{path} is not UTF-8 text"
        raise LauncherError.of("encoding", message, place, hint="save it as UTF-8") from None


def parse_document(text: str, name: str, source: Source) -> YamlDocument:
    # JSON may be indented with tabs, which a YAML scanner rejects.
    return _Reader(text.expandtabs(1) if text.lstrip()[:1] == "{" else text, name, source).read()


def load_as_accelerate_does(document: YamlDocument) -> dict[str, Any] | None:
    """Returns the values with YAML 1.1's guesses, or None if PyYAML cannot load them."""
    try:
        return yaml.safe_load(document.text)
    except (yaml.YAMLError, ValueError, KeyError, AttributeError):  # its constructors raise these
        return None


class _Reader:
    def __init__(self, text: str, name: str, source: Source) -> None:
        self.text, self.name, self.source = text, name, source
        self.lines = text.splitlines()
        self.diagnostics: list[Diagnostic] = []
        self.values = 0

    def read(self) -> YamlDocument:
        root = self._compose()
        if root is None:
            raise LauncherError.of("empty", f"{self.name} holds no settings", self._at(0))
        if not isinstance(root, yaml.MappingNode):
            message = f"{self.name} is not a set of `key: value` lines"
            raise LauncherError.of("syntax", message, self._at(root.start_mark.line))
        items = self._value(root, depth=0)
        return YamlDocument(self.text, Origin(self.source, self.name, 1), items, self.diagnostics)

    def _compose(self) -> yaml.Node | None:
        try:
            depth = 0
            for event in yaml.parse(self.text, yaml.SafeLoader):  # the composer would recurse
                depth += isinstance(event, yaml.CollectionStartEvent)
                depth -= isinstance(event, yaml.CollectionEndEvent)
                self._check_limits(depth, line=event.start_mark.line if event.start_mark else 0)
            return yaml.compose(self.text, yaml.SafeLoader)
        except yaml.MarkedYAMLError as failure:
            raise LauncherError(self._syntax_error(failure)) from None
        except (yaml.YAMLError, ValueError, OverflowError) as failure:
            line = self.text.count("\n", 0, getattr(failure, "position", 0))
            message = f"{self.name} is not YAML: {str(failure).splitlines()[0]}"
            raise LauncherError.of("syntax", message, self._at(line)) from None

    def _syntax_error(self, failure: yaml.MarkedYAMLError) -> Diagnostic:
        mark = failure.problem_mark or failure.context_mark
        place = self._at(mark.line if mark else 0)
        if "\\t" in str(failure.problem):
            return error("tab", "YAML does not allow a tab here", place, hint="use spaces")
        for number, line in enumerate(self.lines[: place.line]):
            if re.fullmatch(r"[^\s#{}\[\]%-]((?!:(\s|$)).)*", line) and line.strip() != "...":
                hint = "remove the line, or start it with #; a key needs a space after its colon"
                message = f"the stray line {line.strip()[:60]!r} is not `key: value`"
                return error("stray-line", message, self._at(number), hint=hint)
        problem = ", ".join(filter(None, [failure.context, failure.problem]))
        hint = "check the indentation and the quotes on this line and the one before"
        return error("syntax", f"{self.name} is not valid YAML: {problem}", place, hint=hint)

    def _value(self, node: yaml.Node, depth: int) -> Any:
        self.values += 1
        self._check_limits(depth, node.start_mark.line)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(child, depth + 1) for child in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth)
        return None if node.tag == _NULL else node.value

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Item]:
        items: dict[str, Item] = {}
        merged: dict[str, Item] = {}
        for key, value_node in node.value:
            origin, value = self._at(key.start_mark.line), self._value(value_node, depth + 1)
            if not isinstance(key, yaml.ScalarNode):
                raise LauncherError.of("syntax", "a key must be a plain name", origin)
            if key.tag == _MERGE:
                for mapping in value if isinstance(value, list) else [value]:
                    if not isinstance(mapping, dict):
                        raise LauncherError.of("syntax", "<< merges only mappings", origin)
                    merged = mapping | merged
                continue
            item = Item(value, origin, key, value_node)
            first = items.get(key.value)
            if first and first.value is not None:  # a null is not a value, so it has no duplicate
                lines = f"{first.origin.line} and {origin.line}"
                message = f"duplicate key {key.value}, on lines {lines}"
                hint = "remove one; accelerate would keep the last without a word"
                found = error("duplicate-key", message, origin, first.origin, hint=hint)
                self.diagnostics.append(found)
            items[key.value] = item
        return merged | items

    def _check_limits(self, depth: int, line: int) -> None:
        if depth > MAX_DEPTH:
            message = f"{self.name} is nested more than {MAX_DEPTH} levels deep"
            raise LauncherError.of("too-deep", message, self._at(line))
        if self.values > MAX_VALUES:
            message = f"{self.name} has more than {MAX_VALUES:,} values once aliases are expanded"
            raise LauncherError.of("too-large", message, self._at(line))

    def _at(self, index: int) -> Origin:
        text = self.lines[index].rstrip() if index < len(self.lines) else ""
        return Origin(self.source, self.name, index + 1, text)
