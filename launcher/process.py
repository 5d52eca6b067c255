"""What a worker process needs to know of its parent and its machine."""

import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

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


def in_a_process_of_its_own(function: Callable[..., T], *arguments: Any) -> T:
    """For what would leave a mark on this one, such as fake ranks or CUDA's start."""
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(os.getpid(), sender, function, arguments))
    process.start()
    sender.close()
    try:
        has_returned, answer = receiver.recv()
    except EOFError:
        raise ChildProcessError(f"the process of {function.__name__} was killed") from None
    finally:
        process.kill()
        process.join()
    if not has_returned:
        raise answer
    return answer


def _answer(parent: int, sender: Any, function: Callable[..., Any], arguments: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too
    follow(parent, lambda: os._exit(1))
    try:
        sender.send((True, function(*arguments)))
    except Exception as raised:
        raised.add_note("".join(traceback.format_tb(raised.__traceback__)))
        sender.send((False, raised))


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
