"""torch.compile, block by block."""

from typing import Any

import torch
from torch import nn

from launcher.fsdp.units import repeated_blocks


def compile_blocks(model: nn.Module, dynamo: Any) -> None:
    """In place and below FSDP's hooks, so that no name changes and no graph breaks on them."""
    blocks = repeated_blocks(model) if dynamo.use_regional_compilation else []
    options = dynamo.to_kwargs() | {"backend": dynamo.backend.value.lower()}
    if options.get("backend") != "inductor":
        options.pop("mode", None)
    for block in blocks or [model]:
        block.forward = torch.compile(block.forward, **options)
