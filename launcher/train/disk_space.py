"""Whether the disk can hold what a run will keep."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch

from launcher.config.recipe import Recipe
from launcher.data.sampler import Position
from launcher.diagnostics import Diagnostic, warning
from launcher.distributed.device import DTYPES
from launcher.model.spec import ModelSpec, ModelStats
from launcher.runs.checkpoints import list_checkpoints
from launcher.terminal import counted, size
from launcher.train.footprint import checkpoint_bytes
from launcher.train.preparation import PreparedRun
from launcher.train.schedule import is_due, steps_between


@dataclass(frozen=True)
class DiskNeed:
    checkpoint: int
    checkpoints: int  # the most that are new at once
    result: int

    @classmethod
    def of(cls, blueprint: ModelSpec, census: ModelStats, checkpoints: int) -> Self:
        recipe = blueprint.recipe
        usual = torch.float32 if recipe.lora_rank else blueprint.stored.stored_dtype
        result = census.trained * DTYPES.get(recipe.save_dtype, usual).itemsize
        return cls(checkpoint_bytes(blueprint, census), checkpoints, result)

    @property
    def total(self) -> int:
        return self.checkpoints * self.checkpoint + self.result

    def __str__(self) -> str:
        kept = f"{counted(self.checkpoints, 'checkpoint')} of {size(self.checkpoint)}"
        return f"{size(self.total)}: {kept}, and its result"


def check_disk_holds(run: PreparedRun, start: Position) -> Iterator[Diagnostic]:
    """A warning only: a disk may compress, and a run may end before it saves by the clock."""
    folder, recipe = run.folder, run.recipe
    place = folder.checkpoints if folder.checkpoints.exists() else folder.path  # it may be a link
    steps, there = range(start.step, run.last_step(start)), list_checkpoints(folder.checkpoints)
    count = most_new_at_once(recipe, steps, len(there), by_the_clock=bool(recipe.save_minutes))
    need = DiskNeed.of(run.blueprint, run.census, count)
    if need.total > (free := shutil.disk_usage(place).free):
        message = f"{place} has {size(free)} free, and the run may need {need}"
        hint = "make room, lower --save_total_limit, or choose another --output_dir"
        yield warning("disk-too-small", message, hint=hint)


def most_new_at_once(recipe: Recipe, steps: range, there: int, *, by_the_clock: bool) -> int:
    """`steps` count from 0, and `there` are the checkpoints that the run has already."""
    limit, last = recipe.save_total_limit, steps.stop
    every = steps_between(recipe.save_steps, last)
    saves = (last - 1) // every - steps.start // every if every else 0
    saves += recipe.save_at_end or is_due(last, last, every=every)
    if recipe.load_best_model_at_end:
        saves += len(steps) // steps_between(recipe.eval_steps, last)
    if limit:  # the oldest goes only once a new one is complete
        most = limit + 1 + recipe.load_best_model_at_end - min(there, limit)
        saves = most if by_the_clock else min(saves, most)
    return max(min(saves, len(steps)), 0)
