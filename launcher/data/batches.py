"""A rank's rows as tensors, packed into one sequence or padded."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from launcher.data.corpus import IGNORED_LABEL, TokenRow

_ROWS_A_SHAPE = 64


@dataclass(frozen=True)
class Shaping:
    packed: bool  # whether the model takes a batch's rows as one sequence
    max_length: int
    few_shapes: bool = False  # for CUDA graphs, which are recorded for each
    slices: int = 1  # context ranks cut the packed sequence into so many
    own_slice: int = 0


class RowLengths:
    """Opaque on purpose: torch.compile would recompile for every new tuple of numbers."""

    def __init__(self, lengths: list[int], longest: int, device: Any = "cpu") -> None:
        self.lengths, self.longest = lengths, longest
        self.starts = _moved(torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32), device)


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Any]  # for the model
    positions: torch.Tensor  # of the tokens that predict a label, in the flattened batch
    targets: torch.Tensor
    is_full: bool  # every row has the greatest length

    def to(self, device: torch.device) -> Self:
        if self.targets.device.type == device.type:
            return self
        return replace(
            self,
            inputs={name: _moved(value, device) for name, value in self.inputs.items()},
            positions=_moved(self.positions, device),
            targets=_moved(self.targets, device),
        )


def collate(rows: list[TokenRow], shaping: Shaping) -> Batch:
    rows = rows or [_idle_row(2)]  # a rank without rows must still take part in every collective
    is_full = shaping.slices == 1 and all(len(ids) == shaping.max_length for ids, _ in rows)
    ids, labels, extras = (_packed if shaping.packed and not is_full else _padded)(rows, shaping)
    # Never a row's first token, so the one before is in its row.
    trained = np.flatnonzero(labels != IGNORED_LABEL)
    positions, targets = trained - 1, labels.ravel()[trained]
    inputs = {"input_ids": torch.tensor(ids, dtype=torch.long), **extras}
    if shaping.slices > 1:  # a token takes its target along, and the rows' lengths stay whole
        length = ids.size // shaping.slices
        start, is_own = shaping.own_slice * length, positions // length == shaping.own_slice
        inputs |= {k: inputs[k][:, start : start + length] for k in ("input_ids", "position_ids")}
        positions, targets = positions[is_own] - start, targets[is_own]
    return Batch(inputs, torch.tensor(positions), torch.tensor(targets, dtype=torch.long), is_full)


def _packed(rows: list[TokenRow], shaping: Shaping) -> tuple[Any, Any, dict[str, Any]]:
    for multiple in [shaping.max_length] * shaping.few_shapes + [shaping.slices]:
        if rest := -sum(len(ids) for ids, _ in rows) % multiple:
            rows = [*rows, _idle_row(rest)]
    if shaping.few_shapes:
        rows = rows + [_idle_row(0)] * (-len(rows) % _ROWS_A_SHAPE)
    lengths = [len(ids) for ids, _ in rows]
    ids, labels = (np.concatenate(column)[None] for column in zip(*rows, strict=True))
    positions = torch.tensor(np.concatenate([np.arange(length) for length in lengths])[None])
    longest = shaping.max_length if shaping.few_shapes else max(lengths)
    return ids, labels, {"position_ids": positions, "row_lengths": RowLengths(lengths, longest)}


def _padded(rows: list[TokenRow], shaping: Shaping) -> tuple[Any, Any, dict[str, Any]]:
    lengths = np.array([len(ids) for ids, _ in rows])
    real = np.arange(shaping.max_length if shaping.few_shapes else lengths.max()) < lengths[:, None]
    ids, labels = np.zeros(real.shape, dtype=np.int64), np.full(real.shape, IGNORED_LABEL)
    ids[real], labels[real] = (np.concatenate(column) for column in zip(*rows, strict=True))
    return ids, labels, {} if real.all() else {"attention_mask": torch.tensor(real).long()}


def _idle_row(length: int) -> TokenRow:
    return np.zeros(length, dtype=np.int64), np.full(length, IGNORED_LABEL)


def _moved(value: Any, device: Any) -> Any:
    if isinstance(value, RowLengths):
        return RowLengths(value.lengths, value.longest, device)
    if torch.device(device).type == "cuda":
        return value.pin_memory().to(device, non_blocking=True)
    return value.to(device)
