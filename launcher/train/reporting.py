"""Where a run's news goes: the terminal, the ranks' logs, metrics.jsonl and trackers."""

import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from accelerate.tracking import get_available_trackers
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from launcher import terminal
from launcher.checkpoint.recording import record
from launcher.config.recipe import Recipe
from launcher.diagnostics import LauncherError
from launcher.fsdp.accelerator import ShardingAccelerator
from launcher.runs.files import append_line
from launcher.runs.folder import RunFolder
from launcher.streams import Expendable, flush_streams


@contextmanager
def output_to_log(path: Path, *, keep_stderr: bool) -> Iterator[None]:
    """Libraries write to the log, even from C++. `terminal` keeps the screen."""
    path.parent.mkdir(exist_ok=True)
    streams = {1: terminal.out} if keep_stderr else {1: terminal.out, 2: terminal.err}
    screens: dict[int, Any] = {
        number: Expendable(os.fdopen(os.dup(number), "w", encoding="utf-8")) for number in streams
    }
    flush_streams()
    with path.open("a", encoding="utf-8") as log:
        for number, console in streams.items():
            console.file = screens[number]
            os.dup2(log.fileno(), number)
    try:
        yield
    finally:
        flush_streams()
        for number, console in streams.items():
            os.dup2(screens[number].fileno(), number)
            console.file = None  # type: ignore[assignment]
            screens[number].close()


def summary(metrics: dict[str, Any]) -> str:
    parts = [
        f"loss {metrics['loss']:.4f}",
        f"{metrics['tokens_per_second']:,.0f} tokens/s",
        f"{terminal.size(metrics['peak_memory_bytes'])} a rank",
    ]
    return "  ".join(parts + ([f"MFU {metrics['mfu']:.0%}"] if "mfu" in metrics else []))


class Reporter:
    """Every rank logs. Only the first shows and records."""

    def __init__(
        self, accelerator: ShardingAccelerator, folder: RunFolder, first_step: int, last_step: int
    ) -> None:
        self._accelerator, self._folder, self._last_step = accelerator, folder, last_step
        self._first_step, self._last_line = first_step, -math.inf
        self._bar = Progress(
            *(BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()),
            TextColumn("{task.description}"),
            console=terminal.err,
            disable=not (accelerator.is_main_process and terminal.err.is_terminal),
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("", total=last_step, completed=first_step)

    def __enter__(self) -> Self:
        record(self._folder, last_step=self._last_step)
        self._bar.start()
        return self

    def __exit__(self, *_: Any) -> None:
        if not self._bar.disable:
            self._bar.stop()
        for tracker in self._accelerator.trackers:
            tracker.finish()

    def start(self, evaluation: dict[str, Any]) -> None:
        if self._first_step >= self._last_step:
            self.say(f"no steps are left: the run is at step {self._first_step}")
        if evaluation:
            record(self._folder, eval_on_start=evaluation)
            self._evaluation(0, evaluation)

    def step(self, metrics: dict[str, Any]) -> None:
        step = metrics["step"]
        line = f"step {step}/{self._last_step}  {summary(metrics)}"
        print(line, flush=True)
        if not self._accelerator.is_main_process:
            return
        append_line(self._folder.metrics_path, metrics)
        self._accelerator.log({k: v for k, v in metrics.items() if v is not None}, step=step)
        self._bar.update(self._task, completed=step, description=summary(metrics))
        is_due = time.monotonic() - self._last_line >= terminal.SECONDS_BETWEEN_LINES
        if self._bar.disable and (is_due or step == self._last_step):
            self._last_line = time.monotonic()
            terminal.err.print(line)
        if "eval_loss" in metrics:
            self._evaluation(step, metrics)

    def _evaluation(self, step: int, metrics: dict[str, Any]) -> None:
        loss, perplexity = metrics["eval_loss"], metrics["eval_perplexity"]
        named = ((re.fullmatch("eval_(.+)_loss", key), value) for key, value in metrics.items())
        sources = "".join(f"; {key[1]} {value:.4f}" for key, value in named if key)
        self.say(f"step {step}: eval loss {loss:.4f}, perplexity {round(perplexity, 2):g}{sources}")

    def stopped_early(self, step: int, patience: int) -> None:
        record(self._folder, stopped_early=True, last_step=step)
        self.say(f"stopping early at step {step}, after {patience} evaluations with no lower loss")

    def say(self, line: str) -> None:
        print(line, flush=True)
        if self._accelerator.is_main_process:
            terminal.err.print(line)


def check_trackers(recipe: Recipe) -> None:
    installed = [str(each) for each in get_available_trackers()] if recipe.report_to else []
    for name in recipe.report_to:
        if name.lower() not in installed:
            hint = f"install it; accelerate finds {', '.join(installed) or 'no tracker'} here"
            raise LauncherError.of("bad-value", f"report_to: {name} is not installed", hint=hint)
