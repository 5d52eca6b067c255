"""Reading parts of a metrics.jsonl of any length. Its steps rise by one from line to line."""

import json
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import IO, Any

Row = dict[str, Any]


def row_of(line: bytes) -> Row | None:
    """A crash can leave a line cut short or blank."""
    with suppress(ValueError, RecursionError):
        row = json.loads(line, parse_constant=lambda _: None)
        return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None
    return None


def rows_in(lines: Iterable[bytes]) -> Iterator[Row]:
    return filter(None, map(row_of, lines))


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """A file that is not there yet is empty."""
    with path.open("rb") if path.is_file() else BytesIO() as file:
        yield file


def read_lines(path: Path) -> list[Row]:
    """The whole ones, which each have a step."""
    with opened(path) as file:
        return list(rows_in(file))


def last_lines(path: Path, size: int) -> list[bytes]:
    """Those that start within its last so many bytes."""
    with opened(path) as file:
        if file.seek(max(file.seek(0, 2) - size, 0)):
            file.readline()
        return file.readlines()


def page(path: Path, offset: int, rows: int) -> tuple[list[Row], int]:
    """So many rows after the first `offset` steps, and the offset of the next. It bisects."""
    with opened(path) as file:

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
    """The evaluation loss by step."""
    with opened(path) as file:
        rows = rows_in(line for line in file if b'"eval_loss"' in line)
        losses = {row["step"]: row.get("eval_loss") for row in rows}
    return {step: loss for step, loss in losses.items() if isinstance(loss, int | float)}
