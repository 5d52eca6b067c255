"""The evidence of one machine: the doctor, the `gpu` tests and the benchmark, in 8 minutes.

It runs with whichever Python has torch, so it imports only the standard library itself.
"""

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
import time
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[1]
SECONDS = 465
_MODULES = {"pyyaml": "yaml", "huggingface-hub": "huggingface_hub"}


@dataclass(frozen=True)
class Step:
    name: str
    share: float  # of the time. What a step does not use goes to the later ones
    words: list[str]  # after `python -m`
    needs: tuple[str, ...] = ()  # beyond the launcher's own packages


def steps(device: str, gpus: int, precision: str, size: str | None) -> list[Step]:
    on_gpu = device == "cuda"
    doctor = ["launcher", "doctor", f"--device={device}", f"--mixed_precision={precision}"]
    pytest = ["pytest", "--full", "-v", "--tb=short", "-m", "gpu" if on_gpu else "not gpu"]
    bench = ["benchmarks.against_trainer", "--rounds=1", "--random_weights"]
    if size or not on_gpu:
        bench.append(f"--size={size or 'tiny'}")
    testing = ("pytest", "hypothesis")
    sharded = [
        "tests/checkpoint/test_save_memory.py",
        "tests/parallel/test_sharding.py",
        "-k",
        "save or override or fp",
    ]
    chosen = [
        Step("doctor, FSDP2", 1, [*doctor, "--profile=full_shard"]),
        Step("doctor, FSDP1", 1, [*doctor, "--profile=fsdp1"]),
        Step("benchmark", 5, [*bench, "--only", "blocks", "pairs"]),
        Step("tests on one rank", 3, [*pytest, "tests/parallel/test_one_rank.py"], testing),
    ]
    if gpus > 1:
        chosen.append(Step("tests on sharded ranks", 2, [*pytest, *sharded], testing))
    return chosen


def missing(packages: list[str] | tuple[str, ...]) -> list[str]:
    return [name for name in packages if not find_spec(_MODULES.get(name, name))]


def required_packages() -> list[str]:
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return [re.split(r"[^\w-]", requirement)[0] for requirement in declared]


def ask_torch(expression: str) -> int:
    words = [sys.executable, "-c", f"import torch; print({expression})"]
    return int(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout.split()[-1])


def run(step: Step, seconds: float, variables: dict[str, str], report: Path) -> str:
    """Returns its outcome. Its output goes straight into the report."""
    if absent := missing(step.needs):
        return f"failed: this Python lacks {', '.join(absent)}"
    with report.open("a") as file:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", *step.words],
            cwd=ROOT,
            env=os.environ | variables,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        return f"failed with status {status}" if (status := process.wait(seconds)) else "passed"
    except subprocess.TimeoutExpired:
        return f"failed: not done in its {seconds:.0f} s"
    finally:
        for number in (signal.SIGTERM, signal.SIGKILL):  # torchrun passes only the first on
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(2)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--report", type=Path, default=ROOT / "runs/gpu-check.md")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for all steps together")
    parser.add_argument("--size", help="of the benchmark's model, such as tiny; else by the GPUs")
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    if absent := missing(required_packages()):
        sys.exit(f"{sys.executable} lacks {', '.join(absent)}. Install them, or pass PYTHON=...")
    gpus = ask_torch("torch.cuda.device_count()") if args.device == "cuda" else 0
    if args.device == "cuda" and not gpus:
        sys.exit("torch sees no GPU. DEVICE=cpu tries this script without one.")
    lacks_bf16 = gpus and ask_torch("torch.cuda.get_device_capability()[0]") < 8
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "COLUMNS": "140"}
    variables |= {} if gpus else {"CUDA_VISIBLE_DEVICES": ""}

    def write(text: str) -> None:
        with args.report.open("a") as file:
            file.write(text)

    args.report.parent.mkdir(parents=True, exist_ok=True)
    args.report.write_text(f"# gpu-check on {f'{gpus} GPU(s)' if gpus else 'CPUs'}\n")
    print(f"writing {args.report}", flush=True)
    left, outcomes = steps(args.device, gpus, "fp16" if lacks_bf16 else "bf16", args.size), []
    for index, step in enumerate(left):
        began = time.monotonic()
        # Twice its share, since few steps need all of theirs.
        share = min(2 * step.share / (step.share + sum(each.share for each in left[index:])), 1)
        write(f"\n## {step.name}\n\n```\n$ python -m {shlex.join(step.words)}\n")
        outcomes.append(run(step, share * (deadline - began), variables, args.report))
        line = f"{step.name}: {outcomes[-1]} ({time.monotonic() - began:.0f} s)"
        write(f"```\n\n{line}\n")
        print(line, flush=True)
    return int(set(outcomes) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
