"""The layers, the one strategy setting, and the mesh."""

import itertools

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from resolving import mesh_section, said, settings_of

from launcher.config.profile import shipped_profiles
from launcher.config.settings import Strategy
from launcher.config.topology import check_gpus

NUMBERS = {strategy: number for number, strategy in enumerate(Strategy, start=1)}
MESHES = {"FULL_SHARD": (1, 4), "SHARD_GRAD_OP": (1, 4), "NO_SHARD": (4, 1)}


def spellings(strategy):
    """Every way to say `strategy` on 4 ranks, as keys and values."""
    keys = ("fsdp_sharding_strategy", "fsdp_reshard_after_forward")
    group = {"fsdp_shard_group_size": 2} if strategy.is_hybrid else {}
    named = [{k: v} | group for k in keys for v in (strategy, strategy.lower(), NUMBERS[strategy])]
    replicas, shards = MESHES.get(strategy, (2, 2))
    sizes = {
        "parallelism_config_dp_replicate_size": replicas,
        "parallelism_config_dp_shard_size": shards,
    }
    return [*named, sizes | {"fsdp_reshard_after_forward": strategy.reshards}]


@pytest.mark.parametrize(("in_file", "typed"), list(itertools.product(Strategy, repeat=2)))
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_the_override_wins_however_both_are_spelled(profile, in_file, typed, data):
    def draw(*options):
        return data.draw(st.sampled_from(options))

    versions = draw(None, 1, 2), draw(None, 1, 2)
    file_keys = draw(*spellings(in_file)) | {"fsdp_version": versions[0] or "null"}
    file_keys |= {"fsdp_offload_params": True, "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
    file_keys |= (
        {"fsdp_forward_prefetch_depth": 3} if versions[0] == 2 else {"fsdp_backward_prefetch": 2}
    )
    mesh = mesh_section(*MESHES.get(in_file, (2, 2))) if any("dp_" in k for k in file_keys) else ""
    path = profile(
        *(f"{key}: {value}" for key, value in file_keys.items() if key.startswith("fsdp")),
        top=f"num_processes: 4\n{mesh}",
    )
    flags = draw(*spellings(typed)) | {"fsdp_version": versions[1], "fsdp_offload_params": False}
    dash = draw("-", "_")
    words = " ".join(f"--{k.replace('_', dash)} {v}" for k, v in flags.items() if v is not None)
    stale = {"FSDP_SHARDING_STRATEGY": draw(*Strategy), "FSDP_VERSION": draw("1", "2")}

    resolved = settings_of(words, path, env=draw({}, stale))

    assert not said(resolved, "error")
    assert resolved.fsdp_sharding_strategy == resolved.effective_strategy == typed
    assert resolved.origin("fsdp_sharding_strategy").source == "command line"
    assert resolved.mesh == MESHES.get(typed, (2, 2))
    assert resolved.fsdp_version == (versions[1] or versions[0] or 1)
    assert resolved.fsdp_offload_params is False
    assert [e.value for e in resolved.overrode("fsdp_sharding_strategy")] == [in_file] * (
        in_file != typed
    )


SHIPPED = {
    **dict.fromkeys(
        ["full_shard", "offload", "prefetch", "recompute", "low_memory", "fsdp1"], "FULL_SHARD"
    ),
    **dict.fromkeys(["tensor_parallel", "context_parallel"], "FULL_SHARD"),
    **{
        name: name.upper()
        for name in ["shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2"]
    },
}


@pytest.mark.parametrize("name", shipped_profiles())
@pytest.mark.parametrize(
    ("gpus", "flags", "ranks", "hybrid_mesh"),
    [
        (0, "", 2, (2, 2)),
        (1, "--num_processes 1", 1, (1, 1)),
        (8, "--num_processes auto", 8, (4, 2)),
        (8, "--num_processes auto --num_machines 4", 32, (4, 8)),
        (8, "--num_processes 32 --num_machines 4", 32, (4, 8)),
    ],
)
def test_shipped_profiles_on_any_hardware(name, gpus, flags, ranks, hybrid_mesh):
    resolved = settings_of(flags, name, gpus=gpus)
    if "parallel" in name and ranks == 1:
        assert "does not multiply to num_processes: 1" in said(resolved, "error")
        return
    if name == "tensor_parallel":
        ranks = ranks // 2 if flags else 2
    assert not said(resolved, "error") and not check_gpus(resolved, gpus)
    assert (resolved.fsdp_sharding_strategy, resolved.mixed_precision) == (SHIPPED[name], "bf16")
    plain_mesh = (ranks, 1) if name == "no_shard" else (1, ranks)
    assert resolved.mesh == (hybrid_mesh if "hybrid" in name else plain_mesh)


def test_too_few_gpus_is_an_error_and_idle_ones_a_warning():
    hybrid = settings_of("", "hybrid_shard")
    assert "--num_processes 1" in said(check_gpus(hybrid, 1), "error")
    assert "--num_processes 8" in said(check_gpus(hybrid, 8), "warning")
    assert "no GPU" in said(check_gpus(settings_of("--device cuda"), 0), "error")


@pytest.mark.parametrize(
    ("flags", "profile_name", "expected"),
    [
        ("", None, {"fsdp_sharding_strategy": "NO_SHARD", "use_fsdp": False}),
        ("--use-fsdp", None, {"fsdp_sharding_strategy": "FULL_SHARD", "fsdp_version": 2}),
        ("--fsdp_offload_params true", None, {"fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}),
        (
            "--use_fsdp false",
            "hybrid_shard",
            {"fsdp_sharding_strategy": "NO_SHARD", "mesh": (4, 1)},
        ),
        ("--use-bf16 false", "full_shard", {"mixed_precision": "no"}),
        ("--use-bf16", None, {"mixed_precision": "bf16", "use_fsdp": False}),
        ("--use-bf16 --fsdp-mixed-precision FP16", None, {"mixed_precision": "fp16"}),
        ("--fsdp-mixed-precision none", "full_shard", {"mixed_precision": "no"}),
        (
            "--fsdp_version 1",
            "prefetch",
            {"fsdp_forward_prefetch_depth": 1, "fsdp_forward_prefetch": True},
        ),
        ("--fsdp_forward_prefetch false", "prefetch", {"fsdp_forward_prefetch_depth": 0}),
        ("--num_processes 2", "hybrid_shard", {"effective_strategy": "FULL_SHARD"}),
        ("--num_processes 3", "hybrid_shard_zero2", {"effective_strategy": "SHARD_GRAD_OP"}),
        ("--num_processes 8 --fsdp_shard_group_size 4", "hybrid_shard", {"mesh": (2, 4)}),
        ("--fsdp_sharding_strategy 5", "hybrid_shard", {"mesh": (2, 2)}),
        ("--fsdp_auto_wrap_policy no_wrap", "recompute", {"fsdp_activation_checkpointing": False}),
        (
            "--num_processes 8 --parallelism_config_dp_replicate_size 4",
            "hybrid_shard_zero2",
            {"effective_strategy": "HYBRID_SHARD_ZERO2"},
        ),
        ("--parallelism_config_dp_shard_size 2", "no_shard", {"effective_strategy": "FULL_SHARD"}),
        ("--num_processes 2 --num_processes 6", None, {"num_processes": 6}),
    ],
)
def test_flags(flags, profile_name, expected):
    resolved = settings_of(flags, profile_name)
    assert not said(resolved, "error")
    assert {key: getattr(resolved, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--use_fsdp false --fsdp_sharding_strategy FULL_SHARD", "use_fsdp"),
        ("--use_fsdp false --fsdp_offload_params true", "fsdp_offload_params"),
        ("--fsdp_sharding_strategy 2 --fsdp_reshard_after_forward true", "disagree"),
        ("--fsdp_backward_prefetch BACKWARD_POST", "fsdp_version: 1"),
        ("--fsdp_version 1 --fsdp_forward_prefetch_depth 2", "fsdp_version: 2"),
        ("--fsdp_sharding_stratgy 2", "--fsdp_sharding_strategy"),
        ("--fsdp_sharding_strategy 4 --fsdp_shard_group_size 3", "fsdp_shard_group_size"),
        ("--mixed_precision ''", "is empty"),
        ("--num_processes 0", "num_processes"),
    ],
)
def test_refused_flags(flags, named):
    assert named in said(settings_of(flags), "error")


def test_the_environment_counts_only_without_a_profile():
    env = {"FSDP_SHARDING_STRATEGY": "SHARD_GRAD_OP", "ACCELERATE_MIXED_PRECISION": "fp16"}
    alone, beside = settings_of(env=env), settings_of("", "full_shard", env)
    assert (alone.fsdp_sharding_strategy, alone.origin("mixed_precision").source) == (
        "SHARD_GRAD_OP",
        "environment",
    )
    assert (beside.fsdp_sharding_strategy, beside.mixed_precision) == ("FULL_SHARD", "bf16")
    assert all(name in said(beside, "warning") for name in env)


def test_running_ranks_beat_the_profile_and_refuse_a_flag():
    env = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8"}
    resolved = settings_of("", "hybrid_shard", env)
    assert (resolved.mesh, resolved.origin("num_processes").where) == ((2, 8), "WORLD_SIZE")
    assert "ranks-disagree" in said(settings_of("--num_processes 4", "full_shard", env), "error")


def test_flags_for_a_launcher_that_is_not_ours_are_named():
    env = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "TORCHELASTIC_MAX_RESTARTS": "0"}
    assert "max_restarts" in said(settings_of("--max_restarts 3", env=env), "error")
    assert "grace_period" in said(settings_of("--grace_period 90", env=env), "warning")


def test_slurm_gives_the_topology():
    env = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_NODES": "4", "SLURM_STEP_NUM_TASKS": "4"}
    env |= {"SLURM_NODEID": "2", "SLURM_STEP_NODELIST": "gpu[03-05,09]"}
    resolved = settings_of("", "full_shard", env, gpus=8)
    assert (resolved.num_processes, resolved.machine_rank, resolved.main_process_ip) == (
        32,
        2,
        "gpu03",
    )
