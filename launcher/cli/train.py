"""The commands train and pretrain, and reading a training job from their flags."""

import json
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from launcher import terminal
from launcher.cli.parser import Arguments, Parser
from launcher.config import recipe_rules
from launcher.config.layers import Layer
from launcher.config.profile import AUTO, is_auto
from launcher.config.recipe import RECIPE_BY_ANY_NAME, SOURCE_LISTS, Recipe, SourceSpec, Task
from launcher.config.recipe_rules import check_no_urls, read_recipe, resolve_recipe
from launcher.config.resolve import Request, resolve, resolve_leniently
from launcher.diagnostics import Diagnostic, LauncherError, Source, did_you_mean_path, has_errors
from launcher.launch.request import (
    adopt_slurm_task,
    find_accelerate_launch,
    gather_request,
    is_main_process,
)
from launcher.model.hub import refuse_a_wrong_path
from launcher.process import without_garbage_collection
from launcher.runs import saved
from launcher.runs.files import check_can_be_made
from launcher.storage.bucket import (
    path_of,
)
from launcher.storage.remote import is_url


def train_command(words: list[str], task: Task = "train") -> int:
    try:
        args = parse(words, task)
        adopt_slurm_task()
        request, recipe = read_job(args, task)
        if resolve(request).num_machines == 1:  # else the others must hear of it, once they meet
            check_paths(recipe)
            check_can_be_made(path_of(recipe.output_dir))
        # torch is imported only now, so that bad input is refused at once.
        with without_garbage_collection():
            from launcher.launch.training import train
        if args.dry_run:
            return _dry_run(args, task, request, recipe)
        with terminal.tolerating_closed_output():
            return train(task, request, recipe)
    except LauncherError as refusal:
        if "--json" not in words:
            raise
        _print_json({}, refusal.diagnostics)
        return refusal.exit_status


def pretrain_command(words: list[str]) -> int:
    return train_command(words, task="pretrain")


def parse(words: list[str], task: Task) -> Arguments:
    parser = Parser(task, "DATA... --model MODEL [SETTINGS] [TRAINING OPTIONS]")
    parser.add_data()
    help = "show the data, the steps and the settings, and do not train"
    parser.add_argument("--dry_run", action="store_true", help=help)
    help = "rows that a dry run shows; by default 3 of each source"
    parser.add_argument("--dry_run_rows", type=int, metavar="N", help=help)
    help = "show the rows of this step instead"
    parser.add_argument("--dry_run_step", type=int, metavar="N", help=help)
    parser.add_argument("--json", action="store_true", help="print a dry run as one JSON object")
    parser.add_recipe()
    parser.add_settings()
    args = parser.read(words)
    if (args.json or (args.dry_run_rows, args.dry_run_step) != (None, None)) and not args.dry_run:
        parser.error("--json, --dry_run_rows and --dry_run_step need --dry_run")
    if args.dry_run_step is not None and args.dry_run_step < 1:
        parser.error("--dry_run_step counts from 1")
    if (args.dry_run_rows or 0) < 0:
        parser.error("--dry_run_rows cannot be negative")
    return args


def read_job(
    args: Arguments, task: Task, needs: Collection[str] = ("model", "data")
) -> tuple[Request, Recipe]:
    """Returns the job, or refuses it with all the errors that can be found without torch."""
    outer = find_accelerate_launch()
    layers = [
        *([read_recipe(Path(args.recipe))] if args.recipe else []),
        Layer.of(Source.COMMAND_LINE, RECIPE_BY_ANY_NAME, outer.training_flags if outer else []),
        args.recipe_layer(),
    ]
    recipe, profile, stored = resolve_recipe(task, layers), args.profile, None
    if urls := list(check_no_urls(recipe)):  # before an earlier run is looked for there
        raise LauncherError(*urls)
    if (record := saved.earlier_record(recipe)).exists:
        stored = saved.saved_for_auto(record) if is_auto(profile) else saved.saved_settings(record)
        if profile is None and saved.was_auto(record):
            profile = AUTO
        earlier = saved.saved_recipe(record, holds_the_batch=is_auto(profile))
        recipe = resolve_recipe(task, [earlier, *layers])
    elif recipe.resume and recipe.model is None:
        folder = recipe.output_dir
        message = f"there is no run to resume in {folder}, and no model to start one from"
        raise LauncherError.of("no-run", message, hint="check --output_dir")
    if args.unknown:  # an unknown flag may have taken the operand for its value
        needs = set(needs) - {"data"}
    found = [*recipe.diagnostics, *recipe_rules.check_complete(recipe, needs)]
    try:
        request = gather_request(profile, [args.settings_layer()], outer, stored, may_be_auto=True)
    except LauncherError as refusal:
        raise LauncherError(*refusal.diagnostics, *found) from None
    settings = resolve_leniently(request)
    diagnostics = [*settings.diagnostics, *found, *recipe_rules.check_trainable(settings, recipe)]
    if has_errors(diagnostics):
        raise LauncherError(*diagnostics)
    return request, recipe


def check_paths(recipe: Recipe) -> None:
    """Refuses an input path that leads nowhere, which takes no torch to see."""
    sources = [*recipe.sources(), *recipe.eval_sources()]
    of_the_hub = {each.path for each in sources if each.config or each.revision}
    for key, name in recipe.inputs():
        if os.path.exists(name) or name in of_the_hub or (key in SOURCE_LISTS and is_url(name)):
            continue
        if key in SOURCE_LISTS:
            from launcher.data.files import is_on_the_hub, list_files

            if not is_on_the_hub(name):
                list_files(SourceSpec(path=name), outputs=())
        elif recipe.declarations[key].means == "input or Hub name":
            refuse_a_wrong_path(name, key)
        else:
            message = f"{key}: there is no file at {name}"
            hint = did_you_mean_path(name)
            raise LauncherError.of("no-path", message, recipe.origin(key), hint=hint)


def _dry_run(args: Arguments, task: Task, request: Request, recipe: Recipe) -> int:
    from launcher.cli.profiles import print_values
    from launcher.planning.auto import arranged_here
    from launcher.train.dry_run import dry_run, show_audit

    done = dry_run(task, request, recipe, args.dry_run_rows, args.dry_run_step, arranged_here)
    if args.json:
        _print_json(done.audit, done.diagnostics)
    elif is_main_process():
        terminal.report(done.diagnostics)
        show_audit(done.audit, done.run.tokenizer)
        print_values(done.run.placement.requested, only_given=True)
        terminal.out.print()
        print_values(done.run.recipe, only_given=True)
    return 0


def _print_json(audit: dict[str, Any], diagnostics: Iterable[Diagnostic]) -> None:
    if is_main_process():
        print(json.dumps({"diagnostics": [found.to_json() for found in diagnostics], **audit}))
