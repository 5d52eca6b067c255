"""accelerate's `save_state` and `load_state`, on our checkpoints. Call them on every rank.

Weights and optimizer state are stored by name, so they load under any strategy and world size.
The small things, such as schedulers and random state, stay in accelerate's own files.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate.checkpointing import (
    load_accelerator_state,
    load_custom_state,
    save_accelerator_state,
)
from torch import nn
from torch.distributed.tensor import DTensor

from launcher import terminal
from launcher.checkpoint.manager import CheckpointManager, naming_the_cause, shared_damage
from launcher.checkpoint.stateful import Fill, ModelState, OptimizerState, unwrapped
from launcher.config.options import local_path
from launcher.diagnostics import Diagnostic, LauncherError, warning
from launcher.distributed.lockstep import lockstep
from launcher.distributed.torch_internals import tree_leaves
from launcher.distributed.utils import all_gather_object, broadcast_object, is_rank0, run_on_rank0
from launcher.distributed.watchdog import Watchdog
from launcher.parallel.accelerator import ShardingAccelerator
from launcher.parallel.fsdp2 import reshard
from launcher.parallel.units import state_dict_names
from launcher.runs.checkpoints import DESCRIPTION, MANIFEST, TENSORS, CheckpointStorage
from launcher.scripts import job as jobs
from launcher.scripts import runner, trainer_state
from launcher.scripts.data_order import DataOrder
from launcher.scripts.model_description import write_description
from launcher.scripts.state_folder import FACTS, StateFolder, folder_at, settled, with_checkpoint
from launcher.scripts.state_run import StateRun
from launcher.scripts.supervision import Health

_REST = "rest.pt"
_NUMBERED = re.compile(r"checkpoint_(\d+)")  # accelerate's automatic names

# The names of each sharded model's state dict, each with the first name of a tied weight.
state_names: WeakKeyDictionary[nn.Module, dict[str, str]] = WeakKeyDictionary()


@dataclass(frozen=True)
class ScriptOptimizerState:
    """The part of an optimizer's state that is of one model. An optimizer may hold several."""

    model: nn.Module
    optimizer: torch.optim.Optimizer

    def state_dict(self) -> dict[str, Any]:
        return OptimizerState(self.model, self.view(self.optimizer.state)).state_dict()

    def restore(self, fill: Fill) -> None:
        view = self.view({})
        for parameter in self.model.parameters():  # or torch makes no state to load into
            parameter.grad = None
        OptimizerState(self.model, view).restore(fill)
        self.optimizer.state.update(view.state)

    def view(self, state: dict[Any, Any]) -> torch.optim.Optimizer:
        """Returns a copy over this model's parameters, on which torch may take its empty step."""
        own = set(self.model.parameters())
        groups = [
            group | {"params": [each for each in group["params"] if each in own]}
            for group in self.optimizer.param_groups
        ]
        for group in groups:
            group.pop("param_names", None)
        view = object.__new__(type(self.optimizer))
        vars(view).update(vars(self.optimizer), is_a_trial=True)
        vars(view).pop("step", None)  # a scheduler's wrapper, which steps the original
        view.param_groups = [group for group in groups if group["params"]]
        view.state = defaultdict(dict, {key: each for key, each in state.items() if key in own})
        return view


class SavedStates:
    """Saves and loads all that an accelerator has prepared."""

    def __init__(self, accelerator: ShardingAccelerator) -> None:
        self._accelerator, self._run = accelerator, StateRun(accelerator)
        self._job: jobs.JobDescription | None = None

    def follow(self, loader: Any) -> None:
        if hasattr(loader, "base_dataloader") and "data_order" not in vars(loader):
            loader.data_order = DataOrder(loader, self._accelerator.num_processes)

    def save(self, output_dir: Any) -> Path:
        lockstep().require_every_rank("accelerator.save_state()")
        accelerator, project = self._accelerator, self._accelerator.project_configuration
        if project.automatic_checkpoint_naming:
            output_dir = self._series / f"checkpoint_{accelerator.save_iteration}"
        path = local_path(output_dir, "save_state").resolve()
        # A name that holds the time may differ between ranks.
        folder = broadcast_object(folder_at(path, self._run.arguments))
        session = self._run.open(folder)
        run_on_rank0(partial(self._require_a_free_name, folder))
        for model in accelerator.prepared_models:
            reshard(model)
            Health(None).check(model, self._run.step)
        with Watchdog(session.log, accelerator.settings.hang_timeout) as watchdog:
            watchdog.beat()
            with naming_the_cause(folder), watchdog.io_in_progress():
                run_on_rank0(folder.begin)
                run_on_rank0(partial(self._run.keep_an_earlier_runs, folder))
                self._save_the_rest(folder.staging)
            if not folder.path.exists():  # or a kill might leave a complete one unlisted
                self._run.note_save(folder)
            self._save_the_tensors(folder, watchdog)
        if project.automatic_checkpoint_naming and project.total_limit is not None:
            run_on_rank0(partial(self._prune, folder))
        project.iteration += 1
        self._run.after_save(folder)
        return Path(output_dir)

    def load(self, input_dir: Any, load_kwargs: Any, *, is_strict: bool) -> None:
        lockstep().require_every_rank("accelerator.load_state()")
        accelerator = self._accelerator
        path = self._newest_numbered() if input_dir is None else Path(input_dir).expanduser()
        if not path.is_dir():
            raise ValueError(f"there is no folder {path}")  # the type that accelerate raises
        run_on_rank0(partial(settled, path.resolve()))
        folder = StateFolder(path.resolve())
        is_ours = (path / TENSORS / ".metadata").exists() or bool(folder.facts())
        if is_ours:
            self._require_a_sound_one(folder)
        self._run.note_load(folder.facts().get("step", 0))
        for model in accelerator.prepared_models:
            reshard(model)
        left = list(accelerator.prepared_models)
        for hook in accelerator._load_model_state_pre_hook.values():
            hook(left, str(path))
        for optimizer in self._optimizers:
            optimizer.state.clear()
        if is_ours:
            self._load_ours(folder, is_strict)
        else:
            self._load_accelerates(path, left)
        self._load_registered_objects(path, folder.facts())
        small = (accelerator._schedulers, accelerator._dataloaders, accelerator.process_index)
        found = load_accelerator_state(path, [], [], *small, accelerator.scaler, None, load_kwargs)
        accelerator.step = folder.facts().get("micro_step", found.get("step", accelerator.step))
        if (ranks := len(list(path.glob("random_states_*.pkl")))) != dist.get_world_size():
            message = f"{path} was saved on {ranks} ranks, so the global batch size may change"
            hint = "to keep it, adjust the script's batch size or gradient accumulation"
            _tell(warning("batch-changed", message, hint=hint))

    @property
    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return list(dict.fromkeys(map(unwrapped, self._accelerator._optimizers)))

    @property
    def _series(self) -> Path:
        return Path(self._accelerator.project_dir, "checkpoints")

    def _numbered(self) -> list[Path]:
        """Returns the folders of automatic naming, the newest first."""
        found = {_NUMBERED.fullmatch(path.name): path for path in self._series.glob("*")}
        numbers = {int(match[1]): path for match, path in found.items() if match}
        return [numbers[number] for number in sorted(numbers, reverse=True)]

    def _newest_numbered(self) -> Path:
        if not self._accelerator.project_configuration.automatic_checkpoint_naming:
            raise ValueError("No input_dir provided and automatic checkpoint naming is disabled.")
        if not (paths := broadcast_object(self._numbered())):
            raise FileNotFoundError(f"there is no checkpoint in {self._series}")
        return paths[0]

    def _require_a_free_name(self, folder: StateFolder) -> None:
        path, project = folder.path, self._accelerator.project_configuration
        if project.automatic_checkpoint_naming and path.exists():
            hint = "set accelerator.project_configuration.iteration, or use another project_dir"
            raise LauncherError.of("folder-taken", f"{path} exists already", hint=hint)
        is_foreign = (path / MANIFEST).exists() and not (path / TENSORS / ".metadata").exists()
        if path.is_file() or (is_foreign and not folder.facts()):
            message = f"save_state would replace {path if path.is_file() else path / MANIFEST}"
            raise LauncherError.of("folder-taken", message, hint="give it a folder of its own")

    def _prune(self, current: StateFolder) -> None:
        """Removes the oldest past the limit. Unlike accelerate, it waits for the new one."""
        others = [path for path in self._numbered() if path.resolve() != current.path]
        for path in others[max(self._accelerator.project_configuration.total_limit - 1, 0) :]:
            StateFolder(path, current.home).remove()

    def _models(self) -> dict[str, ModelState]:
        states = {}
        for index, model in enumerate(self._accelerator.prepared_models):
            if (names := state_names.get(model)) is None:  # it is not sharded
                names = state_dict_names(model)
            aliases = {name: first for name, first in names.items() if name != first}
            states[_numbered("model", index)] = ModelState(model, set(names.values()), aliases)
        return states

    def _moments(self) -> Iterator[tuple[str, ScriptOptimizerState]]:
        for index, optimizer in enumerate(self._optimizers):
            for name, state in self._models().items():
                part = ScriptOptimizerState(state.model, optimizer)
                if part.view({}).param_groups:
                    yield f"{_numbered('optimizer', index)}_of_{name}", part

    def _loose_parameters(self, optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
        """Returns those that are of no prepared model, and so are whole on every rank."""
        prepared = {
            each for model in self._accelerator.prepared_models for each in model.parameters()
        }
        held = (each for group in optimizer.param_groups for each in group["params"])
        return [each for each in held if each not in prepared]

    def _describe(self, home: Path) -> jobs.JobDescription:
        if self._job is None and is_rank0():
            models = map(self._accelerator.unwrap_model, self._accelerator.prepared_models)
            self._job = jobs.describe(next(models, None), home)
            words = with_checkpoint(self._run.arguments, None)
            self._job["command"] = jobs.read_flags(words, {home: "OUTPUT_DIR"})
        return self._job or {}

    def _save_the_rest(self, staging: Path) -> None:
        accelerator, rank = self._accelerator, dist.get_rank()
        if hooks := list(accelerator._save_model_state_pre_hook.values()):
            # A hook pops the weights that it has saved itself. Ours are complete all the same.
            weights = [each.state_dict() for each in self._models().values()]
            models = list(accelerator.prepared_models)
            for hook in hooks:
                hook(models, weights, str(staging))
            accelerator.wait_for_everyone()  # which helps a hook that saves on the main process
        # accelerate would let all ranks write some of these files at once.
        shared = (accelerator._schedulers, accelerator._dataloaders) if rank == 0 else ([], [])
        scaler = accelerator.scaler if rank == 0 else None
        save_accelerator_state(staging, [], [], *shared, rank, accelerator.step, scaler)
        for index, each in enumerate(accelerator._custom_objects):
            state = each.state_dict()
            if _differs_between_ranks(state):
                torch.save(state, staging / f"custom_checkpoint_{index}.rank-{rank}.pkl")
            elif rank == 0:
                torch.save(state, staging / f"custom_checkpoint_{index}.pkl")
        orders = all_gather_object([each.state_dict() for each in self._data_orders()])
        if rank == 0:
            optimizers = [
                (
                    [group | {"params": None} for group in each.param_groups],
                    [each.state.get(parameter) for parameter in self._loose_parameters(each)],
                )
                for each in self._optimizers
            ]
            (staging / DESCRIPTION).mkdir(exist_ok=True)
            torch.save((optimizers, orders), staging / DESCRIPTION / _REST)

    def _save_the_tensors(self, folder: StateFolder, watchdog: Watchdog) -> None:
        accelerator = self._accelerator
        states: dict[str, Any] = self._models()
        for name, part in self._moments():
            # For an optimizer that has not stepped, torch would invent a state of step 1.
            if any(all_gather_object(any(part.view(part.optimizer.state).state.values()))):
                states[name] = part
        facts = {
            "path": os.path.relpath(folder.path, folder.home),
            "step": self._run.step,
            "micro_step": accelerator.step,
            "parts": list(states),
            "layout": self._layout,
        }
        manifest = {"position": {"step": self._run.step}, "job": self._describe(folder.home)}

        def add_files(description: Path) -> None:
            for model in accelerator.prepared_models[:1]:
                write_description(accelerator.unwrap_model(model), description)

        sharded = accelerator.settings.fsdp_state_dict_type == "SHARDED_STATE_DICT"
        with CheckpointManager(_OneFolder(folder), watchdog, states, sharded) as manager:
            manager.save(self._run.step, manifest | {FACTS: facts}, add_files)
        if not accelerator.sync_gradients:
            message = f"{folder.path} lacks the gradients accumulated since the last update"
            _tell(warning("not-restored", message, hint="save when sync_gradients is true"))

    @property
    def _layout(self) -> str:
        settings = self._accelerator.settings
        kind = f"FSDP{settings.fsdp_version}" if settings.use_fsdp else "no FSDP"
        return f"{dist.get_world_size()} ranks, {kind}, {settings.effective_strategy}"

    def _data_orders(self) -> list[DataOrder]:
        found = (vars(loader).get("data_order") for loader in self._accelerator._dataloaders)
        return [order for order in found if order]

    def _require_a_sound_one(self, folder: StateFolder) -> None:
        context = runner.current
        if not (context and context.checkpoint == folder.path):
            if damage := shared_damage(folder):
                message, hint = f"{folder.path} is damaged: {damage}", "load an earlier checkpoint"
                raise LauncherError.of("damaged-checkpoint", message, hint=hint)
            return

        def compare() -> None:  # we have chosen it, so it must be of this job
            home = Path(str(folder.path).removesuffix(f"/{folder.facts()['path']}"))
            then, now = folder.manifest()["job"], self._describe(home)
            if found := jobs.another_model_or_data(folder.path, then, now):
                raise LauncherError(found)
            if changes := list(jobs.differences(then, now, "command")):
                message = f"the arguments have changed since {folder.path}: {'; '.join(changes)}"
                hint = "load_state brings back the earlier learning rate and other hyperparameters"
                _tell(warning("resume", message, hint=hint))

        run_on_rank0(compare)

    def _load_ours(self, folder: StateFolder, is_strict: bool) -> None:
        parts = folder.facts().get("parts", ())
        optimizers, orders = torch.load(
            folder.path / DESCRIPTION / _REST, "cpu", weights_only=False
        )
        states: dict[str, Any] = self._models()
        if states.keys() - parts or len(optimizers) < len(self._optimizers):
            message = f"{folder.path} holds fewer models or optimizers than the script has prepared"
            raise LauncherError.of("other-job", message)
        listed = dcp.FileSystemReader(folder.path / TENSORS).read_metadata().planner_data.values()
        for name, state in states.items():
            stored = {path[1] for path in listed if path[0] == name}
            if not is_strict:
                states[name] = replace(state, names=stored & set(state.names))
            elif strange := stored - set(state.names):
                message = f"{folder.path} has {min(strange)}, and the model does not"
                raise LauncherError.of("other-job", message)
        states |= {name: part for name, part in self._moments() if name in parts}
        idle = Watchdog(folder.path, self._accelerator.settings.hang_timeout)
        CheckpointManager(_OneFolder(folder), idle, states).restore(folder)
        for optimizer, (groups, loose) in zip(self._optimizers, optimizers, strict=False):
            _restore_groups(optimizer, groups, folder.path)
            for parameter, state in zip(self._loose_parameters(optimizer), loose, strict=True):
                optimizer.state[parameter] = {
                    key: each.to(parameter.device)
                    if torch.is_tensor(each) and key != "step"
                    else each
                    for key, each in (state or {}).items()
                }
        own = orders[dist.get_rank() if dist.get_rank() < len(orders) else 0]
        # Loaders may share a generator. The first is the one that trains, so its state must stay.
        for order, state in reversed(list(zip(self._data_orders(), own, strict=False))):
            order.load_state_dict(state)

    def _load_accelerates(self, path: Path, left: list[nn.Module]) -> None:
        """Loads a folder that accelerate has written, with or without FSDP."""
        for index, state in enumerate(self._models().values()):
            is_loaded = trainer_state.load_accelerates_weights(path, index, state)
            if not is_loaded and state.model in left:  # else a hook has loaded it
                raise LauncherError.of("no-checkpoint", f"{path} has no weights of model {index}")
        for index, optimizer in enumerate(self._optimizers):
            parts = [part for _, part in self._moments() if part.optimizer is optimizer]
            if len(parts) != 1 or self._loose_parameters(optimizer):
                if self._accelerator.settings.use_fsdp:
                    message = f"{path} is accelerate's own, which has one model for each optimizer"
                    raise LauncherError.of("other-job", message, hint="resume it once without FSDP")
                file = path / f"{_numbered('optimizer', index)}.bin"
                optimizer.load_state_dict(torch.load(file, "cpu"))
                continue
            fill, groups = trainer_state.accelerates_optimizer(
                path, index, parts[0].model, optimizer
            )
            parts[0].restore(fill)
            _restore_groups(optimizer, groups, path)

    def _load_registered_objects(self, path: Path, facts: dict[str, Any]) -> None:
        objects = self._accelerator._custom_objects
        saved = {file.name.partition(".")[0] for file in path.glob("custom_checkpoint_*.pkl")}
        if len(saved) != len(objects):
            message = f"{path} holds {len(saved)} registered objects, and the script {len(objects)}"
            raise LauncherError.of("other-job", message)
        for index, each in enumerate(objects):
            if (path / f"custom_checkpoint_{index}.pkl").exists():
                load_custom_state(each, path, index)
            elif facts["layout"] == self._layout:
                file = path / f"custom_checkpoint_{index}.rank-{dist.get_rank()}.pkl"
                each.load_state_dict(torch.load(file, weights_only=False))
            else:
                message = f"each rank has saved its own part of the {type(each).__name__} in {path}"
                raise LauncherError.of("other-job", message, hint=f"resume on {facts['layout']}")


class _OneFolder(CheckpointStorage[StateFolder]):
    """The storage of a save whose folder the script has named, whatever the step."""

    def __init__(self, only: StateFolder) -> None:
        super().__init__(only.path.parent, StateFolder)
        self._only = only

    def at(self, step: int) -> StateFolder:
        return self._only


def _numbered(name: str, index: int) -> str:
    return f"{name}_{index}" if index else name


def _restore_groups(optimizer: torch.optim.Optimizer, groups: list[Any], path: Path) -> None:
    if len(groups) != len(optimizer.param_groups):
        message = f"{path} has {len(groups)} parameter groups, not {len(optimizer.param_groups)}"
        raise LauncherError.of("other-job", message)
    # These belong to the live parameters, or choose a kernel for the hardware.
    live = ("params", "param_names", "fused", "foreach", "capturable")
    for group, then in zip(optimizer.param_groups, groups, strict=True):
        group |= {key: value for key, value in then.items() if key not in live}


def _differs_between_ranks(state: Any) -> bool:
    """Whether a registered object holds shards, as a moving average of the weights does."""
    tensors = [each for each in tree_leaves(state) if torch.is_tensor(each)]
    if any(isinstance(each, DTensor) for each in tensors):
        return True
    sums = all_gather_object([(each.shape, each.sum().item()) for each in tensors])
    return any(each != sums[0] for each in sums)


def _tell(remark: Diagnostic) -> None:
    terminal.report([remark] if is_rank0() else [])
