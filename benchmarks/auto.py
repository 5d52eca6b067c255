"""`--profile auto` against an exhaustive `compare` on CPU ranks, and its time to choose."""

import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

from transformers import LlamaConfig

import launcher
from benchmarks import materials
from launcher.cli.train import parse, read_job
from launcher.config.profile import profile_text
from launcher.config.resolve import resolve
from launcher.config.settings import RECOMPUTED_SHARE, RECOMPUTES, STRATEGY
from launcher.launch.subprocess import Trial
from launcher.planning.auto import choose
from launcher.planning.hardware import Hardware
from launcher.planning.job import Description
from launcher.runs.folder import RunFolder

BUDGETS_IN_MIB = (400, 200, 125)
FINALISTS, ROUNDS = 2, 3  # the best of many single runs is partly luck, so those are timed again
STRATEGIES, SHARES, ROWS = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"), (0, 0.5, 1), (4, 2, 1)


def _launcher(*words: Any) -> str:
    command = [sys.executable, "-m", "launcher", *map(str, words)]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(done.stderr[-3000:])
    return done.stdout


def _profiles(folder: Path) -> list[Path]:
    paths = []
    for strategy, share in product(STRATEGIES, SHARES):
        said = {"fsdp_activation_checkpointing_fraction": share} if share else {}
        settings = launcher.resolve(fsdp_sharding_strategy=strategy, num_processes=2, **said)
        paths.append(folder / f"{strategy}-{share}.yaml")
        paths[-1].write_text(profile_text(settings, ""))
    return paths


def _speed(folder: Path) -> float:
    return Trial(RunFolder(folder).metrics()).tokens_per_second


def against_compare(job: list[Any], scratch: Path) -> None:
    profiles, tried = _profiles(scratch), {}
    for rows in ROWS:
        words = [*job, "--batch_size", rows, "--profiles", *profiles]
        peaks = json.loads(_launcher("plan", *words, "--json"))["profiles"]
        _launcher("compare", *words, "--output_dir", out := scratch / f"rows-{rows}")
        for each in profiles:
            tried[each, rows] = _speed(out / each.stem), peaks[str(each)]["peak_bytes"]
    for budget in BUDGETS_IN_MIB:
        inside = [key for key, (_, peak) in tried.items() if peak <= budget * 2**20]
        finalists = {
            f"{profile.stem} x {rows}": ["--profile", profile, "--batch_size", rows]
            for profile, rows in sorted(inside, key=tried.__getitem__)[-FINALISTS:]
        }
        finalists["auto"] = ["--profile=auto", f"--gpu_memory={budget}MB"]
        speeds, out = defaultdict(list), scratch / "final"
        for _, (name, flags) in product(range(ROUNDS), finalists.items()):
            _launcher("train", *job, *flags, "--output_dir", out, "--overwrite_output_dir")
            speeds[name].append(_speed(out))
        ours, chosen = speeds.pop("auto"), launcher.Run(out).options
        best = max(speeds, key=lambda name: median(speeds[name]))
        ratios = sorted(mine / theirs for mine, theirs in zip(ours, speeds[best], strict=True))
        share = chosen[RECOMPUTED_SHARE] * chosen[RECOMPUTES]
        print(
            f"{budget} MiB: {chosen[STRATEGY]}-{share:g} x {chosen['batch_size']} has "
            f"{median(ours) / median(speeds[best]):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}) "
            f"of the speed of {best}, the best of {len(inside)}",
            flush=True,
        )


def added_to_the_start(job: list[Any], scratch: Path) -> None:
    for round in range(3):
        seconds = []
        for profile in ("full_shard", "auto"):
            began, out = time.monotonic(), scratch / f"start-{profile}-{round}"
            _launcher("train", *job, "--profile", profile, "--max_steps=1", "--output_dir", out)
            seconds.append(time.monotonic() - began)
        print(f"one step: {seconds[0]:.1f} s under full_shard, {seconds[1]:.1f} s under auto")


def for_a_70b_model(scratch: Path) -> None:
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    sizes |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
    LlamaConfig(**sizes, max_position_embeddings=8192).save_pretrained(scratch / "70b")
    words = [f"--model={scratch / '70b'}", "--profile=auto", "--gpu_memory=80GB"]
    words += ["--num_processes=512", "--num_machines=64", "--max_length=4096"]
    for rows in (64, 1024, 4096):
        args = parse([*words, f"--global_batch_size={rows}"], "train")
        request, recipe = read_job(args, "train", needs=())
        hardware = Hardware.elsewhere(settings := resolve(request))
        job = Description("train", recipe, "cuda", lambda own=hardware: own).under(settings)
        began, choice = time.monotonic(), choose(request, job)
        print(f"70B, {rows} rows: {time.monotonic() - began:.1f} s for {choice.summary.message}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for_a_70b_model(scratch)
        job = [materials.python_topics(scratch / "text.txt"), "--device=cpu", "--max_length=256"]
        job += ["--model", materials.random_llama("10m", scratch / "model"), "--max_steps=6"]
        job += ["--global_batch_size=8", "--mixed_precision=no", "--save_at_end=false"]
        added_to_the_start(job, scratch)
        against_compare(job, scratch)


if __name__ == "__main__":
    main()
