"""Runs `launcher train` as a child process, for `launcher.fit`, `compare` and the server.

The child is a fresh interpreter, because one that has used torch cannot fork ranks.
"""

import json
import os
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from subprocess import DEVNULL, PIPE, STDOUT, Popen
from types import NoneType
from typing import Any

from launcher.config.layers import Layer, canonical
from launcher.config.options import as_flags
from launcher.config.profile import steers_accelerate, users_variables
from launcher.config.recipe import OPTIONS_BY_ANY_NAME
from launcher.config.recipe_rules import read_recipe, resolve_recipe
from launcher.diagnostics import LauncherError, RunError, Source, VerificationError, has_errors
from launcher.process import STOP_SIGNALS
from launcher.runs.failure import REPORT_VARIABLE, Failure, take_report
from launcher.runs.folder import RunFolder
from launcher.runs.listing import Run, RunSnapshot
from launcher.storage.bucket import (
    path_of,
)

# If the parent ends abruptly, as a kernel does when it is restarted, the run saves and stops.
_CHILD = """
import os, signal, sys
from launcher.cli import main
from launcher.process import follow
follow(int(sys.argv[1]), lambda: os.kill(os.getpid(), signal.SIGTERM))
sys.exit(main(sys.argv[2:]))
"""
_REFUSALS = {each.exit_status: each for each in (LauncherError, VerificationError)}


def start_launcher(
    words: Sequence[str],
    report: Path,
    variables: Mapping[str, str | None],
    program: Sequence[str] = ("-m", "launcher"),
    **options: Any,
) -> Popen[str]:
    """Starts `launcher WORDS`, which writes any failure to `report`. `options` are Popen's.

    It inherits our environment, without accelerate's variables and those that are None here.
    """
    inherited = {name: value for name, value in os.environ.items() if not steers_accelerate(name)}
    env = {**inherited, **variables, REPORT_VARIABLE: str(report)}
    return Popen(
        [sys.executable, "-P", *program, *words],  # -P: no file in its folder is taken for a module
        env={name: value for name, value in env.items() if value is not None},
        start_new_session=True,  # an interrupt reaches it once, through us
        encoding="utf-8",
        errors="replace",
        **options,
    )


def fit_in_a_child(data: Any, profile: str | Path | None, options: Mapping[str, Any]) -> Run:
    given = {canonical(key): _to_python(raw) for key, raw in options.items() if raw is not None}
    files = {"profile": profile, "recipe": given.pop("recipe", None)}
    training = _training_layer(given | {"data": data})
    layers = [read_recipe(Path(files["recipe"]))] if files["recipe"] else []
    recipe = resolve_recipe("train", [*layers, training])
    flags = given | {key: path for key, path in files.items() if path is not None}
    if data is not None:
        sources = [each.model_dump(exclude_none=True) for each in recipe.sources()]
        flags["data_sources"] = json.dumps(sources)
    folder = RunFolder(path_of(recipe.output_dir).absolute())
    earlier_launch = _launch_id(folder)
    status, failure = _train(as_flags(flags), stdin=DEVNULL, stdout=PIPE, stderr=STDOUT)
    if failure:
        raise _REFUSALS.get(status, RunError)(*failure.diagnostics)
    if status and status - 128 not in STOP_SIGNALS:
        raise _ended_with(status)
    if status and _launch_id(folder) == earlier_launch:  # the folder shows another run, if any
        raise RunError.of("launcher-ended", "a signal stopped the launcher before the run began")
    return RunSnapshot(folder.path)


def _launch_id(folder: RunFolder) -> str | None:
    """Returns the id of the launcher that last started a run in the folder."""
    with suppress(LauncherError, OSError):  # the launcher says what is wrong with the folder
        return folder.record().launch_id
    return None


def _to_python(value: Any) -> Any:
    """Converts a value of numpy or torch, where a sweep's values often come from."""
    return value.tolist() if hasattr(value, "tolist") else value


def _training_layer(options: Mapping[str, Any]) -> Layer:
    """Reads the training options. An error names the argument, and not a flag."""
    if not isinstance(data := options["data"], str | os.PathLike | list | tuple | NoneType):
        message = f"data takes a path, a Hub name or a list of sources, not a {type(data).__name__}"
        hint = "save a dataset first, with save_to_disk(FOLDER)"
        raise LauncherError.of("bad-value", message, hint=hint)
    values = ((key, value, f"{key}=...") for key, value in options.items())
    layer = Layer.of(Source.SCRIPT, OPTIONS_BY_ANY_NAME, values)
    if has_errors(layer.diagnostics):
        raise LauncherError(*layer.diagnostics)
    return layer


@dataclass(frozen=True)
class Trial:
    """A short run under one profile, for `launcher compare`."""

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
    status, failure = _train([*as_flags({**options, "output_dir": folder.path}), "--", *data])
    if status == 0:
        return Trial(folder.metrics())
    return Trial([], failure or Failure(1, _ended_with(status).diagnostics))


def _train(words: list[str], **streams: Any) -> tuple[int, Failure | None]:
    """Runs `launcher train` to its end, and returns its status and the failure that it reported."""
    variables = users_variables() | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    if streams:
        variables |= {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
    with tempfile.TemporaryDirectory() as scratch:
        report, program = Path(scratch, "failure.json"), ("-c", _CHILD, str(os.getpid()))
        process = start_launcher(["train", *words], report, variables, program, **streams)
        return _wait_and_relay(process), take_report(report)


def _wait_and_relay(process: Popen[str]) -> int:
    """Prints piped output, which a notebook then shows. Raises an interrupt after the save."""
    interrupt = None
    while True:
        try:
            for line in process.stdout or ():
                print(line, end="", flush=True)
            status = process.wait()
            break
        except KeyboardInterrupt as raised:
            interrupt = raised
            process.send_signal(signal.SIGINT)
    if interrupt:
        raise interrupt
    return status


def _ended_with(status: int) -> RunError:
    return RunError.of("launcher-ended", f"the launcher ended with status {status}")
