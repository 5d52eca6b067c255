"""The evaluation loss that each way of saving memory ends with, beside that of its full form."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import materials
from launcher.runs.folder import RunFolder

_BF16, _LORA = "--mixed_precision=bf16", "--lora_rank=16"
VARIANTS = {  # its flags, and what it is held against
    "AdamW": ("", None),
    "8-bit AdamW": ("--optim=adamw_8bit", "AdamW"),
    "bf16 weights": (f"--param_dtype=bf16 {_BF16}", "AdamW"),
    "LoRA": (_LORA, None),
    "QLoRA": (f"{_LORA} --load_in_4bit", "LoRA"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--pairs", type=Path, help="a .jsonl file with question and answer")
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        pairs = args.pairs or materials.python_paragraphs(Path(scratch, "pairs.jsonl"))
        command = [sys.executable, "-m", "launcher", "train", str(pairs), f"--model={args.model}"]
        command += ["--prompt_column=question", "--completion_column=answer", "--use_fsdp"]
        command += [f"--max_steps={args.steps}", "--batch_size=1", "--max_length=256"]
        command += ["--eval_fraction=0.025", "--eval_on_start", "--save_at_end=false"]
        losses: dict[str, float] = {}
        for name, (flags, peer) in VARIANTS.items():
            run = RunFolder(Path(scratch, name))
            words = [*command, *flags.split(), f"--output_dir={run.path}"]
            if (done := subprocess.run(words, capture_output=True, text=True)).returncode:
                sys.exit(f"{name} failed:\n{done.stderr[-3000:]}")
            first = run.record().eval_on_start["eval_loss"]
            losses[name] = last = run.latest_metrics()["eval_loss"]
            change = f", {last / losses[peer] - 1:+.2%} of {peer}'s" if peer else ""
            print(f"{name}: from {first:.4f} to {last:.4f}{change}", flush=True)


if __name__ == "__main__":
    main()
