"""Keeping libraries' chatter off the screen where there is no log to take it."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import datasets
import transformers


@contextmanager
def quiet_libraries(*, debug: bool = False, progress: bool = True) -> Iterator[None]:
    if not (progress and sys.stderr.isatty()):
        datasets.disable_progress_bars()
        transformers.logging.disable_progress_bar()
    with warnings.catch_warnings():
        if not debug:
            warnings.simplefilter("ignore")
            logging.disable(logging.WARNING)
        try:
            yield
        finally:
            logging.disable(logging.NOTSET)
