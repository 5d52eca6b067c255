"""Collecting the layers of this process: its profile, its flags, its shell and its ranks."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from launcher.config.layers import Layer
from launcher.config.profile import is_auto, read_environment, read_profile, users_variables
from launcher.config.resolve import Request, auto_layer
from launcher.config.settings import KEYS_BY_ANY_NAME
from launcher.diagnostics import LauncherError, Origin, Source, warning
from launcher.launch.accelerate_launch import AccelerateLaunch, looks_launched_by_accelerate
from launcher.launch.slurm import slurm_facts

_TORCHRUN_FACTS = {
    "num_processes": "WORLD_SIZE",
    "machine_rank": "GROUP_RANK",
    "main_process_ip": "MASTER_ADDR",
    "main_process_port": "MASTER_PORT",
    "max_restarts": "TORCHELASTIC_MAX_RESTARTS",
}


def ranks_are_running() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))


def speaks_for_all() -> bool:
    return not ranks_are_running() or os.environ["RANK"] == "0"


def gather_request(
    profile: str | Path | None,
    typed: Sequence[Layer] = (),
    outer: AccelerateLaunch | None = None,
    saved: Layer | None = None,
    *,
    may_be_auto: bool = False,
) -> Request:
    """`saved` stands in for the shell, and for the profile unless that is a file."""
    if profile == "":
        raise LauncherError.of(
            "no-profile", "--profile is empty", hint="is a shell variable unset?"
        )
    variables = users_variables()
    if outer:
        profile, variables, typed = profile or outer.profile, outer.variables, [outer.flags, *typed]
    elif looks_launched_by_accelerate():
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
    return Request(base=base, typed=typed, running=running_ranks())


def running_ranks() -> Layer:
    facts = slurm_facts()
    if ranks_are_running() and ("LOCAL_WORLD_SIZE" in os.environ or not facts):
        facts = {
            key: (os.environ[name], name)
            for key, name in _TORCHRUN_FACTS.items()
            if name in os.environ
        }
        ranks = int(os.environ["WORLD_SIZE"])
        machines = ranks // int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        facts["num_machines"] = (
            os.environ.get("GROUP_WORLD_SIZE", str(machines)),
            "GROUP_WORLD_SIZE",
        )
    said = ((key, value, where) for key, (value, where) in facts.items())
    return Layer.of(Source.ENVIRONMENT, KEYS_BY_ANY_NAME, said)


def in_this_process_alone(request: Request) -> Request:
    """For a script that nobody started ranks for."""
    alone = request.running.copy()
    for key in ("num_processes", "num_machines"):
        alone.imply(key, 1, Origin(Source.ENVIRONMENT, "a single process"))
    return replace(request, running=alone)
