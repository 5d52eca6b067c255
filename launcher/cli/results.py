"""The commands that use what a run has left: list, plot, export and generate."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from itertools import cycle
from pathlib import Path
from textwrap import TextWrapper
from typing import Any

from launcher import terminal
from launcher.cli.parser import Parser
from launcher.config.options import local_path
from launcher.config.recipe import RECIPE
from launcher.config.recipe_rules import resolve_recipe
from launcher.diagnostics import LauncherError, has_errors, spelled, warning
from launcher.libraries import import_extra
from launcher.model.hub import refuse_a_wrong_path
from launcher.redaction import redact
from launcher.runs.checkpoints import no_checkpoint_at
from launcher.runs.files import finish_replacing
from launcher.runs.listing import Run, differences, find_runs
from launcher.storage.bucket import (
    exists,
    path_of,
)

_LONGEST_VALUE = 40
_FOR_GENERATE = ("prompt_format", "chat_template_kwargs", "model_revision", "trust_remote_code")
_PANELS = {
    "loss": ("loss", 1),
    "grad_norm": ("gradient norm", 1),
    "tokens_per_second": ("tokens/s", 1),
    "peak_memory_bytes": ("peak memory of a rank (GiB)", 2**30),
}


def list_command(words: list[str]) -> int:
    parser = Parser("list", "[DIR] [--json]")
    help = "a folder that holds runs [runs]"
    parser.add_argument("folder", nargs="?", type=path_of, metavar="DIR", help=help)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.read(words)
    if args.folder and not args.folder.is_dir():
        raise LauncherError.of("no-path", f"there is no folder at {args.folder}")
    folder = args.folder or Path("runs")
    runs = (each for run in find_runs(folder) for each in run.with_its_branches())
    rows = {run: _row(run) for run in runs}
    for run, differing in differences([run for run in rows if not rows[run]["fault"]]).items():
        rows[run]["options"] = differing
    if args.json:
        print(json.dumps({"runs": list(rows.values())}, indent=2))
    elif rows:
        _print_runs(list(rows.values()), folder)
    else:
        terminal.out.print(f"there are no runs in {folder}")
    return 0


def _row(run: Run) -> dict[str, Any]:
    row: dict[str, Any] = {"name": run.folder.name, "folder": str(run.folder), "status": "damaged"}
    row |= dict.fromkeys(["step", "last_step", "best_eval_loss", "failure_code", "fault"])
    row["warnings"] = []
    try:
        row |= {"name": run.label, "status": run.status, "step": run.step}
        row |= {key: getattr(run.typed_record, key) for key in ("last_step", "failure_code")}
        row |= {"best_eval_loss": run.best_eval_loss, "warnings": run.warnings}
    except (LauncherError, OSError) as fault:
        row["fault"] = str(fault)
        if isinstance(fault, LauncherError) and fault.diagnostics[0].code == "newer-format":
            row["status"] = "unknown"
    return row | {"options": {}}


def _print_runs(rows: list[dict[str, Any]], folder: Path) -> None:
    """Prints a line for each run. What may be long follows it, wrapped to the terminal's width."""
    table = [["run", "status", "step", "best eval loss"], *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    header, *lines = ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)
    terminal.out.print(header, style="bold")
    # A path stays in one piece, so that it can be copied.
    wrapper = TextWrapper(
        terminal.out.width, "  ", "    ", break_long_words=False, break_on_hyphens=False
    )
    for line, row in zip(lines, rows, strict=True):
        terminal.out.print(redact(line))
        options = (f"{key}={_short(spelled(value))}" for key, value in row["options"].items())
        name_tells_the_folder = row["folder"] == str(folder / _short(row["name"]))
        details = {
            "folder": None if name_tells_the_folder else row["folder"],
            "failure": row["fault"] or row["failure_code"],
            "warnings": ", ".join(dict.fromkeys(each["code"] for each in row["warnings"])),
            "differs in": " ".join(options),
        }
        for name, text in details.items():
            if text:
                terminal.out.print(wrapper.fill(redact(f"{name}: {text}")), style="dim")


def _cells(row: dict[str, Any]) -> list[str]:
    steps = [str(row[key]) for key in ("step", "last_step") if row[key] is not None]
    loss = "" if row["best_eval_loss"] is None else f"{row['best_eval_loss']:.4f}"
    return [_short(row["name"]), row["status"], "/".join(steps), loss]


def _short(text: str) -> str:
    """Keeps the end of a long value, which is where paths differ."""
    return text if len(text) <= _LONGEST_VALUE else f"...{text[3 - _LONGEST_VALUE :]}"


def plot_command(words: list[str]) -> int:
    parser = Parser("plot", "RUN... [--output FILE]")
    help = "a run's folder, its name in runs/, or a folder of runs"
    parser.add_argument("runs", nargs="+", metavar="RUN", help=help)
    help = "a .png, .svg or .pdf file [runs.png]"
    parser.add_argument(
        "--output", "-o", type=local_path, default="runs.png", metavar="FILE", help=help
    )
    args = parser.read(words)
    found = {label: run for word in args.runs for label, run in _runs_named(word).items()}
    names = [_given_name(run) or word for word, run in found.items()]
    runs = {
        name if names.count(name) == 1 else word: _metrics_to_plot(run)
        for name, (word, run) in zip(names, found.items(), strict=True)
    }
    if empty := [name for name, rows in runs.items() if not rows]:
        raise LauncherError.of("no-metrics", f"there are no metrics in {', '.join(empty)}")
    draw(runs, args.output)
    terminal.out.print(f"wrote {args.output}")
    return 0


def _runs_named(word: str) -> dict[str, Run]:
    itself = Run(path_of(word))
    if exists(word):
        inside = [] if itself.metrics else [run for run in find_runs(itself.folder) if run.metrics]
        return {str(run.folder): run for run in inside} or {word: itself}
    named = [run for run in find_runs(Path("runs")) if word in (_given_name(run), run.folder.name)]
    if len(named) > 1:
        message = f"{word} is the name of {' and of '.join(str(run.folder) for run in named)}"
        raise LauncherError.of("conflict", message, hint="give the folder")
    return {word: named[0] if named else itself}


def _metrics_to_plot(run: Run) -> list[dict[str, Any]]:
    with suppress(LauncherError):
        if run.metrics and (before := run.typed_record.eval_on_start):
            return [{"step": 0, **before}, *run.metrics]
    return run.metrics


def _given_name(run: Run) -> str | None:
    with suppress(LauncherError):  # metrics are all that a plot needs
        return run.given_name
    return None


def draw(runs: Mapping[str, list[dict[str, Any]]], path: Path) -> None:
    """Plots the loss, gradient norm, speed and memory of the runs, by name, into an image file."""
    figure = import_extra("matplotlib.figure", extra="plot").Figure((16, 4), layout="constrained")
    panels = figure.subplots(1, len(_PANELS))
    for axes, (key, (title, unit)) in zip(panels, _PANELS.items(), strict=True):
        styles = cycle(["-", "--", ":", "-."])  # lines often coincide
        for rows, dashes in zip(runs.values(), styles, strict=False):
            points = _points(rows, key)
            values = [value / unit for value in points.values()]
            axes.plot(list(points), values, dashes, marker="." if len(points) < 30 else "")
        axes.set(title=title, xlabel="step")
        if key != "loss":
            axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.grid(alpha=0.3)
    lines = list(panels[0].lines)
    for line, rows in zip(lines, runs.values(), strict=True):
        points = _points(rows, "eval_loss")
        panels[0].scatter(list(points), list(points.values()), color=line.get_color(), marker="x")
    panels[0].autoscale()
    for label in panels[0].legend(lines, list(runs)).get_texts():
        label.set_parse_math(False)
    try:
        figure.savefig(path, dpi=120, format=path.suffix[1:] or "png")
    except (OSError, ValueError) as failure:
        raise LauncherError.of("unwritable", f"cannot write {path}: {failure}") from None


def _points(rows: list[dict[str, Any]], key: str) -> dict[int, float]:
    """Returns a metric by step. A value that is no number, as after a NaN, leaves a gap."""
    values = {row["step"]: row[key] for row in rows if key in row}
    return {step: v if isinstance(v, int | float) else math.nan for step, v in values.items()}


def export_command(words: list[str]) -> int:
    parser = Parser("export", "CHECKPOINT OUT [--merge] [--save_dtype DTYPE]")
    help = "a checkpoint, a run folder (its best or newest), or with --merge an adapter"
    parser.add_argument("checkpoint", type=path_of, metavar="CHECKPOINT", help=help)
    parser.add_argument("out", type=local_path, metavar="OUT", help="a new folder")
    parser.add_argument("--merge", action="store_true", help="merge a LoRA adapter into its model")
    dtypes = ["fp32", "bf16", "fp16"]
    help = "the weights' dtype; by default that of the run, or of the adapter's model"
    parser.add_argument("--save_dtype", "--dtype", type=str.lower, choices=dtypes, help=help)
    parser.add_argument("--trust_remote_code", action="store_true", help="run the model's own code")
    args = parser.read(words)
    with suppress(OSError):
        finish_replacing(args.checkpoint)
    if not exists(args.checkpoint):
        raise no_checkpoint_at(args.checkpoint)

    from launcher.scripts.export import export

    with terminal.quiet_libraries():
        source, remarks = export(
            args.checkpoint,
            args.out,
            merge=args.merge,
            dtype_name=args.save_dtype,
            trust_remote_code=args.trust_remote_code,
        )
    terminal.report(remarks)
    terminal.out.print(f"{'merged and ' if args.merge else ''}exported {source} to {args.out}")
    return 0


def generate_command(words: list[str]) -> int:
    parser = Parser("generate", "MODEL --prompt TEXT [OPTIONS]")
    parser.add_argument("model", metavar="MODEL", help="a run folder, a model or an adapter")
    help = "a user's turn; give it again for more answers"
    parser.add_argument("--prompt", action="append", required=True, metavar="TEXT", help=help)
    parser.add_argument("--system", default="", metavar="TEXT", help="a system prompt")
    help = "the most tokens in an answer [256]"
    parser.add_argument("--max_new_tokens", type=int, default=256, metavar="N", help=help)
    parser.add_argument("--json", action="store_true", help="print one JSON object for each answer")
    parser.add_options("as for train", [RECIPE[name] for name in _FOR_GENERATE])
    args = parser.read(words)
    if args.max_new_tokens < 1 or not all(args.prompt):
        parser.error("--prompt cannot be empty, nor --max_new_tokens below 1")
    recipe = resolve_recipe("train", [args.recipe_layer()])
    if has_errors(recipe.diagnostics):
        raise LauncherError(*recipe.diagnostics)
    refuse_a_wrong_path(args.model)

    from launcher.model.generate import Generator

    with terminal.quiet_libraries():
        generator = Generator(args.model, recipe)
        for prompt in args.prompt:
            answer = generator.answer(prompt, args.system, args.max_new_tokens)
            print(json.dumps(asdict(answer)) if args.json else answer.answer, flush=True)
            tokens = terminal.counted(answer.tokens, "token")
            if answer.stopped:
                message = f"stopped by itself at {answer.stop_token}, after {tokens}"
                terminal.err.print(message, style="dim")
            else:
                is_ours = answer.tokens == args.max_new_tokens
                limit = "raise --max_new_tokens" if is_ours else "the model has no more positions"
                hint = f"{limit}; that is normal for a base model, but a chat model should stop"
                terminal.report([warning("no-stop", f"it did not stop within {tokens}", hint=hint)])
    return 0
