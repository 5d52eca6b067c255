"""Checkpoint folders: a manifest of sizes and checksums, and a name that means complete."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.diagnostics import LauncherError, did_you_mean_path
from launcher.runs.files import read_versioned, sync, sync_tree, write_json

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
TENSORS, DESCRIPTION = "state", "config"  # the folders beside it
_REPLACED = ".replaced-"


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @classmethod
    def at(cls, folder: Path, step: int) -> "Checkpoint":
        return cls(folder / f"step-{step}")

    @property
    def step(self) -> int:
        named = re.fullmatch(r"(?:step|checkpoint)-(\d+)", self.path.name)
        return int(named[1]) if named else self.manifest()["position"]["step"]

    @property
    def partial(self) -> Path:
        """Where it is written until it is complete."""
        return self.path.with_name(f".partial-{self.path.name}")

    @property
    def replaced(self) -> Path:
        """Where an earlier save of the same step waits until this one is complete."""
        return self.path.with_name(f"{_REPLACED}{self.path.name}")

    @property
    def is_unfinished(self) -> bool:
        return not self.path.exists()

    def manifest(self) -> dict[str, Any]:
        return read_versioned(self.path / MANIFEST, FORMAT_VERSION)

    def damage(self, share: int = 0, shares: int = 1) -> str | None:
        """What is wrong, if anything. Ranks each check their `share` of the files."""
        try:
            manifest = self.manifest()
            if manifest.get("sha256") != _digest_of(manifest):
                return f"{MANIFEST} has another checksum"
            for name, listed in sorted(manifest["files"].items())[share::shares]:
                if (self.path / name).stat().st_size != listed["size"]:
                    return f"{name} has another size"
                if _describe(self.path / name) != listed:
                    return f"{name} has another checksum"
        except FileNotFoundError as missing:
            return f"{Path(missing.filename).name} is missing"
        except ValueError:
            return f"{MANIFEST} is unreadable"
        return None

    def commit(self, files: dict[str, Any], **state: Any) -> None:
        write_manifest(self.partial, files, **state)
        if self.path.exists():
            self.make_way()
        self.partial.rename(self.path)
        sync(self.path.parent)
        self.settle()

    def make_way(self) -> None:
        """Frees its name for another save of the same step. `settle` ends the replacement."""
        shutil.rmtree(self.replaced, ignore_errors=True)
        self.path.rename(self.replaced)

    def settle(self) -> None:
        """Drops the earlier save of this step, or puts it back if the new one is not complete."""
        if not self.replaced.exists():
            return
        if self.is_unfinished:
            shutil.rmtree(self.path, ignore_errors=True)
            self.replaced.rename(self.path)
        else:
            shutil.rmtree(self.replaced)

    def set_aside(self) -> None:
        """Keep it for inspection, under a name that does not claim it is complete."""
        target = self.path.with_name(f"damaged-{self.path.name}")
        shutil.rmtree(target, ignore_errors=True)
        self.path.rename(target)

    def remove(self) -> None:
        self.path.rename(self.partial)  # first, so that a kill cannot leave half of it in place
        shutil.rmtree(self.partial)


def write_manifest(folder: Path, files: dict[str, Any], **state: Any) -> None:
    manifest = {"format_version": FORMAT_VERSION, **state, "files": files}
    write_json(folder / MANIFEST, manifest | {"sha256": _digest_of(manifest)})
    sync_tree(folder)


def list_checkpoints(folder: Path, prefix: str = "step") -> list[Checkpoint]:
    """The newest first."""
    found = [path for path in folder.glob("*-*") if re.fullmatch(rf"{prefix}-\d+", path.name)]
    return sorted(map(Checkpoint, found), key=lambda checkpoint: -checkpoint.step)


def settle_replacements(folder: Path, kind: type[Checkpoint] = Checkpoint) -> None:
    """Ends the replacements that a kill has cut short."""
    for path in list(folder.glob(f"{_REPLACED}*")):
        kind(folder / path.name.removeprefix(_REPLACED)).settle()


def remove_partial_checkpoints(folder: Path, prefix: str = "step") -> None:
    for path in folder.glob(f".partial-{prefix}-*"):
        shutil.rmtree(path)


def describe_files(root: Path, paths: Iterable[Path]) -> dict[str, Any]:
    return {path.relative_to(root).as_posix(): _describe(path) for path in paths}


def _describe(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"size": path.stat().st_size, "sha256": digest}


def _digest_of(manifest: dict[str, Any]) -> str:
    content = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def no_checkpoint_at(path: Path) -> LauncherError:
    hint = did_you_mean_path(str(path)) or "name a run folder, or a checkpoints/step-N in one"
    return LauncherError.of("no-checkpoint", f"there is no checkpoint at {path}", hint=hint)
