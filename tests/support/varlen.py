"""`varlen_attn` for CPUs, written from its documentation, and its signature in each torch."""

import inspect
from itertools import pairwise

import torch

from launcher.model import attention
from launcher.model import build as stages


def torch_2_11(
    query,
    key,
    value,
    cu_seq_q,
    cu_seq_k,
    max_q,
    max_k,
    *,
    return_aux=None,
    scale=None,
    window_size=(-1, -1),
):
    pass


def torch_2_13(
    query,
    key,
    value,
    cu_seq_q,
    cu_seq_k,
    max_q,
    max_k,
    *,
    return_aux=None,
    scale=None,
    window_size=(-1, -1),
    enable_gqa=False,
    seqused_k=None,
    block_table=None,
    num_splits=None,
):
    pass


SIGNATURES = {"2.11": inspect.signature(torch_2_11), "2.13": inspect.signature(torch_2_13)}


def varlen_on_cpu(query, key, value, starts, _, longest, __, *, scale, window_size=(-1, -1), **___):
    assert (
        starts.dtype is torch.int32 and starts[-1] == len(query) and starts.diff().max() <= longest
    )
    before, after = (len(query) if each < 0 else each for each in window_size)
    outputs = []
    for first, end in pairwise(starts.tolist()):
        row = (each[first:end].transpose(0, 1) for each in (query, key, value))
        sees = torch.ones(end - first, end - first, dtype=torch.bool).tril(after).triu(-before)
        outputs.append(
            torch.nn.functional.scaled_dot_product_attention(
                *row, sees, scale=scale, enable_gqa=True
            )
        )
    return torch.cat(outputs, 1).transpose(0, 1)


def never_causal(*arguments, window_size, **options):
    return varlen_on_cpu(*arguments, **options)


def install(kernel, put=setattr):
    put(attention, "varlen_attn", kernel)
    put(stages, "kernel_serves", lambda *_: True)
