"""Rows for new tokens.

Each starts as the mean of the old ones. Its logit is then the mean logit, so predictions hardly
move, and every rank works out the same row without a random draw.
"""

from typing import Any

import torch


def grown(rows: torch.Tensor, size: int) -> torch.Tensor:
    mean = rows.mean(0, keepdim=True, dtype=torch.float32).to(rows.dtype)
    return torch.cat([rows, mean.expand(size - len(rows), *rows.shape[1:])])


@torch.no_grad()
def grow_embeddings(model: Any, size: int) -> None:
    before = {name: len(each) for name, each in model.named_parameters() if each.ndim}
    model.resize_token_embeddings(size, mean_resizing=False)
    for name, parameter in model.named_parameters():
        if parameter.ndim and len(parameter) > before[name]:
            parameter.copy_(grown(parameter[: before[name]], len(parameter)))
