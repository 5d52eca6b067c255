"""The relative paths of an earlier run, seen from another working directory."""

import glob
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.config.recipe import RECIPE, SOURCE_LISTS
from launcher.runs.folder import RunFolder


def record_from_here(folder: RunFolder) -> dict[str, Any] | None:
    """Its record, with paths that lead to the same files as they did."""
    if not (record := folder.record()) or "recipe" not in record:
        return record
    homes = _homes(record, folder)
    for key, entry in record["recipe"].items():
        if key not in RECIPE or RECIPE[key].per_start:
            continue
        if key in SOURCE_LISTS and isinstance(entry["value"], list):
            for source in entry["value"]:
                source["path"] = _from_here(source["path"], homes)
        elif RECIPE[key].is_path and isinstance(entry["value"], str):
            entry["value"] = _from_here(entry["value"], homes)
    return record


def _homes(record: dict[str, Any], folder: RunFolder) -> list[Path]:
    """Where it was started. Its `output_dir` tells that too, even after the project has moved."""
    homes = [Path(record["working_directory"])] if "working_directory" in record else []
    with suppress(KeyError):
        said, now = Path(record["recipe"]["output_dir"]["value"]), folder.path.absolute()
        now, depth = Path(os.path.normpath(now)), len(said.parts)
        if not said.is_absolute() and now.parts[len(now.parts) - depth :] == said.parts:
            homes.insert(0, [now, *now.parents][depth])
    return [Path(), *homes] if Path.cwd() in map(Path.resolve, homes) else homes


def _from_here(name: str, homes: list[Path]) -> str:
    """A Hub name is found nowhere, and stays."""
    for home in homes:
        if os.path.exists(home / name):
            return name if home == Path() else str(home / name)
        if any(glob.iglob(name, root_dir=home, recursive=True)):  # noqa: PTH207
            return name if home == Path() else str(Path(glob.escape(str(home)), name))
    return name
