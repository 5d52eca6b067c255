"""Every setting has a claim or a reason, and every claim fails on a live model that breaks it."""

from contextlib import nullcontext

import pytest
import tiny
import torch
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from training import prepared

import launcher
from launcher.config.settings import SETTINGS
from launcher.diagnostics import VerificationError
from launcher.model.build import build_model
from launcher.parallel.accelerator import ShardingAccelerator
from launcher.parallel.claims import CLAIMS, UNOBSERVABLE
from launcher.parallel.verify import verify

STRATEGY, POLICY = "fsdp_sharding_strategy", "fsdp_auto_wrap_policy"
RECOMPUTE, COMPILED = {"fsdp_activation_checkpointing": True}, {"dynamo_backend": "eager"}
BOTH, V1, V2 = (1, 2), (1,), (2,)


def to_bf16(model):
    model.to(torch.bfloat16)


def forget_dropout(model):
    for module in model.modules():
        if hasattr(module, "checkpoint_fn"):
            module.checkpoint_fn.keywords["preserve_rng_state"] = False


# The claim: the FSDP versions, what is built, what is then asked of it (its first key must be
# named), and what is done to the model in between.
BROKEN = {
    "the FSDP version": (V2, {}, {"fsdp_version": 1}),
    "the device of the parameters": (BOTH, {}, {"device": "other"}),
    "the mesh (replicas x shards)": (BOTH, {}, {STRATEGY: "NO_SHARD"}),
    "the share of parameters on a rank": (BOTH, {}, {STRATEGY: "NO_SHARD"}),
    "the strategy": (BOTH, {}, {STRATEGY: "SHARD_GRAD_OP"}),
    "the number of ranks that split a layer": (V2, {}, {"parallelism_config_tp_size": 2}),
    "the number of ranks that share out the experts": (V2, {}, {"fsdp_expert_parallel_size": 2}),
    "the dtype of the master weights": (V2, {"mixed_precision": "bf16"}, {"mixed_precision": "bf16"}, to_bf16),
    "the dtype of computation": ((None, 1, 2), {}, {"mixed_precision": "bf16"}),
    "the dtype of the reduction": (BOTH, {}, {"fsdp_reduce_dtype": "bf16"}),
    "the number of blocks left unwrapped": (BOTH, {}, {"fsdp_transformer_layer_cls_to_wrap": "LlamaMLP"}),
    "the number of units of other classes": (BOTH, {}, {"fsdp_transformer_layer_cls_to_wrap": "LlamaMLP"}),
    "the number of smaller units": (BOTH, {}, {"fsdp_min_num_params": 8000}),  # more than a block has
    "wrapping by size": (BOTH, {POLICY: "NO_WRAP"}, {POLICY: "SIZE_BASED_WRAP", "fsdp_min_num_params": 2000}),
    "the number of inner units": (BOTH, {}, {POLICY: "NO_WRAP"}),
    "the number of such modules that are sharded": (BOTH, {}, {"fsdp_ignored_modules": "model.norm"}),
    "the number of units not recomputed": (BOTH, {}, RECOMPUTE),
    "the number of recomputed modules": (BOTH, RECOMPUTE, {"fsdp_activation_checkpointing": False}),
    "replaying dropout": (BOTH, RECOMPUTE, RECOMPUTE, forget_dropout),
    "offloading parameters": (BOTH, {}, {"fsdp_offload_params": True}),
    "offloading activations": (V2, RECOMPUTE, {"fsdp_activation_checkpointing_offload": True}),
    "the backward prefetch": (V1, {}, {"fsdp_backward_prefetch": "BACKWARD_POST"}),
    "keeping parameters apart": (V1, {}, {"fsdp_use_orig_params": False}),
    "limiting the gathers": (V1, {}, {"fsdp_limit_all_gathers": False}),
    "the forward depth": (BOTH, {}, {"fsdp_forward_prefetch_depth": 1}),
    "the backward depth": (V2, {}, {"fsdp_backward_prefetch_depth": 2}),
    "compilation": (BOTH, {}, COMPILED),
    "the compiler": (BOTH, COMPILED, {"dynamo_backend": "aot_eager"}),
    "the compiler's mode": (V2, {"dynamo_backend": "inductor", "dynamo_mode": "reduce-overhead"}, {"dynamo_mode": "max-autotune"}),
    "refusing graph breaks": (V2, COMPILED | {"dynamo_use_fullgraph": True}, {"dynamo_use_fullgraph": False}),
    "compiling for dynamic shapes": (V2, COMPILED | {"dynamo_use_dynamic": False}, {"dynamo_use_dynamic": True}),
    "compiling block by block": ((None, 1, 2), COMPILED | {"dynamo_use_regional_compilation": False, "mixed_precision": "bf16"}, {"dynamo_use_regional_compilation": True}),
}  # fmt: skip
IN_A_PASS = {"the number of ranks that split a row", "the exchange of keys and values"}


def test_every_setting_has_a_claim_or_a_reason_and_every_claim_a_test():
    claimed = {key for claim in CLAIMS for key in claim.keys}
    assert sorted([*claimed, *UNOBSERVABLE]) == sorted(SETTINGS)
    assert sorted(claim.aspect for claim in CLAIMS) == sorted([*BROKEN, *IN_A_PASS])


def _refusal(action, *arguments):
    try:
        action(*arguments)
    except VerificationError as raised:
        return raised.exit_status, [found.message for found in raised.diagnostics]
    return 0, []


def _verified_against(built_with, asked, spoil=None):
    """Preparing verifies too, so each case also shows that the true settings pass."""
    accelerator = launcher.accelerator(**built_with)
    model = accelerator.prepare(tiny.model())
    if spoil:
        spoil(model)
    if "device" in asked:
        asked = {"device": "cpu" if built_with["device"] == "cuda" else "cuda"}
    share = accelerator.verdicts[-1].observed.parameter_share
    return share, *_refusal(verify, model, launcher.resolve(**built_with | asked))


@pytest.mark.parametrize(
    ("aspect", "version"), [(aspect, each) for aspect in BROKEN for each in BROKEN[aspect][0]]
)
def test_a_broken_claim_names_its_setting(groups, aspect, version):
    ranks, (_, built_with, asked, *spoil) = groups(2), BROKEN[aspect]
    built_with = built_with | {"device": ranks.device, "fsdp_version": version}
    for share, status, messages in ranks.run(_verified_against, built_with, asked, *spoil):
        assert share == pytest.approx(0.5 if version else 1, abs=0.02) and status == 3
        (keys,) = [each.partition(":")[0] for each in messages if f": {aspect} should be" in each]
        assert next(iter(asked)) in keys


class _WithItsOwnAutocast(torch.nn.Linear):
    @torch.autocast("cpu", dtype=torch.bfloat16)
    def forward(self, hidden):
        return super().forward(hidden)


def _prepared_in_a_scripts_own_way(options, compiles):
    layers = (_WithItsOwnAutocast(8, 8) for _ in range(2))
    model = tiny.model() if compiles else torch.nn.Sequential(*layers)
    if compiles:
        model.compile(backend="eager")
    accelerator = launcher.accelerator(**options)
    accelerator.prepare(model)
    return accelerator.verdicts[-1].observed.parameter_share


@pytest.mark.parametrize(
    ("options", "compiles", "share"),
    [
        ({}, False, 1),
        (COMPILED | {"fsdp_version": 1, "fsdp_min_num_params": 10}, False, 0.5),
        (COMPILED | {"fsdp_version": 2}, True, 0.5),
    ],
)
def test_what_a_script_may_do_itself_passes(groups, options, compiles, share):
    options = options | {"device": groups(2).device}
    shares = groups(2).run(_prepared_in_a_scripts_own_way, options, compiles)
    assert shares == pytest.approx([share] * 2, abs=0.02)


def _split_layers(device):
    accelerator = launcher.accelerator(use_fsdp=True, parallelism_config_tp_size=2, device=device)
    model, mesh = tiny.model().to(device), accelerator.torch_device_mesh
    for block in model.model.layers:
        parallelize_module(block.mlp, mesh["tp"], {"up_proj": ColwiseParallel()})
        torch.distributed.fsdp.fully_shard(block, mesh=mesh["dp_shard_cp"])
    torch.distributed.fsdp.fully_shard(model, mesh=mesh["dp_shard_cp"])
    observed = launcher.verify(model, accelerator.settings)
    return observed.parameter_share / observed.tensor_share, observed.tensor_parallel_size


@pytest.mark.full
def test_layers_that_are_really_split_pass(groups):
    ranks = groups(4)
    assert ranks.run(_split_layers, ranks.device) == [(pytest.approx(0.5, abs=0.02), 2)] * 4


class _Seen(Exception):
    """Ends a pass before its attention, which CPUs cannot split."""


def _first_pass(device, in_context, exchange):
    from torch.distributed.tensor.experimental._attention import set_rotate_method

    def stop(*_):
        raise _Seen

    def take_a_pass():
        try:
            model(ids)
        except _Seen:
            return

    accelerator = launcher.accelerator(use_fsdp=True, parallelism_config_cp_size=2, device=device)
    model, ids = accelerator.prepare(tiny.model()), torch.arange(16, device=device)[None]
    before = accelerator.verdicts[-1]
    model.model.register_forward_pre_hook(stop)
    set_rotate_method(exchange)
    with accelerator.maybe_context_parallel([ids], [1]) if in_context else nullcontext():
        _, messages = _refusal(take_a_pass)
    return (
        before.observed.parameter_share,
        before.pending,
        accelerator.verdicts[-1].pending,
        messages,
    )


@pytest.mark.parametrize(
    ("in_context", "exchange", "words"),
    [
        (False, "allgather", "cp_size: the number of ranks that split a row should be 2"),
        (True, "alltoall", "cp_comm_strategy: the exchange of keys and values should be allgather"),
        (True, "allgather", None),
    ],
)
def test_context_parallelism_is_judged_in_the_first_pass(groups, in_context, exchange, words):
    ranks = groups(2)
    results = ranks.run(_first_pass, ranks.device, in_context, exchange)
    for share, before, after, messages in results:
        assert share == pytest.approx(0.5, abs=0.02) and before == ("parallelism_config_cp_size",)
        assert words in messages[0] if words else (after, messages) == ((), [])


def _with_a_stage_undone(data, options, key):
    run = prepared(data, options)
    accelerator = ShardingAccelerator(run.placement)
    build = build_model(run.spec, run.weights)
    base = build.base
    if key == "lora_rank":
        base.model.layers[1].mlp.up_proj.r["default"] = 3
    elif key == "attn_implementation":
        base.config._attn_implementation = "eager"
    else:
        del base.lm_head.forward
    return _refusal(build.parallelize, accelerator)


@pytest.mark.parametrize("key", ["lora_rank", "attn_implementation", "tuned"])
def test_each_stage_says_what_the_verifier_must_find(groups, model, pairs, key):
    ranks = groups(2)
    options = {"model": model, "device": ranks.device, "use_fsdp": True, "lora_rank": 2}
    for status, (message,) in ranks.run(_with_a_stage_undone, pairs, options, key):
        assert status == 3 and message.startswith(f"{key}: ")
