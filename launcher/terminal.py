"""The terminal: rendering messages and tables, and where output goes. No text is read as markup."""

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
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


@contextmanager
def progress(task: str, total: str) -> Iterator[Callable[[float], None]]:
    """Yields what to call with the share that is done. A log gets a line every few seconds."""
    bar = Progress(
        *(TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()),
        TimeRemainingColumn(),
        console=err,
        transient=True,
        auto_refresh=False,  # no thread, since the caller may fork
    )
    bar_task, last_line = bar.add_task(f"{task} ({total})", total=1), -math.inf

    def show(done: float) -> None:
        nonlocal last_line
        bar.update(bar_task, completed=done, refresh=err.is_terminal)
        if (
            not err.is_terminal
            and done < 1
            and time.monotonic() - last_line >= SECONDS_BETWEEN_LINES
        ):
            last_line = time.monotonic()
            err.print(f"{task}: {done:.0%} of {total}")

    with bar if err.is_terminal else nullcontext():
        yield show


class Expendable(ObjectProxy):
    """A stream that goes to /dev/null from its first failure on."""

    def __init__(self, stream: Any, *, even_on_a_full_disk: bool = True) -> None:
        super().__init__(stream)
        self._self_forgives_all = even_on_a_full_disk  # wrapt keeps `_self_` names on the proxy

    def write(self, text: str) -> int:
        with self._forgiving():
            self.__wrapped__.write(text)
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            self.__wrapped__.flush()

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as failure:
            if not (self._self_forgives_all or failure.errno in (errno.EPIPE, errno.EIO)):
                raise
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self.__wrapped__.fileno())


@contextmanager
def outliving_the_screen() -> Iterator[None]:
    """A script's stdout may be its result, so there a full disk is still an error."""
    before = sys.stdout, sys.stderr
    sys.stdout = Expendable(sys.stdout, even_on_a_full_disk=False)
    sys.stderr = Expendable(sys.stderr)
    try:
        yield
    finally:
        flush_streams()
        sys.stdout, sys.stderr = before


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


def tell_the_keyboard(text: str) -> None:
    """Safe in a signal handler. The Ctrl-C that it answers may have ended a `tee` behind us."""
    with suppress(OSError):
        os.write(2, text.encode())
    if not os.isatty(2):
        with suppress(OSError), open("/dev/tty", "wb", buffering=0) as screen:  # noqa: PTH123
            screen.write(text.encode())


@contextmanager
def quiet_libraries(*, debug: bool = False, progress: bool = True) -> Iterator[None]:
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
def output_to_log(path: Path, *, keep_stderr: bool) -> Iterator[None]:
    """Libraries write to the log, even from C++. `terminal` keeps the screen."""
    path.parent.mkdir(exist_ok=True)
    streams = {1: out} if keep_stderr else {1: out, 2: err}
    screens: dict[int, Any] = {
        number: Expendable(os.fdopen(os.dup(number), "w", encoding="utf-8")) for number in streams
    }
    flush_streams()
    with path.open("a", encoding="utf-8") as log:
        for number, console in streams.items():
            console.file = screens[number]
            os.dup2(log.fileno(), number)
    try:
        yield
    finally:
        flush_streams()
        for number, console in streams.items():
            os.dup2(screens[number].fileno(), number)
            console.file = None  # type: ignore[assignment]
            screens[number].close()
