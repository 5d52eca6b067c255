"""Rewriting a profile for FSDP2 in place, with the same meaning here and under plain accelerate."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any

import yaml

from launcher.config import settings as keys
from launcher.config.check import check_document
from launcher.config.document import Item, YamlDocument, load_as_accelerate_does, parse_document
from launcher.config.layers import canonical
from launcher.config.profile import FOREIGN_KEYS, full_name, profile_layer
from launcher.config.resolve import Request, resolve
from launcher.config.settings import KEYS_BY_ANY_NAME, SETTINGS, Settings, Strategy
from launcher.diagnostics import Diagnostic, LauncherError, Source, note, spelled, warning

_values_of = lru_cache(maxsize=1)(yaml.safe_load)

_FSDP1_ONLY = {
    "fsdp_use_orig_params": "FSDP2 always keeps the original parameters",
    "fsdp_limit_all_gathers": "FSDP2 always bounds the gathered units",
}
_MESH_SIZES = (keys.REPLICATE_SIZE, keys.SHARD_SIZE)
_NEED_FSDP = (keys.OFFLOAD, keys.RECOMPUTES, "fsdp_reduce_dtype")
_SHORTHANDS = ("fsdp", "fsdp_mixed_precision", "fp16")


def migrate(document: YamlDocument) -> tuple[str, list[Diagnostic]]:
    """Returns the profile's text for FSDP2, and diagnostics for what did not carry over."""
    layer = profile_layer(document)
    settings = resolve(Request(base=[layer]))
    if not settings.use_fsdp:
        return document.text, [note("no-fsdp", "this profile does not use FSDP: nothing changes")]

    count_is_open = layer.get("num_processes") in (None, "auto")
    values = {key: getattr(settings, key) for key in layer.entries if key in SETTINGS}
    if count_is_open:  # the resolved sizes are those of a made-up count
        values |= {key: layer.get(key) for key in _MESH_SIZES if key in values}
    values["num_processes"] = layer.get("num_processes") or "auto"
    if "gpu_ids" in values:
        values["gpu_ids"] = spelled(settings.gpu_ids) or "all"
    values |= _implied(settings) | _for_fsdp2(settings)
    values |= _strategy(settings, count_is_open=count_is_open)

    editor = Editor(document)
    strategy_key = keys.RESHARD if values[keys.STRATEGY] is None else keys.STRATEGY
    _use_current_names(editor, strategy_key)
    for key, value in values.items():
        section = KEYS_BY_ANY_NAME[key].section or keys.TOP
        if value is None:
            editor.remove(section, key)
        else:
            editor.set(section, key, spelled(value) if isinstance(value, str | tuple) else value)

    text = editor.result()
    _, remaining = check_document(parse_document(text, document.top.name, Source.PROFILE))
    if causes := "; ".join(found.message for found in remaining if found.severity == "error"):
        message = f"the migrated file would be refused: {causes}"
        raise LauncherError.of("cannot-migrate", message, document.top, hint="mend that first")
    differs = [
        warning(found.code, found.message, hint=found.hint)  # its lines are not in the old file
        for found in remaining
        if found.code == "stock-differs"
    ]
    return text, [*_report_changes(settings, values, text), *differs]


class Editor:
    """Edits text in YAML's block style. `section` is a top-level key, or "" for the top level.

    It splices the text, because a ruamel.yaml round trip drops the comments below a removed key,
    changes the indentation, and writes the string "no" as what accelerate reads as false.
    """

    def __init__(self, document: YamlDocument) -> None:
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
            top = _values_of(self._text)
            if (top[section] if section else top).get(key) != value or isinstance(item.value, list):
                self._splice(item.key_node.end_mark.index, _end(item.value_node), f": {written}")
        elif siblings := list(self.items(section).values()):
            indent = " " * siblings[0].key_node.start_mark.column
            last = max(_end(sibling.value_node) for sibling in siblings)
            self._after_line(last, f"{indent}{key}: {written}\n")
        else:
            self.remove("", section)
            last = max(_end(item.value_node) for item in self.items("").values())
            self._after_line(last, f"{section}:\n  {key}: {written}\n")

    def rename(self, section: str, key: str, name: str) -> None:
        node = self.items(section)[key].key_node
        self._splice(node.start_mark.index, node.end_mark.index, name)

    def remove(self, section: str, key: str) -> None:
        """Removes a key. A comment after its value stays, on a line of its own."""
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

    def _after_line(self, index: int, text: str) -> None:
        start = self._text.index("\n", index) + 1
        self._splice(start, start, text)

    def _splice(self, start: int, end: int, text: str) -> None:
        self._text = self._text[:start] + text + self._text[end:]


@lru_cache(maxsize=1)  # the text is read far more often than it changes
def _items_of(text: str) -> dict[str, Item]:
    return parse_document(text, "", Source.PROFILE).items


def _end(node: yaml.Node) -> int:
    """Returns the index where a value ends. A block's own end mark lies past later comments."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        last = node.value[-1]
        return _end(last[1] if isinstance(last, tuple) else last)
    return int(node.end_mark.index)


def _needs_flattening(document: YamlDocument) -> bool:
    """Whether the text has an alias, a block scalar or a `{...}` mapping that holds a key."""
    for event, following in pairwise(yaml.parse(document.text, yaml.SafeLoader)):
        is_block_scalar = isinstance(event, yaml.ScalarEvent) and event.style in ("|", ">")
        is_flow = isinstance(event, yaml.MappingStartEvent) and event.flow_style
        is_empty = isinstance(following, yaml.MappingEndEvent)
        if isinstance(event, yaml.AliasEvent) or is_block_scalar or (is_flow and not is_empty):
            return True
    return False


def _flattened(document: YamlDocument) -> str:
    """Returns the text without aliases and flow style. Its comments move to the top."""
    text = document.text
    tokens = list(yaml.scan(text, yaml.SafeLoader))
    gaps = [text[one.end_mark.index : other.start_mark.index] for one, other in pairwise(tokens)]
    comments = "".join(f"{line}\n" for gap in gaps for line in re.findall(r"#[^\r\n]*", gap))
    unshared = json.loads(json.dumps(yaml.safe_load(text), default=str))
    return comments + yaml.safe_dump(unshared, sort_keys=False)


def _use_current_names(editor: Editor, strategy_key: str) -> None:
    for name in editor.items(keys.TOP):
        if name != canonical(name):
            editor.rename(keys.TOP, name, canonical(name))
    for section in (keys.TOP, *keys.SECTION_PREFIXES):
        for name, item in editor.items(section).items():
            key = full_name(section, name)
            option = KEYS_BY_ANY_NAME.get(key)
            if option is None and (key in keys.SECTION_PREFIXES or key in FOREIGN_KEYS):
                continue
            current = option.name if option else key
            if current == keys.STRATEGY:
                current = strategy_key
            obsolete = not option or key in _SHORTHANDS or option.section != section
            repeated = name != current and current in editor.items(section)
            if obsolete or repeated or (item.value is None and section != keys.TOP):
                editor.remove(section, name)
            elif name != current:
                editor.rename(section, name, current)


def _implied(settings: Settings) -> dict[str, Any]:
    """Returns the values that we infer, and that plain accelerate must be told."""
    names = (keys.WRAP_POLICY, "fsdp_offload_params", "mixed_precision")
    values = {key: getattr(settings, key) for key in names if settings.given(key)}
    if settings.dynamo_backend != "no":
        key = "dynamo_use_regional_compilation"
        values[key] = settings.dynamo_use_regional_compilation
    elif settings.given("dynamo_backend"):
        values |= {key: None for key, each in SETTINGS.items() if each.section == keys.DYNAMO}
    return values


def _for_fsdp2(settings: Settings) -> dict[str, Any]:
    """Returns the values for FSDP2, with the defaults that differ from FSDP1's spelled out."""
    values: dict[str, Any] = {"fsdp_version": 2, **dict.fromkeys(_FSDP1_ONLY)}
    if settings.fsdp_sync_module_states or settings.fsdp_cpu_ram_efficient_loading:
        values["fsdp_sync_module_states"] = None
    else:
        values["fsdp_cpu_ram_efficient_loading"] = False
    if settings.fsdp_version == 1:
        backward = settings.fsdp_backward_prefetch
        values["fsdp_backward_prefetch"] = backward if backward == "NO_PREFETCH" else None
        values["fsdp_state_dict_type"] = settings.fsdp_state_dict_type
    return values


def _strategy(settings: Settings, *, count_is_open: bool) -> dict[str, Any]:
    strategy, mesh = settings.fsdp_sharding_strategy, settings.mesh
    if strategy is Strategy.NO_SHARD:
        values: dict[str, Any] = {keys.STRATEGY: strategy, keys.RESHARD: None}
        # DDP is plain accelerate's NO_SHARD without FSDP1.
        if not any(getattr(settings, key) for key in _NEED_FSDP):
            values |= {"distributed_type": "MULTI_GPU", **dict.fromkeys(_MESH_SIZES)}
        return values
    values = {
        keys.STRATEGY: strategy if strategy.is_hybrid else None,
        keys.RESHARD: strategy.reshards,
    }
    is_known = not count_is_open or settings.given(keys.REPLICATE_SIZE)
    if strategy.is_hybrid and is_known and mesh.replicas > 1 and mesh.shards > 1:
        values |= {keys.STRATEGY: None, keys.GROUP_SIZE: None, keys.REPLICATE_SIZE: mesh.replicas}
        values[keys.SHARD_SIZE] = settings.parallelism_config_dp_shard_size
    return values


def _report_changes(settings: Settings, values: dict[str, Any], text: str) -> Iterator[Diagnostic]:
    for key, reason in _FSDP1_ONLY.items():
        if settings.given(key):
            severity = note if getattr(settings, key) else warning
            yield severity("dropped", f"{key} is dropped: {reason}", settings.origin(key))
    key = "fsdp_sync_module_states"
    if settings.given(key) and values.get(key) is None:
        message = f"{key} is dropped: plain accelerate does not read it on FSDP2"
        yield note("dropped", message, settings.origin(key))
    key = "fsdp_backward_prefetch"
    if settings.fsdp_backward_prefetch == "BACKWARD_POST":
        message = f"{key}: BACKWARD_POST does not exist on FSDP2, and becomes BACKWARD_PRE"
        yield warning("dropped", message, settings.origin(key))
    elif settings.given(key) and key in values and values[key] is None:
        message = f"{key} is dropped: BACKWARD_PRE is FSDP2's default"
        yield note("dropped", message, settings.origin(key))
    if settings.fsdp_version == 1 and "FSDP1" in text.upper():
        yield note("comments", "comments are kept as they were, and some still speak of FSDP1")
    if values["distributed_type"] == "MULTI_GPU":
        message = "NO_SHARD becomes distributed_type: MULTI_GPU, which plain accelerate can run"
        hint = "fsdp_config stays for when you turn FSDP on; parallelism_config cannot say NO_SHARD"
        yield note("no-shard", message, settings.origin(keys.STRATEGY), hint=hint)
