"""What a dry run shows of the data."""

from itertools import groupby

from rich.text import Text

from launcher import terminal
from launcher.data.steps import Position
from launcher.terminal import counted
from launcher.train.preparation import PreparedRun

_ROWS = 3
_CHARACTERS_OF_A_SPAN = 300


def show_rows(run: PreparedRun) -> None:
    terminal.out.print("The first rows, with trained tokens in [[brackets]]:", style="bold")
    for ids, trained in run.data.train.read(range(min(_ROWS, len(run.data.train)))):
        text = Text()
        for is_trained, tokens in groupby(zip(ids, trained, strict=True), key=lambda each: each[1]):
            span = _shortened(run.tokenizer.decode([int(token) for token, _ in tokens]))
            text.append(*((f"[[{span}]]", "green") if is_trained else (span, "dim")))
        terminal.out.print(text, end="\n\n")


def size_of_the_run(run: PreparedRun) -> str:
    tokens, steps = int(run.data.train.lengths.sum()), run.last_step(Position())
    held_out = f", and {len(run.data.evaluation):,} to evaluate on" if run.data.evaluation else ""
    return (
        f"{counted(len(run.data.train), 'row')} with {tokens:,} tokens{held_out}; "
        f"{counted(steps, 'step')} of {counted(run.order.global_batch, 'row')}"
    )


def _shortened(span: str) -> str:
    half = _CHARACTERS_OF_A_SPAN // 2
    span = span if len(span) <= 2 * half else f"{span[:half]} ... {span[-half:]}"
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in span)
