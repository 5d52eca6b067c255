"""The signals that ask a run to save and stop."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


@contextmanager
def catching_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    wanted = [number for number in STOP_SIGNALS if not (under_nohup and number == signal.SIGHUP)]
    previous = {number: signal.signal(number, handler) for number in wanted}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
