"""SLURM: the topology of a job step, and a batch script that survives its time limit."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from launcher.diagnostics import LauncherError

_FIRST_PORT, _PORTS = 20_000, 10_000
_PSEUDO_STEPS = 0xFFFFFFF0  # the batch script and salloc's shell count from here


def slurm_facts() -> dict[str, tuple[str, str]]:
    """Settings that `srun` has fixed, each with the variable that says so."""
    environ = os.environ
    step = environ.get("SLURM_STEP_ID", "")
    if not step.isdigit() or int(step) >= _PSEUDO_STEPS or "SLURM_STEP_NUM_NODES" not in environ:
        return {}
    facts = {
        "num_machines": (environ["SLURM_STEP_NUM_NODES"], "SLURM_STEP_NUM_NODES"),
        "machine_rank": (environ["SLURM_NODEID"], "SLURM_NODEID"),
    }
    machines, tasks = int(facts["num_machines"][0]), int(environ.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks > 1:
        facts["main_process_ip"] = (
            first_host(environ["SLURM_STEP_NODELIST"]),
            "SLURM_STEP_NODELIST",
        )
    if tasks > machines:  # each task is a rank
        facts["num_processes"] = (str(tasks), "SLURM_STEP_NUM_TASKS")
    return facts


def adopt_slurm_task() -> None:
    """When `srun` starts one task for each rank, give this one torchrun's variables."""
    facts = slurm_facts()
    if "num_processes" in facts and "RANK" not in os.environ:
        os.environ["RANK"] = os.environ["SLURM_PROCID"]
        os.environ["LOCAL_RANK"] = os.environ["SLURM_LOCALID"]
        os.environ["WORLD_SIZE"] = facts["num_processes"][0]
        os.environ.setdefault("MASTER_ADDR", facts["main_process_ip"][0])
        os.environ.setdefault("MASTER_PORT", str(job_port()))


def job_port() -> int | None:
    """The same on every machine of a job, and unlikely to be another job's."""
    job = os.environ.get("SLURM_JOB_ID")
    return _FIRST_PORT + int(job) % _PORTS if job else None


def first_host(node_list: str) -> str:
    """`gpu[03-05,09],login1` gives `gpu03`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0]


def batch_script(
    command: Sequence[str], directives: dict[str, str], warning_seconds: int, folder: Path
) -> str:
    """`command` is what follows `launcher`. SIGUSR1 reaches it before the time limit."""
    directives = directives | {
        "ntasks-per-node": "1",
        "signal": f"B:USR1@{warning_seconds}",
        "open-mode": "append",
    }
    lines = [f"#SBATCH --{name}={_directive(name, value)}" for name, value in directives.items()]
    launch = shlex.join([sys.executable, "-m", "launcher", *command])
    return "\n".join(["#!/bin/bash", *lines, "#SBATCH --requeue", _BODY]).format_map(
        {"folder": shlex.quote(str(folder)), "launch": launch}
    )


_BODY = """
cd {folder} || exit 1
trap 'warned=1; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
srun --kill-on-bad-exit=0 {launch} &
step=$!
# A signal interrupts `wait`, so wait again until the step has saved and ended.
while wait "$step"; status=$?; kill -0 "$step" 2>/dev/null; do :; done
if [ -n "$warned" ] && [ "$status" -gt 128 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
"""


def _directive(name: str, value: str) -> str:
    """sbatch has quoting rules of its own, so only what needs none gets through."""
    if not re.fullmatch(r"[\w.,:%@/+=-]+", value, re.ASCII):
        message = f"--{name} cannot be {value!r}: use letters, digits and . , : % @ / + = - _"
        raise LauncherError.of("bad-value", message)
    return value
