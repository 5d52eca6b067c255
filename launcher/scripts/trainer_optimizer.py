"""Optimizer state between a Trainer checkpoint and a sharded model, in every form.

accelerate's own loader leaves a sharded optimizer empty on FSDP1.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from launcher.checkpoint.stateful import OptimizerState, gathered, split_like, unwrapped
from launcher.diagnostics import LauncherError
from launcher.distributed.utils import is_rank0
from launcher.parallel.units import plain_name
from launcher.scripts.trainer_weights import as_saved, can_be_plain

_PLAIN, _WHOLE, _SHARDS = "optimizer.pt", "optimizer.bin", "optimizer_0"
_SCHEDULED = ("lr", "betas", "momentum", "weight_decay")


def save_optimizer(original: Any, _: Any, args: Any, kwargs: Any) -> None:
    _, accelerator, wrapped, model, folder = args
    optimizer = unwrapped(wrapped)
    if not (can_be_plain(accelerator, model, Path(folder)) and _is_torchs(optimizer)):
        original(*args, **kwargs)
        return
    state = gathered(OptimizerState(model, optimizer).state_dict(), lambda: None)
    if is_rank0():
        names = enumerate(_names_in_order(model, optimizer))
        by_number = {number: state[name] for number, name in names if name in state}
        groups = optimizer.state_dict()["param_groups"]
        torch.save({"state": by_number, "param_groups": groups}, Path(folder, _PLAIN))


def load_optimizer(original: Any, _: Any, args: Any, kwargs: Any) -> None:
    plugin, accelerator, wrapped, model, path = args
    folder, optimizer = Path(path), unwrapped(wrapped)
    is_sharded = (folder / _SHARDS).exists()
    if accelerator.is_fsdp2 and not (_is_torchs(optimizer) or (folder / _PLAIN).exists()):
        with as_saved(plugin, sharded=is_sharded):
            original(*args, **kwargs)
        return
    if is_sharded:
        groups: list[Any] = [{} for _ in optimizer.param_groups]
        fill = partial(_fill_from_shards, folder / _SHARDS, groups)
    else:
        saved, groups = _read_whole(folder, model, optimizer)
        fill = partial(_fill_from_whole, saved)
    OptimizerState(model, optimizer).restore(fill)
    for group, then in zip(optimizer.param_groups, groups, strict=False):
        # A scheduler sets these only after the next step.
        group |= {key: then[key] for key in _SCHEDULED if key in then}


def _fill_from_shards(folder: Path, groups: list[Any], entries: dict[str, Any]) -> dict[str, Any]:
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
    """Its state by name, and its groups. Each rank reads only its own rows of the file."""
    path = folder / (_WHOLE if (folder / _WHOLE).exists() else _PLAIN)
    saved = torch.load(path, "cpu", weights_only=True, mmap=True)
    state, groups = saved["state"], saved["param_groups"]
    if path.name == _WHOLE:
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
    """Another's state may have shapes of its own."""
    classes = set(type(optimizer).__mro__) - {torch.optim.Optimizer}
    return any(each.__module__.startswith("torch.optim") for each in classes)
