import os
from contextlib import suppress
from pathlib import Path

from launcher import terminal
from launcher.cli.parser import Parser
from launcher.diagnostics import LauncherError
from launcher.runs.plots import draw
from launcher.runs.run import Run, find_runs


def main(words: list[str]) -> int:
    parser = Parser("plot", "RUN... [--output FILE]")
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="a run's folder, or its name in runs/"
    )
    help = "a .png, .svg or .pdf file [runs.png]"
    parser.add_argument("--output", "-o", type=Path, default="runs.png", metavar="FILE", help=help)
    args = parser.read(words)
    found = {word: _find(word) for word in args.runs}
    names = [_given_name(run) or word for word, run in found.items()]
    runs = {
        name if names.count(name) == 1 else word: run.metrics
        for name, (word, run) in zip(names, found.items(), strict=True)
    }
    if empty := [name for name, rows in runs.items() if not rows]:
        raise LauncherError.of("no-metrics", f"there are no metrics in {', '.join(empty)}")
    draw(runs, args.output)
    terminal.out.print(f"wrote {args.output}")
    return 0


def _find(word: str) -> Run:
    if os.path.exists(word):
        return Run(Path(word))
    named = [run for run in find_runs(Path("runs")) if word in (_given_name(run), run.folder.name)]
    if len(named) > 1:
        message = f"{word} is the name of {' and of '.join(str(run.folder) for run in named)}"
        raise LauncherError.of("conflict", message, hint="give the folder")
    return named[0] if named else Run(Path(word))


def _given_name(run: Run) -> str | None:
    with suppress(LauncherError):  # metrics are all that a plot needs
        return run.given_name
    return None
