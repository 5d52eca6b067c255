"""Every strategy on both versions, on live ranks: the same numbers, and different traffic."""

import pytest
import tiny
import torch
import torch.distributed as dist
from processes import metrics, record
from pytest import approx
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from training import (
    STRATEGIES,
    Collectives,
    attempt,
    batches_of,
    plain_training,
    prepared,
    sharding,
    train,
    trainer_of,
)

from launcher.diagnostics import VerificationError
from launcher.parallel.accelerator import ShardingAccelerator

versions = pytest.mark.parametrize("version", [1, 2])
strategies = pytest.mark.parametrize("strategy", STRATEGIES)


def assert_matches_one_process(out, model, pairs, global_batch, **options):
    rates = metrics(out, "learning_rate")
    losses, norms, _ = plain_training(model, pairs, global_batch, rates, **options)
    assert max(norms) > 1, "clipping must take part"
    assert metrics(out, "loss") == approx(losses, abs=1e-5)
    assert metrics(out, "grad_norm") == approx(norms, rel=1e-4)


@versions
@strategies
def test_an_override_runs_and_matches_one_process(
    groups, model, pairs, tmp_path, strategy, version
):
    other = (
        "shard_grad_op" if strategy == "FULL_SHARD" else "fsdp1" if version == 2 else "full_shard"
    )
    train(
        *(groups(4), pairs, tmp_path),
        **sharding(strategy, version),
        model=model,
        profile=other,
        mixed_precision="no",
        weight_decay=0.1,
        batch_size=1,
        gradient_accumulation_steps=2,
        max_steps=4,
    )
    observed = record(tmp_path)["observed"]
    assert (observed["fsdp_sharding_strategy"], observed["fsdp_version"]) == (strategy, version)
    assert observed["mesh"] == (
        [2, 2] if "HYBRID" in strategy else [4, 1] if "NO" in strategy else [1, 4]
    )
    assert_matches_one_process(tmp_path, model, pairs, 8, weight_decay=0.1)


@versions
@pytest.mark.parametrize(
    "options",
    [
        {"fsdp_offload_params": True},
        {"fsdp_activation_checkpointing": True},
        {"fsdp_auto_wrap_policy": "NO_WRAP"},
        {"fsdp_min_num_params": 2000},
        {"fsdp_transformer_layer_cls_to_wrap": "LlamaMLP,LlamaAttention"},
        {"fsdp_cpu_ram_efficient_loading": False, "fsdp_sync_module_states": False},
        {"fsdp_use_orig_params": False, "fsdp_limit_all_gathers": False},
        {"fsdp_backward_prefetch": "NO_PREFETCH", "fsdp_forward_prefetch": True},
        {"dynamo_backend": "eager"},
        {"tuned": False},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_settings_keep_the_numbers(groups, model, pairs, tmp_path, version, options):
    sizes = {"batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 3}
    train(groups(2), pairs, tmp_path, model=model, fsdp_version=version, **sizes, **options)
    assert_matches_one_process(tmp_path, model, pairs, 8)


@pytest.mark.parametrize("options", [{}, {"fsdp_version": 1}, {"fsdp_version": 2}], ids=str)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_keeps_fp32_masters(groups, model, pairs, tmp_path, precision, options):
    ranks = groups(2)
    losses = train(
        ranks, pairs, tmp_path, model=model, mixed_precision=precision, max_steps=3, **options
    )
    observed = record(tmp_path)["observed"]
    assert observed["master_dtype"] == "fp32"
    assert not options or observed["param_dtype"] == observed["reduce_dtype"] == precision
    exact, norms, _ = plain_training(model, pairs, 8, metrics(tmp_path, "learning_rate"))
    assert losses == approx(exact, abs=0.03) and losses != approx(exact, abs=1e-6)
    assert metrics(tmp_path, "grad_norm") == approx(norms, rel=0.05)


def _overflowing_step(data, options):
    run, trainer = trainer_of(data, options)
    trainer.scaler.load_state_dict(trainer.scaler.state_dict() | {"scale": 2.0**40})
    before = get_model_state_dict(trainer.model, options=StateDictOptions(full_state_dict=True))
    trainer.train_step(batches_of(run, trainer, 8), 100, lr=0.1)
    after = get_model_state_dict(trainer.model, options=StateDictOptions(full_state_dict=True))
    return trainer.scaler.get_scale(), all(
        torch.equal(before[name], after[name]) for name in before
    )


@versions
def test_fp16_overflow_skips_the_step_on_every_rank(groups, model, pairs, version):
    ranks = groups(2)
    options = {
        "model": model,
        "fsdp_version": version,
        "mixed_precision": "fp16",
        "device": ranks.device,
    }
    assert ranks.run(_overflowing_step, pairs, options) == [(2.0**39, True)] * 2


def _collectives(data, options, passes=1):
    run, trainer = trainer_of(data, options | {"batch_size": 1})
    batches = batches_of(run, trainer, dist.get_world_size() * passes)
    trainer.train_step(batches, 100, lr=0.0)
    with Collectives() as seen:
        trainer.train_step(batches, 100, lr=0.0)
    share = trainer.accelerator.verdicts[-1].observed.parameter_share
    return share, tuple(
        seen.order.count(kind) for kind in ("allgather", "reduce_scatter", "allreduce")
    )


# Four blocks, and one unit with the tied embedding that is gathered once.
TRAFFIC = {
    "FULL_SHARD": (1 / 4, (9, 5, 0)),
    "SHARD_GRAD_OP": (1 / 4, (5, 5, 0)),
    "NO_SHARD": (1, (0, 0, 5)),
    "HYBRID_SHARD": (1 / 2, (9, 5, 5)),
    "HYBRID_SHARD_ZERO2": (1 / 2, (5, 5, 5)),
}


@versions
@strategies
def test_collectives_tell_the_strategies_apart(groups, deep_model, pairs, strategy, version):
    ranks = groups(4)
    options = {"model": deep_model, "device": ranks.device} | sharding(strategy, version)
    for share, counts in ranks.run(_collectives, pairs, options):
        assert (share, counts) == (approx(TRAFFIC[strategy][0], abs=0.02), TRAFFIC[strategy][1])


@pytest.mark.parametrize(
    ("strategy", "version", "expected"),
    [
        ("SHARD_GRAD_OP", 2, (5, 15, 0)),
        ("HYBRID_SHARD_ZERO2", 2, (5, 15, 5)),
        ("NO_SHARD", 2, (0, 0, 5)),
        ("NO_SHARD", 1, (0, 0, 5)),
    ],
)
def test_accumulation_adds_no_needless_traffic(
    groups, deep_model, pairs, strategy, version, expected
):
    ranks = groups(4)
    options = {"model": deep_model, "device": ranks.device} | sharding(strategy, version)
    share, counts = ranks.run(_collectives, pairs, options, 3)[0]
    assert (share, counts) == (approx(TRAFFIC[strategy][0], abs=0.02), expected)


def _gathers_ahead(data, options):
    """Gathers that are under way when the first block starts, and before the first reduction."""
    run, trainer = trainer_of(data, options)
    at_first_block = []
    with Collectives() as seen:
        mlp = trainer.model.model.layers[0].mlp
        mlp.register_forward_pre_hook(lambda *_: at_first_block.append(len(seen.order)))
        trainer.train_step(batches_of(run, trainer, 8), 100, lr=0.0)
    return at_first_block[0] - 2, seen.order.index("reduce_scatter") - 6


@pytest.mark.parametrize(("forward", "backward"), [(0, 0), (1, 1), (2, 3)])
def test_prefetch_depth_is_how_far_gathers_run_ahead(groups, deep_model, pairs, forward, backward):
    ranks = groups(2)
    depths = {"fsdp_forward_prefetch_depth": forward, "fsdp_backward_prefetch_depth": backward}
    ahead = ranks.run(_gathers_ahead, pairs, {"model": deep_model, "device": ranks.device} | depths)
    assert ahead == [(forward, backward)] * 2


@versions
def test_checkpointing_leaves_gradients_unchanged_with_dropout(
    groups, dropout_model, pairs, tmp_path, version
):
    runs = {"plain": {}, "recomputed": {"fsdp_activation_checkpointing": True}}
    if version == 2:
        runs["offloaded"] = runs["recomputed"] | {"fsdp_activation_checkpointing_offload": True}
    for name, options in runs.items():
        train(
            groups(2), pairs, tmp_path / name, model=dropout_model, fsdp_version=version, **options
        )
        assert len(record(tmp_path / name)["observed"]["checkpointed_modules"]) == 2 * bool(options)
        for key in ("loss", "grad_norm"):
            assert metrics(tmp_path / name, key) == approx(
                metrics(tmp_path / "plain", key), rel=1e-6
            )


def _wrapped_by_hand(data, options):
    accelerator = ShardingAccelerator(prepared(data, options).placement)
    model, mesh = tiny.model(), accelerator.torch_device_mesh["dp_shard_cp"]
    for index, block in enumerate(model.model.layers):
        wrong = index == 2 and dist.get_rank() == 1
        fully_shard(block, mesh=mesh, reshard_after_forward=not wrong)
    try:
        accelerator.prepare(fully_shard(model, mesh=mesh))
    except VerificationError as raised:
        return str(raised)
    return [difference.severity for difference in accelerator.verdicts[-1].differences]


def test_one_wrong_block_on_one_rank_stops_every_rank(groups, model, pairs):
    ranks = groups(2)
    options = {"model": model, "device": ranks.device, "use_fsdp": True}
    for message in ranks.run(_wrapped_by_hand, pairs, options):
        assert "fsdp_sharding_strategy" in message and "SHARD_GRAD_OP" in message
    assert ranks.run(_wrapped_by_hand, pairs, options | {"verify": "warn"}) == [["warning"]] * 2


@pytest.mark.parametrize(
    "options", [{"fsdp_transformer_layer_cls_to_wrap": "BertLayer"}, {"fsdp_min_num_params": 10**9}]
)
def test_a_policy_that_matches_nothing_lists_the_real_blocks(
    groups, model, pairs, tmp_path, options
):
    refusal = attempt(groups(2), pairs, tmp_path, model=model, **options)
    assert refusal.exit_status == 2 and "LlamaDecoderLayer" in str(refusal)


def _from_spoiled_weights(data, options):
    accelerator = ShardingAccelerator(prepared(data, options).placement)
    model, reference = tiny.model(), tiny.model()
    if dist.get_rank() > 0:
        for tensor in [*model.parameters(), *model.buffers()]:
            tensor.data.fill_(float("nan"))
    model, ids = accelerator.prepare(model), torch.arange(24)[None]
    loss = model(ids.to(accelerator.device), labels=ids.to(accelerator.device)).loss.item()
    share = accelerator.verdicts[-1].observed.parameter_share
    rotary = model.model.rotary_emb.inv_freq.cpu()
    return (
        share,
        loss - reference(ids, labels=ids).loss.item(),
        torch.equal(rotary, reference.model.rotary_emb.inv_freq),
    )


@versions
@pytest.mark.parametrize("efficient", [True, False])
def test_other_ranks_get_rank_0s_weights_and_buffers(groups, model, pairs, version, efficient):
    ranks = groups(2)
    options = {"model": model, "device": ranks.device, "fsdp_version": version}
    options["fsdp_cpu_ram_efficient_loading"] = efficient
    for result in ranks.run(_from_spoiled_weights, pairs, options):
        assert result == (approx(0.5, abs=0.02), approx(0, abs=1e-5), True)


def _error_of_many_passes(data, options):
    """The same pass 64 times must give 64 times its gradient."""
    run, trainer = trainer_of(data, options)
    batches, norms = batches_of(run, trainer, dist.get_world_size()), []
    for passes in (1, 64):
        norms.append(trainer.train_step(batches * passes, 128 * passes, lr=0.0).grad_norm)
    observed = trainer.accelerator.verdicts[-1].observed.to_json()
    return observed["parameter_share"], observed["reduce_dtype"], abs(norms[1] / norms[0] - 1)


@pytest.mark.parametrize(
    ("ranks", "options", "share"),
    [
        (2, sharding("NO_SHARD", 1), 1),
        (2, sharding("NO_SHARD", 2), 1),
        (2, {"fsdp_version": 1, "fsdp_offload_params": True}, 0.5),
    ],
    ids=str,
)
def test_passes_are_summed_in_fp32(groups, model, pairs, ranks, options, share):
    options |= {
        "model": model,
        "device": groups(ranks).device,
        "mixed_precision": "bf16",
        "batch_size": 1,
        "max_length": 32,
    }
    found = groups(ranks).run(_error_of_many_passes, pairs, options)[0]
    assert found == (approx(share, abs=0.02), "bf16", approx(0, abs=1e-3))
