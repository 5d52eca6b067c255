"""A dry run: all that a run would find out and say before its first step, with no rank started."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from rich.text import Text

from launcher import terminal
from launcher.config.recipe import Recipe, Task
from launcher.config.resolve import Request, resolve
from launcher.data.rows import IGNORED_LABEL
from launcher.diagnostics import Diagnostic, LauncherError
from launcher.distributed.device import place, with_this_machines_gpus
from launcher.terminal import counted, quiet_libraries
from launcher.train.resume import check_folder_is_free, find_resume, loader_state_at
from launcher.train.setup import PreparedRun, prepare_run

_CHARACTERS_OF_A_SPAN = 300


@dataclass(frozen=True)
class DryRun:
    run: PreparedRun
    audit: dict[str, Any]
    diagnostics: list[Diagnostic]


def dry_run(
    task: Task,
    request: Request,
    recipe: Recipe,
    sample_rows: int | None,
    auto: Callable[[Request, PreparedRun], tuple[PreparedRun, Diagnostic]],
) -> DryRun:
    """Prepares the run and audits its data. The settings need not suit this machine's GPUs."""
    request = with_this_machines_gpus(request)
    placement = place(resolve(request), request.gpus or 0)
    with quiet_libraries(debug=placement.requested.debug):
        run = prepare_run(task, placement, recipe, for_training=False)
    diagnostics = [*placement.requested.diagnostics, *recipe.diagnostics, *run.remarks]
    if request.is_auto and not run.data.too_little():
        run, summary = auto(request, run)
        diagnostics.append(summary)
    state: dict[str, Any] = {}
    if run.recipe.resume:
        if too_little := run.data.too_little():
            raise LauncherError(too_little)
        check_folder_is_free(run.recipe)
        point = find_resume(run, run.recipe).resume_point
        diagnostics += point.remarks
        state = loader_state_at(run, point.checkpoint) if point.checkpoint else {}
    return DryRun(run, run.data.audit(state, run.last_step(state), sample_rows), diagnostics)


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
    rows = []
    for source in audit["sources"]:
        counts = (f"{source[key]:,}" for key in ("rows", "trained_tokens", "context_tokens"))
        rows.append((source["path"], *counts, f"{source['share']:.1%}", f"{source['repeats']:.3g}"))
    header = ("source", "rows", "trained tokens", "context tokens", "share", "repeats")
    terminal.print_table(header, rows)
    terminal.out.print("\nThe first rows, with trained tokens in [[brackets]]:", style="bold")
    for sample in audit["samples"]:
        terminal.out.print(_marked(sample, tokenizer), end="\n\n")


def _marked(sample: dict[str, list[int]], tokenizer: Any) -> Text:
    """Returns a row's text with its labels in brackets. A label unlike its token precedes it."""
    tokens = []
    for token, label in zip(sample["input_ids"], sample["labels"], strict=True):
        if label != IGNORED_LABEL:
            tokens.append((label, True))
        if label != token:
            tokens.append((token, False))
    text = Text()
    for is_trained, run in groupby(tokens, key=lambda each: each[1]):
        span = _shortened(tokenizer.decode([token for token, _ in run]))
        text.append(f"[[{span}]]" if is_trained else span, "green" if is_trained else "dim")
    return text


def _shortened(span: str) -> str:
    half = _CHARACTERS_OF_A_SPAN // 2
    span = span if len(span) <= 2 * half else f"{span[:half]} ... {span[-half:]}"
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in span)
