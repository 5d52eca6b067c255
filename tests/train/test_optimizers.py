"""8-bit AdamW, Muon and bf16 weights."""

import numpy as np
import pytest
import tiny
import torch
from audits import dry_run
from processes import metrics, record
from pytest import approx
from selection import sampled
from training import attempt, batches_of, cut_back, encode_pairs, summed_loss, train, trainer_of
from transformers import AutoModelForCausalLM

from launcher.checkpoint.stateful import gathered
from launcher.cli import main
from launcher.data.sampler import Mixture, Position, Sampler
from launcher.distributed.utils import all_gather_object

BF16 = {"param_dtype": "bf16", "mixed_precision": "bf16"}
KINDS = {
    "8-bit": {"optim": "adamw_8bit"},
    "muon": {"optim": "muon"},
    "bf16": BF16,
    "leanest": BF16 | {"optim": "adamw_torch_8bit", "fsdp_offload_params": True},
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    model = tiny.save(tmp_path_factory.mktemp("wide"), num_hidden_layers=2, hidden_size=64)
    return {"model": model, "use_fsdp": True, "max_steps": 6, "batch_size": 2, "save_steps": 3}


@pytest.mark.parametrize("kind", sampled(KINDS, "bf16"))
def test_it_resumes_exactly_and_on_other_ranks_closely(groups, job, pairs, tmp_path, kind):
    unbroken = train(groups(2), pairs, tmp_path / "whole", **job, **KINDS[kind])
    master = record(tmp_path / "whole")["observed"]["master_dtype"]
    assert master == KINDS[kind].get("param_dtype", "fp32")
    if kind != "muon":
        assert unbroken == approx(train(groups(2), pairs, tmp_path / "adamw", **job), abs=0.02)
    same, wider = (cut_back(tmp_path / "whole", tmp_path / name, 3) for name in ("same", "wider"))
    assert train(groups(2), pairs, same, resume=True, shards=2) == groups(2).repeated(unbroken)
    found = train(groups(4), pairs, wider, resume=True, shards=4, batch_size=1)
    assert found == approx(unbroken, abs=1e-4 if kind == "8-bit" else 5e-3)


def test_another_optimizer_cannot_take_over(groups, job, pairs, tmp_path):
    train(groups(2), pairs, tmp_path, **job)
    refusal = attempt(groups(2), pairs, tmp_path, resume=True, optim="muon", max_steps=7)
    assert "another optim: adamw, not muon" in str(refusal)


@pytest.mark.parametrize(("size", "tensor"), sampled([(2, 1), (4, 2)], (2, 1)))
def test_muon_is_torchs_on_the_blocks_matrices(groups, job, pairs, tmp_path, size, tensor):
    options = job | {"optim": "muon", "parallelism_config_tp_size": tensor}
    assert attempt(groups(size), pairs, tmp_path, **options) == 0
    assert record(tmp_path)["observed"]["parameter_share"] <= 0.51
    model = AutoModelForCausalLM.from_pretrained(job["model"])
    matrices = {each for each in model.model.layers.parameters() if each.ndim == 2}
    optimizers = [
        torch.optim.Muon(list(matrices), weight_decay=0.0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(list(set(model.parameters()) - matrices), weight_decay=0.0),
    ]
    rows = list(encode_pairs(job["model"], pairs))
    steps = Sampler(Mixture((len(rows),)), 4, seed=42).steps_from(Position())
    for row, (items, _) in zip(metrics(tmp_path), steps, strict=False):
        chosen = [rows[index] for index in np.concatenate(items)]
        loss = sum(summed_loss(model, *each) for each in chosen) / sum(
            (r[1] >= 0).sum() for r in chosen
        )
        assert row["loss"] == approx(loss.item(), abs=1e-3)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = row["learning_rate"]
            optimizer.step()
            optimizer.zero_grad()


def _after_tiny_steps(pairs, options):
    """The norm's mean movement, the state's bytes a parameter, and every rank's own weights."""
    run, trainer = trainer_of(pairs, options)
    for _ in range(10):
        trainer.train_step(batches_of(run, trainer, 8), 100, lr=2e-4)
    weights = dict(trainer.model.named_parameters())
    norms = {name: each for name, each in weights.items() if "norm" in name}
    moved = [(each.float() - 1).abs().mean() for each in gathered(norms, lambda: None).values()]
    state = [each for entry in trainer.optimizer.state.values() for each in entry.values()]
    own = torch.cat([each.to_local().flatten().cpu() for each in weights.values()]).tolist()
    size = sum(each.nbytes for each in state) / run.stats.parameters
    return float(sum(moved) / max(len(moved), 1)), size, all_gather_object(own)


def test_bf16_takes_steps_below_its_precision_and_replicas_round_alike(groups, job, pairs):
    """Next to 1, bf16's steps are 4e-3 and 8e-3, so rounding to the nearest would never move."""
    options = job | BF16 | {"optim": "adamw_8bit", "device": groups(4).device}
    options |= {"fsdp_sharding_strategy": "HYBRID_SHARD", "fsdp_shard_group_size": 2}
    moved, size, weights = groups(4).run(_after_tiny_steps, pairs, options)[0]
    assert 5e-4 < moved < 4e-3 and 2.1 < size < 2.4
    assert weights[0] == weights[2] != weights[1] == weights[3]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--optim muon --fsdp_version 1", "optim: muon cannot work with fsdp_version: 1"),
        ("--optim adamw_8bit", "use_fsdp"),
        ("--optim paged_adamw_8bit --use_fsdp", "nothing is paged"),
        ("--param_dtype bf16 --use_fsdp", "mixed_precision: no"),
        ("--param_dtype bf16 --optim muon --profile full_shard", "stochastically"),
        ("--load_in_4bit --lora_rank 4 --profile tensor_parallel", "parallelism_config_tp_size"),
        ("--load_in_4bit --profile full_shard", "load_in_4bit needs lora_rank"),
        ("--profile tensor_parallel --mixed_precision fp16", "use bf16"),
        ("--profile context_parallel --tuned false", "tuned"),
        ("--profile context_parallel --parallelism_config_cp_comm_strategy allgather", "alltoall"),
        ("--fsdp_activation_checkpointing_fraction 0.5 --fsdp_version 1", "fsdp_version: 1"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_by_name(capsys, flags, words):
    assert main(["train", "absent.txt", "--model", "absent", *flags.split()]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(("lora_rank", "is_idle"), [(2, True), (0, False)])
def test_adams_options_are_named_when_muon_leaves_it_nothing(model, pairs, lora_rank, is_idle):
    words = ["--model", model, "--use_fsdp", "--optim", "muon", "--lora_rank", lora_rank]
    status, audit = dry_run(pairs, *words, "--adam_beta1", 0.5)
    warned = [each for each in audit["diagnostics"] if "adam_beta1" in each["message"]]
    assert (status, len(warned)) == (0, is_idle)
