"""A rank's watch on its own progress. `runs/stalls.py` judges what it reports."""

import faulthandler
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any, Self

from launcher.fsdp.torch_internals import open_collective
from launcher.runs.stalls import STACK_SIGNAL, Stall, stall_path

USUAL_STEPS, LEAST_SECONDS = 5, 10.0  # a rank reports once both have passed without progress


class Watch:
    """From the first beat on, a rank without progress writes its stacks to its log and exits."""

    def __init__(self, log: Path, hang_timeout: float) -> None:
        self._log, self._timeout = log, hang_timeout
        self._disk_sign, self._last_sign = log.with_name(".at-the-disk"), b""
        self._steps: deque[float] = deque(maxlen=9)
        self._last_beat, self._last_report = time.monotonic(), 0.0
        self._is_at_the_disk = self._has_news = False
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_watch, daemon=True)

    def __enter__(self) -> Self:
        self._log.parent.mkdir(exist_ok=True)
        self._stacks = self._log.open("a")  # faulthandler keeps it open
        faulthandler.register(STACK_SIGNAL, self._stacks)  # answers even if Python is stuck
        self._thread.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self._ended.set()
        self._thread.join(timeout=5)
        faulthandler.cancel_dump_traceback_later()
        if kind is None:  # else the launcher still needs it
            self._withdraw()

    def beat(self, step_seconds: float | None = None) -> None:
        self._last_beat = time.monotonic()
        self._steps.extend([step_seconds] if step_seconds else [])
        # Later than a collective's timeout. It needs no Python, which the rank may be blocking.
        faulthandler.dump_traceback_later(self._timeout + 5, exit=True, file=self._stacks)

    def beat_for_all(self) -> None:
        """For work that leaves other ranks idle, as a gather leaves the replicas."""
        self._has_news = True
        self.beat()

    @contextmanager
    def at_the_disk(self) -> Iterator[None]:
        """However long this takes, no rank counts it as a hang while the disk still answers."""
        self._is_at_the_disk = True
        try:
            yield
        finally:
            self._is_at_the_disk = False

    def _keep_watch(self) -> None:
        while not self._ended.wait(min(self._timeout / 10, 1)):
            self._give_a_sign()
            if self._still_for() > self._patience() / 2 and self._a_disk_is_busy():
                self.beat()
            if self._still_for() < self._patience():
                self._withdraw()
            elif time.monotonic() - self._last_report >= min(self._timeout / 20, 10):
                self._report()

    def _still_for(self) -> float:
        return time.monotonic() - self._last_beat

    def _patience(self) -> float:
        usual = median(self._steps.copy() or [self._timeout])
        return min(max(USUAL_STEPS * usual, LEAST_SECONDS), self._timeout / 2)

    def _give_a_sign(self) -> None:
        """It lies in the run folder, which all machines share."""
        is_long = self._still_for() > self._patience() / 2
        if self._has_news or (self._is_at_the_disk and is_long):
            self._has_news = False
            with suppress(OSError):
                self._disk_sign.write_text(str(time.time()))

    def _a_disk_is_busy(self) -> bool:
        before = self._last_sign
        with suppress(OSError):
            self._last_sign = self._disk_sign.read_bytes()
        return self._last_sign != before

    def _report(self) -> None:
        self._last_report = time.monotonic()
        frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
        stack = [f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in frames]
        attempt = os.environ.get("MASTER_PORT", "")
        Stall(attempt, self._still_for(), open_collective(), stack).write(self._log)

    def _withdraw(self) -> None:
        if self._last_report:
            self._last_report = 0.0
            with suppress(OSError):
                stall_path(self._log).unlink()
