"""Attention over packed rows that stays inside each row, and the trial of its kernels."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from launcher.data.loader import RowLengths
from launcher.diagnostics import RunError

# Query, key and value, each as [batch, heads, tokens, size]. Outputs have tokens before heads.
States = tuple[torch.Tensor, ...]

Attend = Callable[[States, RowLengths, int | None, float], torch.Tensor]

_LENGTHS, _HEADS, _KEY_HEADS, _SCALE = [5, 1, 42, 0], 4, 2, 0.2
_TOLERANCE = 0.03  # bf16 rounds to 0.004, and a wrong mask is off by tenths


def grouped_heads_option(signature: inspect.Signature) -> dict[str, Any]:
    """Returns what allows grouped heads: torch 2.11 needs nothing, and later versions a flag."""
    return {"enable_gqa": True} if "enable_gqa" in signature.parameters else {}


_GROUPED = grouped_heads_option(inspect.signature(varlen_attn))


def register_packed_attention(*, with_kernel: bool) -> str:
    """Returns the registered name. It has no mask function, so transformers builds no mask."""
    name = "packed_rows_varlen" if with_kernel else "packed_rows"
    AttentionInterface.register(name, partial(_attend, with_kernel))
    return name


def inputs_of_each_pass(model: nn.Module) -> dict[str, Any]:
    """Returns a dict that always holds the keyword arguments of the model's latest forward pass."""
    inputs: dict[str, Any] = {}
    own = model.forward

    @wraps(own)  # not a hook, since peft calls `forward` itself
    def forward(*args: Any, **kwargs: Any) -> Any:
        inputs.clear()
        inputs.update(kwargs)
        return own(*args, **kwargs)

    model.forward = forward
    return inputs


def hand_the_pack_down(model: nn.Module) -> None:
    """Gives attention the rows, and embeddings the positions, for a model that drops them."""
    inputs = inputs_of_each_pass(model)

    def give_the_rows(_: nn.Module, args: Any, kwargs: Any) -> Any:
        return args, kwargs | {"row_lengths": inputs.get("row_lengths")}

    def embed(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(own).bind(*args, **kwargs)
        if (positions := inputs.get("position_ids")) is not None:
            call.arguments["position_ids"] = positions.view_as(call.arguments["position_ids"])
        return own(*call.args, **call.kwargs)

    for module in model.modules():
        takes_positions = "position_ids" in inspect.signature(module.forward).parameters
        if hasattr(module, "is_causal"):
            module.register_forward_pre_hook(give_the_rows, with_kwargs=True)
        elif isinstance(module, nn.Embedding) and takes_positions:
            module.forward = partial(embed, module.forward)  # type: ignore[method-assign]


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
    if attention_mask is not None:
        raise NotImplementedError("the model makes an attention mask of its own")
    options["scaling"] = options.get("scaling") or query.shape[-1] ** -0.5
    # Latent attention has narrower values than keys, and the fast kernels take one size.
    size = max(query.shape[-1], value.shape[-1])
    states = tuple(_widened(each, size) for each in (query, key, value))
    needs_a_mask = row_lengths is not None or _exceeds_window(sliding_window, query)
    is_plain = options.get("softcap") is None and options.get("s_aux") is None
    if with_kernel and needs_a_mask and is_plain and not options.get("dropout"):
        output = attend_in_one_call(states, row_lengths, sliding_window, options["scaling"])
    elif row_lengths is None:
        output = _attend_within_a_row(module, states, sliding_window, options)
    else:
        output = attend_row_by_row(module, states, row_lengths, sliding_window, options)
    return output if size == value.shape[-1] else output[..., : value.shape[-1]].contiguous(), None


def _widened(state: torch.Tensor, size: int) -> torch.Tensor:
    return state if state.shape[-1] == size else F.pad(state, (0, size - state.shape[-1]))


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
    return torch.cat([_attend_within_a_row(module, row, window, options) for row in split], 1)


def _attend_within_a_row(
    module: Any, states: States, window: int | None, options: dict[str, Any]
) -> torch.Tensor:
    query = states[0]
    if options.get("softcap") is not None:
        return _attend_with_a_cap(states, _window_mask(query, window), options)
    mask = _window_mask(query, window) if _exceeds_window(window, query) else None
    if options.get("s_aux") is not None:
        return _attend_with_sinks(module, states, mask, options)
    return _attend_with_sdpa(module, states, mask, options)


def _window_mask(query: torch.Tensor, window: int | None) -> torch.Tensor:
    tokens = query.shape[2]
    everything = query.new_ones((1, 1, tokens, tokens), dtype=torch.bool)
    return everything.tril().triu(1 - (window or tokens))


def _attend_with_a_cap(states: States, mask: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    """Computes the scores in full, since no kernel of torch's can cap them."""
    query, key, value = _with_a_key_for_each_head(states)
    cap = options["softcap"]
    scores = cap * (query @ key.mT * (options["scaling"] / cap)).tanh()
    weights = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32)
    weights = F.dropout(weights.to(value.dtype), options.get("dropout") or 0.0)
    return (weights @ value).transpose(1, 2).contiguous()


def _attend_with_sinks(
    module: Any, states: States, mask: torch.Tensor | None, options: dict[str, Any]
) -> torch.Tensor:
    """Makes each head's sink the score of a further first token, whose value is zero.

    The sink goes into a further feature of the queries, which that token's key alone picks out.
    So sdpa's kernels serve, and store no scores. They take features in eights.
    """
    query, key, value = states
    size = query.shape[-1]
    sinks = (options["s_aux"] / options["scaling"]).to(query.dtype)
    query = torch.cat([query, sinks[:, None, None].expand(*query.shape[:-1], 1)], dim=-1)
    query, key, value = (F.pad(t, (0, size + 8 - t.shape[-1], 1, 0)) for t in (query, key, value))
    key[:, :, 0, size].fill_(1)
    if mask is not None:
        mask = F.pad(F.pad(mask, (0, 0, 1, 0)), (1, 0), value=True)
    output = _attend_with_sdpa(module, (query, key, value), mask, options | {"s_aux": None})
    return output[:, 1:, :, :size].contiguous()


def _with_a_key_for_each_head(states: States) -> States:
    heads = states[0].shape[1]
    return states[0], *(each.repeat_interleave(heads // each.shape[1], 1) for each in states[1:])


def _attend_with_sdpa(
    module: Any, states: States, mask: torch.Tensor | None, options: dict[str, Any]
) -> torch.Tensor:
    query = states[0]
    if _lacks_flash(query):  # only flash takes grouped heads; sdpa would store all the scores
        module, states = None, _with_a_key_for_each_head(states)
    return sdpa_attention_forward(module, *states, mask, **options)[0]


def _lacks_flash(query: torch.Tensor) -> bool:
    if not query.is_cuda:
        return False
    is_fp32 = query.dtype is torch.float32 and not torch.is_autocast_enabled("cuda")
    return is_fp32 or torch.cuda.get_device_properties(query.device).major < 8


def _exceeds_window(window: int | None, query: torch.Tensor) -> bool:
    return window is not None and 0 < window < query.shape[2]


@contextmanager
def cudnn_attention(*, allowed: bool) -> Iterator[None]:
    """Allows or forbids cuDNN, which sdpa prefers, and which takes up to 1 s for a new length."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(before and allowed)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def kernel_serves(device: str, dtype: torch.dtype, head_size: int) -> bool:
    """Whether `varlen_attn` can run. It is flash attention, so torch's own test of that applies."""
    if device != "cuda" or dtype is torch.float32 or head_size % 8:
        return False
    query = torch.zeros(1, 1, 8, head_size, dtype=dtype, device=device, requires_grad=True)
    params = torch.backends.cuda.SDPAParams(query, query, query, None, 0.0, True, False)
    return torch.backends.cuda.can_use_flash_attention(params)


def try_the_kernel(device: str, dtype: torch.dtype, head_size: int) -> float:
    """Returns `varlen_attn`'s relative error against the formula, and raises if it is large."""
    hint = "pass --tuned false, or use another build of torch, and please report this"
    return _error("varlen_attn", attend_in_one_call, hint, device, dtype, head_size)


def try_sdpa(device: str, dtype: torch.dtype, head_size: int) -> float:
    def attend(states: States, rows: RowLengths, window: int | None, scale: float) -> torch.Tensor:
        module = SimpleNamespace(num_key_value_groups=_HEADS // _KEY_HEADS, is_causal=True)
        return attend_row_by_row(module, states, rows, window, {"scaling": scale})

    hint = "pass --attn_implementation eager, or use another build of torch"
    with cudnn_attention(allowed=False):
        without = _error("sdpa", attend, hint, device, dtype, head_size)
    return max(without, _error("sdpa on full blocks", attend, hint, device, dtype, head_size))


def _error(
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
                _output_and_gradients(_reference_attention, exact, weights, window),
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


def _reference_attention(
    states: States, rows: RowLengths, window: int | None, scale: float
) -> torch.Tensor:
    query, key, value = _with_a_key_for_each_head(states)
    row = torch.repeat_interleave(torch.tensor(rows.lengths))
    sees = (row[:, None] == row).tril().triu(1 - (window or len(row))).to(query.device)
    scores = (scale * query @ key.mT).masked_fill(~sees, -torch.inf)
    return (scores.softmax(-1) @ value).transpose(1, 2)
