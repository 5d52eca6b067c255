"""A training job as the command line states it, for each command that takes `train`'s flags."""

import os
from collections.abc import Collection
from pathlib import Path

from launcher.cli.parser import Arguments
from launcher.config.layers import Layer
from launcher.config.profile import AUTO, is_auto
from launcher.config.recipe import (
    RECIPE,
    RECIPE_BY_ANY_NAME,
    SOURCE_LISTS,
    Recipe,
    SourceSpec,
    Task,
)
from launcher.config.recipe_rules import (
    check_complete,
    check_no_urls,
    check_trainable,
    read_recipe,
    resolve_recipe,
)
from launcher.config.resolve import Request, resolve_leniently
from launcher.diagnostics import LauncherError, Source, did_you_mean_path, has_errors
from launcher.launch.request import find_accelerate_launch, gather_request
from launcher.model.hub import refuse_a_wrong_path
from launcher.runs.saved import (
    earlier_record,
    saved_for_auto,
    saved_recipe,
    saved_settings,
    was_auto,
)


def read_job(
    args: Arguments, task: Task, needs: Collection[str] = ("model", "data")
) -> tuple[Request, Recipe]:
    """Refuses with all the errors that can be found without torch."""
    outer = find_accelerate_launch()
    layers = [
        *([read_recipe(Path(args.recipe))] if args.recipe else []),
        Layer.of(Source.COMMAND_LINE, RECIPE_BY_ANY_NAME, outer.training_flags if outer else []),
        args.recipe_layer(),
    ]
    recipe, profile, saved = resolve_recipe(task, layers), args.profile, None
    if urls := list(check_no_urls(recipe)):  # before an earlier run is looked for there
        raise LauncherError(*urls)
    if record := earlier_record(recipe):
        saved = saved_for_auto(record) if is_auto(profile) else saved_settings(record)
        if profile is None and was_auto(record):
            profile = AUTO
        earlier = saved_recipe(record, holds_the_batch=is_auto(profile))
        recipe = resolve_recipe(task, [earlier, *layers])
    elif recipe.resume and recipe.model is None:
        message = (
            f"there is no run to resume in {recipe.output_dir}, and no model to start one from"
        )
        raise LauncherError.of("no-run", message, hint="check --output_dir")
    if args.unknown:  # an unknown flag may have taken the operand for its value
        needs = set(needs) - {"data"}
    found = [*recipe.diagnostics, *check_complete(recipe, needs)]
    try:
        request = gather_request(profile, [args.settings_layer()], outer, saved, may_be_auto=True)
    except LauncherError as refusal:
        raise LauncherError(*refusal.diagnostics, *found) from None
    settings = resolve_leniently(request)
    diagnostics = [*settings.diagnostics, *found, *check_trainable(settings, recipe)]
    if has_errors(diagnostics):
        raise LauncherError(*diagnostics)
    return request, recipe


def check_paths(recipe: Recipe) -> None:
    """Only those that lead nowhere, which takes no torch to see."""
    sources = [*recipe.sources(), *recipe.eval_sources()]
    of_the_hub = {each.path for each in sources if each.config or each.revision}
    for key, name in recipe.inputs():
        if os.path.exists(name) or name in of_the_hub:
            continue
        if key in SOURCE_LISTS:
            from launcher.data.files import is_on_the_hub, list_files

            if not is_on_the_hub(name):
                list_files(SourceSpec(path=name), outputs=())
        elif RECIPE[key].means == "input or Hub name":
            refuse_a_wrong_path(name, key)
        else:
            message = f"{key}: there is no file at {name}"
            hint = did_you_mean_path(name)
            raise LauncherError.of("no-path", message, recipe.origin(key), hint=hint)
