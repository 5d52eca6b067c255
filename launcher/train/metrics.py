"""A run's metrics, and where they go: the terminal, the logs, metrics.jsonl and the trackers."""

import math
import re
import time
from collections import defaultdict, deque
from datetime import timedelta
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from launcher import terminal
from launcher.diagnostics import warning
from launcher.distributed.utils import is_rank0
from launcher.model.spec import ModelSpec, ModelStats
from launcher.runs.files import append_line
from launcher.session import RunSession
from launcher.train.schedule import is_due
from launcher.train.setup import PreparedRun
from launcher.train.trackers import Ending, Trackers

# Dense 16-bit TFLOP/s from NVIDIA's data sheets. The first name that a GPU's contains counts.
_PEAK_TERAFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
}
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_STEPS_FOR_THE_PACE = 200
_NOT_AVERAGED = {"step", "epoch", "learning_rate", "tokens_seen", "peak_memory_bytes"}
_STEPS_OF_WAITING, _MOST_WAITING = 20, 0.1  # of their time


def peak_flops(gpu_name: str) -> float | None:
    """Returns a GPU's dense 16-bit FLOP/s by its data sheet, if it is a known one."""
    if "MIG" in gpu_name:  # a part of a GPU
        return None
    names = (name for name in _PEAK_TERAFLOPS if re.search(rf"{name}(?!\d)", gpu_name))
    return next((1e12 * _PEAK_TERAFLOPS[name] for name in names), None)


def flops_of(spec: ModelSpec, stats: ModelStats, lengths: np.ndarray) -> float:
    """Returns the FLOPs of training on rows of these lengths, as the PaLM paper counts them."""
    config, lengths = spec.stored.config.get_text_config(), lengths.astype(float)
    tied = getattr(config, "tie_word_embeddings", False)
    lookup = 0 if tied else config.vocab_size * config.hidden_size
    experts = max(getattr(config, key, None) or 1 for key in _EXPERT_COUNTS)
    idle = 1 - (getattr(config, "num_experts_per_tok", None) or experts) / experts
    multiplied = stats.parameters - lookup - idle * stats.in_experts
    per_token = 4 * multiplied + 2 * min(stats.trained, multiplied)
    per_pair = 12 * config.num_hidden_layers * config.hidden_size
    return per_token * lengths.sum() + per_pair * (lengths**2).sum()


def total_peak_flops(spec: ModelSpec, device: torch.device) -> float | None:
    """Returns the FLOP/s that MFU is a share of, for a dense model in 16 bits on known GPUs."""
    config, settings = spec.stored.config.get_text_config(), spec.settings
    has_experts = any("experts" in key and value for key, value in vars(config).items())
    if device.type != "cuda" or settings.mixed_precision == "no" or has_experts:
        return None
    peak = peak_flops(torch.cuda.get_device_name(device))
    return peak and peak * settings.num_processes


def _summary(metrics: dict[str, Any]) -> str:
    skipped = [f"skipped: {metrics['skipped_for']}"] if metrics["skipped"] else []
    if metrics["loss"] is None:
        return skipped[0]
    parts = [
        f"loss {metrics['loss']:.4f}",
        f"grad norm {math.nan if metrics['grad_norm'] is None else metrics['grad_norm']:.3g}",
        f"lr {metrics['learning_rate']:.2e}",
        f"{metrics['tokens_per_second']:,.0f} tokens/s",
        f"{terminal.size(metrics['peak_memory_bytes'])} a rank",
    ]
    if "mfu" in metrics:
        parts.append(f"MFU {metrics['mfu']:.0%}")
    return "  ".join(parts + skipped)


class _Means:
    """Averages the metrics of the steps since the last tracked one, so that no spike is lost."""

    def __init__(self) -> None:
        self._values: dict[str, list[float]] = defaultdict(list)

    def add(self, metrics: dict[str, Any]) -> None:
        for key, value in metrics.items():
            if isinstance(value, int | float) and math.isfinite(value):
                self._values[key].append(value)

    def take(self) -> dict[str, float]:
        values, self._values = self._values, defaultdict(list)
        return {
            key: each[-1] if key in _NOT_AVERAGED else fmean(each) for key, each in values.items()
        }


class Reporter:
    """Writes each step to every rank's log. Rank 0 also shows, records and tracks it."""

    def __init__(
        self, run: PreparedRun, session: RunSession, first_step: int, last_step: int
    ) -> None:
        self._session, self._record = session, session.record
        self._run, self._folder, self._last_step = run, run.folder, last_step
        self._first_step, self._last_line = first_step, -math.inf
        self._is_rank0 = is_rank0()
        self._trackers: Trackers | None = None
        self.is_stopped = False
        self._ends: deque[float] = deque(maxlen=_STEPS_FOR_THE_PACE)
        self._means = _Means()
        self._waits: deque[tuple[float, float]] | None = deque(maxlen=_STEPS_OF_WAITING)
        self._bar = Progress(
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            console=terminal.err,
            disable=not (self._is_rank0 and terminal.err.is_terminal),
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("", total=last_step, completed=first_step)

    def __enter__(self) -> Self:
        self._record(last_step=self._last_step)
        if self._is_rank0:
            self._trackers = Trackers(self._run, self._first_step)
        self._bar.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self.end_the_bar()
        if not kind and self._run.recipe.max_tokens and not self._folder.record().stopped_early:
            self._record(last_step=self._last_step)
        if self._trackers:
            ending: Ending = "FAILED" if kind else "KILLED" if self.is_stopped else "FINISHED"
            with self._session.watchdog.io_in_progress():
                self._trackers.finish(ending)

    def end_the_bar(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def evaluated_the_start(self, evaluation: dict[str, Any]) -> None:
        if not self._first_step:
            self._record(eval_on_start=evaluation)
        elif self._is_rank0:
            self._folder.replace_evaluation(self._first_step, evaluation)
        self._track(self._first_step, evaluation)
        self._show_evaluation(self._first_step, evaluation)

    def step(self, metrics: dict[str, Any]) -> None:
        step, every = metrics["step"], self._run.recipe.logging_steps
        summary = f"{_summary(metrics)}  {self._time_left(metrics)} left"
        print(line := f"step {step}/{self._last_step}  {summary}", flush=True)
        if not self._is_rank0:
            return
        append_line(self._folder.metrics_path, metrics)
        is_last = step == self._last_step
        is_logged = not every or is_last or is_due(step, self._last_step, every=every)
        self._means.add(metrics)
        if is_logged or "eval_loss" in metrics:
            self._track(step, self._means.take())
        self._watch_the_wait(metrics)
        self._bar.update(self._task, completed=step, description=summary if is_logged else None)
        is_time = time.monotonic() - self._last_line >= terminal.SECONDS_BETWEEN_LINES
        is_shown = is_logged and (every or (self._bar.disable and (is_time or is_last)))
        if is_shown or metrics["skipped"]:
            self._last_line = time.monotonic()
            terminal.err.print(line)
        if "eval_loss" in metrics:
            self._show_evaluation(step, metrics)

    def _track(self, step: int, metrics: dict[str, Any]) -> None:
        if self._trackers:
            self._trackers.log(step, metrics)

    def _watch_the_wait(self, metrics: dict[str, Any]) -> None:
        """Warns once if the steps wait for data. The first always does, and is not counted."""
        if self._waits is None or metrics["step"] == self._first_step + 1:
            return
        self._waits.append((metrics["data_seconds"], metrics["step_seconds"]))
        waited, total = map(sum, zip(*self._waits, strict=True))
        if len(self._waits) == _STEPS_OF_WAITING and waited > max(_MOST_WAITING * total, 1):
            message = f"the latest steps have waited for data {waited / total:.0%} of the time"
            hint = (
                "copy the data to a faster disk; a source that is streamed also waits to tokenize"
            )
            terminal.report([warning("data-wait", message, hint=hint)])
            self._record()  # which keeps the warning
            self._waits = None

    def _time_left(self, metrics: dict[str, Any]) -> str:
        """Estimates the time left from the latest steps, with their evaluations and saves."""
        self._ends.append(time.monotonic())
        steps = len(self._ends) - 1
        pace = (self._ends[-1] - self._ends[0]) / steps if steps else metrics["step_seconds"]
        return str(timedelta(seconds=round(pace * (self._last_step - metrics["step"]))))

    def _show_evaluation(self, step: int, metrics: dict[str, Any]) -> None:
        loss, perplexity = metrics["eval_loss"], metrics["eval_perplexity"]
        self._record(last_evaluation={"step": step, "eval_loss": loss})
        named = ((re.fullmatch("eval_(.+)_loss", key), value) for key, value in metrics.items())
        sources = "".join(f"; {key[1]} {value:.4f}" for key, value in named if key)
        self.say(f"step {step}: eval loss {loss:.4f}, perplexity {round(perplexity, 2):g}{sources}")

    def ends_at(self, last_step: int) -> int:
        """Takes a new estimate of the last step, and returns it."""
        if last_step != self._last_step:
            self._last_step = last_step
            self._bar.update(self._task, total=last_step)
        return last_step

    def stopped_early(self, step: int) -> None:
        patience = self._run.recipe.early_stopping_patience
        self._record(stopped_early=True, last_step=step)
        self.say(f"stopping early at step {step}, after {patience} evaluations with no lower loss")

    def say(self, line: str) -> None:
        print(line, flush=True)
        if self._is_rank0:
            terminal.err.print(line)
