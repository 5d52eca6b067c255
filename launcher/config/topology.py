"""How many ranks there are, on which device, and how they form replicas and shards."""

import os
import shutil
import subprocess
from importlib.util import find_spec
from math import prod
from typing import Literal

from launcher.config.layers import Merge
from launcher.config.settings import (
    GROUP_SIZE,
    MODEL_PARALLEL_SIZES,
    REPLICATE_SIZE,
    SHARD_SIZE,
    STRATEGY,
    Mesh,
    Settings,
    Strategy,
)
from launcher.diagnostics import Diagnostic, Source, error, warning
from launcher.terminal import counted

CPU_RANKS = 2
_COUNTS = ("num_machines", "num_processes")
_MESH_KEYS = (GROUP_SIZE, SHARD_SIZE, REPLICATE_SIZE)

Device = Literal["cuda", "cpu"]

EMULATED_BF16 = (
    "the GPU has no bf16 instructions, so bf16 is emulated: it is slow, and attention's memory "
    "grows with the square of a row's length"
)
USE_FP16 = "pass --mixed_precision fp16"

_GRANTS = [f"SLURM_GPUS{per}" for per in ("_ON_NODE", "_PER_NODE", "_PER_TASK", "")]


def count_gpus_without_torch() -> int:
    """Returns the visible GPUs, for commands that must answer at once. A launch asks torch."""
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


def arrange_ranks(merge: Merge, gpus: int | None) -> None:
    """Settles the world size and the mesh. `gpus` is this machine's, or None for any machine."""
    count_was_open = merge["num_processes"] == "auto"
    if count_was_open:
        merge.restate("num_processes", _ranks_per_machine(merge, gpus) * merge["num_machines"])
    if not _counts_divide(merge):
        return
    ranks = merge["num_processes"] // _model_parallel_ranks(merge)
    strategy: Strategy = merge[STRATEGY]
    if strategy.is_hybrid:
        group = _shard_group(merge, ranks)
        mesh = Mesh(ranks // group, group)
    else:
        mesh = Mesh(ranks, 1) if strategy is Strategy.NO_SHARD else Mesh(1, ranks)
    _settle(merge, mesh)
    if gpus is not None or not count_was_open:
        _warn_of_a_plain_hybrid(merge, mesh)


def _model_parallel_ranks(merge: Merge) -> int:
    return prod(merge[key] for key in MODEL_PARALLEL_SIZES)


def _ranks_per_machine(merge: Merge, gpus: int | None) -> int:
    if gpus is None:  # the smallest count that suits the mesh
        strategy: Strategy = merge[STRATEGY]
        shards = merge[GROUP_SIZE] or (merge[SHARD_SIZE] if merge.given(SHARD_SIZE) else None)
        replicas = merge[REPLICATE_SIZE] if merge.given(REPLICATE_SIZE) else None
        replicas = replicas or (2 if strategy.is_hybrid or strategy is Strategy.NO_SHARD else 1)
        ranks = replicas * (shards or (1 if strategy is Strategy.NO_SHARD else 2))
        return max(ranks * _model_parallel_ranks(merge) // merge["num_machines"], 1)
    if gpus == 0 or merge["device"] == "cpu":
        return CPU_RANKS
    return len(merge["gpu_ids"]) or gpus


def _counts_divide(merge: Merge) -> bool:
    processes, machines = merge["num_processes"], merge["num_machines"]
    if processes % machines:
        message = f"num_processes: {processes} does not divide over num_machines: {machines}"
        example = machines * max(processes // machines, 1)
        hint = f"num_processes counts the ranks of all machines together, such as {example}"
        merge.refuse("uneven-machines", message, *reversed(_COUNTS), hint=hint)
    elif processes % _model_parallel_ranks(merge):
        _refuse_mesh(merge)
    else:
        return True
    return False


def _shard_group(merge: Merge, ranks: int) -> int:
    one_machine = max(ranks // merge["num_machines"], 1)
    if ranks % one_machine:
        one_machine = ranks
    stated = [key for key in _MESH_KEYS if merge.given(key) and not _for_old_strategy(merge, key)]
    if not stated:
        return one_machine
    key = max(stated, key=merge.level)
    group = max(ranks // merge[key], 1) if key == REPLICATE_SIZE else merge[key]
    if _moved_count(merge, key):
        return one_machine if merge["num_machines"] > 1 or ranks % group else group
    if ranks % group == 0:
        return group
    if key == GROUP_SIZE:
        message = f"{GROUP_SIZE}: {group} does not divide the {counted(ranks, 'rank')}"
        hint = f"choose a divisor of {ranks}, such as {one_machine}"
        merge.refuse("uneven-groups", message, GROUP_SIZE, "num_processes", hint=hint)
    return one_machine


def _for_old_strategy(merge: Merge, key: str) -> bool:
    """Whether a later layer left the kind of strategy that `key` was written for."""
    then, now = merge.as_of(merge.level(key), STRATEGY), merge[STRATEGY]
    return then != now and not (now.is_hybrid and (then.is_hybrid or key == GROUP_SIZE))


def _moved_count(merge: Merge, key: str) -> str | None:
    """Returns the count that changed after `key` was given. A typed size never yields to auto."""
    level = merge.level(key)
    typed = merge.origin(key).source is not Source.PROFILE and not merge.origin(key).saved
    for count in _COUNTS:
        then = merge.as_of(level, count)
        if then != merge[count] and not (then == "auto" and typed):
            return count
    return None


def _settle(merge: Merge, mesh: Mesh) -> None:
    """Makes the three mesh keys show `mesh`, or refuses a size that no later layer explains."""
    hybrid = merge[STRATEGY].is_hybrid
    wanted = {
        GROUP_SIZE: mesh.shards if hybrid else None,
        SHARD_SIZE: mesh.shards,
        REPLICATE_SIZE: mesh.replicas,
    }
    latest = max(_MESH_KEYS, key=merge.level)
    causes = {}
    for key, size in wanted.items():
        if not merge.given(key):
            merge.defaults[key] = size
        elif merge[key] == size:
            continue
        elif not merge["use_fsdp"] and merge.level(key) == merge.level("use_fsdp"):
            merge.warn("no-effect", f"{key} has no effect without FSDP", key, hint="remove it")
            merge.force(key, size, merge.origin("use_fsdp"))
        elif _for_old_strategy(merge, key) or not merge["use_fsdp"]:
            causes[key] = STRATEGY
        elif key == GROUP_SIZE and not hybrid and merge.origin(STRATEGY).source is Source.AUTO:
            continue  # it will choose a hybrid
        elif key == GROUP_SIZE and not hybrid:
            message = f"{GROUP_SIZE} has no effect under {merge[STRATEGY]}"
            hint = "remove it, or choose a hybrid strategy"
            merge.warn("no-effect", message, key, hint=hint)
        elif merge.level(key) < merge.level(latest):
            causes[key] = latest
        elif count := _moved_count(merge, key):
            causes[key] = count
        else:
            if key != GROUP_SIZE:
                _refuse_mesh(merge)
            return
    for key, cause in causes.items():
        merge.set_aside(key, wanted[key], cause=cause)


def _refuse_mesh(merge: Merge) -> None:
    keys = [key for key in (REPLICATE_SIZE, SHARD_SIZE, *MODEL_PARALLEL_SIZES) if merge.given(key)]
    sizes = " x ".join(f"{key}: {merge[key]}" for key in keys)
    message = f"the mesh ({sizes}) does not multiply to num_processes: {merge['num_processes']}"
    hint = f"change the sizes, or make num_processes {prod(merge[key] for key in keys)}"
    merge.refuse("mesh-size", message, *keys, "num_processes", hint=hint)


def _warn_of_a_plain_hybrid(merge: Merge, mesh: Mesh) -> None:
    strategy: Strategy = merge[STRATEGY]
    plain = mesh.strategy(reshards=strategy.reshards)
    if strategy.is_hybrid and plain != strategy and merge["num_processes"] > 1:
        groups = "one group" if mesh.replicas == 1 else "groups of one rank"
        message = f"{strategy} has {groups} on a {mesh} mesh, and so equals {plain}"
        hint = f"it takes several machines of several ranks, or a {GROUP_SIZE} between 1 and all"
        merge.warn("plain-hybrid", message, STRATEGY, hint=hint)
