"""Trying a run's heaviest passes before its first step, so that a lack of memory shows at once."""

import numpy as np
import torch

from launcher.data.loader import MicroBatch
from launcher.data.sampler import Position
from launcher.distributed.utils import all_gather_numbers
from launcher.train.footprint import state_bytes
from launcher.train.learner import Learner
from launcher.train.preparation import PreparedRun


def try_the_heaviest(run: PreparedRun, learner: Learner, start: Position) -> None:
    """It leaves no mark: the gradients are dropped, and each step seeds its own draws."""
    order, last = run.data.order, run.last_step(start)
    if start.step >= last:
        return

    def heaviest_of(steps: list[list[np.ndarray]]) -> MicroBatch:
        portions = (learner.feed.portion(run.data.train, each, order.pack_tokens) for each in steps)
        return max((batch for each in portions for batch in each.batches), key=_tokens)

    first = heaviest_of([next(order.steps_from(start))[0]])
    heaviest = heaviest_of(order.heaviest_steps(start, last))
    has_moments = learner.optimizer.state or run.placement.settings.fsdp_offload_params
    to_come = 0 if has_moments else state_bytes(run.blueprint, learner.census)["optimizer"]
    ballast = torch.zeros(to_come, dtype=torch.uint8, device=learner.accelerator.device)
    firsts, heaviests = all_gather_numbers(_tokens(first), _tokens(heaviest))
    if max(heaviests) > min(firsts):  # else the first steps are the trial
        passes = min(
            run.recipe.gradient_accumulation_steps, 2
        )  # the second has gradients beside it
        learner.accumulate([heaviest] * passes, max(len(heaviest.targets), 1))
        learner.optimizer.zero_grad()
    for corpus in run.data.evaluation.values():
        longest = corpus.lengths.argsort()[-learner.feed.data_size * learner.feed.batch_size :]
        learner.evaluate(corpus.select(longest))
    del ballast


def _tokens(batch: MicroBatch) -> int:
    return batch.inputs["input_ids"].numel()
