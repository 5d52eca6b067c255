"""Writes that a reader sees whole or not at all, and reads that respect format versions."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from launcher.diagnostics import LauncherError


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json.dumps(content, indent=2) + "\n")


def read_versioned(path: Path, known_version: int) -> dict[str, Any]:
    """Raises OSError or ValueError for a damaged file, and refuses a newer format."""
    content = json.loads(path.read_bytes())
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise ValueError(f"{path.name} has no format_version")
    if version > known_version:
        raise LauncherError.of(
            "newer-format",
            f"{path} has format version {version}, and this release knows {known_version}",
            hint="upgrade fsdp-launcher",
        )
    return content


def sync_folder(folder: Path) -> None:
    """Make a rename inside `folder` survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def appearing_whole(folder: Path) -> Iterator[Path]:
    """Yields a hidden folder to fill, which then replaces `folder`."""
    partial = folder.absolute().with_name(f".{folder.absolute().name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
