"""Turning the settings into accelerate's plugin, with no field left for the environment to fill."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from accelerate import FullyShardedDataParallelPlugin, ParallelismConfig
from accelerate.utils import TorchContextParallelConfig, TorchDynamoPlugin
from torch.distributed import fsdp

from launcher.config.profile import export, take_variables
from launcher.config.settings import EXPERT_SIZE, STRATEGY, Settings, Strategy
from launcher.diagnostics import LauncherError
from launcher.distributed.device import DTYPES, Placement

TORCH_STRATEGIES = dict(zip(Strategy, fsdp.ShardingStrategy, strict=True))

_building = ContextVar("building", default=False)


def build_plugin(placement: Placement) -> FullyShardedDataParallelPlugin:
    settings = placement.settings
    for_version = _fsdp1_fields if settings.fsdp_version == 1 else _fsdp2_fields
    with _without_accelerates_variables():
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=settings.fsdp_version,
            auto_wrap_policy=settings.fsdp_auto_wrap_policy,
            transformer_cls_names_to_wrap=list(settings.fsdp_transformer_layer_cls_to_wrap) or None,
            min_num_params=settings.fsdp_min_num_params,
            ignored_modules=settings.fsdp_ignored_modules,
            state_dict_type=settings.fsdp_state_dict_type,
            activation_checkpointing=settings.fsdp_activation_checkpointing,
            activation_checkpointing_offload=settings.fsdp_activation_checkpointing_offload,
            cpu_ram_efficient_loading=False,
            **for_version(placement),
        )
    # Set afterwards: the constructor refuses rank-0 loading and syncing on CPU.
    plugin.cpu_ram_efficient_loading = settings.fsdp_cpu_ram_efficient_loading
    if settings.fsdp_version == 1:
        plugin.sync_module_states = settings.fsdp_sync_module_states
        plugin.sharding_strategy = plugin.reshard_after_forward  # its default would win
    if settings.fsdp_version == 1 and placement.device == "cpu":
        # Else FSDP1 skips the copy, and AdamW's two moments are saved from one reused buffer.
        plugin.optim_state_dict_config.offload_to_cpu = False
    return plugin


def _fsdp1_fields(placement: Placement) -> dict[str, Any]:
    settings = placement.settings
    one_rank = settings.num_processes == 1
    keeps_its_name = one_rank and not settings.fsdp_sharding_strategy.is_hybrid
    strategy = settings.fsdp_sharding_strategy if keeps_its_name else settings.effective_strategy
    return {
        "reshard_after_forward": TORCH_STRATEGIES[strategy],
        "cpu_offload": settings.fsdp_offload_params,
        "mixed_precision_policy": fsdp.MixedPrecision(**_dtypes(settings)),
        "backward_prefetch": settings.fsdp_backward_prefetch,
        "forward_prefetch": settings.fsdp_forward_prefetch,
        "limit_all_gathers": settings.fsdp_limit_all_gathers,
        "use_orig_params": settings.fsdp_use_orig_params,
        "sync_module_states": False,
    }


def _fsdp2_fields(placement: Placement) -> dict[str, Any]:
    settings = placement.settings
    offload = fsdp.CPUOffloadPolicy(pin_memory=placement.device == "cuda")
    return {
        "reshard_after_forward": settings.fsdp_sharding_strategy.reshards,
        "cpu_offload": offload if settings.fsdp_offload_params else False,
        "mixed_precision_policy": fsdp.MixedPrecisionPolicy(**_dtypes(settings)),
    }


def _dtypes(settings: Settings) -> dict[str, Any]:
    """Returns the dtypes of FSDP's policy. Buffers keep theirs, since bf16 spoils rotary angles."""
    compute = DTYPES.get(settings.mixed_precision)  # None leaves each parameter its own
    is_cast = compute or settings.fsdp_reduce_dtype
    return {
        "param_dtype": compute,
        "reduce_dtype": DTYPES[settings.reduce_dtype] if is_cast else None,
    }


def refuse_what_a_plugin_cannot_hold(settings: Settings) -> None:
    """Refuses the settings that a plain `Accelerator` would not apply from a plugin."""
    mesh = settings.mesh
    lost = {STRATEGY: min(mesh) > 1 and mesh.shards != settings.ranks_per_machine}
    if settings.fsdp_version == 2:
        lost = {
            STRATEGY: mesh.replicas > 1,
            EXPERT_SIZE: settings.fsdp_expert_parallel_size > 1,
            "fsdp_forward_prefetch_depth": settings.fsdp_forward_prefetch_depth != 0,
            "fsdp_backward_prefetch_depth": settings.fsdp_backward_prefetch_depth != 1,
            "fsdp_activation_checkpointing": settings.fsdp_activation_checkpointing,
        }
    if keys := [key for key, is_lost in lost.items() if is_lost]:
        message = f"a plain Accelerator would not apply {', '.join(keys)} correctly from a plugin"
        hint = "use launcher.accelerator(), or start the script with `launcher run`"
        raise LauncherError.of("cannot-work", message, *map(settings.origin, keys), hint=hint)


def build_parallelism(settings: Settings) -> ParallelismConfig:
    exchange = TorchContextParallelConfig(settings.parallelism_config_cp_comm_strategy)
    with _without_accelerates_variables():
        made = ParallelismConfig(
            dp_replicate_size=1,
            dp_shard_size=settings.parallelism_config_dp_shard_size,
            tp_size=settings.parallelism_config_tp_size,
            cp_size=settings.parallelism_config_cp_size,
            cp_backend=settings.parallelism_config_cp_backend,
            cp_handler=exchange if settings.parallelism_config_cp_size > 1 else None,
        )
    # Its constructor refuses replicas beside tensor or context ranks, unless there are shards too.
    made.dp_replicate_size = settings.parallelism_config_dp_replicate_size
    made._sizes["dp_replicate"] = made.dp_replicate_size
    return made


def build_dynamo_plugin(settings: Settings) -> TorchDynamoPlugin:
    with _without_accelerates_variables():
        return TorchDynamoPlugin(
            backend=settings.dynamo_backend,
            mode=settings.dynamo_mode,
            fullgraph=settings.dynamo_use_fullgraph,
            dynamic=settings.dynamo_use_dynamic,
            use_regional_compilation=settings.dynamo_use_regional_compilation,
        )


def is_building_a_plugin() -> bool:
    """Whether a plugin's constructor is being called by us, and not by a script."""
    return _building.get()


@contextmanager
def _without_accelerates_variables() -> Iterator[None]:
    """Hides accelerate's variables from its constructors, which read them and even write one."""
    inherited, token = take_variables(), _building.set(True)
    try:
        yield
    finally:
        take_variables()
        os.environ.update(inherited)
        _building.reset(token)


def export_variables(placement: Placement) -> None:
    """Replaces the inherited variables by the switches that upstream reads nowhere else."""
    settings = placement.settings
    switches = {
        "ACCELERATE_USE_CPU": placement.device == "cpu",
        "ACCELERATE_USE_FSDP": settings.use_fsdp,
        "ACCELERATE_DEBUG_MODE": settings.debug,
        "ACCELERATE_MIXED_PRECISION": settings.mixed_precision,
        "FSDP_CPU_RAM_EFFICIENT_LOADING": settings.fsdp_cpu_ram_efficient_loading,
    }
    export({name: str(value).lower() for name, value in switches.items()})
