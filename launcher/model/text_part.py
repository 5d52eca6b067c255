"""The part of a model that text passes through, and its names in a multimodal model."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from launcher.model.stored import StoredModel


@dataclass(frozen=True)
class TextPart:
    """Its paths in the model that is trained, and in the model's own class."""

    paths: dict[str, str]  # empty if all of the model is for text

    @classmethod
    def of(cls, stored: StoredModel, trained: Any) -> Self:
        if stored.wrapper_class is None:
            return cls({})
        whole = trained if isinstance(trained, stored.wrapper_class) else stored.outline()
        return cls(dict(zip(_paths(trained), _paths(whole), strict=True)))

    def holds(self, name: str) -> bool:
        return not self.paths or _under(name, self.paths) is not None

    def is_idle(self, module: str) -> bool:
        """Whether it neither lies in the text part nor has that inside it."""
        return (
            bool(module)
            and not self.holds(module)
            and not any(_under(path, [module]) for path in self.paths)
        )

    def own_name(self, name: str) -> str:
        return _moved(name, self.paths)

    def trained_name(self, name: str) -> str:
        return _moved(name, {own: trained for trained, own in self.paths.items()})


def all_outside(paths: Iterable[str]) -> str:
    """A pattern for the names of all other modules."""
    return rf"(?!({'|'.join(map(re.escape, paths))})(\.|$)).*"


def path_of(module: nn.Module, model: nn.Module) -> str:
    return next(name for name, each in model.named_modules() if each is module)


def _paths(model: Any) -> list[str]:
    decoder = model.get_decoder()
    if decoder.get_output_embeddings() is not None:  # a whole causal model inside
        decoder = decoder.get_decoder()
    return [path_of(each, model) for each in (decoder, model.get_output_embeddings())]


def _under(name: str, paths: Iterable[str]) -> str | None:
    return next((path for path in paths if f"{name}.".startswith(f"{path}.")), None)


def _moved(name: str, paths: dict[str, str]) -> str:
    path = _under(name, paths)
    return name if path is None else paths[path] + name.removeprefix(path)


def tied_names(model: nn.Module) -> dict[str, str]:
    first = {id(parameter): name for name, parameter in model.named_parameters()}
    every = model.named_parameters(remove_duplicate=False)
    return {name: first[id(parameter)] for name, parameter in every if name != first[id(parameter)]}
