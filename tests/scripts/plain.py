"""A Trainer script of a user's own. It takes a model and Trainer's flags, and a few switches."""

import signal
import sys
from dataclasses import dataclass
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    HfArgumentParser,
    Trainer,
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
trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:8])
if own.wants_it_empty and any(Path(arguments.output_dir).glob("*")):
    sys.exit("the folder is not empty")
if own.evaluate_first:
    trainer.evaluate()
trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
trainer.save_model()
