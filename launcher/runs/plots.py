"""Loss, speed and memory of runs, in one picture."""

import math
from collections.abc import Mapping
from itertools import cycle
from pathlib import Path
from typing import Any

from launcher.diagnostics import LauncherError
from launcher.extras import import_extra

_PANELS = {
    "loss": ("loss", 1),
    "tokens_per_second": ("tokens/s", 1),
    "peak_memory_bytes": ("peak memory of a rank (GiB)", 2**30),
}


def draw(runs: Mapping[str, list[dict[str, Any]]], path: Path) -> None:
    figure = import_extra("matplotlib.figure", extra="plot").Figure((13, 4), layout="constrained")
    panels = figure.subplots(1, len(_PANELS))
    for axes, (key, (title, unit)) in zip(panels, _PANELS.items(), strict=True):
        for rows, dashes in zip(
            runs.values(), cycle(["-", "--", ":", "-."])
        ):  # lines often coincide
            points = _points(rows, key)
            values = [value / unit for value in points.values()]
            axes.plot(list(points), values, dashes, marker="." * (len(points) < 30))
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
    """What is there and no number, as after a NaN, leaves a gap."""
    values = {row["step"]: row[key] for row in rows if key in row}
    return {step: v if isinstance(v, int | float) else math.nan for step, v in values.items()}
