"""Files at fsspec URLs: listing them, and reading them with retries.

No file system object is kept, since those of the object stores do not survive a fork.
"""

import glob
import io
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import IO, Any, TypeVar

from launcher.diagnostics import LauncherError
from launcher.libraries import require_extra

T = TypeVar("T")

RETRY_PAUSES = (0.5, 1, 2, 4, 8, 16, 32)  # in seconds, on top of the client library's own
BUCKET_SCHEMES = ("s3://", "s3a://", "gs://", "gcs://", "az://", "abfs://")
FROM_THE_ENVIRONMENT = "credentials come from the environment, as for the store's own tools"
_ABSENT = (403, 404, 410)  # S3 says 403 of a missing key to whoever may not list
_BUFFER_BYTES = 2**21
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "LastModified")


def is_url(name: object) -> bool:
    return "://" in str(name) and not os.path.exists(str(name))


def file_system(url: str) -> tuple[Any, str]:
    """Returns the URL's file system and its path there. It caches no listing: others write too."""
    import fsspec

    if url.startswith(BUCKET_SCHEMES) and re.match(r"\w+://[^/]*:.*@", url):
        # The client would take it for the bucket's name, and quote it in its error.
        message = f"the URL of {url.rpartition('@')[2]} takes no password"
        raise LauncherError.of("bad-value", message, hint=FROM_THE_ENVIRONMENT)
    if url.startswith(("s3://", "s3a://")) and not find_spec("s3fs"):
        require_extra("s3fs", extra="s3")
    try:
        return fsspec.core.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as unknown:
        message = f"cannot open {url}: {unknown}"
        raise LauncherError.of("no-path", message, hint="install its package for fsspec") from None


def retrying(action: Callable[[], T], *, is_patient: bool = False) -> T:
    """Calls `action` until it succeeds, for a minute or for ten. Its last failure is an OSError."""
    for pause in (*RETRY_PAUSES, *RETRY_PAUSES[-1:] * 17 * is_patient, None):
        try:
            return action()
        except (FileNotFoundError, FileExistsError, PermissionError, LauncherError):
            raise
        except Exception as failure:  # each store's client has classes of its own
            if pause is None or "NoCredentials" in type(failure).__name__:
                raise OSError(f"{type(failure).__name__}: {failure}") from None
            time.sleep(pause)
    raise AssertionError


@dataclass(frozen=True, order=True)
class RemoteFile:
    """A file at a URL, with those parts of `Path` that the readers of data use."""

    url: str
    size: int
    version: str  # changes with its content, if the store tells

    @property
    def name(self) -> str:
        return self.url.partition("?")[0].rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def relative_to(self, root: object) -> PurePosixPath:
        return PurePosixPath(self.url.removeprefix(str(root)).lstrip("/"))

    def open(self, mode: str = "rb") -> IO[bytes]:
        return open_ranges(self.size, partial(read_range, self))

    def __str__(self) -> str:
        return self.url


File = Path | RemoteFile


def size_of(file: File) -> int:
    return file.size if isinstance(file, RemoteFile) else file.stat().st_size


def read_range(file: File, start: int, count: int) -> bytes:
    """Returns exactly these bytes of a file, or raises an OSError."""

    def read() -> bytes:
        if isinstance(file, RemoteFile):
            system, path = file_system(file.url)
            return system.cat_file(path, start=start, end=start + count)
        with file.open("rb", buffering=0) as opened:
            return os.pread(opened.fileno(), count, start)

    found = retrying(read) if count else b""
    if len(found) != count or _is_replaced(file):
        raise OSError(f"it has changed, or its server cannot send a part: no bytes {start:,} on")
    return found


def _is_replaced(file: File) -> bool:
    """Only a bucket's files are asked about: the Hub's have a revision, and it limits requests."""
    if not (isinstance(file, RemoteFile) and file.url.startswith(BUCKET_SCHEMES)):
        return False
    system, path = file_system(file.url)
    return version_of(retrying(lambda: system.info(path))) != file.version


def list_remote(url: str) -> list[RemoteFile]:
    """Returns the file at the URL, all files below it, or those that it matches as a glob."""
    system, path = file_system(url)
    is_on_the_web = url.startswith("http")  # which has no listing, and whose query is no glob

    def find() -> dict[str, Any]:
        if not is_on_the_web:
            return system.find(path, detail=True)
        try:
            return {path: system.info(path)}
        except FileNotFoundError as failure:  # fsspec says so of any failure
            if getattr(failure.__cause__, "status", None) in _ABSENT:
                raise
            raise OSError(failure.__cause__) from None

    files, is_a_glob = [], glob.has_magic(path) and not is_on_the_web
    for name, facts in _glob(system, path) if is_a_glob else retrying(find).items():
        if facts["type"] == "file" and not name.endswith("/"):
            if facts["size"] is None:
                raise OSError("its server does not tell its size")
            files.append(
                RemoteFile(system.unstrip_protocol(name), facts["size"], version_of(facts))
            )
    return sorted(files)


def _glob(system: Any, path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the matches. fsspec's own glob silently leaves out a folder whose listing fails."""
    from fsspec.utils import glob_translate

    root = re.split(r"[*?[]", path)[0].rpartition("/")[0]
    pattern = path.removeprefix(f"{root}/")
    waiting, regex = [(root, "")], re.compile(glob_translate(pattern))
    while waiting:
        folder, inner = waiting.pop()
        for facts in retrying(partial(system.ls, folder, detail=True)):
            name = facts["name"].rstrip("/")
            relative = inner + name.rpartition("/")[2]
            may_go_deeper = "**" in pattern or relative.count("/") < pattern.count("/")
            if facts["type"] == "directory" and name != folder and may_go_deeper:
                waiting.append((name, f"{relative}/"))
            if regex.match(relative):
                yield facts["name"], facts


def version_of(facts: dict[str, Any]) -> str:
    return next((str(facts[key]) for key in _VERSION_KEYS if key in facts), "")


def open_ranges(size: int, read: Callable[[int, int], bytes]) -> IO[bytes]:
    """Opens a file that is read a range at a time, so that a failed read is tried again alone."""
    return io.BufferedReader(_Ranges(size, read), _BUFFER_BYTES)


class _Ranges(io.RawIOBase):
    def __init__(self, size: int, read: Callable[[int, int], bytes]) -> None:
        self._size, self._read, self._position = size, read, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(min(len(buffer), self._size - self._position), 0)
        content = self._read(self._position, count) if count else b""
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0)) or b""
