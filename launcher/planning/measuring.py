"""The peak of a real step, to hold a plan against."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.distributed._tools.mem_tracker import MemTracker

from launcher.planning.tracing import batches_of
from launcher.train.trainer import Trainer


def peak_of_a_step(learner: Trainer) -> int:
    """In bytes, on rows of the greatest length, once the optimizer has its state."""
    lengths = [learner.feed.shaping.max_length] * learner.recipe.batch_size
    batches = batches_of(learner, lengths, learner.recipe.gradient_accumulation_steps)
    labels = sum(len(batch.targets) for batch in batches) * learner.roles.data_size
    for _ in range(20):  # fp16 skips steps until its loss scale has settled
        if not learner.step(batches, labels, rate=0.0).is_skipped:
            break
    if learner.accelerator.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        learner.step(batches, labels, rate=0.0)
        return torch.cuda.max_memory_allocated()
    with tracking(learner) as peak:
        learner.step(batches, labels, rate=0.0)
    return peak()


@contextmanager
def tracking(learner: Trainer) -> Iterator[Callable[[], int]]:
    """Yields what tells the peak of all the learner's tensors, on CPUs."""
    tracker = MemTracker()
    # Its hooks allow one pass only.
    tracker._mod_tracker.register_user_hooks = lambda *_: None  # type: ignore[method-assign]
    weights = (parameter.detach() for parameter in learner.model.parameters())
    tracker.track_external(*weights, learner.optimizer)
    with tracker:
        yield lambda: sum(each["Total"] for each in tracker.get_tracker_snapshot("peak").values())
