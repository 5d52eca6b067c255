"""Reading parts of a metrics.jsonl of any length, and plotting it. Its steps rise line by line."""

import json
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from io import BytesIO
from itertools import cycle, islice
from pathlib import Path
from typing import IO, Any

from launcher.diagnostics import LauncherError
from launcher.libraries import import_extra

Row = dict[str, Any]

_PANELS = {
    "loss": ("loss", 1),
    "tokens_per_second": ("tokens/s", 1),
    "peak_memory_bytes": ("peak memory of a rank (GiB)", 2**30),
}


def row_of(line: bytes) -> Row | None:
    """Returns a line's row, or None if a crash has left the line cut short or blank."""
    with suppress(ValueError, RecursionError):
        row = json.loads(line, parse_constant=lambda _: None)
        return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None
    return None


def rows_in(lines: Iterable[bytes]) -> Iterator[Row]:
    return filter(None, map(row_of, lines))


def _open(path: Path) -> IO[bytes]:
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


def draw(runs: Mapping[str, list[dict[str, Any]]], path: Path) -> None:
    """Plots the loss, speed and memory of the runs, by name, into an image file."""
    figure = import_extra("matplotlib.figure", extra="plot").Figure((13, 4), layout="constrained")
    panels = figure.subplots(1, len(_PANELS))
    for axes, (key, (title, unit)) in zip(panels, _PANELS.items(), strict=True):
        styles = cycle(["-", "--", ":", "-."])  # lines often coincide
        for rows, dashes in zip(runs.values(), styles, strict=False):
            points = _points(rows, key)
            values = [value / unit for value in points.values()]
            axes.plot(list(points), values, dashes, marker="." if len(points) < 30 else "")
        axes.set(title=title, xlabel="step")
        if key != "loss":
            axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.grid(alpha=0.3)
    lines = list(panels[0].lines)
    for line, rows in zip(lines, runs.values(), strict=True):
        points = _points(rows, "eval_loss")
        panels[0].scatter(list(points), list(points.values()), color=line.get_color(), marker="x")
    panels[0].autoscale()
    for label in panels[0].legend(lines, list(runs)).get_texts():
        label.set_parse_math(False)
    try:
        figure.savefig(path, dpi=120, format=path.suffix[1:] or "png")
    except (OSError, ValueError) as failure:
        raise LauncherError.of("unwritable", f"cannot write {path}: {failure}") from None


def _points(rows: list[dict[str, Any]], key: str) -> dict[int, float]:
    """Returns a metric by step. A value that is no number, as after a NaN, leaves a gap."""
    values = {row["step"]: row[key] for row in rows if key in row}
    return {step: v if isinstance(v, int | float) else math.nan for step, v in values.items()}
