"""A dry run: all that a run would find out and say before its first step, with no rank started."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from launcher.checkpoint.choosing import Choice
from launcher.checkpoint.claiming import check_folder_is_free, choose_start
from launcher.config.recipe import Recipe, Task
from launcher.config.resolve import Request, resolve
from launcher.diagnostics import Diagnostic, LauncherError
from launcher.distributed.device import place, with_this_machines_gpus
from launcher.quiet import quiet_libraries
from launcher.train.audit import audit
from launcher.train.continuing import objections, start_of
from launcher.train.intent import intent_of
from launcher.train.preparation import PreparedRun, prepare_run


@dataclass(frozen=True)
class DryRun:
    run: PreparedRun
    audit: dict[str, Any]
    diagnostics: list[Diagnostic]


Arranging = Callable[[Request, PreparedRun], tuple[PreparedRun, Diagnostic]]


def dry_run(
    task: Task, request: Request, recipe: Recipe, sample_rows: int | None, auto: Arranging
) -> DryRun:
    """Needs no GPU, so the settings are not held to this machine's."""
    request = with_this_machines_gpus(request)
    placement, choice = place(resolve(request), request.gpus or 0), Choice()
    with quiet_libraries(debug=placement.asked.debug):
        run = prepare_run(task, placement, recipe, for_training=False)
    diagnostics = [*placement.asked.diagnostics, *recipe.diagnostics, *run.remarks]
    if request.is_auto and not run.data.too_little():
        run, summary = auto(request, run)
        diagnostics.append(summary)
    placement, recipe = run.placement, run.recipe
    if recipe.resume:
        if too_little := run.data.too_little():
            raise LauncherError(too_little)
        check_folder_is_free(run.folder, intent_of(recipe))
        choice = choose_start(
            run.folder, intent_of(recipe), placement, partial(objections, run), {"recipe": recipe}
        )
    diagnostics += choice.remarks
    return DryRun(run, audit(run, start_of(run, choice.checkpoint), sample_rows), diagnostics)
