"""A model and an optimizer as stateful things, under names that no strategy or wrapper changes."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)

from launcher.checkpoint.fsdp1_state import copying_to_the_host
from launcher.diagnostics import LauncherError

# Takes entries to load into, and returns those of them that the checkpoint has, loaded.
Fill = Callable[[dict[str, Any]], dict[str, Any]]


class Stateful(Protocol):
    """Not torch's, which makes the state twice for one load. Under FSDP1 that is two copies."""

    def state_dict(self) -> dict[str, Any]: ...

    def restore(self, fill: Fill) -> None: ...


@dataclass(frozen=True)
class ModelState:
    model: nn.Module
    names: Collection[str]  # of the tensors that are saved
    aliases: Mapping[str, str]  # the second name of each tied weight, and its first

    def state_dict(self) -> dict[str, Any]:
        with copying_to_the_host(is_saved=self.names.__contains__):
            state = get_model_state_dict(self.model)
        return {name: value for name, value in state.items() if name in self.names}

    def restore(self, fill: Fill) -> None:
        with copying_to_the_host(is_saved=None):
            weights = get_model_state_dict(self.model)
        saved = fill({name: value for name, value in weights.items() if name in self.names})
        if absent := sorted(set(self.names) - saved.keys()):
            raise LauncherError.of("other-job", f"the checkpoint has no {absent[0]}")
        weights |= saved
        weights |= {alias: weights[name] for alias, name in self.aliases.items()}
        # bitsandbytes lists its scales beneath their weight, and will not take them back.
        weights = {name: each for name, each in weights.items() if not _is_a_scale(name, weights)}
        set_model_state_dict(self.model, weights)


@dataclass(frozen=True)
class OptimizerState:
    """Without the hyperparameters: those given at a resume are the ones that count."""

    model: nn.Module
    optimizer: torch.optim.Optimizer

    def state_dict(self) -> dict[str, Any]:
        with copying_to_the_host(is_saved=lambda _: True):
            whole: Any = get_optimizer_state_dict(self.model, self.optimizer)
        return whole["state"]

    def restore(self, fill: Fill) -> None:
        with copying_to_the_host(is_saved=None):
            whole: Any = get_optimizer_state_dict(self.model, self.optimizer)
        saved = fill(whole["state"])
        for name in whole["state"].keys() - saved.keys():  # it has never had a gradient
            for value in filter(torch.is_tensor, whole["state"][name].values()):
                value.zero_()  # torch took an empty step to make the state, and counted it
        whole["state"] |= saved
        set_optimizer_state_dict(self.model, self.optimizer, whole)


def _is_a_scale(name: str, names: Collection[str]) -> bool:
    return ".weight." in name and name.partition(".weight.")[0] + ".weight" in names


def unwrapped(optimizer: Any) -> torch.optim.Optimizer:
    """accelerate wraps one anew at each `prepare`."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer
