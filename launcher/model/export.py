"""Model folders that plain transformers or peft loads, from a finished run or a checkpoint."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from transformers import AutoTokenizer

from launcher.checkpoint.parts import TENSORS
from launcher.diagnostics import LauncherError
from launcher.extras import import_extra
from launcher.fsdp.placement import DTYPES
from launcher.model.stored import StoredModel, find_model
from launcher.runs.checkpoints import MANIFEST, Checkpoint, list_checkpoints
from launcher.runs.folder import RunFolder
from launcher.train.learner import Learner
from launcher.train.preparation import Job

DESCRIPTION = "config"  # the folder inside a checkpoint
_ADAPTER_CONFIG = "adapter_config.json"


def describe_model(job: Job, learner: Learner, folder: Path) -> None:
    """Everything of a model folder but the weights."""
    job.tokenizer.save_pretrained(folder)
    if job.recipe.lora_rank:
        adapter = deepcopy(learner.accelerator.unwrap_model(learner.model).peft_config["default"])
        adapter.base_model_name_or_path, adapter.inference_mode = job.identity()["model"], True
        adapter.save_pretrained(folder)
        return
    job.source.config.save_pretrained(folder)
    if job.generation_config:
        job.generation_config.to_json_file(folder / "generation_config.json", use_diff=True)


def save_result(job: Job, learner: Learner, weights: dict[str, Any], folder: Path) -> None:
    with _appearing_whole(folder) as partial:
        describe_model(job, learner, partial)
        _add_weights(partial, weights, job.save_dtype, job.source)


def export(
    path: Path, out: Path, *, merge: bool, dtype_name: str | None, trust_remote_code: bool
) -> Path:
    """Returns what `path` turned out to mean: a checkpoint, or an adapter's folder."""
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise LauncherError.of("folder-taken", f"{out} is not empty", hint="name a new folder")
    path = _find_input(path, merge)
    is_adapter = (path / _ADAPTER_CONFIG).exists() or (
        path / DESCRIPTION / _ADAPTER_CONFIG
    ).exists()
    if merge and not is_adapter:
        raise LauncherError.of("no-adapter", f"--merge needs a LoRA adapter, and {path} has none")
    dtype = DTYPES.get(dtype_name or "")
    with _appearing_whole(out) as partial:
        if (path / _ADAPTER_CONFIG).exists():
            _merge(path, partial, dtype, trust_remote_code)
        elif merge:
            _from_checkpoint(
                Checkpoint(path), partial / "adapter", torch.float32, trust_remote_code
            )
            _merge(partial / "adapter", partial, dtype, trust_remote_code)
            shutil.rmtree(partial / "adapter")
        else:
            _from_checkpoint(Checkpoint(path), partial, dtype, trust_remote_code)
    return path


def _find_input(path: Path, merge: bool) -> Path:
    run = RunFolder(path)
    if merge and (path / _ADAPTER_CONFIG).exists():
        return path
    is_finished = (run.record() or {}).get("status") == "succeeded"
    if merge and is_finished and (run.model / _ADAPTER_CONFIG).exists():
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
    source = None
    if not (folder / _ADAPTER_CONFIG).exists():
        source = find_model(str(folder), trust_remote_code=trust_remote_code)
    asked = DTYPES.get(checkpoint.manifest()["save_dtype"])
    dtype = dtype or asked or (source.stored_dtype if source else torch.float32)
    stored: Any = (
        dcp.FileSystemReader(checkpoint.path / TENSORS).read_metadata().state_dict_metadata
    )
    weights = {  # loading casts tensor by tensor, so there is only ever this one copy
        key.removeprefix("model."): torch.empty(
            entry.size, dtype=_cast(entry.properties.dtype, dtype)
        )
        for key, entry in stored.items()
        if key.startswith("model.")
    }
    dcp.load({"model": weights}, checkpoint_id=checkpoint.path / TENSORS, no_dist=True)
    _add_weights(folder, weights, dtype, source)


def _add_weights(
    folder: Path, weights: dict[str, Any], dtype: torch.dtype, source: StoredModel | None
) -> None:
    for name, value in weights.items():
        weights[name] = value.to(_cast(value.dtype, dtype))
    if source is None or (folder / _ADAPTER_CONFIG).exists():
        named = {
            name.replace(".default", ""): value.contiguous() for name, value in weights.items()
        }
        save_file(named, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        return
    model = source.empty_model(dtype)
    model.load_state_dict(weights, assign=True, strict=False)
    model.tie_weights()
    generation = folder / "generation_config.json"
    kept = generation.read_bytes() if generation.exists() else None
    model.save_pretrained(folder)
    if kept:  # copied as it is: saving it would refuse settings that loading accepts
        generation.write_bytes(kept)


def _merge(adapter: Path, folder: Path, dtype: torch.dtype | None, trust_remote_code: bool) -> None:
    peft = import_extra("peft", extra="lora")
    name = peft.PeftConfig.from_pretrained(str(adapter)).base_model_name_or_path
    source = find_model(name, trust_remote_code=trust_remote_code)
    base = source.pretrained_model(dtype or source.stored_dtype)
    peft.PeftModel.from_pretrained(base, str(adapter)).merge_and_unload().save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(adapter, trust_remote_code=trust_remote_code)
    tokenizer.save_pretrained(folder)


def _cast(stored: torch.dtype, wanted: torch.dtype) -> torch.dtype:
    return wanted if stored.is_floating_point else stored


@contextmanager
def _appearing_whole(folder: Path) -> Iterator[Path]:
    partial = folder.absolute().with_name(f".{folder.absolute().name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
