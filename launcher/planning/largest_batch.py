"""The most rows that a pass could have under one profile, with as many passes.

The rows are as long as those of the heaviest pass. 0 means that not even one fits.
"""

from bisect import bisect_right
from dataclasses import replace

from launcher.planning.estimate import Estimate
from launcher.planning.job import Job
from launcher.planning.sketch import Sketch
from launcher.planning.workload import Load, rows_of

_MOST_ROWS, _MOST_TRACES = 1024, 4


def about_the_largest_batch(job: Job, known: Estimate) -> int:
    """It grows a traced peak by what sketches add."""

    def early_peak(load: Load) -> float:
        sketch = Sketch.of(job.planner, known.settings, load)
        return sketch.with_activations(known.settings.recomputed(sketch.blocks))

    buffers = known.early_peak - early_peak(known.load)

    def peak(rows: int) -> float:
        return max(early_peak(_with_rows(known.load, rows)) + buffers, known.late_peak)

    return bisect_right(range(1, _MOST_ROWS + 1), job.hardware.usable, key=peak)


def largest_batch(job: Job, known: Estimate) -> int:
    """One that a trace has shown to fit."""
    load, fitting = known.load, [0]
    for traces in range(_MOST_TRACES + 1):
        fits = known.peak <= job.hardware.usable
        fitting += [known.load.batch_size] * fits
        rows = about_the_largest_batch(job, known)
        rows = rows if fits else min(rows, known.load.batch_size - 1)
        if rows <= max(fitting) or traces == _MOST_TRACES:
            break
        known = job.planner.estimate(known.settings, _with_rows(load, rows))
    return max(fitting)


def _with_rows(load: Load, rows: int) -> Load:
    tokens = max(rows * load.tokens // load.batch_size, longest := max(load.lengths))
    return replace(load, batch_size=rows, lengths=rows_of(tokens, longest))
