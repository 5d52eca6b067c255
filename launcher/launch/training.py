"""Launches the built-in trainer: prepares the run once a machine, then starts or is a rank."""

from collections.abc import Iterator
from dataclasses import astuple, replace
from functools import partial

import torch

from launcher import terminal
from launcher.config.recipe import Recipe, Task
from launcher.config.recipe_rules import BEYOND_SPLITTING
from launcher.config.resolve import Request, pinned_settings_hint
from launcher.data.audit import size_of
from launcher.distributed.device import Placement, place_request, with_this_machines_gpus
from launcher.distributed.utils import destroy_distributed
from launcher.launch.agent import start_ranks
from launcher.launch.rank import Work, leaner_flags, run_as_anothers_rank
from launcher.launch.rendezvous import Rendezvous, rendezvous
from launcher.launch.request import is_main_process, ranks_are_running
from launcher.runs.folder import RunFolder
from launcher.train.dry_run import size_of_the_run
from launcher.train.resume import check_folder_is_free
from launcher.train.run import run_on_this_rank
from launcher.train.setup import PreparedRun, prepare_run
from launcher.train.trackers import mark_as_failed


def train(task: Task, request: Request, recipe: Recipe) -> int:
    placement = place_request(request := with_this_machines_gpus(request))
    if ranks_are_running():  # every rank prepares; the caches' locks let one do the work
        attempts = _attempts(task, request, placement, recipe, None)
        settings, device = placement.requested, placement.device
        preparing = Work(lambda: run_as_anothers_rank(next(attempts)), settings, device)
        return run_as_anothers_rank(preparing)

    with rendezvous(placement.requested) as point:
        if point.machines == 1:  # for a quick answer; the ranks check again under the lock
            check_folder_is_free(recipe)
        torch.set_num_threads(1)  # a fork of a process with OpenMP threads hangs
        attempts = _attempts(task, request, placement, recipe, point)
        status = start_ranks(next(attempts), point, leaner=attempts).status
        if status == 1 and point.machine == 0:
            mark_as_failed(recipe)
        return status


def _attempts(
    task: Task, request: Request, placement: Placement, recipe: Recipe, point: Rendezvous | None
) -> Iterator[Work]:
    """Yields the work as it was asked for. Under auto, each further one needs less memory."""
    run = _prepare(task, placement, recipe)
    if not request.is_auto:
        yield _work(run)
        return
    from launcher.planning.auto import arrangements  # the tracer takes a moment to import
    from launcher.planning.hardware import Hardware

    hardware = Hardware.here(placement.requested, placement.device)
    if point:
        machines = point.gather("hardware", astuple(hardware))
        hardware = Hardware.least_of([Hardware(*each) for each in machines])
    for arranged, summary in arrangements(request, run, hardware):
        if is_main_process():
            terminal.report([summary])
        advice = f"{pinned_settings_hint(placement.requested, recipe)}try {BEYOND_SPLITTING}"
        work = _work(arranged, is_auto=True)
        yield replace(work, backs_off=True, advice=advice) if point else work


def _prepare(task: Task, placement: Placement, recipe: Recipe) -> PreparedRun:
    if is_main_process():
        terminal.report([*placement.requested.diagnostics, *recipe.diagnostics])
    with terminal.quiet_libraries(debug=placement.requested.debug, progress=is_main_process()):
        run = prepare_run(task, placement, recipe)
    if is_main_process():
        terminal.report(run.remarks)
        terminal.err.print(size_of_the_run(size_of(run.data, {}, run.last_step({}))))
    return run


def _work(run: PreparedRun, *, is_auto: bool = False) -> Work:
    settings, device = run.placement.requested, run.placement.device
    folder = partial(RunFolder, run.folder.path)
    advice = leaner_flags(settings, device, run.recipe, is_auto=is_auto)
    return Work(partial(_run, run), settings, device, folder, inherits_imports=True, advice=advice)


def _run(run: PreparedRun) -> int:
    status = run_on_this_rank(run, exits_afterwards=True)
    destroy_distributed()
    return status
