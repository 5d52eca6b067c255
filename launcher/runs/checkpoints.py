"""Checkpoint folders: a manifest of sizes and checksums, and a name that means complete."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from launcher.diagnostics import LauncherError, did_you_mean_path
from launcher.runs.files import read_versioned, sync, sync_tree, write_json
from launcher.runs.record import upgrade_manifest

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
TENSORS, DESCRIPTION = "state", "config"  # the folders beside it
_REPLACED = ".replaced-"


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder. It is written under a hidden name, and renamed once it is complete."""

    path: Path

    prefix: ClassVar[str] = "step"
    limit_counts_the_best: ClassVar[bool] = False  # among the `save_total_limit` that are kept

    @property
    def step(self) -> int:
        named = re.fullmatch(r"(?:step|checkpoint)-(\d+)", self.path.name)
        return int(named[1]) if named else self.manifest()["position"]["step"]

    @property
    def partial(self) -> Path:
        """The hidden name that it has while it is written or removed."""
        return self.path.with_name(f".partial-{self.path.name}")

    @property
    def staging(self) -> Path:
        """The folder that its files are written to."""
        return self.partial

    @property
    def replaced(self) -> Path:
        """The path at which an earlier save of the same step waits until this one is complete."""
        return self.path.with_name(f"{_REPLACED}{self.path.name}")

    @property
    def is_unfinished(self) -> bool:
        return not self.path.exists()

    @property
    def is_weights_only(self) -> bool:
        return False

    def manifest(self) -> dict[str, Any]:
        return upgrade_manifest(read_versioned(self.path / MANIFEST, FORMAT_VERSION), self.path)

    def damage(self, share: int = 0, shares: int = 1) -> str | None:
        """Returns what is wrong with the files, if anything. Each rank checks its `share`."""
        try:
            manifest = read_versioned(self.path / MANIFEST, FORMAT_VERSION)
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

    def describe(self, paths: Iterable[Path]) -> dict[str, Any]:
        """Returns the manifest's entries for these files of the staging folder."""
        return {path.relative_to(self.staging).as_posix(): _describe(path) for path in paths}

    def commit(self, files: dict[str, Any], **facts: Any) -> None:
        """Writes the manifest, which comes last, and then makes the checkpoint count."""
        manifest = {"format_version": FORMAT_VERSION, **facts, "files": files}
        write_json(self.staging / MANIFEST, manifest | {"sha256": _digest_of(manifest)})
        sync_tree(self.staging)
        self.publish()
        sync(self.path.parent)
        self.settle()

    def publish(self) -> None:
        if self.path.exists():
            self.make_way()
        self.partial.rename(self.path)

    def make_way(self) -> None:
        """Frees the name for another save of the same step. `settle` ends the replacement."""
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
        """Keeps a damaged checkpoint for inspection, under a name that no resume takes."""
        target = self.path.with_name(f"damaged-{self.path.name}")
        shutil.rmtree(target, ignore_errors=True)
        self.path.rename(target)

    def remove(self) -> None:
        self.path.rename(self.partial)  # first, so that a kill cannot leave half of it in place
        shutil.rmtree(self.partial)


C = TypeVar("C", bound=Checkpoint)


@dataclass(frozen=True)
class CheckpointStorage(Generic[C]):
    """A folder of checkpoints, in our layout or in that of transformers' Trainer."""

    folder: Path
    layout: type[C]

    def at(self, step: int) -> C:
        return self.layout(self.folder / f"{self.layout.prefix}-{step}")

    def list(self) -> list[C]:
        """Returns the checkpoints, the newest first."""
        name = re.compile(rf"{self.layout.prefix}-\d+")
        found = (self.layout(path) for path in self.folder.glob("*-*") if name.fullmatch(path.name))
        return sorted(found, key=lambda checkpoint: -checkpoint.step)

    def settle_replacements(self) -> None:
        """Ends the replacements that a kill has cut short."""
        for path in tuple(self.folder.glob(f"{_REPLACED}*")):
            self.layout(self.folder / path.name.removeprefix(_REPLACED)).settle()

    def remove_unfinished(self) -> None:
        unfinished = [each.path for each in self.list() if each.is_unfinished]
        for path in [*self.folder.glob(f".partial-{self.layout.prefix}-*"), *unfinished]:
            shutil.rmtree(path)

    def prune(self, current: C, keep: int | None, best: str | Path | None) -> None:
        """Removes the oldest past `keep`, but never the best, nor the last that can be resumed."""
        if not keep or keep < 0:
            return
        # Higher steps than the current one are left from an earlier start, and so go first.
        newest_first = sorted(self.list(), key=lambda each: each.step > current.step)
        resumable = next((each for each in newest_first if not each.is_weights_only), current)
        spared = {current.path.name, resumable.path.name, Path(best or "").name}
        if not self.layout.limit_counts_the_best:
            spared |= {each.path.name for each in newest_first[:keep]}
        others = [each for each in reversed(newest_first) if each.path.name not in spared]
        for old in others[: max(len(newest_first) - keep, 0)]:
            old.remove()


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
