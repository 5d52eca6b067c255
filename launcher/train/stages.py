"""A new stage of a run: it goes on from a checkpoint with other data, or another schedule."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from launcher.config.recipe_rules import is_from_before, resolve_recipe, run_of
from launcher.data.dataset import cache_folder, load_data
from launcher.data.sources import select_sources
from launcher.diagnostics import Diagnostic, LauncherError, error, note
from launcher.runs.checkpoints import Checkpoint
from launcher.runs.folder import RunFolder
from launcher.runs.saved import record_from_here, saved_recipe
from launcher.train.schedule import learning_rate
from launcher.train.setup import PreparedRun, tokenize_config


def saved_state(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the data loader's state at the checkpoint."""
    manifest = checkpoint.manifest()
    state = manifest["position"] | {"seed": manifest["seed"]}
    if "tokens" not in state:  # format 1 has them only in the metrics
        state["tokens"] = sum(row["tokens"] for row in _metrics_up_to(checkpoint))
    if "offset" not in state:
        sources = manifest["sources"].items()
        state["cursors"] = {key: each["cursor"] for key, each in sources if each["cursor"]}
    return state


def begins_a_stage(run: PreparedRun, checkpoint: Checkpoint) -> bool:
    """Whether the run has other data than the checkpoint, and a folder of its own to have it in."""
    is_anothers = checkpoint.path.resolve().parent != run.folder.checkpoints.resolve()
    return is_anothers and checkpoint.manifest()["identity"]["data"] != run.data.fingerprint


def first_state(run: PreparedRun, checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the data loader's state at the start of the stage."""
    return run.data.next_stage(saved_state(checkpoint), _earlier_sources(run, checkpoint))


def stage_remarks(run: PreparedRun, checkpoint: Checkpoint) -> Iterator[Diagnostic]:
    """Says where each source goes on, and refuses one that would repeat its rows unnoticed."""
    earlier, now = _earlier_sources(run, checkpoint), run.data.sources_at({})
    gone = [each for key, each in earlier.items() if key not in now and each["cursor"]]
    names = {each["name"] for each in gone}
    files = {file for each in gone for file in each["files"].split()}
    recipe = run.recipe
    if (
        recipe.data_weights
        and recipe.origin("data_weights").saved
        and not is_from_before(recipe, "data")
    ):
        message = "the sources have changed, and data_weights are those of the earlier ones"
        yield error("missing-key", message, hint="pass --data_weights, one for each source")
    for key, source in now.items():
        if key not in earlier and (source["name"] in names or files & set(source["files"].split())):
            message = f"{source['name']} would start again, and repeat rows of {checkpoint.path}"
            hint = (
                "keep its files, --streaming, --max_length and held-out share, and list new "
                "files as a source of their own; to repeat the rows, pass a symlink to it"
            )
            yield error("other-job", message, hint=hint)
        else:
            where = "continues where it stopped" if key in earlier else "is new"
            yield note("stage", f"{source['name']} {where}")


def schedule_start(run: PreparedRun, checkpoint: Checkpoint, state: Mapping[str, Any]) -> int:
    """Returns the step after which the run's schedule begins: 0, unless it took over at the peak.

    A schedule that began at step 0 would be far down by now, so the rate would drop at once.
    """
    manifest, recipe, step = checkpoint.manifest(), run.recipe, checkpoint.step
    then, saved = manifest["trained_with"], manifest["schedule"]
    rates = [saved] if saved else _metrics_up_to(checkpoint)[-1:]
    start = saved["start"] if saved else 0
    rate, peak = rates[0]["learning_rate"] if rates else None, then.get("learning_rate")
    if not (rate and peak and math.isclose(rate, peak)):
        return start
    is_another_kind = then["lr_scheduler_type"] != recipe.lr_scheduler_type
    if not (is_another_kind or recipe.lr_scheduler_type == "warmup_stable_decay"):
        return start
    would_have_had = learning_rate(recipe, step, run.last_step(state), start)
    return start if math.isclose(would_have_had, recipe.learning_rate) else step


def _metrics_up_to(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    rows = RunFolder(run_of(checkpoint.path)).metrics()
    return [row for row in rows if row["step"] <= checkpoint.step]


def _earlier_sources(run: PreparedRun, checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns where each source stood. Format 1 does not say, so its run's data is read again."""
    manifest = checkpoint.manifest()
    if manifest["sources"]:
        return manifest["sources"]
    record = record_from_here(RunFolder(run_of(checkpoint.path)))
    message = (
        f"{checkpoint.path} does not say where its sources stand, and they are not as they were"
    )
    hint = "put its run and its data back, or `launcher export` it and train on from that model"
    if not record.recipe:
        raise LauncherError.of("other-job", message, hint=hint)
    recipe = resolve_recipe(run.task, [saved_recipe(record)])
    recipe = replace(recipe, max_length=replace(run.spec, recipe=recipe).block_length)
    config = tokenize_config(replace(run.spec, recipe=recipe), run.tokenizer, run.stats.vocabulary)
    cache = cache_folder(run.recipe.cache_dir)
    data = load_data(select_sources(recipe, [cache]), recipe, config, cache, 1, recipe.seed)
    if data.fingerprint != manifest["identity"]["data"]:
        raise LauncherError.of("other-job", message, hint=hint)
    return data.sources_at(saved_state(checkpoint))
