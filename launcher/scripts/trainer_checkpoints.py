"""Trainer's `checkpoint-N` folders: sealing them with a manifest, and telling the sound ones.

They are written in place, since subclasses and callbacks add to them by that name.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open

from launcher.distributed.utils import broadcast_object, io_group
from launcher.runs.checkpoints import MANIFEST, Checkpoint, CheckpointStorage
from launcher.runs.files import sync

STATE = "trainer_state.json"
_UNFINISHED = ".unfinished"
_RANDOM_STATE = "rng_state*.pth"
_NEEDED = {  # any one of each
    STATE: [STATE],
    "the weights": ["*model*.safetensors", "*model*.bin", "pytorch_model_fsdp_0/.metadata"],
    "the optimizer": ["optimizer.pt", "optimizer.bin", "optimizer_0/.metadata"],
    "scheduler.pt": ["scheduler.pt"],
    "the random state": [_RANDOM_STATE],
}


class TrainerCheckpoint(Checkpoint):
    prefix = "checkpoint"
    limit_counts_the_best = True

    @property
    def staging(self) -> Path:
        return self.path

    @property
    def is_sealed(self) -> bool:
        """Whether the checkpoint has our manifest. Stock Trainer writes none."""
        return (self.path / MANIFEST).exists()

    @property
    def is_unfinished(self) -> bool:
        """Whether its save was cut short. The mark names its folder, so a copy does not count."""
        with suppress(FileNotFoundError):
            return (self.path / _UNFINISHED).read_bytes() in (b"", bytes(self.path.resolve()))
        return not any(self.path.glob("*"))

    @property
    def is_weights_only(self) -> bool:
        """Whether it was meant to hold the weights alone, as under `save_only_model`."""
        return bool(self.facts().get("weights_only"))

    @property
    def has_an_optimizer(self) -> bool:
        return self.holds("the optimizer")

    @property
    def random_states(self) -> int:
        """The number of ranks whose random state is there. Stock Trainer waits for none."""
        return len(list(self.path.glob(_RANDOM_STATE)))

    def facts(self) -> dict[str, Any]:
        """Returns its manifest, or nothing if it has none that can be read."""
        with suppress(OSError, ValueError):
            return self.manifest()
        return {}

    def state(self) -> dict[str, Any]:
        return json.loads((self.path / STATE).read_bytes())

    def damage(self, share: int = 0, shares: int = 1) -> str | None:
        if self.is_unfinished:
            return "its save did not finish" if self.path.exists() else "it does not exist"
        if self.is_sealed:
            return super().damage(share, shares)
        return next(self.lacks(), None) or next(self._cut_short(share, shares), None)

    def lacks(self) -> Iterator[str]:
        return (f"it lacks {what}" for what in _NEEDED if not self.holds(what))

    def holds(self, what: str) -> bool:
        return any(path for pattern in _NEEDED[what] for path in self.path.glob(pattern))

    def begin(self) -> None:
        """Marks it as unfinished, on rank 0. It replaces an earlier save, but no other files."""
        if (self.path / STATE).exists():
            self.make_way()
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / _UNFINISHED).write_bytes(bytes(self.path.resolve()))

    def own_files(self) -> list[Path]:
        """Returns this rank's share of its files, once all ranks have written theirs."""
        dist.barrier(io_group())
        ours = (self.path / _UNFINISHED, self.path / MANIFEST)
        paths = sorted(path for path in self.path.rglob("*") if path.is_file() and path not in ours)
        return broadcast_object(paths, io_group())[dist.get_rank() :: dist.get_world_size()]

    def publish(self) -> None:
        (self.path / _UNFINISHED).unlink(missing_ok=True)
        sync(self.path)

    def _cut_short(self, share: int, shares: int) -> Iterator[str]:
        """Yields the files that are cut short, judged by each format's own table of contents."""
        for path in sorted(self.path.rglob("*"))[share::shares]:
            try:
                _read_contents(path)
            except Exception:  # each format has its own
                yield f"{path.relative_to(self.path)} is cut short, or names a file that is"


def trainer_storage(output_dir: Path) -> CheckpointStorage[TrainerCheckpoint]:
    return CheckpointStorage(output_dir, TrainerCheckpoint)


def _read_contents(path: Path) -> None:
    if path.suffix == ".safetensors":
        safe_open(path, "pt")
    elif path.suffix in (".pt", ".pth", ".bin"):
        ZipFile(path).close()
    elif path.suffix == ".json":
        content = json.loads(path.read_bytes())
        if path.name.endswith(".index.json"):
            for name in set(content["weight_map"].values()):
                (path.parent / name).stat()
    elif path.name == ".metadata":
        for piece in dcp.FileSystemReader(path.parent).read_metadata().storage_data.values():
            if (path.parent / piece.relative_path).stat().st_size < piece.offset + piece.length:
                raise EOFError
