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
from launcher.train.resume import loader_state_at
from launcher.train.setup import PreparedRun, prepare_run
from launcher.train.start import check_folder_is_free, find_resume

_CHARACTERS_OF_A_SPAN = 300


Arranging = Callable[[Request, PreparedRun], tuple[PreparedRun, Diagnostic]]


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
