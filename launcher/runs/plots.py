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
            values = [math.nan if row.get(key) is None else row[key] / unit for row in rows]
            axes.plot([row["step"] for row in rows], values, dashes, marker="." * (len(rows) < 30))
        axes.set(title=title, xlabel="step")
        if key != "loss":
            axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.grid(alpha=0.3)
    lines = list(panels[0].lines)
    for line, rows in zip(lines, runs.values(), strict=True):
        points = {row["step"]: row["eval_loss"] for row in rows if row.get("eval_loss") is not None}
        panels[0].scatter(list(points), list(points.values()), color=line.get_color(), marker="x")
    panels[0].autoscale()
    for label in panels[0].legend(lines, list(runs)).get_texts():
        label.set_parse_math(False)
    try:
        figure.savefig(path, dpi=120)
    except (OSError, ValueError) as failure:
        raise LauncherError.of("unwritable", f"cannot write {path}: {failure}") from None
