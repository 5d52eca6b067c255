"""A cached source's tokens, held open so that a run outlives the deletion of its cache."""

import os
import resource
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from launcher.diagnostics import RunError

_SPARE_DESCRIPTORS = 1024  # for sockets, checkpoints and logs


class TokenFile:
    """Forked ranks and threads share its descriptor, since no read moves a file position."""

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        _allow_descriptors(self._descriptor + _SPARE_DESCRIPTORS)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._path,)  # a descriptor means nothing to another process

    def __len__(self) -> int:
        return os.fstat(self._descriptor).st_size // 4

    def read(self, start: int, count: int) -> np.ndarray:
        try:
            stored = os.pread(self._descriptor, 4 * count, 4 * start)
            if len(stored) < 4 * count:
                raise OSError("it is cut short")
        except OSError as failure:
            message = f"cannot read the token cache {self._path} any more: {failure}"
            hint = "delete its folder; --resume then makes the tokens again"
            raise RunError.of("bad-cache", message, hint=hint) from None
        return np.frombuffer(stored, dtype=np.int32).copy()


def _allow_descriptors(count: int) -> None:
    """Each source holds one, and a run may have more sources than the usual limit of 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count:
        allowed = count if hard == resource.RLIM_INFINITY else min(count, hard)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
