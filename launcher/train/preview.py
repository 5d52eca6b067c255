"""An audit, and the size of a run, for people."""

from itertools import groupby
from typing import Any

from rich.text import Text

from launcher import terminal
from launcher.data.corpus import IGNORED_LABEL
from launcher.terminal import counted

_CHARACTERS_OF_A_SPAN = 300


def size_of_the_run(audit: dict[str, Any]) -> str:
    held_out = f", and {audit['eval_rows']:,} to evaluate on" if audit["eval_rows"] else ""
    packs = f" in {counted(audit['packs'], 'pack')}" if audit["packs"] else ""
    batch = counted(audit["global_batch"], "pack" if packs else "row")
    return (
        f"{counted(audit['rows'], 'row')} with {audit['tokens']:,} tokens{packs}{held_out}; "
        f"{counted(audit['steps'], 'step')} of {batch}"
    )


def show_audit(audit: dict[str, Any], tokenizer: Any) -> None:
    lengths = ", ".join(f"{name} {length:,}" for name, length in audit["lengths"].items())
    terminal.out.print(f"{size_of_the_run(audit)}\nTokens in a row: {lengths}\n")
    counts = ("rows", "trained_tokens", "context_tokens")
    terminal.print_table(
        ("source", "rows", "trained tokens", "context tokens", "share", "repeats"),
        [
            (
                each["path"],
                *(f"{each[key]:,}" for key in counts),
                f"{each['share']:.1%}",
                f"{each['repeats']:.3g}",
            )
            for each in audit["sources"]
        ],
    )
    terminal.out.print("\nThe first rows, with trained tokens in [[brackets]]:", style="bold")
    for sample in audit["samples"]:
        terminal.out.print(_marked(sample, tokenizer), end="\n\n")


def _marked(sample: dict[str, list[int]], tokenizer: Any) -> Text:
    """A label that is not its own token is shown before that token."""
    tokens = []
    for token, label in zip(sample["input_ids"], sample["labels"], strict=True):
        tokens += [(label, True)] * (label != IGNORED_LABEL) + [(token, False)] * (label != token)
    text = Text()
    for is_trained, run in groupby(tokens, key=lambda each: each[1]):
        span = _shortened(tokenizer.decode([token for token, _ in run]))
        text.append(*((f"[[{span}]]", "green") if is_trained else (span, "dim")))
    return text


def _shortened(span: str) -> str:
    half = _CHARACTERS_OF_A_SPAN // 2
    span = span if len(span) <= 2 * half else f"{span[:half]} ... {span[-half:]}"
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in span)
