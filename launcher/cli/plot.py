import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher import terminal
from launcher.cli.parser import Parser, local_path
from launcher.diagnostics import LauncherError
from launcher.runs.listing import Run, find_runs
from launcher.runs.metrics import draw


def main(words: list[str]) -> int:
    parser = Parser("plot", "RUN... [--output FILE]")
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="RUN",
        help="a run's folder, its name in runs/, or a folder of runs",
    )
    help = "a .png, .svg or .pdf file [runs.png]"
    parser.add_argument(
        "--output", "-o", type=local_path, default="runs.png", metavar="FILE", help=help
    )
    args = parser.read(words)
    found = {label: run for word in args.runs for label, run in _find(word).items()}
    names = [_given_name(run) or word for word, run in found.items()]
    runs = {
        name if names.count(name) == 1 else word: _rows(run)
        for name, (word, run) in zip(names, found.items(), strict=True)
    }
    if empty := [name for name, rows in runs.items() if not rows]:
        raise LauncherError.of("no-metrics", f"there are no metrics in {', '.join(empty)}")
    draw(runs, args.output)
    terminal.out.print(f"wrote {args.output}")
    return 0


def _find(word: str) -> dict[str, Run]:
    itself = Run(Path(word))
    if os.path.exists(word):
        inside = [] if itself.metrics else [run for run in find_runs(Path(word)) if run.metrics]
        return {str(run.folder): run for run in inside} or {word: itself}
    named = [run for run in find_runs(Path("runs")) if word in (_given_name(run), run.folder.name)]
    if len(named) > 1:
        message = f"{word} is the name of {' and of '.join(str(run.folder) for run in named)}"
        raise LauncherError.of("conflict", message, hint="give the folder")
    return {word: named[0] if named else itself}


def _rows(run: Run) -> list[dict[str, Any]]:
    with suppress(LauncherError):
        if run.metrics and (before := run.record.get("eval_on_start")):
            return [{"step": 0, **before}, *run.metrics]
    return run.metrics


def _given_name(run: Run) -> str | None:
    with suppress(LauncherError):  # metrics are all that a plot needs
        return run.given_name
    return None
