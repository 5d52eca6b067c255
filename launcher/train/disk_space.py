"""Whether the disk can hold what a run will keep."""

import shutil
from collections.abc import Iterator

import torch

from launcher.data.steps import Position
from launcher.diagnostics import Diagnostic, warning
from launcher.fsdp.placement import DTYPES
from launcher.runs.checkpoints import list_checkpoints
from launcher.terminal import counted, size
from launcher.train.footprint import checkpoint_bytes
from launcher.train.preparation import PreparedRun
from launcher.train.schedule import is_due


def check_disk_holds(run: PreparedRun, start: Position) -> Iterator[Diagnostic]:
    """A warning only: a disk may compress, and a run may end before it saves by the clock."""
    folder, each = run.folder, checkpoint_bytes(run.blueprint, run.census)
    place = folder.checkpoints if folder.checkpoints.exists() else folder.path  # it may be a link
    count = _most_new_at_once(run, start)
    usual = torch.float32 if run.recipe.lora_rank else run.blueprint.stored.stored_dtype
    result = run.census.trained * DTYPES.get(run.recipe.save_dtype, usual).itemsize
    if (needed := count * each + result) > (free := shutil.disk_usage(place).free):
        message = (
            f"{place} has {size(free)} free, and the run may need {size(needed)}: "
            f"{counted(count, 'checkpoint')} of {size(each)}, and its result"
        )
        hint = "make room, lower --save_total_limit, or choose another --output_dir"
        yield warning("disk-too-small", message, hint=hint)


def _most_new_at_once(run: PreparedRun, start: Position) -> int:
    recipe, last = run.recipe, run.last_step(start)
    limit, every = recipe.save_total_limit, recipe.save_steps
    saves = (last - 1) // every - start.step // every if every else 0
    saves += recipe.save_at_end or is_due(last, every=every)
    if recipe.load_best_model_at_end:
        saves += (last - start.step) // recipe.eval_steps
    if limit:  # the oldest goes only once a new one is complete
        there = min(len(list_checkpoints(run.folder.checkpoints)), limit)
        most = limit + 1 + recipe.load_best_model_at_end - there
        saves = most if recipe.save_minutes else min(saves, most)
    return max(min(saves, last - start.step), 0)
