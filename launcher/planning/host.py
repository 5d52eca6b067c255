"""The resident memory of a machine's ranks together, in the machine's own memory."""

import math
from collections import Counter

from launcher.distributed.device import DTYPES, bytes_lost_to_rounding
from launcher.model.spec import ModelSpec, ModelStats
from launcher.train.optimizer import checkpoint_bytes, state_bytes

_FOR_CUDA = 2 * 2**30  # its libraries and NCCL's buffers in a process: an allowance


def host_memory(
    blueprint: ModelSpec,
    census: ModelStats,
    whole: ModelStats,
    *,
    peak: float,
    offloaded: int,
    process: int,
    saves_on_the_way: bool,
) -> dict[str, int]:
    """In parts that add up, for machine 0, which needs the most.

    `census` is that of one tensor rank, and `peak` that of a rank's tensors in a step. `process`
    is what a rank holds before it has a model.
    """
    settings, recipe = blueprint.settings, blueprint.recipe
    ranks, on_cpus = settings.ranks_per_machine, blueprint.device == "cpu"
    state = state_bytes(blueprint, census)
    rounding = _lost_to_rounding(blueprint, census) if offloaded and not on_cpus else 0
    stepping = ranks * (peak * on_cpus + offloaded)
    resting = ranks * (state["parameters"] + state["optimizer"]) * bool(on_cpus or offloaded)
    copies: float = checkpoint_bytes(blueprint, whole)
    is_sharded = settings.fsdp_state_dict_type == "SHARDED_STATE_DICT"
    if is_sharded:  # of each shard one, which stays while the next steps run
        copies *= min(ranks / (settings.num_processes // settings.mesh.replicas), 1)
    saving: float = resting + 4 * whole.largest
    if saves_on_the_way and is_sharded:
        saving = stepping + copies
    elif saves_on_the_way or recipe.save_at_end:
        saving = resting + copies
    loads_whole = not settings.fsdp_cpu_ram_efficient_loading
    loading = ranks * (whole.frozen_bytes + 4 * whole.trained) * loads_whole
    return {
        "processes": ranks * (process + _FOR_CUDA * (not on_cpus)),
        "tensors": int(stepping),
        "pinned_rounding": ranks * rounding,
        "saving_or_loading": int(max(saving, loading, stepping) - stepping),
    }


def _lost_to_rounding(blueprint: ModelSpec, census: ModelStats) -> int:
    """Returns one rank's loss on its offloaded weights and gradients. Moments are not pinned."""
    settings, itemsize = blueprint.settings, DTYPES[blueprint.recipe.param_dtype].itemsize
    blocks: Counter[float] = Counter()  # by their bytes before sharding
    if settings.is_fsdp1:  # it pins a unit whole, and a gradient for it even if it is frozen
        units = census.blocks if settings.fsdp_auto_wrap_policy != "NO_WRAP" else ()
        an_element = (census.frozen_bytes + itemsize * census.trained) / census.elements
        for elements in (*units, census.elements - sum(units)):
            blocks[elements * an_element] += 2
    else:
        blocks.update(census.frozen_tensors)
        for elements, count in census.trained_tensors.items():
            blocks[elements * itemsize] += 2 * count
    return sum(
        count * bytes_lost_to_rounding(math.ceil(size / settings.mesh.shards), settings)
        for size, count in blocks.items()
    )
