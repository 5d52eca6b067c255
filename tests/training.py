"""The built-in trainer on a running group of ranks, and one plain process to compare it with."""

import json

import torch
from processes import metrics, record
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, AutoTokenizer

from launcher.cli.train import parse, read_job
from launcher.data.steps import DataOrder, Position
from launcher.diagnostics import LauncherError
from launcher.fsdp.accelerator import ShardingAccelerator
from launcher.fsdp.hardware import place_request, with_this_machines_gpus
from launcher.model.build import load_learner
from launcher.train.preparation import prepare_job
from launcher.train.run import run_job

STRATEGIES = ["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2"]


def flags(**options):
    return [f"--{key}={value}" for key, value in options.items() if value is not None]


def sharding(strategy, version):
    group = 2 if "HYBRID" in strategy else None
    return {
        "fsdp_sharding_strategy": strategy,
        "fsdp_version": version,
        "fsdp_shard_group_size": group,
    }


def job_of(data, options, task="train"):
    request, recipe = read_job(parse([str(data), *flags(**options)], task), task)
    return prepare_job(task, place_request(with_this_machines_gpus(request)), recipe)


def learner_of(data, options):
    job = job_of(data, options)
    return job, load_learner(job, ShardingAccelerator(job.placement))


def _train(data, options, task):
    try:
        return run_job(job_of(data, options, task))
    except LauncherError as refusal:
        return refusal


def attempt(ranks, data, out, task="train", **options):
    """The exit status, or the error that was raised."""
    defaults = {"device": ranks.device, "learning_rate": 3e-3, "save_at_end": False}
    return ranks.run(_train, data, defaults | options | {"output_dir": out}, task)[0]


def train(ranks, data, out, **options):
    """The losses of a run that is first shown to be as sharded as its strategy says."""
    assert attempt(ranks, data, out, **options) == 0
    strategy = record(out)["settings"]["fsdp_sharding_strategy"]["value"]
    shards = 1 if strategy == "NO_SHARD" else 2 if "HYBRID" in strategy else ranks.size
    assert abs(record(out)["observed"]["parameter_share"] - 1 / shards) < 0.03
    return metrics(out, "loss")


def encode_pairs(model, path):
    tokenizer = AutoTokenizer.from_pretrained(model)
    for line in path.read_text().splitlines():
        prompt, completion = (tokenizer.encode(part) for part in json.loads(line).values())
        completion.append(tokenizer.eos_token_id)
        yield torch.tensor([prompt + completion]), torch.tensor([[-100] * len(prompt) + completion])


def summed_loss(model, ids, labels):
    logits = model(ids).logits[0, :-1]
    return torch.nn.functional.cross_entropy(logits, labels[0, 1:], reduction="sum")


def plain_training(folder, pairs, global_batch, rates, weight_decay=0.0):
    """Plain PyTorch, row by row. Returns the losses, the gradient norms and the model."""
    model, rows = AutoModelForCausalLM.from_pretrained(folder), list(encode_pairs(folder, pairs))
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    groups = [{"params": matrices, "weight_decay": weight_decay}, {"params": vectors}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.0)
    losses, norms = [], []
    steps = DataOrder(len(rows), global_batch, seed=42).steps_from(Position())
    for rate, (chosen, _) in zip(rates, steps, strict=False):
        labels = sum((rows[row][1] >= 0).sum() for row in chosen)
        loss = sum(summed_loss(model, *rows[row]) for row in chosen) / labels
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        losses.append(loss.item())
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms, model


class Collectives(TorchDispatchMode):
    """Counts collectives that carry more than a few numbers."""

    def __init__(self):
        super().__init__()
        self.order = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor and kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        name = str(func)
        for kind in ("allgather", "reduce_scatter", "allreduce"):
            if name.startswith("c10d.") and kind in name and tree_leaves(args)[0].numel() > 4:
                self.order.append(kind)
        return func(*args, **(kwargs or {}))
