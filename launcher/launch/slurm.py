"""The topology of the SLURM job step that we run in."""

import os
import re

import psutil

_FIRST_PORT, _PORTS = 20_000, 10_000
_PSEUDO_STEPS = 0xFFFFFFF0  # the batch script and salloc's shell count from here


def slurm_facts() -> dict[str, tuple[str, str]]:
    """Settings that `srun` has fixed, each with the variable that says so."""
    environ = os.environ
    step = environ.get("SLURM_STEP_ID", "")
    if not step.isdigit() or int(step) >= _PSEUDO_STEPS or "SLURM_STEP_NUM_NODES" not in environ:
        return {}
    if _is_typed_in_a_shell():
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


def _is_typed_in_a_shell() -> bool:
    """As under `srun -n 4 --pty bash`, where no other task will run this command."""
    if not ("SLURM_PTY_PORT" in os.environ or os.isatty(0)):
        return False
    try:
        task = psutil.Process(int(os.environ["SLURM_TASK_PID"]))
        # An srun from that shell passes the variable on, and gives its tasks no terminal.
        is_nested = "slurmstepd" in psutil.Process(task.ppid()).name() and not task.terminal()
        return not (task.pid == os.getpid() or is_nested or "-c" in task.cmdline()[1:3])
    except (KeyError, ValueError, psutil.Error):
        return os.environ.get("SLURM_PROCID", "0") == "0"
