"""The ways to run a job that leave its numbers, and all that the user has set, as they are."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from launcher.config.options import Entry
from launcher.config.recipe_rules import GRAD_ACCUM, MICRO_BATCH, check_trainable, split_batch
from launcher.config.resolve import Request, because, is_the_users, resolve, with_choices
from launcher.config.settings import (
    CONTEXT_SIZE,
    GROUP_SIZE,
    OFFLOAD,
    RECOMPUTED_SHARE,
    RECOMPUTES,
    REPLICATE_SIZE,
    SHARD_SIZE,
    STRATEGY,
    TENSOR_SIZE,
    Mesh,
    Settings,
    Strategy,
)
from launcher.diagnostics import LauncherError
from launcher.distributed.device import place_on
from launcher.planning.job import Job
from launcher.planning.workload import Load

Said = dict[str, Any]

_SHARES = 8  # recomputation goes in eighths
_MOST_ROWS_IN_A_PASS = 128
_ALONE = {True: Strategy.FULL_SHARD, False: Strategy.NO_SHARD}


@dataclass(frozen=True, eq=False)
class Candidate:
    said: Said  # what auto says
    settings: Settings  # what then runs
    load: Load

    def saying(self, more: Said) -> "Candidate":
        """For keys that no other follows from."""
        return Candidate(self.said | more, replace(self.settings, **more), self.load)


class Candidates:
    """Each kind of choice, for a request whose first layer is auto's."""

    def __init__(self, request: Request, job: Job) -> None:
        self._request, self._job, self._start = request, job, resolve(request)
        values = self._start.values().items()
        self._users = {key: value for key, value in values if is_the_users(self._start, key)}

    def arrangements(self) -> Iterator[Candidate]:
        """All but the recomputation."""
        job, offloads = self._job, self._allowed([{OFFLOAD: False}, {OFFLOAD: True}], OFFLOAD)
        if job.hardware.device == "cpu":  # there it would move nothing
            offloads = offloads[:1]
        for said in self._meshes():
            with suppress(LauncherError):  # this model cannot be split so
                if settings := self._resolved(said):
                    for size, offload in product(self._batch_sizes(settings), offloads):
                        yield Candidate(said, settings, job.load(settings, size)).saying(offload)

    def recomputations(self) -> list[Said]:
        """From none to all."""
        blocks = len(self._job.planner.census(self._job.blueprint.settings).blocks)
        shares = {math.ceil(blocks * n / _SHARES): n / _SHARES for n in range(1, _SHARES + 1)}
        some = [{RECOMPUTES: True, RECOMPUTED_SHARE: share} for share in shares.values()]
        return self._allowed([{RECOMPUTES: False}, *some], RECOMPUTES)

    def _meshes(self) -> Iterator[Said]:
        start = self._start
        tensors = self._sizes(TENSOR_SIZE, start.ranks_per_machine)
        for tensor, context in product(tensors, self._sizes(CONTEXT_SIZE, start.num_processes)):
            sizes = {TENSOR_SIZE: tensor, CONTEXT_SIZE: context}
            said = {key: size for key, size in sizes.items() if self._is_open(key)}
            ranks, rest = divmod(start.num_processes, tensor * context)
            if rest or (context > 1 and tensor not in (tensors[0], tensors[-1])):
                continue
            if not self._is_open(STRATEGY, GROUP_SIZE, SHARD_SIZE, REPLICATE_SIZE):
                hybrids = (Strategy.HYBRID_SHARD, Strategy.HYBRID_SHARD_ZERO2)
                is_a_group = self._is_open(STRATEGY) and is_the_users(start, GROUP_SIZE)
                yield from [said | {STRATEGY: each} for each in hybrids] if is_a_group else [said]
                continue
            for shards, reshards in product(self._shard_groups(ranks), (True, False)):
                mesh = Mesh(ranks // shards, shards)
                # One rank's FULL_SHARD shards nothing, and still lets go of 16-bit copies.
                named = mesh.strategy(reshards=reshards) if ranks > 1 else _ALONE[reshards]
                if named.reshards == reshards:
                    yield (
                        said | {STRATEGY: named} | ({GROUP_SIZE: shards} if named.is_hybrid else {})
                    )

    def _sizes(self, key: str, ranks: int) -> list[int]:
        if not self._is_open(key):
            return [getattr(self._start, key)]
        heads = self._job.blueprint.stored.config.get_text_config().num_attention_heads
        return [size for size in range(1, heads + 1) if not (ranks % size or heads % size)]

    def _shard_groups(self, ranks: int) -> list[int]:
        """None, those of one machine or of 2, 4, 8 ... machines, and all."""
        machine = max(ranks // self._start.num_machines, 1)
        sizes = {1, ranks, *(machine << doublings for doublings in range(ranks.bit_length()))}
        return sorted(size for size in sizes if ranks % size == 0)

    def _batch_sizes(self, settings: Settings) -> list[int]:
        """For 1, 2, 3, 4, 6, 8, 12 ... passes."""
        recipe = split_batch(self._job.blueprint.recipe, settings.data_ranks)
        if is_the_users(recipe, MICRO_BATCH) or is_the_users(recipe, GRAD_ACCUM):
            return [recipe.batch_size]
        own = math.ceil(self._job.workload.global_batch / settings.data_ranks)
        passes = {first << times for first in (1, 3) for times in range(own.bit_length() + 1)}
        return sorted({min(math.ceil(own / each), _MOST_ROWS_IN_A_PASS) for each in passes})

    def _allowed(self, choices: list[Said], key: str) -> list[Said]:
        return [each for each in choices if self._resolved(each)] if self._is_open(key) else [{}]

    def _is_open(self, *keys: str) -> bool:
        start = self._start
        exists = start.use_fsdp or keys == (RECOMPUTES,)
        return exists and not any(is_the_users(start, key) for key in keys)

    def _resolved(self, said: Said) -> Settings | None:
        """None if a rule would refuse it, or set part of it aside."""
        entries = {key: Entry(value, because("a candidate")) for key, value in said.items()}
        try:
            asked = resolve(with_choices(self._request, entries))
        except LauncherError:
            return None
        is_whole = all(getattr(asked, key) == value for key, value in (self._users | said).items())
        if not is_whole or check_trainable(asked, self._job.blueprint.recipe):
            return None
        return place_on(asked, self._job.hardware.device).settings
