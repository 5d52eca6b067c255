"""A rank's rows as tensors, packed into one sequence or padded."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from launcher.data.corpus import IGNORED_LABEL, TokenRow

# A rank without rows must still take part in every collective.
_IDLE_ROW = (np.zeros(2, dtype=np.int64), np.full(2, IGNORED_LABEL))


class RowLengths:
    """Opaque on purpose: torch.compile would recompile for every new tuple of numbers."""

    def __init__(self, lengths: list[int]) -> None:
        self.lengths = lengths


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Any]  # for the model
    positions: torch.Tensor  # of the tokens that predict a label, in the flattened batch
    targets: torch.Tensor

    def to(self, device: torch.device) -> "Batch":
        def move(value: Any) -> Any:
            if not isinstance(value, torch.Tensor) or device.type != "cuda":
                return value
            return value.pin_memory().to(device, non_blocking=True)

        inputs = {name: move(value) for name, value in self.inputs.items()}
        return Batch(inputs, move(self.positions), move(self.targets))


def collate(rows: list[TokenRow], *, packed: bool) -> Batch:
    rows = rows or [_IDLE_ROW]
    lengths = [len(ids) for ids, _ in rows]
    if packed and len(set(lengths)) > 1:
        ids, labels = (np.concatenate(column)[None] for column in zip(*rows, strict=True))
        positions = np.concatenate([np.arange(length) for length in lengths])[None]
        extras = {"position_ids": torch.tensor(positions), "row_lengths": RowLengths(lengths)}
    else:
        real = np.arange(max(lengths)) < np.array(lengths)[:, None]
        ids, labels = np.zeros(real.shape, dtype=np.int64), np.full(real.shape, IGNORED_LABEL)
        ids[real], labels[real] = (np.concatenate(column) for column in zip(*rows, strict=True))
        extras = {} if real.all() else {"attention_mask": torch.tensor(real).long()}
    # Never a row's first token, so the one before is in its row.
    trained = np.flatnonzero(labels != IGNORED_LABEL)
    return Batch(
        {"input_ids": torch.tensor(ids, dtype=torch.long), **extras},
        torch.tensor(trained - 1),
        torch.tensor(labels.ravel()[trained], dtype=torch.long),
    )
