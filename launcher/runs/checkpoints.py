"""Checkpoint folders: a manifest of sizes and checksums, and a name that means complete."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, cast

from launcher.diagnostics import LauncherError, did_you_mean_path
from launcher.runs.files import as_json, read_versioned, sync, sync_tree, write_json
from launcher.runs.record import upgrade_manifest
from launcher.storage import lease
from launcher.storage.bucket import (
    MANIFEST,
    BucketPath,
    is_in_a_bucket,
    move_tree,
    path_of,
    remove_tree,
)

FORMAT_VERSION = 2
TENSORS, DESCRIPTION = "state", "config"  # the folders beside the manifest
_REPLACED = ".replaced-"
_CHUNK_BYTES = 2**23  # each is a request to a bucket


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

    def commit(self, files: dict[str, Any], **facts: Any) -> None:
        """Writes the manifest, which comes last, and then makes the checkpoint count."""
        write_json(self.staging / MANIFEST, _manifest(files, facts))
        sync_tree(self.staging)
        lease.confirm(self.path)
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
        if target.exists():
            remove_tree(target)
        move_tree(self.path, target)

    def remove(self) -> None:
        lease.confirm(self.path)
        self.path.rename(self.partial)  # first, so that a kill cannot leave half of it in place
        shutil.rmtree(self.partial)

    def discard(self) -> None:
        """Gives back the space of a save that has failed."""
        with suppress(OSError):
            lease.confirm(self.path)
            shutil.rmtree(self.partial, ignore_errors=True)


class BucketCheckpoint(Checkpoint):
    """A bucket has no rename. So the files go in place, and the manifest alone means complete."""

    @property
    def staging(self) -> Path:
        return self.path

    @property
    def is_unfinished(self) -> bool:
        return not (self.path / MANIFEST).is_file()

    def commit(self, files: dict[str, Any], **facts: Any) -> None:
        content = as_json(_manifest(files, facts), indent=2).encode()
        cast(BucketPath, self.path / MANIFEST).upload(lambda file: file.write(content))

    def remove(self) -> None:
        remove_tree(self.path)

    def discard(self) -> None:
        """Leaves it for the next start to remove, since the bucket may not answer now."""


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
            remove_tree(path)

    def prune(self, current: C, keep: int | None, best: str | Path | None) -> None:
        """Removes the oldest past `keep`, but never the best, nor the last that can be resumed."""
        if not keep or keep < 0:
            return
        # Higher steps than the current one are left from an earlier start, and so go first.
        newest_first = sorted(self.list(), key=lambda each: each.step > current.step)
        resumable = next((each for each in newest_first if not each.is_weights_only), current)
        spared = {current.path.name, resumable.path.name, path_of(best or "").name}
        if not self.layout.limit_counts_the_best:
            spared |= {each.path.name for each in newest_first[:keep]}
        others = [each for each in reversed(newest_first) if each.path.name not in spared]
        for old in others[: max(len(newest_first) - keep, 0)]:
            old.remove()


class _BucketStorage(CheckpointStorage[Checkpoint]):
    def list(self) -> list[Checkpoint]:
        return [each for each in super().list() if not each.is_unfinished]

    def remove_unfinished(self) -> None:
        CheckpointStorage(self.folder, self.layout).remove_unfinished()


def storage_in(folder: Path) -> CheckpointStorage[Checkpoint]:
    """Returns the built-in trainer's or a loop's checkpoints, on a disk or in a bucket."""
    if is_in_a_bucket(folder):
        return _BucketStorage(folder, BucketCheckpoint)
    return CheckpointStorage(folder, Checkpoint)


def describe(paths: Iterable[Path], folder: Path) -> dict[str, Any]:
    """Returns the manifest's entries for these files of a checkpoint's folder."""
    return {path.relative_to(folder).as_posix(): _describe(path) for path in paths}


def _describe(path: Path) -> dict[str, Any]:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
        return {"size": file.tell(), "sha256": digest.hexdigest()}


def _manifest(files: dict[str, Any], facts: dict[str, Any]) -> dict[str, Any]:
    manifest = {"format_version": FORMAT_VERSION, **facts, "files": files}
    return manifest | {"sha256": _digest_of(manifest)}


def _digest_of(manifest: dict[str, Any]) -> str:
    content = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def no_checkpoint_at(path: Path) -> LauncherError:
    hint = did_you_mean_path(str(path)) or "name a run folder, or a checkpoints/step-N in one"
    return LauncherError.of("no-checkpoint", f"there is no checkpoint at {path}", hint=hint)
