"""Attention over packed rows that stays inside each row, and needs no mask over all of them."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from launcher.data.loader import RowLengths

# Query, key and value, each as [batch, heads, tokens, size]. Outputs have tokens before heads.
States = tuple[torch.Tensor, ...]


def grouped_heads_option(signature: inspect.Signature) -> dict[str, Any]:
    """torch 2.11 takes grouped heads unasked, and later versions refuse them unless asked."""
    return {"enable_gqa": True} if "enable_gqa" in signature.parameters else {}


_GROUPED = grouped_heads_option(inspect.signature(varlen_attn))


def register_packed_attention(*, with_kernel: bool) -> str:
    """Returns its name. transformers builds no mask for a name that has no mask function."""
    name = "packed_rows_varlen" if with_kernel else "packed_rows"
    AttentionInterface.register(name, partial(_attend, with_kernel))
    return name


def _attend(
    with_kernel: bool,
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    row_lengths: RowLengths | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    states = (query, key, value)
    needs_a_mask = row_lengths is not None or _cuts(sliding_window, query)
    if with_kernel and needs_a_mask and not options.get("dropout"):
        return attend_in_one_call(states, row_lengths, sliding_window, options.get("scaling")), None
    if row_lengths is None:
        return _attend_plainly(module, states, sliding_window, options), None
    return attend_row_by_row(module, states, row_lengths, sliding_window, options), None


def attend_in_one_call(
    states: States, rows: RowLengths | None, window: int | None, scale: float | None
) -> torch.Tensor:
    batch, _, tokens, _ = states[0].shape
    # Autocast does not know this kernel, and leaves rotated queries and keys in fp32.
    dtype, device = states[2].dtype, states[2].device
    flat = [each.to(dtype).transpose(1, 2).flatten(0, 1).contiguous() for each in states]
    if rows is None:
        starts, longest = torch.arange(batch + 1, dtype=torch.int32, device=device) * tokens, tokens
    else:
        starts, longest = rows.starts, rows.longest
    causal = (window - 1 if window else -1, 0)  # the kernel's default sees the future
    arguments: Any = (*flat, starts, starts, longest, longest)
    output: Any = varlen_attn(*arguments, scale=scale, window_size=causal, **_GROUPED)
    return output.unflatten(0, (batch, tokens))


@torch.compiler.disable
def attend_row_by_row(
    module: Any, states: States, rows: RowLengths, window: int | None, options: dict[str, Any]
) -> torch.Tensor:
    lengths = list(filter(None, rows.lengths))
    split = zip(*(each.split(lengths, dim=2) for each in states), strict=True)
    return torch.cat([_attend_plainly(module, row, window, options) for row in split], 1)


def _attend_plainly(
    module: Any, states: States, window: int | None, options: dict[str, Any]
) -> torch.Tensor:
    mask, query = None, states[0]
    if window and _cuts(window, query):
        mask = query.new_ones((1, 1, *[query.shape[2]] * 2), dtype=torch.bool)
        mask = mask.tril().triu(1 - window)
    if _lacks_flash(query):  # only flash takes grouped heads; sdpa would store all the scores
        heads, module = query.shape[1], None
        states = query, *(each.repeat_interleave(heads // each.shape[1], 1) for each in states[1:])
    return sdpa_attention_forward(module, *states, mask, **options)[0]


def _lacks_flash(query: torch.Tensor) -> bool:
    if not query.is_cuda:
        return False
    is_fp32 = query.dtype is torch.float32 and not torch.is_autocast_enabled("cuda")
    return is_fp32 or torch.cuda.get_device_properties(query.device).major < 8


def _cuts(window: int | None, query: torch.Tensor) -> bool:
    return window is not None and 0 < window < query.shape[2]


@contextmanager
def cudnn_attention(*, allowed: bool) -> Iterator[None]:
    """sdpa prefers cuDNN on recent GPUs, which takes up to a second to plan each new length."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(before and allowed)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)
