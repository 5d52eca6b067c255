"""SIGKILL a run at random moments, damage its checkpoints, and check that nothing is lost.

Every trial resumes a run and kills it again. When a run reaches its end, its weights must equal the
unbroken run's, and the next trial starts a new one.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import materials
from launcher.runs.checkpoints import list_checkpoints
from launcher.runs.folder import RunFolder

STEPS = 60


def start(scratch: Path, run: RunFolder) -> psutil.Popen:
    words = [
        scratch / "text.txt",
        "--model",
        scratch / "model",
        "--output_dir",
        run.path,
        "--resume",
    ]
    words += ["--use_fsdp", "--num_processes", 2, "--max_length", 64, "--max_steps", STEPS]
    words += ["--save_steps", 2, "--learning_rate", 1e-3, "--save_dtype", "fp32"]
    with (scratch / "output.log").open("a") as log:
        command = [sys.executable, "-m", "launcher", "train", *map(str, words)]
        return psutil.Popen(command, stdout=log, stderr=log)


def kill_at_random(
    process: psutil.Popen, run: RunFolder, rng: random.Random, tally: Counter[str]
) -> None:
    """Once the ranks exist: while they load, or a random time into training."""
    while len(process.children()) < 2:
        time.sleep(0.01)
    if rng.random() < 0.85:
        last = run.latest_metrics()
        while run.latest_metrics() in (last, {}) and process.poll() is None:
            time.sleep(0.005)
    time.sleep(rng.uniform(0, 0.6))
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children()]
        victim = rng.choice(family)
        victim.kill()
        tally["launchers killed" if victim is process else "ranks killed"] += 1
        process.wait(timeout=20)
        deadline = time.monotonic() + 5
        while any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in family):
            assert time.monotonic() < deadline, "a process was left"
            time.sleep(0.05)
    process.wait()
    tally["kills in mid-save"] += any(run.checkpoints.glob(".partial-*"))


def damage_newest(run: RunFolder, rng: random.Random, tally: Counter[str]) -> None:
    """Only while an older sound one exists: with none, a resume rightly refuses."""
    checkpoints = list_checkpoints(run.checkpoints)
    if any(older.damage() is None for older in checkpoints[1:]) and rng.random() < 0.5:
        victim = rng.choice(
            sorted(path for path in checkpoints[0].path.rglob("*") if path.is_file())
        )
        if rng.random() < 0.5:
            victim.write_bytes(victim.read_bytes()[: victim.stat().st_size // 2])
            tally["files cut short"] += 1
        else:
            victim.unlink()
            tally["files deleted"] += 1


def outcome(run: RunFolder) -> tuple[bytes, list[tuple[int, float]]]:
    losses = [(row["step"], row["loss"]) for row in run.metrics()]
    return (run.model / "model.safetensors").read_bytes(), losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, tally = random.Random(args.seed), Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        materials.random_llama("tiny", scratch / "model", attention_dropout=0.1)
        materials.python_topics(scratch / "text.txt")
        unbroken = RunFolder(scratch / "unbroken")
        assert start(scratch, unbroken).wait() == 0

        def kills() -> int:
            return tally["launchers killed"] + tally["ranks killed"]

        while kills() < args.kills:
            run = RunFolder(Path(tempfile.mkdtemp(dir=scratch)))
            while kills() < args.kills and run.latest_metrics().get("step", 0) < STEPS:
                kill_at_random(start(scratch, run), run, rng, tally)
                damage_newest(run, rng, tally)
            assert start(scratch, run).wait() == 0, (scratch / "output.log").read_text()[-2000:]
            assert outcome(run) == outcome(unbroken), "a resumed run differs from the unbroken one"
            tally["runs that ended with the unbroken run's weights"] += 1
    print(*(f"{count:3} {name}" for name, count in sorted(tally.items())), sep="\n")


if __name__ == "__main__":
    main()
