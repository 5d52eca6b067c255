"""Finds the spans of a rendered chat that carry loss, and checks them on every row."""

import json
import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import Any

from launcher.data.chat import template
from launcher.data.chat.grammar import Ending, Grammar, Words, any_of, learn
from launcher.data.chat.template import CALL, REASONING, CannotRender, Piece, Rendering, Template
from launcher.data.chat.turns import Chat
from launcher.data.findings import Kind, Seen
from launcher.data.rows import Example, Row, Span, texts_in
from launcher.diagnostics import LauncherError

_ANOTHER_TEMPLATE = (
    "pass a --chat_template that can write such a chat, or take this out of the data"
)
_ONLY_FOR_MATCHING = ("tool_call_id", "id", "type")


@dataclass(frozen=True)
class _Stretch:
    """Adjacent pieces of one turn. Some templates put a tool's result inside a turn."""

    turn: int
    start: int
    end: int
    last_field: str


class ChatMasker:
    """Renders chats with their trained spans. `stop_ids` are from the generation config."""

    def __init__(self, tokenizer: Any, name: str, stop_ids: tuple[int, ...]) -> None:
        self._tokenizer, self._name, self._words = tokenizer, name, Words(tokenizer)
        self._declared = frozenset(t for t, i in self._words.ids.items() if i in stop_ids)
        self._grammar = lru_cache(maxsize=64)(self._learn)

    def mask(
        self, row: Row, chat: Chat, arguments: Mapping[str, Any], seen: Seen, replies_only: bool
    ) -> Example:
        if not self._tokenizer.chat_template:
            model = self._tokenizer.name_or_path
            message = f"the data holds chats, and {model} has no chat template"
            hint = "pass --chat_template FILE.jinja, or use an instruction-tuned model"
            raise LauncherError.of("no-chat-template", message, hint=hint)
        if not chat.turns or (replies_only and not _trained_turns(chat, seen)):
            return Example("", [], is_templated=True)
        try:
            grammar, stops = self._grammar(json.dumps(arguments, default=str), bool(chat.tools))
            chat = self._without_doubled_tokens(chat, stops)
            for turn in chat.turns:
                seen.update((Kind.STOP_IN_TEXT, each) for each in stops.findall(turn.text))
            rendering = grammar.template.render(chat)
            row.checked(rendering.text)
            trained = _trained_turns(chat, seen)
            _note_losses(chat, rendering, trained, seen)
            spans = list(self._spans(chat, rendering, trained, grammar, stops, seen))
            _check_only_replies_are_trained(rendering, trained, spans)
            if not replies_only:
                unwanted = {i for i, turn in enumerate(chat.turns) if not turn.is_wanted}
                spans += _all_but(rendering, unwanted)
        except CannotRender as refusal:
            message = f"{self._name} cannot write this row: {refusal}"
            raise row.refusal(message, _ANOTHER_TEMPLATE, "chat-template") from None
        return Example(rendering.text, spans, is_templated=True)

    def _learn(self, arguments: str, with_tools: bool) -> tuple[Grammar, re.Pattern[str]]:
        parsed = json.loads(arguments)
        if taken := [name for name in parsed if template.is_reserved(self._tokenizer, name)]:
            raise CannotRender(f"{taken[0]} cannot be one of the chat_template_kwargs")
        declared = self._declared | {self._tokenizer.eos_token}
        renderer = Template(self._tokenizer, parsed)
        grammar = learn(renderer, self._words, declared, with_tools=with_tools)
        return grammar, any_of(declared | grammar.after_text.stops | grammar.after_call.stops)

    def _without_doubled_tokens(self, chat: Chat, stops: re.Pattern[str]) -> Chat:
        """Takes start and stop tokens off the turns' text, since the template writes its own."""
        turns, start = [], self._tokenizer.bos_token or ""
        for index, turn in enumerate(chat.turns):
            text = turn.text.removeprefix(start) if index < 2 else turn.text
            ending = text.rstrip()[-100:] if turn.role == "assistant" else ""
            if (found := stops.findall(ending)) and ending.endswith(found[-1]):
                text = text.rstrip().removesuffix(found[-1])
            turns.append(turn if len(text) == len(turn.text) else replace(turn, text=text))
        return replace(chat, turns=turns)

    def _spans(
        self,
        chat: Chat,
        rendering: Rendering,
        trained: set[int],
        grammar: Grammar,
        stops: re.Pattern[str],
        seen: Seen,
    ) -> Iterator[Span]:
        text, stretches = rendering.text, _stretches(rendering.pieces)
        ends = [0, *(stretch.end for stretch in stretches)]
        limits = [*(stretch.start for stretch in stretches[1:]), len(text)]
        starts = {
            i: self._start(text, ends[i], stretch.start, grammar)
            for i, stretch in enumerate(stretches)
            if stretch.turn in trained
        }
        written = len(text.rstrip())
        for index, start in starts.items():
            if start is None:
                raise CannotRender("it gives a reply no header, so that its start cannot be found")
            stretch, limit = stretches[index], limits[index]
            ending = grammar.after_call if stretch.last_field == CALL else grammar.after_text
            stop = stops.search(text, stretch.end, limit)
            if not stop and starts.get(index + 1, 0) is None:  # it joins two replies into one
                starts[index + 1] = start
            elif stop and self._stops_generation(stop[0], ending):
                seen.add((Kind.STOP, stop[0]))
                yield Span(start, stop.end(), last=self._tokenizer.convert_tokens_to_ids(stop[0]))
                if starts.get(index + 1, 0) is None:  # the next follows it without a header
                    starts[index + 1] = stretches[index + 1].start
            else:
                is_last = index == len(stretches) - 1 and stretch.turn >= len(chat.turns) - 1
                if stop:
                    end = stop.start()
                else:
                    end = _end_without_a_stop(text, stretch.end, limit, ending, is_last)
                seen.add((Kind.STOP, ending.final))
                if end < written:
                    seen.add((Kind.STOP_NOT_WRITTEN, ending.final))
                yield Span(start, end, then=self._tokenizer.convert_tokens_to_ids(ending.final))

    def _start(self, text: str, after: int, before: int, grammar: Grammar) -> int | None:
        """Returns where a reply's prompt ends, between the content before it and its own."""
        starts = []
        for opening in grammar.openings:
            found = text.rfind(opening.header, after, before) if opening.header else after
            if found >= 0:
                start = found + len(opening.header)
                starts.append(start + len(self._words.shared(opening.optional, text[start:before])))
        return max(starts, default=None)

    def _stops_generation(self, token: str, ending: Ending) -> bool:
        """Whether the model stops at the token, as it does not after gpt-oss's earlier replies."""
        lists_its_stops = len(self._declared) > 1 and ending.final in self._declared
        return token in self._declared or not lists_its_stops


def _trained_turns(chat: Chat, seen: Seen) -> set[int]:
    """Returns the replies to train on. Nothing prompts a chat's first turn, so it is never one."""
    trained = set()
    for index, turn in enumerate(chat.turns[1:], start=1):
        if turn.role == "assistant" and turn.is_wanted:
            if turn.is_empty:
                seen.add((Kind.EMPTY_REPLY, ""))
            else:
                trained.add(index)
    return trained


def _note_losses(chat: Chat, rendering: Rendering, trained: set[int], seen: Seen) -> None:
    lost = [piece for piece in rendering.pieces if piece.start is None or piece.end is None]
    answering = {piece.turn for piece in rendering.pieces if piece.field != REASONING}
    placed = [piece for piece in rendering.pieces if piece.place]
    written = {p.turn for p in placed if p.field != REASONING or p.turn not in answering}
    if empty := trained - written:
        fields = sorted({piece.field for piece in lost if piece.turn in empty})
        dropped = " and ".join(fields) or "assistant content"
        raise CannotRender(f"it drops {dropped}, so an empty reply would be trained")
    for piece in lost:
        is_answered = piece.turn < max(trained, default=0)
        if piece.field in ("user content", "tool output") and is_answered and not piece.place:
            raise CannotRender(f"it drops {piece.field}, which a trained reply answers")
    seen.update((Kind.LOST, piece.field) for piece in lost)
    # A template treats all turns alike, and a search for each would take quadratic time.
    firsts = {
        (turn.role, key): value
        for turn in reversed(chat.turns)
        for key, value in turn.extras.items()
        if value
    }
    for (role, key), value in firsts.items():
        is_content = key not in _ONLY_FOR_MATCHING and (role, key) != ("tool", "name")
        if key == "is_error":  # a flag, which leaves no text to look for
            seen.add((Kind.LOST, "a result's is_error"))
        elif is_content and not all(each in rendering.text for each in texts_in(value)):
            seen.add((Kind.LOST, f"a turn's {key}"))


def _stretches(pieces: list[Piece]) -> list[_Stretch]:
    placed = sorted((piece.place, piece.turn, piece.field) for piece in pieces if piece.place)
    stretches = []
    for turn, group in groupby(placed, key=lambda each: each[1]):
        places, _, fields = zip(*group, strict=True)
        stretches.append(_Stretch(turn, places[0][0], places[-1][1], fields[-1]))
    return stretches


def _end_without_a_stop(text: str, after: int, limit: int, ending: Ending, is_last: bool) -> int:
    gap = text[after:limit]
    if gap.lstrip().startswith(ending.closing):
        return after + gap.index(ending.closing) + len(ending.closing)
    if ending.next_header and ending.next_header in gap:
        return after + len(gap[: gap.index(ending.next_header)].rstrip())
    if is_last:
        return after + len(gap.rstrip())
    raise CannotRender("it gives a reply no end")


def _check_only_replies_are_trained(
    rendering: Rendering, trained: set[int], spans: list[Span]
) -> None:
    starts = [span.start for span in spans]
    for position, piece in rendering.sightings:
        index = bisect_right(starts, position) - 1
        if piece.turn not in trained and index >= 0 and position < spans[index].end:
            raise CannotRender(f"it writes {piece.field} inside a reply, where it would be trained")


def _all_but(rendering: Rendering, turns: set[int]) -> Iterator[Span]:
    start = 0
    for stretch in _stretches(rendering.pieces):
        if stretch.turn in turns:
            yield Span(start, stretch.start)
            start = stretch.end
    yield Span(start, len(rendering.text))
