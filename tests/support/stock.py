"""What the installed accelerate makes of a file: its parser, its environment, its plugin."""

from functools import cache
from unittest.mock import patch

from accelerate import FullyShardedDataParallelPlugin, ParallelismConfig, PartialState
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils import TorchDynamoPlugin, prepare_multi_gpu_env
from torch.distributed.fsdp import CPUOffloadPolicy

from launcher.config.check import stock_differences
from launcher.config.settings import Mesh

_parser = cache(launch_command_parser)
POLICIES = {
    "transformer_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
    "size_based_auto_wrap_policy": "SIZE_BASED_WRAP",
}


def stock_settings(path, ranks):
    """Under our names. Raises where accelerate fails."""
    PartialState()  # its logger needs one
    args, *_ = _validate_launch_command(_parser().parse_args([f"--config_file={path}", "x.py"]))
    with patch("accelerate.utils.launch.is_port_in_use", return_value=False):
        variables = prepare_multi_gpu_env(args)
    found = {
        "mixed_precision": variables["ACCELERATE_MIXED_PRECISION"],
        "rdzv_backend": args.rdzv_backend,
        "enable_cpu_affinity": args.enable_cpu_affinity,
        "fsdp_sharding_strategy": "NO_SHARD",
    }
    pretend_gpu = patch(
        "accelerate.utils.dataclasses.get_torch_accelerator_backend", return_value=("cuda", None)
    )
    with patch.dict("os.environ", variables), pretend_gpu:
        dynamo = TorchDynamoPlugin()
        found["dynamo_backend"] = dynamo.backend.value.lower()
        if found["dynamo_backend"] != "no":
            found["dynamo_use_regional_compilation"] = dynamo.use_regional_compilation
        if args.use_fsdp:
            found |= _plugin_settings(FullyShardedDataParallelPlugin(), ParallelismConfig(), ranks)
    return found


def _plugin_settings(plugin, parallelism, ranks):
    policy = POLICIES.get(getattr(plugin.auto_wrap_policy, "__name__", None), "NO_WRAP")
    names = tuple(plugin.transformer_cls_names_to_wrap or ())
    assert all(name.isidentifier() for name in names), "no model has such a class"
    found = {
        "fsdp_version": plugin.fsdp_version,
        "fsdp_auto_wrap_policy": policy,
        "fsdp_state_dict_type": plugin.state_dict_type.name,
        "fsdp_activation_checkpointing": plugin.activation_checkpointing,
        "fsdp_cpu_ram_efficient_loading": plugin.cpu_ram_efficient_loading,
        "fsdp_forward_prefetch": bool(plugin.forward_prefetch),
        **({"fsdp_transformer_layer_cls_to_wrap": names} if policy.startswith("TRANS") else {}),
        **({"fsdp_min_num_params": plugin.min_num_params} if policy.startswith("SIZE") else {}),
    }
    if plugin.fsdp_version == 1:
        assert parallelism.total_size == 1, "Accelerator refuses a mesh on FSDP1"
        return found | {
            "fsdp_sharding_strategy": plugin.sharding_strategy.name.lstrip("_"),
            "fsdp_offload_params": plugin.cpu_offload.offload_params,
            "fsdp_backward_prefetch": getattr(plugin.backward_prefetch, "name", "NO_PREFETCH"),
            "fsdp_limit_all_gathers": plugin.limit_all_gathers,
            "fsdp_use_orig_params": plugin.use_orig_params,
        }
    assert parallelism.total_size == 1 or parallelism.dp_shard_cp_dim_names, "it refuses N x 1"
    replicas = parallelism.dp_replicate_size
    mesh = Mesh(replicas, ranks // replicas // parallelism.tp_size)
    return found | {
        "fsdp_sharding_strategy": mesh.strategy(reshards=plugin.reshard_after_forward),
        "fsdp_offload_params": isinstance(plugin.cpu_offload, CPUOffloadPolicy),
        "fsdp_backward_prefetch": "BACKWARD_PRE",
    }


def assert_claims_hold(document, settings):
    """Every difference is claimed, and every claim is a difference. Returns the claims."""
    claims = {each.key: each.instead for each in stock_differences(document, settings)}
    try:
        stock = stock_settings(document.top.name, settings.num_processes)
    except (ValueError, AttributeError, AssertionError, KeyError, TypeError) as failure:
        assert None in claims.values(), f"accelerate fails unannounced: {failure!r}"
        return claims
    ours = settings.values()
    if settings.use_fsdp and settings.fsdp_version == 2:
        ours["fsdp_sharding_strategy"] = settings.effective_strategy
    real = {key: value for key, value in stock.items() if value != ours[key]}
    comparable = {k: v for k, v in claims.items() if k in stock or v is None}
    if "fsdp_forward_prefetch_depth" in claims:
        comparable["fsdp_forward_prefetch"] = False
    assert real == {k: v for k, v in comparable.items() if k in stock or v is None}
    return claims
