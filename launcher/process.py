"""What a worker process needs to know of its parent and its machine."""

import gc
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def follow(parent: int, die: Callable[[], None]) -> None:
    """Die when the parent does. Polling is portable, and works after its SIGKILL."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        die()

    threading.Thread(target=watch, daemon=True).start()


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
