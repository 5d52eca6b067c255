"""The private names of torch that the rest of the launcher needs, kept in one place."""

import json
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from traceback import walk_stack
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.utils import _python_dispatch, _pytree

checkpoint_wrapper, offload_wrapper = wrappers.checkpoint_wrapper, wrappers.offload_wrapper
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
TorchDispatchMode: Any = _python_dispatch.TorchDispatchMode
GROUPED_MM = torch.ops.aten._grouped_mm.default


def add_up_unreduced_shards(model: nn.Module, sums: dict[Any, Any], *, writes_back: bool) -> None:
    """Sums in fp32 the shards that FSDP2 keeps for the replicas' all-reduce, in 16 bits."""
    for module in model.modules():
        group: Any = isinstance(module, FSDPModule) and module._get_fsdp_state()._fsdp_param_group
        if group and group._partial_reduce_output is not None:
            shard, group._partial_reduce_output = group._partial_reduce_output, None
            sums[group] = sums[group].add_(shard) if group in sums else shard.float()
            if shard.is_cuda:  # or memory could be reused while the other stream still reads it
                shard.record_stream(torch.cuda.current_stream())
                sums[group].record_stream(group.comm_ctx.reduce_scatter_stream)
    while writes_back and sums:
        group, group._partial_reduce_output = sums.popitem()


@cache
def gather_as_bytes() -> None:
    """Makes FSDP2 all-gather bytes from now on, since CUDA's copy changes the bits of a NaN."""
    describe = _fsdp_collectives._get_all_gather_input_metadatas
    as_bytes: Any = lambda inputs: (*describe(inputs)[:2], torch.uint8)  # noqa: E731
    _fsdp_collectives._get_all_gather_input_metadatas = as_bytes


def set_timeout(timeout: timedelta) -> None:
    """Sets the timeout of the default group, and of the groups that a device mesh makes later."""
    c10d = dist.distributed_c10d
    c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = timeout
    if dist.is_initialized() and dist.get_backend() != "fake":
        change = getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout  # public from 2.14
        change(timeout)


def is_an_empty_step() -> bool:
    """Whether torch is stepping an optimizer only to make its state, for a checkpoint."""
    return any(frame.f_code.co_name == "_init_optim_state" for frame, _ in walk_stack(None))


def allocator_settings() -> str:
    return torch._C._accelerator_getAllocatorSettings()


def set_allocator_settings(settings: str) -> None:
    """Changes the allocator's options, which it reads from the environment only once."""
    torch._C._accelerator_setAllocatorSettings(settings)


def open_collective() -> str | None:
    """Names the oldest collective that this rank has begun and not finished, if there is one."""
    c10d = torch._C._distributed_c10d
    dumps = (getattr(c10d, name, None) for name in ("_dump_nccl_trace_json", "_dump_fr_trace_json"))
    records = (json.loads(dump(includeCollectives=True, onlyActive=True)) for dump in dumps if dump)
    entries = (each for record in records for each in record.get("entries", ()))
    entry = next((each for each in entries if not each["retired"]), None)
    return entry and f"{entry['profiling_name']} number {entry['collective_seq_id']}"


def ranks_store() -> Callable[[], Any]:
    """Returns what opens a further connection to the ranks' store, for a thread's own use."""
    if not dist.is_initialized():
        return dist.HashStore
    store: Any = dist.distributed_c10d._get_default_store()
    return store.clone
