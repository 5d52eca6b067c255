"""Resuming: whether a run starts afresh, from the newest checkpoint, or on a new branch.

`claim_folder` finds the start, `resume_errors` says whether the run may go on from a checkpoint,
and `loader_state_at` where in its data it then stands. `Checkpointer.restore` in `saving.py` then
loads the weights and the optimizer.
"""

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from launcher import terminal
from launcher.checkpoint.manager import START_OVER, ResumePoint, identity_errors, latest_valid
from launcher.config import recipe_rules as rules
from launcher.config.options import declared
from launcher.config.recipe import DataOptions, Recipe, StepRanges
from launcher.data.tokenize import TOKENS_VERSION
from launcher.diagnostics import Diagnostic, LauncherError, error, note, spelled, warning
from launcher.distributed.utils import broadcast_object, is_rank0, run_on_rank0
from launcher.model.stored import ADAPTER_CONFIG, StoredModel, address_of
from launcher.runs.checkpoints import DESCRIPTION, MANIFEST, Checkpoint
from launcher.runs.files import check_replaceable
from launcher.runs.folder import RunFolder
from launcher.runs.record import Attempt
from launcher.runs.saved import EARLIER_LENGTH, changes_since, record_from_here
from launcher.session import RunSession
from launcher.storage.bucket import (
    is_in_a_bucket,
    path_of,
    real_name,
    upload_of,
)
from launcher.train import stages
from launcher.train.evaluation import Best, best_model_errors
from launcher.train.setup import PreparedRun
from launcher.train.stages import saved_state

# These say how a model is stored, found or decoded, or the checkpoint's identity has them.
_NOT_COMPUTED_WITH = {
    *("transformers_version", "architectures", "auto_map", "dtype", "quantization_config"),
    *("use_cache", "bos_token_id", "eos_token_id", "vocab_size"),
}
_LAYERS = "set of trained layers"


@dataclass(frozen=True)
class RunStart:
    """The checkpoint that a run starts from, if any, and what must make way in its folder."""

    resumes: bool = False  # else what an earlier run has left is cleared away
    resume_point: ResumePoint = ResumePoint()
    origin: str | None = None  # the checkpoint that this line of training branched from
    branches: bool = False  # whether what the folder holds after the checkpoint must move aside

    def begin(self, session: RunSession, run: PreparedRun) -> None:
        """Makes way in the folder and opens the record, unless that is done. Call on every rank."""
        if session.has_begun:
            return
        folder, checkpoint = run.folder, self.resume_point.checkpoint
        run_on_rank0(partial(self._make_way, folder))
        is_anothers = checkpoint and not _is_in(folder, checkpoint)
        session.begin(
            run.placement,
            step=checkpoint.step if checkpoint else 0,
            history=RunFolder(rules.run_of(self.origin)) if self.origin and is_anothers else None,
            task=run.task,
            recipe=run.recipe,
            model_commit=run.identity()["model revision"],
            branched_from=self.origin,
            tracker_id=(None if self.branches else folder.record().tracker_id) or uuid.uuid4().hex,
            has_samples=bool(run.recipe.eval_samples) or folder.has_samples,
            best_step=None,
            best_eval_loss=None,
            stopped_early=False,
        )

    def _make_way(self, folder: RunFolder) -> None:
        for damaged in self.resume_point.damaged:
            damaged.set_aside()
        if self.branches and (checkpoint := self.resume_point.checkpoint):
            aside = folder.set_aside_after(step := checkpoint.step)
            terminal.report([note("branch", f"what came after step {step} is now in {aside}")])
        if not self.resumes:
            folder.clear()
        folder.storage.remove_unfinished()


def claim_folder(session: RunSession, run: PreparedRun) -> RunStart:
    """Finds the start, or refuses where something would be lost. Call it on every rank."""
    recipe, folder = run.recipe, run.folder
    if broadcast_object(_is_a_restart(folder)):
        recipe = replace(recipe, resume=True, overwrite_output_dir=False)
    run_on_rank0(lambda: check_folder_is_free(recipe, run.spec.stored))
    if refusal := session.unshared():
        raise LauncherError(refusal)
    start = broadcast_object(find_resume(run, recipe)) if recipe.resume else RunStart()
    if is_rank0():
        terminal.report(start.resume_point.remarks)
    if not broadcast_object(recipe.resume and folder.holds_results()):
        start.begin(session, run)  # nothing is at stake, so a failure to load is recorded too
    return start


def find_resume(run: PreparedRun, recipe: Recipe) -> RunStart:
    """Returns where a resume would start, with its notes and warnings. It changes nothing."""
    folder = run.folder
    origin, goes_back = _origin(folder, recipe), _goes_back(folder, recipe)
    candidates = folder.storage.list()
    if origin and (goes_back or not candidates):
        candidates = [Checkpoint(path_of(origin))]
    point = latest_valid(candidates, partial(resume_errors, run))
    earlier = RunFolder(rules.run_of(origin)) if origin and goes_back else folder
    point = replace(point, remarks=(*point.remarks, _resume_note(run, earlier, point.checkpoint)))
    return RunStart(True, point, origin, branches=goes_back and folder.holds_results())


def check_folder_is_free(recipe: Recipe, stored: StoredModel | None = None) -> None:
    """Refuses a run that would replace one of its own inputs, or anything of another run's."""
    folder, inputs = RunFolder(path_of(recipe.output_dir)), list(recipe.inputs())
    if stored and stored.adapter:
        inputs.append(("adapter's model", address_of(stored.name)))
    replaced = [
        folder.model,
        folder.checkpoints,
        folder.path / folder.metrics_path.name,
        *folder.models().values(),
    ]
    if recipe.overwrite_output_dir:
        replaced.append(folder.path / "branches")
    for key, name in inputs:
        path = path_of(name).resolve()
        is_the_run = key == "model" and path == folder.path.resolve() and folder.record().exists
        if is_the_run or any(f"{path}/".startswith(f"{each.resolve()}/") for each in replaced):
            raise _taken(f"the {key} lies in {folder.path}, where this run would replace it")
    check_replaceable(folder.model)
    if recipe.eval_samples and folder.samples_path.exists() and not folder.has_samples:
        message = f"eval_samples would write to {folder.samples_path}, which no run has made"
        raise _taken(message, "move it")
    unmarked = set(folder.path.glob("models/step-*")) - set(folder.models().values())
    theirs = [each for each in unmarked if not upload_of(each).exists()]
    if recipe.save_model_steps and theirs:
        raise _taken(f"save_model_steps would replace {min(theirs)}, which no run has written")
    named = recipe.resume_from_checkpoint
    is_anothers = named and not _is_in(folder, Checkpoint(path_of(named)))
    if is_anothers and _goes_back(folder, recipe) and folder.holds_results():
        raise _taken(f"{folder.path} holds another run than that of {named}")
    if recipe.overwrite_output_dir and folder.record().exists:
        return
    has_one_to_resume = recipe.resume and folder.storage.list()
    if not folder.record().exists and folder.holds_results() and not has_one_to_resume:
        raise _taken(f"{folder.path} holds a model, checkpoints or metrics that no run has written")
    if recipe.resume and folder.model.exists() and not folder.storage.list():
        message = f"the run in {folder.path} is finished, and kept no checkpoint to continue from"
        raise _taken(message, START_OVER)
    if folder.holds_results() and not recipe.resume:
        hint = f"pass --resume to continue it, or {START_OVER}"
        raise _taken(f"{folder.path} holds another run", hint)


def _taken(message: str, hint: str = "choose another --output_dir") -> LauncherError:
    return LauncherError.of("folder-taken", message, hint=hint)


def _resume_note(run: PreparedRun, earlier: RunFolder, checkpoint: Checkpoint | None) -> Diagnostic:
    if checkpoint is None:
        return note("resume", "there is no checkpoint yet, so the run starts afresh")
    record = record_from_here(earlier)
    changes = changes_since(record.settings, run.placement.requested)
    changes += changes_since(record.recipe, run.recipe)
    return note("resume", f"continuing from {checkpoint.path}{changes}")


def _origin(folder: RunFolder, recipe: Recipe) -> str | None:
    """Returns the checkpoint that the folder's line of training branched from, or is to."""
    named = recipe.resume_from_checkpoint
    return real_name(named) if named else folder.record().branched_from


def _goes_back(folder: RunFolder, recipe: Recipe) -> bool:
    """Whether the run starts a new branch. Repeating a command continues the branch it began."""
    record = folder.record()
    trains_differently = any(
        recipe.given(key) and getattr(recipe, key) != record.recipe[key]["value"]
        for key, option in recipe.declarations.items()
        if option.affects_training and key in record.recipe
    )
    is_a_new_origin = _origin(folder, recipe) != record.branched_from
    return bool(recipe.resume_from_checkpoint) and (is_a_new_origin or trains_differently)


def _is_in(folder: RunFolder, checkpoint: Checkpoint) -> bool:
    return checkpoint.path.resolve().parent == folder.checkpoints.resolve()


def _is_a_restart(folder: RunFolder) -> bool:
    """Whether this very run is restarted. torchrun also restarts ranks that refused the folder."""
    launch_id, restart = Attempt.of_this_rank()
    return restart > 0 and folder.record().launch_id == launch_id


def resume_errors(run: PreparedRun, checkpoint: Checkpoint) -> Iterator[Diagnostic]:
    """Yields all that speaks against going on from the checkpoint, as errors and warnings."""
    manifest, is_a_stage = checkpoint.manifest(), _is_a_stage(run, checkpoint)
    has_other_data = manifest["identity"]["data"] != run.data.fingerprint
    if has_other_data and not (is_a_stage or _is_retokenized(run, checkpoint)):
        state = {"step": checkpoint.step}  # the run is refused, and its data cannot read the state
    else:
        state = stages.first_state(run, checkpoint) if is_a_stage else saved_state(checkpoint)
    identity = {key: value for key, value in run.identity().items() if key != "data"}
    if _text_layers(run, manifest) == run.stats.trained_layers:
        del identity[_LAYERS]
    if _has_moved(then := manifest["identity"]["model"], identity["model"]):
        yield warning("model-moved", f"{then} is gone, and {identity.pop('model')} stands for it")
    yield from identity_errors(identity, checkpoint)
    yield from _changes_of_the_model(run, checkpoint)
    patience = run.recipe.early_stopping_patience
    has_patience = not Best.on(run.data, manifest).has_run_out_of(patience)
    has_steps_left = has_patience and checkpoint.step < run.last_step(state)
    yield from best_model_errors(run, checkpoint, has_steps_left=has_steps_left)
    if (wanted := run.recipe.max_steps) and wanted < checkpoint.step:
        message = f"max_steps is {wanted}, and the run is already at step {checkpoint.step}"
        yield error("bad-value", message, hint="it counts from the run's start")
    yield from _steps_past_skipping(run, checkpoint)
    if is_a_stage:
        yield from stages.stage_remarks(run, checkpoint)
        if not has_steps_left:
            message = f"the new data would train nothing: the run ends at step {checkpoint.step}"
            hint = "raise --max_steps or --max_tokens, which count from the first stage's start"
            yield error("other-job", message, hint=hint)
    elif has_other_data:
        yield from _changes_of_the_data(run, checkpoint)
    elif not has_steps_left:
        yield from _changes_after_the_end(run, state, manifest["trained_with"])


def _is_a_stage(run: PreparedRun, checkpoint: Checkpoint) -> bool:
    return stages.begins_a_stage(run, checkpoint) and not _is_retokenized(run, checkpoint)


def _steps_past_skipping(run: PreparedRun, checkpoint: Checkpoint) -> Iterator[Diagnostic]:
    """Refuses to skip a step that the checkpoint has already been trained on."""
    if not run.recipe.skip_steps:
        return
    wanted, metrics = (
        StepRanges.of(run.recipe.skip_steps),
        RunFolder(rules.run_of(checkpoint.path)).metrics(),
    )
    trained = (
        row["step"] for row in metrics if row["step"] <= checkpoint.step and not row.get("skipped")
    )
    if step := next(filter(wanted.__contains__, trained), None):
        message = f"skip_steps names step {step}, which {checkpoint.path} has been trained on"
        hint = "go back to before it with --resume_from_checkpoint"
        yield error("cannot-work", message, run.recipe.origin("skip_steps"), hint=hint)


def loader_state_at(run: PreparedRun, checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the state from which the data loader goes on after this checkpoint."""
    if _is_a_stage(run, checkpoint):
        return stages.first_state(run, checkpoint)
    has_other_tokens = checkpoint.manifest()["identity"]["data"] != run.data.fingerprint
    if has_other_tokens and _rows_have_shifted(run, checkpoint):
        return run.data.start_of_epoch(saved_state(checkpoint))
    return saved_state(checkpoint)


def model_config(run: PreparedRun) -> dict[str, Any]:
    """Returns the model's config as a checkpoint's manifest keeps it."""
    return json.loads(run.spec.stored.config.to_json_string())


def trained_with(run: PreparedRun) -> dict[str, Any]:
    """Returns the values that decide what a step computes. A finished run must keep them."""
    options = run.recipe.declarations
    return {
        **{key: getattr(run.recipe, key) for key in options if options[key].affects_training},
        "mixed_precision": run.placement.requested.mixed_precision,
        rules.GLOBAL_BATCH: run.data.global_batch,
    }


def _changes_of_the_model(run: PreparedRun, checkpoint: Checkpoint) -> Iterator[Diagnostic]:
    """Refuses a config under which the weights would not compute what they were trained to."""
    then, now, saved = {}, {}, checkpoint.manifest()["model_config"]
    config_class = type(run.spec.stored.config)
    if saved.get("model_type") == config_class.model_type:  # else the identity differs, and says so
        then, now = (_normalized_config(config_class, each) for each in (saved, model_config(run)))
    adapter_path = checkpoint.path / DESCRIPTION / ADAPTER_CONFIG
    adapter = json.loads(adapter_path.read_bytes()) if adapter_path.exists() else {}
    if adapter.get("r") == run.recipe.lora_rank:
        then["lora_alpha"] = adapter["lora_alpha"]
        now["lora_alpha"] = run.recipe.lora_alpha or 2 * run.recipe.lora_rank
    if changes := _listed({key: (then.get(key), now.get(key)) for key in then | now}):
        message = f"these changes do not fit the weights in {checkpoint.path}:{changes}"
        hint = "keep the earlier values, or train anew in another --output_dir"
        yield error("other-job", message, hint=hint)


def _changes_after_the_end(
    run: PreparedRun, state: Mapping[str, Any], then: Mapping[str, Any]
) -> Iterator[Diagnostic]:
    """Refuses values that would train nothing, though run.json and the model would carry them."""
    recipe, now = run.recipe, trained_with(run)
    batch_keys = (rules.GLOBAL_BATCH, rules.MICRO_BATCH, rules.GRAD_ACCUM)
    if all(not recipe.given(key) or rules.is_from_before(recipe, key) for key in batch_keys):
        del now[rules.GLOBAL_BATCH]  # other ranks may save the model
    values = {key: (then.get(key, value), value) for key, value in now.items()}
    if not (recipe.max_steps or recipe.max_tokens) and "offset" in state:
        one_step = then.get(rules.GLOBAL_BATCH, run.data.global_batch) / (run.data.epoch_size or 1)
        if (done := run.data.epochs_done(state) or 0) > recipe.epochs + one_step:
            values["epochs"] = (round(done, 2), recipe.epochs)
    if changes := _listed(values):
        message = (
            f"the run has ended at step {state['step']}, so these changes would have no effect:"
        )
        is_out_of_patience = state["step"] < run.last_step(state)
        longer = "--early_stopping_patience" if is_out_of_patience else "--max_steps or --epochs"
        hint = f"keep the earlier values, raise {longer}, or choose another --output_dir"
        yield error("other-job", message + changes, hint=hint)


def _changes_of_the_data(run: PreparedRun, checkpoint: Checkpoint) -> Iterator[Diagnostic]:
    """Refuses other tokens, unless they are this release's reading of the same data."""
    record = record_from_here(RunFolder(rules.run_of(checkpoint.path)))
    if not _is_retokenized(run, checkpoint):
        message = f"{checkpoint.path} was trained on other data, or on data tokenized another way"
        stage = f"--resume_from_checkpoint {checkpoint.path} with a new --output_dir"
        hint = f"to go on with other sources, pass {stage}; to start over, --overwrite_output_dir"
        saved = {key: record.recipe[key] for key in declared(DataOptions) if key in record.recipe}
        yield error("other-job", message + changes_since(saved, run.recipe), hint=hint)
        return
    message = f"{checkpoint.path} is from an earlier release, which made other tokens of this data"
    # Rows are held out by their numbers, so one row more or less draws a wholly other set.
    evaluated = (checkpoint.manifest()["best"] or {}).get("data")
    if run.recipe.holds_out and evaluated != run.data.eval_fingerprint:
        message += ", so rows that it was trained on may now be held out, and the reverse"
        hint = "finish the run with that release, or `launcher export` it and train on from that"
        yield error("other-job", message, hint=hint)
        return
    yield warning("tokens-corrected", f"{message}; the run goes on with the corrected ones")
    if _rows_have_shifted(run, checkpoint):
        yield warning("epoch-restarted", "the rows have shifted, so this epoch restarts")


def _is_retokenized(run: PreparedRun, checkpoint: Checkpoint) -> bool:
    """Whether only the release explains the other tokens: no option changed, no file is newer.

    No earlier release's reader is kept, so nothing more can be proved.
    """
    recipe = run.recipe
    if checkpoint.manifest()["tokens_version"] >= TOKENS_VERSION or is_in_a_bucket(checkpoint.path):
        return False
    record = record_from_here(RunFolder(rules.run_of(checkpoint.path)))
    for key in (*declared(DataOptions), "tokenizer", "add_tokens", "eos_token"):
        has_changed = _comparable(record.option(key)) != _comparable(getattr(recipe, key))
        if has_changed and recipe.origin(key) != EARLIER_LENGTH:
            return False
    files = [*run.data.files, *Path(recipe.tokenizer or recipe.model).glob("*")]
    if recipe.chat_template:
        files.append(Path(recipe.chat_template))
    saved = (checkpoint.path / MANIFEST).stat().st_mtime
    return all(path.stat().st_mtime <= saved for path in files if path.is_file())


def _rows_have_shifted(run: PreparedRun, checkpoint: Checkpoint) -> bool:
    """Whether the data now has another number of rows, as the step's share of its epoch tells."""
    state, metrics = saved_state(checkpoint), RunFolder(rules.run_of(checkpoint.path)).metrics()
    epochs = [row["epoch"] for row in metrics if row["step"] == state["step"]]
    return state != run.data.start_of_epoch(state) and epochs != [run.data.epochs_done(state)]


def _has_moved(then: str, now: str) -> bool:
    """Whether a model's folder is elsewhere now. Its layers and frozen weights must still match."""
    old, new = Path(then), Path(now)
    is_gone = not old.exists() or old.resolve() == new
    return old != new and old.is_absolute() and is_gone and old.name == new.name


def _text_layers(run: PreparedRun, manifest: Mapping[str, Any]) -> list[str]:
    """Returns the trained layers. Format 1 may list a vision tower, which text leaves alone."""
    idle = tuple(f"{path}." for path in run.stats.idle_parts)
    saved = manifest["identity"][_LAYERS]
    return [name for name in saved if not name.removeprefix("base_model.model.").startswith(idle)]


def _listed(values: Mapping[str, tuple[Any, Any]]) -> str:
    """Returns an indented line for each key whose values then and now differ."""
    changes = ((key, then, now) for key, (then, now) in values.items() if then != now)
    return "".join(f"\n  {key}: {spelled(then)} -> {spelled(now)}" for key, then, now in changes)


def _comparable(value: Any) -> str:
    is_a_path = isinstance(value, str) and os.path.exists(value)
    return os.path.realpath(value) if is_a_path else spelled(value)


def _normalized_config(config_class: Any, config: dict[str, Any]) -> dict[str, Any]:
    """Reads a config as this transformers does, so that defaults and old spellings compare."""
    return dict(_flat(json.loads(config_class.from_dict(deepcopy(config)).to_json_string(False))))


def _flat(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if key in _NOT_COMPUTED_WITH or key.startswith("_"):
            continue
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
