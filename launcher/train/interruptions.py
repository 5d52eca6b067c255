"""Noticing a request to stop."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Self

from launcher.signals import catching_stop_signals


class Interruptions:
    def __init__(self) -> None:
        self.signal = 0

    @contextmanager
    def caught(self) -> Iterator[Self]:
        with catching_stop_signals(self._note):
            yield self

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == self.signal == signal.SIGINT:
            os._exit(128 + number)
        self.signal = self.signal or number
