"""The job that a command line describes, and what each way of running it would cost."""

from collections.abc import Callable
from dataclasses import dataclass, replace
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
from launcher.planning.memory_model import Planner, host_memory
from launcher.planning.time_model import UTILISATION, step_seconds
from launcher.planning.workload import Load, Workload
from launcher.train.metrics import flops_of
from launcher.train.optimizer import steps_between
from launcher.train.setup import PreparedRun, prepare_run

_A_LONG_RUN = 10**6  # steps, where the data does not tell


@dataclass(frozen=True)
class PlannedJob:
    """Ask it for costs inside `fake_ranks`."""

    spec: ModelSpec
    workload: Workload
    hardware: Hardware

    @cached_property
    def planner(self) -> Planner:
        return Planner(self.spec, lacks_bf16=self.hardware.has_bf16 is False)

    def with_rows_cut_to(self, length: int) -> "PlannedJob":
        other = replace(self, workload=self.workload.cut_to(length))
        vars(other)["planner"] = self.planner  # with all that it has traced
        return other

    def load(self, settings: Settings, batch_size: int) -> Load:
        return self.planner.load(settings, self.workload, batch_size)

    def seconds(self, settings: Settings, load: Load, utilisation: float = UTILISATION[0]) -> float:
        """Of one step."""
        spec, stats = self.spec.under(settings), self.planner.stats(settings)
        return step_seconds(spec, stats, load, self._flops, self.hardware, utilisation)

    def saves_by_the_clock(self, settings: Settings, load: Load) -> bool:
        steps, minutes = self.workload.steps, self.spec.recipe.save_minutes
        if not (minutes and steps):
            return bool(minutes)
        return steps * self.seconds(settings, load, UTILISATION[1]) > 60 * minutes

    def host_memory(
        self, settings: Settings, load: Load, peak: float, offloaded: int
    ) -> dict[str, int]:
        return host_memory(
            self.spec.under(settings),
            self.planner.stats(settings),
            self.planner.stats(settings, of_all_ranks=True),
            peak=peak,
            offloaded=offloaded,
            process=self.hardware.process,
            saves_on_the_way=self._saves_by_steps() or self.saves_by_the_clock(settings, load),
        )

    @property
    def steps(self) -> int:
        return self.workload.steps or _A_LONG_RUN

    def _saves_by_steps(self) -> bool:
        recipe, last = self.spec.recipe, self.steps
        return 0 < steps_between(recipe.save_steps, last) < last or recipe.load_best_model_at_end

    @cached_property
    def _flops(self) -> float:
        stats = self.planner.stats(self.spec.settings, of_all_ranks=True)
        return flops_of(self.spec, stats, self.workload.typical)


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

    def under(self, asked: Settings) -> PlannedJob:
        """With no data, every row has the greatest length."""
        placement = place_on(asked, self._device)
        settings = placement.settings
        recipe = split_batch(self._recipe, settings.data_ranks)
        rows = global_batch(recipe, settings.data_ranks)
        if not recipe.data:
            spec = ModelSpec.for_training(self._stored, recipe, settings, self._device)
            workload = Workload.of_full_rows(rows, spec.max_length, recipe.max_steps)
            return PlannedJob(spec, workload, self._hardware())
        self._run = self._run or prepare_run(self._task, placement, recipe, for_training=False)
        if rows not in self._workloads:
            data = self._run.data.with_global_batch(rows)
            if too_little := data.too_little():
                raise LauncherError(too_little)
            self._workloads[rows] = Workload.of(replace(self._run, data=data))
        spec = self._run.spec.under(settings, recipe)
        return PlannedJob(spec, self._workloads[rows], self._hardware())

    @cached_property
    def _stored(self) -> StoredModel:
        recipe = self._recipe
        return find_model(
            recipe.model, revision=recipe.model_revision, trust_remote_code=recipe.trust_remote_code
        )
