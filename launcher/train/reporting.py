"""Where a run's news goes: the terminal, the ranks' logs, metrics.jsonl and trackers."""

import math
import os
import re
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from launcher import terminal
from launcher.checkpoint.recording import record
from launcher.distributed.utils import is_rank0
from launcher.runs.files import append_line
from launcher.streams import Expendable, flush_streams
from launcher.train.preparation import PreparedRun
from launcher.train.schedule import is_due
from launcher.train.trackers import start_trackers

_STEPS_FOR_THE_PACE = 200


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
        f"lr {metrics['learning_rate']:.2e}",
        f"{metrics['tokens_per_second']:,.0f} tokens/s",
        f"{terminal.size(metrics['peak_memory_bytes'])} a rank",
    ]
    if "mfu" in metrics:
        parts.append(f"MFU {metrics['mfu']:.0%}")
    if metrics["skipped"]:
        parts.append("skipped: fp16 overflowed")
    return "  ".join(parts)


class Reporter:
    """Every rank logs. Only the first shows and records."""

    def __init__(self, run: PreparedRun, first_step: int, last_step: int) -> None:
        self._run, self._folder, self._last_step = run, run.folder, last_step
        self._first_step, self._last_line = first_step, -math.inf
        self._speaks, self._trackers = is_rank0(), list[Any]()
        self._ends: deque[float] = deque(maxlen=_STEPS_FOR_THE_PACE)
        self._bar = Progress(
            *(BarColumn(bar_width=20), MofNCompleteColumn()),
            TextColumn("{task.description}"),
            console=terminal.err,
            disable=not (self._speaks and terminal.err.is_terminal),
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("", total=last_step, completed=first_step)

    def __enter__(self) -> Self:
        record(self._folder, last_step=self._last_step)
        if self._speaks:
            self._trackers = start_trackers(
                self._folder, self._run.placement.asked, self._run.recipe, self._first_step
            )
        self._bar.start()
        return self

    def __exit__(self, *_: Any) -> None:
        if not self._bar.disable:
            self._bar.stop()
        for tracker in self._trackers:
            tracker.finish()

    def start(self) -> None:
        if self._first_step >= self._last_step:
            self.say(f"no steps are left: the run is at step {self._first_step}")

    def forget_samples(self, step: int) -> None:
        """Removes those of an evaluation that is about to be repeated."""
        if self._speaks and self._run.recipe.eval_samples:
            self._folder.drop_samples(step)

    def evaluated_the_start(self, evaluation: dict[str, Any]) -> None:
        if not self._first_step:
            record(self._folder, eval_on_start=evaluation)
        elif self._speaks:
            self._folder.replace_evaluation(self._first_step, evaluation)
        self._track(self._first_step, evaluation)
        self._evaluation(self._first_step, evaluation)

    def step(self, metrics: dict[str, Any]) -> None:
        step, every = metrics["step"], self._run.recipe.logging_steps
        news = f"{summary(metrics)}  {self._time_left(metrics)} left"
        print(line := f"step {step}/{self._last_step}  {news}", flush=True)
        if not self._speaks:
            return
        append_line(self._folder.metrics_path, metrics)
        is_last = step == self._last_step
        is_logged = not every or is_last or is_due(step, self._last_step, every=every)
        if is_logged or "eval_loss" in metrics:
            self._track(step, metrics)
        self._bar.update(self._task, completed=step, description=news if is_logged else None)
        is_time = time.monotonic() - self._last_line >= terminal.SECONDS_BETWEEN_LINES
        is_shown = is_logged and (every or (self._bar.disable and (is_time or is_last)))
        if is_shown or metrics["skipped"]:
            self._last_line = time.monotonic()
            terminal.err.print(line)
        if "eval_loss" in metrics:
            self._evaluation(step, metrics)

    def _track(self, step: int, metrics: dict[str, Any]) -> None:
        for tracker in self._trackers:
            tracker.log({k: v for k, v in metrics.items() if v is not None}, step=step)

    def _time_left(self, metrics: dict[str, Any]) -> str:
        """At the pace of the latest steps, with their evaluations and saves."""
        self._ends.append(time.monotonic())
        steps = len(self._ends) - 1
        pace = (self._ends[-1] - self._ends[0]) / steps if steps else metrics["step_seconds"]
        return str(timedelta(seconds=round(pace * (self._last_step - metrics["step"]))))

    def _evaluation(self, step: int, metrics: dict[str, Any]) -> None:
        loss, perplexity = metrics["eval_loss"], metrics["eval_perplexity"]
        record(self._folder, last_evaluation={"step": step, "eval_loss": loss})
        named = ((re.fullmatch("eval_(.+)_loss", key), value) for key, value in metrics.items())
        sources = "".join(f"; {key[1]} {value:.4f}" for key, value in named if key)
        self.say(f"step {step}: eval loss {loss:.4f}, perplexity {round(perplexity, 2):g}{sources}")

    def stopped_early(self, step: int, patience: int) -> None:
        record(self._folder, stopped_early=True, last_step=step)
        self.say(f"stopping early at step {step}, after {patience} evaluations with no lower loss")

    def say(self, line: str) -> None:
        print(line, flush=True)
        if self._speaks:
            terminal.err.print(line)
