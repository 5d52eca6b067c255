"""The trackers of `--report_to`. Each has a thread, so that training never depends on one."""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal, cast

from accelerate.tracking import LOGGER_TYPE_TO_CLASS

from launcher import terminal
from launcher.config.recipe import Recipe
from launcher.config.recipe_rules import as_a_folder_name
from launcher.diagnostics import spelled, warning
from launcher.redaction import redact
from launcher.runs.folder import RunFolder
from launcher.runs.listing import Run
from launcher.storage.bucket import (
    path_of,
)
from launcher.train.setup import PreparedRun

Ending = Literal["FINISHED", "KILLED", "FAILED"]  # in MLflow's words; a stopped run is KILLED

SECONDS_TO_FINISH, SECONDS_TO_RETRY = 30.0, 10.0
_TRIES_A_STEP = 3
_ID_TAG = "fsdp_launcher_id"


class Trackers:
    """Sends the metrics of a run that has `done` steps behind it to all its trackers."""

    def __init__(self, run: PreparedRun, done: int) -> None:
        kinds = dict.fromkeys(map(str.lower, run.recipe.report_to))
        self._senders = [_Sender(kind, run, done) for kind in kinds]

    def log(self, step: int, metrics: dict[str, Any]) -> None:
        for sender in self._senders:
            sender.queue.put((step, metrics))

    def finish(self, ending: Ending) -> None:
        deadline = time.monotonic() + SECONDS_TO_FINISH
        for sender in self._senders:
            sender.queue.put(ending)
        for sender in self._senders:
            sender.join(max(deadline - time.monotonic(), 0))
            if sender.is_alive():
                sender.warn(f"it has not taken the last steps within {SECONDS_TO_FINISH:g} s")


class _Sender(threading.Thread):
    def __init__(self, kind: str, run: PreparedRun, done: int) -> None:
        super().__init__(daemon=True)
        self.queue: SimpleQueue[tuple[int, dict[str, Any]] | Ending] = SimpleQueue()
        self._kind, self._has_warned = kind, False
        self._id = run.folder.record().tracker_id
        values = run.placement.requested.values() | run.recipe.values()
        self._values = {key: spelled(value) for key, value in values.items()}
        run.folder.trackers.mkdir(parents=True, exist_ok=True)
        place = run.folder.trackers.absolute()
        self._arguments, variables = _tracker_config(kind, place, run.recipe, done, self._id)
        for variable, value in variables.items():
            os.environ.setdefault(variable, value)
        self.start()

    def run(self) -> None:
        while not self._succeeds(self._open):
            time.sleep(SECONDS_TO_RETRY)
        while isinstance(item := self.queue.get(), tuple):
            for _ in range(_TRIES_A_STEP):
                if self._succeeds(self._tracker.log, item[1], step=item[0]):
                    break
                time.sleep(SECONDS_TO_RETRY)
        self._succeeds(self._close, item)

    def warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = redact(f"{self._kind} may lack some steps: {cause}")
            hint = "training does not depend on it, and metrics.jsonl has every step"
            terminal.report([warning("tracker-failed", message, hint=hint)])

    def _succeeds(self, action: Any, *arguments: Any, **options: Any) -> bool:
        try:
            action(*arguments, **options)
        except Exception as raised:  # each tracker has classes of its own
            self.warn(f"{type(raised).__name__}: {raised}"[:300])
            return False
        return True

    def _open(self) -> None:
        self._tracker = tracker = LOGGER_TYPE_TO_CLASS[self._kind](**self._arguments)
        if self._kind == "mlflow":
            self._open_mlflow(tracker)
        else:
            tracker.start()
            tracker.store_init_configuration(self._values)

    def _open_mlflow(self, tracker: Any) -> None:
        """MLflow chooses a run's id itself, so ours is a tag. It lets no parameter change."""
        import mlflow

        if not (active := mlflow.active_run()):  # else an earlier try has come so far
            tracker.run_id = tracker.run_id or _mlflow_run(tracker.experiment_name, self._id)
            tracker.start()
            active = tracker.active_run
        mlflow.set_tag(_ID_TAG, self._id)
        if not active.data.params:
            tracker.store_init_configuration(self._values)

    def _close(self, ending: Ending) -> None:
        if self._kind == "mlflow":
            import mlflow

            mlflow.end_run(ending)
        elif self._kind == "wandb":
            if ending == "KILLED":
                self._tracker.run.mark_preempting()
            self._tracker.run.finish(exit_code=int(ending != "FINISHED"))
        else:
            self._tracker.finish()


def mark_as_failed(recipe: Recipe) -> None:
    """Ends the run in MLflow, for a rank 0 that was killed. wandb notices that by itself."""
    if "mlflow" not in map(str.lower, recipe.report_to):
        return

    def mark() -> None:
        with suppress(Exception), (folder := RunFolder(path_of(recipe.output_dir))).locked():
            import mlflow

            place, record = folder.trackers.absolute(), folder.record()
            arguments, variables = _tracker_config("mlflow", place, recipe, 0, None)
            mlflow.set_tracking_uri((variables | dict(os.environ))["MLFLOW_TRACKING_URI"])
            project = os.environ.get("MLFLOW_EXPERIMENT_NAME", arguments["experiment_name"])
            if record.status == "failed" and (run := _mlflow_run(project, record.tracker_id)):
                mlflow.MlflowClient().set_terminated(run, "FAILED")

    (thread := threading.Thread(target=mark, daemon=True)).start()
    thread.join(SECONDS_TO_FINISH)


def _mlflow_run(experiment: str, our_id: str | None) -> str | None:
    import mlflow

    search = {"filter_string": f"tags.{_ID_TAG} = '{our_id}'", "experiment_names": [experiment]}
    runs: Any = mlflow.search_runs(**cast(Any, search), output_format="list")
    return runs[0].info.run_id if runs else None


def _tracker_config(
    kind: str, place: Path, recipe: Recipe, done: int, run_id: str | None
) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns a tracker's arguments and default environment. Most call a project `run_name`."""
    name = Run(path_of(recipe.output_dir)).name
    project = recipe.project or os.environ.get("WANDB_PROJECT") or "fsdp-launcher"
    here, usual = str(place), {"run_name": project}
    for_wandb = {
        "name": recipe.run_name or os.environ.get("WANDB_NAME") or name,
        "dir": os.environ.get("WANDB_DIR", here),
        "id": os.environ.get("WANDB_RUN_ID", run_id),
        "resume": os.environ.get("WANDB_RESUME", "allow"),
    }
    known: dict[str, tuple[dict[str, Any], dict[str, str]]] = {
        "tensorboard": (
            {"run_name": as_a_folder_name(recipe.run_name or ""), "logging_dir": here}
            | {"purge_step": done and done + 1},  # hides what an earlier start logged after it
            {},
        ),
        "wandb": (usual | for_wandb, {}),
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
