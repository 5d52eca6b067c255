import json
import shlex
from dataclasses import asdict
from pathlib import Path

from launcher import terminal
from launcher.cli.parser import Parser, local_path
from launcher.convert import Conversion, convert
from launcher.diagnostics import LauncherError, has_errors
from launcher.runs.files import write_new


def main(words: list[str]) -> int:
    parser = Parser("convert", "FILE --output DIR [--json]")
    parser.add_argument("file", type=Path, metavar="FILE", help="an axolotl or TRL config")
    help = "gets profile.yaml and recipe.yaml"
    parser.add_argument("--output", "-o", type=local_path, required=True, metavar="DIR", help=help)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.read(words)
    try:
        done = convert(args.file, args.output)
        _write(done.files)
    except LauncherError as refusal:
        done = Conversion([], list(refusal.diagnostics), {})

    if args.json:
        found = [each.to_json() for each in done.diagnostics]
        keys, files = list(map(asdict, done.lines)), list(map(str, done.files))
        print(json.dumps({"keys": keys, "files": files, "diagnostics": found}, indent=2))
    else:
        _show(done, args.output)
    return 2 if has_errors(done.diagnostics) else 0


def _write(files: dict[Path, str]) -> None:
    """Converting again changes nothing, and a file that was edited since stays."""
    new = {path: text for path, text in files.items() if not _holds(path, text)}
    if taken := next(filter(Path.exists, new), None):
        hint = "remove it, or choose another --output"
        raise LauncherError.of("file-exists", f"{taken} exists, with other content", hint=hint)
    for path, text in new.items():
        write_new(path, text)


def _holds(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes() == text.encode()


def _show(done: Conversion, folder: Path) -> None:
    if done.lines:
        rows = [(line.key, line.verdict, " ".join(line.detail.split())) for line in done.lines]
        terminal.print_table(("key", "verdict", "how"), rows)
    terminal.report(done.diagnostics)
    if done.files:
        flags = [f"--{kind}={folder / f'{kind}.yaml'}" for kind in ("profile", "recipe")]
        terminal.out.print(f"wrote {', '.join(map(str, done.files))}")
        terminal.out.print(f"  {shlex.join(['launcher', 'train', *flags, '--dry_run'])}")
