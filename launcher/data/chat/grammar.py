"""How a template opens and ends a reply, learned from how it renders a few short chats."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from launcher.data.chat.template import CALL, CannotRender, Dialect, Rendering, Template
from launcher.data.chat.turns import Call, Chat, Turn

_ASKS, _REPLIES, _ANSWERS = Turn("user", "Ask"), Turn("assistant", "Reply"), Turn("tool", "Result")
_THINKS = replace(_REPLIES, reasoning="Think")
_CALLS = Turn("assistant", "", calls=(Call("look", {"key": "value"}),))
_AS_PYTHON_PRINTS = ("{'key': 'value'}", "{'type': 'text'")  # where a template expects text
_TOOL = {
    "type": "function",
    "function": {
        "name": "look",
        "description": "Look",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "Key"}},
            "required": ["key"],
        },
    },
}


class Words:
    """Compares text in whole tokens, tags and words: <think> shares nothing with </think>."""

    def __init__(self, tokenizer: Any) -> None:
        added = tokenizer.added_tokens_decoder
        self.ids = {token.content: i for i, token in added.items() if token.content.strip()}
        tokens = any_of(self.ids).pattern
        self._token = re.compile(tokens)
        self._word = re.compile(rf"{tokens}|</?\w+>|\w+|.", re.DOTALL)

    def tokens(self, text: str) -> list[str]:
        return self._token.findall(text)

    def shared(self, *texts: str) -> str:
        """Returns the text that all of `texts` begin with."""
        same = []
        for words in zip(*map(self._word.finditer, texts), strict=False):
            if len({word[0] for word in words}) > 1:
                break
            same.append(words[0][0])
        return "".join(same)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


@dataclass(frozen=True)
class Opening:
    header: str  # the end of what every reply is prompted with
    optional: str  # what a prompt goes on with, and a reply need not: <think>, say


@dataclass(frozen=True)
class Ending:
    stops: frozenset[str]  # the tokens that the template ends such a reply with
    final: str  # the one to teach where it writes none that stops generation
    closing: str  # what it writes after any such reply
    next_header: str


@dataclass(frozen=True)
class Grammar:
    template: Template
    openings: tuple[Opening, ...]  # after a user's turn, and after a tool's
    after_text: Ending
    after_call: Ending


def learn(template: Template, words: Words, stops: frozenset[str], *, with_tools: bool) -> Grammar:
    """Learns the template's grammar. `stops` are the stop tokens that the model declares."""
    probe = _Probe(template, words, [_TOOL] if with_tools else []).in_its_dialect()
    openings = [probe.opening([_ASKS])]
    after_call = after_text = probe.text_ending(stops, openings[0])
    with suppress(CannotRender):  # rows with calls are then refused, or lose them by name
        after_call = probe.call_ending(stops | after_text.stops, after_text)
    with suppress(CannotRender):
        openings.append(probe.opening([_ASKS, _CALLS, _ANSWERS]))
    return Grammar(probe.template, tuple(openings), after_text, after_call)


@dataclass(frozen=True)
class _Probe:
    """Renders short chats with a template, to see what it writes around their content."""

    template: Template
    words: Words
    tools: list[dict[str, Any]]
    start: tuple[Turn, ...] = ()

    def in_its_dialect(self) -> "_Probe":
        """Returns a probe with the first form of input in which the template loses nothing."""
        starts = [(), (Turn("system", "Rules"),)]
        readers = [self._with(Dialect(parts), start) for start in starts for parts in (False, True)]
        probe = next((each for each in readers if each._keeps([_ASKS, _REPLIES])), readers[0])
        parts = probe.template.dialect.content_as_parts
        for flags in product((False, True), repeat=3):
            caller = probe._with(Dialect(parts, *flags[::-1]), probe.start)
            if caller._keeps([_ASKS, _CALLS, _ANSWERS, _REPLIES]):
                return caller
        return probe

    def opening(self, before: list[Turn]) -> Opening:
        index = len(before) - 1
        written = list(self._gaps_before_replies(before))
        prompt = self._gap(before, index, as_a_prompt=True)
        if not written:
            raise CannotRender("it loses the replies")
        if prompt == self._gap(before, index):  # it has no generation prompt, or always one
            begun = (self.words.shared(prompt, each) for each in written)
            prompt = max(self.words.shared(*written).rstrip(" "), *begun, key=len)
        always = self.words.shared(prompt, *written)
        tokens = self.words.tokens(always)
        start = always.rindex(tokens[-1]) if tokens else always.rstrip().rfind("\n") + 1
        return Opening(always[start:], prompt[len(always) :])

    def text_ending(self, declared: frozenset[str], opening: Opening) -> Ending:
        closing, last, earlier = self._after(_REPLIES, _ASKS)
        tokens = self.words.tokens(closing)
        if tokens:
            # Some templates always go on to the next reply's header.
            header = opening.header.strip()
            own = tokens[0] if header and last.endswith(header) else tokens[-1]
            stop = next((token for token in tokens if token in declared), own)
            return Ending(frozenset([stop]), stop, closing, earlier)
        return self._by_what_follows(closing, last, earlier)

    def call_ending(self, known: frozenset[str], after_text: Ending) -> Ending:
        closing, last, earlier = self._after(_CALLS, _ANSWERS)
        tokens = self.words.tokens(closing)
        stop = next((token for token in tokens if token in known), None)
        ends_in_a_header = after_text.next_header.startswith(after_text.final)
        if not stop and (self.words.tokens(last) or ends_in_a_header or not after_text.stops):
            return self._by_what_follows(closing, last, earlier)
        stop = stop or (tokens[-1] if tokens else after_text.final)
        return Ending(frozenset([stop]), stop, closing, earlier)

    def _by_what_follows(self, closing: str, last: str, earlier: str) -> Ending:
        """Returns the ending where last and earlier replies differ. GLM's is the next header."""
        stops = self.words.tokens(last)[:1]
        stops += [token for token in self.words.tokens(earlier)[:1] if earlier.startswith(token)]
        final = stops[0] if stops else self.template.tokenizer.eos_token
        return Ending(frozenset(stops), final, closing, earlier)

    def _after(self, reply: Turn, following: Turn) -> tuple[str, str, str]:
        """Returns what follows every reply, then what follows a last one, and an earlier one."""
        last = self._gap([_ASKS, reply], 1)
        earlier = self._gap([_ASKS, reply, following, _REPLIES], 1)
        closing = self.words.shared(last, earlier)
        return closing.strip(), last[len(closing) :].strip(), earlier[len(closing) :].strip()

    def _gaps_before_replies(self, before: list[Turn]) -> Iterator[str]:
        earlier = [[_REPLIES, _ASKS, _REPLIES], [_THINKS, _ASKS, _REPLIES]]
        for reply in [[_REPLIES], [_THINKS], [_CALLS], *earlier]:
            with suppress(CannotRender):
                self._gap(before + reply, len(before))  # the reply must be there
                yield self._gap(before + reply, len(before) - 1)

    def _gap(self, turns: list[Turn], index: int, *, as_a_prompt: bool = False) -> str:
        """Returns the text from the end of that turn's content to the next content."""
        rendering = self._render(turns, as_a_prompt=as_a_prompt)
        places = [(piece.turn - len(self.start), piece.place) for piece in rendering.pieces]
        ends = [place[1] for turn, place in places if place and turn == index]
        if not ends:
            raise CannotRender(f"it loses what the {turns[index].role} says")
        starts = [place[0] for _, place in places if place and place[0] >= max(ends)]
        return rendering.text[max(ends) : min(starts, default=None)]

    def _keeps(self, turns: list[Turn]) -> bool:
        try:
            rendering = self._render(turns)
        except CannotRender:
            return False
        if any(each in rendering.text for each in _AS_PYTHON_PRINTS):
            return False
        if any(turn.calls for turn in turns):
            return all(piece.place for piece in rendering.pieces if piece.field == CALL)
        return all(piece.place for piece in rendering.pieces if piece.turn >= len(self.start))

    def _render(self, turns: list[Turn], *, as_a_prompt: bool = False) -> Rendering:
        chat = Chat([*self.start, *turns], self.tools)
        return self.template.render(chat, as_a_prompt=as_a_prompt)

    def _with(self, dialect: Dialect, start: tuple[Turn, ...]) -> "_Probe":
        return replace(self, template=replace(self.template, dialect=dialect), start=start)
