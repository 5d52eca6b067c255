"""The `accelerate launch` above this process.

Its workers get no path to the profile, and the same environment for a typed default as for an
omitted key. So we read its command line, with its own parser.
"""

import os
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

from launcher.config.layers import Layer
from launcher.config.profile import read_profile
from launcher.config.settings import KEYS_BY_ANY_NAME
from launcher.diagnostics import Origin, Source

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


@dataclass(frozen=True)
class AccelerateLaunch:
    profile: Path | None
    flags: Layer
    training_flags: list[tuple[str, Any, str]]  # accelerate passes them to DeepSpeed alone
    variables: dict[str, str]  # of the user's shell


def looks_launched_by_accelerate() -> bool:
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
