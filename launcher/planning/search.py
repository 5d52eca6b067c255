"""Searching the ways to run a job that leave its numbers alone, for the fastest that fits."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

from launcher.config import settings as keys
from launcher.config.options import Entry
from launcher.config.recipe_rules import GRAD_ACCUM, MICRO_BATCH, check_trainable, split_batch
from launcher.config.resolve import Request, because, is_the_users, resolve, with_choices
from launcher.config.settings import OFFLOAD, RECOMPUTES, STRATEGY, Mesh, Settings, Strategy
from launcher.diagnostics import LauncherError
from launcher.distributed.device import place_on
from launcher.planning.job import PlannedJob
from launcher.planning.memory_model import Load, Sketch

Values = dict[str, Any]

_SHARES = 8  # recomputation goes in eighths
_LARGEST_MICRO_BATCH = 128
_ALONE = {True: Strategy.FULL_SHARD, False: Strategy.NO_SHARD}
_WORTH_A_TRACE = 0.97  # of the time of one that is known to fit


@dataclass(frozen=True)
class Candidate:
    values: Values = field(compare=False)  # the settings that auto sets
    settings: Settings  # what then runs
    load: Load

    def amended(self, more: Values) -> "Candidate":
        """Returns it with more values, which must be of keys that no other follows from."""
        return Candidate(self.values | more, replace(self.settings, **more), self.load)


class Candidates:
    """Lists the choices of each kind, for a request whose first layer is auto's."""

    def __init__(self, request: Request, job: PlannedJob) -> None:
        self._request, self._job, self._start = request, job, resolve(request)
        items = self._start.values().items()
        self._users = {key: value for key, value in items if is_the_users(self._start, key)}

    def arrangements(self, *, with_expert_ranks: bool) -> Iterator[Candidate]:
        """Yields every combination of mesh, micro-batch and offload, before any recomputation."""
        job, offloads = self._job, self._allowed([{OFFLOAD: False}, {OFFLOAD: True}], OFFLOAD)
        if job.hardware.device == "cpu":  # there it would move nothing
            offloads = offloads[:1]
        for mesh, experts in product(self._meshes(), self._expert_ranks(with_expert_ranks)):
            values = mesh | experts
            with suppress(LauncherError):  # this model cannot be split so
                if settings := self._resolved(values):
                    for size, offload in product(self._batch_sizes(settings), offloads):
                        yield Candidate(values, settings, job.load(settings, size)).amended(offload)

    @cached_property
    def recomputations(self) -> list[Values]:
        """The choices of activation checkpointing, from no block to all."""
        blocks = len(self._job.planner.stats(self._job.spec.settings).blocks)
        shares = {math.ceil(blocks * n / _SHARES): n / _SHARES for n in range(1, _SHARES + 1)}
        some = [{RECOMPUTES: True, keys.RECOMPUTED_SHARE: share} for share in shares.values()]
        return self._allowed([{RECOMPUTES: False}, *some], RECOMPUTES)

    def _meshes(self) -> Iterator[Values]:
        start = self._start
        tensors = self._sizes(keys.TENSOR_SIZE, start.ranks_per_machine)
        contexts = self._sizes(keys.CONTEXT_SIZE, start.num_processes)
        for tensor, context in product(tensors, contexts):
            ranks, rest = divmod(start.num_processes, tensor * context)
            if rest or (context > 1 and tensor not in (tensors[0], tensors[-1])):
                continue
            sizes = {keys.TENSOR_SIZE: tensor, keys.CONTEXT_SIZE: context}
            for sharding in self._shardings(ranks):
                yield {key: size for key, size in sizes.items() if self._is_open(key)} | sharding

    def _expert_ranks(self, are_wanted: bool) -> list[Values]:
        """Returns auto's choices with expert parallelism, or else the one without."""
        counts = self._job.spec.traits.expert_counts
        if not (are_wanted and counts and self._is_open(keys.EXPERT_SIZE)):
            return [] if are_wanted else [{}]
        most = math.gcd(self._start.num_processes, *counts)
        return [{keys.EXPERT_SIZE: size} for size in range(2, most + 1) if most % size == 0]

    def _shardings(self, ranks: int) -> Iterator[Values]:
        if self._is_open(STRATEGY, keys.GROUP_SIZE, keys.SHARD_SIZE, keys.REPLICATE_SIZE):
            for shards, reshards in product(self._shard_groups(ranks), (True, False)):
                mesh = Mesh(ranks // shards, shards)
                # One rank's FULL_SHARD shards nothing, and still lets go of 16-bit copies.
                named = mesh.strategy(reshards=reshards) if ranks > 1 else _ALONE[reshards]
                if named.reshards == reshards:
                    yield {STRATEGY: named} | ({keys.GROUP_SIZE: shards} if named.is_hybrid else {})
        elif self._is_open(STRATEGY) and is_the_users(self._start, keys.GROUP_SIZE):
            yield {STRATEGY: Strategy.HYBRID_SHARD}
            yield {STRATEGY: Strategy.HYBRID_SHARD_ZERO2}
        else:
            yield {}

    def _sizes(self, key: str, ranks: int) -> list[int]:
        if not self._is_open(key):
            return [getattr(self._start, key)]
        config = self._job.spec.stored.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)  # some models have no attention
        return [size for size in range(1, heads + 1) if not (ranks % size or heads % size)]

    def _shard_groups(self, ranks: int) -> list[int]:
        """Returns the sizes of shard groups: 1 rank, 1, 2, 4 ... machines, and all ranks."""
        machine = max(ranks // self._start.num_machines, 1)
        sizes = {1, ranks, *(machine << doublings for doublings in range(ranks.bit_length()))}
        return sorted(size for size in sizes if ranks % size == 0)

    def _batch_sizes(self, settings: Settings) -> list[int]:
        """Returns the micro-batch sizes for a gradient accumulation of 1, 2, 3, 4, 6, 8, 12 ..."""
        recipe = split_batch(self._job.spec.recipe, settings.data_ranks)
        if is_the_users(recipe, MICRO_BATCH) or is_the_users(recipe, GRAD_ACCUM):
            return [recipe.batch_size]
        own = math.ceil(self._job.workload.global_batch / settings.data_ranks)
        counts = {first << times for first in (1, 3) for times in range(own.bit_length() + 1)}
        return sorted({min(math.ceil(own / each), _LARGEST_MICRO_BATCH) for each in counts})

    def _allowed(self, choices: list[Values], key: str) -> list[Values]:
        return [each for each in choices if self._resolved(each)] if self._is_open(key) else [{}]

    def _is_open(self, *names: str) -> bool:
        exists = self._start.use_fsdp or names == (RECOMPUTES,)
        return exists and not any(is_the_users(self._start, name) for name in names)

    def _resolved(self, values: Values) -> Settings | None:
        """Returns the settings, or None if a rule would refuse the values or set some aside."""
        entries = {key: Entry(value, because("a candidate")) for key, value in values.items()}
        try:
            asked = resolve(with_choices(self._request, entries))
        except LauncherError:
            return None
        is_whole = all(getattr(asked, k) == value for k, value in (self._users | values).items())
        if not is_whole or check_trainable(asked, self._job.spec.recipe):
            return None
        return place_on(asked, self._job.hardware.device).settings


@dataclass(frozen=True)
class Costed:
    candidate: Candidate
    peak: float
    on_the_host: int


class Chooser:
    """Finds the fastest or the leanest candidate. Use it inside `fake_ranks`."""

    def __init__(self, request: Request, job: PlannedJob) -> None:
        self.job, self._candidates = job, Candidates(request, job)
        self._shortfalls: dict[Any, float] = {}  # of sketches against traces, by kind of candidate
        self._too_large: set[Candidate] = set()

    def fastest(self, limit: float) -> Costed | None:
        """Returns the fastest whose peak is within `limit`, and that the host can hold.

        Expert parallelism costs more speed than the time model knows. So it is tried only if
        nothing else fits, or only offload does.
        """
        best = self._fastest_of(self._arrangements, limit, math.inf)
        if best and not best.candidate.settings.fsdp_offload_params:
            return best
        to_beat = self._seconds(best.candidate) if best else math.inf
        return self._fastest_of(self._with_expert_ranks, limit, to_beat) or best

    def _fastest_of(self, choices: list[Candidate], limit: float, to_beat: float) -> Costed | None:
        best = None
        while hopeful := self._most_hopeful(choices, limit, to_beat):  # a trace corrects sketches
            costed = self.traced(hopeful)
            if costed.peak <= limit and self._suits_the_host(costed):
                best = costed
                to_beat = _WORTH_A_TRACE * self._seconds(hopeful)
            else:
                self._too_large.add(hopeful)
        return best

    def fits(self, costed: Costed) -> bool:
        return self.job.hardware.holds(costed.peak, costed.on_the_host)

    def leanest(self, *, traced: bool = True) -> Costed:
        """Returns the leanest that the host can hold, or else the one that it misses by least."""
        most = self._candidates.recomputations[-1]
        choices = (*self._arrangements, *self._with_expert_ranks)
        every = [self.sketched(each.amended(most)) for each in choices]
        held = list(filter(self._suits_the_host, every))
        best = min(held or every, key=lambda each: each.peak if held else each.on_the_host)
        return self.traced(best.candidate) if traced else best

    def sketched(self, candidate: Candidate) -> Costed:
        sketch = self._sketch(candidate)
        peak = sketch.peak(candidate.settings.recomputed(sketch.blocks))
        return self._costed(candidate, peak + self._shortfall(candidate), sketch.offloaded)

    def traced(self, candidate: Candidate) -> Costed:
        estimate = self.job.planner.estimate(candidate.settings, candidate.load)
        missed = estimate.peak - self.sketched(candidate).peak
        self._shortfalls[_kind(candidate)] = self._shortfall(candidate) + missed
        return self._costed(candidate, estimate.peak, estimate.offloaded)

    def _most_hopeful(
        self, choices: list[Candidate], limit: float, to_beat: float
    ) -> Candidate | None:
        """Returns the fastest by the sketches. Recomputing only adds time, so most need none."""
        best = None
        for arrangement in choices:
            if self._seconds(arrangement) >= to_beat:
                break
            hopeful = self._least_recomputed(arrangement, limit)
            if hopeful and (seconds := self._seconds(hopeful)) < to_beat:
                best, to_beat = hopeful, seconds
        return best

    def _least_recomputed(self, arrangement: Candidate, limit: float) -> Candidate | None:
        sketch = self._sketch(arrangement)
        room = limit - self._shortfall(arrangement)
        if sketch.peak(sketch.blocks) > room:
            return None
        for candidate in map(arrangement.amended, self._candidates.recomputations):
            fits = sketch.peak(candidate.settings.recomputed(sketch.blocks)) <= room
            if fits and candidate not in self._too_large:
                return candidate if self._suits_the_host(self.sketched(candidate)) else None
        return None

    def _sketch(self, candidate: Candidate) -> Sketch:
        return Sketch.of(self.job.planner, candidate.settings, candidate.load)

    def _shortfall(self, candidate: Candidate) -> float:
        """Returns what sketches miss. A kind without a trace gets the benefit of the doubt."""
        least = min(self._shortfalls.values(), default=0.0)
        return self._shortfalls.get(_kind(candidate), least)

    def _costed(self, candidate: Candidate, peak: float, offloaded: int) -> Costed:
        parts = self.job.host_memory(candidate.settings, candidate.load, peak, offloaded)
        return Costed(candidate, peak, sum(parts.values()))

    def _suits_the_host(self, costed: Costed) -> bool:
        return costed.on_the_host <= self.job.hardware.usable_on_the_host

    def _seconds(self, candidate: Candidate) -> float:
        return self.job.seconds(candidate.settings, candidate.load)

    @cached_property
    def _arrangements(self) -> list[Candidate]:
        """The choices without expert ranks of auto's own, the fastest first."""
        if not (found := list(self._candidates.arrangements(with_expert_ranks=False))):
            raise LauncherError.of("cannot-work", "auto finds no way to split the job as it is set")
        return sorted(found, key=self._seconds)

    @cached_property
    def _with_expert_ranks(self) -> list[Candidate]:
        return sorted(self._candidates.arrangements(with_expert_ranks=True), key=self._seconds)


def _kind(candidate: Candidate) -> Any:
    settings = candidate.settings
    splits = settings.parallelism_config_tp_size, settings.fsdp_expert_parallel_size > 1
    return settings.fsdp_sharding_strategy.reshards, *splits
