"""Moving weights, optimizer state and a reference model between Trainer's checkpoints and FSDP.

A gathered checkpoint is written as one plain process would, so that a plain Trainer can load it.
Each form loads under any settings, and by name: accelerate's loader needs the form that the
settings write, and on FSDP1 leaves a sharded optimizer empty; peft's passes over an adapter there.
"""

import re
from collections.abc import Callable, Collection, Iterable
from copy import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch.distributed.fsdp import FSDPModule

from launcher.checkpoint import stateful
from launcher.checkpoint.stateful import ModelState, OptimizerState, split_like, unwrapped
from launcher.diagnostics import LauncherError
from launcher.distributed.utils import broadcast_object, io_group, is_rank0
from launcher.parallel.fsdp2 import reshard
from launcher.parallel.parallelize import free_gathered_weights
from launcher.parallel.units import plain_name
from launcher.scripts.supervision import whole_state

_SHARDS, _WHOLE = "pytorch_model_fsdp_0", "pytorch_model_fsdp.bin"
_PLAIN_OPTIMIZER, _WHOLE_OPTIMIZER = "optimizer.pt", "optimizer.bin"
_OPTIMIZER_SHARDS = "optimizer_0"
_SCHEDULED = ("lr", "betas", "momentum", "weight_decay")

REFERENCE = "reference"  # its folder in a checkpoint


@dataclass(frozen=True)
class _Stored:
    keys: Collection[str]
    fill: Callable[[dict[str, Any]], dict[str, Any]]  # of entries by those keys

    def keys_for(self, names: Iterable[str], model: Any) -> dict[str, str]:
        """Maps each of the model's stored names to its key. peft drops the adapter's name."""
        if not hasattr(model, "peft_config"):
            return {name: name for name in names if name in self.keys}
        adapter = re.compile(rf"(\.modules_to_save)?\.{re.escape(_adapter_of(model))}(?=\.|$)")
        return {
            name: key
            for name in names
            for key in (adapter.sub("", name.removesuffix(".weight")), adapter.sub("", name), name)
            if key in self.keys
        }


def save_model(original: Any, _: Any, args: Any, kwargs: Any) -> None:
    _, accelerator, model, folder = args
    if not can_be_plain(accelerator, model, Path(folder)):
        original(*args, **kwargs)


def can_be_plain(accelerator: Any, model: Any, folder: Path) -> bool:
    """Whether the files that Trainer has just saved hold all that is trained, by its live name."""
    settings = accelerator.settings
    if settings.is_fsdp1 and not settings.fsdp_use_orig_params:
        return False
    return broadcast_object(
        not _absent(accelerator, _plain(folder).keys_for(accelerator.trained, model))
    )


def load_from_checkpoint(original: Any, trainer: Any, args: Any, kwargs: Any) -> None:
    from transformers import trainer as module

    folder, model, accelerator = Path(args[0]), trainer.model, trainer.accelerator
    if trainer.is_fsdp_enabled:
        options = module.get_fsdp_ckpt_kwargs()
        module.load_fsdp_model(accelerator.state.fsdp_plugin, accelerator, model, folder, **options)
    elif _is_fsdps(folder):
        hint = "keep FSDP on; --fsdp_sharding_strategy NO_SHARD shards nothing"
        raise LauncherError.of("other-job", f"only FSDP can read {folder}", hint=hint)
    else:
        original(*args, **kwargs)
        is_renamed = dict(model.named_parameters()).keys() - set(_plain(folder).keys)
        if is_renamed and _is_transformers(folder):  # Trainer has passed over those
            model.load_state_dict(_converted(model, folder))


def load_model(original: Any, _: Any, args: Any, kwargs: Any) -> None:
    plugin, accelerator, model, path = args
    folder, stored = Path(path), _stored(Path(path))
    keys = stored.keys_for(accelerator.saved_names, model)
    is_another_kind = hasattr(model, "peft_config") and not keys and accelerator.is_fsdp2
    if _is_fsdps(folder) and is_another_kind:  # of adapter, whose names only peft knows
        with as_saved(plugin, sharded=(folder / _SHARDS).exists()):
            original(*args, **kwargs)
        return
    if _absent(accelerator, keys) and _is_transformers(folder):
        stored = _whole(_converted(accelerator.unwrap_model(model), folder))
        keys = stored.keys_for(accelerator.saved_names, model)
    if absent := _absent(accelerator, keys):
        raise LauncherError.of("other-job", f"{folder} has no {min(absent)}")
    aliases = {name: first for name, first in accelerator.trained.items() if name != first}

    def fill(entries: dict[str, Any]) -> dict[str, Any]:
        filled = stored.fill({keys[name]: entry for name, entry in entries.items()})
        return {name: filled[keys[name]] for name in entries}

    ModelState(model, keys.keys(), aliases).restore(fill)


def as_saved(plugin: Any, *, sharded: bool) -> Any:
    """Gives the plugin the checkpoint's state dict type for a while, for accelerate's loaders."""
    other = copy(plugin)
    other.state_dict_config = other.optim_state_dict_config = None
    other.set_state_dict_type("SHARDED_STATE_DICT" if sharded else "FULL_STATE_DICT")
    is_the_same = other.state_dict_type == plugin.state_dict_type
    return patch.dict(vars(plugin), {} if is_the_same else vars(other))


def _adapter_of(model: Any) -> str:
    """Names the active adapter. peft has a property for it, and transformers a method."""
    active = model.active_adapters
    return (active() if callable(active) else active)[0]


def _absent(accelerator: Any, keys: dict[str, str]) -> set[str]:
    return set(accelerator.trained.values()) - keys.keys()


def _is_fsdps(folder: Path) -> bool:
    return (folder / _SHARDS).exists() or (folder / _WHOLE).exists()


def _is_transformers(folder: Path) -> bool:
    return (folder / "config.json").exists() and any(folder.glob("model*.safetensors"))


def _stored(folder: Path) -> _Stored:
    if (folder / _SHARDS).exists():
        return _sharded(folder / _SHARDS)
    if (folder / _WHOLE).exists():
        return _whole(torch.load(folder / _WHOLE, "cpu", weights_only=True, mmap=True))
    return _plain(folder)


def _sharded(folder: Path) -> _Stored:
    paths = dcp.FileSystemReader(folder).read_metadata().planner_data.values()
    return _Stored({path[1] for path in paths}, partial(_fill_from_shards, folder))


def _fill_from_shards(folder: Path, entries: dict[str, Any]) -> dict[str, Any]:
    dcp.load({"model": entries}, checkpoint_id=folder)
    return entries


def _whole(state: dict[str, Any]) -> _Stored:
    return _Stored(state.keys(), partial(_fill, state.__getitem__))


def _plain(folder: Path, pattern: str = "*model*.safetensors") -> _Stored:
    opened = (safe_open(path, "pt") for path in folder.glob(pattern))
    files = {key: file for file in opened for key in file.keys()}  # noqa: SIM118
    return _Stored(files.keys(), partial(_fill, lambda key: files[key].get_tensor(key)))


def _fill(read: Callable[[str], Any], entries: dict[str, Any]) -> dict[str, Any]:
    return {key: split_like(entry, read(key)) for key, entry in entries.items()}


def _converted(model: Any, folder: Path) -> dict[str, torch.Tensor]:
    """Loads weights that transformers has saved under other names, which only it can undo."""
    loader: Any = next(cls for cls in type(model).__mro__ if not issubclass(cls, FSDPModule))
    with patch.dict("os.environ", FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
        return loader.from_pretrained(folder, dtype=torch.float32).state_dict()


def save_optimizer(original: Any, _: Any, args: Any, kwargs: Any) -> None:
    _, accelerator, wrapped, model, folder = args
    optimizer = unwrapped(wrapped)
    if not (can_be_plain(accelerator, model, Path(folder)) and _is_torchs(optimizer)):
        original(*args, **kwargs)
        return
    state = stateful.gathered(OptimizerState(model, optimizer).state_dict(), lambda: None)
    if is_rank0():
        names = enumerate(_names_in_order(model, optimizer))
        by_number = {number: state[name] for number, name in names if name in state}
        groups = optimizer.state_dict()["param_groups"]
        torch.save({"state": by_number, "param_groups": groups}, Path(folder, _PLAIN_OPTIMIZER))


def load_optimizer(original: Any, _: Any, args: Any, kwargs: Any) -> None:
    plugin, accelerator, wrapped, model, path = args
    folder, optimizer = Path(path), unwrapped(wrapped)
    is_sharded = (folder / _OPTIMIZER_SHARDS).exists()
    if accelerator.is_fsdp2 and not (_is_torchs(optimizer) or (folder / _PLAIN_OPTIMIZER).exists()):
        with as_saved(plugin, sharded=is_sharded):
            original(*args, **kwargs)
        return
    if is_sharded:
        groups: list[Any] = [{} for _ in optimizer.param_groups]
        fill = partial(_fill_optimizer_from_shards, folder / _OPTIMIZER_SHARDS, groups)
    else:
        saved, groups = _read_whole(folder, model, optimizer)
        fill = partial(_fill_from_whole, saved)
    OptimizerState(model, optimizer).restore(fill)
    for group, then in zip(optimizer.param_groups, groups, strict=False):
        # A scheduler sets these only after the next step.
        group |= {key: then[key] for key in _SCHEDULED if key in then}


def _fill_optimizer_from_shards(
    folder: Path, groups: list[Any], entries: dict[str, Any]
) -> dict[str, Any]:
    paths = dcp.FileSystemReader(folder).read_metadata().planner_data.values()
    stored = {path[2] for path in paths if path[1] == "state"}
    found = {name: entry for name, entry in entries.items() if name in stored}
    if stored and not found:
        raise LauncherError.of("other-job", f"{folder} is the optimizer of another model")
    for _, _, index, key, *_ in (path for path in paths if path[1] == "param_groups"):
        if key in _SCHEDULED and index < len(groups):
            groups[index][key] = None
    dcp.load({"optimizer": {"state": found, "param_groups": groups}}, checkpoint_id=folder)
    return found


def _fill_from_whole(saved: dict[str, Any], entries: dict[str, Any]) -> dict[str, Any]:
    return {
        name: {key: split_like(entry.get(key), value) for key, value in saved[name].items()}
        for name, entry in entries.items()
        if name in saved
    }


def _read_whole(folder: Path, model: Any, optimizer: Any) -> tuple[dict[str, Any], list[Any]]:
    """Returns an optimizer's state by name, and its groups. Each rank reads only its own rows."""
    path = folder / (_WHOLE_OPTIMIZER if (folder / _WHOLE_OPTIMIZER).exists() else _PLAIN_OPTIMIZER)
    saved = torch.load(path, "cpu", weights_only=True, mmap=True)
    state, groups = saved["state"], saved["param_groups"]
    if path.name == _WHOLE_OPTIMIZER:
        return state, groups
    then, now = ([len(group["params"]) for group in of] for of in (groups, optimizer.param_groups))
    if then != now:
        message = f"{path} has groups of {then} parameters, and the optimizer {now}"
        raise LauncherError.of("other-job", message, hint="FSDP1 needs --fsdp_use_orig_params true")
    names = _names_in_order(model, optimizer)
    return {names[number]: each for number, each in state.items()}, groups


def _names_in_order(model: Any, optimizer: Any) -> list[str]:
    names = {parameter: plain_name(name) for name, parameter in model.named_parameters()}
    return [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]


def _is_torchs(optimizer: Any) -> bool:
    """Whether the optimizer is one of torch's. Another's state may have shapes of its own."""
    classes = set(type(optimizer).__mro__) - {torch.optim.Optimizer}
    return any(each.__module__.startswith("torch.optim") for each in classes)


def load_accelerates_weights(folder: Path, index: int, state: ModelState) -> bool:
    """Loads a model from a folder of accelerate's own `save_state`, if that holds the model."""
    ending = f"_{index}" if index else ""
    if (shards := folder / f"pytorch_model_fsdp_{index}").exists():
        stored = _sharded(shards)
    elif files := [
        *folder.glob(f"pytorch_model_fsdp{ending}.bin"),
        *folder.glob(f"pytorch_model{ending}.bin"),
    ]:
        stored = _whole(torch.load(files[0], "cpu", weights_only=True, mmap=True))
    else:
        stored = _plain(folder, f"model{ending}.safetensors")
    # safetensors keeps any one name of a tied weight.
    keys = {state.aliases.get(plain_name(key), plain_name(key)): key for key in stored.keys}

    def fill(entries: dict[str, Any]) -> dict[str, Any]:
        filled = stored.fill({keys[name]: entries[name] for name in entries if name in keys})
        return {name: filled[keys[name]] for name in entries if name in keys}

    if keys:
        state.restore(fill)
    return bool(keys)


def accelerates_optimizer(
    folder: Path, index: int, model: Any, optimizer: Any
) -> tuple[stateful.Fill, list[Any]]:
    """Returns how to fill an optimizer from such a folder, and its groups once that is done."""
    if (shards := folder / f"optimizer_{index}").exists():
        groups: list[Any] = [{} for _ in optimizer.param_groups]
        return partial(_fill_optimizer_from_shards, shards, groups), groups
    file = folder / (f"optimizer_{index}.bin" if index else _WHOLE_OPTIMIZER)
    saved = torch.load(file, "cpu", weights_only=True, mmap=True)
    names = _names_in_order(model, optimizer)  # without FSDP, the state goes by number
    state = {
        names[key] if isinstance(key, int) else key: each for key, each in saved["state"].items()
    }
    return partial(_fill_from_whole, state), saved["param_groups"]


def syncs_its_reference(trainer: Any) -> bool:
    has_one = getattr(trainer, "ref_model", None) is not None
    return has_one and bool(getattr(trainer.args, "sync_ref_model", False))


def drop_gathered_reference(trainer: Any) -> None:
    """Frees the gathered weights that FSDP keeps for a reference model's backward pass.

    TRL moves only the shards. FSDP2 would then crash, and FSDP1 go on with the stale copies.
    """
    free_gathered_weights(trainer.ref_model)


def save_reference(trainer: Any, checkpoint: Path) -> None:
    reshard(trainer.ref_model)
    state = stateful.own_shards(whole_state(trainer.ref_model, trainer.accelerator).state_dict())
    writer = dcp.FileSystemWriter(checkpoint / REFERENCE)
    dcp.save(state, storage_writer=writer, process_group=io_group())


def restore_reference(trainer: Any, checkpoint: Path) -> None:
    def fill(entries: dict[str, Any]) -> dict[str, Any]:
        dcp.load(entries, checkpoint_id=checkpoint / REFERENCE)
        return entries

    if (checkpoint / REFERENCE).exists():
        reshard(trainer.ref_model)
        whole_state(trainer.ref_model, trainer.accelerator).restore(fill)
