"""The reader and the writer for torch's distributed checkpoints, on a disk or in a bucket."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem

from launcher.distributed.watchdog import Watchdog
from launcher.storage import lease
from launcher.storage.bucket import BucketPath, path_of
from launcher.storage.hashing import HashingStream


def shard_reader(folder: Path) -> Any:
    reader: Any = dcp.FileSystemReader("")
    reader.fs, reader.path = _Files(), str(folder)
    return reader


class WatchedWriter(dcp.FileSystemWriter):
    """A writer that hashes as it goes, tells the watchdog, and raises the storage's own error."""

    def __init__(self, folder: Path | str, watchdog: Watchdog) -> None:
        # To sync, torch would flush every disk of the machine.
        super().__init__("", sync_files=False, per_thread_copy_ahead=0)
        self._files, self._watchdog = _Files(), watchdog
        self.fs, self.path = self._files, str(folder)

    @property
    def written(self) -> dict[Path, dict[str, Any]]:
        """The size and the checksum of each file that this rank has written."""
        return self._files.written

    def write_data(self, plan: Any, planner: Any) -> Any:
        write, name = super().write_data, f"{plan.storage_data.prefix}0.distcp"
        return self._write(name, lambda: write(plan, planner))

    def finish(self, metadata: Any, results: Any) -> None:
        finish = super().finish
        self._write(".metadata", lambda: finish(metadata, results))

    def _write(self, name: str, action: Callable[[], Any]) -> Any:
        """Lets torch write one file. An upload that fails begins again from the state in memory."""
        path = path_of(str(self.path)) / name

        def into(stream: HashingStream) -> Any:
            self._files.stream = stream
            try:
                result = action()
            except RuntimeError:  # torch.save buries a failed write under its own check
                if stream.failure:
                    raise stream.failure from None
                raise
            self.written[path] = {"size": stream.tell(), "sha256": stream.checksum}
            return result

        with self._watchdog.io_in_progress():
            if isinstance(path, BucketPath):
                return path.upload(into)
            lease.confirm(path)
            with path.open("wb") as file:
                result = into(HashingStream(file))
                file.flush()
                os.fsync(file.fileno())
            return result


class _Files(FileSystem):
    """Gives torch the stream that the writer has opened, so that no file needs a rename."""

    def __init__(self) -> None:
        self.written: dict[Path, dict[str, Any]] = {}
        self.stream: Any = None

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        if mode == "rb":
            with path_of(path).open(mode) as file:
                yield file
        else:
            yield self.stream

    def concat_path(self, path: Any, suffix: str) -> str:
        return f"{path}/{suffix}"

    def mkdir(self, path: Any) -> None:
        path_of(path).mkdir(parents=True, exist_ok=True)

    def exists(self, path: Any) -> bool:
        return False

    def rename(self, path: Any, new_path: Any) -> None:
        pass
