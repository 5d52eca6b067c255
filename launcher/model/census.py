"""A built model in numbers."""

import re
from dataclasses import dataclass
from typing import Self

from launcher.fsdp.units import repeated_blocks
from launcher.model.blueprint import Draft


@dataclass(frozen=True)
class Census:
    parameters: int
    trained: int
    frozen_bytes: int
    blocks: tuple[int, ...]  # the parameters of each
    vocabulary: int
    trained_layers: list[str]  # their names, with N for a block's number
    idle_parts: tuple[str, ...]  # paths of the modules that text never reaches

    @classmethod
    def of(cls, draft: Draft) -> Self:
        named = dict(draft.model.named_parameters())
        trained = {name: each for name, each in named.items() if each.requires_grad}
        blocks = repeated_blocks(draft.base)
        return cls(
            parameters=sum(each.numel() for each in named.values()),
            trained=sum(each.numel() for each in trained.values()),
            frozen_bytes=sum(each.nbytes for each in named.values() if not each.requires_grad),
            blocks=tuple(sum(each.numel() for each in block.parameters()) for block in blocks),
            idle_parts=tuple(
                name for name, _ in draft.base.named_modules() if draft.text_part.is_idle(name)
            ),
            vocabulary=len(draft.base.get_input_embeddings().weight),
            trained_layers=sorted({re.sub(r"\.\d+\.", ".N.", name) for name in trained}),
        )
