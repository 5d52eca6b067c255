"""What a dry run shows of the data. Of a stream, it knows only the first rows."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from launcher.data.dataset import Part, RunData
from launcher.data.findings import Kind
from launcher.data.orders import step_number
from launcher.data.rows import TokenRow

_ROWS_OF_EACH_SOURCE = 3
_PERCENTILES = {"min": 0, "p10": 10, "median": 50, "p90": 90, "p99": 99, "max": 100}
_COUNTS = ("rows", "tokens", "trained_tokens", "context_tokens")


def size_of(data: RunData, state: Mapping[str, Any], last_step: int) -> dict[str, Any]:
    """Returns the counts of a run that stands at `state`. Those that a stream hides are None."""
    counts = [_counts(part) for part in data.parts]
    is_known = all(part.size for part in data.parts)
    return {
        **{key: sum(each[key] for each in counts) if is_known else None for key in _COUNTS},
        "packing": bool(data.pack_tokens),
        "packs": data.order(state).size(state) if data.pack_tokens else None,
        "eval_rows": sum(map(len, data.evaluation.values())),
        "global_batch": data.global_batch,
        "first_step": state.get("step", 0) + 1,
        "steps": last_step,
    }


def audit(
    data: RunData, state: Mapping[str, Any], last_step: int, rows: int | None
) -> dict[str, Any]:
    """Returns all that a dry run shows, with `rows` samples or else a few of each source."""
    lengths = np.concatenate([part.feed.sample().lengths for part in data.parts])
    spread = np.percentile(lengths, list(_PERCENTILES.values()), method="nearest")
    samples: list[dict[str, Any]] = []
    for part in data.parts:
        wanted = _ROWS_OF_EACH_SOURCE if rows is None else rows - len(samples)
        sample = part.feed.sample()
        samples += map(_as_json, sample.read(range(min(wanted, len(sample.lengths)))))
    return size_of(data, state, last_step) | {
        "lengths": dict(zip(_PERCENTILES, spread.tolist(), strict=True)),
        "sources": list(_sources(data)),
        "samples": samples,
    }


def rows_of_step(data: RunData, number: int, state: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the rows of a step that comes after `state`, each with its source."""
    step = step_number(data.order(state), number, state)
    rows = zip(step.rows.read(step.numbers), step.sources, strict=True)
    return [_as_json(row) | {"source": data.parts[source].name} for row, source in rows]


def _as_json(row: TokenRow) -> dict[str, Any]:
    return {"input_ids": row[0].tolist(), "labels": row[1].tolist()}


def _counts(part: Part) -> dict[str, Any]:
    if not (rows := part.size):
        return dict.fromkeys(_COUNTS)
    sample = part.feed.sample()
    tokens, trained = (
        int(each.sum(dtype=np.int64)) * rows // len(each)
        for each in (sample.lengths, sample.labels)
    )
    return dict(zip(_COUNTS, (rows, tokens, trained, tokens - trained), strict=True))


def _sources(data: RunData) -> Iterator[dict[str, Any]]:
    mixture, is_known = data.mixture, all(part.size for part in data.parts)
    shares = zip(mixture.shares, data.token_shares, mixture.repeats, strict=True)
    for part, (share, token_share, repeats) in zip(data.parts, shares, strict=True):
        yield {
            "path": part.name,
            **_counts(part),
            "share": float(share),
            "token_share": float(token_share),
            "repeats": float(repeats) if is_known else None,
            "stop_tokens": part.findings.subjects(Kind.STOP),
            "files": list(map(str, part.listing.files)),
            "passed_over": {str(path): why for path, why in part.listing.passed_over.items()},
        }
