"""What each setting says of the live model, or why it says nothing that a model could show.

A claim gives the expected value, from the settings alone, and the observed one; or None where it
does not apply. A test holds that every setting is here, and that each claim can fail.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn

from launcher.config import settings as keys
from launcher.config.settings import STRATEGY, WRAP_CLASSES, WRAP_POLICY, Settings
from launcher.parallel import units as wrapping
from launcher.parallel.observe import Observation, edge_modules
from launcher.parallel.units import class_names, plain_name, repeated_blocks

Pair = tuple[Any, Any] | None
NOT_YET = object()  # observed: it shows only in a forward pass

# Aspects for which a model's stage may make its own claim.
EXCHANGE = "the exchange of keys and values"
MASTER_DTYPE = "the dtype of the master weights"

_PADDING = 0.05  # FSDP1 pads each unit, which shows in the share of a tiny model

UNOBSERVABLE = {
    "fsdp_state_dict_type": "it acts when a checkpoint is written",
    "fsdp_cpu_ram_efficient_loading": "loaded weights do not show how they were read",
    "fsdp_sync_module_states": "a shard has no second copy to compare it with",
    "parallelism_config_cp_backend": "it has one value",
    **dict.fromkeys(
        ["num_machines", "machine_rank", "main_process_ip", "main_process_port", "rdzv_backend"],
        "the ranks have met by it before there is a model",
    ),
    **dict.fromkeys(["gpu_memory", "host_memory"], "it is for choosing, before there is a model"),
    "same_network": "both values mean the same here",
    **dict.fromkeys(["gpu_ids", "enable_cpu_affinity"], "it belongs to the process, not the model"),
    **dict.fromkeys(["debug", "verify"], "it says how strictly to check"),
    **dict.fromkeys(
        ["max_restarts", "grace_period", "hang_timeout", "join_timeout"],
        "it acts only when something stops or fails",
    ),
}


@dataclass(frozen=True)
class Live:
    """A prepared model on this rank, beside what was asked of it."""

    model: nn.Module
    requested: Settings
    observed: Observation
    mean_share: float  # of the parameters, over all ranks

    @property
    def is_sharded(self) -> bool:
        return self.requested.use_fsdp and bool(self.observed.units)

    @cached_property
    def modules(self) -> dict[str, nn.Module]:
        return {plain_name(name): module for name, module in self.model.named_modules()}

    @cached_property
    def inner_units(self) -> list[str]:
        edges = edge_modules(self.model) - set(wrapping.blocks_found(self.model) or ())
        special = {*edges, *self.observed.expert_units, *self.observed.exact_units}
        return [name for name in self.observed.units if name not in special]

    @cached_property
    def policy_units(self) -> set[str]:
        """The units that the wrap policy made, without FSDP1's trained layers among frozen ones."""
        if self.requested.is_fsdp2 or all(each.requires_grad for each in self.model.parameters()):
            return set(self.inner_units)
        return {name for name in self.inner_units if list(self.modules[name].children())}

    @cached_property
    def recomputable(self) -> set[str]:
        if self.requested.use_fsdp:
            return self.policy_units
        names = {each: plain_name(name) for name, each in self.model.named_modules()}
        return {names[each] for each in wrapping.blocks_of(self.model)}

    @cached_property
    def blocks(self) -> set[str]:
        """The modules that TRANSFORMER_BASED_WRAP is to make units."""
        named = self.requested.fsdp_transformer_layer_cls_to_wrap
        if not named and (found := wrapping.blocks_found(self.model)) is not None:
            return set(found)
        wanted = set(named or wrapping.declared_blocks(self.model))
        return {name for name, each in self.modules.items() if name and class_names(each) & wanted}

    def wraps_by(self, policy: str) -> bool:
        return self.is_sharded and self.requested.fsdp_auto_wrap_policy == policy


@dataclass(frozen=True)
class Claim:
    keys: tuple[str, ...]  # the settings or training options that it answers for
    aspect: str
    compare: Callable[[Live], Pair]


CLAIMS: list[Claim] = []


def claim(aspect: str, *names: str) -> Callable[[Callable[[Live], Pair]], None]:
    return lambda compare: CLAIMS.append(Claim(names, aspect, compare))


@claim("the FSDP version", "fsdp_version", "use_fsdp", "distributed_type")
def _version(live: Live) -> Pair:
    expected = live.requested.fsdp_version if live.requested.use_fsdp else "none"
    return expected, live.observed.fsdp_version or "none"


@claim("the device of the parameters", "device")
def _device(live: Live) -> Pair:
    is_elsewhere = live.requested.fsdp_offload_params or "meta" in live.observed.device
    if is_elsewhere or live.requested.device == "auto":
        return None
    return live.requested.device, live.observed.device


_MESH_KEYS = (STRATEGY, keys.GROUP_SIZE, keys.REPLICATE_SIZE, keys.SHARD_SIZE, "num_processes")


@claim("the mesh (replicas x shards)", *_MESH_KEYS)
def _mesh(live: Live) -> Pair:
    if not live.requested.use_fsdp and not any(p.requires_grad for p in live.model.parameters()):
        return None  # DDP leaves a frozen model as it is
    return str(live.requested.mesh), str(live.observed.mesh)


@claim("the share of parameters on a rank", STRATEGY)
def _share(live: Live) -> Pair:
    expected = live.observed.tensor_share / live.requested.mesh.shards
    is_close = abs(live.mean_share - expected) <= _PADDING * expected
    return f"{expected:.0%}", f"{expected if is_close else live.mean_share:.0%}"


@claim("the strategy", STRATEGY)
def _strategy(live: Live) -> Pair:
    if not live.is_sharded or (live.requested.is_fsdp2 and not live.inner_units):
        return None  # FSDP2 never reshards a lone root
    return live.requested.effective_strategy, live.observed.fsdp_sharding_strategy


@claim("the number of ranks that split a layer", "parallelism_config_tp_size")
def _tensor_parallel(live: Live) -> Pair:
    return live.requested.parallelism_config_tp_size, live.observed.tensor_parallel_size


@claim("the number of ranks that share out the experts", keys.EXPERT_SIZE)
def _expert_parallel(live: Live) -> Pair:
    return live.requested.fsdp_expert_parallel_size, live.observed.expert_parallel_size


@claim("the number of ranks that split a row", "parallelism_config_cp_size")
def _context_parallel(live: Live) -> Pair:
    expected, split = live.requested.parallelism_config_cp_size, live.observed.context_split
    if split is None:
        return (expected, NOT_YET) if expected > 1 else None
    return expected, split.ranks


@claim(EXCHANGE, "parallelism_config_cp_comm_strategy")
def _context_exchange(live: Live) -> Pair:
    exchange = live.observed.context_split and live.observed.context_split.exchange
    return (live.requested.parallelism_config_cp_comm_strategy, exchange) if exchange else None


@claim(MASTER_DTYPE, "mixed_precision")
def _master_dtype(live: Live) -> Pair:
    return None if live.requested.mixed_precision == "no" else ("fp32", live.observed.master_dtype)


@claim("the dtype of computation", "mixed_precision")
def _compute_dtype(live: Live) -> Pair:
    if not live.is_sharded and live.requested.mixed_precision == "no":
        return None  # any autocast is the model's own
    return live.requested.compute_dtype, live.observed.param_dtype


@claim("the dtype of the reduction", "fsdp_reduce_dtype")
def _reduce_dtype(live: Live) -> Pair:
    return live.requested.reduce_dtype, live.observed.reduce_dtype


@claim("the number of blocks left unwrapped", WRAP_POLICY, WRAP_CLASSES)
def _unwrapped_blocks(live: Live) -> Pair:
    if not live.wraps_by("TRANSFORMER_BASED_WRAP"):
        return None
    absent = live.blocks - set(live.observed.units) - set(live.observed.ignored_modules)
    # A block whose parameters all lie in inner units holds none itself.
    missed = [b for b in absent if not any(u.startswith(f"{b}.") for u in live.policy_units)]
    has_none = not live.blocks and wrapping.blocks_found(live.model) is None
    return 0, len(missed) + has_none


@claim("the number of units of other classes", WRAP_POLICY, WRAP_CLASSES)
def _other_units(live: Live) -> Pair:
    applies = live.wraps_by("TRANSFORMER_BASED_WRAP")
    return (0, len(live.policy_units - live.blocks)) if applies else None


@claim("the number of smaller units", keys.WRAP_THRESHOLD, WRAP_POLICY)
def _small_units(live: Live) -> Pair:
    least = live.requested.fsdp_min_num_params
    small = [name for name in live.policy_units if live.observed.units[name] < least]
    return (0, len(small)) if live.wraps_by("SIZE_BASED_WRAP") else None


@claim("wrapping by size", WRAP_POLICY)
def _wrapped_by_size(live: Live) -> Pair:
    if not live.wraps_by("SIZE_BASED_WRAP"):
        return None
    # FSDP2 makes units of the edges under any policy, so those prove nothing beside a large block.
    sizes = (sum(p.numel() for p in block.parameters()) for block in repeated_blocks(live.model))
    has_large_block = max(sizes, default=-1) >= live.requested.fsdp_min_num_params
    return True, bool(live.inner_units) if has_large_block else len(live.observed.units) > 1


@claim("the number of inner units", WRAP_POLICY)
def _no_wrap(live: Live) -> Pair:
    return (0, len(live.policy_units)) if live.wraps_by("NO_WRAP") else None


@claim("the number of such modules that are sharded", "fsdp_ignored_modules")
def _ignored(live: Live) -> Pair:
    if not (live.is_sharded and (pattern := live.requested.fsdp_ignored_modules)):
        return None
    holders = {name for name, module in live.modules.items() if list(module.parameters())}
    named = {name for name in holders if re.fullmatch(pattern, name)}
    return 0, len(named - set(live.observed.ignored_modules))


@claim("the number of units not recomputed", "fsdp_activation_checkpointing", keys.RECOMPUTED_SHARE)
def _recomputed(live: Live) -> Pair:
    if not live.requested.fsdp_activation_checkpointing:
        return None
    units = live.recomputable
    kept = len(units) - live.requested.recomputed(len(units))
    return kept, len(units - set(live.observed.checkpointed_modules))


@claim("the number of recomputed modules", "fsdp_activation_checkpointing")
def _not_recomputed(live: Live) -> Pair:
    applies = live.is_sharded and not live.requested.fsdp_activation_checkpointing
    return (0, len(live.observed.checkpointed_modules)) if applies else None


@claim("replaying dropout", "fsdp_activation_checkpointing")
def _replayed(live: Live) -> Pair:
    applies = live.requested.fsdp_activation_checkpointing
    return (True, live.observed.checkpoints_replay_dropout) if applies else None


def _claim_as_set(aspect: str, key: str, versions: tuple[int, ...] = (1, 2)) -> None:
    @claim(aspect, key)
    def _as_set(live: Live) -> Pair:
        applies = live.is_sharded and live.requested.fsdp_version in versions
        return (getattr(live.requested, key), getattr(live.observed, key)) if applies else None


_claim_as_set("offloading parameters", "fsdp_offload_params")
_claim_as_set("offloading activations", "fsdp_activation_checkpointing_offload")
_claim_as_set("the backward prefetch", "fsdp_backward_prefetch")
_claim_as_set("keeping parameters apart", "fsdp_use_orig_params", versions=(1,))
_claim_as_set("limiting the gathers", "fsdp_limit_all_gathers", versions=(1,))


def _depths(live: Live, key: str, *, least: int) -> Pair:
    """Compares prefetch depths, which reach no further than there are units ahead."""
    reach = max(len(live.inner_units) - 1, least) if live.requested.is_fsdp2 else 1
    depths = min(getattr(live.requested, key), reach), min(getattr(live.observed, key), reach)
    return depths if live.is_sharded else None


@claim("the forward depth", "fsdp_forward_prefetch_depth", "fsdp_forward_prefetch")
def _forward_depth(live: Live) -> Pair:
    return _depths(live, "fsdp_forward_prefetch_depth", least=0)


@claim("the backward depth", "fsdp_backward_prefetch_depth")
def _backward_depth(live: Live) -> Pair:
    return _depths(live, "fsdp_backward_prefetch_depth", least=1)


def _compiled(live: Live, name: str, expected: Any) -> Pair:
    """Compares one option of the compiler. A script may compile further modules in its own way."""
    found = [getattr(each, name) for each in live.observed.compilations]
    if live.requested.dynamo_backend == "no" or not found:
        return None
    return expected, expected if expected in found else found


@claim("compilation", "dynamo_backend")
def _is_compiled(live: Live) -> Pair:
    applies = live.requested.dynamo_backend != "no"
    return (True, live.observed.compiled_modules > 0) if applies else None


@claim("the compiler", "dynamo_backend")
def _compiler(live: Live) -> Pair:
    return _compiled(live, "backend", live.requested.dynamo_backend)


@claim("the compiler's mode", "dynamo_mode")
def _compiler_mode(live: Live) -> Pair:
    has_modes = live.requested.dynamo_backend == "inductor"
    return _compiled(live, "mode", live.requested.dynamo_mode) if has_modes else None


@claim("refusing graph breaks", "dynamo_use_fullgraph")
def _fullgraph(live: Live) -> Pair:
    return _compiled(live, "fullgraph", live.requested.dynamo_use_fullgraph)


@claim("compiling for dynamic shapes", "dynamo_use_dynamic")
def _dynamic(live: Live) -> Pair:
    is_set = live.requested.dynamo_use_dynamic is not None
    return _compiled(live, "dynamic", live.requested.dynamo_use_dynamic) if is_set else None


@claim("compiling block by block", "dynamo_use_regional_compilation")
def _regional(live: Live) -> Pair:
    if live.requested.dynamo_backend == "no" or not live.observed.compiled_modules:
        return None
    if not live.requested.dynamo_use_regional_compilation:
        return False, not live.observed.compiled_whole
    if len(repeated_blocks(live.model)) < 2:
        return None
    # A script may compile the whole as well.
    return True, live.observed.compiled_modules > live.observed.compiled_whole
