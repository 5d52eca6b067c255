"""Context parallelism: each rank holds a slice of the tokens.

For attention the ranks trade slices for heads, and back. So each attends over whole rows, and
packed rows stay apart as they do on one rank.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from transformers import AttentionInterface

from launcher.config.settings import CONTEXT_EXCHANGE, CONTEXT_SIZE
from launcher.diagnostics import LauncherError
from launcher.model.fast_path import TUNED_FAMILIES, attention_claim
from launcher.model.spec import ModelBuild
from launcher.parallel.claims import EXCHANGE, Claim
from launcher.parallel.observe import ContextSplit

_HEADS, _TOKENS = 1, 2  # of a query, a key or a value


def split_rows(build: ModelBuild) -> Iterator[Claim]:
    settings, config = build.spec.settings, build.base.config
    if settings.parallelism_config_cp_size == 1:
        return
    if obstacle := _obstacle(build):
        message = f"{CONTEXT_SIZE}: {settings.parallelism_config_cp_size} cannot work: {obstacle}"
        raise LauncherError.of("cannot-work", message, settings.origin(CONTEXT_SIZE))
    attention = _AcrossRanks(AttentionInterface()[config._attn_implementation])
    config._attn_implementation = name = f"{config._attn_implementation}_across_ranks"

    def join(mesh: Any) -> None:
        attention.context_group = mesh["cp"].get_group()
        AttentionInterface.register(name, attention)

    build.on_the_mesh.append(join)
    yield attention_claim(name)
    expected = ContextSplit(settings.parallelism_config_cp_size, "alltoall")
    yield Claim((CONTEXT_EXCHANGE,), EXCHANGE, lambda live: (expected, live.observed.context_split))


def _obstacle(build: ModelBuild) -> str | None:
    settings, config = build.spec.settings, build.base.config
    if not build.packs_rows:
        return f"it needs packed rows, which are for {', '.join(sorted(TUNED_FAMILIES))}"
    ranks = settings.parallelism_config_cp_size * settings.parallelism_config_tp_size
    if config.num_attention_heads % ranks:
        return f"{ranks} ranks cannot share {config.num_attention_heads} attention heads evenly"
    rotary = str(getattr(config, "rope_parameters", None))
    if "'dynamic'" in rotary or "'longrope'" in rotary:
        return "its rotary angles go by the last position, which would differ between ranks"
    return None


@dataclass
class _AcrossRanks:
    attend: Callable[..., Any]
    context_group: Any = None

    def __call__(self, module: Any, *states_and_mask: Any, **options: Any) -> tuple[Any, None]:
        if options.get("row_lengths") is None:  # a sample, which every rank holds whole
            return self.attend(module, *states_and_mask, **options)
        query, *shared, mask = states_and_mask
        group, heads = self.context_group, shared[0].shape[_HEADS]
        if (repeats := math.lcm(heads, group.size()) // heads) > 1:  # too few to go round
            shared = [each.repeat_interleave(repeats, _HEADS) for each in shared]
        states = [_trade(each, group, _HEADS, _TOKENS) for each in (query, *shared)]
        groups = SimpleNamespace(num_key_value_groups=query.shape[1] // shared[0].shape[1])
        output, _ = self.attend(groups, *states, mask, **options)
        return _trade(output, group, 1, 2), None  # it has tokens before heads


@torch.compiler.disable
def _trade(tensor: torch.Tensor, group: Any, given: int, taken: int) -> torch.Tensor:
    return _Trade.apply(tensor, group, given, taken)


class _Trade(torch.autograd.Function):
    """Gives each rank its part of one dimension, and takes all of another."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: Any, given: int, taken: int) -> torch.Tensor:
        ctx.way_back = group, taken, given
        parts = torch.stack(tensor.chunk(group.size(), given))
        dist.all_to_all_single(received := torch.empty_like(parts), parts, group=group)
        return torch.cat(received.unbind(), taken)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return _Trade.apply(gradient, *ctx.way_back), None, None, None
