"""Files as rows, each with its line.

datasets' text loaders cannot say on which line a broken row stands, so line formats go through
the standard library's readers.
"""

import lzma
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa

from launcher.data.columnar import read_arrow, read_parquet
from launcher.data.json_files import read_json
from launcher.data.lines import COMPRESSIONS, Lines
from launcher.data.rows import ColumnSets, Row
from launcher.data.tables import read_table
from launcher.diagnostics import LauncherError

_PIECE_CHARACTERS = 32_768


def format_of(path: Path) -> str:
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in COMPRESSIONS else name).suffix[1:]


def read_file(path: Path, trainable: ColumnSets) -> Iterator[Row]:
    """`trainable` tells a header from a title, and a row from an object that holds rows."""
    try:
        yield from READERS[format_of(path)](path, trainable)
    except (
        OSError,
        EOFError,
        ValueError,
        zlib.error,
        lzma.LZMAError,
        pa.ArrowException,
    ) as failure:
        raise LauncherError.of("bad-data", f"cannot read {path}: {failure}") from None


def _read_text(path: Path, _: ColumnSets) -> Iterator[Row]:
    """One document, without its blank lines, in pieces."""
    lines, piece, is_first = Lines(path, _PIECE_CHARACTERS), "", True
    for line in filter(str.strip, lines):
        if len(piece) >= _PIECE_CHARACTERS:
            yield lines.row({"text": piece}, 1, starts_document=is_first, ends_document=False)
            piece, is_first = "", False
        piece += line
    yield lines.row({"text": piece.removesuffix("\n")}, 1, starts_document=is_first)


READERS: dict[str, Callable[[Path, ColumnSets], Iterator[Row]]] = {
    **dict.fromkeys(["txt", "text", "md"], _read_text),
    **dict.fromkeys(["jsonl", "ndjson", "json"], read_json),
    "csv": partial(read_table, usual=","),
    "tsv": partial(read_table, usual="\t"),
    "parquet": lambda path, _: read_parquet(path),
    "arrow": lambda path, _: read_arrow(path),
}
