"""Writes that a reader sees whole or not at all, and reads that respect format versions.

A metrics.jsonl may have any length, so parts of it can be read. Its steps rise line by line.
"""

import json
import os
import shutil
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import IO, Any

from launcher.diagnostics import LauncherError
from launcher.storage import lease
from launcher.storage.bucket import (
    is_in_a_bucket,
)

Row = dict[str, Any]


def write_atomically(path: Path, text: str) -> None:
    lease.confirm(path)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with _named(path), partial.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_new(path: Path, text: str) -> None:
    """Writes a file for the user, and refuses to replace one of theirs."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8", newline="") as file:
            file.write(text)
    except OSError as failure:
        raise LauncherError.of("unwritable", f"cannot write {path}: {failure.strerror}") from None


def as_json(content: Any, indent: int | None = None) -> str:
    """Returns JSON text in which NaN and infinity, which JSON lacks, are null."""
    return json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None), indent=indent)


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, as_json(content, indent=2) + "\n")


def append_line(path: Path, row: dict[str, Any]) -> None:
    lease.confirm(path)
    with _named(path), path.open("a", encoding="utf-8") as file:
        file.write(as_json(row) + "\n")


@contextmanager
def _named(path: Path) -> Iterator[None]:
    """Adds the path to the error of a failed write, which names no file."""
    try:
        yield
    except OSError as failure:
        failure.filename = str(path)
        raise


def read_versioned(path: Path, known_version: int) -> dict[str, Any]:
    """Reads a JSON file, and refuses a newer format. Damage raises OSError or ValueError."""
    content = json.loads(path.read_bytes())
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise ValueError(f"{path.name} has no format_version")
    if version > known_version:
        message = f"{path} has format version {version}, and this release knows {known_version}"
        hint = "upgrade fsdp-launcher"
        raise LauncherError.of("newer-format", message, hint=hint)
    return content


def sync(path: Path) -> None:
    """Makes a file, or a rename inside a folder, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        sync(path)


@contextmanager
def appearing_whole(folder: Path) -> Iterator[Path]:
    """Yields a hidden folder to fill. Once all of it is on the disk, it replaces `folder`.

    The old folder is deleted only after the new one has its name. No rename replaces a folder that
    has content, so it takes two, and `finish_replacing` makes up for a kill between them.
    """
    folder = Path(os.path.realpath(folder))
    new, old = _new_and_old(folder)
    lease.confirm(folder)
    _clean_up_beside(folder)
    new.mkdir(parents=True)
    try:
        yield new
        sync_tree(new)
        sync(new.parent)
        lease.confirm(folder)
        if folder.exists():
            folder.rename(old)
            finish_replacing(folder)
        else:
            new.rename(folder)
        sync(folder.parent)
    finally:
        lease.confirm(folder)  # or it would be another job's unfinished model
        _clean_up_beside(folder)


def finish_replacing(folder: Path) -> None:
    """Gives a new folder its name, if `appearing_whole` has moved the old one away for it."""
    new, old = _new_and_old(folder)
    if not is_in_a_bucket(folder) and os.path.exists(old) and not os.path.lexists(folder):
        with suppress(FileNotFoundError):  # another process was quicker
            new.rename(folder)


def _new_and_old(folder: Path) -> tuple[Path, Path]:
    """Returns where both folders lie during a replacement. The old moves once the new is whole."""
    partial = folder.parent / f".{folder.name}.partial"
    return partial / "new", partial / "old"


def _clean_up_beside(folder: Path) -> None:
    new, old = _new_and_old(folder)
    finish_replacing(folder)
    shutil.rmtree(old, ignore_errors=True)  # first, or half a new folder could pass for whole
    shutil.rmtree(new.parent, ignore_errors=True)


def check_replaceable(folder: Path) -> None:
    """Refuses a path that a rename cannot replace, and puts back a folder that is between names.

    Whoever is about to replace a folder must first see what it holds.
    """
    if is_in_a_bucket(folder):
        return
    try:
        finish_replacing(folder)
    except OSError as failure:
        raise cannot_write_to(folder, failure) from None
    if folder.is_symlink() or os.path.ismount(folder):
        kind = "link" if folder.is_symlink() else "mount point"
        message = f"{folder} is a {kind}, and a model folder appears whole by replacing its path"
        raise LauncherError.of("bad-folder", message, hint="use a plain folder, or link its parent")


def check_can_be_made(folder: Path) -> None:
    """Refuses a folder with a file in its way or too long a name, and writes nothing."""
    try:
        with suppress(FileNotFoundError):
            (folder if is_in_a_bucket(folder) else folder / "inside").stat()
    except OSError as failure:
        raise cannot_write_to(folder, failure) from None


def cannot_write_to(folder: Path, failure: OSError) -> LauncherError:
    message = f"cannot write to {folder}: {failure.strerror}"
    return LauncherError.of("bad-folder", message, hint="choose another --output_dir")


def row_of(line: bytes) -> Row | None:
    """Returns a line's row, or None if a crash has left the line cut short or blank."""
    with suppress(ValueError, RecursionError):
        row = json.loads(line, parse_constant=lambda _: None)
        return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None
    return None


def rows_in(lines: Iterable[bytes]) -> Iterator[Row]:
    return filter(None, map(row_of, lines))


def _open(path: Path) -> AbstractContextManager[IO[bytes]]:
    """Opens a file to read. One that is not there yet is empty."""
    return path.open("rb") if path.is_file() else BytesIO()


def read_lines(path: Path) -> list[Row]:
    """Returns the rows of all complete lines, which each have a step."""
    with _open(path) as file:
        return list(rows_in(file))


def last_lines(path: Path, size: int) -> list[bytes]:
    """Returns the lines that start within the file's last `size` bytes."""
    with _open(path) as file:
        if file.seek(max(file.seek(0, 2) - size, 0)):
            file.readline()
        return file.readlines()


def page(path: Path, offset: int, rows: int) -> tuple[list[Row], int]:
    """Returns so many `rows` after the first `offset` steps, and the next offset. It bisects."""
    with _open(path) as file:

        def rows_from(byte: int) -> Iterator[Row]:
            if file.seek(max(byte - 1, 0)) or byte:
                file.readline()
            return rows_in(file)

        def step_at(byte: int) -> float:
            return next(rows_from(byte), {"step": float("inf")})["step"]

        first, size = step_at(0), file.seek(0, 2)
        start = bisect_left(range(size), first + offset, key=step_at)
        found = list(islice(rows_from(start), rows))
    return found, int(found[-1]["step"] - first + 1) if found else offset


def evaluations(path: Path) -> dict[int, float]:
    """Returns the evaluation loss of each step that has one."""
    with _open(path) as file:
        rows = rows_in(line for line in file if b'"eval_loss"' in line)
        losses = {row["step"]: row.get("eval_loss") for row in rows}
    return {step: loss for step, loss in losses.items() if isinstance(loss, int | float)}
