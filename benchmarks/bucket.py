"""How long training stands still for a checkpoint, on a disk and in a bucket that answers late."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks import materials
from benchmarks.s3_server import Bucket
from launcher.runs.folder import RunFolder
from launcher.storage.bucket import path_of

_DELAY_SECONDS = 0.05


def pause_of(scratch: Path, output_dir: str) -> float:
    words = ["train", scratch / "text.txt", "--model", scratch / "model", "--profile=full_shard"]
    words += ["--device=cpu", "--mixed_precision=no", "--max_length=64", "--batch_size=1"]
    words += ["--max_steps=3", "--save_steps=2", "--save_at_end=false", "--output_dir", output_dir]
    command = [sys.executable, "-m", "launcher", *map(str, words)]
    subprocess.run(command, check=True, capture_output=True)
    return (RunFolder(path_of(output_dir)).record().last_save or {})["pause_seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, bucket = parser.parse_args().rounds, Bucket()
    bucket.delay = _DELAY_SECONDS
    pauses: dict[str, list[float]] = {"a disk": [], "a bucket": []}
    with tempfile.TemporaryDirectory() as folder:
        materials.python_topics((scratch := Path(folder)) / "text.txt")
        sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 6}
        materials.random_llama("tiny", scratch / "model", **sizes)
        for number in range(rounds):
            pauses["a disk"].append(pause_of(scratch, str(scratch / str(number))))
            pauses["a bucket"].append(pause_of(scratch, bucket.url()))
    for place, found in pauses.items():
        print(f"{place}: {median(found):.3f} s ({min(found):.3f} to {max(found):.3f})")


if __name__ == "__main__":
    main()
