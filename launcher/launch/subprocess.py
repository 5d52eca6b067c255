"""Running `launcher train` as a child process, for `launcher.fit`, `compare` and the server.

A fresh interpreter, because one that has used torch cannot fork ranks.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from types import NoneType
from typing import Any

from launcher.config.layers import Layer, canonical
from launcher.config.options import as_flags
from launcher.config.profile import steers_accelerate, users_variables
from launcher.config.recipe import OPTIONS_BY_ANY_NAME
from launcher.config.recipe_rules import read_recipe, resolve_recipe
from launcher.diagnostics import (
    LauncherError,
    RunError,
    Source,
    VerificationError,
    error,
    has_errors,
)
from launcher.process import STOP_SIGNALS
from launcher.runs.failure import REPORT_VARIABLE, Failure, take_report
from launcher.runs.folder import RunFolder
from launcher.runs.listing import Run, RunSnapshot

# If we end without a word, as a kernel does when it is restarted, the run saves and stops.
_CHILD = """
import os, signal, sys
from launcher.cli import main
from launcher.process import follow
follow(int(sys.argv[1]), lambda: os.kill(os.getpid(), signal.SIGTERM))
sys.exit(main(sys.argv[2:]))
"""
_REFUSALS = {each.exit_status: each for each in (LauncherError, VerificationError)}


def fit_in_a_child(data: Any, profile: str | Path | None, options: Mapping[str, Any]) -> Run:
    said = {canonical(key): _plain(value) for key, value in options.items() if value is not None}
    files = {"profile": profile, "recipe": said.pop("recipe", None)}
    training = _checked(said | {"data": data})
    layers = [read_recipe(Path(files["recipe"]))] if files["recipe"] else []
    recipe = resolve_recipe("train", [*layers, training])
    flags = said | {key: path for key, path in files.items() if path is not None}
    if data is not None:
        sources = [each.model_dump(exclude_none=True) for each in recipe.sources()]
        flags["data_sources"] = json.dumps(sources)
    folder = RunFolder(Path(recipe.output_dir).absolute())
    earlier_launch = _launch_of(folder)
    was_stopped = _train(as_flags(flags))
    if was_stopped and _launch_of(folder) == earlier_launch:  # the folder shows another run, if any
        raise RunError.of("launcher-ended", "a signal stopped the launcher before the run began")
    return RunSnapshot(folder.path)


def _launch_of(folder: RunFolder) -> str | None:
    """The launcher that last started a run in the folder."""
    with suppress(LauncherError, OSError):  # the launcher says what is wrong with the folder
        return folder.record().launch_id
    return None


def _plain(value: Any) -> Any:
    """A sweep's values often come from numpy or torch."""
    return value.tolist() if hasattr(value, "tolist") else value


def _checked(options: Mapping[str, Any]) -> Layer:
    """The training options among them. An error names the argument, and not a flag."""
    if not isinstance(data := options["data"], str | os.PathLike | list | tuple | NoneType):
        message = f"data takes a path, a Hub name or a list of sources, not a {type(data).__name__}"
        hint = "save a dataset first, with save_to_disk(FOLDER)"
        raise LauncherError.of("bad-value", message, hint=hint)
    said = ((key, value, f"{key}=...") for key, value in options.items())
    layer = Layer.of(Source.SCRIPT, OPTIONS_BY_ANY_NAME, said)
    if has_errors(layer.diagnostics):
        raise LauncherError(*layer.diagnostics)
    return layer


def _train(flags: list[str]) -> bool:
    """Returns whether a signal stopped it."""
    variables = {name: value for name, value in os.environ.items() if not steers_accelerate(name)}
    variables |= users_variables() | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "failure.json")
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD, str(os.getpid()), "train", *flags],
            env=variables | {REPORT_VARIABLE: str(report)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # an interrupt reaches it once, through us
        )
        status = _relay_until_it_ends(process)
        if failure := take_report(report):
            raise _REFUSALS.get(status, RunError)(*failure.diagnostics)
    if status and status - 128 not in STOP_SIGNALS:
        raise RunError.of("launcher-ended", f"the launcher ended with status {status}")
    return bool(status)


def _relay_until_it_ends(process: "subprocess.Popen[str]") -> int:
    """Through `sys.stdout`, which a notebook shows. An interrupt is raised once it has saved."""
    interrupt = None
    while True:
        try:
            for line in process.stdout or ():
                print(line, end="", flush=True)
            process.wait()
            break
        except KeyboardInterrupt as raised:
            interrupt = raised
            process.send_signal(signal.SIGINT)
    if interrupt:
        raise interrupt
    return process.returncode


@dataclass(frozen=True)
class Trial:
    metrics: list[dict[str, Any]]
    failure: Failure | None = None

    @property
    def tokens_per_second(self) -> float:
        warm = self.metrics[1:] or self.metrics  # the first step allocates the optimizer's state
        return median(row["tokens_per_second"] for row in warm)

    @property
    def peak_memory_bytes(self) -> int:
        return max(row["peak_memory_bytes"] for row in self.metrics)

    def loss_difference(self, other: "Trial") -> float:
        pairs = zip(self.metrics, other.metrics, strict=True)
        return max(abs(ours["loss"] - theirs["loss"]) for ours, theirs in pairs)


def run_trial(data: Sequence[str], options: Mapping[str, Any], folder: RunFolder) -> Trial:
    words = [*as_flags({**options, "output_dir": folder.path}), "--", *data]
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "failure.json")
        command = [sys.executable, "-m", "launcher", "train", *words]
        done = subprocess.run(command, env=os.environ | {REPORT_VARIABLE: str(report)}, check=False)
        if done.returncode == 0:
            return Trial(folder.metrics())
        ended = error("launcher-ended", f"the launcher ended with status {done.returncode}")
        return Trial([], take_report(report) or Failure(1, (ended,)))
