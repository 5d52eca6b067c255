"""A Trainer script of a user's own. It takes a model and Trainer's flags, and a few switches."""

import shutil
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    EarlyStoppingCallback,
    HfArgumentParser,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)


@dataclass
class Own:
    model: str
    grow: bool = False
    evaluate_first: bool = False
    handler: bool = False
    wants_it_empty: bool = False
    cycle: bool = False
    stream: bool = False
    patience: int = 0
    backup: str | None = None


class OwnAdamW(torch.optim.AdamW):
    pass


class Cycling(Trainer):
    def create_optimizer(self, model=None):
        self.optimizer = OwnAdamW((model or self.model).parameters())

    def create_scheduler(self, num_training_steps, optimizer=None):
        self.lr_scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.01, 8)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows)


class Backup(TrainerCallback):
    def on_save(self, args, state, control, **_):
        if state.is_world_process_zero:
            name = f"checkpoint-{state.global_step}"
            shutil.copytree(Path(args.output_dir, name), Path(own.backup, name))


own, arguments = HfArgumentParser((Own, TrainingArguments)).parse_args_into_dataclasses()
set_seed(0)
tokens = [[(i * j + j * j) % 250 for j in range(16)] for i in range(40)]
rows = [{"input_ids": each, "labels": each} for each in tokens]
model = AutoModelForCausalLM.from_pretrained(own.model)
if own.grow:
    model.resize_token_embeddings(270, mean_resizing=False)
    saved = ["embed_tokens", "lm_head"]
    model = get_peft_model(model, LoraConfig(r=4, modules_to_save=saved, task_type="CAUSAL_LM"))
if own.handler:
    signal.signal(signal.SIGTERM, lambda *_: print("the script's own handler", flush=True))
callbacks = [EarlyStoppingCallback(own.patience)] * bool(own.patience) + [Backup()] * bool(
    own.backup
)
trainer = (Cycling if own.cycle else Trainer)(
    model,
    arguments,
    train_dataset=Stream() if own.stream else rows,
    eval_dataset=rows[:8],
    callbacks=callbacks,
)
if own.wants_it_empty and any(Path(arguments.output_dir).glob("*")):
    sys.exit("the folder is not empty")
if own.evaluate_first:
    trainer.evaluate()
trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
trainer.save_model()
