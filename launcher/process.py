"""Follows a parent process, runs a function in a child, and catches the stop signals."""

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
from contextlib import contextmanager, suppress
from typing import Any, Self, TypeVar

T = TypeVar("T")

_PR_SET_PDEATHSIG = 1

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


def follow(parent: int, die: Callable[[], None]) -> None:
    """Calls `die` when the parent ends. Polling is portable, and works after its SIGKILL."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        die()

    threading.Thread(target=watch, daemon=True).start()
    if sys.platform == "linux":  # a stopped process must wake to notice
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGCONT))


def in_a_process_of_its_own(function: Callable[..., T], *arguments: Any) -> T:
    """Calls a function that would leave a mark on this process, as fake ranks or CUDA do."""
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    receiver, sender = context.Pipe(duplex=False)
    call = (os.getpid(), sender, function, arguments)
    process = context.Process(target=_call_and_send, args=call)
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


def _call_and_send(parent: int, sender: Any, function: Callable[..., Any], arguments: Any) -> None:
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
    """Pauses the collector for imports, which make millions of objects and no garbage.

    It then freezes them, so that forked ranks keep sharing their pages.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def catching_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in _catchable_signals()}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


class Interruptions:
    """Notes a request to stop. A script's own handlers still run, but cannot cut the save short."""

    def __init__(self) -> None:
        self.signal, self._pid = 0, os.getpid()
        self._theirs: dict[int, Any] = {}
        self._holders = 0

    @contextmanager
    def caught(self) -> Iterator[Self]:
        """Catches the signals. Where such contexts overlap, that lasts until the last one ends."""
        self.catch_again()
        self._holders += 1
        try:
            yield self
        finally:
            self._holders -= 1
            for number, theirs in self._theirs.items():
                if not self._holders and signal.getsignal(number) == self._note:
                    signal.signal(number, theirs or signal.SIG_DFL)

    def catch_again(self) -> None:
        """Installs our handlers again, since the script may have set its own."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in _catchable_signals():
            if signal.getsignal(number) != self._note:
                self._theirs[number] = signal.signal(number, self._note)

    def _note(self, number: int, frame: Any) -> None:
        if number == signal.SIGTERM and os.getpid() != self._pid:  # a fork, which must still end
            signal.signal(number, self._theirs.get(number) or signal.SIG_DFL)
            signal.raise_signal(number)
            return
        if number == self.signal == signal.SIGINT:
            os._exit(128 + number)
        self.signal = self.signal or number
        # It is popped, since a handler that calls its predecessor calls us again.
        if callable(theirs := self._theirs.pop(number, None)):
            with suppress(SystemExit, KeyboardInterrupt):
                theirs(number, frame)
        self._theirs[number] = theirs


def _catchable_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (under_nohup and number == signal.SIGHUP)]
