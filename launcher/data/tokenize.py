"""Tokenizing rows: what each row says, and its token ids and labels."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from launcher.config.recipe import TokenOptions
from launcher.data.chat.masks import ChatMasker
from launcher.data.chat.template import reads
from launcher.data.chat.turns import (
    Chat,
    Turn,
    looks_like_turns,
    read_system,
    read_tools,
    read_turns,
)
from launcher.data.findings import (
    ALPACA_AS,
    APPLIED,
    BEYOND,
    CUT,
    FORM,
    LOST,
    STOP,
    SWITCHED_OFF,
    UNUSED,
    Seen,
)
from launcher.data.loss_mask import number_of, read_tokens, take_switches, truth_of
from launcher.data.rows import (
    ALPACA,
    IGNORED_LABEL,
    Document,
    Example,
    Pair,
    Row,
    Sample,
    Shape,
    Span,
    Tokens,
    alpaca_prompt,
    as_written,
    columns_of,
    from_json,
    plain_prompt,
    preference_refusal,
    texts_in,
)

# Tokenizing takes over 100 bytes a character, so a long text goes through in windows.
_WINDOW_CHARACTERS = 2**17
_OVERLAP_CHARACTERS = 2**11

Offsets = list[tuple[int, int]]
_START, _END = itemgetter(0), itemgetter(1)


@dataclass(frozen=True)
class TokenizeConfig:
    """All that decides a source's tokens, but its rows."""

    options: TokenOptions
    tokenizer: Any
    max_length: int  # of a block of text, and unless there is a `row_limit` where rows are cut
    vocabulary: int  # the model's, which may be larger or smaller than the tokenizer's
    stop_ids: tuple[int, ...] = ()  # of the model's generation config
    alpaca_has_history: bool = False  # in another source of the run
    row_limit: int | None = None  # up to which rows stay whole, if the user gave no max_length
    keeps_left_over: bool = False  # whether text that fills no block becomes a short row

    @property
    def longest_row(self) -> int:
        return self.row_limit or self.max_length

    @property
    def template_name(self) -> str:
        own = f"the chat template of {self.tokenizer.name_or_path}"
        return self.options.chat_template or own


class SampleReader:
    """Each method takes the columns that it uses out of `columns`."""

    def __init__(self, tokenizing: TokenizeConfig) -> None:
        self._options, self._tokenizer = tokenizing.options, tokenizing.tokenizer
        self._vocabulary = max(tokenizing.vocabulary, len(tokenizing.tokenizer))
        self._alpaca_has_history = tokenizing.alpaca_has_history
        self._masker = ChatMasker(self._tokenizer, tokenizing.template_name, tokenizing.stop_ids)

    def read(self, shape: Shape, row: Row, seen: Seen) -> Sample:
        columns = columns_of(row, shape)
        first = shape.columns[0]
        sample: Sample
        if shape.kind != "tokens" and _is_switched_off(row, columns, shape, seen):
            return Tokens([], [])
        if shape.kind == "tokens":
            sample = read_tokens(row, columns, self._vocabulary)
            if _is_switched_off(row, columns, shape, seen):  # once its masks are out of the way
                return Tokens([], [])
        elif shape.kind == "text":
            sample = Document(_text(row, columns, first), row.starts_document, row.ends_document)
        elif shape.kind == "chat":
            sample = self._chat(row, read_turns(row, columns.pop(first)), columns, seen)
        elif looks_like_turns(columns[first]) or isinstance(columns[shape.columns[1]], list):
            turns = self._turns_of_a_pair(row, columns, *shape.columns)
            sample = self._chat(row, turns, columns, seen, is_a_pair=True)
        else:
            sample = self._pair(row, columns, shape, seen)
        seen.update(
            (UNUSED, name) for name, value in columns.items() if name and any(texts_in(value))
        )
        seen.update((APPLIED, key) for key in shape.options)
        if self._options.completion_only_loss is not None:  # the two speak of rows of any shape
            seen.add((APPLIED, "assistant_only_loss"))
        if shape.kind == "pair":
            seen.add((APPLIED, "completion_only_loss"))
        return sample

    def _chat(
        self,
        row: Row,
        turns: list[Turn],
        columns: dict[str, Any],
        seen: Seen,
        *,
        is_a_pair: bool = False,
    ) -> Example:
        if {"chosen", "rejected"} <= columns.keys() and turns and turns[-1].role != "assistant":
            raise preference_refusal(row, "chosen and rejected make this preference data")
        if isinstance(columns.get("system"), list):
            columns["system"] = read_system(row, columns["system"])
        opening = turns[0].text if turns and turns[0].role == "system" else None
        if opening in (None, columns.get("system")) and (system := _text(row, columns, "system")):
            turns = turns if opening else [Turn("system", system), *turns]
        tools = read_tools(row, columns.pop("tools", None) or columns.pop("functions", None))
        own = (
            from_json(row, columns.pop("chat_template_kwargs", None), "chat_template_kwargs") or {}
        )
        if not isinstance(own, dict):
            raise row.refusal("chat_template_kwargs must be an object")
        unread = (
            key
            for key, value in own.items()
            if any(texts_in(value)) and not reads(self._tokenizer, key)
        )
        seen.update((LOST, f"chat_template_kwargs.{key}") for key in unread)
        arguments = (self._options.chat_template_kwargs or {}) | own
        seen.update(
            (APPLIED, key)
            for key in ("chat_template", "chat_template_kwargs", "assistant_only_loss")
        )
        seen.add((FORM, "chat"))
        options = self._options
        replies_only = options.spares_prompts if is_a_pair else options.assistant_only_loss
        for turn in turns:
            if replies_only and turn.trained_by and turn.role != "assistant":
                problem = (
                    f"a turn of {turn.role} has {turn.trained_by}, and only replies are trained"
                )
                hint = f"pass --assistant_only_loss false, or set {turn.trained_by} to false there"
                raise row.refusal(problem, hint)
        return self._masker.mask(
            row, Chat(turns, tools), arguments, seen, replies_only=replies_only
        )

    def _turns_of_a_pair(
        self, row: Row, columns: dict[str, Any], asks: str, answers: str
    ) -> list[Turn]:
        prompt, completion = (
            read_turns(row, columns.pop(name))
            if looks_like_turns(columns[name])
            else [Turn(role, _text(row, columns, name))]
            for name, role in ((asks, "user"), (answers, "assistant"))
        )
        if self._options.spares_prompts:
            prompt = [replace(turn, is_wanted=False) for turn in prompt]
        return prompt + completion

    def _pair(self, row: Row, columns: dict[str, Any], shape: Shape, seen: Seen) -> Example:
        form, is_alpaca = self._options.prompt_format, shape.columns[0] == ALPACA.columns[0]
        if form == "auto":
            has_history = is_alpaca and (shape.has_history or self._alpaca_has_history)
            form = "chat" if has_history and self._tokenizer.chat_template else "plain"
            seen.update([(ALPACA_AS, form)] * is_alpaca)
        asks, answers = shape.columns
        pair = Pair(_text(row, columns, asks), _text(row, columns, answers))
        if is_alpaca:
            pair = replace(pair, input=_input(row, columns), history=_history(row, columns))
        seen.update((APPLIED, key) for key in ("prompt_format", "assistant_only_loss"))
        if form == "chat":
            said = [*pair.history, (pair.request, pair.completion)]
            turns = [
                Turn(role, text)
                for each in said
                for role, text in zip(("user", "assistant"), each, strict=True)
            ]
            return self._chat(row, turns, columns, seen, is_a_pair=True)
        pair = replace(pair, system=_text(row, columns, "system"))
        seen.add((FORM, "instruction" if is_alpaca and form == "plain" else form))
        end, gap = self._tokenizer.eos_token, "\n\n" * is_alpaca
        exchange = (
            alpaca_prompt(pair, end) if form == "alpaca" else plain_prompt(pair, end, gap=gap)
        )
        if self._options.spares_prompts or not exchange.trained:
            return exchange
        return replace(exchange, trained=[Span(0, len(exchange.text))])


def _is_switched_off(row: Row, columns: dict[str, Any], shape: Shape, seen: Seen) -> bool:
    """Whether a field such as `weight: 0` leaves the row out. It is taken out of `columns`."""
    others = {name: value for name, value in columns.items() if name not in shape.columns}
    if "input_ids" in others:  # the user named columns of text, and the lists speak of the tokens
        others = {name: value for name, value in others.items() if not isinstance(value, list)}
    if shape.kind != "text":  # beside plain text, a label is a class
        _check_labels(row, others)
    switches = take_switches(row, others)
    for name in switches:
        del columns[name]
    off = [name for name, is_on in switches.items() if not is_on]
    seen.update((SWITCHED_OFF, name) for name in off[:1])
    return bool(off)


def _check_labels(row: Row, columns: dict[str, Any]) -> None:
    label, labels = columns.get("label"), columns.get("labels")
    if truth_of(label) is False or number_of(label) == -1:
        raise preference_refusal(row, f"label: {as_written(label)} marks a reply to avoid")
    if isinstance(labels, list) and any(each in (False, IGNORED_LABEL) for each in labels):
        raise preference_refusal(row, "labels marks parts of this row to avoid")


def _input(row: Row, columns: dict[str, Any]) -> str:
    """What an instruction is about: Alpaca's input, or Dolly's context."""
    texts = [_text(row, columns, "input")]
    if not isinstance(columns.get("context"), list | dict):
        texts.append(_text(row, columns, "context"))
    return "\n\n".join(dict.fromkeys(filter(None, texts)))


def _text(row: Row, columns: dict[str, Any], name: str) -> str:
    return _as_text(row, columns.pop(name, None), name)


def _as_text(row: Row, value: Any, name: str) -> str:
    if isinstance(value, list | dict | bytes):
        hint = 'from pandas, save with orient="records"' if isinstance(value, dict) else None
        raise row.refusal(f"{name} must be text, not a {type(value).__name__}", hint)
    return row.checked(as_written(value))


def _history(row: Row, columns: dict[str, Any]) -> list[tuple[str, str]]:
    history = from_json(row, columns.pop("history", None), "history")
    if not (
        isinstance(history, list) and all(isinstance(e, list) and len(e) == 2 for e in history)
    ):
        raise row.refusal("history must be a list of pairs: a prompt and its completion")
    return [(_as_text(row, a, "history"), _as_text(row, b, "history")) for a, b in history]


class Encoded(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray | None  # None for text that runs on into blocks
    seen: Seen
    cut: int = 0  # tokens past the max_length that the user gave


class Encoder:
    def __init__(self, tokenizing: TokenizeConfig) -> None:
        tokenizer, self._cuts = tokenizing.tokenizer, tokenizing.row_limit is None
        self._max_length = tokenizing.longest_row
        self._reader, self._eos = SampleReader(tokenizing), tokenizer.eos_token
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.post_processor = None  # it would trim the spaces out of the offsets
        self._vocabulary = tokenizing.vocabulary
        self._added = frozenset(tokenizer.added_tokens_decoder)
        self._end = [tokenizer.eos_token_id]
        begins = tokenizer.backend_tokenizer.encode("a").ids[:1] == [tokenizer.bos_token_id]
        self._start = [tokenizer.bos_token_id] if begins else []

    def encode(self, shape: Shape, row: Row) -> Encoded:
        encoded = self._encode(shape, row)
        if len(encoded.ids) and encoded.ids.max() >= self._vocabulary:
            encoded.seen.add((BEYOND, ""))
        return encoded

    def _encode(self, shape: Shape, row: Row) -> Encoded:
        seen: Seen = set()
        sample = self._reader.read(shape, row, seen)
        if not (isinstance(sample, Tokens) or getattr(sample, "is_templated", False)):
            seen.add((STOP, self._eos))
        if isinstance(sample, Document):
            return self._passage(sample, seen)
        rest = 0
        if isinstance(sample, Tokens):
            ids = np.array(sample.ids, dtype=np.int32)
            labels = np.where(np.array(sample.trained, dtype=bool), ids, IGNORED_LABEL)
        else:
            first, offsets, rest = self._first_tokens(sample.text)
            ids, labels = self._exchange(row, sample, first, offsets)
        ids, labels = ids.astype(np.int32), labels.astype(np.int32)
        length, limit = len(ids) + rest, self._max_length
        is_a_document = isinstance(sample, Tokens) and sample.is_a_document
        if length <= limit or is_a_document or not any(sample.trained):
            return Encoded(ids, labels, seen)
        if not self._cuts:
            raise row.refusal(
                f"this row has {length:,} tokens, and the model has {limit:,} positions",
                f"shorten or split such rows, or pass --max_length {limit} to cut them",
            )
        seen.add((CUT, ""))
        return Encoded(ids[:limit], labels[:limit], seen, length - limit)

    def _passage(self, passage: Document, seen: Seen) -> Encoded:
        text, nothing = passage.text, np.zeros(0, dtype=np.int32)
        if passage.starts_document and not text.strip():
            return Encoded(nothing, nothing, seen)
        if passage.ends_document and text.rstrip().endswith(self._eos):
            text = text.rstrip()
        ids = np.concatenate(
            [nothing, *(np.array(each, np.int32) for each, _ in self._windows(text))]
        )
        start = self._start if passage.starts_document and ids[:1].tolist() != self._start else []
        end = self._end if passage.ends_document and ids[-1:].tolist() != self._end else []
        return Encoded(np.concatenate([start, ids, end]).astype(np.int32), None, seen)

    def _exchange(
        self, row: Row, exchange: Example, ids: list[int], offsets: Offsets
    ) -> tuple[np.ndarray, np.ndarray]:
        labels = np.full(len(ids) + 1, IGNORED_LABEL)  # with room for a stop after the text
        for span in exchange.trained:
            first = bisect_right(offsets, span.start, key=_END)
            after = bisect_left(offsets, span.end, key=_START)
            if first < after and offsets[first][0] < span.start and ids[first] in self._added:
                first += 1  # a header that takes in the spaces after it
            labels[first:after] = ids[first:after]
            if span.last is not None and after <= self._max_length and ids[after - 1] != span.last:
                raise row.refusal("the tokenizer splits the token that should end this reply")
        written = len(exchange.text.rstrip())
        for span in exchange.trained:
            if span.then is not None:
                after = bisect_left(offsets, span.end, key=_START)
                labels[after] = span.then
                if span.end >= written:
                    ids[after:] = [span.then]
        if exchange.is_templated:
            return np.array(ids), labels[: len(ids)]
        start = [] if ids[:1] == self._start else self._start
        is_answered = any(span.end == len(exchange.text) for span in exchange.trained)
        labels[-1] = self._end[0] if is_answered else IGNORED_LABEL
        return np.array(start + ids + self._end), np.concatenate(
            [[IGNORED_LABEL] * len(start), labels]
        )

    def _first_tokens(self, text: str) -> tuple[list[int], Offsets, int]:
        """All of them, or at least more than a row holds, and the number of the others."""
        ids: list[int] = []
        offsets: Offsets = []
        rest = 0
        for more_ids, more_offsets in self._windows(text):
            if len(ids) > self._max_length:
                rest += len(more_ids)
            else:
                ids += more_ids
                offsets += more_offsets
        return ids, offsets, rest

    def _windows(self, text: str) -> Iterator[tuple[list[int], Offsets]]:
        """Each is tokenized with some text on both sides, and so gives the whole text's tokens."""
        context = start = 0
        while start < len(text):
            end = start + _WINDOW_CHARACTERS
            piece = text[context : end + _OVERLAP_CHARACTERS]
            encoding = self._backend.encode(piece, add_special_tokens=False)
            offsets = encoding.offsets
            offsets = [(a + context, b + context) for a, b in offsets] if context else offsets
            first, after = (bisect_left(offsets, edge, key=_START) for edge in (start, end))
            yield encoding.ids[first:after], offsets[first:after]
            overlap = bisect_left(offsets, end - _OVERLAP_CHARACTERS, key=_START)
            context, start = offsets[overlap][0] if overlap < after else end, end
