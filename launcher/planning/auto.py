"""`--profile auto`: a choice with its reasons, the next leaner one, and advice if nothing fits."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from launcher.config import recipe_rules
from launcher.config import settings as keys
from launcher.config.layers import Layer
from launcher.config.options import Entry
from launcher.config.recipe import Recipe
from launcher.config.recipe_rules import GLOBAL_BATCH, GRAD_ACCUM, MICRO_BATCH
from launcher.config.resolve import (
    Request,
    because,
    is_the_users,
    pinned_settings_hint,
    resolve,
    with_choices,
)
from launcher.config.settings import OFFLOAD, RECOMPUTES, Settings
from launcher.diagnostics import Diagnostic, LauncherError, Source, note
from launcher.distributed.device import place_on
from launcher.planning.hardware import Hardware
from launcher.planning.job import PlannedJob, Workload
from launcher.planning.search import Chooser, Costed
from launcher.planning.tracing import fake_ranks
from launcher.process import in_a_process_of_its_own
from launcher.terminal import counted, quiet_libraries, size
from launcher.train.setup import PreparedRun

_BACK_OFFS = 4
_WORTH_A_TRY = 0.99  # of the peak that failed
_SHORTEST, _MOST_DOUBLINGS = 16, 4
_GPUS_IN_A_MACHINE = 8

_Tries = Iterator[tuple[str, Request, PlannedJob]]


@dataclass(frozen=True)
class AutoChoice:
    request: Request
    recipe: Recipe
    peak: float
    summary: Diagnostic


def choose(request: Request, job: PlannedJob) -> AutoChoice:
    """Returns the fastest choice that fits. If none does, the refusal says what would."""
    return in_a_process_of_its_own(_choose, request, _holding_the_batch(job))


def arrangements(
    request: Request, run: PreparedRun, hardware: Hardware
) -> Iterator[tuple[PreparedRun, Diagnostic]]:
    """Yields the run under the fastest choice that fits, and then under ever leaner ones.

    Those share the way down evenly, so that the last is the leanest of all.
    """
    job = _holding_the_batch(PlannedJob(run.spec, Workload.of(run), hardware))
    choice: AutoChoice | None = choose(request, job)
    tries_left = _BACK_OFFS
    while choice:
        with quiet_libraries(debug=run.placement.requested.debug):
            placement = place_on(resolve(choice.request), hardware.device)
            arranged = run.rearranged(placement, choice.recipe)
        yield arranged, choice.summary
        if not tries_left:
            return
        choice = in_a_process_of_its_own(_leaner, request, job, choice.peak, tries_left)
        tries_left -= 1


def arranged_here(request: Request, run: PreparedRun) -> tuple[PreparedRun, Diagnostic]:
    hardware = Hardware.of(run.placement.requested, run.placement.device)
    return next(arrangements(request, run, hardware))


def _holding_the_batch(job: PlannedJob) -> PlannedJob:
    recipe = job.spec.recipe
    if recipe.global_batch_size is None:
        origin = because(f"ranks x {MICRO_BATCH} x {GRAD_ACCUM}, as under full_shard")
        recipe = recipe.amended(GLOBAL_BATCH, job.workload.global_batch, origin)
    return replace(job, spec=replace(job.spec, recipe=recipe))


def _choose(request: Request, job: PlannedJob) -> AutoChoice:
    limit = job.hardware.usable
    with quiet_libraries():
        with fake_ranks(job.spec.settings.num_processes):
            chooser = Chooser(request, job)
            costed = chooser.fastest(limit) or chooser.leanest()
            if chooser.fits(costed):
                return _explained(request, chooser, costed, limit)
        raise _nothing_fits(request, job, costed)


def _leaner(request: Request, job: PlannedJob, failed: float, tries_left: int) -> AutoChoice | None:
    with quiet_libraries(), fake_ranks(job.spec.settings.num_processes):
        chooser = Chooser(request, job)
        leanest = chooser.leanest()
        if leanest.peak > _WORTH_A_TRY * failed:
            return None
        limit = failed - (failed - leanest.peak) / tries_left
        choice = _explained(request, chooser, chooser.fastest(limit) or leanest, limit)
    message = f"going on from the newest checkpoint, if there is one, as {choice.summary.message}"
    return replace(choice, summary=note("back-off", message))


def _explained(request: Request, chooser: Chooser, costed: Costed, limit: float) -> AutoChoice:
    candidate, reason = costed.candidate, partial(_reason, chooser, costed, limit)
    entries = {key: Entry(value, because(reason(key))) for key, value in candidate.values.items()}
    request = with_choices(request, entries)
    recipe, settings, load = chooser.job.spec.recipe, resolve(request), candidate.load
    recipe = recipe_rules.split_batch(recipe, settings.data_ranks)
    if not (is_the_users(recipe, MICRO_BATCH) or is_the_users(recipe, GRAD_ACCUM)):
        recipe = recipe.amended(MICRO_BATCH, load.batch_size, because(reason(MICRO_BATCH)))
    if not is_the_users(recipe, GRAD_ACCUM):
        origin = because(f"the micro-batches that make {recipe.global_batch_size:,} a step")
        recipe = recipe.amended(GRAD_ACCUM, load.grad_accum, origin)
    blocks = len(chooser.job.planner.stats(candidate.settings).blocks)
    summary = (
        f"{_summary(candidate.settings, recipe, blocks)}. A rank's tensors are estimated to peak "
        f"at {size(costed.peak)}, of its {size(chooser.job.hardware.memory)}"
    )
    return AutoChoice(request, recipe, costed.peak, note("auto", summary))


def _summary(settings: Settings, recipe: Recipe, blocks: int) -> str:
    parts = [f"{settings.fsdp_sharding_strategy} on a mesh of {settings.mesh}"]
    sizes = (*keys.MODEL_PARALLEL_SIZES, keys.EXPERT_SIZE)
    for noun, key in zip(("tensor", "context", "expert"), sizes, strict=True):
        if (ranks := getattr(settings, key)) > 1:
            parts.append(f"{ranks} {noun} ranks")
    rows = counted(recipe.batch_size, "pack" if recipe.packing else "row")
    parts.append(f"{counted(recipe.gradient_accumulation_steps, 'micro-batch')} of {rows}")
    recomputed = settings.recomputed(blocks) or "none"
    parts.append(f"{recomputed} of {counted(blocks, 'block')} recomputed")
    if settings.fsdp_offload_params:
        parts.append("offload")
    return ", ".join(parts)


def _reason(chooser: Chooser, chosen: Costed, limit: float, key: str) -> str:
    """Returns why `key` has its value, which `explain` shows as the value's origin."""
    candidate, rival = chosen.candidate, None
    value, load = candidate.values.get(key), candidate.load
    if key in (RECOMPUTES, keys.RECOMPUTED_SHARE) and value:
        rival, words = candidate.amended({RECOMPUTES: False}), "with none recomputed"
    elif key == OFFLOAD and value:
        rival, words = candidate.amended({OFFLOAD: False}), "without it"
    elif key in (RECOMPUTES, OFFLOAD):
        return "it fits without"
    elif key == keys.EXPERT_SIZE:
        return "without expert ranks it does not fit, or only with offload"
    elif key in keys.MODEL_PARALLEL_SIZES and value == 1:
        return "splitting further would be slower"
    elif key == MICRO_BATCH and load.grad_accum == 1:
        return "one micro-batch holds all of a rank's rows"
    elif key == MICRO_BATCH:
        larger = chooser.job.load(candidate.settings, 2 * load.batch_size)
        rival, words = replace(candidate, load=larger), "with twice as many"
    if rival and (peak := chooser.sketched(rival).peak) > limit:
        return f"{words} it would peak at about {size(peak)}, and {size(limit)} is the limit"
    return f"the fastest that fits, with a peak of {size(chosen.peak)} in a usable {size(limit)}"


def _nothing_fits(request: Request, job: PlannedJob, leanest: Costed) -> LauncherError:
    """Returns the refusal, with the remedies that would fit. Call it outside `fake_ranks`."""
    hardware = job.hardware
    needs = {
        "for a rank's tensors": (leanest.peak, hardware.usable),
        "of a machine's own memory, with saves": (leanest.on_the_host, hardware.usable_on_the_host),
    }
    message = "nothing fits: the choice with the least memory needs " + ", and ".join(
        f"{size(need)} {where}, which is {size(need - room)} more than the {size(room)} it may use"
        for where, (need, room) in needs.items()
        if need > room
    )
    found = list(_remedies(request, job))
    hint = "it would fit with any one of these:" + "".join(f"\n    {each}" for each in found)
    if not found:
        hint = f"none of these is enough alone, so combine them: {recipe_rules.BEYOND_SPLITTING}"
    tied = pinned_settings_hint(job.spec.settings, job.spec.recipe)
    return LauncherError.of("will-not-fit", message, hint=tied + hint)


def _remedies(request: Request, job: PlannedJob) -> Iterator[str]:
    for tries in (_qlora, _eight_bits, _shorter_rows, _more_ranks):
        with suppress(LauncherError):  # it is not for this model, or its extra is missing
            for words, other_request, other_job in tries(request, job):
                if peak := _peak_if_it_fits(other_request, other_job):
                    yield f"{words}: about {size(peak)}"
                    break


def _peak_if_it_fits(request: Request, job: PlannedJob) -> float | None:
    if recipe_rules.check_trainable(job.spec.settings, job.spec.recipe):
        return None
    with fake_ranks(job.spec.settings.num_processes):
        chooser = Chooser(request, job)
        if not chooser.fits(costed := chooser.leanest(traced=False)):
            return None
        costed = chooser.traced(costed.candidate)
        return costed.peak if chooser.fits(costed) else None


def _with_options(job: PlannedJob, **options: object) -> PlannedJob:
    recipe = job.spec.recipe
    for key, value in options.items():
        recipe = recipe.amended(key, value, because("a remedy"))
    return replace(job, spec=job.spec.under(job.spec.settings, recipe))


def _qlora(request: Request, job: PlannedJob) -> _Tries:
    recipe = job.spec.recipe
    if not recipe.load_in_4bit:
        rank = recipe.lora_rank or 16
        other = _with_options(job, lora_rank=rank, load_in_4bit=True)
        yield f"QLoRA (--lora_rank {rank} --load_in_4bit)", request, other


def _eight_bits(request: Request, job: PlannedJob) -> _Tries:
    if job.spec.recipe.optim != "adamw_8bit":
        other = _with_options(job, optim="adamw_8bit")
        yield "an 8-bit optimizer (--optim adamw_8bit)", request, other


def _shorter_rows(request: Request, job: PlannedJob) -> _Tries:
    longest = max(int(step.max()) for step in job.workload.heaviest)
    length = 1 << (longest - 1).bit_length()
    while (length := length // 2) >= _SHORTEST:
        yield f"shorter rows (--max_length {length})", request, job.with_rows_cut_to(length)


def _more_ranks(request: Request, job: PlannedJob) -> _Tries:
    settings, device = job.spec.settings, job.hardware.device
    ranks, machines = settings.num_processes, settings.num_machines
    for _ in range(_MOST_DOUBLINGS):
        ranks *= 2
        machines *= 2 if machines > 1 or ranks > _GPUS_IN_A_MACHINE else 1
        sizes = [("num_processes", ranks, "more ranks"), ("num_machines", machines, "more ranks")]
        more = Layer.of(Source.COMMAND_LINE, keys.KEYS_BY_ANY_NAME, sizes)
        other = Request(request.base, typed=[*request.typed, more], gpus=request.gpus)
        spec = job.spec.under(place_on(resolve(other), device).settings)
        words = counted(ranks, "GPU" if device == "cuda" else "rank")
        if machines > 1:
            words += f" on {machines} machines"
        yield f"more GPUs ({words})", other, replace(job, spec=spec)
