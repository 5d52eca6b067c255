"""A step's traffic and seconds: good enough to rank candidates, and to give hours as a range.

It assumes ring algorithms: in an all-gather or reduce-scatter of n ranks, each sends (n - 1) / n.
"""

from dataclasses import dataclass
from typing import NamedTuple

from launcher.config.settings import MODEL_PARALLEL_SIZES
from launcher.distributed.device import DTYPES
from launcher.model.spec import ModelSpec, ModelStats
from launcher.planning.hardware import Hardware
from launcher.planning.memory_model import Load

UTILISATION = (0.5, 0.25)  # of the hardware's arithmetic, in a good case and in a poor one
_BYTES_OF_AN_UPDATE = 32  # read and written, for each trained parameter
_HOST_BYTES_A_SECOND, _OFFLOAD_BYTES_A_SECOND = 1e10, 1.2e10
_SPLIT_LAYERS_SLOW_BY = 1.1  # smaller products, and more calls


class Traffic(NamedTuple):
    sent: int
    between_machines: int
    of_activations: int  # which no computation hides
    scattered: int


def traffic_of(spec: ModelSpec, stats: ModelStats, load: Load) -> Traffic:
    settings, grad_accum = spec.settings, load.grad_accum
    replicas, shards = settings.mesh
    if settings.effective_strategy.reshards:
        gathered = grad_accum * (stats.elements + sum(stats.blocks))
    else:
        gathered = stats.elements * (1 if settings.fsdp_version == 2 else grad_accum)
    weights = gathered * DTYPES[settings.compute_dtype].itemsize
    gradients = stats.trained * DTYPES[settings.reduce_dtype].itemsize
    activations = _of_activations(spec, len(stats.blocks), load)
    within = (weights + grad_accum * gradients) * (shards - 1) // shards + activations
    across = 2 * gradients // shards * (replicas - 1) // replicas
    group = shards * settings.parallelism_config_tp_size
    crossing = across + within if group > settings.ranks_per_machine else across
    crossing = crossing if settings.num_machines > 1 else 0
    scattered = grad_accum * gradients * (shards - 1) // shards
    return Traffic(within + across, crossing, activations, scattered)


def _of_activations(spec: ModelSpec, blocks: int, load: Load) -> int:
    """Returns the bytes of tensor ranks' all-reduces and context ranks' all-to-alls."""
    settings = spec.settings
    tensor, context = (getattr(settings, key) for key in MODEL_PARALLEL_SIZES)
    if tensor * context == 1:
        return 0
    config = spec.stored.config.get_text_config()
    tokens = load.grad_accum * load.tokens // context
    hidden = tokens * config.hidden_size * DTYPES[settings.compute_dtype].itemsize
    shared = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    traded = 2 + 2 * shared / config.num_attention_heads
    each_way = 4 * (tensor - 1) / tensor + traded * (context - 1) / context / tensor
    return int(hidden * each_way * (2 * blocks + settings.recomputed(blocks)))


@dataclass(frozen=True)
class Speeds:
    """Round figures for one rank, in bytes a second."""

    memory: float
    within_a_machine: float
    between_machines: float
    hidden: float  # the share of traffic that can run beside the computation
    seconds_a_block: float  # in each micro-batch, however few its tokens


SPEEDS = {
    "cuda": Speeds(1e12, 1e11, 2.5e10, hidden=0.75, seconds_a_block=1.5e-3),
    "cpu": Speeds(_HOST_BYTES_A_SECOND, 4e8, 1e8, hidden=0.0, seconds_a_block=8e-3),
}


def step_seconds(
    spec: ModelSpec,
    stats: ModelStats,
    load: Load,
    flops: float,
    hardware: Hardware,
    utilisation: float,
) -> float:
    """Returns a step's seconds. `flops` are the whole step's, and `stats` one tensor rank's."""
    settings, speeds, blocks = spec.settings, SPEEDS[hardware.device], len(stats.blocks)
    again = 1 + settings.recomputed(blocks) / blocks / 3  # a forward pass is a third of the work
    computing = flops * load.waste / settings.num_processes / (utilisation * hardware.flops)
    computing = again * (computing + load.grad_accum * blocks * speeds.seconds_a_block)
    if settings.data_ranks < settings.num_processes:
        computing *= _SPLIT_LAYERS_SLOW_BY

    traffic = traffic_of(spec, stats, load)
    near = traffic.sent - traffic.between_machines
    if hardware.device == "cpu":  # gloo reduces the whole, and then keeps its part
        near += traffic.scattered
    sending = near / speeds.within_a_machine + traffic.between_machines / speeds.between_machines
    can_hide = sending * (1 - traffic.of_activations / max(traffic.sent, 1))
    seconds = computing + sending - speeds.hidden * min(can_hide, computing)

    shards, size = settings.mesh.shards, DTYPES[settings.compute_dtype].itemsize
    gathers = 2 * load.grad_accum if settings.fsdp_sharding_strategy.reshards else 1
    seconds += gathers * stats.elements * size / speeds.memory  # copies, even on one rank
    update = _BYTES_OF_AN_UPDATE * stats.trained / shards
    if not settings.fsdp_offload_params:
        return seconds + update / speeds.memory
    moved = (
        gathers * stats.frozen_bytes + (gathers + load.grad_accum) * 4 * stats.trained
    ) / shards
    return seconds + moved / _OFFLOAD_BYTES_A_SECOND + update / _HOST_BYTES_A_SECOND
