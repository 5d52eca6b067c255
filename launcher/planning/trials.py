"""A few real steps under a profile, in a launcher of their own."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from launcher.config.options import as_flags
from launcher.diagnostics import error
from launcher.runs.failure import REPORT_VARIABLE, Failure, take_report
from launcher.runs.folder import RunFolder


@dataclass(frozen=True)
class Trial:
    metrics: list[dict[str, Any]]
    failure: Failure | None = None

    @property
    def tokens_per_second(self) -> float:
        warm = self.metrics[1:] or self.metrics  # the first step allocates the optimizer's state
        return median(row["tokens_per_second"] for row in warm)

    @property
    def peak_memory_bytes(self) -> int:
        return max(row["peak_memory_bytes"] for row in self.metrics)

    def loss_difference(self, other: "Trial") -> float:
        pairs = zip(self.metrics, other.metrics, strict=True)
        return max(abs(ours["loss"] - theirs["loss"]) for ours, theirs in pairs)


def run_trial(data: Sequence[str], options: Mapping[str, Any], folder: RunFolder) -> Trial:
    words = [*as_flags({**options, "output_dir": folder.path}), "--", *data]
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "failure.json")
        command = [sys.executable, "-m", "launcher", "train", *words]
        done = subprocess.run(command, env=os.environ | {REPORT_VARIABLE: str(report)}, check=False)
        if done.returncode == 0:
            return Trial(folder.metrics())
        ended = error("launcher-ended", f"the launcher ended with status {done.returncode}")
        return Trial([], take_report(report) or Failure(1, (ended,)))
