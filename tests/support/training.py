"""The built-in trainer on a running group of ranks, and one plain process to compare it with."""

import json
import shutil
from collections import defaultdict
from functools import cache

import numpy as np
import torch
import transformers
from processes import metrics, record
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, AutoTokenizer

from launcher.cli.train import parse, read_job
from launcher.data.blend import Step
from launcher.data.sampler import Mixture, Position, Sampler
from launcher.diagnostics import LauncherError
from launcher.distributed.device import place_request, with_this_machines_gpus
from launcher.model.build import build_model
from launcher.parallel.accelerator import ShardingAccelerator
from launcher.train.run import run_on_this_rank
from launcher.train.setup import prepare_run
from launcher.train.trainer import Trainer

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


def prepared(data, options, task="train"):
    request, recipe = read_job(
        parse([*map(str, data if isinstance(data, list) else [data]), *flags(**options)], task),
        task,
    )
    return prepare_run(task, place_request(with_this_machines_gpus(request)), recipe)


def trainer_of(data, options):
    run = prepared(data, options)
    accelerator = ShardingAccelerator(run.placement)
    return run, Trainer(build_model(run.spec, run.weights), accelerator)


def batches_of(run, trainer, rows):
    step = Step(run.data.train, [np.arange(rows)], np.zeros(rows, int))
    return trainer.data_loader(run.data).batch_of(step).micro_batches


def _train(data, options, task):
    try:
        return run_on_this_rank(prepared(data, options, task))
    except LauncherError as refusal:
        return refusal


def attempt(ranks, data, out, task="train", **options):
    """The exit status, or the error that was raised."""
    defaults = {"device": ranks.device, "learning_rate": 3e-3, "save_at_end": False}
    return ranks.run(_train, data, defaults | options | {"output_dir": out}, task)[0]


def train(ranks, data, out, *, shards=None, **options):
    """The losses of a run that is first shown to be as sharded as the test asked for."""
    assert attempt(ranks, data, out, **options) == 0
    assert_sharded(out, shards or _shards_asked_for(options, ranks.size))
    return metrics(out, "loss")


def assert_sharded(out, shards):
    assert abs(record(out)["observed"]["parameter_share"] - 1 / shards) < 0.03


def _shards_asked_for(options, ranks):
    """A resumed run that keeps its saved strategy must give `shards` itself."""
    asks = any(key.startswith("fsdp_") or key == "profile" for key in options)
    if not options.get("use_fsdp", asks) or options.get("fsdp_sharding_strategy") == "NO_SHARD":
        return 1
    return options.get("fsdp_shard_group_size") or ranks


def encode_pairs(model, path):
    tokenizer = AutoTokenizer.from_pretrained(model)
    for line in path.read_text().splitlines():
        prompt, completion = (tokenizer.encode(part) for part in json.loads(line).values())
        completion.append(tokenizer.eos_token_id)
        yield torch.tensor([prompt + completion]), torch.tensor([[-100] * len(prompt) + completion])


def summed_loss(model, ids, labels):
    logits = model(input_ids=ids).logits[0, :-1]
    return torch.nn.functional.cross_entropy(logits, labels[0, 1:], reduction="sum")


def plain_training(folder, pairs, global_batch, rates, weight_decay=0.0):
    return _plain_training(folder, pairs, global_batch, tuple(rates), weight_decay)


@cache
def _plain_training(folder, pairs, global_batch, rates, weight_decay):
    """Plain PyTorch, row by row. Returns the losses, the gradient norms and the model."""
    model, rows = AutoModelForCausalLM.from_pretrained(folder), list(encode_pairs(folder, pairs))
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    groups = [{"params": matrices, "weight_decay": weight_decay}, {"params": vectors}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.0)
    losses, norms = [], []
    steps = Sampler(Mixture((len(rows),)), global_batch, seed=42).steps_from(Position())
    for rate, (items, _) in zip(rates, steps, strict=False):
        chosen = np.concatenate(items)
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


def _is_bulk(tensor):
    """A step's loss and requests travel in float64."""
    return tensor.numel() > 4 and tensor.dtype is not torch.float64


class Collectives(TorchDispatchMode):
    """Counts collectives that carry more than a few numbers."""

    def __init__(self):
        super().__init__()
        self.order, self.dtypes = [], defaultdict(set)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor and kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        name = str(func)
        for kind in ("allgather", "reduce_scatter", "allreduce"):
            if name.startswith("c10d.") and kind in name and _is_bulk(tree_leaves(args)[0]):
                self.order.append(kind)
                self.dtypes[kind].add(tree_leaves(args)[0].dtype)
        return func(*args, **(kwargs or {}))


def cut_back(run, target, step):
    """A copy of `run` as if it had died before its next checkpoint after `step`."""
    shutil.copytree(run, target, ignore=shutil.ignore_patterns("model"))
    for checkpoint in (target / "checkpoints").iterdir():
        if int(checkpoint.name[5:]) > step:
            shutil.rmtree(checkpoint)
    return target


def load(folder, **options):
    """By the class that its config names."""
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    model, said = getattr(transformers, name).from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not (said["missing_keys"] or said["mismatched_keys"]), said
    return model


def mean_loss(model, folder, pairs):
    rows = list(encode_pairs(folder, pairs))
    with torch.no_grad():
        return (
            sum(summed_loss(model, *row) for row in rows) / sum((row[1] >= 0).sum() for row in rows)
        ).item()
