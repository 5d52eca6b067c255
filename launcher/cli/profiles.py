"""The commands that read and write profiles: check, explain, migrate, convert and schema."""

import json
import shlex
import sys
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path

from launcher import terminal
from launcher.cli.parser import Arguments, Parser
from launcher.cli.train import read_job
from launcher.config.check import check_file
from launcher.config.document import read_document
from launcher.config.migrate import migrate
from launcher.config.options import Options, local_path
from launcher.config.profile import find_profile
from launcher.config.recipe import Recipe
from launcher.config.recipe_rules import split_batch
from launcher.config.reference import codes_page, profile_schema, reference_page
from launcher.config.resolve import Request, resolve, resolve_leniently
from launcher.config.settings import Settings
from launcher.config.topology import check_gpus, choose_device, count_gpus_without_torch
from launcher.convert import Conversion, convert
from launcher.diagnostics import Diagnostic, LauncherError, Source, has_errors, note, spelled
from launcher.launch.request import find_accelerate_launch, gather_request, is_main_process
from launcher.redaction import redact
from launcher.runs.files import write_atomically, write_new
from launcher.terminal import counted


def check_command(words: list[str]) -> int:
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
            summary = ", ".join(["ok" if passes else "FAILED", *_strategy_of(settings), *found])
            terminal.out.print(f"{name}: {summary}", style="green" if passes else "red")
    is_ok = all(file["ok"] for file in files)
    if args.json:
        everything = [found for file in files for found in file["diagnostics"]]
        print(json.dumps({"ok": is_ok, "files": files, "diagnostics": everything}, indent=2))
    return 0 if is_ok else 2


def _strategy_of(settings: Settings | None) -> list[str]:
    if settings is None:
        return []
    engine = f"FSDP{settings.fsdp_version}" if settings.use_fsdp else "DDP"
    return [f"{engine} {settings.fsdp_sharding_strategy}"]


def explain_command(words: list[str]) -> int:
    parser = Parser("explain", "[--json] [SETTINGS] [DATA... TRAINING OPTIONS]")
    parser.add_data(needed=False)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_recipe()
    parser.add_settings()
    shown: dict[str, Options] = {}
    try:
        diagnostics = _explain(parser.read(words), shown)
    except LauncherError as refusal:
        diagnostics = list(refusal.diagnostics)

    if is_main_process() and "--json" in words:
        values = {part: each.to_json() for part, each in shown.items()}
        listed = [found.to_json() for found in diagnostics]
        print(redact(json.dumps({"settings": {}, **values, "diagnostics": listed}, indent=2)))
    elif is_main_process():
        if not has_errors(diagnostics):
            for part, each in shown.items():
                if part == "recipe":
                    terminal.out.print()
                print_values(each, only_given=part == "recipe")
        terminal.report(diagnostics)
    return 2 if has_errors(diagnostics) else 0


def _explain(args: Arguments, shown: dict[str, Options]) -> list[Diagnostic]:
    """Returns the diagnostics, and fills `shown` as far as it gets before any refusal."""
    options, recipe = args.recipe_layer(), None
    remarks: list[Diagnostic] = []
    if args.recipe or options.entries or options.diagnostics:
        request, recipe = read_job(args, "train", needs=())
    else:
        typed, outer = [args.settings_layer()], find_accelerate_launch()
        request = gather_request(args.profile, typed, outer, may_be_auto=True)
    request = replace(request, gpus=(gpus := count_gpus_without_torch()))
    if request.is_auto and recipe and recipe.model:
        request, recipe, remarks = _chosen(request, recipe)
    elif request.is_auto:
        hint = "add them, as for `launcher train`"
        remarks = [note("auto", "auto has chosen nothing: it needs --model and DATA", hint=hint)]
    shown["settings"] = settings = resolve_leniently(request)
    if has_errors(settings.diagnostics):
        return list(settings.diagnostics)
    if recipe:
        shown["recipe"] = split_batch(recipe, settings.data_ranks)
    # Only warnings: the job may be meant for another machine.
    of_gpus = [replace(each, severity="warning") for each in check_gpus(settings, gpus)]
    return [*settings.diagnostics, *(recipe.diagnostics if recipe else ()), *of_gpus, *remarks]


def _chosen(request: Request, recipe: Recipe) -> tuple[Request, Recipe, list[Diagnostic]]:
    """Returns what `train` would choose on this machine under `--profile auto`."""
    settings = resolve(request)
    from launcher.planning.auto import choose
    from launcher.planning.hardware import Hardware
    from launcher.planning.job import Description

    device = choose_device(settings, request.gpus or 0)
    with terminal.quiet_libraries():
        job = Description("train", recipe, device, lambda: Hardware.of(settings, device))
        choice = choose(request, job.under(settings))
    remarks = [choice.summary]
    if not recipe.data:
        remarks.append(note("auto", "without DATA, every row is taken to have the greatest length"))
    return choice.request, choice.recipe, remarks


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


def migrate_command(words: list[str]) -> int:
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
        _write_profile(target.resolve(), text, may_replace=args.in_place)
    else:
        sys.stdout.buffer.write(text.encode())
    terminal.report(diagnostics)
    return 0


def _write_profile(path: Path, text: str, *, may_replace: bool) -> None:
    try:
        before = path.stat() if path.exists() else None
        if before and not may_replace and path.read_bytes() != text.encode():
            raise LauncherError.of("file-exists", f"{path} exists", hint="name a new file")
        write_atomically(path, text)
        if before:
            path.chmod(before.st_mode)
    except OSError as failure:
        raise LauncherError.of("unwritable", f"cannot write {path}: {failure.strerror}") from None


def convert_command(words: list[str]) -> int:
    parser = Parser("convert", "FILE --output DIR [--json]")
    parser.add_argument("file", type=Path, metavar="FILE", help="an axolotl or TRL config")
    help = "the folder in which to write profile.yaml and recipe.yaml"
    parser.add_argument("--output", "-o", type=local_path, required=True, metavar="DIR", help=help)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.read(words)
    try:
        done = convert(args.file, args.output)
        _write_files(done.files)
    except LauncherError as refusal:
        done = Conversion([], list(refusal.diagnostics), {})

    if args.json:
        found = [each.to_json() for each in done.diagnostics]
        keys, files = list(map(asdict, done.lines)), list(map(str, done.files))
        print(json.dumps({"keys": keys, "files": files, "diagnostics": found}, indent=2))
    else:
        _print_conversion(done, args.output)
    return 2 if has_errors(done.diagnostics) else 0


def _write_files(files: dict[Path, str]) -> None:
    """Writes those that are new, and refuses to replace one that was edited since."""
    new = {path: text for path, text in files.items() if not _holds(path, text)}
    if taken := next(filter(Path.exists, new), None):
        hint = "remove it, or choose another --output"
        raise LauncherError.of("file-exists", f"{taken} exists, with other content", hint=hint)
    for path, text in new.items():
        write_new(path, text)


def _holds(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes() == text.encode()


def _print_conversion(done: Conversion, folder: Path) -> None:
    if done.lines:
        rows = [(line.key, line.verdict, " ".join(line.detail.split())) for line in done.lines]
        terminal.print_table(("key", "verdict", "how"), rows)
    terminal.report(done.diagnostics)
    if done.files:
        flags = [f"--{kind}={folder / f'{kind}.yaml'}" for kind in ("profile", "recipe")]
        terminal.out.print(f"wrote {', '.join(map(str, done.files))}")
        terminal.out.print(f"  {shlex.join(['launcher', 'train', *flags, '--dry_run'])}")


def schema_command(words: list[str]) -> int:
    parser = Parser("schema", "[--markdown | --codes]")
    parser.add_argument("--markdown", action="store_true", help="print the reference page instead")
    parser.add_argument("--codes", action="store_true", help="print the diagnostic codes instead")
    args = parser.read(words)
    pages = [reference_page()] if args.markdown else []
    if args.codes:
        pages.append(codes_page())
    print("\n".join(pages).rstrip() or json.dumps(profile_schema(), indent=2))
    return 0
