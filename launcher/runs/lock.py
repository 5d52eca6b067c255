"""Keeping two runs out of one folder, and saying which process is in it."""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from launcher.diagnostics import LauncherError
from launcher.runs.files import cannot_write_to

LOCK_FILES = _LOCK, _HOLDER = ".lock", ".lock-holder"  # filelock empties its own file


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system drops the lock with its process, so it cannot go stale."""
    lock, holder = FileLock(folder / _LOCK), folder / _HOLDER
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=2)  # the ranks of a killed launcher take a moment to follow it
    except Timeout:
        raise _in_use(folder) from None
    except OSError as failure:
        raise cannot_write_to(folder, failure) from None
    try:
        with suppress(OSError):
            holder.write_text(f"process {os.getpid()} on {socket.gethostname()}", encoding="utf-8")
        yield
    finally:
        with suppress(OSError):
            holder.unlink()
        lock.release()


def is_locked(folder: Path) -> bool:
    """It writes nothing, so it works on other people's runs too."""
    try:
        with (folder / _LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False


def _in_use(folder: Path) -> LauncherError:
    message = f"another run is writing to {folder}"
    with suppress(OSError):
        message += f": {(folder / _HOLDER).read_text(encoding='utf-8')} holds its lock"
    hint = "stop it (`kill -9` if it is frozen), or choose another --output_dir"
    return LauncherError.of("folder-in-use", message, hint=hint)
