"""What ranks say of themselves when they stand still, and which of them holds up the others."""

import json
import os
import re
import signal
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from launcher.runs.files import write_json

STACK_SIGNAL = signal.SIGUSR2
_DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_TIMEOUT_DUMP = re.compile(rb"Timeout \([^()\n]+\)!\n")  # faulthandler's heading
_LONGEST_DUMP = 2**20  # 100 threads of 100 frames


@dataclass(frozen=True)
class Stall:
    attempt: str  # tells it from one that killed ranks left behind
    seconds: float  # since the rank's last progress
    collective: str | None  # the oldest that it has begun and not finished
    stack: list[str]  # the innermost frame last

    def write(self, log: Path) -> None:
        with suppress(OSError):  # the disk may be what is wrong
            write_json(stall_path(log), asdict(self))


@dataclass(frozen=True)
class Blame:
    ranks: list[int]  # none, if all stand at the same place
    reason: str
    stack: list[str]


def stall_path(log: Path) -> Path:
    return log.with_suffix(".stall.json")


def read_stalls(log_of: Callable[[int], Path], ranks: int, attempt: str) -> dict[int, Stall]:
    stalls = {}
    for rank in range(ranks) if any(log_of(0).parent.glob("*.stall.json")) else ():
        with suppress(OSError, ValueError, TypeError):
            stalls[rank] = Stall(**json.loads(stall_path(log_of(rank)).read_bytes()))
    return {rank: stall for rank, stall in stalls.items() if stall.attempt == attempt}


def ask_for_stack(pid: int, log: Path) -> list[str]:
    """Of a rank too stuck to report. One that is stopped outright gives none."""
    with suppress(OSError), log.open(encoding="utf-8", errors="replace") as file:
        file.seek(0, os.SEEK_END)
        os.kill(pid, STACK_SIGNAL)
        time.sleep(0.3)
        main_thread = file.read().rpartition("most recent call first")[2]
        return [f"{f}:{line} in {name}" for f, line, name in _DUMPED_FRAME.findall(main_thread)][
            ::-1
        ]
    return []


def last_timeout_dump(log: Path) -> tuple[int, bytes] | None:
    """The offset and first lines of the last stack that a rank dumped because it had hung.

    Every start of a run appends to the same log, so these tell one start's dump from another's.
    """
    with suppress(OSError), log.open("rb") as file:
        start = file.seek(max(file.seek(0, os.SEEK_END) - _LONGEST_DUMP, 0))
        if dumps := list(_TIMEOUT_DUMP.finditer(tail := file.read())):
            offset = dumps[-1].start()
            return start + offset, b"\n".join(tail[offset:].split(b"\n", 2)[:2])
    return None


def blame(stalls: Mapping[int, Stall], ranks: int) -> Blame:
    """Who times out first says nothing: under NCCL all do at once."""
    if silent := [rank for rank in range(ranks) if rank not in stalls]:
        return Blame(silent, "it is frozen or gone", [])
    awaited = Counter(stall.collective for stall in stalls.values() if stall.collective)
    absent = [rank for rank, stall in stalls.items() if not stall.collective]
    if awaited and absent:
        reason = f"the others wait for it in {awaited.most_common(1)[0][0]}"
        return Blame(absent, reason, stalls[absent[0]].stack)
    places = {rank: (stall.collective, *stall.stack) for rank, stall in stalls.items()}
    usual, count = Counter(places.values()).most_common(1)[0]
    if ranks / 2 < count < ranks:
        odd = [rank for rank, place in places.items() if place != usual]
        return Blame(odd, "it is not where the others are", stalls[odd[0]].stack)
    if awaited:
        reason = f"all wait in {' or '.join(awaited)}, so suspect the network or a GPU"
        return Blame([], reason, stalls[0].stack)
    return Blame([0] * (ranks == 1), "no collective is open", stalls[0].stack)
