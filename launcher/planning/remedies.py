"""When nothing fits: by how much, and which of the user's own choices would change that."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from launcher.config.layers import Layer
from launcher.config.recipe_rules import BEYOND_SPLITTING, check_trainable
from launcher.config.resolve import Request, because, pinned_settings_hint, resolve
from launcher.config.settings import KEYS_BY_ANY_NAME
from launcher.diagnostics import LauncherError, Source
from launcher.distributed.device import place_on
from launcher.planning.choosing import Chooser, Costed
from launcher.planning.job import Job
from launcher.planning.tracing import fake_ranks
from launcher.terminal import counted, size

_SHORTEST, _MOST_DOUBLINGS = 16, 4
_GPUS_IN_A_MACHINE = 8


def nothing_fits(request: Request, job: Job, leanest: Costed) -> LauncherError:
    """Call it outside `fake_ranks`."""
    hardware = job.hardware
    needs = {
        "for a rank's tensors": (leanest.peak, hardware.usable),
        "of a machine's own memory, with saves": (leanest.on_the_host, hardware.usable_on_the_host),
    }
    message = "nothing fits: the leanest choice needs " + ", and ".join(
        f"{size(need)} {where}, which is {size(need - room)} more than the {size(room)} it may use"
        for where, (need, room) in needs.items()
        if need > room
    )
    found = list(_remedies(request, job))
    hint = "it would fit with any one of these:" + "".join(f"\n    {each}" for each in found)
    if not found:
        hint = f"no one of these is enough, so combine them: {BEYOND_SPLITTING}"
    tied = pinned_settings_hint(job.blueprint.settings, job.blueprint.recipe)
    return LauncherError.of("will-not-fit", message, hint=tied + hint)


def _remedies(request: Request, job: Job) -> Iterator[str]:
    for tries in (_qlora, _eight_bits, _shorter_rows, _more_ranks):
        with suppress(LauncherError):  # it is not for this model, or its extra is missing
            for words, other_request, other_job in tries(request, job):
                if peak := _peak_if_it_fits(other_request, other_job):
                    yield f"{words}: about {size(peak)}"
                    break


def _peak_if_it_fits(request: Request, job: Job) -> float | None:
    if check_trainable(job.blueprint.settings, job.blueprint.recipe):
        return None
    with fake_ranks(job.blueprint.settings.num_processes):
        chooser = Chooser(request, job)
        if not chooser.fits(costed := chooser.leanest(traced=False)):
            return None
        costed = chooser.traced(costed.candidate)
        return costed.peak if chooser.fits(costed) else None


_Tries = Iterator[tuple[str, Request, Job]]


def _with_options(job: Job, **options: object) -> Job:
    blueprint = job.blueprint
    recipe = blueprint.recipe
    for key, value in options.items():
        recipe = recipe.amended(key, value, because("a remedy"))
    return replace(job, blueprint=blueprint.under(blueprint.settings, recipe))


def _qlora(request: Request, job: Job) -> _Tries:
    recipe = job.blueprint.recipe
    if not recipe.load_in_4bit:
        rank = recipe.lora_rank or 16
        other = _with_options(job, lora_rank=rank, load_in_4bit=True)
        yield f"QLoRA (--lora_rank {rank} --load_in_4bit)", request, other


def _eight_bits(request: Request, job: Job) -> _Tries:
    if job.blueprint.recipe.optim != "adamw_8bit":
        other = _with_options(job, optim="adamw_8bit")
        yield "an 8-bit optimizer (--optim adamw_8bit)", request, other


def _shorter_rows(request: Request, job: Job) -> _Tries:
    longest = max(int(step.max()) for step in job.workload.heaviest)
    length = 1 << (longest - 1).bit_length()
    while (length := length // 2) >= _SHORTEST:
        other = job.with_rows_cut_to(length)
        yield f"shorter rows (--max_length {length})", request, other


def _more_ranks(request: Request, job: Job) -> _Tries:
    settings, device = job.blueprint.settings, job.hardware.device
    ranks, machines = settings.num_processes, settings.num_machines
    for _ in range(_MOST_DOUBLINGS):
        ranks *= 2
        machines *= 2 if machines > 1 or ranks > _GPUS_IN_A_MACHINE else 1
        said = [("num_processes", ranks, "more ranks"), ("num_machines", machines, "more ranks")]
        more = Layer.of(Source.COMMAND_LINE, KEYS_BY_ANY_NAME, said)
        other = Request(request.base, typed=[*request.typed, more], gpus=request.gpus)
        blueprint = job.blueprint.under(place_on(resolve(other), device).settings)
        words = counted(ranks, "GPU" if device == "cuda" else "rank")
        words += f" on {machines} machines" * (machines > 1)
        yield f"more GPUs ({words})", other, replace(job, blueprint=blueprint)
