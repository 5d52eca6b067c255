"""The loss on held-out data, and when it is taken."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from launcher.data.corpus import Corpus
from launcher.train.learner import Learner
from launcher.train.preparation import PreparedRun
from launcher.train.sampling import show_samples
from launcher.train.schedule import is_due


@dataclass(frozen=True)
class Evaluation:
    run: PreparedRun
    learner: Learner
    beat: Callable[[], None]  # called after each pass, to show that it goes on

    def after(self, step: int, last_step: int) -> dict[str, float]:
        """The metrics, or none if no evaluation is due. Step 0 is the run's start."""
        recipe, corpora = self.run.recipe, self.run.data.evaluation
        wanted = step == last_step or is_due(step, last_step, every=recipe.eval_steps)
        if not (corpora and (wanted if step else recipe.eval_on_start)):
            return {}
        if recipe.eval_samples:
            show_samples(self.run, self.learner, step, self.beat)
        losses = {name: self._loss(corpus) for name, corpus in corpora.items()}
        loss = fmean(losses.values(), [int(each.labels.sum()) for each in corpora.values()])
        metrics = {"eval_loss": loss, "eval_perplexity": math.exp(min(loss, 700))}
        is_mixed = len(self.run.data.parts) > 1 or len(corpora) > 1
        return metrics | {
            f"eval_{name}_loss": each for name, each in losses.items() if name and is_mixed
        }

    def _loss(self, corpus: Corpus) -> float:
        for loss in self.learner.evaluation_losses(corpus):  # noqa: B007
            self.beat()
        return loss
