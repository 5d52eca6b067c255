"""The job that a command line describes, and the time and memory that each way to run it costs.

The time model is good enough to rank candidates, and to give hours as a range. It assumes ring
algorithms: in an all-gather or reduce-scatter of n ranks, each sends (n - 1) / n.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from launcher.config.recipe import Recipe, Task
from launcher.config.recipe_rules import global_batch, split_batch
from launcher.config.settings import MODEL_PARALLEL_SIZES, Settings
from launcher.config.topology import Device
from launcher.data.loader import spread
from launcher.diagnostics import Diagnostic, LauncherError
from launcher.distributed.device import DTYPES, place_on
from launcher.model.source import find_model_to_train
from launcher.model.spec import ModelSpec, ModelStats
from launcher.model.stored import StoredModel
from launcher.planning.hardware import Hardware
from launcher.planning.memory_model import Load, Planner, lost_to_rounding, rows_of
from launcher.train.metrics import flops_of
from launcher.train.optimizer import checkpoint_bytes, state_bytes
from launcher.train.schedule import steps_between
from launcher.train.setup import PreparedRun, prepare_run

_A_LONG_RUN = 10**6  # steps, where the data does not tell
_FOR_CUDA = 2 * 2**30  # its libraries and NCCL's buffers in a process: an allowance

UTILISATION = (0.5, 0.25)  # of the hardware's arithmetic, in a good case and in a poor one
_BYTES_OF_AN_UPDATE = 32  # read and written, for each trained parameter
_HOST_BYTES_A_SECOND, _OFFLOAD_BYTES_A_SECOND = 1e10, 1.2e10
_SPLIT_LAYERS_SLOW_BY = 1.1  # smaller products, and more calls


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


class Traffic(NamedTuple):
    sent: int
    between_machines: int
    of_activations: int  # which no computation hides
    scattered: int


def traffic_of(spec: ModelSpec, stats: ModelStats, load: Load) -> Traffic:
    settings, grad_accum = spec.settings, load.grad_accum
    (replicas, shards), expert_ranks = settings.mesh, settings.fsdp_expert_parallel_size
    # The experts of other expert ranks are neither gathered nor reduced here.
    own = stats.as_gathered(expert_ranks)
    if settings.effective_strategy.reshards:
        gathered = grad_accum * (own.elements + sum(own.blocks))
    else:
        gathered = own.elements * (1 if settings.fsdp_version == 2 else grad_accum)
    weights = gathered * DTYPES[settings.compute_dtype].itemsize
    all_gradients = stats.trained * DTYPES[settings.reduce_dtype].itemsize
    gradients = all_gradients * own.elements // stats.elements
    activations = _of_activations(spec, len(stats.blocks), load) + _to_experts(spec, stats, load)
    within = (weights + grad_accum * gradients) * (shards - 1) // shards + activations
    across = 2 * all_gradients // shards * (replicas - 1) // replicas
    group = shards * settings.parallelism_config_tp_size
    crossing = across + within if group > settings.ranks_per_machine else across
    crossing = crossing if settings.num_machines > 1 else 0
    scattered = grad_accum * gradients * (shards - 1) // shards
    return Traffic(within + across, crossing, activations, scattered)


def _to_experts(spec: ModelSpec, stats: ModelStats, load: Load) -> int:
    """Returns the bytes of expert ranks' all-to-alls, which take each token there and back."""
    settings, config = spec.settings, spec.stored.config.get_text_config()
    ranks, layers = settings.fsdp_expert_parallel_size, sum(map(bool, stats.experts_of_blocks))
    if ranks == 1:
        return 0
    tokens = load.grad_accum * load.tokens // settings.parallelism_config_cp_size
    routed = tokens * (getattr(config, "num_experts_per_tok", None) or 1) * config.hidden_size
    each_way = routed * DTYPES[settings.compute_dtype].itemsize * (ranks - 1) // ranks
    return 2 * each_way * (2 * layers + settings.recomputed(layers))


def _of_activations(spec: ModelSpec, blocks: int, load: Load) -> int:
    """Returns the bytes of tensor ranks' all-reduces and context ranks' all-to-alls."""
    settings = spec.settings
    tensor, context = (getattr(settings, key) for key in MODEL_PARALLEL_SIZES)
    if tensor * context == 1:
        return 0
    config = spec.stored.config.get_text_config()
    tokens = load.grad_accum * load.tokens // context
    hidden = tokens * config.hidden_size * DTYPES[settings.compute_dtype].itemsize
    shared = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    traded = 2 + 2 * shared / config.num_attention_heads
    each_way = 4 * (tensor - 1) / tensor + traded * (context - 1) / context / tensor
    return int(hidden * each_way * (2 * blocks + settings.recomputed(blocks)))


@dataclass(frozen=True)
class Speeds:
    """Round figures for one rank, in bytes a second."""

    memory: float
    within_a_machine: float
    between_machines: float
    hidden: float  # the share of traffic that can run beside the computation
    seconds_a_block: float  # in each micro-batch, however few its tokens


SPEEDS = {
    "cuda": Speeds(1e12, 1e11, 2.5e10, hidden=0.75, seconds_a_block=1.5e-3),
    "cpu": Speeds(_HOST_BYTES_A_SECOND, 4e8, 1e8, hidden=0.0, seconds_a_block=8e-3),
}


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
        hardware, speeds, blocks = self.hardware, SPEEDS[self.hardware.device], len(stats.blocks)
        again = 1 + settings.recomputed(blocks) / blocks / 3  # forward is a third of the work
        own_flops = self._flops * load.waste / settings.num_processes
        computing = own_flops / (utilisation * hardware.flops)
        computing = again * (computing + load.grad_accum * blocks * speeds.seconds_a_block)
        if settings.data_ranks < settings.num_processes or settings.fsdp_expert_parallel_size > 1:
            computing *= _SPLIT_LAYERS_SLOW_BY

        traffic = traffic_of(spec, stats, load)
        near, far = traffic.sent - traffic.between_machines, traffic.between_machines
        if hardware.device == "cpu":  # gloo reduces the whole, and then keeps its part
            near += traffic.scattered
        sending = near / speeds.within_a_machine + far / speeds.between_machines
        can_hide = sending * (1 - traffic.of_activations / max(traffic.sent, 1))
        seconds = computing + sending - speeds.hidden * min(can_hide, computing)

        shards, size = settings.mesh.shards, DTYPES[settings.compute_dtype].itemsize
        gathers = 2 * load.grad_accum if settings.fsdp_sharding_strategy.reshards else 1
        gathered = stats.as_gathered(settings.fsdp_expert_parallel_size).elements
        seconds += gathers * gathered * size / speeds.memory  # copies, even on one rank
        update = _BYTES_OF_AN_UPDATE * stats.trained / shards
        if not settings.fsdp_offload_params:
            return seconds + update / speeds.memory
        moved = gathers * stats.frozen_bytes + (gathers + load.grad_accum) * 4 * stats.trained
        return seconds + moved / shards / _OFFLOAD_BYTES_A_SECOND + update / _HOST_BYTES_A_SECOND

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
            by_tokens = recipe.max_tokens and math.ceil(recipe.max_tokens / rows / spec.max_length)
            workload = Workload.of_full_rows(rows, spec.max_length, recipe.max_steps or by_tokens)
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
        return find_model_to_train(self._recipe, self._recipe.model_revision)
