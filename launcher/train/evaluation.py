"""The loss on held-out data, when it is taken, and how a stop signal cuts it short."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from launcher.distributed.utils import all_gather_numbers
from launcher.signals import Interruptions
from launcher.train.learner import Learner
from launcher.train.preparation import PreparedRun
from launcher.train.sampling import show_samples
from launcher.train.schedule import is_due


class _Stopped(Exception):
    """All ranks raise this together, between two micro-batches."""


@dataclass
class Evaluation:
    run: PreparedRun
    learner: Learner
    beat: Callable[[], None]  # called after each micro-batch, to show that it goes on
    interruptions: Interruptions
    stop_signal: int = 0  # the one that has cut an evaluation short

    def is_due(self, step: int, last_step: int) -> bool:
        """Whether one is wanted after this step. Step 0 is the run's start."""
        recipe = self.run.recipe
        if not self.run.data.evaluation:
            return False
        if step == 0:
            return recipe.eval_on_start
        return step == last_step or is_due(step, last_step, every=recipe.eval_steps)

    def after(self, step: int) -> dict[str, float]:
        """Returns the metrics, or none if a stop signal came, since the save must not wait."""
        try:
            if self.run.recipe.eval_samples:
                show_samples(self.run, self.learner, step, self._beat_or_stop)
            return self.metrics(self._beat_or_stop)
        except _Stopped:
            return {}

    def metrics(self, after_a_batch: Callable[[], None]) -> dict[str, float]:
        corpora = self.run.data.evaluation
        losses = {
            name: self.learner.evaluate(corpus, after_a_batch) for name, corpus in corpora.items()
        }
        loss = fmean(losses.values(), [int(each.labels.sum()) for each in corpora.values()])
        metrics = {"eval_loss": loss, "eval_perplexity": math.exp(min(loss, 700))}
        is_mixed = len(self.run.data.parts) > 1 or len(corpora) > 1
        return metrics | {
            f"eval_{name}_loss": each for name, each in losses.items() if name and is_mixed
        }

    def _beat_or_stop(self) -> None:
        self.beat()
        self.stop_signal = int(max(all_gather_numbers(self.interruptions.signal)[0]))
        if self.stop_signal:
            raise _Stopped
