"""Trying an attention kernel on this device against the formula, before training trusts it."""

from collections.abc import Callable
from types import SimpleNamespace

import torch

from launcher.data.loader import RowLengths
from launcher.diagnostics import RunError
from launcher.model.attention import States, attend_in_one_call, attend_row_by_row, cudnn_attention

Attend = Callable[[States, RowLengths, int | None, float], torch.Tensor]

_LENGTHS, _HEADS, _KEY_HEADS, _SCALE = [5, 1, 42, 0], 4, 2, 0.2
_TOLERANCE = 0.03  # bf16 rounds to 0.004, and a wrong mask is off by tenths


def kernel_serves(device: str, dtype: torch.dtype, head_size: int) -> bool:
    """`varlen_attn` is flash attention, so torch's own test of that applies."""
    if device != "cuda" or dtype is torch.float32 or head_size % 8:
        return False
    query = torch.zeros(1, 1, 8, head_size, dtype=dtype, device=device, requires_grad=True)
    asked = torch.backends.cuda.SDPAParams(query, query, query, None, 0.0, True, False)
    return torch.backends.cuda.can_use_flash_attention(asked)


def try_the_kernel(device: str, dtype: torch.dtype, head_size: int) -> float:
    """Returns its relative error, or raises."""
    hint = "pass --tuned false, or use another build of torch, and please report this"
    return _try("varlen_attn", attend_in_one_call, hint, device, dtype, head_size)


def try_sdpa(device: str, dtype: torch.dtype, head_size: int) -> float:
    def attend(states: States, rows: RowLengths, window: int | None, scale: float) -> torch.Tensor:
        module = SimpleNamespace(num_key_value_groups=_HEADS // _KEY_HEADS, is_causal=True)
        return attend_row_by_row(module, states, rows, window, {"scaling": scale})

    hint = "pass --attn_implementation eager, or use another build of torch"
    with cudnn_attention(allowed=False):
        without = _try("sdpa", attend, hint, device, dtype, head_size)
    return max(without, _try("sdpa on full blocks", attend, hint, device, dtype, head_size))


def _try(
    name: str, attend: Attend, hint: str, device: str, dtype: torch.dtype, head_size: int
) -> float:
    generator = torch.Generator().manual_seed(0)
    *states, weights = (
        torch.randn(1, heads, sum(_LENGTHS), head_size, generator=generator).to(device, dtype)
        for heads in (_HEADS, _KEY_HEADS, _KEY_HEADS, _HEADS)
    )
    exact = [each.float() for each in states]
    try:
        errors = [
            (found - expected).norm() / expected.norm()
            for window in (None, 4)
            for found, expected in zip(
                _output_and_gradients(attend, states, weights, window),
                _output_and_gradients(_by_the_formula, exact, weights, window),
                strict=True,
            )
        ]
        if (worst := torch.stack(errors).max().item()) < _TOLERANCE:
            return worst
        problem = f"differs from plain attention by {worst:.0%}"
    except RuntimeError as failure:
        problem = f"fails: {str(failure).splitlines()[0]}"
    raise RunError.of("wrong-kernel", f"torch {torch.__version__}'s {name} {problem}", hint=hint)


def _output_and_gradients(
    attend: Attend, states: list[torch.Tensor], weights: torch.Tensor, window: int | None
) -> tuple[torch.Tensor, ...]:
    inputs = tuple(each.clone().requires_grad_() for each in states)
    output = attend(inputs, RowLengths(_LENGTHS, max(_LENGTHS), weights.device), window, _SCALE)
    upstream = weights.transpose(1, 2).to(output).contiguous()
    return output, *torch.autograd.grad(output, inputs, upstream)


def _by_the_formula(
    states: States, rows: RowLengths, window: int | None, scale: float
) -> torch.Tensor:
    query, key, value = (each.repeat_interleave(_HEADS // each.shape[1], 1) for each in states)
    row = torch.repeat_interleave(torch.tensor(rows.lengths))
    sees = (row[:, None] == row).tril().triu(1 - (window or len(row))).to(query.device)
    scores = (scale * query @ key.mT).masked_fill(~sees, -torch.inf)
    return (scores.softmax(-1) @ value).transpose(1, 2)
