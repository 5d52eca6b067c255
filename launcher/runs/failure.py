"""Why a run ended badly, as data. Nobody has to read its output to find out."""

import errno
import json
import os
import re
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from launcher.diagnostics import Diagnostic, LauncherError, RunError, error
from launcher.redaction import redact
from launcher.runs.files import write_atomically

# Names a file for the failure, which also gets a refusal that comes before there is a run folder.
REPORT_VARIABLE = "LAUNCHER_FAILURE_FILE"
NO_FAILURE = dict.fromkeys(["failure", "failure_code", "failure_rank", "failure_machine"])
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# Only torch's GPU allocator has a type for it. Its CPU allocator, the driver, cuBLAS, cuDNN and
# NCCL, which all allocate for themselves, come as a RuntimeError.
_OUT_OF_MEMORY = re.compile(
    r"out[ _]of[ _]memory|can(no|')t allocate memory|MemoryError|bad_alloc|_ALLOC(ATION)?_FAILED"
    r"|cudaErrorMemoryAllocation|Failed to (CUDA )?(host )?[cm]?alloc",
    re.IGNORECASE,
)
_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_PEER_IS_GONE = re.compile(r"(closed|reset) by peer|remote process exited|ncclRemoteError")


@dataclass(frozen=True)
class Failure:
    """The cause of a run's end: an exit status, diagnostics, and where it arose."""

    status: int
    diagnostics: tuple[Diagnostic, ...]
    rank: int | None = None  # None when it is the whole job's
    machine: int | None = None
    stack: str = ""
    timed_out: bool = False
    is_echo: bool = False  # a broken connection, so another rank or machine has the cause
    time: float = field(default_factory=time.time)

    @classmethod
    def of(cls, raised: BaseException, rank: int, machine: int) -> Self:
        if isinstance(raised, LauncherError):
            return cls(raised.exit_status, raised.diagnostics)
        if full := full_disk(raised):
            return cls(1, full.diagnostics, rank, machine)
        message = traceback.format_exception_only(raised)[0].strip()[:1000]
        code = "out-of-memory" if is_out_of_memory(raised) else "rank-failed"
        return cls(
            status=1,
            diagnostics=(error(code, f"rank {rank} failed: {message}"),),
            rank=rank,
            machine=machine,
            stack=redact("".join(traceback.format_exception(raised))),
            timed_out=isinstance(raised, RuntimeError) and bool(_TIMED_OUT.search(message)),
            is_echo=isinstance(raised, RuntimeError) and bool(_PEER_IS_GONE.search(message)),
        )

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        fields = json.loads(text)
        found = error(fields["failure_code"], fields["failure"])
        return cls(fields["status"], (found,), fields["failure_rank"], fields["failure_machine"])

    @property
    def code(self) -> str:
        return next(found.code for found in self.diagnostics if found.severity == "error")

    def __str__(self) -> str:
        return str(LauncherError(*self.diagnostics))

    def fields(self) -> dict[str, Any]:
        """Returns the four `failure` keys of run.json."""
        return dict(zip(NO_FAILURE, (str(self), self.code, self.rank, self.machine), strict=True))

    def to_json(self) -> str:
        return json.dumps({"status": self.status, **self.fields()})


def is_out_of_memory(raised: BaseException) -> bool:
    """Whether an exception, or one that it was raised from, tells of a failed allocation."""
    if _OUT_OF_MEMORY.search(traceback.format_exception_only(raised)[0]):
        return True
    return raised.__cause__ is not None and is_out_of_memory(raised.__cause__)


def full_disk(raised: BaseException) -> RunError | None:
    """Returns the error `disk-full` if that is what was raised. Any write may meet it."""
    if not (isinstance(raised, OSError) and raised.errno in NO_ROOM):
        return None
    message = f"cannot write {raised.filename or 'to the disk'}: {raised.strerror}"
    return RunError.of(
        "disk-full", message, hint="checkpoints are intact; free some space, then --resume"
    )


def leave_report(failure: Failure) -> None:
    """Writes the failure to the file that the environment names, if it names one."""
    if path := os.environ.get(REPORT_VARIABLE):
        with suppress(OSError):  # the failure may be a full disk
            write_atomically(Path(path), failure.to_json())


def take_report(path: Path) -> Failure | None:
    if not path.exists():
        return None
    failure = Failure.from_json(path.read_bytes())
    path.unlink()
    return failure
