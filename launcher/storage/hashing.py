"""A stream that takes a file's size and checksum while the file is written."""

import hashlib
import io
from typing import IO, Any


class HashingStream(io.RawIOBase):
    """Passes what is written on to `file`, and keeps the first failure, which a caller may bury."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size, self._digest = file, 0, hashlib.sha256()
        self.failure: Exception | None = None

    @property
    def checksum(self) -> str:
        return self._digest.hexdigest()

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        try:
            self._file.write(content)
        except Exception as failure:
            self.failure = self.failure or failure
            raise
        self._digest.update(content)
        self._size += (count := memoryview(content).nbytes)
        return count

    def tell(self) -> int:
        return self._size
