"""Collects this process's layers: profile, flags, shell, `accelerate launch` and schedulers.

The workers of `accelerate launch` get no path to the profile, and the same environment for a typed
default as for an omitted key. So we read its command line, with its own parser.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

from launcher.config.layers import Layer
from launcher.config.profile import (
    is_auto,
    is_shipped_as_it_is,
    read_environment,
    read_profile,
    users_variables,
)
from launcher.config.resolve import Request, auto_layer
from launcher.config.settings import KEYS_BY_ANY_NAME
from launcher.diagnostics import LauncherError, Origin, Source, warning

_ACCELERATE = ("accelerate", "accelerate.commands.accelerate_cli", "accelerate_cli.py")
_ACCELERATE_LAUNCH = ("accelerate-launch", "accelerate.commands.launch")
# These concern accelerate's own process, which has applied them.
_ITS_OWN = {"config_file", "quiet", "module", "no_python", "tee", "log_dir", "role", "rdzv_conf"}
_ITS_OWN |= {"monitor_interval", "num_cpu_threads_per_process", "use_parallelism_config"}
_ITS_OWN |= {"training_script", "training_script_args", "multi_gpu"}
_FOR_THE_TRAINER = {
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
}

_FIRST_PORT, _PORTS = 20_000, 10_000
_PSEUDO_STEPS = 0xFFFFFFF0  # the batch script and salloc's shell count from here

_TORCHRUN_FACTS = {
    "num_processes": "WORLD_SIZE",
    "machine_rank": "GROUP_RANK",
    "main_process_ip": "MASTER_ADDR",
    "main_process_port": "MASTER_PORT",
    "max_restarts": "TORCHELASTIC_MAX_RESTARTS",
}
_KUBEFLOW_FACTS = {
    "num_machines": "PET_NNODES",
    "machine_rank": "PET_NODE_RANK",
    "main_process_ip": "PET_MASTER_ADDR",
    "main_process_port": "PET_MASTER_PORT",
}
_KUBEFLOW_RANKS, _KUBEFLOW_ENDPOINT = "PET_NPROC_PER_NODE", "PET_RDZV_ENDPOINT"
# Without LOCAL_RANK, these count the machines.
_OPERATOR_FACTS = {
    "num_machines": "WORLD_SIZE",
    "machine_rank": "RANK",
    "main_process_ip": "MASTER_ADDR",
    "main_process_port": "MASTER_PORT",
}


@dataclass(frozen=True)
class AccelerateLaunch:
    """What was given to the `accelerate launch` that started this process."""

    profile: Path | None
    flags: Layer
    training_flags: list[tuple[str, Any, str]]  # accelerate passes them to DeepSpeed alone
    variables: dict[str, str]  # of the user's shell


def ranks_are_running() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))


def is_main_process() -> bool:
    return not ranks_are_running() or os.environ["RANK"] == "0"


def gather_request(
    profile: str | Path | None,
    typed: Sequence[Layer] = (),
    outer: AccelerateLaunch | None = None,
    saved: Layer | None = None,
    *,
    may_be_auto: bool = False,
) -> Request:
    """Returns all layers. `saved` replaces the shell, and the profile unless that is a file."""
    if profile == "":
        hint = "is a shell variable unset?"
        raise LauncherError.of("no-profile", "--profile is empty", hint=hint)
    variables = users_variables()
    if outer:
        profile, variables, typed = profile or outer.profile, outer.variables, [outer.flags, *typed]
    elif _looks_launched_by_accelerate():
        if profile is None:
            message = "accelerate started this process from Python, so its profile is unknown"
            raise LauncherError.of("no-profile", message, hint="pass --profile")
        variables = {}  # they are accelerate's exports, not the user's

    auto = [auto_layer()] if may_be_auto and is_auto(profile) else []
    has_file = bool(profile) and not auto
    base = [*auto, read_environment(variables, beside_profile=has_file or bool(saved))]
    if profile and has_file:
        try:
            base.append(read_profile(profile))
        except LauncherError as refusal:
            others = [found for layer in typed for found in layer.diagnostics]
            raise LauncherError(*refusal.diagnostics, *others) from None
    elif saved:
        base.append(saved)
    if outer and outer.profile and Path(profile or "") != outer.profile:
        message = f"{outer.profile} only starts the ranks: --profile {profile} gives the settings"
        base[0].diagnostics.append(warning("set-aside", message))
    if not (ranks_are_running() or slurm_facts()):
        base.append(_ranks_of_the_pods())
    is_shipped = bool(profile and has_file) and is_shipped_as_it_is(profile or "")
    return Request(base, typed=typed, running=_running_ranks(), has_a_shipped_profile=is_shipped)


def _running_ranks() -> Layer:
    """Returns the settings that torchrun, srun or an operator has fixed by starting us."""
    environ, facts = os.environ, slurm_facts()
    if ranks_are_running() and ("LOCAL_WORLD_SIZE" in environ or not facts):
        facts = {key: (environ[var], var) for key, var in _TORCHRUN_FACTS.items() if var in environ}
        ranks = int(environ["WORLD_SIZE"])
        machines = str(ranks // int(environ.get("LOCAL_WORLD_SIZE", ranks)))
        facts["num_machines"] = (environ.get("GROUP_WORLD_SIZE", machines), "GROUP_WORLD_SIZE")
    elif not facts:
        facts = _pod_facts()
    values = ((key, value, where) for key, (value, where) in facts.items())
    return Layer.of(Source.ENVIRONMENT, KEYS_BY_ANY_NAME, values)


def _pod_facts() -> dict[str, tuple[str, str]]:
    """Returns the machines as Kubeflow and its like give them: it starts one process on each."""
    environ = os.environ
    if "PET_NNODES" in environ:
        names = _KUBEFLOW_FACTS
    elif "RANK" in environ and "WORLD_SIZE" in environ:
        names = _OPERATOR_FACTS
    else:
        return {}
    facts = {key: (environ[name], name) for key, name in names.items() if name in environ}
    if endpoint := environ.get(_KUBEFLOW_ENDPOINT):
        host, _, port = endpoint.rpartition(":") if ":" in endpoint else (endpoint, "", "29400")
        facts.setdefault("main_process_ip", (host.strip("[]"), _KUBEFLOW_ENDPOINT))
        facts.setdefault("main_process_port", (port, _KUBEFLOW_ENDPOINT))
    count, name = facts["num_machines"]
    least, _, most = count.partition(":")
    if most not in ("", least):
        message = f"{name} is {count}, and the number of machines cannot change during a job"
        raise LauncherError.of("unsupported", message, hint="give one number; a resume may differ")
    if least != "1" and "machine_rank" not in facts:  # its own rendezvous would number them
        facts["rdzv_backend"] = ("c10d", name)
    return facts | {"num_machines": (least, name)}


def _ranks_of_the_pods() -> Layer:
    """Returns Kubeflow's number of ranks. Its `auto`, `gpu` and `cpu` leave that to us."""
    each, machines = os.environ.get(_KUBEFLOW_RANKS, ""), _pod_facts().get("num_machines", "1")[0]
    is_counted = each.isdecimal() and machines.isdecimal()
    ranks = [("num_processes", int(each) * int(machines), _KUBEFLOW_RANKS)] if is_counted else []
    return Layer.of(Source.ENVIRONMENT, KEYS_BY_ANY_NAME, ranks)


def in_this_process_alone(request: Request) -> Request:
    """Implies a world size of 1, for a script that nobody started ranks for."""
    alone = request.running.copy()
    for key in ("num_processes", "num_machines"):
        alone.imply(key, 1, Origin(Source.ENVIRONMENT, "a single process"))
    return replace(request, running=alone)


def _looks_launched_by_accelerate() -> bool:
    exported = ("BACKEND", "MODE", "USE_FULLGRAPH", "USE_REGIONAL_COMPILATION")
    return all(f"ACCELERATE_DYNAMO_{name}" in os.environ for name in exported)


def find_accelerate_launch() -> AccelerateLaunch | None:
    try:
        for process in psutil.Process().parents()[:2]:
            if (arguments := _launch_arguments(process.cmdline())) is not None:
                return read_launch(arguments, Path(process.cwd()), process.environ())
    except psutil.Error:  # a parent that we may not inspect is not our launcher
        pass
    return None


def _launch_arguments(command: list[str]) -> list[str] | None:
    for index, (word, following) in enumerate(pairwise(command[:6])):
        if Path(word).name in _ACCELERATE and following == "launch":
            return command[index + 2 :]
        if Path(word).name in _ACCELERATE_LAUNCH:
            return command[index + 1 :]
    return None


def read_launch(arguments: list[str], folder: Path, variables: dict[str, str]) -> AccelerateLaunch:
    from accelerate.commands.config.config_args import default_config_file
    from accelerate.commands.launch import launch_command_parser

    args = launch_command_parser().parse_args(arguments)
    profile = args.config_file
    if profile is None and Path(default_config_file).is_file() and not args.cpu:
        profile = default_config_file

    flags, training_flags = Layer(Source.COMMAND_LINE, KEYS_BY_ANY_NAME), []
    for name in sorted(getattr(args, "nondefault", set()) - _ITS_OWN):
        value, origin = getattr(args, name), Origin(Source.COMMAND_LINE, f"--{name}")
        if name in _FOR_THE_TRAINER:
            training_flags.append((_FOR_THE_TRAINER[name], value, origin.name))
        elif name in KEYS_BY_ANY_NAME:
            flags.read(name, value, origin)
        else:
            message = f"--{name} belongs to another back end, and would have no effect"
            flags.refuse("unsupported", message, origin, hint="leave it out")
    if args.multi_gpu and _asks_for_fsdp(profile, folder, flags):
        message = "--multi_gpu makes accelerate drop FSDP, and FSDP is asked for"
        hint = "leave it out to shard; to run unsharded, pass --use_fsdp false after our command"
        flags.refuse("conflict", message, Origin(Source.COMMAND_LINE, "--multi_gpu"), hint=hint)
    return AccelerateLaunch(profile and folder / profile, flags, training_flags, variables)


def _asks_for_fsdp(profile: str | None, folder: Path, flags: Layer) -> bool:
    in_profile = profile and read_profile(folder / profile).get("distributed_type") == "FSDP"
    return bool(in_profile) or any(key.startswith("fsdp_") for key in flags.entries)


def slurm_facts() -> dict[str, tuple[str, str]]:
    """Returns the settings that `srun` has fixed, each with the variable that says so."""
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
        host = _first_host(environ["SLURM_STEP_NODELIST"])
        facts["main_process_ip"] = (host, "SLURM_STEP_NODELIST")
    if tasks > machines:  # each task is a rank
        facts["num_processes"] = (str(tasks), "SLURM_STEP_NUM_TASKS")
    return facts


def adopt_slurm_task() -> None:
    """When `srun` starts one task for each rank, gives this one torchrun's variables."""
    facts = slurm_facts()
    if "num_processes" in facts and "RANK" not in os.environ:
        os.environ["RANK"] = os.environ["SLURM_PROCID"]
        os.environ["LOCAL_RANK"] = os.environ["SLURM_LOCALID"]
        os.environ["WORLD_SIZE"] = facts["num_processes"][0]
        os.environ.setdefault("MASTER_ADDR", facts["main_process_ip"][0])
        os.environ.setdefault("MASTER_PORT", str(job_port()))


def job_port() -> int | None:
    """Returns a port that is the same throughout a SLURM job, and unlikely to be another job's."""
    job = os.environ.get("SLURM_JOB_ID")
    return _FIRST_PORT + int(job) % _PORTS if job else None


def _first_host(node_list: str) -> str:
    """Returns `gpu03` for `gpu[03-05,09],login1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _is_typed_in_a_shell() -> bool:
    """Whether no other task will run this command, as under `srun -n 4 --pty bash`."""
    if not ("SLURM_PTY_PORT" in os.environ or os.isatty(0)):
        return False
    try:
        task = psutil.Process(int(os.environ["SLURM_TASK_PID"]))
        # An srun from that shell passes the variable on, and gives its tasks no terminal.
        is_nested = "slurmstepd" in psutil.Process(task.ppid()).name() and not task.terminal()
        return not (task.pid == os.getpid() or is_nested or "-c" in task.cmdline()[1:3])
    except (KeyError, ValueError, psutil.Error):
        return os.environ.get("SLURM_PROCID", "0") == "0"
