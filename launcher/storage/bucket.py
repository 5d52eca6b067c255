"""Paths in a bucket, and copying, moving and removing folders wherever they lie.

fsspec's own `exists` and `isfile` take any failure for absence. A run would then start afresh over
its checkpoints, so every request here is tried again, and a lasting failure is an error.
"""

import hashlib
import io
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import IO, Any, TypeVar, cast

from launcher.diagnostics import RunError
from launcher.redaction import redact
from launcher.storage import lease
from launcher.storage.hashing import HashingStream
from launcher.storage.remote import BUCKET_SCHEMES, file_system, open_ranges, retrying, version_of

T = TypeVar("T")

# Readers take a folder for whole by these, so they are written last and removed first.
MANIFEST = "manifest.json"
_MARKS = ("fsdp_launcher.json", "adapter_config.json", "config.json", MANIFEST)
_REQUESTS_AT_ONCE = 8
_COPY_BYTES = 2**25
_VERSIONS = ".versions"


def is_in_a_bucket(name: object) -> bool:
    return str(name).startswith(BUCKET_SCHEMES)


def path_of(name: str | Path) -> Path:
    """Returns a path for a name. One in a bucket serves in place of a `Path`, but not for `os`."""
    return cast(Path, BucketPath(str(name).rstrip("/"))) if is_in_a_bucket(name) else Path(name)


def exists(name: str | Path) -> bool:
    return path_of(name).exists() if is_in_a_bucket(name) else os.path.exists(name)


def real_name(name: str | Path) -> str:
    """Returns a name that leads to the same place from any working directory."""
    return str(path_of(name)) if is_in_a_bucket(name) else os.path.realpath(name)


@dataclass(frozen=True, order=True)
class BucketPath:
    """A URL with those methods of `Path` that run folders use. It holds no connection."""

    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: object) -> "BucketPath":
        return BucketPath(f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(self.url.rpartition("/")[0]) if self.url.count("/") > 2 else self

    def with_name(self, name: str) -> "BucketPath":
        return self.parent / name

    def is_relative_to(self, other: object) -> bool:
        return f"{self}/".startswith(f"{other}/")

    def relative_to(self, other: object) -> PurePosixPath:
        return PurePosixPath(self.url.removeprefix(f"{other}/"))

    def resolve(self) -> "BucketPath":
        return self

    absolute = resolve

    def is_symlink(self) -> bool:
        return False

    def mkdir(self, **_: bool) -> None:
        """Does nothing, since a folder is only the beginning of its files' names."""

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def stat(self) -> SimpleNamespace:
        facts = self._request(lambda system, path: system.info(path))
        return SimpleNamespace(st_size=facts["size"], version=version_of(facts))

    def iterdir(self) -> Iterator["BucketPath"]:
        return self._listed(lambda system, path: system.ls(path, detail=False))

    def files(self) -> Iterator["BucketPath"]:
        """Yields the files at any depth below it."""
        return self._listed(lambda system, path: system.find(path))

    def glob(self, pattern: str) -> Iterator["BucketPath"]:
        first, _, rest = pattern.partition("/")
        for each in self.iterdir():
            if fnmatchcase(each.name, first):
                yield from each.glob(rest) if rest else [each]

    def read_bytes(self, start: int | None = None, count: int = 0) -> bytes:
        span = {} if start is None else {"start": start, "end": start + count}
        return self._request(lambda system, path: system.cat_file(path, **span))

    def write_bytes(self, content: bytes, *, is_new: bool = False) -> None:
        mode = "create" if is_new else "overwrite"
        self._change(lambda system, path: system.pipe_file(path, content, mode=mode))

    def touch(self) -> None:
        self.write_bytes(b"")

    def unlink(self, *, missing_ok: bool = True) -> None:
        def remove(system: Any, path: str) -> None:
            with suppress(FileNotFoundError):
                system.rm_file(path)

        self._change(remove)

    @contextmanager
    def open(self, mode: str, buffering: int = -1) -> Iterator[IO[bytes]]:
        """Opens a file to read in ranges, or a small one to write at once."""
        if mode == "rb":
            yield open_ranges(self.stat().st_size, self.read_bytes)
            return
        yield (content := io.BytesIO())
        self.write_bytes(content.getvalue(), is_new=mode == "xb")

    def upload(self, write: Callable[[HashingStream], T]) -> T:
        """Calls `write` with a stream to the file, and anew for as long as the upload fails.

        Where there is no file yet, the request can only create one. A job that is frozen just
        before it sends that may wake up after a takeover, and must not replace a file of the other
        job's checkpoint. So an upload that has landed without an answer is not sent again either.
        """
        sent: dict[str, T] = {}  # the last attempt's result by its checksum, if it may have landed

        def attempt(system: Any, path: str) -> T:
            is_there = system.exists(path)
            if is_there and sent:
                with system.open(path, "rb") as stored:
                    if (checksum := hashlib.file_digest(stored, "sha256").hexdigest()) in sent:
                        return sent[checksum]
            sent.clear()
            file = system.open(path, "wb" if is_there else "xb")
            try:
                result = write(stream := HashingStream(file))
                self._confirm_the_lease()
                sent[stream.checksum] = result
                if stream.tell():
                    file.close()
                else:  # s3fs would write an empty file whatever is there
                    _abandon(file)
                    system.pipe_file(path, b"", mode="overwrite" if is_there else "create")
            except BaseException as failure:
                # Once a multipart upload has begun, it is what was not found, and not the bucket.
                is_lost = isinstance(failure, FileNotFoundError) and getattr(file, "mpu", None)
                _abandon(file)
                if is_lost or isinstance(failure, FileExistsError):  # neither would be tried again
                    raise OSError(f"the upload was not completed: {failure}") from None
                raise
            return result

        return self._change(attempt)

    def copy_to(self, target: "BucketPath") -> None:
        target._change(lambda system, path: system.cp_file(file_system(self.url)[1], path))

    def _kind(self) -> str | None:
        with suppress(FileNotFoundError):
            return self._request(lambda system, path: system.info(path))["type"]
        return None

    def _listed(self, names_in: Callable[[Any, str], Iterable[str]]) -> Iterator["BucketPath"]:
        prefix = f"{file_system(self.url)[1]}/"
        with suppress(FileNotFoundError):
            for name in sorted(self._request(names_in)):
                # A console's empty folder ends in a slash, and `..` would lead out of a download.
                inner = name.removeprefix(prefix)
                if name.startswith(prefix) and not {"", ".."} & set(inner.split("/")):
                    yield self / inner

    def _change(self, action: Callable[[Any, str], T]) -> T:
        def if_allowed(system: Any, path: str) -> T:
            self._confirm_the_lease()
            return action(system, path)

        try:
            return self._request(if_allowed, is_patient=not self.name.startswith(lease.NAME))
        except FileNotFoundError as failure:
            raise self._failure(failure) from None

    def _confirm_the_lease(self) -> None:
        try:
            lease.confirm(cast(Path, self))
        except RunError as failure:
            if failure.diagnostics[0].code == "bucket-failed":  # it may hold once the outage ends
                raise ConnectionError("the lease cannot be renewed") from None
            raise

    def _request(self, action: Callable[[Any, str], T], *, is_patient: bool = False) -> T:
        try:
            return retrying(lambda: action(*file_system(self.url)), is_patient=is_patient)
        except FileNotFoundError as missing:
            raise FileNotFoundError(2, str(missing), self.url) from None
        except FileExistsError:
            raise
        except OSError as failure:
            raise self._failure(failure) from None

    def _failure(self, cause: OSError) -> RunError:
        message = redact(f"cannot use {self}: {cause.strerror or cause}")
        hint = "check the bucket's name and your credentials; what it holds is intact"
        return RunError.of("bucket-failed", message, hint=hint)


def _abandon(file: Any) -> None:
    file.closed = True  # or it would publish the part that it has
    with suppress(Exception):
        file.discard()


def files_in(folder: Path) -> list[Path]:
    """Returns the files at any depth in a folder, with those that mark it as whole last."""
    found: Any = folder.files() if isinstance(folder, BucketPath) else folder.rglob("*")
    files = [each for each in found if isinstance(each, BucketPath) or each.is_file()]
    return sorted(files, key=lambda path: _MARKS.index(path.name) if path.name in _MARKS else -1)


def copy_file(source: Path, target: Path) -> None:
    def write(stream: IO[bytes] | HashingStream) -> None:
        with source.open("rb") as content:
            shutil.copyfileobj(content, stream, _COPY_BYTES)

    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(source, BucketPath) and isinstance(target, BucketPath):
        source.copy_to(target)
    elif isinstance(target, BucketPath):
        target.upload(write)
    elif isinstance(source, BucketPath):
        with target.open("wb") as stream:
            write(stream)
    else:
        shutil.copy2(source, target)


def copy_tree(source: Path, target: Path) -> None:
    if is_in_a_bucket(source) or is_in_a_bucket(target):
        _for_each(files_in(source), lambda each: copy_file(each, target / each.relative_to(source)))
    else:
        shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)


def move_tree(source: Path, target: Path) -> None:
    lease.confirm(source)
    target.parent.mkdir(parents=True, exist_ok=True)
    if is_in_a_bucket(source):
        copy_tree(source, target)
        remove_tree(source)
    else:
        shutil.move(source, target)


def remove_tree(folder: Path) -> None:
    lease.confirm(folder)
    if is_in_a_bucket(folder):
        _for_each(files_in(folder)[::-1], lambda each: each.unlink())
    else:
        shutil.rmtree(folder)


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields a local folder whose files then go to `folder`. On a disk that is `folder` itself."""
    if not is_in_a_bucket(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(dir=local_root()) as local:
        yield Path(local)
        copy_tree(Path(local), folder)


@contextmanager
def uploading_a_model(folder: Path) -> Iterator[Path]:
    """Yields a local folder to fill. An earlier model stays until all of that is in the bucket."""
    with filling(upload_of(folder)) as local:
        yield local
        names = [each.relative_to(local).as_posix() for each in files_in(local)]
        (local / MANIFEST).write_text(json.dumps(names))
    if not finish_upload(folder):
        raise OSError("a file of its upload has been deleted")


def upload_of(model: Path) -> Path:
    return model.with_name(f".{model.name}.partial")


def finish_upload(model: Path) -> bool:
    """Puts a model's upload in its place if it is whole, and else drops it. It may be repeated.

    No single file tells that it is whole, since a job that has lost its lease may add one late.
    """
    upload = upload_of(model)
    found, manifest = set(files_in(upload)), upload / MANIFEST
    names = json.loads(manifest.read_bytes()) if manifest in found else []
    listed = [upload / name for name in names]
    if is_whole := bool(listed) and found.issuperset(listed):
        for pattern in (*reversed(_MARKS), "model*.safetensors*"):  # the user's files stay
            for old in model.glob(pattern):
                old.unlink()
        _for_each(listed, lambda each: copy_file(each, model / each.relative_to(upload)))
    remove_tree(upload)
    return is_whole


def _for_each(files: list[Path], action: Callable[[Path], None]) -> None:
    """Acts on many files at once, but on each mark by itself and in its turn."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        waiting: list[Path] = []
        for path in [*files, None]:
            if path is None or path.name in _MARKS:
                list(pool.map(action, waiting))
                list(map(action, filter(None, [path])))
                waiting = []
            else:
                waiting.append(path)


def local_root() -> Path:
    """Returns the folder for this machine's copies of what lies in buckets."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fsdp-launcher")
    root.mkdir(parents=True, exist_ok=True)
    return root.resolve()


def local_place(path: Path) -> Path:
    return local_root() / "buckets" / str(path).replace("://", "/", 1)


def url_of(local: Path) -> str | None:
    """Returns the URL of which this is the local copy, if it is one."""
    for folder in local.parents:
        if folder.parts[-2:] == ("fsdp-launcher", "buckets") and folder.parent == local_root():
            return local.relative_to(folder).as_posix().replace("/", "://", 1)
    return None


def local_copy(name: str) -> str:
    """Downloads what has changed of a model's folder, and returns the copy. Other names stay."""
    if not is_in_a_bucket(name):
        return name
    source, copy = path_of(name), local_place(path_of(name))
    names = (each.relative_to(source).as_posix() for each in files_in(source))
    wanted = [each for each in names if not each.startswith((".", "checkpoint"))]
    with lease.in_turn(copy, "download"):
        notes = copy / _VERSIONS
        for note in files_in(notes):
            if (gone := note.relative_to(notes).as_posix()) not in wanted:
                (copy / gone).unlink(missing_ok=True)
        for each in wanted:
            path, note, version = copy / each, notes / each, repr((source / each).stat())
            if not (path.exists() and note.exists() and note.read_text() == version):
                note.unlink(missing_ok=True)
                path.unlink(missing_ok=True)  # a running job may have it mapped
                copy_file(source / each, path)
                note.parent.mkdir(parents=True, exist_ok=True)
                note.write_text(version)
    return str(copy)
