"""The seconds of a step: good enough to put candidates in order, and to give hours as a range."""

from dataclasses import dataclass

from launcher.distributed.device import DTYPES
from launcher.model.spec import ModelSpec, ModelStats
from launcher.planning.hardware import Hardware
from launcher.planning.traffic import traffic_of
from launcher.planning.workload import Load

UTILISATION = (0.5, 0.25)  # of the hardware's arithmetic, in a good case and in a poor one
_BYTES_OF_AN_UPDATE = 32  # read and written, for each trained parameter
_HOST_BYTES_A_SECOND, _OFFLOAD_BYTES_A_SECOND = 1e10, 1.2e10
_SPLIT_LAYERS_SLOW_BY = 1.1  # smaller products, and more calls


@dataclass(frozen=True)
class Speeds:
    """Round figures, in bytes a second for one rank."""

    memory: float
    within_a_machine: float
    between_machines: float
    hidden: float  # the share of traffic that can run beside the computation
    seconds_a_block: float  # in each pass, however few its tokens
    scatters_twice: bool = False  # gloo reduces the whole, and then keeps its part


SPEEDS = {
    "cuda": Speeds(1e12, 1e11, 2.5e10, hidden=0.75, seconds_a_block=1.5e-3),
    "cpu": Speeds(
        _HOST_BYTES_A_SECOND, 4e8, 1e8, hidden=0.0, seconds_a_block=8e-3, scatters_twice=True
    ),
}


def step_seconds(
    blueprint: ModelSpec,
    census: ModelStats,
    load: Load,
    flops: float,
    hardware: Hardware,
    utilisation: float = UTILISATION[0],
) -> float:
    """`flops` are those of the whole step, and `census` is that of one tensor rank."""
    settings, speeds, blocks = blueprint.settings, SPEEDS[hardware.device], len(census.blocks)
    again = 1 + settings.recomputed(blocks) / blocks / 3  # a forward pass is a third of the work
    computing = flops * load.waste / settings.num_processes / (utilisation * hardware.flops)
    computing = again * (computing + load.passes * blocks * speeds.seconds_a_block)
    if settings.data_ranks < settings.num_processes:
        computing *= _SPLIT_LAYERS_SLOW_BY

    traffic = traffic_of(blueprint, census, load)
    near = traffic.sent - traffic.between_machines + traffic.scattered * speeds.scatters_twice
    sending = near / speeds.within_a_machine + traffic.between_machines / speeds.between_machines
    can_hide = sending * (1 - traffic.of_activations / max(traffic.sent, 1))
    seconds = computing + sending - speeds.hidden * min(can_hide, computing)

    shards, size = settings.mesh.shards, DTYPES[settings.compute_dtype].itemsize
    gathers = 2 * load.passes if settings.fsdp_sharding_strategy.reshards else 1
    seconds += gathers * census.elements * size / speeds.memory  # copies, even on one rank
    update = _BYTES_OF_AN_UPDATE * census.trained / shards
    if not settings.fsdp_offload_params:
        return seconds + update / speeds.memory
    moved = (gathers * census.frozen_bytes + (gathers + load.passes) * 4 * census.trained) / shards
    return seconds + moved / _OFFLOAD_BYTES_A_SECOND + update / _HOST_BYTES_A_SECOND
