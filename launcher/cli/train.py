import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.cli.parser import Arguments, Parser
from launcher.config.layers import Layer
from launcher.config.recipe import (
    RECIPE_BY_ANY_NAME,
    Recipe,
    Task,
    check_complete,
    check_trainable,
    read_recipe,
    resolve_recipe,
)
from launcher.config.resolve import Request, resolve_leniently
from launcher.diagnostics import LauncherError, Source, has_errors
from launcher.launch.accelerate_launch import find_accelerate_launch
from launcher.launch.request import gather_request
from launcher.launch.slurm import adopt_slurm_task
from launcher.runs.folder import RunFolder
from launcher.runs.saved import saved_recipe, saved_settings


def main(words: list[str], task: Task = "train") -> int:
    args = parse(words, task)
    adopt_slurm_task()
    request, recipe = read_job(args, task)
    # torch is imported only now, so that bad input is refused at once.
    with _without_garbage_collection():
        from launcher.launch.training import dry_run, train

    if not args.dry_run:
        return train(task, request, recipe)
    from launcher.cli.explain import print_values

    print_values(dry_run(task, request, recipe), only_given=True)
    print_values(recipe, only_given=True)
    return 0


def parse(words: list[str], task: Task) -> Arguments:
    parser = Parser(task, "DATA --model MODEL [SETTINGS] [TRAINING OPTIONS]")
    parser.add_argument("data", nargs="?", metavar="DATA", help=RECIPE_BY_ANY_NAME["data"].help)
    help = "show a few rows, the steps and the settings, fill the cache, and start no rank"
    parser.add_argument("--dry_run", action="store_true", help=help)
    parser.add_settings()
    parser.add_recipe()
    args = parser.read(words)
    args.said["data"] = (args.data, "DATA")
    return args


def read_job(args: Arguments, task: Task) -> tuple[Request, Recipe]:
    """Refuses with all the errors that can be found without torch."""
    outer = find_accelerate_launch()
    layers = [
        *([read_recipe(Path(args.recipe))] if args.recipe else []),
        Layer.of(Source.COMMAND_LINE, RECIPE_BY_ANY_NAME, outer.training_flags if outer else []),
        args.recipe_layer(),
    ]
    recipe, saved = resolve_recipe(task, layers), None
    if recipe.resume and (record := RunFolder(Path(recipe.output_dir)).record()):
        recipe, saved = (
            resolve_recipe(task, [saved_recipe(record), *layers]),
            saved_settings(record),
        )
    elif recipe.resume and recipe.model is None:
        message = (
            f"there is no run to resume in {recipe.output_dir}, and no model to start one from"
        )
        raise LauncherError.of("no-run", message, hint="check --output_dir")
    found = [*recipe.diagnostics, *check_complete(recipe)]
    try:
        request = gather_request(args.profile, [args.settings_layer()], outer, saved)
    except LauncherError as refusal:
        raise LauncherError(*refusal.diagnostics, *found) from None
    settings = resolve_leniently(request)
    diagnostics = [*settings.diagnostics, *found, *check_trainable(settings, recipe)]
    if has_errors(diagnostics):
        raise LauncherError(*diagnostics)
    return request, recipe


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Imports make millions of objects and no garbage. Frozen, forked ranks keep sharing them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
