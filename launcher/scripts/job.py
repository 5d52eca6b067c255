"""What a script trains, as a checkpoint's manifest keeps it, and how two such jobs differ.

A job has parts: `model`, `config`, `adapter`, `data`, `arguments` and `command`. Each maps names to
JSON values. Only the parts and names that both jobs have are compared, so a library may gain an
option, and a checkpoint of an earlier release tells less.
"""

import hashlib
import json
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch

from launcher.diagnostics import Diagnostic, LauncherError, error, spelled, warning
from launcher.redaction import HIDDEN, is_secret, redact_assignments, redact_words

JobDescription = dict[str, dict[str, Any]]

_ROWS_COMPARED, _BYTES_COMPARED = 1024, 2**24  # about a second of reading
_MOST_TOLD = 12
# These say how a model was loaded or saved, and not what it computes.
_INCIDENTAL = re.compile(
    r"_.*|.*_version|.*name_or_path|.*_token_id|architectures|auto_mapping|dtype|inference_mode"
    r"|gradient_checkpointing|problem_type|revision|use_cache"
)


def describe(model: Any, output_dir: Path, known_flags: Collection[str] = ()) -> JobDescription:
    """Describes the model and the script's command line, without the flags in `known_flags`."""
    job: JobDescription = {}
    places = {output_dir: "OUTPUT_DIR"}
    source = model_source(model)
    if source:
        places = {source: "MODEL"} | places
    # A model that is loaded from the run's own folder is its result so far, and not its start.
    if source not in (output_dir, *output_dir.glob("checkpoint-*")):
        job["model"] = _weights_in(source) if source else {"name": plain(_name_of(model))}
    if hasattr(config := getattr(model, "config", None), "to_dict"):
        job["config"] = _essentials(config.to_dict())  # type: ignore[union-attr]
    adapters = getattr(model, "peft_config", {})
    job["adapter"] = {"names": sorted(adapters)}
    for adapter in adapters.values():
        for key, value in _essentials(adapter.to_dict()).items():
            # peft makes some of its lists from sets, whose order differs between processes.
            job["adapter"][key] = sorted(value, key=str) if isinstance(value, list) else value
    flags = read_flags(sys.argv[1:], places)
    job["command"] = {key: flags[key] for key in flags if key.lstrip("-") not in known_flags}
    return job


def model_source(model: Any) -> Path | None:
    """Returns the local folder that transformers has loaded the model from, if there is one."""
    name = _name_of(model)
    return Path(name).resolve() if name and os.path.isdir(name) else None


def describe_data(dataset: Any) -> dict[str, Any]:
    """Describes a dataset by its length, and by a digest of rows if reading them runs no code."""
    try:
        length = len(dataset)
    except (TypeError, AttributeError):
        return {}
    datasets = sys.modules.get("datasets")
    is_arrow = datasets is not None and isinstance(dataset, datasets.Dataset)
    if not (length and (is_arrow or isinstance(dataset, list | tuple))):
        return {"rows": length}
    rows = dataset.with_format("arrow") if is_arrow else dataset

    def text_of(place: int) -> bytes:
        if is_arrow:
            return repr(rows[place].to_pylist()).encode()
        return json.dumps(rows[place], default=_as_data, skipkeys=True).encode()

    count = min(max(_BYTES_COMPARED // len(text_of(0)), 2), _ROWS_COMPARED, length)
    digest = hashlib.sha256()
    for index in range(count):
        digest.update(text_of(index * (length - 1) // max(count - 1, 1)))
    return {"rows": length, "digest": digest.hexdigest()[:16]}


def read_flags(words: Sequence[str], places: Mapping[Path, str]) -> dict[str, str]:
    """Maps each flag to the words after it. A path in `places` counts by its role, so may move."""
    values: dict[str, list[str]] = {"operands": []}
    flag = "operands"
    for word in redact_words(words):
        if not word.startswith("--"):
            values[flag].append(word)
            continue
        name, equals, value = word[2:].partition("=")
        flag = f"--{name.replace('-', '_')}"
        values[flag] = [value] if equals else []
    return {
        flag: " ".join(places.get(Path(os.path.realpath(each)), each) for each in following)
        for flag, following in values.items()
        if following != [HIDDEN]
    }


def plain(value: Any) -> Any:
    """Returns a value as JSON that is the same in every process, and holds no secret."""
    value = _as_data(value)
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items() if not _is_a_secret(key, each)}
    if isinstance(value, list):
        return [plain(each) for each in value]
    if isinstance(value, float) and not np.isfinite(value):
        return str(value)
    return redact_assignments(value) if isinstance(value, str) else value


def differences(then: JobDescription, now: JobDescription, *parts: str) -> Iterator[str]:
    """Yields a line for each value that differs in these parts."""
    for part in parts:
        if part not in then or part not in now:
            continue
        before, after = then[part], now[part]
        if part == "command":  # where a flag that is left out is a value too
            before = dict.fromkeys(after) | before
            after = {flag: None for flag, words in before.items() if words} | after
        for key in sorted(before.keys() & after.keys()):
            if before[key] != after[key]:
                name = key if part in ("arguments", "command") else f"the {part}'s {key}"
                yield f"{name}: {_shown(before[key])} -> {_shown(after[key])}"


def another_model_or_data(
    checkpoint: Path, then: JobDescription, now: JobDescription
) -> Diagnostic | None:
    """Returns an error if the checkpoint is of another model or other data. Dropout may differ."""
    config, adapter = (
        {key: value for key, value in now.get(part, {}).items() if "drop" not in key}
        for part in ("config", "adapter")
    )
    now = now | {"config": config, "adapter": adapter}
    if found := list(differences(then, now, "model", "config", "adapter", "data")):
        message = f"{checkpoint} is of another model or other data:{_listed(found)}"
        return error("other-job", message, hint="keep the earlier ones, or use another output_dir")
    return None


def require_the_same_job(then: JobDescription, now: JobDescription, step: int) -> list[Diagnostic]:
    """Refuses any change to a finished run, whose old weights would pass for the new result.

    A switch that is left out, such as one to overwrite a cache, only gives a warning.
    """
    if found := list(differences(then, now, *now)):
        message = (
            f"the run has ended at step {step}, so these would have no effect:{_listed(found)}"
        )
        hint = "keep the earlier values, give it more steps, or use another output_dir"
        raise LauncherError.of("other-job", message, hint=hint)
    return [
        warning("no-effect", f"the run has ended at step {step}, and was trained with {flag}")
        for flag in sorted(then.get("command", {}).keys() - now["command"].keys())
    ]


def _name_of(model: Any) -> str:
    return str(getattr(getattr(model, "config", None), "name_or_path", ""))


def _weights_in(folder: Path) -> dict[str, str]:
    """Describes a local model by its weights, so that its folder may move but not change."""
    from launcher.model.safetensors_io import TensorFiles  # a loop may not use transformers

    files = sorted(folder.glob("*model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    with suppress(LauncherError, RuntimeError):  # a dtype that has no floats, such as packed fp4
        return {"name": "a local folder", "weights": TensorFiles.open(files).fingerprint}
    return {"name": "a local folder"}


def _essentials(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what a config says of the computation, flat, so that parts compare by name too."""
    kept: dict[str, Any] = {}
    for key, value in plain(config).items():
        if _INCIDENTAL.fullmatch(key):
            continue
        if isinstance(value, dict) and "model_type" in value:
            kept |= {f"{key}.{name}": each for name, each in _essentials(value).items()}
        else:
            kept[key] = value
    return kept


def _as_data(value: Any) -> Any:
    """Returns plain data. Another object counts by its class, as its `repr` may hold an address."""
    if isinstance(value, Enum):
        return _as_data(value.value)
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return _as_data(value.tolist())
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _as_data(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_data(each) for each in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_as_data, value), key=str)
    return str(value) if isinstance(value, Path | torch.dtype) else type(value).__name__


def _is_a_secret(key: str, value: Any) -> bool:
    return isinstance(value, str) and is_secret(key, value)


def _shown(value: Any) -> str:
    return spelled(value) or "empty"


def _listed(lines: list[str]) -> str:
    more = [f"and {len(lines) - _MOST_TOLD} more"] if len(lines) > _MOST_TOLD else []
    return "".join(f"\n  {line}" for line in [*lines[:_MOST_TOLD], *more])
