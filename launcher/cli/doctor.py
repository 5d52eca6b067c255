from collections import Counter
from dataclasses import asdict

from launcher import terminal
from launcher.cli.parser import Arguments, Parser, local_path
from launcher.config.resolve import resolve
from launcher.diagnostics import LauncherError
from launcher.launch.request import (
    adopt_slurm_task,
    find_accelerate_launch,
    gather_request,
    is_main_process,
)
from launcher.process import without_garbage_collection
from launcher.runs.files import as_json


def parse(words: list[str]) -> Arguments:
    parser = Parser("doctor", "[SETTINGS] [--json]")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    help = "where to write, and then delete, a few MB; several machines must share it"
    parser.add_argument("--output_dir", type=local_path, metavar="FOLDER", help=help)
    parser.add_settings()
    return parser.read(words)


def main(words: list[str]) -> int:
    try:
        args = parse(words)
        adopt_slurm_task()
        request = gather_request(args.profile, [args.settings_layer()], find_accelerate_launch())
        resolve(request)  # torch is imported only after it, so that bad input is refused at once
        with without_garbage_collection():
            from launcher.launch.doctoring import doctor
        report = doctor(request, args.output_dir, shows_findings=not args.json)
    except LauncherError as refusal:
        if "--json" in words and is_main_process():
            print(
                as_json({"checks": [], "diagnostics": [d.to_json() for d in refusal.diagnostics]})
            )
        raise
    settings = report.placement.asked
    if args.json and is_main_process():
        said = {
            "checks": [{"name": name, **asdict(each)} for name, each in report.findings.items()],
            "diagnostics": [each.to_json() for each in settings.diagnostics],
            "device": report.placement.device,
            "settings": settings.values(),
        }
        print(as_json(said, indent=2))
    elif is_main_process():
        counts = Counter(each.status for each in report.findings.values())
        terminal.out.print(", ".join(f"{counts[s]} {s}" for s in ("passed", "failed", "skipped")))
    return report.status
