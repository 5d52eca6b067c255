import json
from collections import Counter

from launcher import terminal
from launcher.cli.parser import Parser
from launcher.config.check import check_file
from launcher.config.settings import Settings
from launcher.terminal import counted


def main(words: list[str]) -> int:
    parser = Parser("check", "[--strict] [--json] PROFILE...")
    parser.add_argument("profiles", nargs="+", metavar="PROFILE", help="a file or a shipped name")
    parser.add_argument("--strict", action="store_true", help="fail on warnings too")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.read(words)

    failing = {"error", "warning"} if args.strict else {"error"}
    files = []
    for name in args.profiles:
        settings, diagnostics = check_file(name)
        counts = Counter(found.severity for found in diagnostics)
        passes = not failing & counts.keys()
        listed = [found.to_json() | {"file": name} for found in diagnostics]
        files.append({"file": name, "ok": passes, "diagnostics": listed})
        if not args.json:
            terminal.report(diagnostics, terminal.out)
            found = [counted(counts[kind], kind) for kind in ("error", "warning") if counts[kind]]
            summary = ", ".join(["ok" if passes else "FAILED", *_meaning(settings), *found])
            terminal.out.print(f"{name}: {summary}", style="green" if passes else "red")
    is_ok = all(file["ok"] for file in files)
    if args.json:
        everything = [found for file in files for found in file["diagnostics"]]
        print(json.dumps({"ok": is_ok, "files": files, "diagnostics": everything}, indent=2))
    return 0 if is_ok else 2


def _meaning(settings: Settings | None) -> list[str]:
    if settings is None:
        return []
    engine = f"FSDP{settings.fsdp_version}" if settings.use_fsdp else "DDP"
    return [f"{engine} {settings.fsdp_sharding_strategy}"]
