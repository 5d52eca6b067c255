"""A dry run: all that a run would find out and say before its first step, with no rank started."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby
from typing import Any

import numpy as np
from rich.text import Text

from launcher import terminal
from launcher.checkpoint.manager import ResumePoint
from launcher.config.recipe import Recipe, Task
from launcher.config.resolve import Request, resolve
from launcher.data.corpus import IGNORED_LABEL, Corpus
from launcher.data.findings import STOP
from launcher.data.sampler import Position
from launcher.diagnostics import Diagnostic, LauncherError
from launcher.distributed.device import place, with_this_machines_gpus
from launcher.terminal import counted, quiet_libraries
from launcher.train.resume import intent_of, resume_errors, start_of
from launcher.train.setup import PreparedRun, prepare_run
from launcher.train.start import check_folder_is_free, choose_start

_ROWS_OF_EACH_SOURCE = 3
_PERCENTILES = {"min": 0, "p10": 10, "median": 50, "p90": 90, "p99": 99, "max": 100}

_CHARACTERS_OF_A_SPAN = 300


Arranging = Callable[[Request, PreparedRun], tuple[PreparedRun, Diagnostic]]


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


def size_of_the_run(audit: dict[str, Any]) -> str:
    held_out = f", and {audit['eval_rows']:,} to evaluate on" if audit["eval_rows"] else ""
    packs = f" in {counted(audit['packs'], 'pack')}" if audit["packs"] else ""
    batch = counted(audit["global_batch"], "pack" if packs else "row")
    return (
        f"{counted(audit['rows'], 'row')} with {audit['tokens']:,} tokens{packs}{held_out}; "
        f"{counted(audit['steps'], 'step')} of {batch}"
    )


def show_audit(audit: dict[str, Any], tokenizer: Any) -> None:
    lengths = ", ".join(f"{name} {length:,}" for name, length in audit["lengths"].items())
    terminal.out.print(f"{size_of_the_run(audit)}\nTokens in a row: {lengths}\n")
    counts = ("rows", "trained_tokens", "context_tokens")
    terminal.print_table(
        ("source", "rows", "trained tokens", "context tokens", "share", "repeats"),
        [
            (
                each["path"],
                *(f"{each[key]:,}" for key in counts),
                f"{each['share']:.1%}",
                f"{each['repeats']:.3g}",
            )
            for each in audit["sources"]
        ],
    )
    terminal.out.print("\nThe first rows, with trained tokens in [[brackets]]:", style="bold")
    for sample in audit["samples"]:
        terminal.out.print(_marked(sample, tokenizer), end="\n\n")


def _marked(sample: dict[str, list[int]], tokenizer: Any) -> Text:
    """A label that is not its own token is shown before that token."""
    tokens = []
    for token, label in zip(sample["input_ids"], sample["labels"], strict=True):
        tokens += [(label, True)] * (label != IGNORED_LABEL) + [(token, False)] * (label != token)
    text = Text()
    for is_trained, run in groupby(tokens, key=lambda each: each[1]):
        span = _shortened(tokenizer.decode([token for token, _ in run]))
        text.append(*((f"[[{span}]]", "green") if is_trained else (span, "dim")))
    return text


def _shortened(span: str) -> str:
    half = _CHARACTERS_OF_A_SPAN // 2
    span = span if len(span) <= 2 * half else f"{span[:half]} ... {span[-half:]}"
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in span)


@dataclass(frozen=True)
class DryRun:
    run: PreparedRun
    audit: dict[str, Any]
    diagnostics: list[Diagnostic]


def dry_run(
    task: Task, request: Request, recipe: Recipe, sample_rows: int | None, auto: Arranging
) -> DryRun:
    """Needs no GPU, so the settings are not held to this machine's."""
    request = with_this_machines_gpus(request)
    placement, choice = place(resolve(request), request.gpus or 0), ResumePoint()
    with quiet_libraries(debug=placement.requested.debug):
        run = prepare_run(task, placement, recipe, for_training=False)
    diagnostics = [*placement.requested.diagnostics, *recipe.diagnostics, *run.remarks]
    if request.is_auto and not run.data.too_little():
        run, summary = auto(request, run)
        diagnostics.append(summary)
    placement, recipe = run.placement, run.recipe
    if recipe.resume:
        if too_little := run.data.too_little():
            raise LauncherError(too_little)
        check_folder_is_free(run.folder, intent_of(recipe))
        choice = choose_start(
            run.folder,
            intent_of(recipe),
            placement,
            partial(resume_errors, run),
            {"recipe": recipe},
        )
    diagnostics += choice.remarks
    return DryRun(run, audit(run, start_of(run, choice.checkpoint), sample_rows), diagnostics)
