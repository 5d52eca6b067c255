"""Writing a model's or an adapter's weights as the source stores them, and checking the result."""

import json
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from launcher.diagnostics import Diagnostic, RunError, warning
from launcher.model.assets import CONFIG, edit_config
from launcher.model.build import build_model
from launcher.model.load import meta_weights
from launcher.model.safetensors_io import TensorFiles, dtype_name, write_tensor_files
from launcher.model.spec import ModelSpec
from launcher.model.state_dict_adapter import Layout, converters_of, stays_in_fp32
from launcher.model.stored import ADAPTER_WEIGHTS, StoredModel
from launcher.runs.files import appearing_whole
from launcher.storage.bucket import (
    is_in_a_bucket,
    uploading_a_model,
)
from launcher.terminal import size

Weights = Mapping[str, torch.Tensor]
Keyed = tuple[str, torch.Tensor]

_SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class OnDemand(Weights):
    """Weights that are fetched when they are asked for, and not kept."""

    names: Collection[str]
    fetch: Callable[[str], torch.Tensor]

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.fetch(name)

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


@contextmanager
def model_folder(folder: Path) -> Iterator[Path]:
    """Yields a folder to fill, which appears at `folder` once it is whole and on the disk."""
    try:
        write = uploading_a_model if is_in_a_bucket(folder) else appearing_whole
        with write(folder) as unfinished:
            yield unfinished
    except OSError as failure:
        cause = getattr(failure, "strerror", None) or failure
        raise RunError.of("save-failed", f"cannot write {folder}: {cause}") from None


def require_room(folder: Path, needed: int) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        sizes = f"the weights take {size(needed)}, and {size(free)} are free"
        raise OSError(f"no space is left: {sizes}")


def write_adapter(folder: Path, weights: Weights, dtype: torch.dtype | None) -> None:
    """Writes an adapter's file. Vectors stay in fp32: they are small, and a router's bias must."""
    weights = {k: _cast(v, dtype) if dtype and v.ndim > 1 else v for k, v in weights.items()}
    _write_files(folder, {ADAPTER_WEIGHTS: weights}, weights.items())
    _check_finite(TensorFiles.open([folder / ADAPTER_WEIGHTS]), weights)


def write_like_the_source(
    folder: Path, weights: Weights, layout: Layout, dtype: torch.dtype | None
) -> list[Diagnostic]:
    """Writes `weights` one at a time under the source's keys, and copies its other tensors."""
    model, entries = layout.stored.outline(), layout.files.entries
    shapes = model.state_dict()
    if strange := weights.keys() - shapes.keys():  # the source's untrained tensor would be kept
        raise _unfaithful(f"its class has no {min(strange)}")
    direct: dict[str, str] = {}
    for key in sorted(layout.names.keys() - layout.converted.keys()):
        name = layout.names[key] if layout.names[key] in weights else layout.first_name(key)
        if name in weights:
            direct[key] = name
    others = sorted(weights.keys() - direct.values())
    new = {key: shapes[name] for key, name in direct.items()}
    new |= dict(_under_their_keys(model, others, shapes))
    outdated = {key for key in layout.converted if key not in new and layout.names[key] in weights}
    copied = sorted(entries.keys() - new.keys() - outdated)

    files: dict[Path, dict[str, torch.Tensor]] = {}
    for key in sorted(entries.keys() - outdated, key=lambda key: entries[key].file):
        shape = new[key].shape if key in new else entries[key].shape
        outline = torch.empty(shape, dtype=layout.dtype_of(key, dtype), device="meta")
        files.setdefault(entries[key].file, {})[key] = outline
    shards = list(files.values()) or [{}]
    for key in new.keys() - entries.keys():
        shards[-1][key] = _cast(new[key], dtype or layout.stored.stored_dtype)
    tensors = chain(
        ((key, weights[name]) for key, name in direct.items()),
        _under_their_keys(model, others, weights),
        ((key, layout.files.read(key)) for key in copied),
    )
    _write_shards(folder, shards, tensors)

    if dtype:
        edit_config(folder, dtype=dtype_name(dtype))
    written = TensorFiles.open(folder.glob("*.safetensors"))
    config = json.loads((folder / CONFIG).read_bytes())
    if config.get("architectures") != layout.stored.config.architectures:
        raise _unfaithful("it is of another class")
    _check_against_source(written, layout, dtype, renamed=outdated)
    _check_finite(written, new)
    if not outdated:
        return []
    message = "transformers no longer writes these tensors under the source's names"
    return [warning("tensors-renamed", f"{message}: {min(outdated)} and its like")]


def write_afresh(folder: Path, weights: Weights, stored: StoredModel, dtype: torch.dtype) -> None:
    """Writes a model that has no source's files to follow. `weights` go by their live names."""
    model = build_model(ModelSpec.plain(stored, dtype), meta_weights).base
    model.config.architectures, model.config.dtype = [type(model).__name__], dtype
    model.config.save_pretrained(folder)
    shards: list[dict[str, torch.Tensor]] = [{}]
    for key, each in _under_their_keys(model, names := sorted(weights), model.state_dict()):
        if sum(other.nbytes for other in shards[-1].values()) > _SHARD_BYTES:
            shards.append({})
        wanted = torch.float32 if stays_in_fp32(model, key) else dtype
        shards[-1][key] = _cast(each.to("meta"), wanted)
    _write_shards(folder, shards, _under_their_keys(model, names, weights))
    written = TensorFiles.open(folder.glob("*.safetensors"))
    _check_finite(written, written.entries)


def _under_their_keys(model: Any, names: list[str], weights: Weights) -> Iterator[Keyed]:
    """Undoes the conversions, such as the fusing of experts; a block at a time, if one joins."""
    joins = any(len(each.target_patterns) > 1 for each in converters_of(model))
    for _, group in groupby(names, partial(re.sub, r"(?<=\d)\..*", "") if joins else None):
        yield from revert_weight_conversion(model, {name: weights[name] for name in group}).items()


def _write_shards(folder: Path, shards: Sequence[Weights], tensors: Iterable[Keyed]) -> None:
    if (count := len(shards)) == 1:
        _write_files(folder, {"model.safetensors": shards[0]}, tensors)
        return
    files = {f"model-{n:05d}-of-{count:05d}.safetensors": each for n, each in enumerate(shards, 1)}
    total = _write_files(folder, files, tensors)
    file_of = {key: file for file, shard in files.items() for key in shard}
    index = {"metadata": {"total_size": total}, "weight_map": file_of}
    text = json.dumps(index, indent=2, sort_keys=True)
    (folder / "model.safetensors.index.json").write_text(text)


def _write_files(folder: Path, files: Mapping[str, Weights], tensors: Iterable[Keyed]) -> int:
    """Writes the files if there is room, and returns the bytes of all their tensors."""
    total = sum(each.nbytes for outlines in files.values() for each in outlines.values())
    require_room(folder, total)
    write_tensor_files({folder / name: outlines for name, outlines in files.items()}, tensors)
    return total


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _check_finite(written: TensorFiles, keys: Iterable[str]) -> None:
    for key in keys:
        if not (tensor := written.read(key)).isfinite().all():
            problem = f"the saved {key} would not be finite in {dtype_name(tensor.dtype)}"
            hint = "lower --learning_rate; if they only overflow fp16, use --save_dtype bf16"
            raise RunError.of("not-finite", f"{problem}, so no model is saved", hint=hint)


def _check_against_source(
    written: TensorFiles, layout: Layout, dtype: torch.dtype | None, renamed: Collection[str]
) -> None:
    """Checks each tensor's key, shape and dtype. `dtype` is what the user asked for, if any."""
    vocabulary = layout.stored.config.get_text_config().vocab_size
    for key, source in layout.files.entries.items():
        if key in renamed:
            continue
        if (entry := written.entries.get(key)) is None:
            raise _unfaithful(f"it lacks {key}")
        has_grown = entry.shape == (vocabulary, *source.shape[1:]) and entry.shape > source.shape
        if entry.shape != source.shape and not has_grown:
            raise _unfaithful(f"{key} has the shape {list(entry.shape)}, not {list(source.shape)}")
        if entry.dtype not in (source.dtype, dtype):
            raise _unfaithful(f"{key} is {entry.dtype}, not {source.dtype}")


def _unfaithful(problem: str) -> RunError:
    message = f"the saved model would not work where its source did: {problem}"
    hint = "the checkpoints are intact; please report this"
    return RunError.of("unfaithful-model", message, hint=hint)
