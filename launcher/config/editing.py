"""Changing keys of a profile in place, so that comments, order and layout survive."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from typing import Any

import yaml

from launcher.config.document import Document, Item, load_as_accelerate_does, parse_document
from launcher.diagnostics import LauncherError, Source


class Editor:
    """Edits text in YAML's block style. `section` is a top-level key, or "" for the top level."""

    def __init__(self, document: Document) -> None:
        self._is_json = document.is_json
        self._newline = "\r\n" if "\r\n" in document.text else "\n"
        self._text = "\n".join(document.text.splitlines()).rstrip("\n") + "\n"
        if load_as_accelerate_does(document) is None:
            message = f"{document.top.name} has a YAML tag or a date that accelerate cannot load"
            raise LauncherError.of("cannot-migrate", message, hint="write values as plain text")
        if _needs_flattening(document):
            self._text = _flattened(document)

    def items(self, section: str) -> dict[str, Item]:
        top = _items_of(self._text)
        found = top if not section else top[section].value if section in top else None
        return found if isinstance(found, dict) else {}

    def set(self, section: str, key: str, value: Any) -> None:
        written = yaml.safe_dump(value).removesuffix("...\n").strip()
        if item := self.items(section).get(key):
            if self._loaded(section).get(key) != value or isinstance(item.value, list):
                self._splice(item.key_node.end_mark.index, _end(item.value_node), f": {written}")
        elif siblings := list(self.items(section).values()):
            indent = " " * siblings[0].key_node.start_mark.column
            last = max(_end(sibling.value_node) for sibling in siblings)
            self._after_line(last, f"{indent}{key}: {written}\n")
        else:
            self.remove("", section)
            self._after_line(self._last_value(), f"{section}:\n  {key}: {written}\n")

    def rename(self, section: str, key: str, name: str) -> None:
        node = self.items(section)[key].key_node
        self._splice(node.start_mark.index, node.end_mark.index, name)

    def remove(self, section: str, key: str) -> None:
        """A comment after the value stays, on a line of its own."""
        if item := self.items(section).get(key):
            start, end = item.key_node.start_mark.index, _end(item.value_node)
            rest = self._text[end : self._text.index("\n", end) + 1]
            if "#" in rest:
                self._splice(start, end + rest.index("#"), "")
            else:
                self._splice(start - item.key_node.start_mark.column, end + len(rest), "")

    def result(self) -> str:
        text = self._text
        if self._is_json:
            text = json.dumps(yaml.safe_load(text), indent=2) + "\n"
        return text.replace("\n", self._newline)

    def _loaded(self, section: str) -> dict[str, Any]:
        top = _values_of(self._text)
        return top[section] if section else top

    def _last_value(self) -> int:
        return max(_end(item.value_node) for item in self.items("").values())

    def _after_line(self, index: int, text: str) -> None:
        start = self._text.index("\n", index) + 1
        self._splice(start, start, text)

    def _splice(self, start: int, end: int, text: str) -> None:
        self._text = self._text[:start] + text + self._text[end:]


@lru_cache(maxsize=1)  # the text is read far more often than it changes
def _items_of(text: str) -> dict[str, Item]:
    return parse_document(text, "", Source.PROFILE).items


_values_of = lru_cache(maxsize=1)(yaml.safe_load)


def _end(node: yaml.Node) -> int:
    """A block's own end mark lies past the comments that follow it."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        last = node.value[-1]
        return _end(last[1] if isinstance(last, tuple) else last)
    return int(node.end_mark.index)


def _needs_flattening(document: Document) -> bool:
    tests: list[Callable[[Any], bool]] = [
        lambda event: isinstance(event, yaml.AliasEvent),
        lambda event: isinstance(event, yaml.ScalarEvent) and event.style in ("|", ">"),
    ]
    events = list(yaml.parse(document.text, yaml.SafeLoader))
    return any(test(event) for event in events for test in tests) or any(
        isinstance(event, yaml.MappingStartEvent)
        and event.flow_style
        and not isinstance(following, yaml.MappingEndEvent)
        for event, following in pairwise(events)
    )


def _flattened(document: Document) -> str:
    """Without aliases and flow style. The comments move to the top."""
    text = document.text
    tokens = list(yaml.scan(text, yaml.SafeLoader))
    gaps = [text[one.end_mark.index : other.start_mark.index] for one, other in pairwise(tokens)]
    comments = "".join(f"{line}\n" for gap in gaps for line in re.findall(r"#[^\r\n]*", gap))
    unshared = json.loads(json.dumps(yaml.safe_load(text), default=str))
    return comments + yaml.safe_dump(unshared, sort_keys=False)
