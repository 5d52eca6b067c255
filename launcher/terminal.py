"""Everything we print goes through here. Users' text is never read as markup."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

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
