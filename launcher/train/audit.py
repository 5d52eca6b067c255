"""What a run would train on, as data. `--dry_run` shows it."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np

from launcher.data.corpus import Corpus
from launcher.data.findings import STOP
from launcher.data.sampler import Position
from launcher.train.preparation import PreparedRun

_ROWS_OF_EACH_SOURCE = 3
_PERCENTILES = {"min": 0, "p10": 10, "median": 50, "p90": 90, "p99": 99, "max": 100}


def audit(run: PreparedRun, start: Position, sample_rows: int | None) -> dict[str, Any]:
    """Without `sample_rows`, the samples are the first few of each source."""
    data, order = run.data, run.data.order
    percentiles = np.percentile(data.train.lengths, list(_PERCENTILES.values()), method="nearest")
    return {
        **_counts(data.train),
        "lengths": dict(zip(_PERCENTILES, percentiles.tolist(), strict=True)),
        "packs": order.items(start) if order.pack_tokens else None,
        "eval_rows": sum(map(len, data.evaluation.values())),
        "global_batch": order.global_batch,
        "first_step": start.step + 1,
        "steps": run.last_step(start),
        "sources": list(_sources(run)),
        "samples": [
            {"input_ids": ids.tolist(), "labels": labels.tolist()}
            for ids, labels in data.train.read(_sampled(run, sample_rows))
        ],
    }


def _counts(corpus: Corpus) -> dict[str, int]:
    tokens, trained = int(corpus.lengths.sum()), int(corpus.labels.sum())
    return {
        "rows": len(corpus),
        "tokens": tokens,
        "trained_tokens": trained,
        "context_tokens": tokens - trained,
    }


def _sources(run: PreparedRun) -> Iterator[dict[str, Any]]:
    mixture = run.data.order.mixture
    for part, share, repeats in zip(run.data.parts, mixture.shares, mixture.repeats, strict=True):
        yield {
            "path": part.name,
            **_counts(part.corpus),
            "share": float(share),
            "repeats": float(repeats),
            "stop_tokens": part.findings.subjects(STOP),
            "files": list(map(str, part.listing.files)),
            "passed_over": {str(path): why for path, why in part.listing.passed_over.items()},
        }


def _sampled(run: PreparedRun, rows: int | None) -> list[int]:
    sizes = run.data.order.mixture.sizes
    if rows is not None:
        return list(range(min(rows, sum(sizes))))
    firsts = zip(accumulate(sizes, initial=0), sizes, strict=False)
    return [first + row for first, size in firsts for row in range(min(size, _ROWS_OF_EACH_SOURCE))]
