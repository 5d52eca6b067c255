"""What the launcher adds to a rank's failure: where its log is, and what to try next."""

import re
import signal
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from launcher.config.settings import Settings
from launcher.diagnostics import Diagnostic, error, warning
from launcher.distributed.watchdog import Blame
from launcher.launch.work import Work
from launcher.runs.failure import Failure

_FRAMES_SHOWN = 8
_KERNEL_COUNTS = Path("/proc/vmstat")


def from_exception(raised: BaseException, rank: int, work: Work) -> Failure:
    failure, log = Failure.of(raised, rank, work.settings.machine_of(rank)), work.log_of(rank)
    if not failure.stack:
        return failure
    if log and log.exists():
        try:
            with log.open("a", encoding="utf-8") as file:
                file.write(failure.stack)
            failure = replace(failure, stack="")
        except OSError:  # the disk is full, so the stack goes to the screen
            log = None
    hint = work.for_a_lack_of_memory if failure.code == "out-of-memory" else None
    return replace(failure, diagnostics=(error(failure.code, f"{failure}{_see(log)}", hint=hint),))


def from_exit(code: int, rank: int, work: Work, *, is_starved: bool) -> Failure:
    """For a rank that ended without a word. `is_starved` if the system has killed for memory."""
    settings, log = work.settings, work.log_of(rank)
    machine = settings.machine_of(rank)
    if code > 0:
        found = error("rank-failed", f"rank {rank} exited with status {code}{_see(log)}")
        return Failure(code, (found,), rank, machine)
    name = signal.Signals(-code).name
    message = f"rank {rank} was killed by {name}{_see(log)}"
    found = error("rank-crashed", message)
    if -code == signal.SIGKILL and is_starved:
        message = f"the system killed rank {rank} for a lack of memory{_see(log)}"
        found = error("out-of-memory", message, hint=work.for_a_lack_of_memory)
    elif -code == signal.SIGKILL:
        hint = f"if the system ran out of memory, {work.for_a_lack_of_memory}"
        found = error("rank-killed", message, hint=hint)
    return Failure(1, (found,), rank, machine, time=0)  # before the errors that it gives the others


def hang(culprit: Blame, settings: Settings, log_of: Callable[[int], Path | None]) -> Failure:
    rank = next(iter(culprit.ranks), None)
    what = f"hung: no progress for {settings.hang_timeout:g} s"
    message = _accusation(culprit, what, settings, log_of)
    found = error("rank-hung", message, hint="if it is only slow, raise --hang_timeout")
    return Failure(1, (found,), rank, None if rank is None else settings.machine_of(rank))


def stall(
    culprit: Blame, seconds: float, settings: Settings, log_of: Callable[[int], Path | None]
) -> Diagnostic:
    message = _accusation(culprit, f"made no progress for {seconds:.0f} s", settings, log_of)
    hint = f"the job ends after --hang_timeout, {settings.hang_timeout:g} s"
    return warning("rank-stalled", message, hint=hint)


def _accusation(
    culprit: Blame, what: str, settings: Settings, log_of: Callable[[int], Path | None]
) -> str:
    who = f"rank {', '.join(map(str, culprit.ranks))}" if culprit.ranks else "all ranks"
    if culprit.ranks and settings.num_machines > 1:
        machines = sorted({settings.machine_of(rank) for rank in culprit.ranks})
        who += f" on machine {', '.join(map(str, machines))}"
    frames = "".join(f"\n    {frame}" for frame in culprit.stack[-_FRAMES_SHOWN:])
    return f"{who} {what}; {culprit.reason}{frames}{_see(log_of(next(iter(culprit.ranks), 0)))}"


def kills_for_memory() -> int:
    """Linux's count, since it started."""
    counts = _KERNEL_COUNTS.read_text() if _KERNEL_COUNTS.exists() else ""
    return sum(map(int, re.findall(r"^oom_kill (\d+)", counts, re.MULTILINE)))


def _see(log: Path | None) -> str:
    return f"\n  log: {log}" if log and log.exists() else ""
