"""What a save allocates, counted in bytes."""

import weakref
from collections import Counter
from pathlib import Path

import pytest
import tiny
import torch
from pytest import approx
from selection import sampled
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from training import batches_of, sharding, trainer_of

from launcher.checkpoint.manager import CheckpointManager
from launcher.checkpoint.stateful import OptimizerState
from launcher.distributed.watchdog import Watchdog
from launcher.runs.checkpoints import Checkpoint, CheckpointStorage

BLOCKS = 24


class Allocations(TorchDispatchMode):
    """The peak of new tensors. On CPU ranks, `to("cpu")` alone stands for a copy to the host."""

    def __init__(self):
        super().__init__()
        self.now, self.peak = Counter(), Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        given = {
            each.untyped_storage() for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)
        }
        result = func(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if (storage := tensor.untyped_storage()) not in given and not tensor.is_meta:
                place = (
                    "host"
                    if func is torch.ops.aten._to_copy.default and tensor.is_cpu
                    else "device"
                )
                self.now[place] += storage.nbytes()
                weakref.finalize(storage, self.now.subtract, {place: storage.nbytes()})
        self.peak |= self.now
        return result


def _allocated_by_a_save(data, options, folder):
    """As shares of the whole state: weights and two moments, in fp32."""
    run, trainer = trainer_of(data, options)
    trainer.train_step(batches_of(run, trainer, 4), 100, lr=0.0)
    parts = {"model": trainer.weights, "adam": OptimizerState(trainer.model, trainer.optimizer)}
    store = CheckpointManager(
        CheckpointStorage(folder, Checkpoint), Watchdog(folder / "log", 60), parts
    )
    with store, Allocations() as counted:
        store.save(1, {}, Path.mkdir)
    observed = trainer.accelerator.verdicts[-1].observed
    return observed.parameter_share, *(
        counted.peak[place] / (12 * observed.parameters) for place in ("host", "device")
    )


@pytest.fixture(scope="module")
def many_blocks(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("many"), num_hidden_layers=BLOCKS)


@pytest.mark.parametrize(
    ("options", "share", "copied"),
    sampled(
        [
            *((sharding("HYBRID_SHARD", version), 0.5, [0.5, 0.5, 0, 0]) for version in (1, 2)),
            *((sharding("NO_SHARD", version), 1, [1, 0]) for version in (1, 2)),
            (sharding("FULL_SHARD", 1), 0.5, [0.5, 0.5]),
            ({}, 1, [1, 0]),
        ],
        (sharding("HYBRID_SHARD", 1), 0.5, [0.5, 0.5, 0, 0]),
    ),
    ids=str,
)
def test_no_copy_on_the_device_or_on_an_idle_replica(
    groups, many_blocks, pairs, tmp_path, options, share, copied
):
    ranks = groups(len(copied))
    options = options | {
        "model": many_blocks,
        "device": ranks.device,
        "batch_size": 1,
        "max_length": 32,
    }
    shares, host, device = zip(
        *ranks.run(_allocated_by_a_save, pairs, options, tmp_path), strict=True
    )
    assert shares == approx([share] * ranks.size, abs=0.02)
    assert host == approx(copied, abs=0.005)
    assert max(device) < (2 / BLOCKS if options.get("fsdp_version") == 1 else 0.001), (
        "FSDP1 gathers a unit at a time"
    )
