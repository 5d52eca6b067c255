import sys
from pathlib import Path

from launcher import terminal
from launcher.cli.parser import Parser, local_path
from launcher.config.document import read_document
from launcher.config.migrate import migrate
from launcher.config.profile import find_profile
from launcher.diagnostics import LauncherError, Source
from launcher.runs.files import write_atomically


def main(words: list[str]) -> int:
    parser = Parser("migrate", "FILE [--output FILE | --in_place]")
    parser.add_argument("file", metavar="FILE", help="the profile")
    parser.add_argument("--output", "-o", type=local_path, metavar="FILE", help="write a new file")
    parser.add_argument("--in_place", action="store_true", help="rewrite FILE")
    args = parser.read(words)
    path = find_profile(args.file)
    if args.output and args.in_place:
        parser.error("--output and --in_place exclude each other")
    if args.in_place and not Path(args.file).is_file():
        parser.error(f"{args.file} is a shipped profile; write a copy with --output")

    text, diagnostics = migrate(read_document(path, Source.PROFILE))
    if target := path if args.in_place else args.output:
        _write(target.resolve(), text, may_replace=args.in_place)
    else:
        sys.stdout.buffer.write(text.encode())
    terminal.report(diagnostics)
    return 0


def _write(path: Path, text: str, *, may_replace: bool) -> None:
    try:
        before = path.stat() if path.exists() else None
        if before and not may_replace and path.read_bytes() != text.encode():
            raise LauncherError.of("file-exists", f"{path} exists", hint="name a new file")
        write_atomically(path, text)
        if before:
            path.chmod(before.st_mode)
    except OSError as failure:
        raise LauncherError.of("unwritable", f"cannot write {path}: {failure.strerror}") from None
