"""A dry run: all that a run would find out and say before its first step, with no rank started."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from rich.text import Text

from launcher import terminal
from launcher.config.recipe import Recipe, Task
from launcher.config.resolve import Request, resolve
from launcher.data.audit import audit, rows_of_step
from launcher.data.rows import IGNORED_LABEL
from launcher.diagnostics import Diagnostic, LauncherError
from launcher.distributed.device import place, with_this_machines_gpus
from launcher.runs.checkpoints import Checkpoint
from launcher.storage.bucket import exists, path_of
from launcher.terminal import counted, quiet_libraries
from launcher.train.resume import check_folder_is_free, find_resume, loader_state_at
from launcher.train.setup import PreparedRun, prepare_run

_CHARACTERS_OF_A_SPAN = 300
_COLUMNS = {
    "rows": ("rows", ","),
    "trained_tokens": ("trained tokens", ","),
    "context_tokens": ("context tokens", ","),
    "share": ("share of rows", ".1%"),
    "token_share": ("of trained tokens", ".1%"),
    "repeats": ("repeats", ".3g"),
}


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
    sample_step: int | None,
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
    found = audit(run.data, state, run.last_step(state), sample_rows)
    if sample_step:
        rows = rows_of_step(run.data, sample_step, _state_before(run, sample_step))
        found |= {"samples": rows[:sample_rows], "sample_step": sample_step}
    return DryRun(run, found, diagnostics)


def _state_before(run: PreparedRun, step: int) -> dict[str, Any]:
    """Returns the data loader's state at the latest checkpoint before the step, or at the start."""
    if not run.recipe.resume:
        return {}
    origin = run.recipe.resume_from_checkpoint or run.folder.record().branched_from
    checkpoints = [] if run.recipe.resume_from_checkpoint else run.folder.storage.list()
    checkpoints += [Checkpoint(path_of(origin))] if origin and exists(origin) else []
    if earlier := next((each for each in checkpoints if each.step < step), None):
        return loader_state_at(run, earlier)
    if checkpoints and (stage := loader_state_at(run, checkpoints[-1]).get("stage")):
        message = f"step {step} belongs to the earlier stage, which ended at step {stage['step']}"
        raise LauncherError.of("no-checkpoint", message, hint="pass that run's --output_dir")
    return {}


def size_of_the_run(found: dict[str, Any]) -> str:
    held_out = f", and {found['eval_rows']:,} to evaluate on" if found["eval_rows"] else ""
    packs = f" in {counted(found['packs'], 'pack')}" if found["packs"] else ""
    batch = counted(found["global_batch"], "pack" if found["packing"] else "row")
    data = "streamed data"
    if found["rows"]:
        data = f"{counted(found['rows'], 'row')} with {found['tokens']:,} tokens{packs}"
    return f"{data}{held_out}; {counted(found['steps'], 'step')} of {batch}"


def show_audit(found: dict[str, Any], tokenizer: Any) -> None:
    lengths = ", ".join(f"{name} {length:,}" for name, length in found["lengths"].items())
    terminal.out.print(f"{size_of_the_run(found)}\nTokens in a row: {lengths}\n")
    rows = []
    for source in found["sources"]:
        values = ((source[key], form) for key, (_, form) in _COLUMNS.items())
        rows.append(
            (source["path"], *("?" if v is None else format(v, form) for v, form in values))
        )
    terminal.print_table(("source", *(title for title, _ in _COLUMNS.values())), rows)
    if any("?" in row[1:] for row in rows):
        terminal.out.print("? is not known before the whole source has been read.")
    which = (
        f"The rows of step {found['sample_step']}" if "sample_step" in found else "The first rows"
    )
    legend = "trained tokens in [[brackets]] (nothing predicts a row's first)"
    terminal.out.print(f"\n{which}, with {legend}:", style="bold")
    for sample in found["samples"]:
        if "source" in sample and len(found["sources"]) > 1:
            terminal.out.print(f"From {sample['source']}:", style="bold")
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
