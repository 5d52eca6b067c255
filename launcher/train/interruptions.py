"""Noticing a request to stop, and a run that has stopped making progress."""

import faulthandler
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Self

from launcher.signals import catching_stop_signals


class Interruptions:
    def __init__(self, hang_timeout: float) -> None:
        self.signal = 0
        # Later than a collective's timeout, whose message says more.
        self._patience = hang_timeout + 5

    @contextmanager
    def watching(self) -> Iterator[Self]:
        try:
            with catching_stop_signals(self._note):
                yield self
        finally:
            faulthandler.cancel_dump_traceback_later()

    def beat(self) -> None:
        """Without another beat in time, the rank writes its stack to its log and exits."""
        faulthandler.dump_traceback_later(self._patience, exit=True, file=sys.__stderr__ or 2)

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == self.signal == signal.SIGINT:
            os._exit(128 + number)
        self.signal = self.signal or number
