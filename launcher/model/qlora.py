"""QLoRA: frozen matrices in bitsandbytes' 4-bit NF4, in a form that FSDP can shard.

A matrix is cut into blocks of 64 weights. Each is one row of bytes: 32 of codes, then its scale.
So the scales are sharded too, and a rank quantizes only the blocks that it holds. The bytes are
typed as the dtype of computation: torch 2.11 shards no integers, and would cast any other float.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from launcher.diagnostics import LauncherError, note
from launcher.distributed.device import DTYPES
from launcher.libraries import import_extra
from launcher.model.safetensors_io import TensorFiles, TensorInfo
from launcher.model.spec import ModelBuild, Rows
from launcher.model.stand_in import of_any_block
from launcher.parallel.claims import Claim
from launcher.parallel.units import kept_in_fp32, repeated_blocks

BLOCK = 64
_CODE_BYTES, _ROW_BYTES = BLOCK // 2, BLOCK // 2 + 4
_BLOCKS_AT_ONCE = 2**14  # on a CPU, bitsandbytes takes 16 floats a weight
_STATE = ".quant_state.bitsandbytes__nf4"


def quantize(build: ModelBuild) -> Iterator[Claim]:
    recipe, stored = build.spec.recipe, build.spec.stored
    if not recipe.load_in_4bit:
        return
    cause = f"{stored.name}, which is 4-bit," if stored.is_4bit else "load_in_4bit"
    needs = {"--lora_rank 16": recipe.lora_rank, "--fsdp_version 2": build.spec.settings.is_fsdp2}
    if missing := [flag for flag, is_met in needs.items() if not is_met]:
        message = f"{cause} needs an adapter to train, and FSDP2"
        hint = f"pass {' '.join(missing)}"
        raise LauncherError.of("cannot-work", message, recipe.origin("load_in_4bit"), hint=hint)
    bitsandbytes()
    exact = set(kept_in_fp32(build.base, DTYPES[build.spec.settings.compute_dtype]))
    inside = {module for block in repeated_blocks(build.base) for module in block.modules()}
    layers = {
        path: layer
        for path, layer in build.base.named_modules()
        if layer in inside and build.text_part.holds(path) and _can_be_4bit(layer)
        if build.text_part.own_name(path.removesuffix(".base_layer")) not in stored.left_whole
        if of_any_block(path.removesuffix(".base_layer")) not in build.spec.traits.read_uncalled
        if layer.weight not in exact and not build.gives_router_logits(path)
    }
    if not layers:
        message = f"{cause} finds no frozen linear layer in the blocks of this model"
        raise LauncherError.of("cannot-work", message, recipe.origin("load_in_4bit"))
    for path, layer in layers.items():
        build.base.set_submodule(path, _as_4bit(build, layer))
    build.remarks.append(note("unquantized", _what_stays(build)))
    yield Claim(
        ("load_in_4bit",),
        "the number of 4-bit matrices",
        lambda live: (len(layers), sum(isinstance(m, Linear4bit) for m in live.model.modules())),
    )


class Linear4bit(nn.Module):
    """A frozen linear layer whose weight is [blocks, bytes] of NF4. It starts empty."""

    def __init__(self, shape: tuple[int, int], bias: Any, dtype: torch.dtype, device: Any) -> None:
        super().__init__()
        self.out_features, self.in_features = shape
        blocks = (math.prod(shape) // BLOCK, _ROW_BYTES // dtype.itemsize)
        self.weight = nn.Parameter(torch.empty(blocks, dtype=dtype, device=device), False)
        self.bias = bias
        self.packed_away = math.prod(shape) - self.weight.numel()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs = _Matmul4bit.apply(inputs, self.weight, self.in_features)
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)


class _Matmul4bit(torch.autograd.Function):
    """A product that saves FSDP's own tensor for the backward pass, so that resharding frees it."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, packed: torch.Tensor, columns: int) -> torch.Tensor:
        ctx.save_for_backward(packed)
        ctx.columns = columns
        return F.linear(inputs, _unpack(packed, inputs.dtype).view(-1, columns))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (packed,) = ctx.saved_tensors
        return gradient @ _unpack(packed, gradient.dtype).view(-1, ctx.columns), None, None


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
            entries[key] = TensorInfo(entries[key].file, tuple(state["shape"]), dtype)
        parts = {k for k in entries if f"{k.partition('.weight.')[0]}.weight{_STATE}" in entries}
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
        blocks, skipped = _covering(span.start * width, span.stop * width, BLOCK)
        codes = self.stored.read(key).view(torch.uint8).view(-1, _CODE_BYTES)
        weights = _dequantized(codes[blocks], scales[blocks].float(), torch.float32).flatten()
        return weights[skipped : skipped + len(span) * width].view(-1, width)


def _pack(weights: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns a row of codes and a scale for each block. `weights` must fill whole blocks."""
    rows = []
    for part in weights.reshape(-1, BLOCK).split(_BLOCKS_AT_ONCE):
        codes, state = bitsandbytes().quantize_4bit(part.float(), blocksize=BLOCK, quant_type="nf4")
        scales = state.absmax.view(torch.uint8)
        rows.append(torch.cat([codes.view(len(part), -1), scales.view(len(part), -1)], dim=1))
    return torch.cat(rows).view(dtype)


def _unpack(rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    raw = rows.view(torch.uint8)
    codes, scales = raw[:, :_CODE_BYTES].contiguous(), raw[:, _CODE_BYTES:].contiguous()
    return _dequantized(codes, scales.view(torch.float32).flatten(), dtype)


def _dequantized(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    dequantize = torch.ops.bitsandbytes.dequantize_4bit
    return dequantize(codes.view(-1, 1), scales, BLOCK, "nf4", (len(scales), BLOCK), dtype)


def _covering(start: int, stop: int, size: int) -> tuple[slice, int]:
    """Returns the pieces of `size` elements that cover start to stop, and the elements to skip."""
    return slice(start // size, -(-stop // size)), start % size


def _can_be_4bit(layer: Any) -> bool:
    is_linear = type(layer) in (nn.Linear, Conv1D)
    return is_linear and not layer.weight.requires_grad and layer.weight.numel() % BLOCK == 0


def _as_4bit(build: ModelBuild, layer: Any) -> Linear4bit:
    spec, weight = build.spec, layer.weight
    dtype, is_transposed = DTYPES[spec.settings.compute_dtype], type(layer) is Conv1D
    shape = tuple(weight.shape)[::-1] if is_transposed else tuple(weight.shape)
    quantized = Linear4bit(shape, layer.bias, dtype, weight.device)
    read = build.lazy_weights.pop((layer, "weight"), weight.detach().__getitem__)
    rows = (lambda rows: read(slice(None)).T[rows]) if is_transposed else read
    blocks = partial(_read_blocks, rows, shape, dtype, spec.device)
    if bias := build.lazy_weights.pop((layer, "bias"), None):
        build.lazy_weights[quantized, "bias"] = bias
    if build.lazy_weights:
        build.lazy_weights[quantized, "weight"] = blocks
    elif build.has_values and not weight.is_meta:
        quantized.weight.data = blocks(slice(None)).cpu()
    return quantized


def _read_blocks(
    read: Rows, shape: tuple[int, int], dtype: torch.dtype, device: str, blocks: slice
) -> torch.Tensor:
    span = range(shape[0] * shape[1] // BLOCK)[blocks]
    rows, skipped = _covering(span.start * BLOCK, span.stop * BLOCK, shape[1])
    weights = read(rows).flatten()[skipped : skipped + len(span) * BLOCK]
    return _pack(weights.to(device), dtype)


def _what_stays(build: ModelBuild) -> str:
    """Returns a note on the frozen matrices that are not quantized. Norms and biases never are."""
    packed = {id(m.weight) for m in build.base.modules() if isinstance(m, Linear4bit)}
    stay = {
        name.replace(".base_layer", "").removesuffix(".weight").rpartition(".")[2]
        if build.text_part.holds(name)
        else "all that is not for text": None
        for name, each in build.base.named_parameters()
        if each.ndim > 1 and not each.requires_grad and id(each) not in packed
    }
    return f"{len(packed)} matrices are 4-bit; not quantized: {', '.join([*stay, 'norms'])}"


def bitsandbytes() -> Any:
    return import_extra("bitsandbytes.functional", extra="qlora")
