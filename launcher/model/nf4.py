"""Matrices in bitsandbytes' 4-bit NF4, in a form that FSDP can shard.

A matrix is cut into blocks of 64 weights. Each is one row of bytes: 32 of codes, then its scale.
So the scales are sharded too, and a rank quantizes only the blocks that it holds. The bytes are
typed as the dtype of computation: torch 2.11 shards no integers, and would cast any other float.
"""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import nn
from torch.nn import functional as F

from launcher.diagnostics import LauncherError
from launcher.extras import import_extra
from launcher.model.tensor_files import Entry, TensorFiles

BLOCK = 64
_CODE_BYTES, _ROW_BYTES = BLOCK // 2, BLOCK // 2 + 4
_BLOCKS_AT_ONCE = 2**14  # on a CPU, bitsandbytes takes 16 floats a weight
_STATE = ".quant_state.bitsandbytes__nf4"


def bitsandbytes() -> Any:
    return import_extra("bitsandbytes.functional", extra="qlora")


class Linear4bit(nn.Module):
    """It starts empty, and has a weight of [blocks, bytes]."""

    def __init__(self, shape: tuple[int, int], bias: Any, dtype: torch.dtype, device: Any) -> None:
        super().__init__()
        self.out_features, self.in_features = shape
        blocks = (math.prod(shape) // BLOCK, _ROW_BYTES // dtype.itemsize)
        self.weight = nn.Parameter(torch.empty(blocks, dtype=dtype, device=device), False)
        self.bias = bias
        self.packed_away = math.prod(shape) - self.weight.numel()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs = _Product.apply(inputs, self.weight, self.in_features)
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)


class _Product(torch.autograd.Function):
    """It saves FSDP's own tensor for the backward pass, so that resharding frees it."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, packed: torch.Tensor, columns: int) -> torch.Tensor:
        ctx.save_for_backward(packed)
        ctx.columns = columns
        return F.linear(inputs, unpacked(packed, inputs.dtype).view(-1, columns))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (packed,) = ctx.saved_tensors
        return gradient @ unpacked(packed, gradient.dtype).view(-1, ctx.columns), None, None


def packed(weights: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Of whole blocks of weights."""
    rows = []
    for part in weights.reshape(-1, BLOCK).split(_BLOCKS_AT_ONCE):
        codes, state = bitsandbytes().quantize_4bit(part.float(), blocksize=BLOCK, quant_type="nf4")
        scales = state.absmax.view(torch.uint8)
        rows.append(torch.cat([codes.view(len(part), -1), scales.view(len(part), -1)], dim=1))
    return torch.cat(rows).view(dtype)


def unpacked(rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    raw = rows.view(torch.uint8)
    codes, scales = raw[:, :_CODE_BYTES].contiguous(), raw[:, _CODE_BYTES:].contiguous()
    return _dequantized(codes, scales.view(torch.float32).flatten(), dtype)


def _dequantized(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    shape = (len(scales), BLOCK)
    return torch.ops.bitsandbytes.dequantize_4bit(
        codes.view(-1, 1), scales, BLOCK, "nf4", shape, dtype
    )


@dataclass(frozen=True)
class DequantizedFiles(TensorFiles):
    """Files that bitsandbytes wrote, as if they held plain matrices.

    Those are read in fp32, from which quantizing gives the very same codes and scales again.
    """

    stored: TensorFiles

    @classmethod
    def of(cls, files: TensorFiles, dtype: torch.dtype) -> Self:
        entries = dict(files.entries)
        for key in (key.removesuffix(_STATE) for key in files.entries if key.endswith(_STATE)):
            state = json.loads(files.read(key + _STATE).numpy().tobytes())
            if state["blocksize"] != BLOCK or math.prod(state["shape"]) % BLOCK:
                message = f"{key} is not quantized in whole blocks of {BLOCK} weights"
                raise LauncherError.of("bad-weights", message, hint="use unquantized weights")
            entries[key] = Entry(entries[key].file, tuple(state["shape"]), dtype)
        parts = {
            key for key in entries if f"{key.partition('.weight.')[0]}.weight{_STATE}" in entries
        }
        return cls({key: entry for key, entry in entries.items() if key not in parts}, files)

    @cached_property
    def fingerprint(self) -> str:
        return self.stored.fingerprint

    def is_quantized(self, key: str) -> bool:
        return key + _STATE in self.stored.entries

    def read(self, key: str, rows: Any = ...) -> torch.Tensor:
        if not self.is_quantized(key):
            return self.stored.read(key, rows)
        library, (height, width) = bitsandbytes(), self.entries[key].shape
        parts = (each for each in self.stored.entries if each.startswith(f"{key}."))
        state = library.QuantState.from_dict({k: self.stored.read(k) for k in parts}, "cpu")
        scales = state.absmax
        if state.nested:
            scales = library.dequantize_blockwise(scales, state.state2) + state.offset
        span = range(height)[slice(None) if rows is ... else rows]
        blocks, skipped = covering(span.start * width, span.stop * width, BLOCK)
        codes = self.stored.read(key).view(torch.uint8).view(-1, _CODE_BYTES)
        weights = _dequantized(codes[blocks], scales[blocks].float(), torch.float32).flatten()
        return weights[skipped : skipped + len(span) * width].view(-1, width)


def covering(start: int, stop: int, size: int) -> tuple[slice, int]:
    """The pieces of `size` elements that hold those from start to stop, and the elements before."""
    return slice(start // size, -(-stop // size)), start % size
