"""What the trainer keeps in a checkpoint, and when it saves one."""

import time
from dataclasses import asdict
from functools import partial

from launcher.checkpoint.parts import OptimizerState
from launcher.checkpoint.recording import record
from launcher.checkpoint.store import CheckpointStore
from launcher.data.cache import TOKENS_VERSION
from launcher.data.steps import Position
from launcher.runs.checkpoints import Checkpoint
from launcher.runs.folder import RunFolder
from launcher.train.learner import Learner
from launcher.train.preparation import PreparedRun
from launcher.train.result import describe
from launcher.train.schedule import is_due


class Checkpointing:
    def __init__(self, run: PreparedRun, learner: Learner, folder: RunFolder) -> None:
        self._recipe, self._learner, self._folder = run.recipe, learner, folder
        self._last_save = time.monotonic()
        self.store = CheckpointStore(
            folder.checkpoints,
            {
                "model": learner.weights,
                "optimizer": OptimizerState(learner.model, learner.optimizer),
            },
            run.identity(),
            sharded=run.placement.settings.fsdp_state_dict_type == "SHARDED_STATE_DICT",
            keep=run.recipe.save_total_limit,
            describe=partial(describe, run, learner.draft.product),
        )

    def restore(self, checkpoint: Checkpoint) -> None:
        self.store.restore(checkpoint)
        manifest = checkpoint.manifest()
        if manifest["loss_scale"]:
            self._learner.scaler.load_state_dict(manifest["loss_scale"])

    def is_due(self, step: int, last_step: int) -> bool:
        """By this rank's own clock."""
        recipe, minutes = self._recipe, (time.monotonic() - self._last_save) / 60
        return (
            is_due(step, every=recipe.save_steps)
            or 0 < recipe.save_minutes <= minutes
            or (step == last_step and recipe.save_at_end)
        )

    def save(self, position: Position) -> None:
        began, place, names = time.monotonic(), asdict(position), self._learner.draft.product.names
        seed = place.pop("seed")
        facts = {
            "position": place,
            "seed": self._recipe.seed if seed is None else seed,
            "tokens_version": TOKENS_VERSION,
            "loss_scale": self._learner.scaler.state_dict(),
            "save_dtype": self._recipe.save_dtype,
            "saved_as": {live: saved for live, saved in names.items() if live != saved},
        }
        self.store.save(position.step, facts)
        self._last_save = time.monotonic()
        pause = self._last_save - began
        record(self._folder, last_save={"step": position.step, "pause_seconds": pause})
