"""World size 1, which is all that one GPU allows. `make gpu-check` runs these on it."""

import pytest
import torch
from processes import metrics, record
from pytest import approx
from training import STRATEGIES, batches_of, cut_back, plain_training, train, trainer_of

versions = pytest.mark.parametrize("version", [1, 2])
SIZES = {"batch_size": 2, "gradient_accumulation_steps": 4, "max_steps": 4, "save_steps": 2}


def trains_and_resumes(ranks, model, pairs, folder, tolerance, **options):
    options |= SIZES | {"model": model}
    losses = train(ranks, pairs, folder / "whole", shards=1, **options)
    expected, norms, _ = plain_training(model, pairs, 8, metrics(folder / "whole", "learning_rate"))
    assert losses == approx(expected, abs=tolerance)
    assert metrics(folder / "whole", "grad_norm") == approx(norms, rel=3 * tolerance)
    resumed = cut_back(folder / "whole", folder / "resumed", 2)
    again = train(ranks, pairs, resumed, shards=1, resume=True, **options)
    assert again == ranks.repeated(losses, tolerance)
    return record(resumed)


@versions
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.full
def test_every_strategy_trains_and_resumes(groups, model, pairs, tmp_path, strategy, version):
    options = {"fsdp_sharding_strategy": strategy, "fsdp_version": version}
    ran = trains_and_resumes(groups(1), model, pairs, tmp_path, 3e-5, **options)
    assert ran["observed"]["fsdp_version"] == version


@versions
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"fsdp_offload_params": True}, 3e-5),
        ({"fsdp_offload_params": True, "mixed_precision": "fp16"}, 0.03),
        ({"fsdp_state_dict_type": 1, "mixed_precision": "bf16"}, 0.03),
    ],
    ids=["offload", "offload-fp16", "gathered-bf16"],
)
def test_every_pass_is_trained(groups, model, pairs, tmp_path, version, options, tolerance):
    trains_and_resumes(
        groups(1), model, pairs, tmp_path, tolerance, fsdp_version=version, **options
    )


@pytest.mark.parametrize(
    "options", [{}, {"profile": "low_memory"}], ids=["unsharded", "low_memory"]
)
def test_other_ways_to_use_one_device(groups, model, pairs, tmp_path, options):
    trains_and_resumes(groups(1), model, pairs, tmp_path, 3e-5, mixed_precision="no", **options)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_gpu_compiles_the_kernel(groups, model, pairs, tmp_path, mode):
    if groups(1).device == "cpu":
        pytest.skip("CPUs have no kernel and no CUDA graphs")
    options = {"dynamo_backend": "inductor", "dynamo_mode": mode, "mixed_precision": "bf16"}
    ran = trains_and_resumes(groups(1), model, pairs, tmp_path, 0.03, use_fsdp=True, **options)
    assert ran["tuned"].get("varlen") or torch.cuda.get_device_capability() < (8, 0)


def _backends_seen_by_a_block(data, options):
    run, trainer = trainer_of(data, options)
    seen = [torch.backends.cuda.matmul.allow_tf32]
    block = trainer.build.base.model.norm
    block.register_forward_hook(lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled()))
    trainer.train_step(batches_of(run, trainer, 4), 100, lr=0.0)
    return seen


def test_no_tf32_unasked_and_no_cudnn_for_unequal_rows(groups, model, pairs):
    options = {"model": model, "device": groups(1).device, "dynamo_backend": "eager"}
    assert groups(1).run(_backends_seen_by_a_block, pairs, options) == [[False, False]]
