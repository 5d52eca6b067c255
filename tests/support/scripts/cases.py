"""Run under `launcher run`: each case is a small script, given its own settings and a clean slate."""

import gc
import json
import os
import shlex
import sys
import traceback
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin, ParallelismConfig, PartialState  # noqa: F401
from torch.distributed import fsdp  # noqa: F401
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments

import launcher  # noqa: F401
from launcher.cli.run import parse_run
from launcher.diagnostics import LauncherError
from launcher.launch.request import gather_request
from launcher.scripts import runner

gc.freeze()  # each Trainer collects garbage, and would walk all that was imported
cases_file, model_folder, out = sys.argv[1:]
ROWS = [
    {"input_ids": [(i * j) % 250 for j in range(16)], "labels": [(i * j) % 250 for j in range(16)]}
    for i in range(32)
]


@dataclass
class OwnArguments(TrainingArguments):
    fsdp: str = "shard_grad_op"


def model():
    return AutoModelForCausalLM.from_pretrained(model_folder)


def arguments(cls=TrainingArguments, **options):
    return cls(
        output_dir=f"{out}/{name}",
        max_steps=2,
        per_device_train_batch_size=2,
        logging_steps=1,
        **options,
    )


def parsed(flags):
    words = ["--output_dir", f"{out}/{name}", "--max_steps", "2", *shlex.split(flags)]
    return HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(words)[0]


def train(args):
    trainer = Trainer(model(), args, train_dataset=ROWS)
    trainer.train()
    trainer.save_model()
    norms = [row["grad_norm"] for row in trainer.state.log_history if "grad_norm" in row]
    return describe(trainer.accelerator) | {
        "norms": norms,
        "twice": trainer.model.is_gradient_checkpointing,
    }


def prepare(accelerator, net=None):
    net = net or model()
    accelerator.prepare(net)
    return describe(accelerator)


def forward(accelerator):
    accelerator.prepare(model())(torch.arange(16, device=accelerator.device)[None])
    return describe(accelerator)


def with_a_frozen_block():
    net = model()
    net.model.layers[0].requires_grad_(False)
    return net


def plain_model():
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))


def describe(accelerator):
    plugin, observed = (
        getattr(accelerator.state, "fsdp_plugin", None),
        accelerator.verdicts[-1].observed,
    )
    strategy = plugin and (
        plugin.sharding_strategy.name if plugin.fsdp_version == 1 else plugin.reshard_after_forward
    )
    facts = {"plugin": strategy, "accumulation": accelerator.gradient_accumulation_steps}
    facts["buffer_dtype"] = str(
        getattr(plugin and plugin.mixed_precision_policy, "buffer_dtype", None)
    )
    return observed.to_json() | facts | {"settings": accelerator.placement.requested.to_json()}


DEVICE, results = runner.current.placement().device, {}
for name, (flags, code) in json.loads(Path(cases_file).read_text()).items():
    args = parse_run([*shlex.split(flags), "--device", DEVICE, "x.py"])
    runner.current.request = replace(
        gather_request(args.profile, [args.settings_layer()]), gpus=runner.current.request.gpus
    )
    runner.current.layers.clear()
    runner.current.plugin_objects = {}
    try:
        results[name] = eval(code)
    except LauncherError as refusal:
        results[name] = {"refused": str(refusal), "status": refusal.exit_status}
    except Exception:
        results[name] = {"crashed": traceback.format_exc()}
if os.environ["RANK"] == "0":
    Path(out, "results.json").write_text(json.dumps(results))
