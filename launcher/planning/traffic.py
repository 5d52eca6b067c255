"""The bytes that one rank sends in one step.

By ring algorithms: of a gather or a scatter among n ranks, each sends (n - 1) / n.
"""

from typing import NamedTuple

from launcher.config.settings import MODEL_PARALLEL_SIZES
from launcher.distributed.device import DTYPES
from launcher.model.spec import ModelSpec, ModelStats
from launcher.planning.workload import Load


class Traffic(NamedTuple):
    sent: int
    between_machines: int
    of_activations: int  # which no computation hides
    scattered: int


def traffic_of(blueprint: ModelSpec, census: ModelStats, load: Load) -> Traffic:
    settings, passes = blueprint.settings, load.passes
    replicas, shards = settings.mesh
    if settings.effective_strategy.reshards:
        gathered = passes * (census.elements + sum(census.blocks))
    else:
        gathered = census.elements * (1 if settings.fsdp_version == 2 else passes)
    weights = gathered * DTYPES[settings.compute_dtype].itemsize
    gradients = census.trained * DTYPES[settings.reduce_dtype].itemsize
    activations = _of_activations(blueprint, len(census.blocks), load)
    within = (weights + passes * gradients) * (shards - 1) // shards + activations
    across = 2 * gradients // shards * (replicas - 1) // replicas
    group = shards * settings.parallelism_config_tp_size
    crossing = across + within * (group > settings.ranks_per_machine)
    scattered = passes * gradients * (shards - 1) // shards
    return Traffic(within + across, crossing * (settings.num_machines > 1), activations, scattered)


def _of_activations(blueprint: ModelSpec, blocks: int, load: Load) -> int:
    """Tensor ranks reduce a block's two outputs, and context ranks trade its attention's."""
    settings = blueprint.settings
    tensor, context = (getattr(settings, key) for key in MODEL_PARALLEL_SIZES)
    if tensor * context == 1:
        return 0
    config = blueprint.stored.config.get_text_config()
    tokens = load.passes * load.tokens // context
    hidden = tokens * config.hidden_size * DTYPES[settings.compute_dtype].itemsize
    shared = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    traded = 2 + 2 * shared / config.num_attention_heads
    a_pass = 4 * (tensor - 1) / tensor + traded * (context - 1) / context / tensor
    return int(hidden * a_pass * (2 * blocks + settings.recomputed(blocks)))
