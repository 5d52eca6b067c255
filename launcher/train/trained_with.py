"""The values that a checkpoint was trained with. With no step left, a resume must keep them."""

from collections.abc import Iterator, Mapping
from typing import Any

from launcher.config.recipe_rules import GLOBAL_BATCH, GRAD_ACCUM, MICRO_BATCH, is_from_before
from launcher.data.sampler import Position
from launcher.diagnostics import Diagnostic, error, spelled
from launcher.train.best import Best
from launcher.train.preparation import PreparedRun


def trained_with(run: PreparedRun) -> dict[str, Any]:
    recipe = run.recipe
    return {
        **{key: getattr(recipe, key) for key, each in recipe.declarations.items() if each.steers},
        "mixed_precision": run.placement.asked.mixed_precision,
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
