"""TRL's SFTTrainer with an adapter: train, then resume from the middle in a second trainer."""

import json
import sys
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

model, out, *versions = sys.argv[1:]
rows = Dataset.from_dict(
    {"text": [f"row number {index} " * (index % 3 + 1) for index in range(32)]}
)


def run(folder, version, resume=None):
    config = SFTConfig(
        folder,
        max_steps=4,
        save_steps=2,
        logging_steps=1,
        learning_rate=0.01,
        per_device_train_batch_size=2,
        fsdp_config={"version": int(version)},
    )
    trainer = SFTTrainer(
        model, config, train_dataset=rows, peft_config=LoraConfig(r=4, task_type="CAUSAL_LM")
    )
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()
    if trainer.is_world_process_zero():
        losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
        observed = trainer.accelerator.verdicts[-1].observed.to_json()
        Path(folder, "result.json").write_text(json.dumps({"losses": losses} | observed))


for version in versions:
    run(f"{out}/whole-{version}", version)
    run(f"{out}/resumed-{version}", version, resume=f"{out}/whole-{version}/checkpoint-2")
