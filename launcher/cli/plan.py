import json
import shlex
from dataclasses import replace
from functools import cache, partial
from typing import Any

from rich.progress import track

from launcher import terminal
from launcher.cli.job import check_paths, read_job
from launcher.cli.parser import Arguments, Parser, local_path
from launcher.cli.plan_report import show_plan
from launcher.config.options import as_flags
from launcher.config.profile import is_auto, profile_text, shipped_profiles
from launcher.config.recipe import Recipe
from launcher.config.recipe_rules import GLOBAL_BATCH, GRAD_ACCUM, MICRO_BATCH
from launcher.config.resolve import Request, resolve, resolve_leniently
from launcher.config.settings import GRADIENT_CHECKPOINTING, Settings
from launcher.config.topology import Device, choose_device, count_gpus_without_torch
from launcher.diagnostics import LauncherError
from launcher.process import without_garbage_collection
from launcher.runs.files import write_new

_BUDGETS = ("gpu_memory", "host_memory")


def main(words: list[str]) -> int:
    args = _parse(words)
    requests, recipe, refused = _requests(args)
    check_paths(recipe)
    settings = resolve_leniently(next(iter(requests.values())))
    device, is_here = _device(settings)
    with without_garbage_collection():
        from launcher.planning.describing import Description
        from launcher.planning.hardware import USABLE_SHARE, Hardware
        from launcher.planning.plan import make_plan
        from launcher.quiet import quiet_libraries

    @cache  # asked once the data is read, and before tracing has grown this process
    def hardware() -> Hardware:
        found = Hardware.of(settings, device) if is_here else Hardware.elsewhere(settings)
        return replace(found, flops=args.tflops * 1e12) if args.tflops else found

    job = Description("train", recipe, device, hardware)
    screen: Any = {"console": terminal.err, "disable": not terminal.err.is_terminal}
    with quiet_libraries():
        progress = partial(track, description="tracing", transient=True, **screen)
        plan = make_plan(requests, job.under, progress)
    figures, best = plan.figures, plan.figures["recommended"]
    figures["refused"] |= refused
    figures["command"] = best and _command(args, best, {})
    terminal.report([*recipe.diagnostics, *job.remarks])
    print(json.dumps(figures, indent=2)) if args.json else show_plan(figures, USABLE_SHARE)
    if args.output:
        _write_profile(args, plan.recommended)
    return 0


def _parse(words: list[str]) -> Arguments:
    parser = Parser("plan", "[DATA...] --model MODEL [--gpu_memory 80GB] [train's other flags]")
    parser.add_data(needed=False)
    help = "to compare; by default --profile, or all shipped ones"
    parser.add_argument("--profiles", nargs="+", metavar="NAME|PATH", help=help)
    help = "of one GPU, for the hours; by default this machine's, or an A100's 312"
    parser.add_argument("--tflops", type=float, metavar="N", help=help)
    help = "write the recommended settings as a plain accelerate profile"
    parser.add_argument("--output", "-o", type=local_path, metavar="FILE", help=help)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_recipe()
    parser.add_settings()
    parser.epilog = (
        "With --gpu_memory it plans for such GPUs, and needs none. Without DATA, every row has "
        "the greatest length. The precision is each profile's own, unless it is given."
    )
    args = parser.read(words)
    if args.profile and args.profiles:
        parser.error("--profile and --profiles exclude each other")
    if args.tflops is not None and not 0 < args.tflops < 1e6:
        parser.error("--tflops takes a positive number")
    if args.output and args.output.exists():
        raise LauncherError.of("file-exists", f"{args.output} exists", hint="choose another")
    return args


def _requests(args: Arguments) -> tuple[dict[str, Request], Recipe, dict[str, str]]:
    """And why each other shipped profile cannot serve. One that was named must."""
    named = args.profiles or ([args.profile] if args.profile else [])
    requests, refusals = {}, {}
    for name in named or ["full_shard", *shipped_profiles()]:
        args.profile = name
        try:
            request, recipe = read_job(args, "train", needs=["model"])
            request = replace(request, gpus=count_gpus_without_torch(), is_planned=True)
            ranks = _ranks(resolve(request))
            if len(named) != 1:
                args.said.setdefault("num_processes", (str(ranks), "--num_processes"))
            requests[name] = request
        except LauncherError as refusal:
            refusals[name] = refusal
    if refusals and (named or not requests):
        raise next(iter(refusals.values()))
    causes = {
        name: next(found.message for found in each.diagnostics if found.severity == "error")
        for name, each in refusals.items()
    }
    return requests if named else dict(sorted(requests.items())), recipe, causes


def _device(settings: Settings) -> tuple[Device, bool]:
    """And whether it is this machine's."""
    if settings.gpu_memory and settings.device != "cpu":
        return "cuda", False
    return choose_device(settings, count_gpus_without_torch()), True


def _ranks(settings: Settings) -> int:
    is_open = settings.history["num_processes"][-1].said_as
    if is_open and not _device(settings)[1] and not count_gpus_without_torch():
        raise LauncherError.of("usage", "--num_processes is missing, and no GPU is here to count")
    return settings.num_processes


def _command(args: Arguments, profile: str, chosen: dict[str, Any]) -> str:
    typed = args.typed() | chosen | ({"recipe": args.recipe} if args.recipe else {})
    data = typed.pop("data") or ["DATA"] * (not args.recipe)
    flags = {key: value for key, value in typed.items() if is_auto(profile) or key not in _BUDGETS}
    return shlex.join(["launcher", "train", *data, "--profile", profile, *as_flags(flags)])


def _write_profile(args: Arguments, recommended: tuple[Settings, Recipe] | None) -> None:
    """A profile holds no training option, so it begins with the command that was planned."""
    if recommended is None:
        raise LauncherError.of("will-not-fit", f"no profile fits, so {args.output} is not written")
    settings, recipe = recommended
    batch = (MICRO_BATCH, GLOBAL_BATCH if recipe.global_batch_size else GRAD_ACCUM)
    chosen = {key: getattr(recipe, key) for key in batch}
    if settings.fsdp_activation_checkpointing and not settings.use_fsdp:
        chosen[GRADIENT_CHECKPOINTING] = True
    command = _command(args, str(args.output), chosen)
    write_new(args.output, profile_text(settings, f"Planned for:\n{command}"))
    terminal.err.print(f"wrote {args.output}, for\n  {command}")
