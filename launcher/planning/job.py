"""The job that a command line describes, and what each way of running it would cost."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from launcher.config.recipe import Recipe, Task
from launcher.config.recipe_rules import global_batch, split_batch
from launcher.config.settings import Settings
from launcher.config.topology import Device
from launcher.data.loader import spread
from launcher.diagnostics import Diagnostic, LauncherError
from launcher.distributed.device import place_on
from launcher.model.source import find_model
from launcher.model.spec import ModelSpec
from launcher.model.stored import StoredModel
from launcher.planning.hardware import Hardware
from launcher.planning.memory_model import Load, Planner, lost_to_rounding, rows_of
from launcher.planning.time_model import UTILISATION, step_seconds
from launcher.train.metrics import flops_of
from launcher.train.optimizer import checkpoint_bytes, state_bytes, steps_between
from launcher.train.setup import PreparedRun, prepare_run

_A_LONG_RUN = 10**6  # steps, where the data does not tell
_FOR_CUDA = 2 * 2**30  # its libraries and NCCL's buffers in a process: an allowance


@dataclass(frozen=True, eq=False)
class Workload:
    """The lengths of a job's steps, in items: rows, or packs of rows."""

    global_batch: int
    heaviest: list[np.ndarray]  # a few steps, as the lengths of their items
    typical: np.ndarray  # the lengths of one step's rows
    steps: int | None = None
    tokens: int | None = None  # in all of them
    _splits: dict[Any, tuple[tuple[int, ...], float]] = field(default_factory=dict, repr=False)

    @classmethod
    def of_full_rows(cls, global_batch: int, length: int, steps: int | None = None) -> Self:
        step = np.full(global_batch, length)
        return cls(global_batch, [step], step, steps, steps and steps * global_batch * length)

    @classmethod
    def of(cls, run: PreparedRun) -> Self:
        """Returns the workload of the whole run, even if a part of it is done."""
        last = run.last_step({})
        heaviest, typical, tokens = run.data.step_lengths(last)
        return cls(run.data.global_batch, heaviest, typical, last, tokens)

    def cut_to(self, length: int) -> "Workload":
        heaviest = [np.minimum(step, length) for step in self.heaviest]
        return Workload(self.global_batch, heaviest, np.minimum(self.typical, length))

    def load(self, data_ranks: int, batch_size: int, *, packed: bool) -> Load:
        """Splits the steps. `packed` is whether the model takes a micro-batch as one sequence."""
        grad_accum = math.ceil(self.global_batch / (data_ranks * batch_size))
        if (key := (data_ranks, grad_accum, packed)) not in self._splits:
            tables = [_token_table(step, data_ranks, batch_size, packed) for step in self.heaviest]
            tokens = max(int(table.max()) for table in tables)
            longest = max(int(step.max()) for step in self.heaviest)
            rows = list(rows_of(tokens, longest))
            if len(rows) > 1 and not packed and any(np.ptp(step) for step in self.heaviest):
                rows[-1] -= 1  # padding brings a mask
            waste = tables[0].max(axis=0).sum() * data_ranks / self.heaviest[0].sum()
            self._splits[key] = tuple(rows), float(waste)
        return Load(batch_size, grad_accum, *self._splits[key])


def _token_table(lengths: np.ndarray, ranks: int, batch_size: int, packed: bool) -> np.ndarray:
    """Returns the tokens of each rank in each micro-batch, padding included."""

    def tokens(rows: list[int]) -> int:
        return lengths[rows].sum() if packed else len(rows) * lengths[rows].max(initial=0)

    shares = spread(np.arange(len(lengths)), lengths, ranks, batch_size, by_tokens=packed)
    return np.array([[tokens(rows) for rows in share] for share in shares])


@dataclass(frozen=True)
class PlannedJob:
    """A model, its workload and the hardware. Ask it for costs inside `fake_ranks`."""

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
        packed = self.planner.stats(settings).fast_path["packed"]
        return self.workload.load(settings.data_ranks, batch_size, packed=packed)

    def seconds(self, settings: Settings, load: Load, utilisation: float = UTILISATION[0]) -> float:
        """Returns the seconds of one optimizer step."""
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
        """Returns machine 0's memory, the most of any, in parts. `peak` is a rank's tensors'."""
        spec, stats = self.spec.under(settings), self.planner.stats(settings)
        whole = self.planner.stats(settings, of_all_ranks=True)
        ranks, on_cpus = settings.ranks_per_machine, spec.device == "cpu"
        state = state_bytes(spec, stats)
        rounding = lost_to_rounding(spec, stats) if offloaded and not on_cpus else 0
        stepping = ranks * (peak + offloaded if on_cpus else offloaded)
        resting = ranks * (state["parameters"] + state["optimizer"]) if on_cpus or offloaded else 0
        copies: float = checkpoint_bytes(spec, whole)
        is_sharded = settings.fsdp_state_dict_type == "SHARDED_STATE_DICT"
        if is_sharded:  # of each shard one, which stays while the next steps run
            copies *= min(ranks / (settings.num_processes // settings.mesh.replicas), 1)
        saving: float = resting + 4 * whole.largest
        saves_on_the_way = self._saves_by_steps() or self.saves_by_the_clock(settings, load)
        if saves_on_the_way and is_sharded:
            saving = stepping + copies
        elif saves_on_the_way or spec.recipe.save_at_end:
            saving = resting + copies
        loads_whole = not settings.fsdp_cpu_ram_efficient_loading
        loading = ranks * (whole.frozen_bytes + 4 * whole.trained) if loads_whole else 0
        return {
            "processes": ranks * (self.hardware.process + (0 if on_cpus else _FOR_CUDA)),
            "tensors": int(stepping),
            "pinned_rounding": ranks * rounding,
            "saving_or_loading": int(max(saving, loading, stepping) - stepping),
        }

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
    """Makes a `PlannedJob` for any settings, finding the model and reading the data only once."""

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
        """Returns the job under these settings. With no data, every row has the greatest length."""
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
        return find_model(recipe.model, recipe.model_revision, recipe.trust_remote_code)
