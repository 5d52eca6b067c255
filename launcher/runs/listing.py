"""A run as people look at it: its name, how it stands, and what it made."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from launcher.config.recipe import RECIPE
from launcher.config.settings import SETTINGS
from launcher.diagnostics import LauncherError, Source, spelled
from launcher.runs.files import evaluations
from launcher.runs.folder import HIDDEN_RUN, RunFolder
from launcher.runs.record import RunRecord
from launcher.storage.bucket import (
    is_in_a_bucket,
    path_of,
)

_FOLDERS_DEEP = 4
_OPTIONS = SETTINGS | RECIPE
# These show in other keys too, or only say where and how often a start was made.
_NO_DIFFERENCE = {"run_name", "distributed_type"} | {
    key for key, each in _OPTIONS.items() if each.per_start
}


@dataclass(frozen=True)
class Run:
    """A run's record, metrics and model, each read from its folder when it is first asked for."""

    folder: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "folder", path_of(self.folder))

    @cached_property
    def record(self) -> dict[str, Any]:
        """The content of run.json."""
        if (record := RunFolder(self.folder).record_json()) is None:
            raise LauncherError.of("no-run", f"there is no run in {self.folder}")
        return record

    @cached_property
    def typed_record(self) -> RunRecord:
        return RunRecord.from_json(self.record)

    @property
    def given_name(self) -> str | None:
        return name if isinstance(name := self.options.get("run_name"), str) else None

    @property
    def name(self) -> str:
        """The run's given name, or else that of its folder, or of its job on a server."""
        return self._name_at(self.folder)

    @property
    def label(self) -> str:
        """The name, which for a branch is that of its run with its number."""
        if self._is_a_branch:
            return f"{self._name_at(self.folder.parent.parent)} (branch {self.folder.name})"
        return self.name

    def _name_at(self, folder: Path) -> str:
        if is_in_a_bucket(folder):
            return self.given_name or folder.name
        folder = Path(os.path.abspath(folder))  # noqa: PTH100
        if folder.match(str(HIDDEN_RUN)):
            return folder.parents[1].name
        is_a_job = folder.name == "run" and (folder.parent / "job.json").is_file()
        return self.given_name or (folder.parent if is_a_job else folder).name

    @property
    def _is_a_branch(self) -> bool:
        return self.folder.parent.name == "branches" and self.folder.name.isdecimal()

    def with_its_branches(self) -> list["Run"]:
        inner = (Run(each.parent) for each in self.folder.glob("branches/*/run.json"))
        branches = (each for each in inner if each._is_a_branch)
        return [self, *sorted(branches, key=lambda each: int(each.folder.name))]

    @cached_property
    def status(self) -> str:
        """One of running, succeeded, stopped and failed, or killed if it recorded no end."""
        if (status := self.typed_record.status) is None:
            raise self._lacks("status")
        if status == "running" and not RunFolder(self.folder).is_locked():
            status = RunFolder(self.folder).record().status  # it may just have ended
            return "killed" if status == "running" else str(status)
        return str(status)

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl, one for each step."""
        return RunFolder(self.folder).metrics()

    @property
    def step(self) -> int:
        """The step that it has reached. A script logs only some, so its end is the record's."""
        logged = RunFolder(self.folder).latest_metrics().get("step", 0)
        is_a_finished_script = self.status == "succeeded" and not self.typed_record.recipe
        return (is_a_finished_script and self.typed_record.last_step) or logged

    @cached_property
    def best_eval_loss(self) -> float | None:
        """The loss of the step that was kept as the best, or else the lowest of all."""
        losses = evaluations(RunFolder(self.folder).metrics_path).values()
        return self.typed_record.best_eval_loss or min(losses, default=None)

    @property
    def warnings(self) -> list[dict[str, Any]]:
        """The warnings that its starts have shown, each with a code, a message and a hint."""
        return self.typed_record.warnings

    @property
    def model_path(self) -> Path | None:
        """The folder of the model or the adapter, once the run has succeeded."""
        model = RunFolder(self.folder).model
        return model if self.status == "succeeded" and model.is_dir() else None

    @cached_property
    def options(self) -> dict[str, Any]:
        """The values of the run's settings and training options, by name."""
        return {key: entry["value"] for key, entry in self._entries.items()}

    @cached_property
    def _entries(self) -> dict[str, Any]:
        try:
            both = self.record["settings"] | self.record.get("recipe", {})
            if rate := self.typed_record.learning_rate:
                both["learning_rate"] = {"value": rate, "source": Source.SCRIPT}
            return {key: {part: both[key][part] for part in ("value", "source")} for key in both}
        except (KeyError, TypeError):
            raise self._lacks("settings") from None

    def _lacks(self, part: str) -> LauncherError:
        message = f"{self.folder / 'run.json'} is not the record of a run: it has no {part}"
        return LauncherError.of("bad-run", message)

    def given(self) -> Iterator[str]:
        """Yields the names of the options that do not have their value by default."""
        return (key for key, entry in self._entries.items() if entry["source"] != Source.DEFAULT)


class RunSnapshot(Run):
    """A run as it stood when this was made, whatever is trained in its folder later."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        for name in ("record", "status", "metrics", "best_eval_loss"):
            getattr(self, name)  # which caches it

    # Two runs may have had the same folder.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def step(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    @property
    def model_path(self) -> Path | None:
        """The folder of this run's model. It raises once a later run has replaced that."""
        if self.status != "succeeded":
            return None
        folder = RunFolder(self.folder)
        then = _result_of(self.typed_record, self.metrics[-1] if self.metrics else {})
        if then != _result_of(folder.record(), folder.latest_metrics()):
            message = f"a later run has taken {self.folder}, so its model is not this run's"
            hint = "give each run a run_name or an output_dir of its own"
            raise LauncherError.of("no-model", message, hint=hint)
        return super().model_path


def _result_of(record: RunRecord, last_step: dict[str, Any]) -> list[Any]:
    """Returns what tells one run's result from another's. No two trainings time a step alike."""
    return [record.best_step, *map(last_step.get, ("step", "loss", "step_seconds"))]


def find_runs(folder: Path) -> list[Run]:
    """Returns the runs in and below a folder, itself included. A link to one of them adds none."""
    by_place: dict[Path, Run] = {}
    for run in sorted(_runs_in(folder, _FOLDERS_DEEP), key=lambda run: run.folder.is_symlink()):
        by_place.setdefault(run.folder.resolve(), run)
    return sorted(by_place.values(), key=lambda run: run.folder)


def _runs_in(folder: Path, depth: int) -> Iterator[Run]:
    if is_in_a_bucket(folder):
        yield from _runs_in_a_bucket(folder, depth)
        return
    if os.path.isfile(RunFolder(folder).record_path):
        yield Run(folder)
    elif os.path.isfile(RunFolder(folder / HIDDEN_RUN).record_path):
        yield Run(folder / HIDDEN_RUN)
    if depth and os.path.isdir(folder) and os.access(folder, os.R_OK | os.X_OK):
        inner = (each for each in sorted(folder.iterdir()) if not each.name.startswith("."))
        for each in inner:
            if os.path.isdir(each) and not RunFolder(folder).owns(each.name):
                yield from _runs_in(each, depth - 1)


def _runs_in_a_bucket(folder: Path, depth: int) -> Iterator[Run]:
    inner = [each for each in folder.iterdir() if not each.name.startswith(".")]
    if RunFolder(folder).record_path in inner:
        yield Run(folder)
    elif depth:
        for each in inner:
            yield from _runs_in_a_bucket(each, depth - 1)


def differences(runs: Sequence[Run]) -> dict[Run, dict[str, Any]]:
    """Returns each run's values of the options that any was given, and that not all share."""

    def value(run: Run, key: str) -> Any:
        # A run lacks the options that are newer than it, and a script has no recipe.
        known = _OPTIONS if run.typed_record.recipe else SETTINGS
        return run.options.get(key, known[key].default if key in known else None)

    given = dict.fromkeys(key for run in runs for key in run.given() if key not in _NO_DIFFERENCE)
    keys = [key for key in given if len({spelled(value(run, key)) for run in runs}) > 1]
    return {run: {key: value(run, key) for key in keys} for run in runs}
