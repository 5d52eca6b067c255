"""Whether the ranks run on GPUs or CPUs, given what this machine has."""

import os
import shutil
import subprocess
from importlib.util import find_spec
from typing import Literal

from launcher.config.settings import Settings
from launcher.diagnostics import Diagnostic, error, warning
from launcher.terminal import counted

Device = Literal["cuda", "cpu"]

EMULATED_BF16 = (
    "the GPU has no bf16 instructions, so bf16 is emulated: it is slow, and attention's memory "
    "grows with the square of a row's length"
)
USE_FP16 = "pass --mixed_precision fp16"

_GRANTS = [f"SLURM_GPUS{per}" for per in ("_ON_NODE", "_PER_NODE", "_PER_TASK", "")]


def count_gpus_without_torch() -> int:
    """For commands that must answer at once. A launch asks torch."""
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    present = sum(line.startswith("GPU ") for line in listing.stdout.splitlines())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return present
    return min(present, sum(name.strip() not in ("", "-1") for name in visible.split(",")))


def choose_device(settings: Settings, gpus: int) -> Device:
    return "cpu" if settings.device == "cpu" or (settings.device, gpus) == ("auto", 0) else "cuda"


def check_gpus(settings: Settings, gpus: int) -> list[Diagnostic]:
    granted = next((name for name in _GRANTS if os.environ.get(name, "0") != "0"), None)
    if (settings.device, gpus) == ("auto", 0) and granted:
        message = f"this SLURM job has GPUs ({granted}), and torch sees none"
        hint = "check the driver and torch's build, or pass --device cpu"
        return [error("no-gpu", message, hint=hint)]
    if choose_device(settings, gpus) == "cpu":
        return []
    if gpus == 0:
        message = "device: cuda was asked for, and no GPU is visible"
        return [error("no-gpu", message, settings.origin("device"), hint="pass --device cpu")]
    if settings.enable_cpu_affinity and not find_spec("pynvml"):
        message = "enable_cpu_affinity needs nvidia-ml-py to find each GPU's cores"
        hint = "install it, or pass --enable_cpu_affinity false"
        return [error("missing-extra", message, settings.origin("enable_cpu_affinity"), hint=hint)]
    usable, ranks = min(len(settings.gpu_ids) or gpus, gpus), settings.ranks_per_machine
    message = f"this machine is to run {counted(ranks, 'rank')}, and has {counted(usable, 'GPU')}"
    fix = f"pass --num_processes {usable * settings.num_machines}"
    origin = settings.origin("num_processes")
    if usable == 1 and "SLURM_GPUS_PER_TASK" in os.environ and "RANK" in os.environ:
        return []  # each rank sees its own GPU alone
    if usable < ranks:
        return [error("too-few-gpus", message, origin, hint=f"{fix}, or --device cpu to rehearse")]
    if usable > ranks:
        return [warning("idle-gpus", message, origin, hint=f"{fix} to use them all")]
    return []
