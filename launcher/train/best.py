"""The lowest evaluation loss so far. Checkpoints carry it, so it survives a resume."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from launcher.data.corpus import Corpus
from launcher.diagnostics import Diagnostic, error
from launcher.runs.checkpoints import Checkpoint
from launcher.train.preparation import PreparedRun

_TAKE_THE_LAST = "pass --resume --load_best_model_at_end false to make the last step the result"


@dataclass(frozen=True)
class Best:
    data: str  # a digest of what is evaluated on, since losses on other data do not compare
    step: int | None = None
    loss: float | None = None
    misses: int = 0  # evaluations since, none of them lower
    evaluated: int | None = None  # the step of the latest evaluation

    @classmethod
    def on(cls, corpora: Mapping[str, Corpus], manifest: Mapping[str, Any] | None = None) -> Self:
        """Returns it as a checkpoint's manifest has it, if that is of the same corpora."""
        data = " ".join(corpus.digest for corpus in corpora.values())
        if not (manifest and (saved := manifest.get("best")) and saved["data"] == data):
            return cls(data)
        # Without that key, the checkpoint was saved after any evaluation that was due.
        return cls(**{"evaluated": manifest["position"]["step"]} | saved)

    def after(self, step: int, loss: float) -> Self:
        if loss < (math.inf if self.loss is None else self.loss):
            return replace(self, step=step, loss=loss, misses=0, evaluated=step)
        return replace(self, misses=self.misses + 1, evaluated=step)

    def has_run_out_of(self, patience: int) -> bool:
        return 0 < patience <= self.misses


def checkpoint_of(step: int, folders: Iterable[Path]) -> Checkpoint | None:
    """Returns that step's checkpoint from the first of these folders that has one."""
    found = (Checkpoint.at(folder, step) for folder in folders)
    return next((each for each in found if each.path.exists()), None)


def damaged_best(checkpoint: Checkpoint, damage: str) -> Diagnostic:
    message = f"the best step's checkpoint, {checkpoint.path}, is damaged: {damage}"
    hint = f"put a copy in its place and --resume, or {_TAKE_THE_LAST}"
    return error("damaged-checkpoint", message, hint=hint)


def lost_best(step: int) -> Diagnostic:
    message = f"the best step, {step}, has no checkpoint any more, so it cannot be the result"
    return error("best-not-kept", message, hint=f"bring its folder back, or {_TAKE_THE_LAST}")


def objections_of_the_best(
    run: PreparedRun, checkpoint: Checkpoint, *, has_steps_left: bool
) -> Iterator[Diagnostic]:
    """Refuses a resume that would put another model in the place of the best one."""
    manifest, record = checkpoint.manifest(), run.folder.record() or {}
    step = (manifest.get("best") or {}).get("step")
    recipe = run.recipe
    if not recipe.load_best_model_at_end:
        is_set_aside = recipe.origin("load_best_model_at_end") == recipe.origin("eval_steps")
        if is_set_aside and record.get("best_step") and not has_steps_left:
            message = f"without evaluations, the last step would replace the best one, {step}"
            yield error("other-job", message, hint=f"keep --eval_steps, or {_TAKE_THE_LAST}")
        return
    if not step:
        return
    if not has_steps_left and Best.on(run.data.evaluation, manifest).step is None:
        message = f"step {step} was the best on other evaluation data, and no step is left"
        hint = f"keep the earlier evaluation data, raise --max_steps, or {_TAKE_THE_LAST}"
        yield error("other-job", message, hint=hint)
        return
    if has_steps_left and not run.folder.model.exists():  # no result is at stake
        return
    folders = [run.folder.checkpoints, checkpoint.path.parent]
    if origin := record.get("branched_from"):
        folders.append(Path(origin).parent)
    if not (best := checkpoint_of(step, folders)):
        yield lost_best(step)
    elif best != checkpoint and (damage := best.damage()):
        yield damaged_best(best, damage)
