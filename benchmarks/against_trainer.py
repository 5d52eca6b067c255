"""The built-in trainer against transformers' Trainer on FSDP2. See docs/benchmarks.md."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from benchmarks import materials
from launcher.runs.folder import RunFolder
from launcher.terminal import print_table

GPUS = torch.cuda.device_count()
RANKS = GPUS or 2
_OURS_ALONE = {"optim": "adamw_8bit", "param_dtype": "bf16"}  # Trainer keeps fp32 AdamW


@dataclass(frozen=True)
class Run:
    metrics: list[dict[str, Any]]
    record: dict[str, Any]
    seconds_to_first_step: float


def speed(run: Run) -> float:
    warm = run.metrics[5 if GPUS else 1 :]
    return sum(row["tokens"] for row in warm) / sum(row["step_seconds"] for row in warm)


def memory(run: Run) -> float:
    return max(row["peak_memory_bytes"] for row in run.metrics) / 2**20


@dataclass(frozen=True)
class Workload:
    flags: dict[str, Any]
    measures: dict[str, Callable[[Run], float]]
    variables: dict[str, str] = field(default_factory=dict)
    is_extra: bool = False  # it runs only by name


def workloads(args: argparse.Namespace, scratch: Path) -> dict[str, Workload]:
    size = args.size or ("1b" if GPUS else "135m")
    model = args.model or "HuggingFaceTB/SmolLM2-135M"
    if args.random_weights or args.size or (GPUS and not args.model):
        model = materials.random_llama(size, scratch / size)
    text = args.text or materials.python_topics(scratch / "text.txt", repeats=4 * GPUS or 1)
    pairs = args.pairs or materials.python_paragraphs(scratch / "pairs.jsonl")
    common = {"model": model, "mixed_precision": "bf16" if GPUS else "no", "max_steps": args.steps}
    common |= {"dynamo_backend": "inductor"} if args.compile else {}
    blocks = common | {
        "data": text,
        "max_length": 2048 if GPUS else 512,
        "batch_size": 4 if GPUS else 2,
    }
    columns = {"prompt_column": "question", "completion_column": "answer"}
    small = {
        "data": materials.python_topics(scratch / "small.txt"),
        "max_length": 16,
        "batch_size": 1,
    }
    tiny = {"model": materials.random_llama("tiny", scratch / "tiny"), "max_steps": 1}
    # Without that variable, glibc's free lists hide what is in use.
    resident = {"peak MiB a rank": memory}, {"MALLOC_MMAP_THRESHOLD_": "1048576"}
    recomputed = blocks | {"max_steps": 2, "mixed_precision": "bf16", "max_length": 1024}
    recomputed |= {"batch_size": 2, "fsdp_activation_checkpointing": True}
    return {
        "pairs": Workload(
            blocks | columns | {"data": pairs, "batch_size": 32 if GPUS else 4}, {"tokens/s": speed}
        ),
        "blocks": Workload(
            blocks, {"tokens/s": speed} | ({"peak MiB a rank": memory} if GPUS else {})
        ),
        "memory": Workload(blocks | {"max_steps": 2}, *resident),
        "recompute": Workload(recomputed, *resident, is_extra=True),
        "leanest": Workload(recomputed | _OURS_ALONE, *resident, is_extra=True),
        "start": Workload(
            common | small | tiny, {"s to step 1": lambda run: run.seconds_to_first_step}
        ),
        "checkpoint": Workload(
            common | small | {"max_steps": 2, "save_steps": 2},
            {"s standing still": lambda run: run.record["last_save"]["pause_seconds"]},
        ),
    }


def run_once(side: str, workload: Workload, scratch: Path) -> Run:
    out = Path(tempfile.mkdtemp(dir=scratch))
    flags = workload.flags | {"output_dir": out / "run"}
    words = [str(flags.pop("data")), *(f"--{key}={value}" for key, value in flags.items())]
    if side == "ours":
        command = ["launcher", "train", *words, "--profile=full_shard", f"--num_processes={RANKS}"]
        command += ["--save_at_end=false", f"--cache_dir={out / 'cache'}"]  # both sides tokenize
    else:
        command = [
            "torch.distributed.run",
            "--standalone",
            "--local_addr=127.0.0.1",
            f"--nproc_per_node={RANKS}",
        ]
        command += [str(Path(__file__).with_name("trainer_side.py")), *words]
    folder, log, began = RunFolder(out / "run"), out / "output.log", time.perf_counter()
    variables = os.environ | workload.variables | {"OMP_NUM_THREADS": str(_threads())}
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", *command], env=variables, stdout=file, stderr=file
        )
    while process.poll() is None and not folder.latest_metrics():
        time.sleep(0.02)
    first_step = time.perf_counter() - began
    if process.wait():
        sys.exit(f"{side} failed:\n{log.read_text()[-3000:]}")
    record = json.loads(folder.record_path.read_text()) if folder.record_path.exists() else {}
    run = Run(folder.metrics(), record, first_step)
    shutil.rmtree(out)
    return run


def _threads() -> int:
    return max((os.cpu_count() or 1) // RANKS, 1)


def matrix_product_limit() -> float:
    """FLOP/s of all ranks together, if each did as well as one alone."""
    torch.set_num_threads(_threads())
    device, dtype, size = ("cuda", torch.bfloat16, 8192) if GPUS else ("cpu", torch.float32, 1536)
    matrix, best = torch.randn(size, size, device=device, dtype=dtype), float("inf")
    for _ in range(10):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = min(best, time.perf_counter() - began)
    return RANKS * 2 * size**3 / best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="by default SmolLM2-135M; on GPUs a random 1B Llama")
    parser.add_argument("--random_weights", action="store_true", help="download nothing")
    parser.add_argument("--size", choices=materials.LLAMAS, help="of a model with random weights")
    parser.add_argument("--text", type=Path, help="a .txt file; by default Python's own topics")
    parser.add_argument("--pairs", type=Path, help="a .jsonl file with question and answer")
    parser.add_argument("--compile", action="store_true", help="torch.compile on both sides")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20 if GPUS else 4)
    parser.add_argument(
        "--only", nargs="+", help="pairs, blocks, memory, start, checkpoint; recompute, leanest"
    )
    args = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, workload in workloads(args, Path(folder)).items():
            if name not in args.only if args.only else workload.is_extra:
                continue
            runs: dict[str, list[Run]] = {"ours": [], "Trainer": []}
            for round_ in range(args.rounds):
                for side in sorted(runs, reverse=bool(round_ % 2)):
                    runs[side].append(run_once(side, workload, Path(folder)))
            for unit, measure in workload.measures.items():
                ours, theirs = ([measure(run) for run in side] for side in runs.values())
                ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
                spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
                rows.append(
                    (
                        name,
                        unit,
                        *(f"{median(each):,.2f}" for each in (ours, theirs, ratios)),
                        spread,
                    )
                )
                print(*rows[-1], sep="  ", file=sys.stderr)
            print(_remark(name, runs["ours"][0], runs["Trainer"][0]), file=sys.stderr)
            if name == "blocks":
                print(_against_the_plan(workload, runs["ours"][0]), file=sys.stderr)
    print_table(("work", "measure", "ours", "Trainer", "ratio", "spread"), rows)
    limit = matrix_product_limit()
    print(f"matrix-product limit of {RANKS} ranks: {limit / 1e9:,.0f} GFLOP/s")


def _against_the_plan(workload: Workload, ours: Run) -> str:
    keys = ("model", "mixed_precision", "max_length", "batch_size")
    command = [
        sys.executable,
        "-m",
        "launcher",
        "plan",
        "--json",
        "--profiles=full_shard",
        "--gpu_memory=80GB",
    ]
    command += [f"--num_processes={RANKS}", *(f"--{key}={workload.flags[key]}" for key in keys)]
    plan = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    planned = plan["profiles"]["full_shard"]["peak_bytes"] / 2**20
    measured = (
        f"the allocator's is {memory(ours) / planned - 1:+.1%} off"
        if GPUS
        else "CPUs have no allocator to ask"
    )
    return f"blocks: the planned peak is {planned:,.0f} MiB, and {measured}"


def _remark(name: str, ours: Run, theirs: Run) -> str:
    losses = [run.metrics[0]["loss"] for run in (ours, theirs)]
    remark = f"{name}: first loss {losses[0]:.4f}, Trainer's {losses[1]:.4f}"
    step = fmean(row["step_seconds"] for row in ours.metrics)
    remark += (
        f"; verification is {ours.record['verification_seconds'] / (20 * step):.3%} of 20 steps"
    )
    if name == "blocks":
        flops = 6 * ours.record["observed"]["parameters"] * speed(ours)
        remark += f"; 6 x parameters x tokens/s is {flops / 1e9:,.0f} GFLOP/s"
    if "mfu" in ours.metrics[-1]:
        remark += f"; MFU {median(row['mfu'] for row in ours.metrics):.0%}"
    return remark


if __name__ == "__main__":
    main()
