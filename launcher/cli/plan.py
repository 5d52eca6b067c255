"""The commands that compare profiles for a job: plan estimates, and compare measures."""

import json
import shlex
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.progress import track

from launcher import terminal
from launcher.cli.parser import Arguments, Parser
from launcher.cli.results import draw
from launcher.cli.train import check_paths, read_job
from launcher.config import topology
from launcher.config.options import as_flags, local_path
from launcher.config.profile import is_auto, profile_text, shipped_profiles
from launcher.config.recipe import Recipe
from launcher.config.recipe_rules import BEYOND_SPLITTING, GLOBAL_BATCH, GRAD_ACCUM, MICRO_BATCH
from launcher.config.resolve import Request, resolve, resolve_leniently
from launcher.config.settings import GRADIENT_CHECKPOINTING, Settings
from launcher.config.topology import USE_FP16, Device, count_gpus_without_torch
from launcher.diagnostics import LauncherError
from launcher.launch.subprocess import Trial, run_trial
from launcher.process import without_garbage_collection
from launcher.runs.files import write_new
from launcher.runs.folder import RunFolder
from launcher.terminal import counted, size

_BUDGETS = ("gpu_memory", "host_memory")
_PARTS = ("params", "grads", "optim", "gathered", "activ", "loss")
# From how many seconds on a unit is used, its name, and its seconds.
_UNITS = ((3600, "h", 3600), (120, "min", 60), (1, "s", 1), (0, "ms", 1e-3))

_DEFAULTS = {"max_steps": "5", "output_dir": "runs/compare", "save_at_end": "false"}
_RESULTS = {"out-of-memory": "out of memory", "rank-killed": "killed, probably out of memory"}


def plan_command(words: list[str]) -> int:
    args = _parse_plan(words)
    requests, recipe, refused = _requests(args)
    check_paths(recipe)
    settings = resolve_leniently(next(iter(requests.values())))
    device, is_here = _device(settings)
    with without_garbage_collection():
        from launcher.planning.hardware import USABLE_SHARE, Hardware
        from launcher.planning.job import Description
        from launcher.planning.plan import make_plan

    @cache  # asked once the data is read, and before tracing has grown this process
    def hardware() -> Hardware:
        found = Hardware.of(settings, device) if is_here else Hardware.elsewhere(settings)
        return replace(found, flops=args.tflops * 1e12) if args.tflops else found

    job = Description("train", recipe, device, hardware)
    screen: Any = {"console": terminal.err, "disable": not terminal.err.is_terminal}
    with terminal.quiet_libraries():
        progress = partial(track, description="tracing", transient=True, **screen)
        plan = make_plan(requests, job.under, progress)
    figures, best = plan.figures, plan.figures["recommended"]
    figures["refused"] |= refused
    figures["command"] = best and _command(args, best, {})
    terminal.report([*recipe.diagnostics, *job.remarks])
    if args.json:
        print(json.dumps(figures, indent=2))
    else:
        _print_plan(figures, USABLE_SHARE, "pack" if recipe.packing else "row")
    if args.output:
        _write_profile(args, plan.recommended)
    return 0


def _parse_plan(words: list[str]) -> Arguments:
    parser = Parser("plan", "[DATA...] --model MODEL [--gpu_memory 80GB] [train's other flags]")
    parser.add_data(needed=False)
    help = "the profiles to compare; by default --profile, or all shipped ones"
    parser.add_argument("--profiles", nargs="+", metavar="NAME|PATH", help=help)
    help = "peak TFLOP/s of one GPU, for the time; by default this machine's, or an A100's 312"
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
    """Returns each usable profile's request, the recipe, and why the others cannot serve."""
    named = args.profiles or ([args.profile] if args.profile else [])
    requests, refusals = {}, {}
    for name in named or ["full_shard", *shipped_profiles()]:
        args.profile = name
        try:
            request, recipe = read_job(args, "train", needs=["model"])
            request = replace(request, gpus=count_gpus_without_torch(), is_planned=True)
            ranks = _ranks(resolve(request))
            if len(named) != 1:
                args.given.setdefault("num_processes", (str(ranks), "--num_processes"))
            requests[name] = request
        except LauncherError as refusal:
            refusals[name] = refusal
    if refusals and (named or not requests):  # a profile that was named must serve
        raise next(iter(refusals.values()))
    causes = {
        name: next(found.message for found in each.diagnostics if found.severity == "error")
        for name, each in refusals.items()
    }
    return requests if named else dict(sorted(requests.items())), recipe, causes


def _device(settings: Settings) -> tuple[Device, bool]:
    """Returns the device to plan for, and whether it is this machine's."""
    if settings.gpu_memory and settings.device != "cpu":
        return "cuda", False
    return topology.choose_device(settings, count_gpus_without_torch()), True


def _ranks(settings: Settings) -> int:
    is_open = settings.history["num_processes"][-1].written_as
    if is_open and not _device(settings)[1] and not count_gpus_without_torch():
        raise LauncherError.of("usage", "--num_processes is missing, and no GPU is here to count")
    return settings.num_processes


def _command(args: Arguments, profile: str, chosen: dict[str, Any]) -> str:
    typed = args.typed() | chosen | ({"recipe": args.recipe} if args.recipe else {})
    data = typed.pop("data") or ([] if args.recipe else ["DATA"])
    flags = {key: value for key, value in typed.items() if is_auto(profile) or key not in _BUDGETS}
    return shlex.join(["launcher", "train", *data, "--profile", profile, *as_flags(flags)])


def _write_profile(args: Arguments, recommended: tuple[Settings, Recipe] | None) -> None:
    """Writes the profile. It holds no training option, so it begins with the planned command."""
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


def _print_plan(plan: dict[str, Any], usable_share: float, item: str) -> None:
    rows, say = plan["profiles"], terminal.out.print
    is_large = max(row["peak_bytes"] for row in rows.values()) >= 2**32
    unit, scale = ("GiB", 2**30) if is_large else ("MiB", 2**20)
    rank = "GPU" if plan["device"] == "cuda" else "CPU rank"
    say(f"{plan['parameters']:,} parameters. {unit} on each {rank}, with each part at its peak:")
    cells = [(name, *_of_a_rank(row, scale)) for name, row in rows.items()]
    terminal.print_table(("profile", *_PARTS, "peak", "sent", "fits"), cells)
    say("\nThe whole job:")
    headers = ("profile", "host memory", "disk", "max batch_size", "steps", "tokens", "time")
    terminal.print_table(headers, [(name, *_of_the_job(row, item)) for name, row in rows.items()])
    say("")
    for name, cause in plan["refused"].items():
        say(f"{name} is left out: {cause}")
    for name, row in rows.items():
        if gathered := row["gathered_checkpoint_bytes"]:
            say(f"{name} gathers {size(gathered)} on rank 0's CPU at each checkpoint")
    if any(row["emulates_bf16"] for row in rows.values()):
        say(f"The figures count that {topology.EMULATED_BF16}; {USE_FP16}.")
    elif plan["device"] == "cuda" and plan["gpu_has_bf16"] is None:
        say(f"The GPUs are taken to have bf16. A T4 or V100 has not: for those, {USE_FP16}.")
    say(_assumptions(plan, rank, usable_share), end="\n\n")
    say(_verdict(plan))


def _of_a_rank(row: dict[str, Any], scale: int) -> list[str]:
    counts = (*row["memory_bytes"].values(), row["peak_bytes"], row["sent_bytes"])
    sizes = [f"{count / scale:.{2 if 0 < count < scale else 1}f}" for count in counts]
    return [*sizes, "yes" if row["fits"] else "no"]


def _of_the_job(row: dict[str, Any], item: str) -> list[str]:
    steps, (fast, slow) = row["steps"], row["step_seconds"]
    time = _span(steps * fast, steps * slow) if steps else f"{_span(fast, slow)} a step"
    return [
        size(row["host_peak_bytes"]),
        f"{size(row['disk_bytes'])} ({counted(row['checkpoints'], 'checkpoint')})",
        f"{row['largest_batch_size'] or 'none'}",
        f"{steps:,} x {counted(row['global_batch_size'], item)}" if steps else "",
        f"{row['tokens']:,}" if steps else "",
        time,
    ]


def _span(fast: float, slow: float) -> str:
    unit, seconds = next((unit, seconds) for least, unit, seconds in _UNITS if slow >= least)
    low, high = (f"{each / seconds:,.{0 if fast >= 10 * seconds else 1}f}" for each in (fast, slow))
    return f"{low} to {high} {unit}"


def _assumptions(plan: dict[str, Any], rank: str, usable_share: float) -> str:
    (poor, good), flops = plan["assumed"]["utilisation"], plan["assumed"]["flops"]
    host = plan["host_memory_bytes"]
    limits = f"{size(plan['gpu_memory_bytes'])} a {rank}"
    limits += f", and {size(host)} a machine" if host else ""
    return (
        "These are estimates, which no GPU has confirmed yet.\n"
        "gathered is the unsharded weights in use, and sent is a rank's traffic in a step.\n"
        f"A profile fits if it stays within {usable_share:.0%} of the total, which is {limits}.\n"
        "The max batch_size is extrapolated, except for the recommended profile.\n"
        "Host memory is the peak on each machine, including offload and saves"
        + (".\n" if host else "; --host_memory holds it to a limit.\n")
        + f"The time assumes {poor:.0%} to {good:.0%} of {flops / 1e12:.3g} TFLOP/s a {rank} "
        "(--tflops) plus communication, and leaves out evaluations."
    )


def _verdict(plan: dict[str, Any]) -> str:
    if not (name := plan["recommended"]):
        return f"None of these fits. Try --profile auto, or {BEYOND_SPLITTING}."
    why = plan["profiles"][name]["choice"]
    why = why or "Of those that fit, it has the least offload, recomputation and traffic"
    return f"Recommended: {name}. {why}.\n  {plan['command']}"


def compare_command(words: list[str]) -> int:
    usage = "DATA... --model MODEL --profiles A B ... [SETTINGS] [TRAINING OPTIONS]"
    parser = Parser("compare", usage)
    parser.epilog = "It takes 5 steps under each profile, and writes to runs/compare."
    parser.add_data()
    help = "the profiles to train under"
    parser.add_argument("--profiles", nargs="+", required=True, metavar="NAME|PATH", help=help)
    parser.add_recipe()
    parser.add_settings(profile=False)
    args = parser.read(words)
    args.profile = args.profiles[0]
    _, recipe = read_job(args, "train")
    check_paths(recipe)
    for key, value in _DEFAULTS.items():
        if not (
            recipe.given(key)
            or (key == "max_steps" and any(map(recipe.given, ("epochs", "max_tokens"))))
        ):
            args.given[key] = (value, f"--{key}")
    for profile in args.profiles:  # all are checked before any runs
        args.profile = profile
        request, recipe = read_job(args, "train")
        ranks = resolve(replace(request, gpus=count_gpus_without_torch())).num_processes
        args.given.setdefault("num_processes", (str(ranks), "--num_processes"))  # one global batch

    folder, trials = local_path(recipe.output_dir), {}
    for index, profile in enumerate(args.profiles):
        name = Path(profile).stem
        if name in trials:
            name += f"-{index + 1}"
        trials[name] = _run_under(args, profile, RunFolder(folder / name))
    done = {name: trial for name, trial in trials.items() if not trial.failure}
    rows = [(name, *_cells(trial, done)) for name, trial in trials.items()]
    terminal.print_table(("profile", "tokens/s", "peak memory", "loss differs by", "result"), rows)
    if done and find_spec("matplotlib"):
        draw({name: trial.metrics for name, trial in done.items()}, folder / "compare.png")
        terminal.out.print(f"wrote {folder / 'compare.png'}")
    return 0 if done else 1


def _run_under(args: Arguments, profile: str, folder: RunFolder) -> Trial:
    terminal.err.print(f"training under {profile}", style="bold")
    options = args.typed() | {"profile": profile} | ({"recipe": args.recipe} if args.recipe else {})
    trial = run_trial(options.pop("data") or [], options, folder)
    if trial.failure and trial.failure.code == "folder-taken":
        hint = "choose another --output_dir, or pass --overwrite_output_dir"
        raise LauncherError.of("folder-taken", f"{folder.path} holds another run", hint=hint)
    if trial.failure and trial.failure.status == LauncherError.exit_status:
        raise LauncherError.of("refused", f"{profile} cannot run: {trial.failure}")
    return trial


def _cells(trial: Trial, done: dict[str, Trial]) -> tuple[str, ...]:
    if failure := trial.failure:
        cause = f"failed: {str(failure).splitlines()[0]}"
        return "", "", "", _RESULTS.get(failure.code, cause)
    speed, memory = f"{trial.tokens_per_second:,.0f}", size(trial.peak_memory_bytes)
    first = next(iter(done.values()))
    return speed, memory, f"{trial.loss_difference(first):.1e}", "ok"
