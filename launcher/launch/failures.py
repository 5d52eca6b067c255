"""Why a rank ended, in a form that can travel to the launcher and be told once."""

import re
import signal
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from launcher.config.settings import Settings
from launcher.diagnostics import Diagnostic, LauncherError, error

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|MemoryError", re.IGNORECASE)
_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)


@dataclass(frozen=True)
class Failure:
    status: int
    diagnostics: tuple[Diagnostic, ...]
    stack: str = ""
    timed_out: bool = False
    time: float = field(default_factory=time.time)

    def __str__(self) -> str:
        return str(LauncherError(*self.diagnostics))


def from_exception(
    raised: BaseException, rank: int, settings: Settings, log: Path | None
) -> Failure:
    if isinstance(raised, LauncherError):
        return Failure(raised.exit_status, raised.diagnostics)
    said = traceback.format_exception_only(raised)[0].strip()[:1000]
    stack = "".join(traceback.format_exception(raised))
    code, hint = "rank-failed", None
    if _OUT_OF_MEMORY.search(said):
        code, hint = "out-of-memory", next_thing_to_try(settings)
    timed_out = isinstance(raised, RuntimeError) and bool(_TIMED_OUT.search(said))
    if log and log.exists():
        try:
            with log.open("a", encoding="utf-8") as file:
                file.write(stack)
            stack = ""
        except OSError:  # the disk is full, so the stack goes to the screen
            log = None
    found = error(code, f"rank {rank} failed: {said}{_see(log)}", hint=hint)
    return Failure(1, (found,), stack, timed_out)


def from_exit(code: int, rank: int, settings: Settings, log: Path | None) -> Failure:
    """For a rank that ended without a word."""
    if code > 0:
        message = f"rank {rank} exited with status {code}{_see(log)}"
        hung = log and log.exists() and b"Timeout (" in log.read_bytes()[-65536:]
        if hung:
            return hang([rank], settings, log)
        return Failure(code, (error("rank-failed", message),))
    name = signal.Signals(-code).name
    hint = None
    if -code == signal.SIGKILL:
        hint = f"if the system ran out of memory, {next_thing_to_try(settings)}"
    found = error("rank-killed", f"rank {rank} was killed by {name}{_see(log)}", hint=hint)
    return Failure(1, (found,), time=0)  # before the errors that its death gives the others


def hang(ranks: Sequence[int], settings: Settings, log: Path | None) -> Failure:
    names = ", ".join(map(str, ranks))
    message = f"rank {names} hung: no progress for {settings.hang_timeout:g} s{_see(log)}"
    return Failure(
        1, (error("rank-hung", message, hint="if it is only slow, raise --hang_timeout"),)
    )


def next_thing_to_try(settings: Settings) -> str:
    if settings.mesh.replicas > 1 or not settings.fsdp_sharding_strategy.reshards:
        change = "--fsdp_sharding_strategy FULL_SHARD"
    elif settings.fsdp_auto_wrap_policy == "NO_WRAP":
        change = "--fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP"
    elif not settings.fsdp_activation_checkpointing:
        change = "--fsdp_activation_checkpointing true"
    elif not settings.fsdp_offload_params:
        change = "--fsdp_offload_params true"
    else:
        change = "LoRA or more ranks"
    return f"try {change}, or a smaller batch with more accumulation; `launcher plan` compares them"


def _see(log: Path | None) -> str:
    return f"\n  log: {log}" if log and log.exists() else ""
