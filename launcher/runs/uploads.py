"""The files of a run in a bucket that grow or change: its record, metrics, logs and trackers'.

A bucket cannot append, and training must not wait for it. So they are written on the machine, and a
thread uploads each that has changed.
"""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from launcher.diagnostics import LauncherError
from launcher.storage.bucket import copy_file, files_in

_JOURNAL = "-journal"
_LEAST_PAUSE_SECONDS = 5.0
_PAUSE_TO_WORK = 20  # so that a long metrics.jsonl is sent more rarely


class Uploader:
    """Keeps the files and folders with these names in the bucket as they are in `local`."""

    def __init__(self, local: Path, bucket: Path, names: Iterable[str]) -> None:
        self.local, self._bucket, self._names = local, bucket, tuple(names)
        self._sent: dict[Path, tuple[int, int]] = {}
        self._one_at_a_time, self._ended = threading.Lock(), threading.Event()

    def __enter__(self) -> Self:
        """Starts from what the bucket holds, since an earlier start may have been elsewhere."""
        for name in self._names:
            if (self.local / name).is_file():
                (self.local / name).unlink()
            for remote in _files_at(self._bucket / name):
                copy_file(remote, local := self.local / remote.relative_to(self._bucket))
                self._sent[local] = _stamp(local)
        threading.Thread(target=self._keep_uploading, daemon=True).start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self._ended.set()
        try:
            self.flush()
        except LauncherError:
            if kind is None:  # else the first cause is the one to tell
                raise

    def flush(self) -> None:
        """Returns once all that was written before the call is in the bucket."""
        with self._one_at_a_time:
            paths = [path for name in self._names for path in _files_at(self.local / name)]
            for path in paths:
                with suppress(FileNotFoundError):  # it was a tracker's temporary file
                    self._send(path)

    def _send(self, path: Path) -> None:
        """Uploads a file that has changed. A tracker's SQLite file waits for its commit to end.

        Its journal stays here, since a stale one would roll a later version back.
        """
        if path.name.endswith(_JOURNAL) or (stamp := _stamp(path)) == self._sent.get(path):
            return
        content = path.read_bytes()
        is_torn = content.startswith(b"SQLite format") and (
            Path(f"{path}{_JOURNAL}").exists() or _stamp(path) != stamp
        )
        if not is_torn:
            (self._bucket / path.relative_to(self.local)).write_bytes(content)
            self._sent[path] = stamp

    def _keep_uploading(self) -> None:
        pause = _LEAST_PAUSE_SECONDS
        while not self._ended.wait(pause):
            began = time.monotonic()
            with suppress(LauncherError):  # the next checkpoint will tell, if it lasts
                self.flush()
            pause = min(max(_PAUSE_TO_WORK * (time.monotonic() - began), _LEAST_PAUSE_SECONDS), 600)


def _files_at(path: Path) -> list[Path]:
    return [path] if path.is_file() else [e for e in files_in(path) if not e.is_symlink()]


def _stamp(path: Path) -> tuple[int, int]:
    return path.stat().st_mtime_ns, path.stat().st_size
