import json
from dataclasses import replace

from launcher import terminal
from launcher.cli.job import read_job
from launcher.cli.parser import Arguments, Parser
from launcher.config.options import Options
from launcher.config.recipe import Recipe
from launcher.config.recipe_rules import split_batch
from launcher.config.resolve import Request, resolve, resolve_leniently
from launcher.config.topology import check_gpus, choose_device, count_gpus_without_torch
from launcher.diagnostics import Diagnostic, LauncherError, has_errors, note, spelled
from launcher.launch.request import find_accelerate_launch, gather_request, is_main_process
from launcher.redaction import redact


def main(words: list[str]) -> int:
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
        for part, each in () if has_errors(diagnostics) else shown.items():
            print_values(each, only_given=part == "recipe")
        terminal.report(diagnostics)
    return 2 if has_errors(diagnostics) else 0


def _explain(args: Arguments, shown: dict[str, Options]) -> list[Diagnostic]:
    """Fills `shown` as far as it gets."""
    said, recipe = args.recipe_layer(), None
    remarks: list[Diagnostic] = []
    if args.recipe or said.entries or said.diagnostics:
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
    """As `train` would choose on this machine."""
    settings = resolve(request)
    from launcher.planning.auto import choose
    from launcher.planning.describing import Description
    from launcher.planning.hardware import Hardware
    from launcher.quiet import quiet_libraries

    device = choose_device(settings, request.gpus or 0)
    with quiet_libraries():
        job = Description("train", recipe, device, lambda: Hardware.of(settings, device))
        choice = choose(request, job.under(settings))
    guess = note("auto", "without DATA, every row is taken to have the greatest length")
    return choice.request, choice.recipe, [choice.summary, *[guess] * (not recipe.data)]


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
