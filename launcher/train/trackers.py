"""accelerate's trackers, with the run's name, and with their files inside its folder."""

import os
from pathlib import Path
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from launcher.config.recipe import Recipe
from launcher.config.recipe_rules import as_a_folder_name
from launcher.config.settings import Settings
from launcher.diagnostics import LauncherError, spelled
from launcher.runs.folder import RunFolder
from launcher.runs.run import Run


def check_trackers(recipe: Recipe) -> None:
    installed = [str(each) for each in get_available_trackers()] if recipe.report_to else []
    for name in recipe.report_to:
        if name.lower() not in installed:
            hint = f"install it; accelerate finds {', '.join(installed) or 'no tracker'} here"
            raise LauncherError.of("bad-value", f"report_to: {name} is not installed", hint=hint)


def start_trackers(folder: RunFolder, settings: Settings, recipe: Recipe, done: int) -> list[Any]:
    """Call it on the first rank, with so many steps `done`."""
    values = {key: spelled(value) for key, value in (settings.values() | recipe.values()).items()}
    trackers = []
    for kind in dict.fromkeys(map(str.lower, recipe.report_to)):
        folder.trackers.mkdir(parents=True, exist_ok=True)
        arguments, variables = _set_up(kind, folder.trackers.absolute(), recipe, done)
        for variable, value in variables.items():
            os.environ.setdefault(variable, value)
        trackers.append(tracker := LOGGER_TYPE_TO_CLASS[kind](**arguments))
        tracker.start()
        tracker.store_init_configuration(values)
    return trackers


def _set_up(
    kind: str, place: Path, recipe: Recipe, done: int
) -> tuple[dict[str, Any], dict[str, str]]:
    """Its arguments, and its variables unless they are set. Most call a project `run_name`."""
    name = Run(Path(recipe.output_dir)).name
    project = recipe.project or os.environ.get("WANDB_PROJECT") or "fsdp-launcher"
    in_wandb = recipe.run_name or os.environ.get("WANDB_NAME") or name
    here, usual = str(place), {"run_name": project}
    known: dict[str, tuple[dict[str, Any], dict[str, str]]] = {
        "tensorboard": (
            {"run_name": as_a_folder_name(recipe.run_name or ""), "logging_dir": here}
            | {"purge_step": done and done + 1},  # hides what an earlier start logged after it
            {},
        ),
        "wandb": (usual | {"name": in_wandb, "dir": os.environ.get("WANDB_DIR", here)}, {}),
        "mlflow": (
            {"experiment_name": project, "run_name": name, "logging_dir": here},
            {"MLFLOW_TRACKING_URI": f"sqlite:///{place / 'mlflow.db'}"},
        ),
        "trackio": (usual | {"name": name}, {"TRACKIO_DIR": here}),
        "swanlab": (usual | {"experiment_name": name, "logdir": here}, {}),
        "aim": ({"run_name": name, "logging_dir": here, "experiment": project}, {}),
        "dvclive": ({"dir": str(place / "dvclive"), "exp_name": name}, {}),
        "clearml": (usual, {"CLEARML_TASK": name}),
        "comet_ml": (usual, {"COMET_EXPERIMENT_NAME": name, "COMET_OFFLINE_DIRECTORY": here}),
    }
    return known.get(kind, (usual, {}))
