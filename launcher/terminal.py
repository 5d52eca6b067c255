"""Renders diagnostics, tables and progress bars, never as markup, and redirects output."""

import errno
import logging
import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text
from wrapt import ObjectProxy

from launcher.diagnostics import Diagnostic, Source
from launcher.redaction import redact

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
unrecorded_warnings: list[Diagnostic] = []

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_LONGEST_QUOTE = 160
SECONDS_BETWEEN_LINES = 5  # when there is no terminal to draw a bar on


def render(diagnostic: Diagnostic) -> Text:
    text = Text.assemble(
        (f"{diagnostic.severity}[{diagnostic.code}]", _STYLES[diagnostic.severity]),
        f": {diagnostic.message}",
    )
    for place in dict.fromkeys(diagnostic.places):
        if place.line is not None:
            text.append(f"\n  {place.name}:{place.line}", "cyan")
            if place.text:
                text.append(f"\n  {place.line} | {place.text[:_LONGEST_QUOTE]}")
        elif place.source is not Source.DEFAULT and place.name not in diagnostic.message:
            text.append(f"\n  {place.name}", "cyan")
    if diagnostic.hint:
        text.append(f"\n  hint: {diagnostic.hint}")
    return text


def report(diagnostics: Iterable[Diagnostic], console: Console = err) -> None:
    """Prints the diagnostics, and keeps the warnings among them for the run's record."""
    for diagnostic in diagnostics:
        console.print(render(diagnostic))
        if diagnostic.severity == "warning":
            unrecorded_warnings.append(diagnostic)


def take_warnings() -> list[Diagnostic]:
    """Returns the warnings that were shown since the last call, for a run's record."""
    taken = unrecorded_warnings.copy()
    del unrecorded_warnings[: len(taken)]
    return taken


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(Text(redact(cell)) for cell in row))
    # In a pipe there is no width to fit, and a folded value could not be searched for.
    Console(file=out.file, width=None if out.is_terminal else 10_000).print(table)


def size(count: float) -> str:
    if count >= 2**30:
        return f"{count / 2**30:.1f} GiB"
    if 0 < count < 2**20:
        return f"{count / 2**10:.0f} KiB"
    return f"{count / 2**20:.{1 if 0 < count < 10 * 2**20 else 0}f} MiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith(('s', 'ch')) else 's'}"


@contextmanager
def progress(task: str, total: str) -> Iterator[Callable[[float], None]]:
    """Yields what to call with the share that is done. A log gets a line every few seconds."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=err,
        transient=True,
        auto_refresh=False,  # no thread, since the caller may fork
    )
    bar_task, last_line = bar.add_task(f"{task} ({total})", total=1), -math.inf

    def show(done: float) -> None:
        nonlocal last_line
        bar.update(bar_task, completed=done, refresh=err.is_terminal)
        is_due = time.monotonic() - last_line >= SECONDS_BETWEEN_LINES
        if is_due and done < 1 and not err.is_terminal:
            last_line = time.monotonic()
            err.print(f"{task}: {done:.0%} of {total}")

    with bar if err.is_terminal else nullcontext():
        yield show


class _TolerantStream(ObjectProxy):
    """A stream that goes to /dev/null from its first failure on."""

    def __init__(self, stream: Any, *, raises_on_a_full_disk: bool = False) -> None:
        super().__init__(stream)
        self._self_is_strict = raises_on_a_full_disk  # wrapt keeps `_self_` names on the proxy

    def write(self, text: str) -> int:
        with self._tolerating_errors():
            self.__wrapped__.write(text)
        return len(text)

    def flush(self) -> None:
        with self._tolerating_errors():
            self.__wrapped__.flush()

    @contextmanager
    def _tolerating_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as failure:
            if self._self_is_strict and failure.errno not in (errno.EPIPE, errno.EIO):
                raise
            discard_output(self.__wrapped__)


def discard_output(stream: Any) -> None:
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def tolerating_closed_output() -> Iterator[None]:
    """Lets the process go on when its terminal closes or the reader of its pipe ends.

    A script's stdout may be its result, so there a full disk is still an error.
    """
    before = sys.stdout, sys.stderr
    sys.stdout = _TolerantStream(sys.stdout, raises_on_a_full_disk=True)
    sys.stderr = _TolerantStream(sys.stderr)
    try:
        yield
    finally:
        flush_streams()
        sys.stdout, sys.stderr = before


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


def answer_ctrl_c(text: str) -> None:
    """Writes from a signal handler, and to the tty too, as Ctrl-C may have ended a `tee`."""
    with suppress(OSError):
        os.write(2, text.encode())
    if not os.isatty(2):
        with suppress(OSError), open("/dev/tty", "wb", buffering=0) as screen:  # noqa: PTH123
            screen.write(text.encode())


@contextmanager
def quiet_libraries(*, debug: bool = False, progress: bool = True) -> Iterator[None]:
    """Silences warnings and logging unless `debug`, and progress bars that nobody would see."""
    import datasets
    import transformers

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


@contextmanager
def redirect_output(
    log: Path | None, *, keep_stderr: bool, until_exit: bool = False
) -> Iterator[None]:
    """Sends what libraries write, even from C++, to `log`, or to stderr if there is none.

    The consoles `out` and `err` go on writing to the screen. With `until_exit`, it is never undone.
    """
    if log:
        log.parent.mkdir(parents=True, exist_ok=True)
    consoles = {1: out} if keep_stderr else {1: out, 2: err}
    screens: dict[int, Any] = {
        fd: _TolerantStream(os.fdopen(os.dup(fd), "w", encoding="utf-8")) for fd in consoles
    }
    flush_streams()
    with log.open("ab") if log else os.fdopen(os.dup(2), "wb") as target:
        for fd, console in consoles.items():
            console.file = screens[fd]
            os.dup2(target.fileno(), fd)
    if until_exit:
        yield
        return
    try:
        yield
    finally:
        flush_streams()
        for fd, console in consoles.items():
            os.dup2(screens[fd].fileno(), fd)
            console.file = None  # type: ignore[assignment]
            screens[fd].close()
