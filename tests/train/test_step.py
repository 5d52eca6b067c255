"""One optimizer step: when the host waits, and what becomes of a gradient that is not finite."""

import math
import warnings
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from pytest import approx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from training import batches_of, trainer_of

from launcher.data.loader import MicroBatch
from launcher.train.run import train_steps

WAYS = {
    "fused": {"use_fsdp": True},
    "fsdp1": {"fsdp_version": 1},
    "unsharded": {},
    "untuned": {"use_fsdp": True, "tuned": False},
    "muon": {"use_fsdp": True, "optim": "muon"},
    "8-bit": {"use_fsdp": True, "optim": "adamw_8bit"},
    "offload": {"use_fsdp": True, "fsdp_offload_params": True},
    "fp16": {"use_fsdp": True, "mixed_precision": "fp16"},
    "fsdp1-fp16": {"fsdp_version": 1, "mixed_precision": "fp16"},
}


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def share_of(trainer):
    return trainer.accelerator.verdicts[-1].observed.parameter_share


def _spoiled_step(data, options, value):
    """Whether a sound step changes the state, and whether one with a spoiled gradient does."""
    run, trainer = trainer_of(data, options)
    batches, accumulate = batches_of(run, trainer, 4), trainer.forward_backward

    def state():
        tensors = tree_leaves([*trainer.model.parameters(), *trainer.optimizer.state.values()])
        return [local(each).detach().cpu().clone() for each in tensors]

    def spoiling(*arguments):
        loss = accumulate(*arguments)
        gradients = (local(p.grad) for p in trainer.model.parameters() if p.grad is not None)
        if dist.get_rank() == 1:
            next(each for each in gradients if each.numel()).view(-1)[0] = value
        return loss

    def changes():
        before, result = state(), trainer.train_step(batches, 100, lr=0.1)
        return not all(map(torch.equal, before, state())), result.is_skipped

    while trainer.train_step(
        batches, 100, lr=0.0
    ).is_skipped:  # until fp16's loss scale has settled
        pass
    with patch.object(trainer, "forward_backward", spoiling):
        spoiled = changes()
    return share_of(trainer), spoiled, changes()


@pytest.mark.parametrize("way", WAYS)
def test_a_gradient_that_is_not_finite_on_one_rank_changes_nothing_on_any(
    groups, model, pairs, way
):
    options = {"model": model, "device": groups(2).device, **WAYS[way]}
    value = math.inf if "fp16" in way else math.nan
    for share, spoiled, sound in groups(2).run(_spoiled_step, pairs, options, value):
        assert share == approx(1 if way == "unsharded" else 0.5, abs=0.02)
        assert (spoiled, sound) == ((False, True), (True, False))


def _flops_of_a_step(data, options):
    run, trainer = trainer_of(data, options)
    with patch("launcher.train.run.total_peak_flops", return_value=1.0):
        ((metrics, _),) = train_steps(run, trainer, trainer.data_loader(run.data))
    return metrics["mfu"] * metrics["step_seconds"]


def test_mfu_counts_the_whole_model_under_tensor_parallelism(groups, model, pairs):
    options = {"model": model, "device": groups(2).device, "use_fsdp": True, "max_steps": 1}
    options["global_batch_size"] = 4
    whole, split = (
        groups(2).run(_flops_of_a_step, pairs, options | {"parallelism_config_tp_size": size})
        for size in (1, 2)
    )
    assert split == approx(whole)


class HostCollectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        self.count += str(func).startswith("c10d.") and tree_leaves(args)[0].is_cpu
        return func(*args, **(kwargs or {}))


def _events_of_two_steps(data, options):
    """In order: each micro-batch that is sent to the GPU, and each wait of the host."""
    run, trainer = trainer_of(data, options)
    steps = train_steps(run, trainer, trainer.data_loader(run.data))
    for _ in range(3):  # in which the ranks also compare the order of their units
        next(steps)
    events, to, synchronize = [], MicroBatch.to, torch.cuda.Event.synchronize

    def sending(batch, device):
        events.extend(["sent"] if batch.targets.is_cpu else [])
        return to(batch, device)

    def waiting(event):  # torch's debug mode does not report this kind
        events.append("wait")
        torch.cuda.set_sync_debug_mode("default")
        synchronize(event)
        torch.cuda.set_sync_debug_mode("warn")

    with (
        patch.object(MicroBatch, "to", sending),
        patch.object(torch.cuda.Event, "synchronize", waiting),
        warnings.catch_warnings(record=True) as caught,
        torch.compiler.set_stance("force_eager"),  # nothing compiles under a dispatch mode
        HostCollectives() as on_the_host,
    ):
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            next(steps), next(steps)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    others = [f"{w.filename}:{w.lineno}" for w in caught if "called a synchro" in str(w.message)]
    return share_of(trainer), events, others, on_the_host.count


@pytest.mark.parametrize("way", ["fused", "fsdp1", "unsharded", "muon", "8-bit", "fp16"])
def test_the_host_waits_once_a_step_with_the_next_batch_on_its_way(groups, model, pairs, way):
    if groups(2).device == "cpu":
        pytest.skip("CPU ranks have no device to wait for")
    options = {"model": model, "device": "cuda", "mixed_precision": "bf16", **WAYS[way]}
    options |= {"batch_size": 2, "max_steps": 5}
    if way == "fsdp1":  # that setting asks for the host to wait at each unit
        options["fsdp_limit_all_gathers"] = False
    for share, *seen in groups(2).run(_events_of_two_steps, pairs, options):
        assert share == approx(1 if way == "unsharded" else 0.5, abs=0.02)
        assert seen == [["sent", "wait", "wait"], [], 0]  # step 5's batch precedes step 4's wait
