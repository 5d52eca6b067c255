import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from launcher import terminal
from launcher.cli.parser import Arguments, Parser
from launcher.cli.train import read_job
from launcher.config.devices import count_gpus_without_torch
from launcher.config.resolve import resolve
from launcher.diagnostics import LauncherError
from launcher.extras import import_extra
from launcher.runs.folder import RunFolder
from launcher.runs.plots import draw

_DEFAULTS = {"max_steps": "5", "output_dir": "runs/compare", "save_at_end": "false"}


def main(words: list[str]) -> int:
    parser = Parser(
        "compare", "DATA --model MODEL --profiles A B ... [SETTINGS] [TRAINING OPTIONS]"
    )
    parser.epilog = "It takes 5 steps under each profile, and writes to runs/compare."
    parser.add_argument("data", metavar="DATA", help="as for train")
    parser.add_argument("--profiles", nargs="+", required=True, metavar="NAME|PATH", help="to try")
    parser.add_settings(profile=False)
    parser.add_recipe()
    args = parser.read(words)
    import_extra("matplotlib", extra="plot")
    args.said["data"], args.profile = (args.data, "DATA"), args.profiles[0]
    _, recipe = read_job(args, "train")
    for key, value in _DEFAULTS.items():
        if not (recipe.given(key) or (key == "max_steps" and recipe.given("epochs"))):
            args.said[key] = (value, f"--{key}")
    for profile in args.profiles:  # all are checked before any runs
        args.profile = profile
        request, recipe = read_job(args, "train")
        ranks = resolve(replace(request, gpus=count_gpus_without_torch())).num_processes
        args.said.setdefault("num_processes", (str(ranks), "--num_processes"))  # one global batch

    folder, runs = Path(recipe.output_dir), {}
    rows: list[tuple[str, ...]] = []
    for index, profile in enumerate(args.profiles):
        name = Path(profile).stem
        name += f"-{index + 1}" * any(name == row[0] for row in rows)
        terminal.err.print(f"training under {profile}")
        if failure := _train(args, profile, RunFolder(folder / name)):
            rows.append((name, "", "", "", failure))
        else:
            runs[name] = RunFolder(folder / name).metrics()
            rows.append((name, *_measures(runs[name], first=next(iter(runs.values()))), "ok"))
    terminal.print_table(("profile", "tokens/s", "peak memory", "loss differs by", "result"), rows)
    if runs:
        draw(runs, folder / "compare.png")
        terminal.out.print(f"wrote {folder / 'compare.png'}")
    return 0 if runs else 1


def _train(args: Arguments, profile: str, run: RunFolder) -> str | None:
    """Why it failed, if it did."""
    flags = {key: value for key, (value, _) in args.said.items() if key != "data"}
    flags |= {"profile": profile, "output_dir": str(run.path)}
    flags |= {"recipe": args.recipe} if args.recipe else {}
    words = [f"--{key}={value}" for key, value in flags.items()]
    command = [sys.executable, "-m", "launcher", "train", *words, "--", args.data]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    for line in done.stderr.splitlines():
        if line.strip().startswith(("adapted:", "warning[")):
            terminal.err.print(f"  {line.strip()}")
    cause = done.stderr[done.stderr.find("error[") :].strip()
    if "folder-taken" in cause:
        hint = "choose another --output_dir, or pass --overwrite_output_dir"
        raise LauncherError.of("folder-taken", f"{run.path} holds another run", hint=hint)
    if done.returncode == 2:
        raise LauncherError.of("refused", f"{profile} cannot run:\n{cause}")
    if "out-of-memory" in cause or "SIGKILL" in cause:
        return "out of memory" if "out-of-memory" in cause else "killed, probably out of memory"
    return f"failed: {cause.partition(chr(10))[0]}" if done.returncode else None


def _measures(rows: list[dict[str, Any]], first: list[dict[str, Any]]) -> tuple[str, str, str]:
    warm = rows[1:] or rows  # the first step allocates the optimizer's state
    return (
        f"{median(row['tokens_per_second'] for row in warm):,.0f}",
        terminal.size(max(row["peak_memory_bytes"] for row in rows)),
        f"{max(abs(a['loss'] - b['loss']) for a, b in zip(rows, first, strict=True)):.1e}",
    )
