"""`launcher export` for the checkpoints of Trainer scripts and of hand-written loops.

Their model may be of any class, so it is written by transformers' and peft's own means.
"""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

from launcher.diagnostics import Diagnostic, LauncherError, warning
from launcher.distributed.device import DTYPES
from launcher.model import export as built_in
from launcher.model.export import holds_an_adapter, merge_adapter
from launcher.model.save import model_folder, write_adapter
from launcher.model.state_dict_adapter import stays_in_fp32
from launcher.parallel.units import first_names
from launcher.runs.checkpoints import DESCRIPTION, MANIFEST, TENSORS, Checkpoint
from launcher.runs.folder import RunFolder
from launcher.scripts.model_description import SOURCE
from launcher.scripts.state_folder import StateFolder, run_folder, saved_in
from launcher.scripts.trainer_checkpoints import STATE, TrainerCheckpoint, trainer_storage
from launcher.storage.bucket import (
    is_in_a_bucket,
)

Weights = dict[str, torch.Tensor]

_SHARDS = (TENSORS, "pytorch_model_fsdp_0")
_WHOLE = "pytorch_model_fsdp.bin"
_NOT_ASSETS = (".pt", ".pth", ".bin", ".pkl", ".safetensors", ".index.json", MANIFEST)


def export(
    path: Path, out: Path, *, merge: bool, dtype_name: str | None, trust_remote_code: bool
) -> tuple[Path, list[Diagnostic]]:
    """Writes the model of any run or checkpoint to `out`, and returns what it took, and remarks."""
    built_in.require_a_free_folder(out)
    if not is_in_a_bucket(path) and (found := _find_checkpoint(path, merge)):
        dtype = DTYPES.get(dtype_name or "")
        return found.path, _export_checkpoint(found, out, merge, dtype, trust_remote_code)
    return built_in.export(
        path, out, merge=merge, dtype_name=dtype_name, trust_remote_code=trust_remote_code
    )


def _find_checkpoint(path: Path, merge: bool) -> Checkpoint | None:
    """Returns the script's checkpoint that `path` is, or its run's newest. Else it returns None."""
    if (path / STATE).exists() and not trainer_storage(path).list():
        return TrainerCheckpoint(path)
    if (path / DESCRIPTION / "rest.pt").exists():
        return StateFolder(path)
    if merge and holds_an_adapter(path):
        return None
    for folder in (run_folder(path), RunFolder(path / "launcher"), RunFolder(path)):
        if folder.record_path.exists() and not (record := folder.record()).recipe:
            trainers = trainer_storage(path).list()
            skipped = record.superseded_checkpoints
            found = [
                each for each in trainers if not (each.is_unfinished or each.path.name in skipped)
            ]
            if checkpoints := [*found, *folder.storage.list(), *saved_in(path)]:
                last = record.last_step or folder.latest_metrics().get("step", 0)
                if record.status == "succeeded" and checkpoints[0].step < last:
                    message = f"the run's result is step {last}, which has no checkpoint"
                    hint = f"to export an earlier step, name it, such as {checkpoints[0].path}"
                    raise LauncherError.of("not-the-result", message, hint=hint)
                return checkpoints[0]
    return None


def _export_checkpoint(
    checkpoint: Checkpoint, out: Path, merge: bool, dtype: torch.dtype | None, trust: bool
) -> list[Diagnostic]:
    path = checkpoint.path
    is_stock = isinstance(checkpoint, TrainerCheckpoint) and not checkpoint.is_sealed
    if not is_stock and (damage := checkpoint.damage()):
        hint = "name an earlier checkpoint"
        raise LauncherError.of("damaged-checkpoint", f"{path} is damaged: {damage}", hint=hint)
    with model_folder(out) as folder:
        source = _copy_assets(path, folder)
        weights, are_saved_names = _read_weights(path)
        if not holds_an_adapter(folder):
            if merge:
                message = f"--merge needs a LoRA adapter, and {path} has none"
                raise LauncherError.of("no-adapter", message)
            return _write_model(folder, weights, dtype, are_saved_names)
        if any(f".{source.get('adapter')}" in name for name in weights):
            weights = _adapters_part(folder, weights, source["adapter"])
        write_adapter(folder, weights, None if merge else dtype)
        if merge:
            return _merge(folder, dtype, trust)
        (folder / "config.json").unlink(missing_ok=True)  # the base model's
        return []


def _copy_assets(path: Path, folder: Path) -> dict[str, Any]:
    """Copies the configs and the tokenizer, and returns what the checkpoint says of its source."""
    places = [path / DESCRIPTION]
    if (path / STATE).exists():
        places.append(path)  # Trainer's own files come last, and so win
    for file in (each for place in places for each in place.glob("*") if each.is_file()):
        if not (file.name.endswith(_NOT_ASSETS) or file.name == STATE):
            shutil.copy(file, folder)
    source = {}
    if (folder / SOURCE).exists():
        source = json.loads((folder / SOURCE).read_bytes())
        (folder / SOURCE).unlink()
    if source.get("model") and not (folder / "tokenizer_config.json").exists():
        with suppress(Exception):  # a loop does not show us its tokenizer, and may have none
            transformers.utils.cached_file(source["model"], "tokenizer_config.json")
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                source["model"], trust_remote_code=False
            )
            tokenizer.save_pretrained(folder)
    return source


def _read_weights(path: Path) -> tuple[Weights, bool]:
    """Returns the first model's weights, and whether `save_pretrained` has named them."""
    for shards in (path / name for name in _SHARDS if (path / name / ".metadata").exists()):
        reader = dcp.FileSystemReader(shards)
        entries: dict[str, Any] = reader.read_metadata().state_dict_metadata
        weights = {
            key.removeprefix("model."): torch.empty(entry.size, dtype=entry.properties.dtype)
            for key, entry in entries.items()
            if key.startswith("model.") and hasattr(entry, "size")
        }
        dcp.load({"model": weights}, storage_reader=reader, no_dist=True)
        return weights, False
    if files := sorted(path.glob("*model*.safetensors")):
        return {key: each for file in files for key, each in load_file(file).items()}, True
    if (path / _WHOLE).exists():
        return torch.load(path / _WHOLE, "cpu", weights_only=True, mmap=True), False
    raise LauncherError.of("no-checkpoint", f"{path} holds no weights")


def _class_in(folder: Path) -> Any:
    """Returns the class of transformers that the config names, if there is one."""
    with suppress(OSError, LookupError, TypeError):
        name = json.loads((folder / "config.json").read_bytes())["architectures"][0]
        return getattr(transformers, name, None)
    return None


def _empty_model(folder: Path) -> Any:
    with torch.device("meta"):
        return _class_in(folder)(transformers.AutoConfig.from_pretrained(folder))


def _write_model(
    folder: Path, weights: Weights, dtype: torch.dtype | None, are_saved_names: bool
) -> list[Diagnostic]:
    model = _empty_model(folder) if _class_in(folder) else None
    for name, each in weights.items():
        if dtype and each.is_floating_point() and not (model and stays_in_fp32(model, name)):
            weights[name] = each.to(dtype)
        if not weights[name].isfinite().all() and each.isfinite().all():
            message = f"{name} would not be finite in {dtype}"
            raise LauncherError.of("not-finite", message, hint="use --save_dtype bf16")
    if model and not are_saved_names:
        _fill(model, weights)
        generation = folder / "generation_config.json"
        described = generation.read_bytes() if generation.exists() else None
        model.save_pretrained(folder)
        if described:
            generation.write_bytes(described)
        return []
    tensors = {name: each.contiguous() for name, each in weights.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if model:
        model.config.dtype = dtype or model.config.dtype
        model.config.save_pretrained(folder)
        return []
    message = "the checkpoint names no class of transformers, so the weights keep their live names"
    hint = "load model.safetensors into the script's model, or put its config.json beside it"
    return [warning("no-source", message, hint=hint)]


def _fill(model: Any, weights: Weights) -> None:
    """Gives an empty model the weights. One that is tied may be stored once or twice."""
    for alias, first in first_names(model).items():
        if alias == first or not (stored := weights.keys() & {alias, first}):
            continue
        if len(stored) == 2 and not torch.equal(weights[alias], weights[first]):
            model.config.tie_word_embeddings = False
        else:
            weights[alias] = weights[first] = weights[stored.pop()]
    if differing := weights.keys() ^ model.state_dict().keys():
        message = f"the checkpoint and {type(model).__name__} differ in {min(differing)}"
        hint = "the script has changed its model, so let it load the checkpoint and save that"
        raise LauncherError.of("unfaithful-model", message, hint=hint)
    model.load_state_dict(weights, assign=True)


def _adapters_part(folder: Path, weights: Weights, adapter: str) -> Weights:
    """Returns what peft would save of these live weights, by its names."""
    from peft import PeftConfig, get_peft_model, get_peft_model_state_dict

    if not _class_in(folder):
        message = "the adapter's base model is of no class of transformers"
        raise LauncherError.of("no-source", message, hint="let the script load and save it")
    config = PeftConfig.from_pretrained(str(folder))
    config.init_lora_weights = True  # the others read the base weights
    with torch.device("meta"):
        model = get_peft_model(_empty_model(folder), config, adapter_name=adapter)
    prefix = "base_model.model."  # which a model lacks that has the adapter by `add_adapter`
    live = {prefix + name.removeprefix(prefix): each for name, each in weights.items()}
    return get_peft_model_state_dict(model, live, adapter)


def _merge(folder: Path, dtype: torch.dtype | None, trust: bool) -> list[Diagnostic]:
    from peft import PeftConfig, PeftModel

    own_class, files, adapter = _class_in(folder), list(folder.iterdir()), folder / "adapter"
    config = transformers.AutoConfig.from_pretrained(folder) if own_class else None
    adapter.mkdir()
    for file in files:
        file.rename(adapter / file.name)
    (adapter / "config.json").unlink(missing_ok=True)
    remarks = []
    if own_class is None or own_class.__name__.endswith("ForCausalLM"):
        remarks = merge_adapter(adapter, folder, dtype, trust)
    else:
        base = own_class.from_pretrained(
            PeftConfig.from_pretrained(str(adapter)).base_model_name_or_path,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,  # a new head, which the adapter holds
        )
        merged = PeftModel.from_pretrained(base, adapter).merge_and_unload()
        merged.to(dtype or torch.float32).save_pretrained(folder)
        for file in adapter.iterdir():
            if not (file.name.startswith("adapter_") or (folder / file.name).exists()):
                file.rename(folder / file.name)
    shutil.rmtree(adapter)
    return remarks
