"""A plain Trainer script. It imports nothing of fsdp-launcher.

    launcher run --profile full_shard examples/trainer_script.py \
        --model_name_or_path HuggingFaceTB/SmolLM2-135M --train_file data.txt \
        --output_dir runs/script --max_steps 3 --fsdp "shard_grad_op auto_wrap"
"""

from dataclasses import dataclass
from pathlib import Path

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    default_data_collator,
)


@dataclass
class Inputs:
    model_name_or_path: str
    train_file: str
    block_size: int = 32


def main() -> None:
    inputs, arguments = HfArgumentParser((Inputs, TrainingArguments)).parse_args_into_dataclasses()
    tokenizer = AutoTokenizer.from_pretrained(inputs.model_name_or_path)
    model = AutoModelForCausalLM.from_pretrained(inputs.model_name_or_path, dtype="float32")

    tokens, size = tokenizer.encode(Path(inputs.train_file).read_text("utf-8")), inputs.block_size
    blocks = [tokens[start : start + size] for start in range(0, len(tokens) - size + 1, size)]
    rows = [{"input_ids": block, "labels": block} for block in blocks]

    trainer = Trainer(
        model,
        arguments,
        train_dataset=rows,
        processing_class=tokenizer,
        data_collator=default_data_collator,
    )
    trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
    trainer.save_model()


if __name__ == "__main__":
    main()
