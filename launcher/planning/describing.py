"""The job that a command line describes, for commands that start no rank."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from launcher.config.recipe import Recipe, Task
from launcher.config.recipe_rules import global_batch, split_batch
from launcher.config.settings import Settings
from launcher.config.topology import Device
from launcher.diagnostics import Diagnostic, LauncherError
from launcher.distributed.device import place_on
from launcher.model.source import find_model
from launcher.model.spec import ModelSpec
from launcher.model.stored import StoredModel
from launcher.planning.hardware import Hardware
from launcher.planning.job import Job
from launcher.planning.workload import Workload
from launcher.train.setup import PreparedRun, prepare_run


class Description:
    """The model is found and the data is read once, for any number of profiles."""

    def __init__(
        self, task: Task, recipe: Recipe, device: Device, hardware: Callable[[], Hardware]
    ) -> None:
        self._task, self._recipe, self._device, self._hardware = task, recipe, device, hardware
        self._run: PreparedRun | None = None
        self._workloads: dict[int, Workload] = {}

    @property
    def remarks(self) -> tuple[Diagnostic, ...]:
        return self._run.remarks if self._run else ()

    def under(self, asked: Settings) -> Job:
        """With no data, every row has the greatest length."""
        placement = place_on(asked, self._device)
        settings = placement.settings
        recipe = split_batch(self._recipe, settings.data_ranks)
        rows = global_batch(recipe, settings.data_ranks)
        if not recipe.data:
            blueprint = ModelSpec.for_training(self._stored, recipe, settings, self._device)
            workload = Workload.of_full_rows(rows, blueprint.max_length, recipe.max_steps)
            return Job(blueprint, workload, self._hardware())
        self._run = self._run or prepare_run(self._task, placement, recipe, for_training=False)
        if rows not in self._workloads:
            data = replace(self._run.data, order=replace(self._run.data.order, global_batch=rows))
            if too_little := data.too_little():
                raise LauncherError(too_little)
            self._workloads[rows] = Workload.of(replace(self._run, data=data))
        blueprint = self._run.blueprint.under(settings, recipe)
        return Job(blueprint, self._workloads[rows], self._hardware())

    @cached_property
    def _stored(self) -> StoredModel:
        recipe = self._recipe
        return find_model(
            recipe.model, revision=recipe.model_revision, trust_remote_code=recipe.trust_remote_code
        )
