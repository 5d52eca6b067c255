"""The loss on held-out data, and when it is taken."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from launcher.train.learner import Learner
from launcher.train.preparation import PreparedRun
from launcher.train.schedule import is_due


@dataclass(frozen=True)
class Evaluation:
    run: PreparedRun
    learner: Learner
    beat: Callable[[], None]  # called after each pass, to show that it goes on

    def after(self, step: int, last_step: int) -> dict[str, float]:
        """The metrics, or none if no evaluation is due. Step 0 is the run's start."""
        recipe, corpus = self.run.recipe, self.run.data.evaluation
        wanted = step == last_step or is_due(step, every=recipe.eval_steps)
        if not (corpus and (wanted if step else recipe.eval_on_start)):
            return {}
        for loss in self.learner.evaluation_losses(corpus):  # noqa: B007
            self.beat()
        return {"eval_loss": loss, "eval_perplexity": math.exp(min(loss, 700))}
