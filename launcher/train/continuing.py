"""Whether a run may continue from a checkpoint, and where in its data it then stands."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.checkpoint.identity import START_OVER, differences
from launcher.config.options import declared
from launcher.config.recipe import DataOptions
from launcher.config.recipe_rules import run_of
from launcher.data.cache import TOKENS_VERSION
from launcher.data.sampler import Position
from launcher.diagnostics import Diagnostic, error, spelled, warning
from launcher.runs.checkpoints import MANIFEST, Checkpoint
from launcher.runs.folder import RunFolder
from launcher.runs.paths import record_from_here
from launcher.runs.saved import EARLIER_LENGTH, changes_since
from launcher.train.best import objections_of_the_best
from launcher.train.preparation import PreparedRun
from launcher.train.same_model import changes_of_the_model
from launcher.train.trained_with import changes_that_come_too_late, has_steps_left

_LAYERS = "set of trained layers"
_BEFORE_THEY_WERE_KEYS = {"optim": "adamw", "load_in_4bit": False}


def objections(run: PreparedRun, checkpoint: Checkpoint) -> Iterator[Diagnostic]:
    identity = {key: value for key, value in run.identity().items() if key != "data"}
    if _text_layers(run, checkpoint) == run.census.trained_layers:
        del identity[_LAYERS]
    if _has_moved(then := checkpoint.manifest()["identity"]["model"], identity["model"]):
        yield warning("model-moved", f"{then} is gone, and {identity.pop('model')} stands for it")
    yield from differences(identity, checkpoint, _BEFORE_THEY_WERE_KEYS)
    yield from changes_of_the_model(run, checkpoint)
    goes_on = has_steps_left(run, _saved_position(checkpoint), checkpoint.manifest())
    yield from objections_of_the_best(run, checkpoint, has_steps_left=goes_on)
    if (wanted := run.recipe.max_steps) and wanted < checkpoint.step:
        message = f"max_steps is {wanted}, and the run is already at step {checkpoint.step}"
        yield error("bad-value", message, hint="it counts from the run's start")
    if _has_the_same_tokens(run, checkpoint):
        start, record = _saved_position(checkpoint), _saved_record(checkpoint)
        yield from changes_that_come_too_late(run, start, checkpoint.manifest(), record)
        return
    if not _is_the_same_data_read_better(run, checkpoint):
        message = f"{checkpoint.path} was trained on other data, or on data tokenized another way"
        saved = _saved_record(checkpoint).get("recipe", {})
        of_the_data = {key: saved[key] for key in declared(DataOptions) if key in saved}
        changes = "".join(f"\n  {each}" for each in changes_since(of_the_data, run.recipe))
        yield error("other-job", message + changes, hint=START_OVER)
        return
    message = f"{checkpoint.path} is from an earlier release, which made other tokens of this data"
    yield warning("tokens-corrected", f"{message}; the run goes on with the corrected ones")
    if _rows_have_shifted(run, checkpoint):
        hint = (
            "rows that are held out now may have been trained on" if run.recipe.holds_out else None
        )
        yield warning("epoch-restarted", "the rows have shifted, so this epoch restarts", hint=hint)


def start_of(run: PreparedRun, checkpoint: Checkpoint | None) -> Position:
    if checkpoint is None:
        return Position()
    if not _has_the_same_tokens(run, checkpoint) and _rows_have_shifted(run, checkpoint):
        return replace(_saved_position(checkpoint), offset=0)
    return _saved_position(checkpoint)


def _has_moved(then: str, now: str) -> bool:
    """The layers are compared as well, and so are the weights under an adapter."""
    old, new = Path(then), Path(now)
    is_gone = not old.exists() or old.resolve() == new
    return old != new and old.is_absolute() and is_gone and old.name == new.name


def _text_layers(run: PreparedRun, checkpoint: Checkpoint) -> list[str]:
    """The first release counted a vision tower as trained, though text left it alone."""
    idle = tuple(f"{path}." for path in run.census.idle_parts)
    saved = checkpoint.manifest()["identity"][_LAYERS]
    return [name for name in saved if not name.removeprefix("base_model.model.").startswith(idle)]


def _saved_record(checkpoint: Checkpoint) -> dict[str, Any]:
    return record_from_here(RunFolder(run_of(checkpoint.path))) or {}


def _saved_position(checkpoint: Checkpoint) -> Position:
    manifest = checkpoint.manifest()
    return Position(**manifest["position"], seed=manifest["seed"])


def _has_the_same_tokens(run: PreparedRun, checkpoint: Checkpoint) -> bool:
    return checkpoint.manifest()["identity"]["data"] == run.data.identity()["data"]


def _is_the_same_data_read_better(run: PreparedRun, checkpoint: Checkpoint) -> bool:
    """No old reader is kept to prove it: the options must match, and no file may be newer."""
    if checkpoint.manifest().get("tokens_version", 0) >= TOKENS_VERSION:
        return False
    then = _saved_record(checkpoint).get("recipe", {})
    for key in (*declared(DataOptions), "tokenizer", "add_tokens", "eos_token"):
        before = then[key]["value"] if key in then else run.recipe.declarations[key].default
        is_as_it_ran = run.recipe.origin(key) == EARLIER_LENGTH
        if not is_as_it_ran and _meaning(before) != _meaning(getattr(run.recipe, key)):
            return False
    files = [path for part in run.data.parts for path in part.listing.files]
    files += [Path(run.recipe.chat_template)] if run.recipe.chat_template else []
    files += Path(run.recipe.tokenizer or run.recipe.model).glob("*")
    saved = (checkpoint.path / MANIFEST).stat().st_mtime
    return all(path.stat().st_mtime <= saved for path in files if path.is_file())


def _meaning(value: Any) -> str:
    return (
        os.path.realpath(value)
        if isinstance(value, str) and os.path.exists(value)
        else spelled(value)
    )


def _rows_have_shifted(run: PreparedRun, checkpoint: Checkpoint) -> bool:
    """The step's share of its epoch tells how many rows there were."""
    position = _saved_position(checkpoint)
    epochs = [
        row["epoch"]
        for row in RunFolder(run_of(checkpoint.path)).metrics()
        if row["step"] == position.step
    ]
    return position.offset > 0 and epochs != [run.data.order.epochs_done(position)]
