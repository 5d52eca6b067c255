"""The accelerator that a script gets, with which it saves a sharded model as it would a whole one.

No rank holds all the weights, so saving them takes every rank, yet scripts save from the main
process alone. The other ranks are then at a barrier or at their end, and there they help out.
"""

import atexit
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial, wraps
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from wrapt import wrap_function_wrapper

from launcher.checkpoint.stateful import ModelState, gathered, split_like
from launcher.diagnostics import VerificationError
from launcher.distributed.lockstep import CALL_ON_EVERY_RANK, lockstep, scripts_line
from launcher.distributed.torch_internals import tree_leaves, tree_map_only
from launcher.parallel import fsdp1, fsdp2
from launcher.parallel.accelerator import ShardingAccelerator
from launcher.parallel.first_step import holds_flat_optimizer_state
from launcher.parallel.units import plain_name, state_dict_names
from launcher.scripts.save_state import SavedStates, state_names

_WAITING = "waiting"  # the one meeting of the ranks that want weights and of those that can help

_numbers = count()
_models: WeakValueDictionary[int, "WholeWeights"] = WeakValueDictionary()
# A rank may be through with the script, and still have to help with the latest model.
_latest: list["WholeWeights"] = []


class ScriptAccelerator(ShardingAccelerator):
    """What `launcher.accelerator()` returns, and what `Accelerator` is under `launcher run`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._states = SavedStates(self)

    def save_state(self, output_dir: Any = None, safe_serialization: bool = True, **_: Any) -> Path:
        return self._states.save(output_dir)

    def load_state(self, input_dir: Any = None, load_kwargs: Any = None, **options: Any) -> None:
        self._states.load(input_dir, load_kwargs, is_strict=options.get("strict", True))

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        loader = super().prepare_data_loader(*args, **kwargs)
        if not getattr(self, "trainer", None):  # which keeps its own place in the data
            self._states.follow(loader)
        return loader

    def parallelize(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        names = state_dict_names(model)
        model = super().parallelize(model, *args, **kwargs)
        if self.settings.use_fsdp:
            _hook_torch()
            state_names[model] = names
            weights = WholeWeights(model, names)
            if not kwargs.get("is_second"):
                _latest[:] = [weights]
        elif self.num_processes > 1:  # so that a `save_state` of one rank alone is told as that
            model.register_forward_pre_hook(_note_a_training_pass)
        return model

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        write = partial(super().save, f=f, safe_serialization=safe_serialization)
        _save_whole(obj, f, "accelerator.save()", write)

    def wait_for_everyone(self) -> None:
        if self.settings.use_fsdp:
            lockstep().timeout = self.settings.hang_timeout
            help_with_saves("waits for everyone")
        super().wait_for_everyone()

    def end_training(self) -> None:
        self.finish()
        super().end_training()

    def finish(self) -> None:
        """Stays until all ranks are through with the script, since one of them may still save."""
        if self.settings.use_fsdp:
            _finish()

    @contextmanager
    def join_uneven_inputs(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        """Lets the ranks of DDP run unequal numbers of passes."""
        with super().join_uneven_inputs(*args, **kwargs), patch.object(lockstep(), "record"):
            yield

    def free_memory(self, *objects: Any) -> Any:
        _latest[:] = [each for each in _latest if each.model not in self._models]
        return super().free_memory(*objects)


class Request(NamedTuple):
    """A rank's wish for a model's whole weights."""

    model: int | None  # None for shards that are no model's weights
    destination: str | None  # a file or a folder, which needs only one writer
    takes_shards: bool = False  # if every rank has a destination of its own


class WholeWeights:
    """Makes a sharded model's own ways of saving and loading deal in whole tensors."""

    def __init__(self, model: nn.Module, names: dict[str, str]) -> None:
        self.model, self.number = model, next(_numbers)
        self._names = names  # those of its state dict, each with the first of a tied weight
        self._is_saving = False
        _models[self.number] = self
        for module in model.modules():
            if hasattr(type(module), "save_pretrained"):
                for name in filter(partial(hasattr, type(module)), ("save_pretrained", "save")):
                    setattr(module, name, self._saving_whole(getattr(module, name)))
        if isinstance(model, FullyShardedDataParallel):  # `unwrap_model` gives the inner one
            vars(model.module)["state_dict"] = partial(self._state_dict, model.module.state_dict)
        else:
            model.register_load_state_dict_pre_hook(self._split)

    def gather(self) -> dict[str, Any]:
        """Returns the state dict on rank 0, and nothing on the others. Call it on every rank."""
        state = ModelState(self.model, set(self._names.values()), {}).state_dict()
        whole = gathered(state, lambda: None)
        return {name: whole[first] for name, first in self._names.items() if first in whole}

    def shards(self) -> dict[StorageWeakRef, str]:
        """Maps the storage of each of FSDP2's shards on this rank to its parameter's name."""
        live = self.model.named_parameters()
        return {_storage(one): plain_name(name) for name, one in live if isinstance(one, DTensor)}

    @property
    def _is_summoned(self) -> bool:
        return isinstance(self.model, FullyShardedDataParallel) and fsdp1.is_summoned(self.model)

    def _saving_whole(self, save: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(save)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            given = kwargs.get("state_dict")
            has_whole = self._is_summoned or (given is not None and not _shards_in(given))
            if self._is_saving or has_whole:
                with patch.object(self, "_is_saving", True):
                    return save(*args, **kwargs)
            kwargs.pop("state_dict", None)
            request = Request(self.number, str(next(iter([*args, *kwargs.values()]), None)))
            write = partial(self._with_whole_state_dicts, partial(save, *args, **kwargs))
            return _ask(request, f"{save.__name__}()", write)

        return wrapper

    def _with_whole_state_dicts(self, save: Callable[[], Any], whole: dict[str, Any]) -> Any:
        def part(prefix: str, *_: Any, **__: Any) -> dict[str, Any]:
            inside = (name for name in whole if name.startswith(prefix))
            return {name.removeprefix(prefix): whole[name] for name in inside}

        with ExitStack() as stack:
            stack.enter_context(patch.object(self, "_is_saving", True))
            # sentence-transformers tries the model for its card, and does without if that fails.
            stack.enter_context(patch.object(lockstep(), "is_alone", lockstep().is_active))
            for name, module in self.model.named_modules():
                prefix = f"{plain_name(name)}.".lstrip(".")
                stack.enter_context(patch.object(module, "state_dict", partial(part, prefix)))
            return save()

    def _state_dict(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stands in for that of FSDP1's inner model, which holds flat shards."""
        if self._is_saving or "destination" in kwargs or self._is_summoned:
            return own(*args, **kwargs)
        return _ask(Request(self.number, None), "state_dict()", dict)

    def _split(self, model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        fsdp2.reshard(model)
        for name, each in model.named_parameters(remove_duplicate=False):
            key = prefix + plain_name(name)
            is_whole = torch.is_tensor(state.get(key)) and not isinstance(state[key], DTensor)
            if is_whole and isinstance(each, DTensor) and state[key].shape == each.shape:
                state[key] = split_like(each.detach(), state[key])


def help_with_saves(description: str, *, patient: bool = False) -> None:
    """Waits for all ranks, and meanwhile gathers the weights that any of them asks for."""
    while any(requests := lockstep().meet(_WAITING, description, patient=patient)):
        _serve(requests)


def _ask(request: Request, call: str, write: Callable[[Any], Any]) -> Any:
    """Calls `write` with the whole weights. If all ranks have one destination, only rank 0 does."""
    call += scripts_line()
    if not dist.is_initialized():
        message = (
            f"{call} comes after the process group has ended, and each rank has only its shards"
        )
        raise VerificationError.of("out-of-step", message, hint="save before end_training()")
    requests = lockstep().meet(_WAITING, f"calls {call}", request, CALL_ON_EVERY_RANK)
    destinations = {each.destination for each in requests if each}
    if request.takes_shards and all(requests) and len(destinations) == len(requests):
        return write(None)
    whole = _serve(requests)
    if request.model is None:
        message = f"{call} would write only one rank's shard of each tensor"
        hint = "save an optimizer with accelerator.save_state, and weights by model.state_dict()"
        raise VerificationError.of("saves-a-shard", message, hint=hint)
    result = write(whole) if whole else None
    if _is_one_save(requests):
        help_with_saves("waits for rank 0 to save", patient=True)
    return result


def _serve(requests: list[Any]) -> dict[str, Any]:
    """Gathers what the ranks ask for, and returns what this rank is to write."""
    own_rank, own = dist.get_rank(), {}
    for number in sorted({each.model for each in requests if each} - {None}):
        box = [_models[number].gather()]
        writers = [rank for rank, each in enumerate(requests) if each and each.model == number]
        if _is_one_save(requests):
            writers = [0]
        for rank in filter(None, writers):
            if own_rank == 0:
                dist.send_object_list(box, rank, lockstep().group)
            elif own_rank == rank:
                dist.recv_object_list(box, 0, lockstep().group)
        if own_rank in writers:
            own = box[0]
    return own


def _is_one_save(requests: list[Any]) -> bool:
    return all(each and each.destination for each in requests) and len(set(requests)) == 1


@torch.compiler.disable
def _note_a_training_pass(*_: Any) -> None:
    if torch.is_grad_enabled():
        lockstep().record("pass", "runs a training pass")


@cache
def _hook_torch() -> None:
    wrap_function_wrapper(torch, "save", _torch_save)
    wrap_function_wrapper(nn.utils, "clip_grad_norm_", _clip_by_the_whole_norm)
    wrap_function_wrapper(sys, "exit", _exit)
    atexit.register(_finish)


def _finish() -> None:
    has_failed = hasattr(sys, "last_value")  # Python keeps an exception that nothing has caught
    if dist.is_initialized() and lockstep().is_active and not has_failed:
        with suppress(VerificationError, RuntimeError):  # the rank that goes on will tell
            help_with_saves("has ended", patient=True)
        lockstep().is_active = False


def _exit(original: Any, _: Any, args: Any, kwargs: Any) -> None:
    """Wraps `sys.exit`, so that a rank which fails does not wait for the others."""
    if args and args[0]:
        atexit.unregister(_finish)
    original(*args, **kwargs)


def _torch_save(original: Any, _: Any, args: Any, kwargs: Any) -> None:
    """Wraps `torch.save`, which would write one rank's shards as if they were the model."""
    given = dict(zip(("obj", "f"), args, strict=False)) | kwargs
    content, destination = given.pop("obj"), given.pop("f")

    def write(whole: Any) -> None:
        original(whole, destination, *args[2:], **given)

    _save_whole(content, destination, "torch.save()", write)


def _save_whole(content: Any, destination: Any, call: str, write: Callable[[Any], None]) -> None:
    """Calls `write` with the content, in which whole weights have replaced any shards."""
    if holds_flat_optimizer_state(tree_leaves(content)):
        _ask(Request(None, str(destination), takes_shards=True), call, lambda _: write(content))
        return
    if not (shards := _shards_in(content)):
        write(content)
        return
    storages = set(map(_storage, shards))
    names = {number: each.shards() for number, each in _models.items()}
    number = next((number for number in names if storages <= names[number].keys()), None)

    def write_with(whole: dict[str, Any] | None) -> None:
        def swap(shard: DTensor) -> Any:
            return shard if whole is None else whole[names[number or 0][_storage(shard)]]

        write(tree_map_only(DTensor, swap, content))

    _ask(Request(number, str(destination), takes_shards=True), call, write_with)


def _clip_by_the_whole_norm(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Wraps `clip_grad_norm_`, which would clip each of FSDP1's shards by its own norm."""
    given, *others = args or [kwargs.pop("parameters")]
    parameters = [given] if torch.is_tensor(given) else list(given)
    for model in (each.model for each in _models.values()):
        is_fsdp1 = isinstance(model, FullyShardedDataParallel)
        if is_fsdp1 and not set(model.parameters()).isdisjoint(parameters):
            return fsdp1.clip_grad_norm(model, parameters, *others, **kwargs)
    return original(parameters, *others, **kwargs)


def _shards_in(content: Any) -> list[DTensor]:
    return [each for each in tree_leaves(content) if isinstance(each, DTensor)]


def _storage(shard: DTensor) -> StorageWeakRef:
    """Identifies a shard's memory, even if the shard is empty and so has no address."""
    return StorageWeakRef(shard.to_local().untyped_storage())
