from dataclasses import replace
from pathlib import Path

from launcher import terminal
from launcher.cli.job import check_paths, read_job
from launcher.cli.parser import Arguments, Parser
from launcher.config.resolve import resolve
from launcher.config.topology import count_gpus_without_torch
from launcher.diagnostics import LauncherError
from launcher.extras import import_extra
from launcher.launch.subprocess import Trial, run_trial
from launcher.runs.folder import RunFolder
from launcher.runs.metrics import draw

_DEFAULTS = {"max_steps": "5", "output_dir": "runs/compare", "save_at_end": "false"}
_RESULTS = {"out-of-memory": "out of memory", "rank-killed": "killed, probably out of memory"}


def main(words: list[str]) -> int:
    parser = Parser(
        "compare", "DATA... --model MODEL --profiles A B ... [SETTINGS] [TRAINING OPTIONS]"
    )
    parser.epilog = "It takes 5 steps under each profile, and writes to runs/compare."
    parser.add_data()
    parser.add_argument("--profiles", nargs="+", required=True, metavar="NAME|PATH", help="to try")
    parser.add_recipe()
    parser.add_settings(profile=False)
    args = parser.read(words)
    import_extra("matplotlib", extra="plot")
    args.profile = args.profiles[0]
    _, recipe = read_job(args, "train")
    check_paths(recipe)
    for key, value in _DEFAULTS.items():
        if not (recipe.given(key) or (key == "max_steps" and recipe.given("epochs"))):
            args.said[key] = (value, f"--{key}")
    for profile in args.profiles:  # all are checked before any runs
        args.profile = profile
        request, recipe = read_job(args, "train")
        ranks = resolve(replace(request, gpus=count_gpus_without_torch())).num_processes
        args.said.setdefault("num_processes", (str(ranks), "--num_processes"))  # one global batch

    folder, trials = Path(recipe.output_dir), {}
    for index, profile in enumerate(args.profiles):
        name = Path(profile).stem
        name += f"-{index + 1}" * (name in trials)
        trials[name] = _try(args, profile, RunFolder(folder / name))
    done = {name: trial for name, trial in trials.items() if not trial.failure}
    rows = [
        (name, *_cells(trial, next(iter(done.values()), trial))) for name, trial in trials.items()
    ]
    terminal.print_table(("profile", "tokens/s", "peak memory", "loss differs by", "result"), rows)
    if done:
        draw({name: trial.metrics for name, trial in done.items()}, folder / "compare.png")
        terminal.out.print(f"wrote {folder / 'compare.png'}")
    return 0 if done else 1


def _try(args: Arguments, profile: str, folder: RunFolder) -> Trial:
    terminal.err.print(f"training under {profile}", style="bold")
    options = args.typed() | {"profile": profile} | ({"recipe": args.recipe} if args.recipe else {})
    trial = run_trial(options.pop("data") or [], options, folder)
    if trial.failure and trial.failure.code == "folder-taken":
        hint = "choose another --output_dir, or pass --overwrite_output_dir"
        raise LauncherError.of("folder-taken", f"{folder.path} holds another run", hint=hint)
    if trial.failure and trial.failure.status == LauncherError.exit_status:
        raise LauncherError.of("refused", f"{profile} cannot run: {trial.failure}")
    return trial


def _cells(trial: Trial, first: Trial) -> tuple[str, ...]:
    if failure := trial.failure:
        cause = f"failed: {str(failure).splitlines()[0]}"
        return "", "", "", _RESULTS.get(failure.code, cause)
    speed, memory = f"{trial.tokens_per_second:,.0f}", terminal.size(trial.peak_memory_bytes)
    return speed, memory, f"{trial.loss_difference(first):.1e}", "ok"
