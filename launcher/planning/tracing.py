"""The trainer's own step under torch's memory tracker, on fake tensors and ranks or real ones."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary
from transformers.initialization import no_init_weights

from launcher.config.settings import Settings
from launcher.data.loader import MicroBatch, collate
from launcher.data.rows import IGNORED_LABEL
from launcher.diagnostics import LauncherError
from launcher.distributed.device import Placement
from launcher.model.build import build_model
from launcher.model.load import BaseModel
from launcher.model.spec import ModelSpec
from launcher.parallel.accelerator import ShardingAccelerator
from launcher.parallel.units import repeated_blocks
from launcher.train.trainer import Trainer


@dataclass(frozen=True)
class Trace:
    """The bytes of tensors on one rank, above its sharded weights and optimizer state."""

    activations: float  # what follows from the tokens, when they reach the head
    before_head: float
    in_head: float  # the peak of the head and the loss
    early_peak: float  # up to the last two blocks' backward pass, with most activations alive
    late_peak: float  # from the first block's backward pass on, with most gradients alive

    def extended(self, deeper: "Trace", blocks: float) -> "Trace":
        """Returns the trace at `blocks` more blocks. Each adds the same, so two traces suffice."""
        pairs = zip(vars(self).values(), vars(deeper).values(), strict=True)
        return Trace(*(first + blocks * (second - first) for first, second in pairs))


@contextmanager
def fake_ranks(count: int) -> Iterator[None]:
    """Makes this process rank 0 of `count`, with collectives that do nothing."""
    torch.set_num_threads(1)  # after a fork, autograd's threads would race to make the pool anew
    variables = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(count), "OMP_NUM_THREADS": "1"}
    with patch.dict(os.environ, variables | {"LOCAL_WORLD_SIZE": str(count)}):
        dist.init_process_group("fake", rank=0, world_size=count, store=FakeStore())
        try:
            yield
        finally:
            dist.destroy_process_group()


def with_depth(spec: ModelSpec, blocks: int) -> ModelSpec:
    config = deepcopy(spec.stored.config)
    text = config.get_text_config()
    text.num_hidden_layers = blocks
    if vars(text).get("layer_types"):
        text.layer_types = text.layer_types[:blocks]
    return replace(spec, stored=replace(spec.stored, config=config, adapter=None))


def trace_step(spec: ModelSpec, lengths: Sequence[int], grad_accum: int) -> Trace:
    """Traces a step of `grad_accum` micro-batches. With 0, it stops at the head's activations.

    The fake tensors lie on the CPU. The spec's device decides only the size of the loss's chunks.
    """
    settings = replace(
        spec.settings,
        fsdp_cpu_ram_efficient_loading=False,
        fsdp_sync_module_states=False,
        fsdp_offload_params=False,
        dynamo_backend="no",
        enable_cpu_affinity=False,
    )
    accelerator = _Unverified(Placement(settings, "cpu"))
    if settings.is_fsdp1:  # its mesh is made on first use, which needs real tensors
        _ = accelerator.dims.world_mesh
    if settings.fsdp_expert_parallel_size > 1:  # and so is this
        _ = accelerator.dims.expert_meshes
    # Modules of fake tensors cannot be moved, and here none needs to be.
    staying = patch.object(nn.Module, "to", lambda module, *_, **__: module)
    # FSDP joins its mesh with the tensor ranks', by real arithmetic on the ranks' numbers.
    concatenate = unset_fake_temporarily()(DeviceMesh._concatenate)
    joining = patch.object(DeviceMesh, "_concatenate", concatenate)
    alone = patch.object(nn.parallel, "DistributedDataParallel", _WithoutPeers)
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        staying,
        joining,
        alone,
        _routing_evenly(settings),
    ):
        build = build_model(replace(spec, settings=settings), _fake_weights)
        tracker = _PhaseTracker(build.base, ends_at_the_head=not grad_accum)
        with patch.object(torch, "chunk", _first_chunk_for_all):
            trainer = Trainer(build, accelerator)
        batches = _micro_batches(trainer, lengths, grad_accum or 1)
        try:
            with tracker.following(batches[0].inputs["input_ids"]), suppress(_AtTheHead):
                trainer.forward_backward(batches, 1)
        except RuntimeError as failure:  # as when shapes depend on values
            cause = str(failure).partition("\n")[0]
            message = f"{spec.stored.name} cannot be traced without real values: {cause}"
            hint = "train with a fixed --profile; `launcher compare` measures them"
            raise LauncherError.of("cannot-work", message, hint=hint) from None
    peaks = (tracker.peaks[phase] for phase in ("head", "early", "late"))
    return Trace(tracker.activations, tracker.before_head, *peaks)


def peak_of_a_step(trainer: Trainer) -> int:
    """Returns a real step's peak bytes on the longest rows, once the optimizer has its state."""
    lengths = [trainer.collate_config.max_length] * trainer.recipe.batch_size
    batches = _micro_batches(trainer, lengths, trainer.recipe.gradient_accumulation_steps)
    labels = sum(len(batch.targets) for batch in batches) * trainer.dims.dp_size
    for _ in range(20):  # fp16 skips steps until its loss scale has settled
        if not trainer.train_step(batches, labels, lr=0.0).is_skipped:
            break
    if trainer.accelerator.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        trainer.train_step(batches, labels, lr=0.0)
        return torch.cuda.max_memory_allocated()
    with tracking(trainer) as peak:
        trainer.train_step(batches, labels, lr=0.0)
    return peak()


@contextmanager
def tracking(trainer: Trainer) -> Iterator[Callable[[], int]]:
    """Yields a function that returns the peak of all the trainer's tensors, on CPUs."""
    tracker = MemTracker()
    # Its hooks allow one micro-batch only.
    tracker._mod_tracker.register_user_hooks = lambda *_: None  # type: ignore[method-assign]
    weights = (parameter.detach() for parameter in trainer.model.parameters())
    tracker.track_external(*weights, trainer.optimizer)
    with tracker:
        yield lambda: sum(each["Total"] for each in tracker.get_tracker_snapshot("peak").values())


def _micro_batches(trainer: Trainer, lengths: Sequence[int], grad_accum: int) -> list[MicroBatch]:
    """Returns micro-batches with rows of these lengths, in which every token is trained."""
    rows = [(np.zeros(n, np.int64), np.where(np.arange(n) > 0, 0, IGNORED_LABEL)) for n in lengths]
    return [collate(rows, trainer.collate_config) for _ in range(grad_accum)]


def _routing_evenly(settings: Settings) -> AbstractContextManager[Any]:
    """Gives each expert rank as many tokens as it sends. Fake tensors cannot say where they go."""

    def exchange(self: Any, hidden: Any, chosen: Any, weights: Any) -> torch.Tensor:
        received = hidden.repeat_interleave(chosen.shape[-1], 0).clone()  # one copy is sent
        experts = chosen.reshape(-1, 1)
        output = self.experts_forward(
            received, experts, torch.ones_like(experts, dtype=hidden.dtype)
        )
        return (output.clone().view(*weights.shape, -1) * weights[..., None]).sum(1)

    if settings.fsdp_expert_parallel_size == 1:
        return nullcontext()
    return patch("transformers.distributed.expert_parallel.AllToAllEP.__call__", exchange)


def _first_chunk_for_all(tensor: torch.Tensor, chunks: int, dim: int = 0) -> list[torch.Tensor]:
    """Stands in for `torch.chunk`: rank 0 needs only its own, and hundreds would be slow."""
    return [tensor.narrow(dim, 0, math.ceil(tensor.shape[dim] / chunks))] * chunks


def _fake_weights(spec: ModelSpec) -> BaseModel:
    with no_init_weights():
        model = spec.stored.random_model(spec.dtype)
    model.tie_weights()
    if spec.device == "cuda":  # dropout makes a CPU store attention matrices, but not a GPU
        for module in model.modules():
            if hasattr(module, "attn_dropout"):
                module.attn_dropout = nn.Dropout(0.0)
            if hasattr(module, "attention_dropout"):
                module.attention_dropout = 0.0
    return BaseModel(model, has_values=False)


class _Unverified(ShardingAccelerator):
    device = torch.device("cpu")  # accelerate's cpu:0 is another device to fake tensors

    def _verify(self, *_: Any, **__: Any) -> None:
        """Fake ranks cannot answer."""


class _WithoutPeers(nn.Module):
    """Stands in for DDP, which compares real values across ranks. Estimates add its buckets."""

    def __init__(self, module: nn.Module, **_: Any) -> None:
        super().__init__()
        self.module = module

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.module(*arguments, **keywords)


class _AtTheHead(Exception):
    """Ends a trace that needs only the activations."""


class _PhaseTracker(MemTracker):
    """Counts what is allocated from here on, and keeps the peak of each phase of the step."""

    def __init__(self, model: Any, *, ends_at_the_head: bool) -> None:
        super().__init__()
        self._ends_at_the_head = ends_at_the_head
        self._mod_tracker.register_user_hooks = lambda *_: None  # type: ignore[method-assign]
        self.peaks = dict.fromkeys(("head", "early", "between", "late"), 0)
        self.activations, self.before_head, self._phase = 0, 0, "early"
        self._from_tokens = WeakIdKeyDictionary()  # storages and their bytes, up to the first head
        self._model, self._resting = model, 0
        blocks, head = repeated_blocks(model), model.get_output_embeddings()
        model.get_input_embeddings().register_forward_pre_hook(lambda *_: self._enter("early"))
        head.register_forward_pre_hook(self._enter_head)
        head.register_forward_hook(lambda *_: self._enter("early"))
        if len(blocks) > 3:  # each block between changes the same, so the peak is at one end
            blocks[-3].register_forward_hook(partial(self._in_its_backward_pass, "between"))
        blocks[0].register_forward_hook(partial(self._in_its_backward_pass, "late"))

    def following(self, tokens: torch.Tensor) -> "_PhaseTracker":
        self._from_tokens[tokens.untyped_storage()] = tokens.nbytes
        return self

    def __enter__(self) -> "_PhaseTracker":
        self.track_external(*(parameter.detach() for parameter in self._model.parameters()))
        self._resting = self._bytes()
        super().__enter__()
        return self

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._grouped_mm.default and args[0].dtype is not torch.bfloat16:
            func, args, kwargs = torch.ops.aten.new_empty.default, (args[0], _shape(*args)), {}
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.peaks[self._phase] = max(self.peaks[self._phase], self._bytes())
        if self._from_tokens and any(each in self._from_tokens for each in _storages(args)):
            self._from_tokens.update({each: each.nbytes() for each in _storages(result)})
        return result

    def _bytes(self) -> int:
        return sum(each["Total"] for each in self._curr_mem_snap.values()) - self._resting

    def _enter(self, phase: str) -> None:
        self._phase = phase

    def _enter_head(self, *_: Any) -> None:
        self.before_head, self._phase = self._bytes(), "head"
        self.activations = self.activations or sum(self._from_tokens.values())
        self._from_tokens.clear()
        if self._ends_at_the_head:
            raise _AtTheHead

    def _in_its_backward_pass(self, phase: str, _: Any, __: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        if hidden.requires_grad:
            hidden.register_hook(lambda _: self._enter(phase))


def _shape(left: torch.Tensor, right: torch.Tensor, offsets: Any = None, *_: Any) -> list[int]:
    """Returns the shape of the experts' grouped product, which fake tensors know only for bf16."""
    shape = [left.shape[-2], right.shape[-1]]
    return [len(left if offsets is None else offsets), *shape] if left.ndim == right.ndim else shape


def _storages(values: Any) -> Iterator[torch.UntypedStorage]:
    for each in tree_leaves(values):
        if isinstance(each, torch.Tensor) and not isinstance(each, DTensor):
            yield each.untyped_storage()
