"""Telling quantized weights by their tensors, wherever their scales are declared, if at all.

Read as plain numbers, their codes would make another model: 448 in place of 0.055, say.
"""

from collections.abc import Collection

import torch

from launcher.diagnostics import LauncherError
from launcher.model.tensor_files import TensorFiles, quantized_error

_LEAST_CODE = 4  # every format's largest code is above it, and a trained weight seldom is
_ROWS_PROBED = 128  # the height of float8's blocks, in each of which the largest code occurs


def refuse_quantized(
    name: str, files: TensorFiles, weights: Collection[str], unused: Collection[str]
) -> None:
    """`weights` are the keys of the model's float parameters, and `unused` those it passes over."""
    for key in sorted(weights):
        if not is_plain(dtype := files.entries[key].dtype):
            raise quantized_error(name, f"{key} is {_spelled(dtype)}")
    for key in sorted(unused):
        weight = f"{key.rpartition('.')[0]}.weight"
        if weight in weights and _holds_codes(files, weight):
            raise quantized_error(name, f"{weight} holds codes, which {key} scales")


def packed_error(name: str, files: TensorFiles, unused: Collection[str]) -> LauncherError | None:
    """For files that lack weights: GPTQ and its like pack them under names of their own."""
    for key in sorted(unused):
        entry = files.entries[key]
        is_packed = entry.dtype.itemsize == 1 or entry.dtype is torch.int32
        if is_packed and entry.dtype is not torch.bool and len(entry.shape) > 1:
            return quantized_error(name, f"{key} is {_spelled(entry.dtype)}")
    return None


def is_plain(dtype: torch.dtype) -> bool:
    """Whether it is a float of 16 bits or more."""
    return dtype.is_floating_point and dtype.itemsize > 1


def _holds_codes(files: TensorFiles, key: str) -> bool:
    """Whether a wide float holds codes, as after a conversion that forgot to apply the scales."""
    if len(shape := files.entries[key].shape) < 2 or 0 in shape:
        return False
    rows = files.read(key, slice(min(_ROWS_PROBED, shape[0]))).float()
    grids = (rows.round(), rows.to(torch.float8_e4m3fn), rows.to(torch.float8_e5m2))
    return bool(rows.abs().max() > _LEAST_CODE) and any(rows.equal(each.float()) for each in grids)


def _spelled(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
