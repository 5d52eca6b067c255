"""The fastest candidate that fits. Sketches sort out the thousands, and a trace decides."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from launcher.config.resolve import Request
from launcher.diagnostics import LauncherError
from launcher.planning.candidates import Candidate, Candidates
from launcher.planning.job import Job
from launcher.planning.sketch import Sketch

_WORTH_A_TRACE = 0.97  # of the time of one that is known to fit


@dataclass(frozen=True)
class Costed:
    candidate: Candidate
    peak: float
    on_the_host: int


class Chooser:
    """Use it inside `fake_ranks`."""

    def __init__(self, request: Request, job: Job) -> None:
        self.job, self._candidates = job, Candidates(request, job)
        self._shortfalls: dict[Any, float] = {}  # of sketches against traces, by kind of candidate
        self._too_large: set[Any] = set()

    def fastest(self, limit: float) -> Costed | None:
        """Of those whose peak is within `limit`, and that the host can hold."""
        best, to_beat = None, math.inf
        while hopeful := self._most_hopeful(limit, to_beat):  # each trace corrects the sketches
            costed = self.traced(hopeful)
            if costed.peak <= limit and self._suits_the_host(costed):
                best = costed
                to_beat = _WORTH_A_TRACE * self.job.seconds(hopeful.settings, hopeful.load)
            else:
                self._too_large.add(_identity(hopeful))
        return best

    def fits(self, costed: Costed) -> bool:
        return self.job.hardware.holds(costed.peak, costed.on_the_host)

    def leanest(self, *, traced: bool = True) -> Costed:
        """Of those that the host can hold, or else the one that it misses by least."""
        most = self._recomputations[-1]
        every = [self.sketched(each.saying(most)) for each in self._arrangements]
        held = list(filter(self._suits_the_host, every))
        best = min(held or every, key=lambda each: each.peak if held else each.on_the_host)
        return self.traced(best.candidate) if traced else best

    def sketched(self, candidate: Candidate) -> Costed:
        sketch = self._sketch(candidate)
        peak = sketch.peak(candidate.settings.recomputed(sketch.blocks)) + self._shortfall(
            candidate
        )
        return self._costed(candidate, peak, sketch.offloaded)

    def traced(self, candidate: Candidate) -> Costed:
        estimate = self.job.planner.estimate(candidate.settings, candidate.load)
        missed = estimate.peak - self.sketched(candidate).peak
        self._shortfalls[_kind(candidate)] = self._shortfall(candidate) + missed
        return self._costed(candidate, estimate.peak, estimate.offloaded)

    def _most_hopeful(self, limit: float, to_beat: float) -> Candidate | None:
        """Recomputation only adds time, so most need no sketch."""
        best = None
        for seconds, arrangement in self._by_speed:
            if seconds >= to_beat:
                break
            if hopeful := self._least_recomputed(arrangement, limit):
                seconds = self.job.seconds(hopeful.settings, hopeful.load)
                best, to_beat = (hopeful, seconds) if seconds < to_beat else (best, to_beat)
        return best

    def _least_recomputed(self, arrangement: Candidate, limit: float) -> Candidate | None:
        sketch = self._sketch(arrangement)
        room = limit - self._shortfall(arrangement)
        if sketch.peak(sketch.blocks) > room:
            return None
        for candidate in map(arrangement.saying, self._recomputations):
            fits = sketch.peak(candidate.settings.recomputed(sketch.blocks)) <= room
            if fits and _identity(candidate) not in self._too_large:
                return candidate if self._suits_the_host(self.sketched(candidate)) else None
        return None

    def _sketch(self, candidate: Candidate) -> Sketch:
        return Sketch.of(self.job.planner, candidate.settings, candidate.load)

    def _shortfall(self, candidate: Candidate) -> float:
        """A kind that has had no trace yet is given the benefit of the doubt."""
        least = min(self._shortfalls.values(), default=0.0)
        return self._shortfalls.get(_kind(candidate), least)

    def _costed(self, candidate: Candidate, peak: float, offloaded: int) -> Costed:
        parts = self.job.host_memory(candidate.settings, candidate.load, peak, offloaded)
        return Costed(candidate, peak, sum(parts.values()))

    def _suits_the_host(self, costed: Costed) -> bool:
        return costed.on_the_host <= self.job.hardware.usable_on_the_host

    @cached_property
    def _arrangements(self) -> list[Candidate]:
        if not (found := list(self._candidates.arrangements())):
            raise LauncherError.of("cannot-work", "auto finds no way to split the job as it is set")
        return found

    @cached_property
    def _by_speed(self) -> list[tuple[float, Candidate]]:
        timed = [(self.job.seconds(each.settings, each.load), each) for each in self._arrangements]
        return sorted(timed, key=lambda each: each[0])

    @cached_property
    def _recomputations(self) -> list[dict[str, Any]]:
        return self._candidates.recomputations()


def _kind(candidate: Candidate) -> Any:
    settings = candidate.settings
    return settings.fsdp_sharding_strategy.reshards, settings.parallelism_config_tp_size


def _identity(candidate: Candidate) -> Any:
    return candidate.settings, candidate.load
