"""Resuming: whether a run may go on from a checkpoint, and where in its data it then stands."""

import json
import os
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.checkpoint.manager import START_OVER, identity_errors
from launcher.config.options import declared
from launcher.config.recipe import DataOptions, Recipe
from launcher.config.recipe_rules import (
    GLOBAL_BATCH,
    GRAD_ACCUM,
    MICRO_BATCH,
    is_from_before,
    run_of,
)
from launcher.data.cache import TOKENS_VERSION
from launcher.data.sampler import Position
from launcher.diagnostics import Diagnostic, error, spelled, warning
from launcher.model.assets import CONFIG
from launcher.model.stored import ADAPTER_CONFIG, StoredModel
from launcher.runs.checkpoints import DESCRIPTION, MANIFEST, Checkpoint
from launcher.runs.folder import RunFolder
from launcher.runs.saved import EARLIER_LENGTH, changes_since, record_from_here
from launcher.train.evaluation import Best, best_model_errors
from launcher.train.setup import PreparedRun
from launcher.train.start import Intent

# These say how a model is stored, found or decoded, or the checkpoint's identity has them.
_NOT_COMPUTED_WITH = {
    *("transformers_version", "architectures", "auto_map", "dtype", "quantization_config"),
    *("use_cache", "bos_token_id", "eos_token_id", "vocab_size"),
}

_LAYERS = "set of trained layers"
_BEFORE_THEY_WERE_KEYS = {"optim": "adamw", "load_in_4bit": False}


def intent_of(recipe: Recipe, stored: StoredModel | None = None) -> Intent:
    base = [("adapter's model", stored.name)] if stored and stored.adapter else []
    saved = (RunFolder(Path(recipe.output_dir)).record() or {}).get("recipe", {})
    steering = (
        key for key, each in recipe.declarations.items() if each.affects_training and key in saved
    )
    return Intent(
        *(recipe.resume, recipe.overwrite_output_dir, recipe.resume_from_checkpoint),
        inputs=[*recipe.inputs(), *base],
        writes_samples=bool(recipe.eval_samples),
        trains_differently=any(
            recipe.given(k) and getattr(recipe, k) != saved[k]["value"] for k in steering
        ),
    )


def model_config(run: PreparedRun) -> dict[str, Any]:
    """Returns the model's config as a checkpoint's manifest keeps it."""
    return json.loads(run.spec.stored.config.to_json_string())


def changes_of_the_model(run: PreparedRun, checkpoint: Checkpoint) -> Iterator[Diagnostic]:
    then, now, folder = {}, {}, checkpoint.path / DESCRIPTION
    saved = checkpoint.manifest().get("model_config") or _read(folder / CONFIG)
    config_class = type(run.spec.stored.config)
    if saved.get("model_type") == config_class.model_type:  # else the identity differs, and says so
        then, now = (_normalized_config(config_class, each) for each in (saved, model_config(run)))
    if (adapter := _read(folder / ADAPTER_CONFIG)).get("r") == run.recipe.lora_rank:
        then["lora_alpha"] = adapter["lora_alpha"]
        now["lora_alpha"] = run.recipe.lora_alpha or 2 * run.recipe.lora_rank
    changes = "".join(
        f"\n  {key}: {spelled(then.get(key))} -> {spelled(now.get(key))}"
        for key in then | now
        if then.get(key) != now.get(key)
    )
    if changes:
        message = f"these would make another model of the weights in {checkpoint.path}:{changes}"
        hint = "keep the earlier values, or train anew in another --output_dir"
        yield error("other-job", message, hint=hint)


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _normalized_config(config_class: Any, said: dict[str, Any]) -> dict[str, Any]:
    """Reads a config as this transformers does, so that defaults and old spellings compare."""
    return dict(_flat(json.loads(config_class.from_dict(deepcopy(said)).to_json_string(False))))


def _flat(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if key in _NOT_COMPUTED_WITH or key.startswith("_"):
            continue
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def trained_with(run: PreparedRun) -> dict[str, Any]:
    recipe = run.recipe
    return {
        **{
            key: getattr(recipe, key)
            for key, each in recipe.declarations.items()
            if each.affects_training
        },
        "mixed_precision": run.placement.requested.mixed_precision,
        GLOBAL_BATCH: run.data.order.global_batch,
    }


def has_steps_left(run: PreparedRun, start: Position, manifest: Mapping[str, Any]) -> bool:
    best, patience = Best.on(run.data.evaluation, manifest), run.recipe.early_stopping_patience
    return start.step < run.last_step(start) and not best.has_run_out_of(patience)


def changes_that_come_too_late(
    run: PreparedRun, start: Position, manifest: Mapping[str, Any], record: Mapping[str, Any]
) -> Iterator[Diagnostic]:
    """They would train nothing, and yet run.json and the saved model would carry them."""
    if has_steps_left(run, start, manifest):
        return
    recipe, is_out_of_patience = run.recipe, start.step < run.last_step(start)
    then, now = manifest.get("trained_with") or _as_recorded(record), trained_with(run)
    if all(
        not recipe.given(k) or is_from_before(recipe, k)
        for k in (GLOBAL_BATCH, MICRO_BATCH, GRAD_ACCUM)
    ):
        del now[GLOBAL_BATCH]  # other ranks may save the model
    changes = {
        key: (then[key], value) for key, value in now.items() if then.get(key, value) != value
    }
    order = run.data.order
    done, one_step = (
        order.epochs_done(start),
        then.get(GLOBAL_BATCH, order.global_batch) / order.items(),
    )
    if not recipe.max_steps and done > recipe.epochs + one_step:
        changes["epochs"] = (round(done, 2), recipe.epochs)
    if changes:
        message = f"the run has ended at step {start.step}, so these would train nothing:"
        message += "".join(
            f"\n  {k}: {spelled(a)} -> {spelled(b)}" for k, (a, b) in changes.items()
        )
        longer = "--early_stopping_patience" if is_out_of_patience else "--max_steps or --epochs"
        hint = f"keep the earlier values, raise {longer}, or choose another --output_dir"
        yield error("other-job", message, hint=hint)


def _as_recorded(record: Mapping[str, Any]) -> dict[str, Any]:
    """For a checkpoint of the first release."""
    both = record.get("settings", {}) | record.get("recipe", {})
    return {key: entry["value"] for key, entry in both.items() if key != GLOBAL_BATCH}


def resume_errors(run: PreparedRun, checkpoint: Checkpoint) -> Iterator[Diagnostic]:
    identity = {key: value for key, value in run.identity().items() if key != "data"}
    if _text_layers(run, checkpoint) == run.stats.trained_layers:
        del identity[_LAYERS]
    if _has_moved(then := checkpoint.manifest()["identity"]["model"], identity["model"]):
        yield warning("model-moved", f"{then} is gone, and {identity.pop('model')} stands for it")
    yield from identity_errors(identity, checkpoint, _BEFORE_THEY_WERE_KEYS)
    yield from changes_of_the_model(run, checkpoint)
    goes_on = has_steps_left(run, _saved_position(checkpoint), checkpoint.manifest())
    yield from best_model_errors(run, checkpoint, has_steps_left=goes_on)
    if (wanted := run.recipe.max_steps) and wanted < checkpoint.step:
        message = f"max_steps is {wanted}, and the run is already at step {checkpoint.step}"
        yield error("bad-value", message, hint="it counts from the run's start")
    if _has_the_same_tokens(run, checkpoint):
        start, record = _saved_position(checkpoint), _record_of(checkpoint)
        yield from changes_that_come_too_late(run, start, checkpoint.manifest(), record)
        return
    if not _is_the_same_data_read_better(run, checkpoint):
        message = f"{checkpoint.path} was trained on other data, or on data tokenized another way"
        saved = _record_of(checkpoint).get("recipe", {})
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
    idle = tuple(f"{path}." for path in run.stats.idle_parts)
    saved = checkpoint.manifest()["identity"][_LAYERS]
    return [name for name in saved if not name.removeprefix("base_model.model.").startswith(idle)]


def _record_of(checkpoint: Checkpoint) -> dict[str, Any]:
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
    then = _record_of(checkpoint).get("recipe", {})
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
