"""The signals that ask a run to save and stop."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


@contextmanager
def catching_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in _wanted()}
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

    @contextmanager
    def caught(self) -> Iterator[Self]:
        self.catch_again()
        try:
            yield self
        finally:
            for number, theirs in self._theirs.items():
                if signal.getsignal(number) == self._note:
                    signal.signal(number, theirs or signal.SIG_DFL)

    def catch_again(self) -> None:
        """The script may have set a handler since."""
        for number in _wanted() if threading.current_thread() is threading.main_thread() else ():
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
        # One that calls its predecessor calls us again.
        if callable(theirs := self._theirs.pop(number, None)):
            with suppress(SystemExit, KeyboardInterrupt):
                theirs(number, frame)
        self._theirs[number] = theirs


def _wanted() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (under_nohup and number == signal.SIGHUP)]
