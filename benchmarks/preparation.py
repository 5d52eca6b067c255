"""Preparing data: against TRL's SFTTrainer, on long chats, and on one huge row."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

from launcher.process import usable_cores
from launcher.terminal import print_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRL = """
import sys, datasets, trl
data, model, scratch, processes = sys.argv[1:]
rows = datasets.load_dataset("json", data_files=data, split="train", cache_dir=scratch)
config = trl.SFTConfig(scratch, dataset_num_proc=int(processes), use_cpu=True, bf16=False)
trl.SFTTrainer(model, config, train_dataset=rows)
"""
# Without the imports and the model, which would hide how the time grows.
ONE_ROW = """
import sys, time
from launcher.cli import main
from launcher.data import dataset
load = dataset.load_data
def timed(*arguments):
    began, loaded = time.perf_counter(), load(*arguments)
    print(time.perf_counter() - began, file=open(sys.argv[1], "w"))
    return loaded
dataset.load_data = timed
sys.exit(main(sys.argv[2:]))
"""
PARAGRAPHS = [part for part in "\n".join(topics.values()).split("\n\n") if len(part) > 80]


def chat(rng: random.Random, exchanges: int) -> dict[str, Any]:
    roles = ["user", "assistant"] * exchanges
    return {"messages": [{"role": role, "content": rng.choice(PARAGRAPHS)} for role in roles]}


def written(path: Path, rows: Iterable[Any], size: float = float("inf")) -> Path:
    with path.open("w") as file:
        for row in rows:
            if file.write(json.dumps(row) + "\n") and file.tell() >= size:
                break
    return path


def measured(*words: object) -> tuple[float, float]:
    """Seconds, and the peak resident MiB of the largest process."""
    began, command = time.perf_counter(), [sys.executable, *map(str, words)]
    with tempfile.TemporaryFile("w+") as log:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log).pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read()[-3000:])
    return time.perf_counter() - began, usage.ru_maxrss / 2**10


def dry_run(data: Path, *more: object) -> list[object]:
    cache = tempfile.mkdtemp(dir=data.parent)
    return ["train", data, "--model", MODEL, "--dry_run", "--cache_dir", cache, *more]


def seconds_for_one_chat(scratch: Path, exchanges: int) -> float:
    data = written(scratch / "long.jsonl", [chat(random.Random(0), exchanges)])
    measured("-c", ONE_ROW, scratch / "seconds", *dry_run(data, "--max_length", 8192))
    return float((scratch / "seconds").read_text())


def one_round(scratch: Path, megabytes: float) -> dict[str, float]:
    rng = random.Random(0)
    chats = written(
        scratch / "chats.jsonl", iter(lambda: chat(rng, rng.randint(1, 4)), None), megabytes * 1e6
    )
    text = "\n\n".join(rng.choices(PARAGRAPHS, k=200_000))[:20_000_000]
    ours = measured("-m", "launcher", *dry_run(chats))[0]
    theirs = measured("-c", TRL, chats, MODEL, tempfile.mkdtemp(dir=scratch), usable_cores())[0]
    short, long = (seconds_for_one_chat(scratch, exchanges) for exchanges in (1_600, 16_000))
    huge = written(scratch / "huge.jsonl", [{"text": text}])
    return {
        "chats, our seconds": ours,
        "chats, SFTTrainer's seconds": theirs,
        "chats, ratio": ours / theirs,
        "1,600 exchanges, seconds": short,
        "16,000 exchanges, seconds": long,
        "ten times the turns, ratio": long / short,
        "a 20 MB row, peak MiB": measured("-m", "launcher", *dry_run(huge))[1],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=50, help="of chat")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rounds = [one_round(Path(folder), args.megabytes) for _ in range(args.rounds)]
    columns = {name: [each[name] for each in rounds] for name in rounds[0]}
    rows = [
        (name, *(f"{f(each):,.2f}" for f in (median, min, max))) for name, each in columns.items()
    ]
    print_table(("measure", "median", "least", "most"), rows)


if __name__ == "__main__":
    main()
