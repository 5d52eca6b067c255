"""A lease gives a folder one writer, on a disk or in a bucket, with no help from file locks.

It needs only that a file can be created where none is. Each holder creates the next number, as in
`.lease-7`, and rewrites that file every few seconds. Whoever sees it unchanged for a whole term may
take over. A holder writes only within half a term of its last renewal, so it has stopped by then.
"""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

import psutil

from launcher.diagnostics import LauncherError, RunError

NAME = ".lease"
TERM_SECONDS = 60.0
_RENEWALS_A_TERM = 20
_FILE_BYTES = 1024  # always so many, so that a renewal needs no room on a full disk
_POLL_SECONDS = 0.2
_MOST_SKEW_SECONDS = 900  # S3 refuses a client whose clock is further off

_held: list["Lease"] = []
os.register_at_fork(after_in_child=_held.clear)


class Taken(Exception):
    """Another process holds the lease. The message names it."""


@dataclass(frozen=True)
class Holder:
    """The content of a lease's file."""

    token: str
    host: str
    pid: int
    pid_space: str  # the same wherever that pid means the same process
    term: float
    renewed: float  # by the holder's clock
    is_released: bool = False

    @classmethod
    def this_process(cls) -> Self:
        host, token = socket.gethostname(), uuid.uuid4().hex
        return cls(token, host, os.getpid(), _pid_space(), TERM_SECONDS, time.time())

    @classmethod
    def of(cls, content: bytes) -> Self | None:
        with suppress(ValueError, TypeError):  # it is being written
            return cls(**json.loads(content))
        return None

    def __bytes__(self) -> bytes:
        return json.dumps(asdict(self)).encode().ljust(_FILE_BYTES)

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    @property
    def seconds_left(self) -> float:
        return self.renewed + self.term - time.time()

    @property
    def is_gone(self) -> bool:
        """Whether it has let go, or is known to be dead because it ran on this machine."""
        if self.is_released or self.pid_space != _pid_space():
            return self.is_released
        with suppress(psutil.Error):
            return psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        return not psutil.pid_exists(self.pid)


@dataclass
class Lease:
    """A lease that this process holds, or that its job's rank 0 does."""

    path: Path
    holder: Holder
    is_own: bool = True
    is_lost: bool = False

    def confirm(self) -> None:
        """Returns only if nobody else can have taken over. It asks the storage if it has to."""
        if not self.is_own or abs(time.time() - self.holder.renewed) > self.holder.term / 2:
            self.renew()
        self.raise_if_lost()

    def raise_if_lost(self) -> None:
        if self.is_lost:
            message = f"another job has taken over {self.path.parent}, so this one writes no more"
            hint = f"this one stood still, or was cut off from it, for {self.holder.term:g} s"
            raise RunError.of("lease-lost", message, hint=hint)

    def renew(self, *, releases: bool = False) -> None:
        """Writes, and then looks for a successor, who does the reverse. So one sees the other."""
        renewed = replace(self.holder, renewed=time.time(), is_released=releases)
        if self.is_own and not self._has_a_successor():
            _write(self.path, bytes(renewed))
        if not self._has_a_successor():
            self.holder = renewed

    def _has_a_successor(self) -> bool:
        newest = _newest(self.path.parent, self.path.name.rpartition("-")[0]) or self.path
        holder = Holder.of(_read(newest)) if _number(newest) >= _number(self.path) else None
        is_anothers = holder is not None and holder.token != self.holder.token
        self.is_lost |= is_anothers or _number(newest) > _number(self.path)
        return self.is_lost


def confirm(path: Path) -> None:
    """Raises if this process may no longer write. Call it just before a write to `path`."""
    for lease in tuple(_held):
        if type(lease.path) is type(path) and not path.name.startswith(NAME):
            lease.confirm()
        elif not path.name.startswith(NAME):  # a local file need not wait for a bucket
            lease.raise_if_lost()


@contextmanager
def holding(
    folder: Path, waiting: Callable[[str], object] = str, name: str = NAME
) -> Iterator[Lease]:
    """Holds the folder's lease, or raises `Taken`. It calls `waiting` while it awaits a holder."""
    lease, ended = _take(folder, name, waiting), threading.Event()

    def keep_renewing() -> None:
        while not (ended.wait(lease.holder.term / _RENEWALS_A_TERM) or lease.is_lost):
            with suppress(OSError, LauncherError):  # the next write will tell, if it lasts
                lease.renew()

    (thread := threading.Thread(target=keep_renewing, daemon=True)).start()
    _held.append(lease)
    try:
        yield lease
    finally:
        ended.set()
        if lease in _held:  # else this is a forked child, which holds nothing
            _held.remove(lease)
            thread.join()
            with suppress(OSError, LauncherError):  # it then runs out
                lease.renew(releases=True)


@contextmanager
def in_turn(folder: Path, purpose: str) -> Iterator[None]:
    """Lets one process after another through, for a short task."""
    while True:
        with suppress(Taken), holding(folder, name=f"{NAME}-{purpose}"):
            yield
            return


@contextmanager
def sharing(lease: Lease) -> Iterator[None]:
    """Holds this rank's writes to rank 0's lease, if this rank sees that folder at all."""
    shared, found = replace(lease, is_own=False), Holder.of(_read(lease.path))
    if found and found.token == lease.holder.token:
        _held.append(shared)
    try:
        yield
    finally:
        with suppress(ValueError):
            _held.remove(shared)


def is_held(folder: Path) -> bool:
    """Whether a lease runs, by this machine's clock. It writes nothing, and does not wait."""
    try:
        content = _read(newest) if (newest := _newest(folder, NAME)) else b""
    except OSError:
        return False
    holder = Holder.of(content)
    return not holder.is_gone and holder.seconds_left > 0 if holder else bool(content)


def _take(folder: Path, name: str, waiting: Callable[[str], object]) -> Lease:
    while True:
        old = _newest(folder, name)
        if (last_seen := _outwait(old, waiting) if old else b"") is None:
            continue
        lease = Lease(folder / f"{name}-{_number(old) + 1 if old else 1}", Holder.this_process())
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):  # a rival's, or ours from a request that was repeated
            _write(lease.path, bytes(lease.holder), is_new=True)
        if _read(lease.path) != bytes(lease.holder):
            continue
        if _newest(folder, name) == lease.path and (not old or _read(old) == last_seen):
            if old:
                old.unlink(missing_ok=True)
            return lease
        lease.path.unlink(missing_ok=True)


def _outwait(path: Path, waiting: Callable[[str], object]) -> bytes | None:
    """Returns the file once its holder is gone or silent, or None if it goes. A renewal raises."""
    began = time.monotonic()
    holder = first = Holder.of(content := _read(path))
    term = first.term if first else TERM_SECONDS
    left = first.seconds_left if first else term
    # Clocks may differ, so it is watched for as long as its holder would trust it.
    least = term / _RENEWALS_A_TERM * 3 if left < -_MOST_SKEW_SECONDS else 0.55 * term
    patience = min(max(left, least), term)
    while not (holder and holder.is_gone) and time.monotonic() - began < patience:
        if holder and holder != (first := first or holder):
            raise Taken(str(holder))
        if not (content or path.exists()):  # a rival has taken over, or has withdrawn
            return None
        if time.monotonic() - began > 2 * term / _RENEWALS_A_TERM:
            waiting(f"the lease of {holder or 'a process'} ends within {patience:.0f} s")
        time.sleep(_POLL_SECONDS)
        holder = Holder.of(content := _read(path))
    return content


def _newest(folder: Path, name: str) -> Path | None:
    found = (path for path in folder.glob(f"{name}-*") if path.name[len(name) + 1 :].isdecimal())
    return max(found, key=_number, default=None)


def _number(path: Path) -> int:
    return int(path.name.rpartition("-")[2])


def _read(path: Path) -> bytes:
    with suppress(FileNotFoundError):
        return path.read_bytes()
    return b""


def _write(path: Path, content: bytes, *, is_new: bool = False) -> None:
    """Writes in place, since a mounted bucket cannot rename. A script may have deleted the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    mode = "xb" if is_new else "r+b" if isinstance(path, Path) and path.exists() else "wb"
    with path.open(mode, buffering=0) as file:
        try:
            file.write(content)
        except OSError:
            if is_new:  # an empty file would keep everyone waiting for a term
                path.unlink()
            raise


def _pid_space() -> str:
    """Tells machines, their boots and their containers apart."""
    marks = [socket.gethostname()]
    with suppress(OSError):
        marks.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        marks.append(str(Path("/proc/self/ns/pid").readlink()))
    return " ".join(marks)
