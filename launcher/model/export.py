"""`launcher export`: a model folder from a checkpoint, a run or an adapter."""

import os
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from huggingface_hub import is_offline_mode

from launcher.diagnostics import Diagnostic, LauncherError, warning
from launcher.distributed.device import DTYPES
from launcher.model.belongings import add_absent_belongings
from launcher.model.blueprint import Blueprint
from launcher.model.build import build_model
from launcher.model.finding import find_model, find_model_at, weight_files
from launcher.model.layout import Layout
from launcher.model.loading_errors import HubUnreachable
from launcher.model.merging import merge_adapter
from launcher.model.stored import StoredModel
from launcher.model.tensor_files import TensorFiles
from launcher.model.weights import meta_weights
from launcher.model.writing import (
    OnDemand,
    holds_an_adapter,
    model_folder,
    require_room,
    write_adapter,
    write_afresh,
    write_like_the_source,
)
from launcher.runs.checkpoints import (
    DESCRIPTION,
    MANIFEST,
    TENSORS,
    Checkpoint,
    list_checkpoints,
    no_checkpoint_at,
)
from launcher.runs.files import check_replaceable
from launcher.runs.folder import RunFolder


def export(
    path: Path, out: Path, *, merge: bool, dtype_name: str | None, trust_remote_code: bool
) -> tuple[Path, list[Diagnostic]]:
    """Returns what `path` turned out to mean, a checkpoint or an adapter's folder, and remarks."""
    check_replaceable(out)
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise LauncherError.of("folder-taken", f"{out} is not empty", hint="name a new folder")
    dtype = DTYPES.get(dtype_name or "")
    if out.parent.name == "checkpoints" and RunFolder(out.parent.parent).owns(out.parent.name):
        message = f"{out.parent} belongs to a run, which could mistake the export for its own"
        raise LauncherError.of("folder-taken", message, hint="name a folder outside it")
    path = _find_input(path, merge)
    if merge and not (holds_an_adapter(path) or holds_an_adapter(path / DESCRIPTION)):
        raise LauncherError.of("no-adapter", f"--merge needs a LoRA adapter, and {path} has none")
    with model_folder(out) as folder:
        if holds_an_adapter(path):
            return path, merge_adapter(path, folder, dtype, trust_remote_code)
        if not merge:
            return path, _from_checkpoint(Checkpoint(path), folder, dtype, trust_remote_code)
        _from_checkpoint(Checkpoint(path), folder / "adapter", torch.float32, trust_remote_code)
        remarks = merge_adapter(folder / "adapter", folder, dtype, trust_remote_code)
        shutil.rmtree(folder / "adapter")
        return path, remarks


def _find_input(path: Path, merge: bool) -> Path:
    run = RunFolder(path)
    if holds_an_adapter(path) and not merge:
        raise LauncherError.of(
            "no-checkpoint", f"{path} is an adapter already", hint="--merge merges it"
        )
    record = run.record() or {}
    is_finished = record.get("status") == "succeeded"
    if holds_an_adapter(path) or (merge and is_finished and holds_an_adapter(run.model)):
        return path if holds_an_adapter(path) else run.model
    if checkpoints := list_checkpoints(run.checkpoints):
        wanted = is_finished and (record.get("best_step") or record.get("last_step"))
        if (origin := record.get("branched_from")) and os.path.exists(
            origin
        ):  # it may have the best
            earlier = list_checkpoints(Path(origin).parent)
            checkpoints += [each for each in earlier if each.step <= Checkpoint(Path(origin)).step]
        chosen = next((each for each in checkpoints if each.step == wanted), checkpoints[0])
        if wanted and chosen.step != wanted:
            message = f"the run's result is step {wanted}, which has no checkpoint"
            hint = f"the result is in {run.model}; to export another step, name its checkpoint"
            raise LauncherError.of("not-the-result", message, hint=hint)
        path = chosen.path
    elif not ((path / MANIFEST).exists() or (path / TENSORS).exists()):
        raise no_checkpoint_at(path)
    if damage := Checkpoint(path).damage():
        hint = "name an earlier checkpoint"
        raise LauncherError.of("damaged-checkpoint", f"{path} is damaged: {damage}", hint=hint)
    return path


def _from_checkpoint(
    checkpoint: Checkpoint, folder: Path, dtype: torch.dtype | None, trust_remote_code: bool
) -> list[Diagnostic]:
    shutil.copytree(checkpoint.path / DESCRIPTION, folder, dirs_exist_ok=True)
    manifest = checkpoint.manifest()
    dtype = dtype or DTYPES.get(manifest["save_dtype"])
    if holds_an_adapter(folder):
        weights = _weights_of(checkpoint)
        # Without that key, an adapter holds LoRA's two matrices alone.
        names = manifest.get("saved_as") or {name.replace(".default", ""): name for name in weights}
        write_adapter(
            folder, {saved: weights[live].float() for saved, live in names.items()}, dtype
        )
        return []
    stored = find_model(str(folder), trust_remote_code=trust_remote_code)
    layout, remarks = _layout_of_the_source(stored, manifest["identity"], folder)
    if layout is None:
        usual = dtype or stored.stored_dtype
        write_afresh(folder, _weights_of(checkpoint), stored, usual)
        _refuse_a_part_of_a_model(folder, manifest["identity"]["model"], trust_remote_code)
        return remarks
    require_room(folder, layout.size(dtype))
    names = build_model(Blueprint.plain(stored, torch.float32), meta_weights).draft.product.names
    weights = _weights_of(checkpoint)
    own = OnDemand(names, lambda name: weights[names[name]])
    return write_like_the_source(folder, own, layout, dtype)


def _layout_of_the_source(
    stored: StoredModel, identity: dict[str, Any], folder: Path
) -> tuple[Layout | None, list[Diagnostic]]:
    """Also adds what belongs to the source, and the checkpoint lacks."""
    if identity["task"] == "pretrain":
        return None, []
    name, revision = identity["model"], identity.get("model revision")
    try:
        source = find_model_at(name, revision, stored.trust_remote_code)
        layout = Layout.of(
            source.with_vocabulary(stored.config.get_text_config().vocab_size), weight_files(source)
        )
    except LauncherError as failure:
        found = failure.diagnostics[0]
        if isinstance(failure, HubUnreachable) and not is_offline_mode():
            raise
        if found.code in ("bad-weights", "weights-missing"):
            hint = f"restore {name}; or move it away, to export what was trained without it"
            raise LauncherError(replace(found, hint=hint)) from None
        message = "only what was trained is written, and it is not checked against its source"
        return None, [warning("no-source", f"{message}: {failure}")]
    add_absent_belongings(source.folder, folder)
    return layout, []


def _refuse_a_part_of_a_model(folder: Path, source: str, trust_remote_code: bool) -> None:
    """What was not trained, such as a vision tower, is in no checkpoint."""
    written = TensorFiles.open(folder.glob("*.safetensors"))
    if missing := Layout.of(find_model_at(str(folder), None, trust_remote_code), written).missing:
        message = f"{source} cannot be read, and only it has what was not trained: {missing[0]}"
        raise LauncherError.of("no-source", message, hint="put it back, or download it again")


def _weights_of(checkpoint: Checkpoint) -> OnDemand:
    reader: Any = dcp.FileSystemReader(checkpoint.path / TENSORS)
    reader.read_metadata = cache(reader.read_metadata)
    entries = reader.read_metadata().state_dict_metadata

    def read(name: str) -> torch.Tensor:
        entry = entries[f"model.{name}"]
        tensor = torch.empty(entry.size, dtype=entry.properties.dtype)
        dcp.load({"model": {name: tensor}}, storage_reader=reader, no_dist=True)
        return tensor

    return OnDemand({k.removeprefix("model.") for k in entries if k.startswith("model.")}, read)
