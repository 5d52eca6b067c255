"""Checkpoints: exact resumes, other shapes, and damage."""

import gc
import json
import operator
import resource
import shutil
import time
from pathlib import Path

import psutil
import pytest
import tiny
import torch
from processes import launcher, metrics, record, until
from pytest import approx
from safetensors.torch import load_file
from selection import sampled
from torch.distributed.fsdp import fully_shard
from training import _train, attempt, cut_back, sharding, train

import launcher as api
from launcher.checkpoint.manager import CheckpointManager
from launcher.checkpoint.stateful import ModelState, OptimizerState
from launcher.distributed.utils import init_distributed
from launcher.distributed.watchdog import Watchdog
from launcher.runs.checkpoints import Checkpoint, CheckpointStorage
from launcher.runs.folder import RunFolder
from launcher.train.trainer import Trainer

STEPS = {"max_steps": 6, "save_steps": 2, "save_total_limit": 0}  # an epoch is 3 steps


def weights(run):
    return load_file(next((run / "model").glob("*.safetensors")))


@pytest.mark.parametrize(
    "options",
    sampled(
        [
            *({"fsdp_version": v, "fsdp_state_dict_type": kind} for v in (1, 2) for kind in (1, 3)),
            {"fsdp_version": 1, "lora_rank": 2, "lora_dropout": 0.1},
            {
                "fsdp_version": 2,
                "lora_rank": 2,
                "lora_dropout": 0.1,
                "fsdp_activation_checkpointing": True,
            },
            {"fsdp_version": 1, "fsdp_use_orig_params": False},
            {"mixed_precision": "fp16", "fsdp_offload_params": True},
            {},
        ],
        {"fsdp_version": 1, "fsdp_state_dict_type": 1},
        {"fsdp_version": 2, "fsdp_state_dict_type": 3},
    ),
    ids=str,
)
def test_a_resumed_run_equals_the_unbroken_one(groups, dropout_model, pairs, tmp_path, options):
    options = {"model": dropout_model} | STEPS | options
    unbroken = train(groups(2), pairs, tmp_path / "whole", **options)
    resumed = cut_back(tmp_path / "whole", tmp_path / "resumed", 2)
    marked = metrics(resumed, "step_seconds")[:2]
    assert train(groups(2), pairs, resumed, resume=True, **options) == groups(2).repeated(
        unbroken, 1e-3
    )
    assert (
        metrics(resumed, "step") == [1, 2, 3, 4, 5, 6]
        and metrics(resumed, "step_seconds")[:2] == marked
    )
    rounding = 0 if groups(2).device == "cpu" else 1e-3
    torch.testing.assert_close(weights(resumed), weights(tmp_path / "whole"), rtol=0, atol=rounding)
    if "fsdp_state_dict_type" in options:
        files = list((resumed / "checkpoints/step-6/state").glob("*.distcp"))
        assert len(files) == (2 if options["fsdp_state_dict_type"] == 3 else 1)


@pytest.fixture(scope="module")
def saved(groups, model, pairs, tmp_path_factory):
    run = tmp_path_factory.mktemp("saved")
    train(groups(2), pairs, run, model=model, fsdp_sharding_strategy="FULL_SHARD", **STEPS)
    return run


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        pytest.param(1, {"use_fsdp": False}, marks=pytest.mark.full),
        (4, sharding("HYBRID_SHARD", 1)),
        pytest.param(
            4, sharding("SHARD_GRAD_OP", 1) | {"fsdp_state_dict_type": 1}, marks=pytest.mark.full
        ),
        pytest.param(4, sharding("NO_SHARD", 1), marks=pytest.mark.full),
        pytest.param(4, sharding("HYBRID_SHARD_ZERO2", 2), marks=pytest.mark.full),
    ],
    ids=str,
)
def test_resuming_in_another_shape_and_back(groups, pairs, saved, tmp_path, ranks, options):
    expected = approx(metrics(saved, "loss"), abs=1e-5)
    run = cut_back(saved, tmp_path / "other", 2)
    assert (
        train(groups(ranks), pairs, run, resume=True, batch_size=8 // ranks, **options) == expected
    )
    assert metrics(run, "tokens") == metrics(saved, "tokens")
    back = cut_back(run, tmp_path / "back", 4)
    assert (
        train(groups(2), pairs, back, resume=True, batch_size=4, **sharding("FULL_SHARD", 2))
        == expected
    )


def _shorten(path):
    path.write_bytes(path.read_bytes()[:-9])


def _flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("spoil", sampled([_shorten, _flip, lambda path: path.unlink()], _flip))
@pytest.mark.parametrize("name", ["state/__1_0.distcp", "manifest.json"])
def test_a_damaged_checkpoint_is_passed_over(groups, pairs, saved, tmp_path, name, spoil):
    run = cut_back(saved, tmp_path / "run", 4)
    spoil(run / "checkpoints/step-4" / name)
    assert train(groups(2), pairs, run, resume=True, shards=2) == groups(2).repeated(
        metrics(saved, "loss")
    )
    assert (run / "checkpoints/damaged-step-4").exists()


def test_what_a_resume_refuses(groups, pairs, saved, tmp_path):
    run, ranks = cut_back(saved, tmp_path / "run", 2), groups(2)
    other_data = tiny.write_pairs(tmp_path / "other.jsonl", 22)
    assert "other data" in str(attempt(ranks, other_data, run, resume=True))
    assert "another model" in str(
        attempt(ranks, pairs, run, resume=True, model=tiny.save(tmp_path / "model"))
    )
    assert "already at step 2" in str(attempt(ranks, pairs, run, resume=True, max_steps=1))
    manifest = run / "checkpoints/step-2/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    assert "format version 99" in str(attempt(ranks, pairs, run, resume=True))
    manifest.unlink()
    assert "every checkpoint is damaged" in str(attempt(ranks, pairs, run, resume=True))
    assert metrics(run) == metrics(saved)


@pytest.mark.full
def test_values_given_now_win_and_the_rest_are_kept(pairs, saved, tmp_path):
    run = cut_back(saved, tmp_path / "run", 4)
    moved = shutil.copy(pairs, tmp_path / "moved.jsonl")
    output = (
        launcher("train", moved, "--output_dir", run, "--resume", "--learning_rate", 3e-4)
        .ok()
        .output
    )
    assert "learning_rate: 0.003 -> 0.0003" in output
    assert metrics(run, "learning_rate")[4:] == approx(
        [rate / 10 for rate in metrics(saved, "learning_rate")[4:]]
    )
    assert record(run)["observed"]["fsdp_sharding_strategy"] == "FULL_SHARD"


def test_a_new_seed_orders_the_rows_from_the_next_epoch_on(groups, model, pairs, saved, tmp_path):
    """Resumed twice within the first epoch, which has 3 steps."""
    run, ranks = tmp_path / "run", groups(2)
    train(ranks, pairs, run, model=model, use_fsdp=True, max_steps=1, save_steps=1)
    for steps in (2, 6):
        train(ranks, pairs, run, resume=True, shards=2, seed=7, max_steps=steps)
    train(ranks, pairs, tmp_path / "7", model=model, use_fsdp=True, seed=7, max_steps=6)
    old, new = metrics(saved, "tokens"), metrics(tmp_path / "7", "tokens")
    assert old[:3] != new[:3] and old[3:] != new[3:]
    assert metrics(run, "tokens") == old[:3] + new[3:]


def _through_a_bare_store(folder, device):
    """A model and an optimizer that the trainer has never seen. One layer gets no gradient."""

    def build(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(2)))
        optimizer = torch.optim.Muon(fully_shard(model[0]).parameters())
        optimizer.add_param_group({"params": list(fully_shard(model[1]).parameters())})
        parts = {
            "net": ModelState(model, model.state_dict(), {}),
            "muon": OptimizerState(model, optimizer),
        }
        return (
            model,
            optimizer,
            CheckpointManager(
                CheckpointStorage(folder, Checkpoint), Watchdog(folder / "log", 60), parts
            ),
        )

    def step(model, optimizer):
        model[0](torch.ones(4, device=device)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return model[0].weight.full_tensor()

    init_distributed(api.resolve(), device)
    model, optimizer, store = build(0)
    step(model, optimizer)
    with store:
        store.save(1, {}, Path.mkdir)
    *others, store = build(1)
    store.restore(store.storage.at(1))
    same = torch.equal(step(model, optimizer), step(*others))
    return model[0].weight.to_local().shape, same


def _threads():
    gc.collect()
    return psutil.Process().num_threads()


def test_the_store_takes_any_stateful_things_and_leaves_no_thread(groups, tmp_path):
    device = groups(2).device
    for shape, same in groups(2).run(_through_a_bare_store, tmp_path / "first", device):
        assert shape == (2, 4) and same
    before = groups(2).run(_threads)
    groups(2).run(_through_a_bare_store, tmp_path / "second", device)
    until(lambda: all(map(operator.le, groups(2).run(_threads), before)), seconds=5)


def test_resume_starts_afresh_prunes_and_can_be_repeated(groups, model, pairs, tmp_path):
    options = {
        "model": model,
        "use_fsdp": True,
        "resume": True,
        "save_minutes": 1e-9,
        "save_total_limit": 2,
    }
    losses = train(groups(2), pairs, tmp_path, **options)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        "step-2",
        "step-3",
    ]
    assert train(groups(2), pairs, tmp_path, **options) == losses


def test_two_runs_cannot_write_to_one_folder(groups, model, pairs, tmp_path):
    with RunFolder(tmp_path).locked():
        assert "another run is writing" in str(attempt(groups(2), pairs, tmp_path, model=model))


def _with_a_full_disk(data, options):
    """Rank 1's writes really fail, past a size that logs stay under. Rank 0 knows a step later."""
    if torch.distributed.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))
    else:
        shutil.rmtree = lambda *_, **__: time.sleep(1.5)
    step = Trainer.train_step
    Trainer.train_step = lambda *arguments: (time.sleep(0.5), step(*arguments))[1]
    return str(_train(data, options, "train"))


@pytest.mark.full
def test_a_failed_write_stops_all_ranks_and_spares_earlier_checkpoints(
    groups, pairs, saved, tmp_path
):
    run = cut_back(saved, tmp_path / "run", 2)
    for message in groups(2).run(
        _with_a_full_disk, pairs, {"output_dir": run, "resume": True, "save_total_limit": 1}
    ):
        assert "File too large" in message
    groups(2).close()  # a failed run ends its processes
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-2"]
    assert train(groups(2), pairs, run, resume=True, shards=2) == groups(2).repeated(
        metrics(saved, "loss")
    )


def test_export_gives_the_runs_own_model(saved, tmp_path):
    launcher("export", saved / "checkpoints/step-6", tmp_path / "model").ok()
    torch.testing.assert_close(weights(tmp_path), weights(saved), rtol=0, atol=0)
    assert {path.name for path in (tmp_path / "model").iterdir()} == {
        p.name for p in (saved / "model").iterdir()
    }


def test_other_adapter_targets_are_refused(groups, model, pairs, tmp_path):
    train(
        groups(1),
        pairs,
        tmp_path,
        model=model,
        lora_rank=2,
        lora_target_modules="k_proj",
        save_at_end=True,
    )
    assert "trained layers" in str(
        attempt(groups(1), pairs, tmp_path, resume=True, lora_target_modules="v_proj")
    )
