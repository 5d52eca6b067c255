"""A new model's weights, drawn a few blocks at a time.

Only a model's own constructor knows how it starts. So that runs once for each group of parameters,
with all the others on the meta device. The groups follow from the config, and not from the ranks.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from launcher.parallel.units import repeated_blocks

_SMALLEST_GROUP = 2**22  # elements


class RandomWeights:
    def __init__(self, make: Callable[[], Any], seed: int) -> None:
        self._make, self._seed = make, seed
        self.empty, made = self._made(group=0, real=())
        numbers = {id(parameter): number for number, parameter in enumerate(made)}
        self._numbers = {name: numbers[id(each)] for name, each in self.empty.named_parameters()}
        self._groups = _groups(self.empty)
        self._drawn: dict[str, torch.Tensor] = {}

    def read(self, name: str, rows: Any) -> torch.Tensor:
        if name not in self._drawn:
            self._drawn = {}  # before the next group takes its room
            group = next(index for index, names in enumerate(self._groups) if name in names)
            names = self._groups[group]
            model, _ = self._made(group, real={self._numbers[each] for each in names})
            self._drawn = {each: model.get_parameter(each).detach() for each in names}
        return self._drawn[name][rows]

    def _made(self, group: int, real: Collection[int]) -> tuple[Any, list[nn.Parameter]]:
        """The model, and its parameters in the order of their making."""
        made: dict[int, nn.Parameter] = {}

        def place(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
            if id(parameter) not in made and len(made) not in real:  # else it is being tied
                parameter = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
            return made.setdefault(id(parameter), parameter)

        torch.manual_seed((self._seed + group * 0x9E3779B1) % 2**32)  # the CPU takes 32 bits
        with register_module_parameter_registration_hook(place):
            return self._make(), list(made.values())


def _groups(model: Any) -> list[list[str]]:
    """Each is no larger than a block and the embedding, unless it is one tensor."""
    blocks = (sum(each.numel() for each in block.parameters()) for block in repeated_blocks(model))
    limit = max(blocks, default=0) + model.get_input_embeddings().weight.numel()
    groups: list[list[str]] = []
    room = 0
    for name, parameter in model.named_parameters():
        if parameter.numel() > room:
            groups.append([])
            room = max(limit, _SMALLEST_GROUP)
        groups[-1].append(name)
        room -= parameter.numel()
    return groups
