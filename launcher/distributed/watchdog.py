"""Hang detection: each rank's watchdog, the reports of stalled ranks, and who is to blame."""

import faulthandler
import json
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any, Self

from launcher.diagnostics import LauncherError
from launcher.distributed.torch_internals import open_collective, ranks_store
from launcher.runs.files import write_json

STACK_SIGNAL = signal.SIGUSR2
_DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_TIMEOUT_DUMP = re.compile(rb"Timeout \([^()\n]+\)!\n")  # faulthandler's heading
_SIGNS = "launcher/signs-of-progress"
_LONGEST_DUMP = 2**20  # 100 threads of 100 frames

USUAL_STEPS, LEAST_SECONDS = 5, 10.0  # a rank reports once both have passed without progress


@dataclass(frozen=True)
class Stall:
    attempt: str  # tells it from one that killed ranks left behind
    seconds: float  # since the rank's last progress
    collective: str | None  # the oldest that it has begun and not finished
    stack: list[str]  # the innermost frame last

    def write(self, log: Path) -> None:
        with suppress(OSError, LauncherError):  # the disk may be what is wrong
            write_json(stall_path(log), asdict(self))


@dataclass(frozen=True)
class Blame:
    ranks: list[int]  # none, if all stand at the same place
    reason: str
    stack: list[str]


def stall_path(log: Path) -> Path:
    return log.with_suffix(".stall.json")


def read_stalls(
    log_of: Callable[[int], Path], ranks: Iterable[int], attempt: str
) -> dict[int, Stall]:
    if not any(log_of(0).parent.glob("*.stall.json")):
        return {}
    stalls = {}
    for rank in ranks:
        with suppress(OSError, ValueError, TypeError):
            stalls[rank] = Stall(**json.loads(stall_path(log_of(rank)).read_bytes()))
    return {rank: stall for rank, stall in stalls.items() if stall.attempt == attempt}


def ask_for_stack(pid: int, log: Path) -> list[str]:
    """Returns the stack of a rank that is too stuck to report. A stopped process gives none."""
    with suppress(OSError), log.open(encoding="utf-8", errors="replace") as file:
        file.seek(0, os.SEEK_END)
        os.kill(pid, STACK_SIGNAL)
        time.sleep(0.3)
        main_thread = file.read().rpartition("most recent call first")[2]
        frames = reversed(_DUMPED_FRAME.findall(main_thread))
        return [f"{path}:{line} in {name}" for path, line, name in frames]
    return []


def last_timeout_dump(log: Path) -> tuple[int, bytes] | None:
    """Returns the offset and first lines of the last stack that a hung rank dumped to its log.

    Every start of a run appends to the same log, so these tell one start's dump from another's.
    """
    with suppress(OSError), log.open("rb") as file:
        start = file.seek(max(file.seek(0, os.SEEK_END) - _LONGEST_DUMP, 0))
        if dumps := list(_TIMEOUT_DUMP.finditer(tail := file.read())):
            offset = dumps[-1].start()
            return start + offset, b"\n".join(tail[offset:].split(b"\n", 2)[:2])
    return None


def blame(stalls: Mapping[int, Stall], ranks: int) -> Blame:
    """Finds the ranks that the others wait for. Under NCCL all time out at once, whoever hangs."""
    if silent := [rank for rank in range(ranks) if rank not in stalls]:
        return Blame(silent, "its process is frozen or dead", [])
    awaited = Counter(stall.collective for stall in stalls.values() if stall.collective)
    absent = [rank for rank, stall in stalls.items() if not stall.collective]
    if awaited and absent:
        reason = f"the others wait for it in {awaited.most_common(1)[0][0]}"
        return Blame(absent, reason, stalls[absent[0]].stack)
    places = {rank: (stall.collective, *stall.stack) for rank, stall in stalls.items()}
    usual, count = Counter(places.values()).most_common(1)[0]
    if ranks / 2 < count < ranks:
        odd = [rank for rank, place in places.items() if place != usual]
        return Blame(odd, "its stack differs from the other ranks'", stalls[odd[0]].stack)
    if awaited:
        reason = f"all wait in {' or '.join(awaited)}, so suspect the network or a GPU"
        return Blame([], reason, stalls[0].stack)
    return Blame([0] if ranks == 1 else [], "no collective is open", stalls[0].stack)


class Watchdog:
    """From the first beat on, a rank without progress writes its stacks to its log and exits."""

    def __init__(self, log: Path, hang_timeout: float) -> None:
        self._log, self._timeout = log, hang_timeout
        self._steps: deque[float] = deque(maxlen=9)
        self._last_beat, self._last_report = time.monotonic(), 0.0
        self._is_in_io = self._has_news = False
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_watch, daemon=True)

    def __enter__(self) -> Self:
        self._log.parent.mkdir(parents=True, exist_ok=True)
        self._stacks = self._log.open("a")  # faulthandler keeps it open
        faulthandler.register(STACK_SIGNAL, self._stacks)  # answers even if Python is stuck
        self._thread.start()
        threading.Thread(target=self._exchange_signs, args=[ranks_store()], daemon=True).start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self._ended.set()
        self._thread.join(timeout=5)
        faulthandler.cancel_dump_traceback_later()
        if kind is None:  # else the launcher still needs it
            self._withdraw()

    def beat(self, step_seconds: float | None = None) -> None:
        self._last_beat = time.monotonic()
        if step_seconds:
            self._steps.append(step_seconds)
        # Later than a collective's timeout. It needs no Python, which the rank may be blocking.
        faulthandler.dump_traceback_later(self._timeout + 5, exit=True, file=self._stacks)

    def beat_for_all(self) -> None:
        """Counts as progress on all ranks, for work such as a gather that leaves some idle."""
        self._has_news = True
        self.beat()

    @contextmanager
    def io_in_progress(self) -> Iterator[None]:
        """Keeps every rank from counting this as a hang, for as long as the disk still answers."""
        was_in_io, self._is_in_io = self._is_in_io, True
        try:
            yield
        finally:
            self._is_in_io = was_in_io

    def _keep_watch(self) -> None:
        while not self._ended.wait(min(self._timeout / 10, 1)):
            if self._still_for() < self._patience():
                self._withdraw()
            elif time.monotonic() - self._last_report >= min(self._timeout / 20, 10):
                self._report()

    def _still_for(self) -> float:
        return time.monotonic() - self._last_beat

    def _patience(self) -> float:
        usual = median(self._steps.copy() or [self._timeout])
        return min(max(USUAL_STEPS * usual, LEAST_SECONDS), self._timeout / 2)

    def _exchange_signs(self, connect: Callable[[], Any]) -> None:
        """Tells the other ranks of progress at the storage, and hears of theirs, through the store.

        It has a thread of its own, since a frozen store or disk would hold up the reports.
        """
        store, signs = cache(connect), 0
        while not self._ended.wait(min(self._timeout / 10, 1)):
            is_long = self._still_for() > self._patience() / 2
            gives_one, self._has_news = self._has_news or (self._is_in_io and is_long), False
            with suppress(OSError, RuntimeError):  # the store's rank may be gone
                if gives_one:
                    self._log.touch()  # which a disk that hangs does not answer
                if gives_one or is_long:
                    before, signs = signs, store().add(_SIGNS, int(gives_one))
                    if is_long and signs != before and not self._ended.is_set():
                        self.beat()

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
