"""Attention over packed rows that stays inside each row, with no mask."""

from typing import Any

import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from launcher.data.batches import RowLengths

PACKED_ATTENTION = "packed_rows"


def register_packed_attention() -> None:
    # transformers builds no mask for an implementation that has no mask function.
    AttentionInterface.register(PACKED_ATTENTION, _attend)


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    row_lengths: RowLengths | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if row_lengths is None:
        return sdpa_attention_forward(module, query, key, value, None, **options)
    return _attend_row_by_row(module, (query, key, value), row_lengths, options), None


@torch.compiler.disable
def _attend_row_by_row(
    module: Any, states: tuple[torch.Tensor, ...], rows: RowLengths, options: dict[str, Any]
) -> torch.Tensor:
    split = zip(*(each.split(rows.lengths, dim=2) for each in states), strict=True)
    return torch.cat([sdpa_attention_forward(module, *row, None, **options)[0] for row in split], 1)
