"""transformers' Trainer on FSDP2, for `against_trainer`. Run it with torchrun.

It trains on the same rows in the same steps as we do, and writes the same metrics.
"""

import argparse
import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

# Trainer would import it unasked, and pay time and memory that our side does not.
sys.modules["torchao"] = None

from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)


class ShardingTrainer(Trainer):
    """accelerate runs DDP on CPU ranks. This switch is all that differs from a user's script."""

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.args.use_cpu:
            plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args)
            self.accelerator.state.fsdp_plugin = plugin
            for state in (self.accelerator.state, PartialState()):
                state.distributed_type, state.device = DistributedType.FSDP, torch.device("cpu")
            self.is_fsdp_enabled = True


class Meter(TrainerCallback):
    def __init__(self, tokens_per_step: list[int]) -> None:
        self.tokens_per_step = tokens_per_step
        self.began = self.ended = time.perf_counter()

    def on_train_begin(self, args: Any, *_: Any, model: Any, **__: Any) -> None:
        held = sum(parameter.to_local().numel() for parameter in model.parameters())
        share = held / sum(parameter.numel() for parameter in model.parameters())
        assert abs(share - 1 / args.world_size) < 0.02, "Trainer is not sharding"
        self.began = time.perf_counter()

    def on_log(self, args: Any, state: Any, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" not in logs:
            return
        self.ended = time.perf_counter()
        peaks: list[Any] = [None] * args.world_size
        torch.distributed.all_gather_object(peaks, _peak_memory(args.use_cpu))
        row = {
            "step": state.global_step,
            "loss": logs["loss"],
            "tokens": self.tokens_per_step[state.global_step - 1],
            "step_seconds": self.ended - self.began,
            "peak_memory_bytes": max(peaks),
        }
        if state.is_world_process_zero:
            with Path(args.output_dir, "metrics.jsonl").open("a") as file:
                file.write(json.dumps(row) + "\n")
        self.began = time.perf_counter()

    def on_save(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.is_world_process_zero:
            pause = {"last_save": {"pause_seconds": time.perf_counter() - self.began}}
            Path(args.output_dir, "run.json").write_text(json.dumps(pause))
        self.began = time.perf_counter()


def _peak_memory(on_cpu: bool) -> int:
    if not on_cpu:
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def read_rows(path: Path, tokenizer: Any, length: int) -> list[dict[str, list[int]]]:
    lines = [line for line in path.read_text("utf-8").splitlines(keepends=True) if line.strip()]
    if path.suffix == ".txt":
        ids = tokenizer("".join(lines), verbose=False)["input_ids"]
        blocks = (ids[start : start + length] for start in range(0, len(ids) - length + 1, length))
        return [{"input_ids": block, "labels": block} for block in blocks]
    rows = []
    for pair in map(json.loads, lines):
        encoding = tokenizer(pair["question"] + pair["answer"], return_offsets_mapping=True)
        ids = [*encoding["input_ids"], tokenizer.eos_token_id]
        asked = sum(end <= len(pair["question"]) for _, end in encoding["offset_mapping"])
        rows.append({"input_ids": ids[:length], "labels": ([-100] * asked + ids[asked:])[:length]})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("data", "--model", "--output_dir", "--mixed_precision", "--dynamo_backend"):
        parser.add_argument(name)
    for name in ("--max_length", "--batch_size", "--max_steps", "--save_steps"):
        parser.add_argument(name, type=int, default=0)
    parser.add_argument("--fsdp_activation_checkpointing", type=bool)
    args, _ = parser.parse_known_args()
    arguments = TrainingArguments(
        args.output_dir,
        use_cpu=not torch.cuda.is_available(),
        fsdp=True,
        fsdp_config={"version": 2, "state_dict_type": "SHARDED_STATE_DICT"},
        bf16=args.mixed_precision == "bf16",
        fp16=args.mixed_precision == "fp16",
        torch_compile_backend=args.dynamo_backend,
        gradient_checkpointing=bool(args.fsdp_activation_checkpointing),
        optim="adamw_torch_fused",
        per_device_train_batch_size=args.batch_size,
        max_steps=args.max_steps,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="steps" if args.save_steps else "no",
        save_steps=args.save_steps or 1,
        disable_tqdm=True,
    )
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    rows = read_rows(Path(args.data), tokenizer, args.max_length)
    rows = [rows[index] for index in np.random.default_rng([42, 0]).permutation(len(rows))]
    size = args.batch_size * arguments.world_size
    steps = (rows[start : start + size] for start in range(0, len(rows), size))
    Path(args.output_dir).mkdir(exist_ok=True)
    ShardingTrainer(
        AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
        arguments,
        train_dataset=rows,
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        callbacks=[Meter([sum(len(row["input_ids"]) for row in step) for step in steps])],
    ).train()
    torch.distributed.destroy_process_group()
    time.sleep(0.1)


if __name__ == "__main__":
    main()
