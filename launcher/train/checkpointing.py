"""What the trainer keeps in a checkpoint, and when it saves one."""

import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

from launcher import terminal
from launcher.checkpoint.choosing import shared_damage
from launcher.checkpoint.parts import OptimizerState
from launcher.checkpoint.recording import record
from launcher.checkpoint.store import CheckpointStore
from launcher.data.cache import TOKENS_VERSION
from launcher.data.sampler import Position
from launcher.diagnostics import RunError, warning
from launcher.distributed.utils import broadcast_object, is_rank0
from launcher.distributed.watchdog import Watchdog
from launcher.runs.checkpoints import Checkpoint
from launcher.train.best import Best, checkpoint_of, damaged_best, lost_best
from launcher.train.learner import Learner
from launcher.train.preparation import PreparedRun
from launcher.train.result import describe
from launcher.train.same_model import model_config
from launcher.train.schedule import is_due
from launcher.train.trained_with import trained_with


class Checkpointing:
    def __init__(self, run: PreparedRun, learner: Learner, watch: Watchdog) -> None:
        folder = run.folder
        self._recipe, self._learner, self._folder = run.recipe, learner, folder
        self._last_save = time.monotonic()
        self._places = [folder.checkpoints]  # where the best checkpoint may lie
        self._evaluated, self._trained_with = run.data.evaluation, trained_with(run)
        self._model_config = model_config(run)
        self.best = Best.on(self._evaluated)
        self.store = CheckpointStore(
            folder.checkpoints,
            {
                "model": learner.weights,
                "optimizer": OptimizerState(learner.model, learner.optimizer),
            },
            run.identity(),
            watch,
            sharded=run.placement.settings.fsdp_state_dict_type == "SHARDED_STATE_DICT",
            keep=run.recipe.save_total_limit,
            describe=partial(describe, run, learner.draft.product),
        )

    def restore(
        self, checkpoint: Checkpoint, origin: str | None, evaluate: Callable[[], float]
    ) -> None:
        """Restores all state. `origin` is the checkpoint that the run branched from."""
        manifest = checkpoint.manifest()
        self._places += [Path(origin).parent] if origin else []
        self.best = Best.on(self._evaluated, manifest)
        if self._recipe.load_best_model_at_end and (step := manifest.get("best", {}).get("step")):
            self._take_over_the_best(step, evaluate)
        self.store.restore(checkpoint)
        if manifest["loss_scale"]:
            self._learner.scaler.load_state_dict(manifest["loss_scale"])

    def _take_over_the_best(self, step: int, evaluate: Callable[[], float]) -> None:
        """On other evaluation data, the earlier best is evaluated again and so stays a rival."""
        checkpoint = self._checkpoint_of(step)
        if checkpoint and self.best.step:
            return
        if checkpoint and not shared_damage(checkpoint):
            self.store.restore(checkpoint, "model")
            self.best = self.best.after(step, evaluate())
            return
        self.best = Best(self.best.data)
        if is_rank0():
            message = f"the best step, {step}, has no checkpoint, so the search restarts"
            terminal.report([warning("best-not-kept", message)])

    def restore_best(self, position: Position) -> None:
        """Restores the best step's weights, for the result. `position` is that of the run's end."""
        if not (self._recipe.load_best_model_at_end and (step := self.best.step)):
            return
        checkpoint = self._checkpoint_of(step)
        damage = shared_damage(checkpoint) if checkpoint else None
        if damage or not checkpoint:
            if not self._checkpoint_of(position.step):  # or the steps since the last would be lost
                with self.store:
                    self.save(position)
            raise RunError(
                damaged_best(checkpoint, damage) if checkpoint and damage else lost_best(step)
            )
        self.store.restore(checkpoint, "model")
        record(self._folder, best_step=self.best.step, best_eval_loss=self.best.loss)
        if is_rank0():
            terminal.err.print(
                f"the result is step {self.best.step}, with eval loss {self.best.loss:.4f}"
            )
            before = (self._folder.record() or {}).get("eval_on_start", {}).get("eval_loss")
            if before and self.best.loss and before < self.best.loss:
                message = f"no step beat the eval loss at the start, {before:.4f}"
                terminal.report([warning("no-better", message, hint="lower --learning_rate")])

    def _checkpoint_of(self, step: int) -> Checkpoint | None:
        return broadcast_object(checkpoint_of(step, self._places))

    @property
    def is_time(self) -> bool:
        """Whether `save_minutes` have passed since the last save, by this rank's own clock."""
        return 0 < 60 * self._recipe.save_minutes <= time.monotonic() - self._last_save

    def is_due(self, step: int, last_step: int) -> bool:
        """Whether this step is one to save, which every rank answers alike."""
        recipe = self._recipe
        return (
            is_due(step, last_step, every=recipe.save_steps)
            or (step == last_step and recipe.save_at_end)
            or (step == self.best.step and recipe.load_best_model_at_end)
        )

    def save(self, position: Position) -> None:
        began, place, product = time.monotonic(), asdict(position), self._learner.draft.product
        seed = place.pop("seed")
        facts = {
            "position": place,
            "seed": self._recipe.seed if seed is None else seed,
            "tokens_version": TOKENS_VERSION,
            "loss_scale": self._learner.scaler.state_dict(),
            "save_dtype": self._recipe.save_dtype,
            "saved_as": product.names if product.adapter_config else None,
            "best": asdict(self.best),
            "trained_with": self._trained_with,
            "model_config": self._model_config,
        }
        self.store.save(
            position.step, facts, self.best.step if self._recipe.load_best_model_at_end else None
        )
        self._last_save = time.monotonic()
        pause = self._last_save - began
        record(self._folder, last_save={"step": position.step, "pause_seconds": pause})
