"""The Python API. Import these names from `launcher`."""

from __future__ import annotations

import inspect
import sys
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher import terminal
from launcher.config import resolve as resolution
from launcher.config.layers import Layer, canonical
from launcher.config.options import local_path
from launcher.config.profile import read_profile
from launcher.config.settings import KEYS_BY_ANY_NAME, Settings
from launcher.config.topology import count_gpus_without_torch
from launcher.diagnostics import LauncherError, Source, VerificationError, note, warning
from launcher.launch.request import (
    find_accelerate_launch,
    gather_request,
    in_this_process_alone,
    is_main_process,
)
from launcher.launch.subprocess import fit_in_a_child
from launcher.runs.listing import Run

if TYPE_CHECKING:
    from accelerate import Accelerator, FullyShardedDataParallelPlugin
    from torch import nn

    from launcher.parallel.observe import Observation
    from launcher.scripts.loop import Resumable

__all__ = ["LauncherError", "Run", "Settings", "VerificationError"]


def fit(data: Any, profile: str | Path | None = None, **options: Any) -> Run:
    """Does what `launcher train` does, from a script or a notebook, and returns the run.

    `options` are its flags. A refusal or a failure raises `LauncherError`. An interrupt saves a
    checkpoint, and is then raised, so that it also ends a loop of runs.
    """
    return fit_in_a_child(data, profile, options)


def resolve(profile: str | Path | None = None, **overrides: Any) -> Settings:
    """Returns the settings, each with its origin. Raises `LauncherError` with all errors.

    `overrides` are the script's layer: they beat the profile, and lose to typed flags. Under
    `accelerate launch` or `launcher run`, the profile and those flags apply by default.
    """
    request = _request(profile, overrides)
    if request.gpus is None:
        request = replace(request, gpus=count_gpus_without_torch())
    return resolution.resolve(request)


def fsdp_plugin(settings: Settings) -> FullyShardedDataParallelPlugin:
    """Returns the plugin for `settings`, with every field explicit.

    What a plugin cannot hold is refused by name, and only `accelerator` shards on CPU ranks.
    """
    from launcher.distributed.device import count_gpus, place
    from launcher.parallel.plugin import build_plugin, refuse_what_a_plugin_cannot_hold

    if not settings.use_fsdp:
        raise LauncherError.of("no-fsdp", "these settings have FSDP off", hint="pass use_fsdp=True")
    if context := _script_context():  # its accelerators apply everything
        final = {key: entries[-1] for key, entries in settings.history.items()}
        mine = {key: entry for key, entry in final.items() if entry.origin.source is Source.SCRIPT}
        context.set_layer("api", Layer(Source.SCRIPT, KEYS_BY_ANY_NAME, mine))
    else:
        refuse_what_a_plugin_cannot_hold(settings)
    return build_plugin(place(settings, count_gpus()))


def accelerator(profile: str | Path | None = None, **overrides: Any) -> Accelerator:
    """Returns an `Accelerator` whose `prepare` shards as asked and verifies it. It has `.settings`.

    Keyword arguments are settings, or `Accelerator`'s own, such as `log_with`.
    """
    from accelerate import Accelerator

    from launcher.distributed.device import place_request, with_this_machines_gpus
    from launcher.parallel.verify import check_machines_agree, check_ranks_agree
    from launcher.scripts.accelerator import ScriptAccelerator

    theirs = inspect.signature(Accelerator).parameters.keys() - KEYS_BY_ANY_NAME.keys()
    theirs -= {"fsdp_plugin", "dynamo_plugin", "parallelism_config"}  # the settings make these
    arguments = {name: overrides.pop(name) for name in theirs & overrides.keys()}
    request = _request(profile, overrides)
    if context := _script_context():
        context.request = replace(context.request, base=request.base)
        context.set_layer("api", request.script[-1])
        return Accelerator(**arguments)
    placement = place_request(with_this_machines_gpus(in_this_process_alone(request)))
    if is_main_process():
        terminal.report(placement.requested.diagnostics)
    sharding = ScriptAccelerator(placement, **arguments)
    check_ranks_agree(placement.requested)
    check_machines_agree(placement.requested, {}, {})
    return sharding


def verify(model: nn.Module, settings: Settings) -> Observation:
    """Returns what the prepared model does, or raises `VerificationError`. Call it on all ranks."""
    from launcher.distributed.device import count_gpus, place
    from launcher.parallel import verify as verification

    verdict = verification.verify(model, place(settings, count_gpus()).settings)
    if is_main_process():
        terminal.report(verdict.differences)
        for key in verdict.pending:
            message = f"{key} is not verified: it shows only in a training pass"
            hint = "launcher.accelerator() and `launcher run` check it there"
            terminal.report([warning("not-verified", message, hint=hint)])
    return verdict.observed


def resumable(
    accelerator: Accelerator,
    output_dir: str | Path,
    *,
    model: nn.Module,
    optimizer: Any,
    save_total_limit: int = 3,
    **others: Any,
) -> AbstractContextManager[Resumable]:
    """Returns a context that gives a training loop a run folder, stops and checksummed checkpoints.

    `others` are saved too, such as a scheduler. Each has `state_dict` and `load_state_dict`.
    """
    from launcher.parallel.accelerator import ShardingAccelerator
    from launcher.scripts.loop import supervised_loop

    if not (isinstance(accelerator, ShardingAccelerator) and accelerator.trained):
        hint = "make it with launcher.accelerator(), or under `launcher run`, and prepare the model"
        raise LauncherError.of(
            "cannot-work",
            "this accelerator has not prepared a model through the launcher",
            hint=hint,
        )
    folder = local_path(output_dir, "a script's output_dir")
    parts = {"model": model, "optimizer": optimizer, **others}
    return supervised_loop(accelerator, folder, save_total_limit, parts)


def _request(profile: str | Path | None, overrides: dict[str, Any]) -> resolution.Request:
    values = ((canonical(key), value, f"{key}=...") for key, value in overrides.items())
    layer = Layer.of(Source.SCRIPT, KEYS_BY_ANY_NAME, values)
    if (context := _script_context()) is None:
        return gather_request(profile, outer=find_accelerate_launch()).with_script(layer)
    request = context.request
    if profile and not any(each.source is Source.PROFILE for each in request.base):
        request = replace(request, base=[read_profile(profile)])
    elif profile:
        message = f"the script's profile {profile} is not used: `launcher run` was given one"
        layer.diagnostics.append(note("set-aside", message))
    return request.with_script(layer)


def _script_context() -> Any:
    """Returns the context of `launcher run`, if any, without the import that would load torch."""
    return getattr(sys.modules.get("launcher.scripts.runner"), "current", None)
