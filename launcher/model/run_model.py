"""The model that a run's folder stands for, and whether the run has trained past it."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.diagnostics import LauncherError
from launcher.model.belongings import CONFIG
from launcher.model.provenance import Provenance
from launcher.model.stored import ADAPTER_CONFIG
from launcher.runs.checkpoints import MANIFEST, TENSORS, list_checkpoints
from launcher.runs.files import finish_replacing
from launcher.runs.folder import RunFolder
from launcher.runs.run import Run


def model_named_by(name: str) -> str:
    """For a run's folder, the folder of its result. Any other name stays as it is."""
    if os.path.isfile(Path(name, MANIFEST)) and os.path.isdir(Path(name, TENSORS)):
        hint = f"make one of it with `launcher export {name} OUT`, or use --resume_from_checkpoint"
        raise LauncherError.of("no-model", f"{name} is a checkpoint, not a model", hint=hint)
    run = RunFolder(Path(name))
    if any(os.path.exists(run.path / each) for each in (CONFIG, ADAPTER_CONFIG)):
        _refuse_a_scripts_stale_model(run, run.path)
        _refuse_a_scripts_stale_model(RunFolder(run.path / "launcher"), run.path)
        return name
    if not os.path.isfile(run.record_path):
        return name
    with suppress(OSError):
        finish_replacing(run.model)
    export = f"make a model of a checkpoint: launcher export {name} OUT"
    if not run.model.is_dir():
        hint = f"finish it with --resume, or {export}"
        raise LauncherError.of("no-model", f"the run in {name} has saved no model yet", hint=hint)
    if "recipe" not in (record := run.record() or {}):
        _refuse_a_scripts_stale_model(run, run.model)
    elif record.get("status") != "succeeded" and not _is_up_to_date(run):
        seen = Run(run.path)
        message = (
            f"the run in {name} went on after it saved {run.model}: "
            f"it is at step {seen.step}, and its status is {seen.status}"
        )
        hint = f"finish it with --resume, or {export}; for the earlier result, name {run.model}"
        raise LauncherError.of("stale-model", message, hint=hint)
    return str(run.model)


def progress_of(run: RunFolder) -> dict[str, Any]:
    """How far a run has trained. A step's number alone may recur, after an earlier checkpoint."""
    latest = run.latest_metrics()
    return {key: latest.get(key) for key in ("step", "loss", "learning_rate")}


def _is_up_to_date(run: RunFolder) -> bool:
    """Whether the run has taken no step since `model/`. An earlier release's does not tell."""
    return Provenance.read(run.model).trained_to == progress_of(run)


def _refuse_a_scripts_stale_model(run: RunFolder, model: Path) -> None:
    """A script saves its model itself, so only the files' times tell what came later."""
    record: dict[str, Any] = {}
    with suppress(LauncherError):  # a model's folder may hold a run.json of someone else's
        record = run.record() or {}
    if record.get("task") != "run" or record.get("status") == "succeeded":
        return
    checkpoints = list_checkpoints(run.checkpoints)
    for output_dir in {run.path, model}:
        checkpoints += list_checkpoints(output_dir, "checkpoint")
    saved = _last_written([*model.glob("*.safetensors"), *model.glob("*model*.bin")])
    if saved and _last_written(each.path / MANIFEST for each in checkpoints) > saved:
        message = f"the script in {run.path} went on after it saved its model, and has not finished"
        hint = "finish it with --resume; for the earlier result, copy the model without run.json"
        raise LauncherError.of("stale-model", message, hint=hint)


def _last_written(paths: Iterable[Path]) -> float:
    return max((path.stat().st_mtime for path in paths if path.exists()), default=0)
