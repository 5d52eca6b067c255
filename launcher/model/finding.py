"""From what `--model` names to files on this machine: a folder, a run, an adapter or the Hub."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import AutoConfig, GenerationConfig
from transformers.utils import cached_file

from launcher.diagnostics import LauncherError
from launcher.model.belongings import BELONGINGS
from launcher.model.locating import refuse_a_wrong_path
from launcher.model.nf4 import DequantizedFiles
from launcher.model.provenance import PROVENANCE, Provenance
from launcher.model.stored import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    StoredAdapter,
    StoredModel,
    explained,
)
from launcher.model.tensor_files import TensorFiles
from launcher.runs.checkpoints import MANIFEST, TENSORS
from launcher.runs.folder import RunFolder

_SAFETENSORS, _PICKLES = "model.safetensors", "pytorch_model.bin"
_CHECK_THE_NAME = "check its name, and that you may read it"


def find_model(
    name: str, *, revision: str | None = None, trust_remote_code: bool = False
) -> StoredModel:
    """For an adapter it is the model beneath, with `.adapter` set."""
    name = _in_a_run(name)
    folder = _folder_of(name, revision)
    if (
        folder is None
        or (folder / "config.json").exists()
        or not (folder / ADAPTER_CONFIG).exists()
    ):
        return _find_plain_model(name, folder, trust_remote_code)
    with explained(f"the adapter {name}"):
        commit = _commit_of(name, folder)
        cached_file(name, ADAPTER_WEIGHTS, revision=commit)
        adapter = StoredAdapter(
            name, folder, json.loads((folder / ADAPTER_CONFIG).read_bytes()), commit
        )
        base_name = adapter.config["base_model_name_or_path"]
    revision = None if os.path.exists(base_name) else adapter.config.get("revision")
    base = _find_plain_model(base_name, _folder_of(base_name, revision), trust_remote_code)
    entries = TensorFiles.open([adapter.weights_file]).entries
    rows = (entry.shape[0] for key, entry in entries.items() if _is_an_embedding(key, entry.shape))
    return replace(
        base.with_vocabulary(max(rows, default=0)),
        adapter=adapter,
        generation_config=_generation_config(folder) or base.generation_config,
    )


def weight_files(stored: StoredModel, *, safetensors_only: bool = False) -> TensorFiles:
    """Downloads them, so that the ranks need not."""
    failures = []
    for name in () if stored.folder is None else (_SAFETENSORS, _PICKLES)[: 2 - safetensors_only]:
        for fetch in (_single_file, _shards):
            try:
                with explained(f"the weights of {stored.name}"):
                    paths = fetch(stored, name)
            except LauncherError as failure:  # offline, a file that does not exist fails too
                failures.append(failure)
                continue
            if paths:
                files = TensorFiles.open(paths)
                files = DequantizedFiles.of(files, stored.stored_dtype) if stored.is_4bit else files
                return _as_the_adapter_knew_them(stored, files)
    wanted = "safetensors weights" if safetensors_only else "weights"
    hint = "`launcher pretrain` starts from random weights"
    raise next(
        iter(failures), LauncherError.of("no-weights", f"{stored.name} has no {wanted}", hint=hint)
    )


def _as_the_adapter_knew_them(stored: StoredModel, files: TensorFiles) -> TensorFiles:
    adapter = stored.adapter
    known = Provenance.read(adapter.folder).base_weights if adapter else None
    if adapter and known and known != files.fingerprint:
        message = f"{stored.name} now holds other weights than {adapter.name} was trained on"
        hint = (
            f"name the old ones in its {ADAPTER_CONFIG} (going back moves them to branches/), "
            f"or delete its {PROVENANCE} to take these"
        )
        raise LauncherError.of("other-base", message, hint=hint)
    return files


def has_weights(stored: StoredModel) -> bool:
    """Without downloading them."""
    if not os.path.exists(stored.name):
        return True  # a model is published for its weights
    return any(Path(stored.name).glob("*.safetensors")) or any(Path(stored.name).glob("*.bin"))


def _in_a_run(name: str) -> str:
    if os.path.isfile(Path(name, MANIFEST)) and os.path.isdir(Path(name, TENSORS)):
        hint = f"make one of it with `launcher export {name} OUT`, or use --resume_from_checkpoint"
        raise LauncherError.of("no-model", f"{name} is a checkpoint, not a model", hint=hint)
    run = RunFolder(Path(name))
    if not os.path.isfile(run.record_path) or os.path.exists(run.path / "config.json"):
        return name
    if not run.model.is_dir():
        hint = (
            f"finish it with --resume, or make a model of a checkpoint: launcher export {name} OUT"
        )
        raise LauncherError.of("no-model", f"the run in {name} has saved no model yet", hint=hint)
    return str(run.model)


def _folder_of(name: str, revision: str | None) -> Path | None:
    """With every file of the model but its weights."""
    if os.path.exists(name):
        if revision:
            message = f"model_revision is for a model on the Hub, and {name} is local"
            raise LauncherError.of("cannot-work", message)
        return Path(name) if os.path.isdir(name) else None
    refuse_a_wrong_path(name)
    with explained(f"the model {name}", hint=f"there is no such folder here; {_CHECK_THE_NAME}"):
        try:
            config = cached_file(name, "config.json", revision=revision)
        except OSError as absent:
            try:
                config = cached_file(name, ADAPTER_CONFIG, revision=revision)
            except OSError:
                raise absent from absent.__cause__
    folder = Path(config).parent
    with suppress(OSError, ValueError):  # offline, the cache has what it has
        snapshot_download(
            name,
            revision=_commit_of(name, folder),
            allow_patterns=[*BELONGINGS, PROVENANCE],
            ignore_patterns=["*/*/*"],
        )
    return folder


def _commit_of(name: str, folder: Path | None) -> str | None:
    """The Hub's cache names a snapshot after it."""
    return folder.name if folder and not os.path.exists(name) else None


def _find_plain_model(name: str, folder: Path | None, trust_remote_code: bool) -> StoredModel:
    commit = _commit_of(name, folder)
    with explained(f"the model {name}", hint=_CHECK_THE_NAME):
        config = AutoConfig.from_pretrained(
            name, revision=commit, trust_remote_code=trust_remote_code
        )
    if "/" in str(config._attn_implementation) and not trust_remote_code:
        message = f"the config of {name} asks for attention code from the Hub"
        raise LauncherError.of(
            "no-model", message, hint="read that code, then pass --trust_remote_code"
        )
    quantized = vars(config).pop("quantization_config", None) or {}
    if quantized and not (
        quantized.get("load_in_4bit") and quantized.get("bnb_4bit_quant_type") == "nf4"
    ):
        message = f"{name} is quantized, and not as bitsandbytes' NF4"
        raise LauncherError.of("no-model", message, hint="use unquantized weights")
    generation = _generation_config(folder)
    return StoredModel(
        name, config, generation, trust_remote_code, folder, commit, is_4bit=bool(quantized)
    )


def _generation_config(folder: Path | None) -> Any:
    with suppress(OSError, ValueError):
        return GenerationConfig.from_pretrained(folder) if folder else None
    return None


def _is_an_embedding(key: str, shape: tuple[int, ...]) -> bool:
    """A whole one, as an adapter holds it when tokens were added."""
    return ".lora_" not in key and len(shape) == 2 and bool(re.search(r"emb|wte|lm_head", key))


def _single_file(stored: StoredModel, name: str) -> list[Path]:
    return [found] if (found := _fetch(stored.name, name, stored.commit)) else []


def _shards(stored: StoredModel, name: str) -> list[Path]:
    if not (index := _fetch(stored.name, f"{name}.index.json", stored.commit)):
        return []
    shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    if any(Path(each).name != each or Path(each).suffix != Path(name).suffix for each in shards):
        raise ValueError("its index names a file of another kind or folder")
    return [Path(cached_file(stored.name, shard, revision=stored.commit)) for shard in shards]


def _fetch(model: str, name: str, commit: str | None) -> Path | None:
    found = cached_file(model, name, revision=commit, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None
