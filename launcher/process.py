"""What a worker process needs to know of its parent and its machine."""

import ctypes
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PR_SET_PDEATHSIG = 1


def follow(parent: int, die: Callable[[], None]) -> None:
    """Die when the parent does. Polling is portable, and works after its SIGKILL."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        die()

    threading.Thread(target=watch, daemon=True).start()
    if sys.platform == "linux":  # a stopped process must wake to notice
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGCONT))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Imports make millions of objects and no garbage. Frozen, forked ranks keep sharing them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
