"""A model's or an adapter's weights, written as the source stores them, and then checked."""

import json
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from launcher.diagnostics import Diagnostic, RunError, warning
from launcher.model.belongings import GENERATION_CONFIG, edit_config
from launcher.model.blueprint import Blueprint
from launcher.model.build import build_model
from launcher.model.checking import check_against_source, check_finite, check_names
from launcher.model.layout import Layout
from launcher.model.stored import ADAPTER_CONFIG, ADAPTER_WEIGHTS, StoredModel
from launcher.model.tensor_files import TensorFiles
from launcher.model.weights import meta_weights
from launcher.runs.files import appearing_whole
from launcher.terminal import size

Weights = dict[str, torch.Tensor]


def holds_an_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists()


def saved_dtype(stored: torch.dtype, wanted: torch.dtype) -> torch.dtype:
    return wanted if stored.is_floating_point else stored


@contextmanager
def model_folder(folder: Path) -> Iterator[Path]:
    """Yields a folder to fill, which appears at `folder` once it is whole and on the disk."""
    try:
        with appearing_whole(folder) as partial:
            yield partial
            for weights in partial.glob("*.safetensors"):  # safetensors lets only their owner read
                weights.chmod(partial.stat().st_mode & 0o666)
    except (OSError, SafetensorError) as failure:
        cause = getattr(failure, "strerror", None) or failure
        raise RunError.of("save-failed", f"cannot write {folder}: {cause}") from None


def require_room(folder: Path, needed: int) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise OSError(
            f"no space is left: the weights take {size(needed)}, and {size(free)} are free"
        )


def write_adapter(folder: Path, weights: Weights, dtype: torch.dtype | None) -> None:
    """Vectors stay in fp32: they are small, and a router's bias needs it."""
    weights = {
        key: each.to(saved_dtype(each.dtype, dtype)) if dtype and each.ndim > 1 else each
        for key, each in weights.items()
    }
    _save(weights, folder / ADAPTER_WEIGHTS)
    check_finite(TensorFiles.open([folder / ADAPTER_WEIGHTS]), weights)


def write_like_the_source(
    folder: Path,
    weights: Weights,
    layout: Layout,
    dtype: torch.dtype | None,
    changed: Collection[str] | None = None,
) -> list[Diagnostic]:
    """`weights` go by name, of which `changed` differ from the source's. The rest is copied."""
    check_names(weights, layout)
    changed = weights.keys() if changed is None else changed
    new, used = {}, set()
    for key in layout.names.keys() - layout.converted:
        name = layout.names[key] if layout.names[key] in weights else layout.first_name(key)
        used.add(name)
        if name in changed:
            new[key] = weights[name]
    new |= layout.under_their_keys(
        {name: value for name, value in weights.items() if name not in used}
    )
    outdated = {key for key in layout.converted if key not in new and layout.names[key] in weights}
    _write_files(folder, new, outdated, layout, dtype)
    if dtype:
        edit_config(folder, dtype=str(dtype).removeprefix("torch."))
    written = TensorFiles.open(folder.glob("*.safetensors"))
    check_against_source(folder, written, layout, dtype, renamed=outdated)
    check_finite(written, new)
    message = "transformers no longer writes these tensors under the source's names: "
    return (
        [warning("tensors-renamed", f"{message}{min(outdated)} and its like")] if outdated else []
    )


def write_afresh(folder: Path, weights: Weights, stored: StoredModel, dtype: torch.dtype) -> None:
    """For a model that has no source's files to follow. `weights` go by their live names."""
    model = build_model(Blueprint.plain(stored, dtype), meta_weights).draft.base
    model.load_state_dict(weights, assign=True, strict=False)
    model.tie_weights()
    generation = folder / GENERATION_CONFIG
    kept = generation.read_bytes() if generation.exists() else None
    model.save_pretrained(folder)
    if kept:  # copied as it is: saving it would refuse settings that loading accepts
        generation.write_bytes(kept)
    written = TensorFiles.open(folder.glob("*.safetensors"))
    check_finite(written, written.entries)


def _write_files(
    folder: Path, new: Weights, dropped: set[str], layout: Layout, dtype: torch.dtype | None
) -> None:
    """One for each of the source's, so that only one of those is in memory at a time."""
    entries = layout.files.entries
    kept = sorted(entries.keys() - dropped, key=lambda key: entries[key].file)
    shards = [list(keys) for _, keys in groupby(kept, key=lambda key: entries[key].file)] or [[]]
    shards[-1] += new.keys() - entries.keys()
    file_of: dict[str, str] = {}
    total = 0
    for number, keys in enumerate(shards, start=1):
        name = "model" + f"-{number:05d}-of-{len(shards):05d}" * (len(shards) > 1) + ".safetensors"
        tensors = {key: new[key] if key in new else layout.files.read(key) for key in keys}
        for key, value in tensors.items():
            otherwise = saved_dtype(value.dtype, dtype or layout.stored.stored_dtype)
            tensors[key] = value.to(layout.dtype_of(key, dtype) if key in entries else otherwise)
        _save(tensors, folder / name)
        file_of, total = (
            file_of | dict.fromkeys(keys, name),
            total + sum(each.nbytes for each in tensors.values()),
        )
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": file_of}
        (folder / "model.safetensors.index.json").write_text(
            json.dumps(index, indent=2, sort_keys=True)
        )


def _save(tensors: Weights, path: Path) -> None:
    """safetensors takes no two tensors that share memory."""
    seen, apart = set(), {}
    for key, value in tensors.items():
        memory = value.untyped_storage()
        is_shared = memory.data_ptr() in seen or memory.nbytes() != value.nbytes
        apart[key] = (
            value.clone(memory_format=torch.contiguous_format) if is_shared else value.contiguous()
        )
        seen.add(memory.data_ptr())
    require_room(path.parent, sum(each.nbytes for each in apart.values()))
    save_file(apart, path, metadata={"format": "pt"})
