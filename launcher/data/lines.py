"""A text file's lines, whatever its compression and its line endings."""

import bz2
import gzip
import io
import lzma
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from launcher.data.rows import Row, refusal_at
from launcher.diagnostics import LauncherError

MAX_ROW_CHARACTERS = 64 * 2**20  # also of a whole JSON array, which cannot be streamed

COMPRESSIONS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(pa.input_stream, compression="zstd"),
}


class Lines:
    """Lines with Unix endings. One that is longer than `limit` comes in pieces."""

    def __init__(self, path: Path, limit: int = MAX_ROW_CHARACTERS) -> None:
        self._path, self._limit = path, limit
        self.done = 0.0  # the share of the file that has been read

    def row(self, columns: Any, line: int, **details: Any) -> Row:
        return Row(columns, str(self._path), line, self.done, **details)

    def __iter__(self) -> Iterator[str]:
        path, number = self._path, 1
        with path.open("rb") as stored:
            size = path.stat().st_size
            unpacked = COMPRESSIONS.get(path.suffix.lower(), lambda file: file)(stored)
            text = io.TextIOWrapper(unpacked, encoding="utf-8-sig", errors="surrogateescape")
            for line in iter(partial(text.readline, self._limit), ""):
                if "\0" in line or (not line.isascii() and re.search("[\udc80-\udcff]", line)):
                    raise refusal_at(
                        path, number, "this is not UTF-8 text", "save the file as UTF-8"
                    )
                if len(line) == MAX_ROW_CHARACTERS:
                    raise too_long(path, number)
                number += line.endswith("\n")
                self.done = stored.tell() / size if size else 0.0
                yield line


def too_long(path: Path, line: int) -> LauncherError:
    problem = f"a row or a JSON array may hold {MAX_ROW_CHARACTERS:,} characters"
    return refusal_at(path, line, problem, "write one JSON object per line")
