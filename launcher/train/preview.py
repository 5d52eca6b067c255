"""What a dry run shows of the data."""

from itertools import groupby

from rich.text import Text

from launcher import terminal
from launcher.data.steps import Position
from launcher.terminal import counted
from launcher.train.loop import last_step
from launcher.train.preparation import Job

_ROWS = 3
_CHARACTERS_OF_A_SPAN = 300


def show_rows(job: Job) -> None:
    terminal.out.print("The first rows, with trained tokens in [[brackets]]:", style="bold")
    for ids, trained in job.corpus.read(range(min(_ROWS, len(job.corpus)))):
        text = Text()
        for is_trained, tokens in groupby(zip(ids, trained, strict=True), key=lambda each: each[1]):
            span = _shortened(job.tokenizer.decode([int(token) for token, _ in tokens]))
            text.append(*((f"[[{span}]]", "green") if is_trained else (span, "dim")))
        terminal.out.print(text, end="\n\n")


def size_of_the_job(job: Job) -> str:
    tokens, steps = int(job.corpus.lengths.sum()), last_step(job, Position())
    held_out = f", and {len(job.eval_corpus):,} to evaluate on" if job.eval_corpus else ""
    return (
        f"{counted(len(job.corpus), 'row')} with {tokens:,} tokens{held_out}; "
        f"{counted(steps, 'step')} of {counted(job.order.global_batch, 'row')}"
    )


def _shortened(span: str) -> str:
    half = _CHARACTERS_OF_A_SPAN // 2
    span = span if len(span) <= 2 * half else f"{span[:half]} ... {span[-half:]}"
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in span)
