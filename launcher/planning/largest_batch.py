"""The most rows that a pass could have under one profile."""

from bisect import bisect_right
from dataclasses import replace

from launcher.planning.estimate import Estimate
from launcher.planning.job import Job
from launcher.planning.sketch import Sketch

_MOST_ROWS = 4096


def largest_batch(job: Job, known: Estimate) -> int:
    """With as many passes, and rows as long as those of the heaviest. 0 if not even one fits.

    It grows the traced peak by what sketches add, which saves tracing each profile again.
    """
    settings, load = known.settings, known.load

    def early_peak(rows: int) -> float:
        tokens = max(rows * load.tokens // load.batch_size, max(load.lengths))
        lengths = (load.lengths[0], tokens - load.lengths[0])
        sketch = Sketch.of(job.planner, settings, replace(load, lengths=lengths))
        return sketch.with_activations(settings.recomputed(sketch.blocks))

    buffers = known.early_peak - early_peak(load.batch_size)

    def peak(rows: int) -> float:
        return max(early_peak(rows) + buffers, known.late_peak)

    return bisect_right(range(1, _MOST_ROWS + 1), job.hardware.usable, key=peak)
