"""A built model in numbers."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from torch import nn

from launcher.model.blueprint import Draft
from launcher.parallel.units import packed_away, repeated_blocks


@dataclass(frozen=True)
class Census:
    parameters: int
    elements: int  # fewer, where weights are packed
    trained: int
    trained_in_blocks: int  # of their matrices
    frozen_bytes: int
    in_experts: int
    trained_tensors: Mapping[int, int]  # how many there are of each number of elements
    frozen_tensors: Mapping[int, int]  # how many there are of each number of bytes
    largest: int  # the elements of one tensor
    head: int
    fast_path: Mapping[str, bool]
    blocks: tuple[int, ...]  # the elements of each
    vocabulary: int
    trained_layers: list[str]  # their names, with N for a block's number
    idle_parts: tuple[str, ...]  # paths of the modules that text never reaches

    @classmethod
    def of(cls, draft: Draft, tensor_ranks: int = 1) -> Self:
        """With `tensor_ranks`, the numbers are those of one of them."""
        split = {id(each) for layer in draft.split for each in layer.parameters() if each.ndim > 1}

        def count(parameters: Iterable[nn.Parameter], *, in_bytes: bool = False) -> int:
            return sum(
                (each.nbytes if in_bytes else each.numel())
                // (tensor_ranks if id(each) in split else 1)
                for each in parameters
            )

        named = dict(draft.model.named_parameters())
        trained = {name: each for name, each in named.items() if each.requires_grad}
        frozen = [each for each in named.values() if not each.requires_grad]
        blocks = repeated_blocks(draft.base)
        return cls(
            parameters=count(named.values()) + packed_away(draft.model),
            elements=count(named.values()),
            trained=count(trained.values()),
            trained_in_blocks=count(block_matrices(draft.base)),
            frozen_bytes=count(frozen, in_bytes=True),
            trained_tensors=Counter(count([each]) for each in trained.values()),
            frozen_tensors=Counter(count([each], in_bytes=True) for each in frozen),
            in_experts=count(p for name, p in named.items() if ".experts." in name),
            largest=max(each.numel() for each in named.values()),
            head=count(draft.base.get_output_embeddings().parameters()),
            fast_path=draft.fast_path,
            blocks=tuple(count(block.parameters()) for block in blocks),
            idle_parts=tuple(
                name for name, _ in draft.base.named_modules() if draft.text_part.is_idle(name)
            ),
            vocabulary=len(draft.base.get_input_embeddings().weight),
            trained_layers=sorted({re.sub(r"\.\d+\.", ".N.", name) for name in trained}),
        )


def block_matrices(model: nn.Module) -> list[nn.Parameter]:
    """Those that are trained."""
    inside = (each for block in repeated_blocks(model) for each in block.parameters())
    return [each for each in inside if each.ndim == 2 and each.requires_grad]
