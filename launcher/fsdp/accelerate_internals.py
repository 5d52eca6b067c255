"""The private parts of accelerate that we touch. `tests/test_upstream.py` watches them."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import TorchDynamoPlugin, fsdp_utils
from torch import nn

_ENDS = ("get_input_embeddings", "get_output_embeddings")


def forget_earlier_accelerators() -> None:
    """accelerate keeps one state per process, and would ignore a second plugin."""
    AcceleratorState._reset_state(reset_partial_state=True)


def snapshot_state() -> list[dict[str, Any]]:
    return [dict(state._shared_state) for state in (AcceleratorState, PartialState)]


def restore_state(snapshot: list[dict[str, Any]]) -> None:
    """Bring back an earlier accelerator's state, which making `TrainingArguments` wipes."""
    for state, saved in zip((AcceleratorState, PartialState), snapshot, strict=True):
        state._shared_state.update(saved)


def switch_to_fsdp(accelerator: Any, plugin: Any) -> None:
    """accelerate drops the plugin on CPU ranks. On GPUs this changes nothing."""
    accelerator.state.fsdp_plugin = plugin
    for state in (accelerator.state, PartialState()):  # or the type reverts in mid-run
        state.distributed_type = DistributedType.FSDP
        if state.device.type == "cpu":
            state.device = torch.device("cpu")


@contextmanager
def numbered_by_device(accelerator: Any) -> Iterator[None]:
    """accelerate takes a rank's local number for its GPU's. Bound by SLURM, all see GPU 0."""
    index = accelerator.device.index
    index = accelerator.local_process_index if index is None else index
    with patch.object(accelerator.state, "local_process_index", index):
        yield


def wait_on_the_own_device(accelerator: Any) -> None:
    """accelerate's barrier makes the same mistake."""
    state = PartialState()
    if accelerator.device.index not in (None, state.local_process_index):
        state.wait_for_everyone = partial(dist.barrier, device_ids=[accelerator.device.index])


@contextmanager
def sharding_only(
    state: Any, is_unit: Callable[[nn.Module], bool], **fields: Any
) -> Iterator[None]:
    """Let `prepare` shard these units, and leave checkpointing and compiling to us.

    Its own FSDP2 checkpointing gives wrong gradients with dropout, and its FSDP2 wrapping ignores
    callable policies and splits tied weights under the size policy.
    """
    plugin = vars(state.fsdp_plugin) if hasattr(state, "fsdp_plugin") else {}
    fields |= {"activation_checkpointing": False, "auto_wrap_policy": None}
    with (
        warnings.catch_warnings(),
        patch.dict(plugin, fields),
        patch.object(state, "dynamo_plugin", TorchDynamoPlugin(backend="no")),
        patch.object(fsdp_utils, "fsdp2_prepare_auto_wrap_policy", lambda *_: is_unit),
    ):
        # They concern how accelerate calls torch, which no user can change.
        warnings.filterwarnings("ignore", "Slicing a flattened dim|The `NO_SHARD` sharding")
        yield


@contextmanager
def adding_nothing(accelerator: Any, *, splits: bool) -> Iterator[None]:
    """FSDP2's preparation would make fp32 masters again, and split a model that is split."""
    steps = () if splits else ("_prepare_tp", "_prepare_cp")
    with ExitStack() as stack:
        stack.enter_context(patch.object(accelerator.state, "_mixed_precision", "no"))
        for step in steps:
            stack.enter_context(patch.object(accelerator, step, lambda *given: given))
        yield


@contextmanager
def keeping_the_ties(model: nn.Module) -> Iterator[None]:
    """An adapter's copies of the embedding and the head hide the tied originals from accelerate.

    It would put those in two units, and to load from rank 0 it would tie anew by the config.
    """
    places = defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            places[id(parameter)].append((module, name))

    def tie_again() -> None:
        for first, *others in places.values():
            for module, name in others:
                setattr(module, name, getattr(*first))

    stand_ins: dict[str, Any] = {"tie_weights": tie_again}
    if _has_a_hidden_tie(model):  # both then stay in the root unit
        stand_ins |= dict.fromkeys(_ENDS, lambda: None)
    with patch.multiple(model, create=True, **stand_ins):
        yield


def _has_a_hidden_tie(model: nn.Module) -> bool:
    embedding, head = (getattr(model, name, lambda: None)() for name in _ENDS)
    if embedding is None or head is None:
        return False
    is_seen = getattr(embedding, "weight", None) is getattr(head, "weight", ...)
    return not is_seen and not set(embedding.parameters()).isdisjoint(head.parameters())
