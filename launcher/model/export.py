"""`launcher export`: a model folder from a checkpoint, a run or an adapter."""

import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from launcher.diagnostics import LauncherError
from launcher.fsdp.placement import DTYPES
from launcher.model.merging import merge_adapter
from launcher.model.stored import find_model
from launcher.model.writing import holds_an_adapter, saved_dtype, write_adapter, write_model
from launcher.runs.checkpoints import DESCRIPTION, MANIFEST, TENSORS, Checkpoint, list_checkpoints
from launcher.runs.files import appearing_whole
from launcher.runs.folder import RunFolder


def export(
    path: Path, out: Path, *, merge: bool, dtype_name: str | None, trust_remote_code: bool
) -> Path:
    """Returns what `path` turned out to mean: a checkpoint, or an adapter's folder."""
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise LauncherError.of("folder-taken", f"{out} is not empty", hint="name a new folder")
    path = _find_input(path, merge)
    if merge and not (holds_an_adapter(path) or holds_an_adapter(path / DESCRIPTION)):
        raise LauncherError.of("no-adapter", f"--merge needs a LoRA adapter, and {path} has none")
    dtype = DTYPES.get(dtype_name or "")
    with appearing_whole(out) as partial:
        if holds_an_adapter(path):
            merge_adapter(path, partial, dtype, trust_remote_code)
        elif merge:
            adapter = partial / "adapter"
            _from_checkpoint(Checkpoint(path), adapter, torch.float32, trust_remote_code)
            merge_adapter(adapter, partial, dtype, trust_remote_code)
            shutil.rmtree(adapter)
        else:
            _from_checkpoint(Checkpoint(path), partial, dtype, trust_remote_code)
    return path


def _find_input(path: Path, merge: bool) -> Path:
    run = RunFolder(path)
    if merge and holds_an_adapter(path):
        return path
    is_finished = (run.record() or {}).get("status") == "succeeded"
    if merge and is_finished and holds_an_adapter(run.model):
        return run.model
    if checkpoints := list_checkpoints(run.checkpoints):
        path = checkpoints[0].path
    elif not ((path / MANIFEST).exists() or (path / TENSORS).exists()):
        hint = "name a run folder, or a checkpoints/step-N in one"
        raise LauncherError.of("no-checkpoint", f"there is no checkpoint at {path}", hint=hint)
    if damage := Checkpoint(path).damage():
        hint = "name an earlier checkpoint"
        raise LauncherError.of("damaged-checkpoint", f"{path} is damaged: {damage}", hint=hint)
    return path


def _from_checkpoint(
    checkpoint: Checkpoint, folder: Path, dtype: torch.dtype | None, trust_remote_code: bool
) -> None:
    shutil.copytree(checkpoint.path / DESCRIPTION, folder, dirs_exist_ok=True)
    manifest = checkpoint.manifest()
    dtype = dtype or DTYPES.get(manifest["save_dtype"])
    if holds_an_adapter(folder):
        weights = _read_weights(checkpoint, dtype or torch.float32)
        # Without that key, an adapter holds LoRA's two matrices alone.
        names = manifest.get("saved_as") or {name: name.replace(".default", "") for name in weights}
        write_adapter(folder, {names.get(name, name): value for name, value in weights.items()})
    else:
        stored = find_model(str(folder), trust_remote_code=trust_remote_code)
        dtype = dtype or stored.stored_dtype
        write_model(folder, _read_weights(checkpoint, dtype), stored, dtype)


def _read_weights(checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Loading casts tensor by tensor, so there is only ever this one copy."""
    listed: Any = dcp.FileSystemReader(checkpoint.path / TENSORS).read_metadata()
    weights = {
        key.removeprefix("model."): torch.empty(
            entry.size, dtype=saved_dtype(entry.properties.dtype, dtype)
        )
        for key, entry in listed.state_dict_metadata.items()
        if key.startswith("model.")
    }
    dcp.load({"model": weights}, checkpoint_id=checkpoint.path / TENSORS, no_dist=True)
    return weights
