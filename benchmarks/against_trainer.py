"""The built-in trainer against transformers' Trainer on FSDP2. See docs/benchmarks.md."""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from benchmarks import materials
from launcher.distributed.device import DTYPES, has_bf16
from launcher.runs.folder import RunFolder
from launcher.terminal import print_table

GPUS = torch.cuda.device_count()
RANKS = GPUS or 2
_LARGE_GPU_BYTES, _LARGE_GPU_FLOPS = 70 * 2**30, 5e13  # what the 1B model needs, and a short wait
_OURS_ALONE = {"optim": "adamw_8bit", "param_dtype": "bf16"}  # Trainer keeps fp32 AdamW


@dataclass(frozen=True)
class Run:
    metrics: list[dict[str, Any]]
    record: dict[str, Any]
    seconds_to_first_step: float
    counts: list[dict[str, int]]  # rank 0's running counts after each step, if the device has any


Measure = Callable[[Run], float | None]


def speed(run: Run) -> float:
    warm = run.metrics[max(len(run.metrics) // 4, 1) :]
    return sum(row["tokens"] for row in warm) / sum(row["step_seconds"] for row in warm)


def memory(run: Run) -> float:
    return max(row["peak_memory_bytes"] for row in run.metrics) / 2**20


def in_the_last_step(count: str, unit: int, run: Run) -> float | None:
    if len(run.counts) < 2:
        return None
    return (run.counts[-1][count] - run.counts[-2][count]) / unit


COUNTS: dict[str, Measure] = {
    "kernel launches a step": partial(in_the_last_step, "launches", 1),
    "host waits a step": partial(in_the_last_step, "syncs", 1),
    "MiB in collectives a step": partial(in_the_last_step, "bytes_in_collectives", 2**20),
}


@dataclass(frozen=True)
class Workload:
    flags: dict[str, Any]
    measures: dict[str, Measure]
    variables: dict[str, str] = field(default_factory=dict)
    is_extra: bool = False  # it runs only by name


def workloads(args: argparse.Namespace, scratch: Path, *, is_large: bool) -> dict[str, Workload]:
    """`is_large` says whether the GPUs suit the 1B model and long steps."""
    size = args.size or ("1b" if is_large else "135m")
    model = args.model or "HuggingFaceTB/SmolLM2-135M"
    if args.random_weights or args.size or (is_large and not args.model):
        model = materials.random_llama(size, scratch / size)
    if args.family:
        model = materials.random_model(
            args.family, materials.FAMILIES[args.family], scratch / "model"
        )
    repeats = 4 * GPUS if is_large else 1
    text = args.text or materials.python_topics(scratch / "text.txt", repeats)
    pairs = args.pairs or materials.python_paragraphs(scratch / "pairs.jsonl")
    common = {"model": model, "mixed_precision": _precision()}
    common["max_steps"] = args.steps or (20 if is_large else 4)
    if args.compile:
        common["dynamo_backend"] = "inductor"
    length, rows, short_rows = (2048, 4, 32) if is_large else (512, 2, 4)
    blocks = common | {"data": text, "max_length": length, "batch_size": rows}
    columns = {"prompt_column": "question", "completion_column": "answer"}
    small = {
        "data": materials.python_topics(scratch / "small.txt"),
        "max_length": 16,
        "batch_size": 1,
    }
    tiny = {"model": materials.random_llama("tiny", scratch / "tiny"), "max_steps": 1}
    # Without that variable, glibc's free lists hide what is in use.
    allocator = {} if GPUS else {"MALLOC_MMAP_THRESHOLD_": "1048576"}
    peak = {"peak MiB a rank": memory, **COUNTS}, allocator
    one_row = blocks | {"max_steps": 2, "max_length": 1024, "batch_size": 1}
    if not GPUS:
        one_row["mixed_precision"] = "bf16"
    recomputed = one_row | {"fsdp_activation_checkpointing": True}
    ragged = blocks | columns | {"data": pairs, "batch_size": short_rows}
    return {
        "pairs": Workload(ragged, {"tokens/s": speed}),
        "pairs-memory": Workload(ragged | {"max_steps": 2}, *peak, is_extra=True),
        "blocks": Workload(blocks, {"tokens/s": speed} | (peak[0] if GPUS else {})),
        "memory": Workload(blocks | {"max_steps": 2}, *peak),
        "one-row": Workload(one_row, *peak, is_extra=True),
        "one-row-recompute": Workload(recomputed, *peak, is_extra=True),
        "four-rows-recompute": Workload(recomputed | {"batch_size": 4}, *peak, is_extra=True),
        "recompute": Workload(recomputed | {"batch_size": 2}, *peak, is_extra=True),
        "leanest": Workload(recomputed | {"batch_size": 2} | _OURS_ALONE, *peak, is_extra=True),
        "start": Workload(
            common | small | tiny, {"s to step 1": lambda run: run.seconds_to_first_step}
        ),
        "checkpoint": Workload(
            common | small | {"max_steps": 2, "save_steps": 2},
            {"s standing still": lambda run: run.record["last_save"]["pause_seconds"]},
        ),
    }


def run_once(checkout: Path | None, workload: Workload, scratch: Path) -> Run:
    """Runs the launcher in that checkout, or Trainer if there is none."""
    out = Path(tempfile.mkdtemp(dir=scratch))
    flags = workload.flags | {"output_dir": out / "run"}
    words = [str(flags.pop("data")), *(f"--{key}={value}" for key, value in flags.items())]
    if checkout:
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
    (counts := out / "counts.jsonl").touch()  # only a simulated GPU writes to it
    variables = os.environ | workload.variables | {"OMP_NUM_THREADS": str(_threads())}
    variables["SIMGPU_REPORT"] = str(counts)
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", *command], cwd=checkout, env=variables, stdout=file, stderr=file
        )
    while process.poll() is None and not folder.latest_metrics():
        time.sleep(0.02)
    first_step = time.perf_counter() - began
    if process.wait():
        sys.exit(f"{checkout or 'Trainer'} failed:\n{log.read_text()[-3000:]}")
    record = json.loads(folder.record_path.read_text()) if folder.record_path.exists() else {}
    lines = map(json.loads, counts.read_text().splitlines())
    run = Run(folder.metrics(), record, first_step, [each for each in lines if each["rank"] == 0])
    shutil.rmtree(out)
    return run


def _precision() -> str:
    if not GPUS:
        return "no"
    return "bf16" if has_bf16() else "fp16"


def _threads() -> int:
    return max((os.cpu_count() or 1) // RANKS, 1)


def matrix_product_limit() -> float:
    """FLOP/s of one rank alone. The matrix grows until a product takes a millisecond or more."""
    torch.set_num_threads(_threads())
    device, dtype = "cuda" if GPUS else "cpu", DTYPES.get(_precision(), torch.float32)
    size, best = 384, 0.0
    while best < 1e-3 and size < 8192:
        size, best = 2 * size, float("inf")
        matrix = torch.randn(size, size, device=device, dtype=dtype)
        for _ in range(10):
            began = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            best = min(best, time.perf_counter() - began)
    return 2 * size**3 / best


def _has_large_gpus(flops: float) -> bool:
    if not GPUS or flops < _LARGE_GPU_FLOPS:
        return False
    return torch.cuda.get_device_properties().total_memory > _LARGE_GPU_BYTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="by default SmolLM2-135M; on large GPUs a random 1B Llama")
    parser.add_argument("--random_weights", action="store_true", help="download nothing")
    parser.add_argument("--size", choices=materials.LLAMAS, help="of a model with random weights")
    parser.add_argument("--family", choices=materials.FAMILIES, help="a random model of 100M")
    parser.add_argument("--text", type=_absolute, help="a .txt file; by default Python's topics")
    parser.add_argument("--pairs", type=_absolute, help="a .jsonl file with question and answer")
    parser.add_argument("--compile", action="store_true", help="torch.compile on both sides")
    parser.add_argument("--earlier", type=_absolute, help="a checkout to time as a third side")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="by default 4; on large GPUs 20")
    parser.add_argument("--only", nargs="+", help="the workloads, which docs/benchmarks.md names")
    args = parser.parse_args()
    if args.model and Path(args.model).exists():
        args.model = _absolute(args.model)

    sides = {"ours": Path(__file__).resolve().parents[1], "Trainer": None}
    if args.earlier:
        sides["earlier"] = args.earlier
    flops, rows = matrix_product_limit(), []
    with tempfile.TemporaryDirectory() as folder:
        known = workloads(args, Path(folder), is_large=_has_large_gpus(flops))
        if unknown := set(args.only or ()) - known.keys():
            parser.error(f"{', '.join(sorted(unknown))} is not among {', '.join(known)}")
        for name in args.only or [name for name, each in known.items() if not each.is_extra]:
            workload, runs = known[name], {side: list[Run]() for side in sides}
            for round_ in range(args.rounds):
                for side in sorted(sides, reverse=bool(round_ % 2)):
                    runs[side].append(run_once(sides[side], workload, Path(folder)))
            for row in _rows(name, workload, runs):
                rows.append(row)
                print(*row, sep="  ", file=sys.stderr)
            print(_remark(name, runs["ours"][0], runs["Trainer"][0]), file=sys.stderr)
            if GPUS and memory in workload.measures.values():
                print(f"{name}: {_against_the_plan(workload, runs['ours'][0])}", file=sys.stderr)
    print_table(("work", "measure", "side", "its value", "Trainer's", "ratio", "spread"), rows)
    print(f"matrix-product limit of {RANKS} ranks: {RANKS * flops / 1e9:,.0f} GFLOP/s")


def _absolute(name: str) -> Path:
    """Each checkout runs in its own folder."""
    return Path(name).resolve()


def _rows(name: str, workload: Workload, runs: dict[str, list[Run]]) -> Iterator[tuple[str, ...]]:
    for unit, measure in workload.measures.items():
        values = {side: [measure(run) for run in each] for side, each in runs.items()}
        theirs = values.pop("Trainer")
        if None in theirs:
            continue
        for side, own in values.items():
            ratios = [a / b if b else math.nan for a, b in zip(own, theirs, strict=True)]
            medians = (f"{median(each):,.2f}" for each in (own, theirs, ratios))
            yield name, unit, side, *medians, f"{min(ratios):.2f} to {max(ratios):.2f}"


def _against_the_plan(workload: Workload, ours: Run) -> str:
    flags = [f"--{key}={value}" for key, value in workload.flags.items() if key != "data"]
    command = [sys.executable, "-m", "launcher", "plan", "--json", "--profiles=full_shard"]
    command += [f"--num_processes={RANKS}", *flags]
    plan = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    planned = plan["profiles"]["full_shard"]["peak_bytes"] / 2**20
    return (
        f"the planned peak is {planned:,.0f} MiB, "
        f"and the allocator's is {memory(ours) / planned - 1:+.1%} off"
    )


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
