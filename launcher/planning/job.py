"""A job on given hardware, and what any way of running it would cost."""

from dataclasses import dataclass, replace
from functools import cached_property

from launcher.config.settings import Settings
from launcher.model.spec import ModelSpec
from launcher.planning.duration import UTILISATION, step_seconds
from launcher.planning.estimate import Planner
from launcher.planning.hardware import Hardware
from launcher.planning.host import host_memory
from launcher.planning.workload import Load, Workload
from launcher.train.metrics import flops_of
from launcher.train.optimizer import steps_between

_A_LONG_RUN = 10**6  # steps, where the data does not tell


@dataclass(frozen=True)
class Job:
    """Ask it for costs inside `fake_ranks`."""

    blueprint: ModelSpec
    workload: Workload
    hardware: Hardware

    @cached_property
    def planner(self) -> Planner:
        return Planner(self.blueprint, lacks_bf16=self.hardware.has_bf16 is False)

    def with_rows_cut_to(self, length: int) -> "Job":
        other = replace(self, workload=self.workload.cut_to(length))
        vars(other)["planner"] = self.planner  # with all that it has traced
        return other

    def load(self, settings: Settings, batch_size: int) -> Load:
        return self.planner.load(settings, self.workload, batch_size)

    def seconds(self, settings: Settings, load: Load, utilisation: float = UTILISATION[0]) -> float:
        """Of one step."""
        blueprint, census = self.blueprint.under(settings), self.planner.census(settings)
        return step_seconds(blueprint, census, load, self._flops, self.hardware, utilisation)

    def saves_by_the_clock(self, settings: Settings, load: Load) -> bool:
        steps, minutes = self.workload.steps, self.blueprint.recipe.save_minutes
        if not (minutes and steps):
            return bool(minutes)
        return steps * self.seconds(settings, load, UTILISATION[1]) > 60 * minutes

    def host_memory(
        self, settings: Settings, load: Load, peak: float, offloaded: int
    ) -> dict[str, int]:
        return host_memory(
            self.blueprint.under(settings),
            self.planner.census(settings),
            self.planner.census(settings, of_all_ranks=True),
            peak=peak,
            offloaded=offloaded,
            process=self.hardware.process,
            saves_on_the_way=self._saves_by_steps() or self.saves_by_the_clock(settings, load),
        )

    @property
    def steps(self) -> int:
        return self.workload.steps or _A_LONG_RUN

    def _saves_by_steps(self) -> bool:
        recipe, last = self.blueprint.recipe, self.steps
        return 0 < steps_between(recipe.save_steps, last) < last or recipe.load_best_model_at_end

    @cached_property
    def _flops(self) -> float:
        census = self.planner.census(self.blueprint.settings, of_all_ranks=True)
        return flops_of(self.blueprint, census, self.workload.typical)
