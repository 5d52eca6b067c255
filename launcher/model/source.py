"""Finding the model that `--model` names, and its tokenizer: in a folder, a run, or on the Hub."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AddedToken, AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import cached_file

from launcher.config.recipe import Recipe
from launcher.diagnostics import LauncherError
from launcher.model import assets, hub
from launcher.model.assets import CONFIG, GENERATION_CONFIG, PROVENANCE, Provenance
from launcher.model.hub import HubUnreachable, refuse_a_wrong_path, wrap_load_errors
from launcher.model.overrides import with_overrides
from launcher.model.qlora import DequantizedFiles
from launcher.model.safetensors_io import TensorFiles, refuse_quantized
from launcher.model.state_dict_adapter import Layout
from launcher.model.stored import ADAPTER_CONFIG, ADAPTER_WEIGHTS, StoredAdapter, StoredModel
from launcher.runs.checkpoints import MANIFEST, TENSORS
from launcher.runs.files import finish_replacing
from launcher.runs.folder import RunFolder
from launcher.runs.listing import Run
from launcher.runs.record import SCRIPT_TASK, RunRecord
from launcher.storage.bucket import (
    exists,
    is_in_a_bucket,
    local_copy,
    path_of,
    url_of,
)

_SAFETENSORS = "model.safetensors"
_WEIGHTS = [_SAFETENSORS, "pytorch_model.bin"]
_CHECK_THE_NAME = "check its name, and that you may read it"


def find_model(
    name: str, revision: str | None = None, trust_remote_code: bool = False
) -> StoredModel:
    """Returns the named model, a run's result, or an adapter's base model with `.adapter` set."""
    return find_model_at(_result_of(name), revision, trust_remote_code)


def find_model_to_train(recipe: Recipe, revision: str | None) -> StoredModel:
    stored = find_model(recipe.model, revision, recipe.trust_remote_code)
    return with_overrides(stored, recipe.config_overrides, recipe.origin("config_overrides"))


def find_model_at(name: str, revision: str | None, trust_remote_code: bool) -> StoredModel:
    """Returns the model in this very folder or repository, whatever has become of its run."""
    folder = _folder_of(name := _on_this_machine(name), revision)
    if folder is None or (folder / CONFIG).exists() or not (folder / ADAPTER_CONFIG).exists():
        return _find_plain_model(name, folder, trust_remote_code)
    with wrap_load_errors(f"the adapter {name}"):
        commit = _commit_of(name, folder)
        cached_file(name, ADAPTER_WEIGHTS, revision=commit)
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        adapter = StoredAdapter(name, folder, config, commit)
        base_name = config["base_model_name_or_path"]
    base_name = _on_this_machine(base_name)
    revision = None if os.path.exists(base_name) else config.get("revision")
    base = _find_plain_model(base_name, _folder_of(base_name, revision), trust_remote_code)
    files = TensorFiles.open([adapter.weights_file])
    entries = files.entries
    refuse_quantized(name, files, {key for key in entries if key.endswith(".weight")}, unused=())
    rows = (entry.shape[0] for key, entry in entries.items() if _is_an_embedding(key, entry.shape))
    base = with_overrides(base, Provenance.read(folder).config_overrides)
    return replace(
        base.with_vocabulary(max(rows, default=0)),
        adapter=adapter,
        generation_config=_generation_config(folder) or base.generation_config,
    )


def weight_files(stored: StoredModel, *, safetensors_only: bool = False) -> TensorFiles:
    """Returns the model's weight files. It downloads them, so that the ranks need not."""
    with wrap_load_errors(f"the weights of {stored.name}"):
        paths = _weight_paths(stored, [_SAFETENSORS] if safetensors_only else _WEIGHTS)
    if not paths:
        wanted = "safetensors weights" if safetensors_only else "weights"
        hint = "`launcher pretrain` starts from random weights"
        raise LauncherError.of("no-weights", f"{stored.name} has no {wanted}", hint=hint)
    if stored.commit:  # it decides the result, so it must be cached or known to be absent
        hub.has_file(stored.name, stored.commit, GENERATION_CONFIG)
    files = TensorFiles.open(paths)
    if stored.is_4bit:
        files = DequantizedFiles.of(files, stored.stored_dtype)
    adapter = stored.adapter
    known = Provenance.read(adapter.folder).base_weights if adapter else None
    if adapter and known and known != files.fingerprint:
        base, trained = (url_of(Path(each.name)) or each.name for each in (stored, adapter))
        message = f"{base} now holds other weights than {trained} was trained on"
        hint = (
            f"name the old ones in its {ADAPTER_CONFIG} (going back moves them to branches/), "
            f"or delete its {PROVENANCE} to take these"
        )
        raise LauncherError.of("other-base", message, hint=hint)
    return files


def has_weights(stored: StoredModel) -> bool:
    """Whether the model has weight files, without downloading them."""
    if not os.path.exists(stored.name):
        return True  # a model is published for its weights
    return any(Path(stored.name).glob("*.safetensors")) or any(Path(stored.name).glob("*.bin"))


def with_what_it_left_whole(stored: StoredModel) -> StoredModel:
    """Returns a 4-bit model with `left_whole` set: its maker may have spared sensitive layers."""
    files: Any = weight_files(stored)
    names = Layout.of(stored, files).names
    whole = (name for key, name in names.items() if not files.is_quantized(key))
    return replace(stored, left_whole=frozenset(name.removesuffix(".weight") for name in whole))


def progress_of(run: RunFolder) -> dict[str, Any]:
    """Returns how far a run has trained. A step's number may recur after an earlier checkpoint."""
    latest = run.latest_metrics()
    return {key: latest.get(key) for key in ("step", "loss", "learning_rate")}


def _result_of(name: str) -> str:
    """Returns the folder of the result if `name` is a run's folder, and any other name as it is."""
    if exists(path_of(name) / MANIFEST) and exists(path_of(name) / TENSORS):
        hint = f"make one of it with `launcher export {name} OUT`, or use --resume_from_checkpoint"
        raise LauncherError.of("no-model", f"{name} is a checkpoint, not a model", hint=hint)
    run = RunFolder(path_of(name))
    if any(exists(run.path / each) for each in (CONFIG, ADAPTER_CONFIG)):
        _refuse_a_scripts_stale_model(run, run.path)
        _refuse_a_scripts_stale_model(RunFolder(run.path / "launcher"), run.path)
        return name
    if not exists(run.record_path):
        return name
    with suppress(OSError):
        finish_replacing(run.model)
    export = f"make a model of a checkpoint: launcher export {name} OUT"
    if not run.model.is_dir():
        hint = f"finish it with --resume, or {export}"
        raise LauncherError.of("no-model", f"the run in {name} has saved no model yet", hint=hint)
    if not (record := run.record()).recipe:
        _refuse_a_scripts_stale_model(run, run.model)
    elif record.status != "succeeded" and Provenance.read(run.model).trained_to != progress_of(run):
        # That includes a model of an earlier release, which does not tell its step.
        listed = Run(run.path)
        message = (
            f"the run in {name} went on after it saved {run.model}: "
            f"it is at step {listed.step}, and its status is {listed.status}"
        )
        hint = f"finish it with --resume, or {export}; for the earlier result, name {run.model}"
        raise LauncherError.of("stale-model", message, hint=hint)
    return str(run.model)


def _refuse_a_scripts_stale_model(run: RunFolder, model: Path) -> None:
    """Compares the files' times: a script saves its model itself, so nothing else tells."""
    record = RunRecord()
    with suppress(LauncherError):  # a model's folder may hold a run.json of someone else's
        record = run.record()
    if record.task != SCRIPT_TASK or record.status == "succeeded" or is_in_a_bucket(model):
        return
    manifests = [each.path / MANIFEST for each in run.storage.list()]
    for output_dir in {run.path, model}:
        manifests += output_dir.glob(f"checkpoint-*/{MANIFEST}")
    saved = _last_written([*model.glob("*.safetensors"), *model.glob("*model*.bin")])
    if saved and _last_written(manifests) > saved:
        message = f"the script in {run.path} went on after it saved its model, and has not finished"
        hint = "finish it with --resume; for the earlier result, copy the model without run.json"
        raise LauncherError.of("stale-model", message, hint=hint)


def _last_written(paths: Iterable[Path]) -> float:
    return max((path.stat().st_mtime for path in paths if path.exists()), default=0)


def _on_this_machine(name: str) -> str:
    """Returns a copy of a model that lies in a bucket, and any other name as it is."""
    marks = (path_of(name) / each for each in (CONFIG, ADAPTER_CONFIG))
    if is_in_a_bucket(name) and not any(map(exists, marks)):
        raise LauncherError.of("no-model", f"there is no model at {name}: it has no {CONFIG}")
    return local_copy(name)


def _folder_of(name: str, revision: str | None) -> Path | None:
    """Returns a folder with every file of the model but its weights, or None for a lone config."""
    refuse_a_wrong_path(name)
    if os.path.exists(name):
        if revision:
            message = f"model_revision is for a model on the Hub, and {name} is local"
            raise LauncherError.of("cannot-work", message)
        return Path(name) if os.path.isdir(name) else None
    hint = f"there is no such folder here; {_CHECK_THE_NAME}"
    return hub.download_files(name, revision, [*assets.ASSET_FILES, PROVENANCE], hint)


def _commit_of(name: str, folder: Path | None) -> str | None:
    """Returns a Hub model's commit, after which the cache names its folder."""
    return folder.name if folder and not os.path.exists(name) else None


def _find_plain_model(name: str, folder: Path | None, trust_remote_code: bool) -> StoredModel:
    commit = _commit_of(name, folder)
    with wrap_load_errors(f"the model {name}", hint=_CHECK_THE_NAME):
        config = AutoConfig.from_pretrained(
            name, revision=commit, trust_remote_code=trust_remote_code
        )
    generation = _generation_config(folder)
    stored = StoredModel(name, config, generation, trust_remote_code, folder, commit)
    if stored.has_attention_from_the_hub and not trust_remote_code:
        message = f"the config of {name} asks for attention code from the Hub"
        raise LauncherError.of("no-model", message, hint=hub.READ_THE_CODE)
    quantized = vars(config).pop("quantization_config", None) or {}
    is_nf4 = quantized.get("load_in_4bit") and quantized.get("bnb_4bit_quant_type") == "nf4"
    # Even plain tensors may need their quantizer in each pass, as BitNet's do.
    if not is_nf4 and (quantized or getattr(config.get_text_config(), "quantization_config", None)):
        message = f"{name} is quantized, and not as bitsandbytes' NF4"
        hint = "use unquantized weights; if these are, take quantization_config out of config.json"
        raise LauncherError.of("no-model", message, hint=hint)
    return replace(stored, is_4bit=bool(quantized))


def _generation_config(folder: Path | None) -> Any:
    """Returns None only if there is no such file, since the stop tokens would be lost otherwise."""
    if folder is None or not os.path.lexists(path := folder / GENERATION_CONFIG):
        return None
    with wrap_load_errors(str(path), hint="copy or download it again"):
        content = json.loads(path.read_bytes())
        try:
            return GenerationConfig.from_pretrained(folder)
        except ValueError:  # transformers refuses a way to sample, which training does not use
            return GenerationConfig(**{k: v for k, v in content.items() if k.endswith("_token_id")})


def _is_an_embedding(key: str, shape: tuple[int, ...]) -> bool:
    """Whether the key is a whole embedding, as an adapter holds when tokens were added."""
    return ".lora_" not in key and len(shape) == 2 and bool(re.search(r"emb|wte|lm_head", key))


def _weight_paths(stored: StoredModel, names: list[str]) -> list[Path]:
    """Returns the files of the first of `names` that the model has, whole or as shards."""
    outages = []
    for name in names:
        for file in (name, f"{name}.index.json"):
            try:
                if _has_file(stored, file):
                    path = _fetch(stored, file)
                    return [path] if file == name else _shards(stored, path, Path(name).suffix)
            except HubUnreachable as outage:  # offline, the cache may hold them in the next form
                outages.append(outage)
    if outages:
        raise outages[0]
    return []


def _shards(stored: StoredModel, index: Path, suffix: str) -> list[Path]:
    shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    if any(Path(each).name != each or Path(each).suffix != suffix for each in shards):
        raise ValueError("its index names a file of another kind or folder")
    return [_fetch(stored, shard) for shard in shards]


def _has_file(stored: StoredModel, file: str) -> bool:
    if stored.commit:
        return hub.has_file(stored.name, stored.commit, file)
    return stored.folder is not None and os.path.lexists(stored.folder / file)


def _fetch(stored: StoredModel, file: str) -> Path:
    return Path(cached_file(stored.name, file, revision=stored.commit))


@dataclass(frozen=True)
class RunTokenizer:
    tokenizer: Any
    is_the_sources: bool  # and unchanged
    has_new_tokens: bool  # which the model has never learned to read or write


def load_tokenizer(recipe: Recipe, stored: StoredModel) -> RunTokenizer:
    if recipe.tokenizer:
        tokenizer = _tokenizer_at(recipe.tokenizer, None, recipe.trust_remote_code)
    else:
        tokenizer = own_tokenizer(stored)
    learns_chats = bool(recipe.chat_template and not tokenizer.chat_template)
    new = [each for each in recipe.add_tokens if each not in tokenizer.get_added_vocab()]
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in new])
    if recipe.eos_token:
        if recipe.eos_token not in tokenizer.get_vocab():
            message = f"eos_token: {recipe.eos_token} is no token of the tokenizer"
            raise LauncherError.of("bad-value", message, hint="add it with --add_tokens")
        tokenizer.add_special_tokens({"eos_token": recipe.eos_token})
    if tokenizer.eos_token_id is None:
        message = "the tokenizer has no end token"
        raise LauncherError.of("no-model", message, hint="pass --eos_token")
    if recipe.chat_template:
        with wrap_load_errors(f"the chat template {recipe.chat_template}"):
            tokenizer.chat_template = Path(recipe.chat_template).read_text(encoding="utf-8-sig")
    has_its_own = stored.adapter and not is_the_bases(tokenizer, stored)
    changes = (recipe.tokenizer, has_its_own, new, recipe.eos_token, recipe.chat_template)
    has_a_new_end = bool(recipe.eos_token) and tokenizer.eos_token_id not in stored.stop_ids
    return RunTokenizer(tokenizer, not any(changes), bool(new) or has_a_new_end or learns_chats)


def own_tokenizer(stored: StoredModel) -> Any:
    """Returns the adapter's tokenizer if it has one, and else the model's."""
    has_its_own = stored.adapter and (stored.adapter.folder / "tokenizer_config.json").exists()
    owner = stored.adapter if stored.adapter and has_its_own else stored
    # The model's type may choose the tokenizer's class, and an adapter's folder does not say it.
    return _tokenizer_at(owner.name, owner.commit, stored.trust_remote_code, config=stored.config)


def is_the_bases(tokenizer: Any, stored: StoredModel) -> bool:
    """Whether an adapter's tokenizer is still that of the model beneath it."""
    try:
        theirs = _tokenizer_at(stored.name, stored.commit, stored.trust_remote_code)
    except HubUnreachable:
        raise
    except LauncherError:
        return False
    return (
        tokenizer.get_vocab() == theirs.get_vocab()
        and tokenizer.special_tokens_map == theirs.special_tokens_map
        and tokenizer.chat_template == theirs.chat_template
    )


def _tokenizer_at(name: str, commit: str | None, trust_remote_code: bool, **options: Any) -> Any:
    if commit is None and not os.path.exists(name):
        commit = hub.download_files(name, None, assets.TOKENIZER_FILES, "check --tokenizer").name
    read = partial(_read_tokenizer, name, commit, trust_remote_code, **options)
    try:
        tokenizer = read()
    except HubUnreachable:  # its files are here by now, and transformers asked for more
        tokenizer = read(local_files_only=True)
    if commit and not tokenizer.chat_template:  # refuses if the file may only be uncached
        hub.has_file(name, commit, "chat_template.jinja")
    return tokenizer


def _read_tokenizer(name: str, commit: str | None, trust_remote_code: bool, **options: Any) -> Any:
    hint = "give --tokenizer a folder or a Hub model that has tokenizer files"
    with wrap_load_errors(f"the tokenizer of {name}", hint=hint):
        if Path(name).is_file():
            raise ValueError("a config file comes with none")
        tokenizer = AutoTokenizer.from_pretrained(
            name, revision=commit, trust_remote_code=trust_remote_code, **options
        )
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            if commit:  # refuses if the file may only be uncached
                hub.has_file(name, commit, "tokenizer.json")
            raise ValueError("there are no tokenizer files")
        if not tokenizer.is_fast:
            raise ValueError("it must be a fast tokenizer")
    return tokenizer
