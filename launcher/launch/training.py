"""Launching the built-in trainer: prepare the run once a machine, then start or be a rank."""

from functools import partial
from pathlib import Path

import torch

from launcher import terminal
from launcher.checkpoint.claiming import check_folder_is_free
from launcher.config.recipe import Recipe, Task
from launcher.config.resolve import Request
from launcher.data.steps import Position
from launcher.fsdp.hardware import place_request, with_this_machines_gpus
from launcher.fsdp.placement import Placement
from launcher.fsdp.ranks import leave_ranks
from launcher.launch.machines import meeting
from launcher.launch.rank import Work, run_as_anothers_rank
from launcher.launch.request import ranks_are_running, speaks_for_all
from launcher.launch.start import close_record, start_ranks
from launcher.quiet import quiet_libraries
from launcher.runs.folder import RunFolder
from launcher.train.audit import audit
from launcher.train.intent import intent_of
from launcher.train.preparation import PreparedRun, prepare_run
from launcher.train.preview import size_of_the_run
from launcher.train.run import run_on_this_rank


def train(task: Task, request: Request, recipe: Recipe) -> int:
    placement = place_request(with_this_machines_gpus(request))
    settings, folder = placement.asked, RunFolder(Path(recipe.output_dir))
    if ranks_are_running():
        main = partial(_prepare_and_run, task, placement, recipe)
        return run_as_anothers_rank(Work(main, settings, placement.device, folder.log))

    with meeting(settings) as point:
        if settings.num_machines == 1:  # for a quick answer; the ranks check again under the lock
            check_folder_is_free(folder, intent_of(recipe))
        torch.set_num_threads(1)  # a fork of a process with OpenMP threads hangs
        main = partial(_run, _prepare(task, placement, recipe))
        outcome = start_ranks(Work(main, settings, placement.device, folder.log, True), point)
    if point.machine == 0:
        close_record(folder, outcome)
    return outcome.status


def _prepare(task: Task, placement: Placement, recipe: Recipe) -> PreparedRun:
    if speaks_for_all():
        terminal.report([*placement.asked.diagnostics, *recipe.diagnostics])
    with quiet_libraries(debug=placement.asked.debug, progress=speaks_for_all()):
        run = prepare_run(task, placement, recipe)
    if speaks_for_all():
        terminal.report(run.remarks)
        terminal.err.print(size_of_the_run(audit(run, Position(), sample_rows=0)))
    return run


def _prepare_and_run(task: Task, placement: Placement, recipe: Recipe) -> int:
    """Every rank prepares. The caches' locks let one do the work and the others wait."""
    return _run(_prepare(task, placement, recipe))


def _run(run: PreparedRun) -> int:
    status = run_on_this_rank(run)
    leave_ranks()
    return status
