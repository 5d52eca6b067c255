"""`--profile auto`: a choice with its reasons, and the next leaner one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from launcher.config.options import Entry
from launcher.config.recipe import Recipe
from launcher.config.recipe_rules import GLOBAL_BATCH, GRAD_ACCUM, MICRO_BATCH, split_batch
from launcher.config.resolve import Request, because, is_the_users, resolve, with_choices
from launcher.diagnostics import Diagnostic, note
from launcher.distributed.device import place_on
from launcher.planning.choosing import Chooser, Costed
from launcher.planning.hardware import Hardware
from launcher.planning.job import Job
from launcher.planning.reasons import Reasons, described
from launcher.planning.remedies import nothing_fits
from launcher.planning.tracing import fake_ranks
from launcher.planning.workload import Workload
from launcher.process import in_a_process_of_its_own
from launcher.quiet import quiet_libraries
from launcher.terminal import size
from launcher.train.setup import PreparedRun

BACK_OFFS = 4
_WORTH_A_TRY = 0.99  # of the peak that failed


@dataclass(frozen=True)
class Choice:
    request: Request
    recipe: Recipe
    peak: float
    summary: Diagnostic


def choose(request: Request, job: Job) -> Choice:
    """The fastest that fits. If none does, the refusal says what would."""
    return in_a_process_of_its_own(_choose, request, _holding_the_batch(job))


def arrangements(
    request: Request, run: PreparedRun, hardware: Hardware
) -> Iterator[tuple[PreparedRun, Diagnostic]]:
    """The run under the fastest choice that fits, and then under ever leaner ones.

    Those share the way down evenly, so that the last is the leanest of all.
    """
    job = _holding_the_batch(Job(run.blueprint, Workload.of(run), hardware))
    choice: Choice | None = choose(request, job)
    tries_left = BACK_OFFS
    while choice:
        with quiet_libraries(debug=run.placement.asked.debug):
            placement = place_on(resolve(choice.request), hardware.device)
            arranged = run.rearranged(placement, choice.recipe)
        yield arranged, choice.summary
        if not tries_left:
            return
        choice = in_a_process_of_its_own(_leaner, request, job, choice.peak, tries_left)
        tries_left -= 1


def arranged_here(request: Request, run: PreparedRun) -> tuple[PreparedRun, Diagnostic]:
    hardware = Hardware.of(run.placement.asked, run.placement.device)
    return next(arrangements(request, run, hardware))


def _holding_the_batch(job: Job) -> Job:
    recipe = job.blueprint.recipe
    if recipe.global_batch_size is None:
        origin = because(f"ranks x {MICRO_BATCH} x {GRAD_ACCUM}, as under full_shard")
        recipe = recipe.amended(GLOBAL_BATCH, job.workload.global_batch, origin)
    return replace(job, blueprint=replace(job.blueprint, recipe=recipe))


def _choose(request: Request, job: Job) -> Choice:
    limit = job.hardware.usable
    with quiet_libraries():
        with fake_ranks(job.blueprint.settings.num_processes):
            chooser = Chooser(request, job)
            costed = chooser.fastest(limit) or chooser.leanest()
            if chooser.fits(costed):
                return _explained(request, chooser, costed, limit)
        raise nothing_fits(request, job, costed)


def _leaner(request: Request, job: Job, failed: float, tries_left: int) -> Choice | None:
    with quiet_libraries(), fake_ranks(job.blueprint.settings.num_processes):
        chooser = Chooser(request, job)
        leanest = chooser.leanest()
        if leanest.peak > _WORTH_A_TRY * failed:
            return None
        limit = failed - (failed - leanest.peak) / tries_left
        choice = _explained(request, chooser, chooser.fastest(limit) or leanest, limit)
    message = f"going on from the newest checkpoint, if there is one, as {choice.summary.message}"
    return replace(choice, summary=note("back-off", message))


def _explained(request: Request, chooser: Chooser, costed: Costed, limit: float) -> Choice:
    candidate, reasons = costed.candidate, Reasons(chooser, costed, limit)
    entries = {key: Entry(value, because(reasons.of(key))) for key, value in candidate.said.items()}
    request = with_choices(request, entries)
    recipe, settings, load = chooser.job.blueprint.recipe, resolve(request), candidate.load
    recipe = split_batch(recipe, settings.data_ranks)
    if not (is_the_users(recipe, MICRO_BATCH) or is_the_users(recipe, GRAD_ACCUM)):
        recipe = recipe.amended(MICRO_BATCH, load.batch_size, because(reasons.of(MICRO_BATCH)))
    if not is_the_users(recipe, GRAD_ACCUM):
        reason = f"the passes that make {recipe.global_batch_size:,} a step"
        recipe = recipe.amended(GRAD_ACCUM, load.passes, because(reason))
    blocks = len(chooser.job.planner.census(candidate.settings).blocks)
    summary = (
        f"{described(candidate.settings, recipe, blocks)}. Its tensors are planned to peak at "
        f"{size(costed.peak)} a rank, of {size(chooser.job.hardware.memory)}"
    )
    return Choice(request, recipe, costed.peak, note("auto", summary))
