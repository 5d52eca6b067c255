"""`launcher export`: a model folder from a checkpoint or a run, and merging a LoRA adapter."""

import shutil
from copy import deepcopy
from dataclasses import replace
from functools import cache, lru_cache, reduce
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from huggingface_hub import is_offline_mode
from torch import nn

from launcher.checkpoint.shard_files import shard_reader
from launcher.diagnostics import Diagnostic, LauncherError, note, warning
from launcher.distributed.device import DTYPES
from launcher.model import save, source
from launcher.model.assets import ModelAssets, Provenance, add_absent_assets, edit_config
from launcher.model.build import build_model
from launcher.model.generate import empty_base, load_base, with_its_adapter
from launcher.model.hub import HubUnreachable
from launcher.model.load import StoredWeights, lazy_weights_of, meta_weights
from launcher.model.overrides import with_overrides
from launcher.model.safetensors_io import TensorFiles
from launcher.model.spec import LazyWeights, ModelSpec
from launcher.model.state_dict_adapter import Layout, TextPart
from launcher.model.stored import ADAPTER_CONFIG, StoredModel
from launcher.parallel.units import class_names
from launcher.parallel.weights import materialize
from launcher.runs import checkpoints
from launcher.runs.checkpoints import DESCRIPTION, MANIFEST, TENSORS, Checkpoint
from launcher.runs.files import check_replaceable
from launcher.runs.folder import RunFolder
from launcher.storage.bucket import copy_tree, exists, local_copy, path_of


def export(
    path: Path, out: Path, *, merge: bool, dtype_name: str | None, trust_remote_code: bool
) -> tuple[Path, list[Diagnostic]]:
    """Writes the model to `out`, and returns the checkpoint or adapter it took, and remarks."""
    require_a_free_folder(out)
    dtype = DTYPES.get(dtype_name or "")
    path = _find_input(path, merge)
    if merge and not (holds_an_adapter(path) or holds_an_adapter(path / DESCRIPTION)):
        raise LauncherError.of("no-adapter", f"--merge needs a LoRA adapter, and {path} has none")
    with save.model_folder(out) as folder:
        if holds_an_adapter(path):
            return path, merge_adapter(path, folder, dtype, trust_remote_code)
        if not merge:
            return path, _from_checkpoint(Checkpoint(path), folder, dtype, trust_remote_code)
        _from_checkpoint(Checkpoint(path), folder / "adapter", torch.float32, trust_remote_code)
        remarks = merge_adapter(folder / "adapter", folder, dtype, trust_remote_code)
        shutil.rmtree(folder / "adapter")
        return path, remarks


def require_a_free_folder(out: Path) -> None:
    check_replaceable(out)
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise LauncherError.of("folder-taken", f"{out} is not empty", hint="name a new folder")
    if out.parent.name == "checkpoints" and RunFolder(out.parent.parent).owns(out.parent.name):
        message = f"{out.parent} belongs to a run, which could mistake the export for its own"
        raise LauncherError.of("folder-taken", message, hint="name a folder outside it")


def _find_input(path: Path, merge: bool) -> Path:
    if holds_an_adapter(path):
        if merge:
            return path
        message = f"{path} is an adapter already"
        raise LauncherError.of("no-checkpoint", message, hint="--merge merges it")
    run = RunFolder(path)
    record = run.record()
    is_finished = record.status == "succeeded"
    if merge and is_finished and holds_an_adapter(run.model):
        return run.model
    if saved := run.storage.list():
        wanted = is_finished and (record.best_step or record.last_step)
        if (origin := record.branched_from) and exists(origin):  # it may have the best
            earlier = checkpoints.storage_in(path_of(origin).parent).list()
            saved += [each for each in earlier if each.step <= Checkpoint(path_of(origin)).step]
        chosen = next((each for each in saved if each.step == wanted), saved[0])
        if wanted and chosen.step != wanted:
            message = f"the run's result is step {wanted}, which has no checkpoint"
            hint = f"the result is in {run.model}; to export another step, name its checkpoint"
            raise LauncherError.of("not-the-result", message, hint=hint)
        path = chosen.path
    elif not ((path / MANIFEST).exists() or (path / TENSORS).exists()):
        raise checkpoints.no_checkpoint_at(path)
    if damage := Checkpoint(path).damage():
        hint = "name an earlier checkpoint"
        raise LauncherError.of("damaged-checkpoint", f"{path} is damaged: {damage}", hint=hint)
    return path


def holds_an_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists()


def _from_checkpoint(
    checkpoint: Checkpoint, folder: Path, dtype: torch.dtype | None, trust_remote_code: bool
) -> list[Diagnostic]:
    copy_tree(checkpoint.path / DESCRIPTION, folder)
    manifest = checkpoint.manifest()
    dtype = dtype or DTYPES.get(manifest["save_dtype"])
    weights = _weights_of(checkpoint)
    if holds_an_adapter(folder):
        # Where the manifest names none, an adapter holds LoRA's two matrices alone.
        names = manifest["saved_as"] or {name.replace(".default", ""): name for name in weights}
        adapter = {saved: weights[live].float() for saved, live in names.items()}
        save.write_adapter(folder, adapter, dtype)
        return []
    stored = source.find_model(str(folder), trust_remote_code=trust_remote_code)
    layout, remarks = _layout_of_the_source(stored, manifest, folder)
    if layout is None:
        save.write_afresh(folder, weights, stored, dtype or stored.stored_dtype)
        _refuse_a_part_of_a_model(folder, manifest["identity"]["model"], trust_remote_code)
        return remarks
    save.require_room(folder, layout.size(dtype))
    names = build_model(ModelSpec.plain(stored, torch.float32), meta_weights).saved_state.names
    own = save.OnDemand(names, lambda name: weights[names[name]])
    return save.write_like_the_source(folder, own, layout, dtype)


def _layout_of_the_source(
    stored: StoredModel, manifest: dict[str, Any], folder: Path
) -> tuple[Layout | None, list[Diagnostic]]:
    """Returns the source's layout if it can be read, and copies the assets that `folder` lacks."""
    identity, overrides = manifest["identity"], manifest["config_overrides"]
    if identity["task"] == "pretrain":
        return None, []
    name, revision = identity["model"], identity.get("model revision")
    try:
        original = source.find_model_at(name, revision, stored.trust_remote_code)
        vocabulary = stored.config.get_text_config().vocab_size
        trained = with_overrides(original, overrides).with_vocabulary(vocabulary)
        layout = Layout.of(trained, source.weight_files(original))
    except LauncherError as failure:
        found = failure.diagnostics[0]
        if isinstance(failure, HubUnreachable) and not is_offline_mode():
            raise
        if found.code in ("bad-weights", "weights-missing"):
            hint = f"restore {name}; or move it away, to export what was trained without it"
            raise LauncherError(replace(found, hint=hint)) from None
        message = "only what was trained is written, and it is not checked against its source"
        return None, [warning("no-source", f"{message}: {failure}")]
    add_absent_assets(original.folder, folder)
    return layout, []


def _refuse_a_part_of_a_model(folder: Path, name: str, trust_remote_code: bool) -> None:
    """Refuses an export that lacks what was not trained, such as a vision tower."""
    written = TensorFiles.open(folder.glob("*.safetensors"))
    stored = source.find_model_at(str(folder), None, trust_remote_code)
    if missing := Layout.of(stored, written).missing:
        message = f"{name} cannot be read, and only it has what was not trained: {missing[0]}"
        raise LauncherError.of("no-source", message, hint="put it back, or download it again")


def _weights_of(checkpoint: Checkpoint) -> save.OnDemand:
    reader = shard_reader(checkpoint.path / TENSORS)
    reader.read_metadata = cache(reader.read_metadata)
    entries = reader.read_metadata().state_dict_metadata

    def read(name: str) -> torch.Tensor:
        entry = entries[f"model.{name}"]
        tensor = torch.empty(entry.size, dtype=entry.properties.dtype)
        dcp.load({"model": {name: tensor}}, storage_reader=reader, no_dist=True)
        return tensor

    names = {key.removeprefix("model.") for key in entries if key.startswith("model.")}
    return save.OnDemand(names, read)


def merge_adapter(
    adapter: Path, folder: Path, dtype: torch.dtype | None, trust_remote_code: bool
) -> list[Diagnostic]:
    stored = source.find_model(str(adapter), trust_remote_code=trust_remote_code)
    layout = Layout.of(stored, source.weight_files(stored))
    save.require_room(folder, layout.size(dtype))
    dtypes = (stored.stored_dtype, layout.usual_dtype, dtype or stored.stored_dtype)
    merger = _Merger(stored, layout, reduce(torch.promote_types, dtypes))

    tokenizer = source.own_tokenizer(stored)
    assets = ModelAssets(stored, tokenizer, source.is_the_bases(tokenizer, stored), stored.stop_ids)
    assets.write(folder, with_config=True)
    trained = Provenance.read(Path(local_copy(str(adapter))))
    Provenance(trained.prompt_form, trained.chat_template_kwargs).write(folder)
    changed, remarks = set(merger.changed), []
    for alias, name in layout.aliases.items():
        if not changed & {alias, name}:
            continue
        changed |= {alias, name}
        if torch.equal(merger.merged(alias), merger.merged(name)):
            changed.remove(alias)
        else:
            edit_config(folder, tie_word_embeddings=False)
            message = f"the adapter sets {alias} apart from {name}, so they are no longer tied"
            remarks.append(note("untied", message))
    weights = save.OnDemand(changed, merger.merged)
    return remarks + save.write_like_the_source(folder, weights, layout, dtype)


class _Merger:
    """Merges an adapter a layer at a time. Tensors go by their names in the model's own class."""

    def __init__(self, stored: StoredModel, layout: Layout, dtype: torch.dtype) -> None:
        base, self._lazy_weights = _reserved_base(layout, dtype)
        own_name = TextPart.of(stored, base).own_name
        self._names = {own_name(name): name for name in base.state_dict()}
        parameters = dict(base.named_parameters(remove_duplicate=False))
        versions = {name: each._version for name, each in parameters.items()}
        self._base = with_its_adapter(base, stored).get_base_model()
        loaded = {name for name, each in parameters.items() if each._version != versions[name]}
        for place in list(self._lazy_weights):  # an adapter's file may hold whole weights
            if any(getattr(*place) is parameters[name] for name in loaded):
                del self._lazy_weights[place]
        self._paths = [path for path, module in base.named_modules() if _is_adapted(module)]
        adapted = tuple(f"{path}." for path in self._paths)
        self.changed = {
            own for own, name in self._names.items() if name in loaded or name.startswith(adapted)
        }
        self._merged_layer = lru_cache(maxsize=2)(self._merge)

    def merged(self, own_name: str) -> torch.Tensor:
        name = self._names[own_name]
        outermost = (path for path in self._paths if name.startswith(f"{path}."))
        path = next(outermost, name.rpartition(".")[0])
        return self._merged_layer(path)[name.removeprefix(f"{path}.")]

    def _merge(self, path: str) -> dict[str, torch.Tensor]:
        """Merges a copy, so that the model stays empty and a tied weight's twin is unchanged."""
        layer = self._base.get_submodule(path)
        values = {
            id(parameter): nn.Parameter(read(slice(None)).to(parameter.dtype, copy=True), False)
            for module in layer.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if (read := self._lazy_weights.get((module, name)))
        }
        holder = nn.ModuleDict({"layer": deepcopy(layer, values)})
        _unload(holder)
        return holder["layer"].state_dict()


def _reserved_base(layout: Layout, dtype: torch.dtype) -> tuple[Any, LazyWeights]:
    """Returns the base model in untouched memory, which is free. peft cannot load onto meta."""
    stored = layout.stored
    weights = StoredWeights(layout, base := empty_base(stored, dtype))
    start = stored.adapter and stored.adapter.config.get("init_lora_weights", True)
    if weights.obstacle() or start not in (True, False, "gaussian"):  # the others change the base
        return load_base(stored, dtype), {}
    weights.load_buffers()
    for parameter in base.parameters():
        materialize(parameter, torch.empty_like(parameter, device="cpu"))
    return base, lazy_weights_of(base, weights.read)


def _unload(parent: nn.Module) -> None:
    """Merges the adapters beneath `parent`, as peft's `merge_and_unload` does for a whole model."""
    for name in dict(parent.named_children()):
        while _is_adapted(layer := getattr(parent, name)):
            if unload := getattr(type(layer), "unload_and_optionally_merge_module", None):
                setattr(parent, name, unload(layer, True, safe_merge=False, adapter_names=None))
            else:
                layer.merge()
                setattr(parent, name, layer.get_base_layer())
        _unload(layer)


def _is_adapted(module: nn.Module) -> bool:
    return bool(class_names(module) & {"BaseTunerLayer", "AuxiliaryTrainingWrapper"})
