"""The bytes of a model's state on one rank, without any activation."""

from collections.abc import Iterator

from launcher.diagnostics import Diagnostic, warning
from launcher.model.blueprint import Blueprint
from launcher.model.census import Census
from launcher.terminal import size
from launcher.train.optimizer import optimizer_kind

_MASTER_BYTES = 4  # of a trained weight, and of its gradient


def state_bytes(blueprint: Blueprint, census: Census) -> dict[str, int]:
    whole = {
        "parameters": _MASTER_BYTES * census.trained + census.frozen_bytes,
        "gradients": _MASTER_BYTES * census.trained,
        "optimizer": optimizer_kind(blueprint.recipe).bytes_per_parameter * census.trained,
    }
    return {part: int(count // blueprint.settings.mesh.shards) for part, count in whole.items()}


def checkpoint_bytes(blueprint: Blueprint, census: Census) -> int:
    """Of all ranks together."""
    per_parameter = _MASTER_BYTES + optimizer_kind(blueprint.recipe).bytes_per_parameter
    return int(per_parameter * census.trained)


def check_state_fits(blueprint: Blueprint, census: Census, gpu_memory: int) -> Iterator[Diagnostic]:
    state = sum(state_bytes(blueprint, census).values())
    if state > gpu_memory and not blueprint.settings.fsdp_offload_params:
        message = f"the model's state alone takes {size(state)} a GPU, of {size(gpu_memory)}"
        yield warning("will-not-fit", message, hint="`launcher plan` finds a profile that fits")
