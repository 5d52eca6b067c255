"""Expert parallelism, with the router's loss on, against one plain process."""

import sys
from functools import cache

import causal_sweep
import numpy as np
import pytest
import tiny
import torch
from processes import metrics, record
from pytest import approx
from selection import sampled
from training import attempt, batches_of, cut_back, encode_pairs, load, train, trainer_of
from transformers import AutoModelForCausalLM

import launcher
from launcher.data.sampler import Mixture, Position, Sampler
from launcher.diagnostics import LauncherError
from launcher.model.export import export
from launcher.parallel.expert_parallel import expert_modules, plan_ep

pytest.importorskip("transformers.distributed.expert_parallel")

EXPERTS, ROWS = "fsdp_expert_parallel_size", 6  # which leaves some of 4 ranks without a row
FAMILIES = ["qwen3_moe", "mixtral", "gpt_oss"]
HYBRID = {"fsdp_sharding_strategy": "HYBRID_SHARD", "fsdp_shard_group_size": 2}
MESHES = {
    "2": (2, {EXPERTS: 2}),
    "2-recomputed": (2, {EXPERTS: 2, "fsdp_activation_checkpointing": True}),
    "4": (4, {EXPERTS: 4}),
    "2-sharded": (4, {EXPERTS: 2}),
    "2-replicated": (4, {EXPERTS: 2} | HYBRID),
    "2-zero2": (2, {EXPERTS: 2, "fsdp_sharding_strategy": "SHARD_GRAD_OP"}),
    "2-offloaded": (2, {EXPERTS: 2, "fsdp_offload_params": True}),
    "2-compiled": (2, {EXPERTS: 2, "dynamo_backend": "eager"}),
    "2-loaded-whole": (2, {EXPERTS: 2, "fsdp_cpu_ram_efficient_loading": False}),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    changes = {"router_aux_loss_coef": 0.1, "max_position_embeddings": 256}
    saved = {
        name: causal_sweep.save(tmp_path_factory.mktemp(name), name, **changes) for name in FAMILIES
    }
    few = causal_sweep.save(
        tmp_path_factory.mktemp("few"), "mixtral", num_local_experts=2, **changes
    )
    return saved | {"two-experts": few}


def steps(ranks, pairs, out, **options):
    usual = {"use_fsdp": True, "max_steps": 3, "global_batch_size": ROWS, "batch_size": 1}
    losses = train(ranks, pairs, out, **usual | {"learning_rate": 1e-3} | options)
    seen, size = record(out)["observed"], options.get(EXPERTS, 1)
    assert (seen["expert_parallel_size"], len(seen["expert_units"])) == (size, 2 * (size > 1))
    return losses


@cache
def one_process(folder, pairs, rates):
    model = AutoModelForCausalLM.from_pretrained(folder).train()
    rows = [tuple(each[0].numpy() for each in row) for row in encode_pairs(folder, pairs)]
    optimizer, found = torch.optim.AdamW(model.parameters(), weight_decay=0.0), []
    order = Sampler(Mixture((len(rows),)), ROWS, seed=42).steps_from(Position())
    for rate, (items, _) in zip(rates, order, strict=False):
        found.append(causal_sweep.row_by_row(model, [rows[i] for i in np.concatenate(items)]))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    return list(zip(*found, strict=True))


@pytest.mark.parametrize(
    ("family", "mesh"),
    sampled(
        [
            *((family, mesh) for family in FAMILIES for mesh in ("2", "4", "2-sharded")),
            *(("qwen3_moe", mesh) for mesh in MESHES if mesh not in ("2", "4", "2-sharded")),
            ("two-experts", "2-sharded"),
        ],
        ("gpt_oss", "2"),
        ("qwen3_moe", "2-replicated"),
    ),
)
def test_a_step_does_not_depend_on_the_expert_ranks(groups, models, pairs, tmp_path, family, mesh):
    size, options = MESHES[mesh]
    found = steps(groups(size), pairs, tmp_path, model=models[family], **options)
    rates = tuple(metrics(tmp_path, "learning_rate"))
    losses, norms, router_losses = one_process(models[family], pairs, rates)
    assert found == approx(losses, abs=1e-5)
    assert metrics(tmp_path, "grad_norm") == approx(norms, abs=1e-4)
    assert metrics(tmp_path, "aux_loss") == approx(router_losses, abs=1e-5)


def _experts_that_compute(data, options):
    """The experts in each layer's gathered weight, and the imbalance as counted here."""
    run, trainer = trainer_of(data, options)
    gathered, counts = [], torch.zeros(2, 4, device=trainer.dims.device)

    def look(layer, module, args):
        gathered.append(len(module.down_proj.to_local()))
        counts[layer] += args[1].flatten().bincount(minlength=4)

    for layer, module in enumerate(expert_modules(trainer.model)):
        module.register_forward_pre_hook(lambda *args, layer=layer: look(layer, *args))
    result = trainer.train_step(batches_of(run, trainer, 4), 100, lr=0.0)
    torch.distributed.all_reduce(counts)
    return set(gathered), (counts.amax(1) / counts.mean(1)).max().item(), result.extras


def test_a_rank_gathers_only_its_own_experts(groups, models, pairs):
    options = {"model": models["mixtral"], EXPERTS: 2, "device": groups(2).device, "batch_size": 1}
    for held, imbalance, logged in groups(2).run(_experts_that_compute, pairs, options):
        assert held == {2} and logged["expert_imbalance"] == approx(imbalance) and imbalance > 1


@pytest.mark.parametrize(
    "options",
    sampled(
        [{}, {"fsdp_state_dict_type": "FULL_STATE_DICT"}, {"optim": "adamw_8bit"}],
        {},
    ),
    ids=str,
)
def test_a_run_goes_to_expert_ranks_and_back(groups, models, pairs, tmp_path, options):
    options = options | {"model": models["qwen3_moe"], "max_steps": 6, "save_steps": 2}
    expected = steps(groups(2), pairs, tmp_path / "a", save_total_limit=0, **options)
    there = cut_back(tmp_path / "a", tmp_path / "b", 2)
    found = steps(groups(4), pairs, there, resume=True, **options | {EXPERTS: 2})
    assert found == approx(expected, abs=1e-4)
    back = cut_back(there, tmp_path / "c", 4)
    assert steps(groups(2), pairs, back, resume=True, **options | {EXPERTS: 1}) == approx(
        expected, abs=1e-4
    )
    export(there, tmp_path / "out", merge=False, dtype_name=None, trust_remote_code=False)
    exported, saved, plain = (
        load(each).state_dict()
        for each in (tmp_path / "out", there / "model", tmp_path / "a/model")
    )
    torch.testing.assert_close(exported, saved, rtol=0, atol=0)
    torch.testing.assert_close(saved, plain, rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"mixed_precision": "bf16"},
        {"mixed_precision": "fp16", "max_steps": 12},
        {"optim": "muon"},
        {"lora_rank": 2, "lora_target_modules": "q_proj"},
        {"parallelism_config_cp_size": 2, "config_overrides": '{"output_router_logits": false}'},
        {"task": "pretrain"},
    ],
    ids=str,
)
@pytest.mark.full
def test_other_options_train_as_without_expert_ranks(groups, models, pairs, tmp_path, options):
    options = options | {"model": models["gpt_oss"], "eval_rows": 3}
    expected = steps(groups(2), pairs, tmp_path / "a", **options)
    found = steps(groups(2), pairs, tmp_path / "b", **options | {EXPERTS: 2})
    assert found == approx(expected, abs=0.02 if "mixed_precision" in options else 1e-3)


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("llama", {}, "no experts"),
        ("mixtral", {"config_overrides": '{"num_local_experts": 3}'}, "does not divide"),
        ("mixtral", {"lora_rank": 2}, "have an adapter"),
        ("mixtral", {"fsdp_version": 1}, "needs FSDP2"),
        ("mixtral", {"fsdp_sharding_strategy": "NO_SHARD"}, "number of shards, which is 1"),
        ("mixtral", {"parallelism_config_tp_size": 2}, "cannot work with"),
    ],
)
def test_what_cannot_work_is_refused_by_name(groups, pairs, tmp_path, family, options, cause):
    options = options | {"model": tiny.save(tmp_path / "m", family), EXPERTS: 2}
    message = str(attempt(groups(2), pairs, tmp_path / "run", **options))
    assert EXPERTS in message and cause in message


def test_a_transformers_without_it_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers.distributed.expert_parallel", None)
    settings = launcher.resolve("full_shard", num_processes=2, **{EXPERTS: 2})
    with pytest.raises(LauncherError, match=f"{EXPERTS} needs transformers' expert parallelism"):
        plan_ep(tiny.model("mixtral"), frozenset([4]), settings)


def _prepare_in_a_script(device):
    accelerator = launcher.accelerator("full_shard", device=device, num_processes=2, **{EXPERTS: 2})
    with pytest.raises(LauncherError) as refusal:
        accelerator.prepare(tiny.model("mixtral"))
    return str(refusal.value)


def test_a_script_is_refused(groups):
    assert "not for scripts" in groups(2).run(_prepare_in_a_script, groups(2).device)[0]
