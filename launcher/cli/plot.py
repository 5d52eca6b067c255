from pathlib import Path

from launcher import terminal
from launcher.cli.parser import Parser
from launcher.diagnostics import LauncherError
from launcher.runs.folder import RunFolder
from launcher.runs.plots import draw


def main(words: list[str]) -> int:
    parser = Parser("plot", "RUN... [--output FILE]")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder")
    help = "a .png, .svg or .pdf file [runs.png]"
    parser.add_argument("--output", "-o", type=Path, default="runs.png", metavar="FILE", help=help)
    args = parser.read(words)
    runs = {name: RunFolder(Path(name)).metrics() for name in args.runs}
    if empty := [name for name, rows in runs.items() if not rows]:
        raise LauncherError.of("no-metrics", f"there are no metrics in {', '.join(empty)}")
    draw(runs, args.output)
    terminal.out.print(f"wrote {args.output}")
    return 0
