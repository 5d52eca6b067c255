"""Options whose values have a structure: lists of sources, and a template's arguments."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from launcher.config.layers import canonical
from launcher.config.options import BadValue, reason_of
from launcher.diagnostics import did_you_mean

Weight = Annotated[float, Field(gt=0, le=1e12, allow_inf_nan=False)]


class SourceSpec(BaseModel):
    """One source of data, as the user gave it."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    path: Annotated[str, Field(min_length=1)]
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    weight: Weight | None = None
    max_rows: PositiveInt | None = None


def parse_sources(raw: Any) -> str | tuple[dict[str, Any], ...]:
    """A lone path stays text."""
    if raw == [""]:
        raise BadValue("it is empty", "is a shell variable unset?")
    entries = tuple(map(_source, raw if isinstance(raw, list | tuple) else [raw]))
    if not entries:
        raise BadValue("it names no source")
    return entries[0]["path"] if [list(each) for each in entries] == [["path"]] else entries


def parse_sources_as_json(raw: Any) -> str | tuple[dict[str, Any], ...]:
    try:
        return parse_sources(json.loads(raw) if isinstance(raw, str) else raw)
    except (json.JSONDecodeError, RecursionError):
        raise BadValue("it takes a JSON list", """such as '[{"path": "a.txt"}]'""") from None


def parse_eval_sources(raw: Any) -> str | tuple[dict[str, Any], ...]:
    """As `parse_sources`. A flag gives a source that is more than a path as a JSON object."""
    listed = raw if isinstance(raw, list | tuple) else [raw]
    if "" in listed:
        raise BadValue("it is empty", "is a shell variable unset?")
    entries = source_entries(
        parse_sources([parse_arguments(e) if str(e).startswith('{"') else e for e in listed])
    )
    if any("weight" in each for each in entries):
        raise BadValue("a source has a weight", "every row is evaluated once; take the weight out")
    return parse_sources([each for i, each in enumerate(entries) if each not in entries[:i]])


def _source(raw: Any) -> dict[str, Any]:
    said = {canonical(k): v for k, v in raw.items()} if isinstance(raw, Mapping) else {"path": raw}
    keys = SourceSpec.model_fields
    if unknown := next((key for key in said if key not in keys), None):
        hint = did_you_mean(unknown, keys) or f"a source has {', '.join(keys)}"
        raise BadValue(f"{unknown} is not a key of a source", hint)
    if isinstance(said.get("path"), str | PurePath):
        if "\0" in str(said["path"]):
            raise BadValue("it holds a NUL character")
        said["path"] = os.path.expanduser(said["path"])
    try:
        return SourceSpec(**said).model_dump(exclude_none=True)
    except ValidationError as invalid:
        raise BadValue(
            f"a source's {invalid.errors()[0]['loc'][0]}: {reason_of(invalid)}"
        ) from None


def parse_arguments(raw: Any) -> dict[str, Any] | None:
    try:
        said = json.loads(raw) if isinstance(raw, str) else raw
    except (ValueError, RecursionError):
        said = None
    if not isinstance(said, Mapping):
        raise BadValue("it takes a JSON object", """such as '{"enable_thinking": false}'""")
    return dict(said) or None


def typed_scalar(text: str) -> Any:
    """A template tells false from "false", so a recipe's scalars need their types."""
    try:
        return json.loads(text.lower()) if text.lower() in ("true", "false") else int(text)
    except ValueError:
        return text


def source_entries(data: str | Sequence[dict[str, Any]] | None) -> Sequence[dict[str, Any]]:
    """What `parse_sources` gives, with a lone path as the list of one that it stands for."""
    return [{"path": data}] if isinstance(data, str) else data or ()
