"""Break runs at random moments on a disk and in a bucket, and check that nothing is lost.

Each run is started with `--resume` until it has met its share of the faults, and then finishes.
Its weights must be the unbroken run's, and no process may be left after any start.
"""

import argparse
import os
import random
import signal
import tempfile
from collections import Counter
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from benchmarks import bucket_faults, materials
from benchmarks.bucket_faults import BucketTrial
from benchmarks.fault_trial import STEPS, ScriptTrial, Trial
from benchmarks.s3_server import Bucket
from launcher.runs.folder import RunFolder
from launcher.storage.bucket import path_of

ROUNDING = 1e-3  # of the whole update, where the ranks' sums were made in another order


def sigkill(trial: Trial) -> None:
    trial.start()
    trial.wait_for_a_moment()
    trial.rng.choice(trial.family).kill()
    trial.ends_with(1, -signal.SIGKILL)


def sigterm(trial: Trial) -> None:
    trial.start()
    trial.wait_for_a_moment(in_training=True)
    trial.rng.choice(trial.family).terminate()
    trial.stops_and_saves(signal.SIGTERM)


def ctrl_c_behind_a_dead_pipe(trial: Trial) -> None:
    os.mkfifo(pipe := trial.scratch / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    trial.start(output=pipe)
    trial.wait_for_a_moment(in_training=True)
    os.close(reader), pipe.unlink()
    os.killpg(trial.family[0].pid, signal.SIGINT)
    trial.stops_and_saves(signal.SIGINT)


def frozen_rank(trial: Trial) -> None:
    """Half the time the user loses patience, and kills the launcher."""
    trial.start()
    trial.wait_for_a_moment(in_training=True)
    trial.rng.choice(trial.family[1:]).suspend()
    if is_killed := trial.rng.random() < 0.5:
        trial.family[0].kill()
    trial.ends_with(-signal.SIGKILL if is_killed else 1)
    trial.require(is_killed or "rank-hung" in trial.log.read_text(), "the hang is named")


def full_disk(trial: Trial) -> None:
    """By a limit on files' size, which needs no root. It strikes the record, a log or a save."""
    trial.start(largest_file=trial.rng.choice([4_000, 30_000, 100_000]))
    trial.wait_for_its_ranks()
    trial.ends_with(1)
    said = trial.log.read_text()
    trial.require("File too large" in said, "the cause is told")
    trial.require("Traceback" not in said or isinstance(trial, ScriptTrial), "with no traceback")


def damaged_file(trial: Trial) -> None:
    """With no older sound checkpoint a resume rightly refuses, so first there must be one."""
    while sum(each.damage() is None for each in trial.checkpoints()) < 2:
        sigterm(trial)
    newest = trial.checkpoints()[0].path
    victim = trial.rng.choice([*sorted(filter(Path.is_file, newest.rglob("*"))), None])
    if victim is None:
        with trial.run.metrics_path.open("a") as file:
            file.write('\n{"step": 9, "lo')
    elif (way := trial.rng.choice(["deleted", "cut", "flipped"])) == "deleted":
        victim.unlink()
    else:
        content = bytearray(victim.read_bytes())
        content[middle := len(content) // 2] ^= 1
        victim.write_bytes(content[:middle] if way == "cut" else content)


def change_of_rank_count(trial: Trial) -> None:
    trial.ranks = trial.rng.choice([count for count in (1, 2, 3) if count != trial.ranks])
    trial.has_changed_ranks = True
    sigterm(trial)


FAULTS = [sigkill, sigterm, ctrl_c_behind_a_dead_pipe, frozen_rank, full_disk, damaged_file]


def finish(trial: Trial) -> tuple[dict[str, Any], list[float]]:
    trial.start()
    trial.wait_for_its_ranks()
    trial.ends_with(0)
    rows, observed = trial.run.metrics(), trial.run.record().observed
    trial.require(abs(observed["parameter_share"] * trial.ranks - 1) < 0.1, "it is sharded")
    trial.require([row["step"] for row in rows] == [*range(1, STEPS + 1)], "each step is there")
    return load_file(trial.saved_weights), [row["loss"] for row in rows]


def distance(ours: dict[str, Any], theirs: dict[str, Any]) -> float:
    return sum((ours[key].double() - theirs[key]).square().sum().item() for key in theirs) ** 0.5


def compare(trial: Trial, weights: dict[str, Any], losses: list[float]) -> float:
    """With the unbroken run. Returns the distance, as a share of its update."""
    our_weights, our_losses = finish(trial)
    update = distance(weights, load_file(trial.scratch / "model/model.safetensors"))
    error, allowed = distance(our_weights, weights) / update, ROUNDING * trial.has_changed_ranks
    trial.require(error <= allowed, f"it has the unbroken run's weights, and not {error:.1e} off")
    worst = max(abs(a - b) for a, b in zip(our_losses, losses, strict=True))
    trial.require(worst <= allowed, "it has the unbroken run's losses")
    return error


def break_a_script(scratch: Path, faults: int, rng: random.Random) -> float:
    """With each kind in turn, since a script's ranks are slow to start."""
    materials.random_llama("tiny", scratch / "model", attention_dropout=0.1)
    unbroken = finish(ScriptTrial(scratch, RunFolder(scratch / "unbroken-script"), rng))
    trial = ScriptTrial(scratch, RunFolder(scratch / "script"), rng)
    for fault in islice(cycle(FAULTS), faults):
        fault(trial)
    return compare(trial, *unbroken)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20, help="half of them in a bucket")
    parser.add_argument("--faults", "--kills", type=int, default=300, help="over all runs")
    parser.add_argument("--script_faults", type=int, default=12, help="in one more run, a script's")
    parser.add_argument("--races", type=int, default=50, help="half of them in a bucket")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    tally = Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        scratch, unbroken = Path(folder), {}
        os.environ["XDG_CACHE_HOME"], bucket = str(scratch / "cache"), Bucket()
        materials.python_topics(scratch / "text.txt")
        for number in range(args.runs):
            # Dropout is drawn by rank, so it and a change of ranks take turns.
            changes_ranks, rng = number % 2, random.Random(f"{args.seed} {number}")
            dropout = 0.0 if changes_ranks else 0.1
            materials.random_llama("tiny", scratch / "model", attention_dropout=dropout)
            if dropout not in unbroken:
                whole = RunFolder(scratch / f"unbroken-{number}")
                unbroken[dropout] = finish(Trial(scratch, whole, rng))
            trial, kinds = Trial(scratch, RunFolder(scratch / str(number)), rng), list[Any](FAULTS)
            if number >= args.runs / 2:
                trial = BucketTrial(scratch, RunFolder(path_of(bucket.url())), rng, bucket=bucket)
                kinds = [sigkill, sigterm, *bucket_faults.FAULTS]
            kinds += [change_of_rank_count] * 2 * changes_ranks
            for fault in rng.choices(kinds, k=len(range(number, args.faults, args.runs))):
                fault(trial)
                tally[fault.__name__.replace("_", " ")] += 1
            error = compare(trial, *unbroken[dropout])
            print(f"run {number}: {error:.1e} of the update from the unbroken run", flush=True)
        for number in range(args.races):
            place = path_of(bucket.url()) if number % 2 else scratch / f"race-{number}"
            bucket_faults.race(Trial(scratch, RunFolder(place), random.Random(number)))
            tally["race with one winner"] += 1
        if args.script_faults:
            error = break_a_script(scratch, args.script_faults, random.Random(args.seed))
            print(f"a script, after {args.script_faults} faults: {error:.1e}")
    print(*(f"{count:3} {name}" for name, count in sorted(tally.items())), sep="\n")


if __name__ == "__main__":
    main()
