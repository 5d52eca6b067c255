"""The settings and options of an earlier run, as config layers under what is given now."""

import glob
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any

from launcher.config import settings as keys
from launcher.config.layers import Layer
from launcher.config.options import Option, Options
from launcher.config.recipe import RECIPE, SOURCE_LISTS, Recipe
from launcher.config.recipe_rules import GLOBAL_BATCH, GRAD_ACCUM, MICRO_BATCH, run_of
from launcher.diagnostics import LauncherError, Origin, Source, spelled
from launcher.runs.checkpoints import MANIFEST, Checkpoint
from launcher.runs.folder import RunFolder
from launcher.runs.record import RunRecord
from launcher.storage.bucket import (
    exists,
    is_in_a_bucket,
    path_of,
    real_name,
)

_OF_THE_HARDWARE = {"gpu_memory", "host_memory", "num_processes"}
_WHERE = "the run's run.json"
_FIRST_WITH_WHOLE_ROWS = 4  # a checkpoint's tokens_version
EARLIER_LENGTH = Origin(Source.RECIPE, "the release that began the run", saved=True)


def record_from_here(folder: RunFolder) -> RunRecord:
    """Returns a run's record, with its paths changed to lead to the same files from here."""
    record = folder.record()
    homes = _homes(record, folder)
    for key, entry in record.recipe.items():
        if key not in RECIPE or RECIPE[key].per_start:
            continue
        if key in SOURCE_LISTS and isinstance(entry["value"], list):
            for source in entry["value"]:
                source["path"] = _from_here(source["path"], homes)
        elif RECIPE[key].is_path and isinstance(entry["value"], str):
            entry["value"] = _from_here(entry["value"], homes)
    return record


def _homes(record: RunRecord, folder: RunFolder) -> list[Path]:
    """Returns where the run may have started. Its `output_dir` tells that even after a move."""
    homes = [Path(record.working_directory)] if record.working_directory else []
    if is_in_a_bucket(folder.path):
        return [Path(), *homes] if Path.cwd() in homes else [*homes, Path()]
    with suppress(KeyError):
        output_dir, now = Path(record.recipe["output_dir"]["value"]), folder.path.absolute()
        now, depth = Path(os.path.normpath(now)), len(output_dir.parts)
        if not output_dir.is_absolute() and now.parts[len(now.parts) - depth :] == output_dir.parts:
            homes.insert(0, [now, *now.parents][depth])
    return [Path(), *homes] if Path.cwd() in map(Path.resolve, homes) else homes


def _from_here(name: str, homes: list[Path]) -> str:
    """Returns a path or glob under the first home that has it. A Hub name stays as it is."""
    for home in homes:
        if os.path.exists(home / name):
            return name if home == Path() else str(home / name)
        if any(glob.iglob(name, root_dir=home, recursive=True)):  # noqa: PTH207
            return name if home == Path() else str(Path(glob.escape(str(home)), name))
    return name


def earlier_record(recipe: Recipe) -> RunRecord:
    """Returns the record of the run that `recipe` continues, or an empty one."""
    if not recipe.resume:
        return RunRecord()
    own, named = (
        record_from_here(RunFolder(path_of(recipe.output_dir))),
        recipe.resume_from_checkpoint,
    )
    # Names that differ only in what a path cannot hold lead to one folder.
    is_found_by_name = recipe.run_name and not (named or recipe.given("output_dir"))
    if is_found_by_name and (owner := own.option("run_name")) not in (None, recipe.run_name):
        message = f"{recipe.run_name} would resume in {recipe.output_dir}, which is {owner}'s"
        hint = "choose another --run_name, or name the --output_dir"
        raise LauncherError.of("folder-taken", message, hint=hint)
    if not named or own.branched_from == real_name(named):
        return own
    if not exists(path_of(named) / MANIFEST):
        hint = "name a checkpoints/step-N of a run"
        raise LauncherError.of("no-checkpoint", f"there is no checkpoint at {named}", hint=hint)
    return record_from_here(RunFolder(run_of(named)))


def began_with_rows_cut(recipe: Recipe) -> bool:
    """Whether `recipe` continues a run of a release that cut rows to a block's length unasked."""
    if not recipe.resume:
        return False
    folder = RunFolder(path_of(recipe.output_dir))
    checkpoints = folder.storage.list()
    if named := recipe.resume_from_checkpoint:
        checkpoints.insert(0, Checkpoint(path_of(named)))
    elif origin := folder.record().branched_from:
        checkpoints.append(Checkpoint(path_of(origin)))
    for checkpoint in checkpoints:
        with suppress(OSError, ValueError, KeyError):  # a damaged one is named when one is chosen
            return checkpoint.manifest()["tokens_version"] < _FIRST_WITH_WHOLE_ROWS
    return False


def was_auto(record: RunRecord) -> bool:
    version = record.settings["fsdp_version"]  # auto always sets this one
    return any(entry["source"] == Source.AUTO for entry in (version, *version["overrode"]))


def saved_recipe(record: RunRecord, *, holds_the_batch: bool = False) -> Layer:
    """Returns the training options that a run was given, without those that auto chose.

    auto chooses afresh, so `holds_the_batch` keeps the global batch, even one that nobody gave.
    """
    recipe = record.recipe
    entries = {
        key: entry
        for key, entry in recipe.items()
        if entry["source"] != Source.DEFAULT
        and (entry["source"] != Source.AUTO or key == GLOBAL_BATCH)
    }
    if holds_the_batch and GLOBAL_BATCH not in entries:
        ranks = (record.settings[key]["value"] for key in (keys.REPLICATE_SIZE, keys.SHARD_SIZE))
        rows = prod(ranks) * recipe[MICRO_BATCH]["value"] * recipe[GRAD_ACCUM]["value"]
        entries[GLOBAL_BATCH] = {"value": rows, "source": Source.AUTO}
    return _layer(entries, RECIPE)


def saved_settings(record: RunRecord) -> Layer:
    """Returns a run's given settings, and the FSDP defaults that depend on having a profile."""
    settings, use_fsdp = record.settings, record.settings["use_fsdp"]["value"]
    keep_defaults = ("fsdp_version", "fsdp_auto_wrap_policy", keys.GROUP_SIZE)
    entries = {
        key: entry
        for key, entry in settings.items()
        if (entry["source"] != Source.DEFAULT or key in keep_defaults)
        and entry["source"] != Source.AUTO
        and (use_fsdp or not key.startswith("fsdp_"))
        and not key.startswith("parallelism_config_dp")
    }
    recomputes = settings[keys.RECOMPUTES]
    if recomputes["value"] and recomputes["source"] != Source.AUTO and not use_fsdp:
        entries[keys.GRADIENT_CHECKPOINTING] = recomputes
    return _layer(entries, keys.KEYS)


def saved_for_auto(record: RunRecord) -> Layer:
    """Returns what `--profile auto` keeps of a run: of a fixed profile's, the precision alone."""
    layer = saved_settings(record)
    kept = layer.entries.keys() - _OF_THE_HARDWARE if was_auto(record) else {"mixed_precision"}
    layer.entries = {key: entry for key, entry in layer.entries.items() if key in kept}
    return layer


def _layer(entries: Mapping[str, Any], options: Mapping[str, Option]) -> Layer:
    layer = Layer(Source.RECIPE, options)
    for key, entry in entries.items():
        if not (key in options and options[key].per_start) and entry["value"] is not None:
            layer.read(key, entry["value"], Origin(Source(entry["source"]), _WHERE, saved=True))
    return layer


def changed_values(saved: Mapping[str, Any], now: Options) -> Iterator[tuple[str, Any, Any]]:
    """Yields each key that has changed, with its value then and now."""
    for key, entry in now.to_json().items():
        is_idle = key.startswith("fsdp_") and not getattr(now, "use_fsdp", True)
        is_kept = key in saved and not (is_idle or now.declarations[key].per_start)
        if is_kept and now.origin(key) != EARLIER_LENGTH and saved[key]["value"] != entry["value"]:
            yield key, saved[key]["value"], entry["value"]


def changes_since(saved: Mapping[str, Any], now: Options) -> str:
    """Returns an indented line for each value that has changed, to follow a message."""
    return "".join(
        f"\n  {key}: {spelled(then)} -> {spelled(new)}"
        for key, then, new in changed_values(saved, now)
        if key != "warmup_steps" or now.given(key)  # its default only follows the schedule
    )
