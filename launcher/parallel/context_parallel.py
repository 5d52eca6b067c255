"""Context parallelism: each rank holds a slice of the tokens.

As in DeepSpeed's Ulysses, an all-to-all before attention trades slices for heads, and another
trades them back. So each rank attends over whole rows, and packed rows stay apart as on one rank.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import DeviceMesh

from launcher.config.settings import Settings

_SUFFIX = "_across_ranks"
_HEADS, _TOKENS = 1, 2  # of a query, a key or a value


def apply_cp(config: Any, mesh: DeviceMesh) -> None:
    """Makes the attention of the model with this config span the mesh's ranks."""
    from transformers import AttentionInterface  # a script's loop may not use transformers

    attend = AttentionInterface()[config._attn_implementation]
    config._attn_implementation += _SUFFIX
    AttentionInterface.register(config._attn_implementation, _Ulysses(attend, mesh.get_group()))


def cp_attention_name(config: Any) -> str:
    """Returns the name that the model's attention will have after `apply_cp`."""
    return config._attn_implementation + _SUFFIX


def cp_obstacle(config: Any, settings: Settings) -> str | None:
    """Returns why a model with this config cannot split its rows, or None if it can."""
    ranks = settings.parallelism_config_cp_size * settings.parallelism_config_tp_size
    if (heads := config.get_text_config().num_attention_heads) % ranks:
        return f"{ranks} ranks cannot share {heads} attention heads evenly"
    return None


@dataclass
class _Ulysses:
    attend: Callable[..., Any]
    context_group: dist.ProcessGroup

    def __call__(
        self,
        module: Any,
        query: Any,
        key: Any,
        value: Any,
        attention_mask: Any = None,
        **options: Any,
    ) -> tuple[Any, None]:
        if options.get("row_lengths") is None:  # a sample, which every rank holds whole
            return self.attend(module, query, key, value, attention_mask, **options)
        group, shared, heads = self.context_group, [key, value], key.shape[_HEADS]
        if (repeats := math.lcm(heads, group.size()) // heads) > 1:  # too few to go round
            shared = [each.repeat_interleave(repeats, _HEADS) for each in shared]
        states = [_all_to_all(each, group, _HEADS, _TOKENS) for each in (query, *shared)]
        if options.get("s_aux") is not None:  # each head has a sink
            options["s_aux"] = options["s_aux"].chunk(group.size())[group.rank()]
        groups = SimpleNamespace(num_key_value_groups=query.shape[1] // shared[0].shape[1])
        output, _ = self.attend(groups, *states, attention_mask, **options)
        return _all_to_all(output, group, 1, 2), None  # it has tokens before heads


@torch.compiler.disable
def _all_to_all(tensor: torch.Tensor, group: Any, given: int, taken: int) -> torch.Tensor:
    """Gives each rank its part of the dimension `given`, and takes all of the dimension `taken`."""
    parts = torch.stack(tensor.chunk(group.size(), given))
    return torch.cat(all_to_all_single_autograd(parts, None, None, group).unbind(), taken)
