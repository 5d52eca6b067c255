"""Output that may lose its reader: a closed terminal, or a `tee` that Ctrl-C has ended."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from wrapt import ObjectProxy


class Expendable(ObjectProxy):
    """A stream that goes to /dev/null from its first failure on."""

    def __init__(self, stream: Any, *, even_on_a_full_disk: bool = True) -> None:
        super().__init__(stream)
        self._self_forgives_all = even_on_a_full_disk  # wrapt keeps `_self_` names on the proxy

    def write(self, text: str) -> int:
        with self._forgiving():
            self.__wrapped__.write(text)
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            self.__wrapped__.flush()

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as failure:
            if not (self._self_forgives_all or failure.errno in (errno.EPIPE, errno.EIO)):
                raise
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self.__wrapped__.fileno())


@contextmanager
def outliving_the_screen() -> Iterator[None]:
    """A script's stdout may be its result, so there a full disk is still an error."""
    before = sys.stdout, sys.stderr
    sys.stdout = Expendable(sys.stdout, even_on_a_full_disk=False)
    sys.stderr = Expendable(sys.stderr)
    try:
        yield
    finally:
        flush_streams()
        sys.stdout, sys.stderr = before


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


def tell_the_keyboard(text: str) -> None:
    """Safe in a signal handler. The Ctrl-C that it answers may have ended a `tee` behind us."""
    with suppress(OSError):
        os.write(2, text.encode())
    if not os.isatty(2):
        with suppress(OSError), open("/dev/tty", "wb", buffering=0) as screen:  # noqa: PTH123
            screen.write(text.encode())
