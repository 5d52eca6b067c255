"""The bytes of a model's state on one rank, without any activation."""

from collections.abc import Iterator

from launcher.diagnostics import Diagnostic, warning
from launcher.distributed.device import DTYPES
from launcher.model.spec import ModelSpec, ModelStats
from launcher.terminal import size
from launcher.train.optimizer import optimizer_kind


def state_bytes(blueprint: ModelSpec, census: ModelStats) -> dict[str, int]:
    """`census` is that of one tensor rank."""
    trained = _trained_bytes(blueprint, census)
    whole = {
        "parameters": trained + census.frozen_bytes,
        "gradients": trained,
        "optimizer": optimizer_kind(blueprint.recipe).state_bytes(census),
    }
    return {part: int(count // blueprint.settings.mesh.shards) for part, count in whole.items()}


def checkpoint_bytes(blueprint: ModelSpec, census: ModelStats) -> int:
    """Of all ranks together."""
    state = optimizer_kind(blueprint.recipe).state_bytes(census)
    return int(_trained_bytes(blueprint, census) + state)


def _trained_bytes(blueprint: ModelSpec, census: ModelStats) -> int:
    return DTYPES[blueprint.recipe.param_dtype].itemsize * census.trained


def check_state_fits(
    blueprint: ModelSpec, census: ModelStats, gpu_memory: int
) -> Iterator[Diagnostic]:
    state = sum(state_bytes(blueprint, census).values())
    if state > gpu_memory and not blueprint.settings.fsdp_offload_params:
        message = f"the model's state alone takes {size(state)} a GPU, of {size(gpu_memory)}"
        yield warning("will-not-fit", message, hint="--profile auto finds what fits")
