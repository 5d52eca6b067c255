"""A prompt and its completion as one text, without a chat template."""

from dataclasses import dataclass, field

from launcher.data.spans import Exchange, Span

# Stanford Alpaca's prompt. Models that were tuned on it expect it to the letter.
_ALPACA_TASK = "Below is an instruction that describes a task"
_ALPACA_INPUT = ", paired with an input that provides further context"
_ALPACA_REQUEST = ". Write a response that appropriately completes the request."


@dataclass(frozen=True)
class Pair:
    prompt: str
    completion: str
    input: str = ""
    system: str = ""
    history: list[tuple[str, str]] = field(default_factory=list)

    @property
    def request(self) -> str:
        return "\n\n".join(filter(None, [self.prompt, self.input]))


def plain(pair: Pair, end: str, *, gap: str) -> Exchange:
    """`gap` follows each prompt, and `end` each earlier completion."""
    asked = [*pair.history, (pair.request, pair.completion)]
    opening = f"{pair.system}\n\n" if pair.system else ""
    return _joined(opening, [(prompt and prompt + gap, reply) for prompt, reply in asked], end)


def alpaca(pair: Pair, end: str) -> Exchange:
    opening = pair.system or _ALPACA_TASK + _ALPACA_INPUT * bool(pair.input) + _ALPACA_REQUEST
    last = pair.prompt + (f"\n\n### Input:\n{pair.input}" if pair.input else "")
    asked = [*pair.history, (last, pair.completion)]
    turns = [
        (f"\n\n### Instruction:\n{prompt}\n\n### Response:\n", reply) for prompt, reply in asked
    ]
    return _joined(opening, turns, end)


def _joined(text: str, turns: list[tuple[str, str]], end: str) -> Exchange:
    spans = []
    for number, (prompt, reply) in enumerate(turns, start=1):
        if reply.rstrip().endswith(end):
            reply = reply.rstrip().removesuffix(end)
        start = len(text) + len(prompt)
        text += prompt + reply + (end if number < len(turns) else "")
        if reply.strip():
            spans.append(Span(start, len(text)))
    return Exchange(text, spans)
