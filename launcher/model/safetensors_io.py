"""Reading and writing a model's weight files one tensor at a time, and refusing quantized ones.

Read as plain numbers, a quantized file's codes would make another model: 448 for 0.055, say.
"""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self
from zipfile import is_zipfile

import torch
from safetensors import safe_open
from transformers.modeling_utils import str_to_torch_dtype

from launcher.diagnostics import LauncherError

_LEAST_CODE = 4  # every format's largest code is above it, and a trained weight seldom is
_ROWS_PROBED = 128  # the height of float8's blocks, in each of which the largest code occurs


class TensorInfo(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class TensorFiles:
    entries: dict[str, TensorInfo]

    @classmethod
    def open(cls, paths: Iterable[Path]) -> Self:
        """Reads the headers alone, which shows a file that is cut short."""
        entries: dict[str, TensorInfo] = {}
        for path in paths:
            try:
                entries.update(_entries(path))
            except LauncherError:
                raise
            except Exception as damage:  # safetensors and pickle each have their own
                message = f"cannot read {path}: {str(damage).splitlines()[0]}"
                hint = "copy or download it again"
                raise LauncherError.of("bad-weights", message, hint=hint) from None
        return cls(entries)

    @property
    def can_be_mapped(self) -> bool:
        """Whether reading one tensor leaves the others on the disk."""
        files = {entry.file for entry in self.entries.values()}
        return all(path.suffix == ".safetensors" or is_zipfile(path) for path in files)

    @cached_property
    def fingerprint(self) -> str:
        """Returns a hash of each tensor's first and last row, which is quick and shows training."""
        digest, unpickled = hashlib.sha256(), cache(_unpickled)
        for key, (file, shape, _) in sorted(self.entries.items()):
            is_pickled = file.suffix != ".safetensors"
            for rows in (slice(1), slice(shape[0] - 1, None)) if len(shape) > 1 else (...,):
                part = unpickled(file)[key][rows] if is_pickled else self.read(key, rows)
                digest.update(part.detach().flatten()[: 2**16].float().numpy().tobytes())
        return digest.hexdigest()[:16]

    def read(self, key: str, rows: Any = ...) -> torch.Tensor:
        path = self.entries[key].file
        if path.suffix != ".safetensors":
            return _unpickled(path)[key][rows].clone()
        # Opened for each read: an open file keeps every page that was touched in our memory.
        with safe_open(path, "pt") as file:
            return file.get_tensor(key) if rows is ... else file.get_slice(key)[rows]


def write_tensor_files(
    outlines: Mapping[Path, Mapping[str, torch.Tensor]], tensors: Iterable[tuple[str, torch.Tensor]]
) -> None:
    """Writes tensors as they come and in any order, where safetensors would want all at once.

    `outlines` has each file's keys, with their shapes and dtypes as tensors on the meta device.
    """
    places = {
        key: (path, offset, outline[key])
        for path, outline in outlines.items()
        for key, offset in _write_header(path, outline).items()
    }
    for key, tensor in tensors:
        path, offset, outline = places.pop(key)
        if tensor.shape != outline.shape:
            raise ValueError(f"{key} is {list(tensor.shape)}, and not {list(outline.shape)}")
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(tensor.detach().to(outline.dtype).reshape(-1).view(torch.uint8).numpy().data)
        del tensor  # before the next one is made
    if places:
        raise ValueError(f"{min(places)} was never written")


def refuse_quantized(
    name: str, files: TensorFiles, weights: Collection[str], unused: Collection[str]
) -> None:
    """Refuses codes among `weights`, the float parameters' keys. `unused` may hold scales."""
    for key in sorted(weights):
        if not is_plain(dtype := files.entries[key].dtype):
            raise _quantized_error(name, f"{key} is {dtype_name(dtype)}")
    for key in sorted(unused):
        weight = f"{key.rpartition('.')[0]}.weight"
        if weight in weights and _holds_codes(files, weight):
            raise _quantized_error(name, f"{weight} holds codes, which {key} scales")


def packed_error(name: str, files: TensorFiles, unused: Collection[str]) -> LauncherError | None:
    """Returns an error if missing weights are packed under other names, as GPTQ packs them."""
    for key in sorted(unused):
        entry = files.entries[key]
        is_packed = entry.dtype.itemsize == 1 or entry.dtype is torch.int32
        if is_packed and entry.dtype is not torch.bool and len(entry.shape) > 1:
            return _quantized_error(name, f"{key} is {dtype_name(entry.dtype)}")
    return None


def is_plain(dtype: torch.dtype) -> bool:
    """Whether it is a float of 16 bits or more."""
    return dtype.is_floating_point and dtype.itemsize > 1


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _entries(path: Path) -> Iterator[tuple[str, TensorInfo]]:
    if path.suffix != ".safetensors":
        for key, tensor in _unpickled(path).items():
            yield key, TensorInfo(path, tuple(tensor.shape), tensor.dtype)
        return
    with safe_open(path, "pt") as file:
        for key in file.keys():  # noqa: SIM118
            header = file.get_slice(key)
            if (dtype := header.get_dtype()) not in str_to_torch_dtype:  # such as 4-bit floats
                raise _quantized_error(str(path), f"{key} is {dtype}")
            yield key, TensorInfo(path, tuple(header.get_shape()), str_to_torch_dtype[dtype])


def _unpickled(path: Path) -> dict[str, torch.Tensor]:
    return torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))


def _write_header(path: Path, outline: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """Returns where each tensor is to start. The widest dtypes come first, so all are aligned."""
    names = {dtype: name for name, dtype in str_to_torch_dtype.items()}
    header: dict[str, Any] = {}
    end = 0
    for key, each in sorted(outline.items(), key=lambda item: (-item[1].itemsize, item[0])):
        span = [end, end := end + each.nbytes]
        header[key] = {"dtype": names[each.dtype], "shape": list(each.shape), "data_offsets": span}
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    return {key: 8 + len(text) + entry["data_offsets"][0] for key, entry in header.items()}


def _quantized_error(name: str, evidence: str) -> LauncherError:
    message = f"{name} is quantized: {evidence}"
    hint = "use the unquantized model; --load_in_4bit quantizes that for an adapter"
    return LauncherError.of("bad-weights", message, hint=hint)


def _holds_codes(files: TensorFiles, key: str) -> bool:
    """Whether a wide float holds codes, as after a conversion that forgot to apply the scales."""
    if len(shape := files.entries[key].shape) < 2 or 0 in shape:
        return False
    rows = files.read(key, slice(min(_ROWS_PROBED, shape[0]))).float()
    grids = (rows.round(), rows.to(torch.float8_e4m3fn), rows.to(torch.float8_e5m2))
    return bool(rows.abs().max() > _LEAST_CODE) and any(rows.equal(each.float()) for each in grids)
