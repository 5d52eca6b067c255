import json
from dataclasses import replace

from launcher import terminal
from launcher.cli.parser import Parser
from launcher.config.devices import check_gpus, count_gpus_without_torch
from launcher.config.options import Options
from launcher.config.resolve import resolve_leniently
from launcher.diagnostics import LauncherError, has_errors, spelled
from launcher.launch.accelerate_launch import find_accelerate_launch
from launcher.launch.request import gather_request, speaks_for_all


def main(words: list[str]) -> int:
    parser = Parser("explain", "[--json] [SETTINGS]")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_settings()
    settings = None
    try:
        args = parser.read(words)
        request = gather_request(args.profile, [args.settings_layer()], find_accelerate_launch())
        gpus = count_gpus_without_torch()
        settings = resolve_leniently(replace(request, gpus=gpus))
        diagnostics = list(settings.diagnostics)
        if not has_errors(diagnostics):  # only warnings: the job may be meant for another machine
            diagnostics += [
                replace(each, severity="warning") for each in check_gpus(settings, gpus)
            ]
    except LauncherError as refusal:
        diagnostics = list(refusal.diagnostics)

    if speaks_for_all() and "--json" in words:
        listed = [found.to_json() for found in diagnostics]
        shown = settings.to_json() if settings else {}
        print(json.dumps({"settings": shown, "diagnostics": listed}, indent=2))
    elif speaks_for_all():
        if settings and not has_errors(diagnostics):
            print_values(settings)
        terminal.report(diagnostics)
    return 2 if has_errors(diagnostics) else 0


def print_values(options: Options, *, only_given: bool = False) -> None:
    rows = [
        (
            key,
            spelled(value) or "unset",
            options.where(key),
            ", ".join(f"{spelled(e.value)} ({e.origin.where})" for e in options.overrode(key)),
        )
        for key, value in options.values().items()
        if options.given(key) or not only_given
    ]
    if rows:
        terminal.print_table(("setting", "value", "from", "overrode"), rows)
