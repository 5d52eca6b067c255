"""Turns a row into token ids and labels. This is where the loss mask is made.

`SampleReader` gives a row's text with the spans to train on, and `Encoder` labels their tokens.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from launcher.config.recipe import TokenOptions
from launcher.data import rows
from launcher.data.chat.masks import ChatMasker
from launcher.data.chat.template import reads
from launcher.data.chat.turns import Chat, Turn, looks_like_turns, read_text, read_tools, read_turns
from launcher.data.findings import Kind, Seen
from launcher.data.mask_fields import number_of, read_tokens, take_switches, truth_of
from launcher.data.rows import IGNORED_LABEL, Example, PlainText, Row, Sample, Shape, Span, Tokens

# Raised whenever the same rows would give other tokens. Checkpoints note it.
TOKENS_VERSION = 4
# Tokenizing takes over 100 bytes a character, so a long text goes through in windows.
_WINDOW_CHARACTERS = 2**17
_OVERLAP_CHARACTERS = 2**11

Offsets = list[tuple[int, int]]
_START, _END = itemgetter(0), itemgetter(1)


@dataclass(frozen=True)
class TokenizeConfig:
    """Everything but the rows that decides a source's tokens. It is part of the cache key."""

    options: TokenOptions
    tokenizer: Any
    max_length: int  # of a block of text, and unless there is a `row_limit` where rows are cut
    vocabulary: int  # the model's, which may be larger or smaller than the tokenizer's
    stop_ids: tuple[int, ...] = ()  # of the model's generation config
    alpaca_has_history: bool = False  # in another source of the run
    row_limit: int | None = None  # up to which rows stay whole, if the user gave no max_length

    @property
    def longest_row(self) -> int:
        return self.row_limit or self.max_length

    @property
    def template_name(self) -> str:
        own = f"the chat template of {self.tokenizer.name_or_path}"
        return self.options.chat_template or own


class Encoded(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray | None  # None for text that runs on into blocks
    seen: Seen
    cut: int = 0  # tokens past the max_length that the user gave


class Encoder:
    def __init__(self, config: TokenizeConfig) -> None:
        tokenizer, self._cuts = config.tokenizer, config.row_limit is None
        self._max_length = config.longest_row
        self._reader, self._eos = SampleReader(config), tokenizer.eos_token
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.post_processor = None  # it would trim the spaces out of the offsets
        self._vocabulary = config.vocabulary
        self._added = frozenset(tokenizer.added_tokens_decoder)
        self._end = [tokenizer.eos_token_id]
        begins = tokenizer.backend_tokenizer.encode("a").ids[:1] == [tokenizer.bos_token_id]
        self._start = [tokenizer.bos_token_id] if begins else []

    def encode(self, shape: Shape, row: Row) -> Encoded:
        encoded = self._encode(shape, row)
        if len(encoded.ids) and encoded.ids.max() >= self._vocabulary:
            encoded.seen.add((Kind.BEYOND, ""))
        return encoded

    def _encode(self, shape: Shape, row: Row) -> Encoded:
        seen: Seen = set()
        sample = self._reader.read(shape, row, seen)
        if not (isinstance(sample, Tokens) or getattr(sample, "is_templated", False)):
            seen.add((Kind.STOP, self._eos))
        if isinstance(sample, PlainText):
            return self._encode_text(sample, seen)
        rest = 0
        if isinstance(sample, Tokens):
            ids = np.array(sample.ids, dtype=np.int32)
            labels = np.where(np.array(sample.trained, dtype=bool), ids, IGNORED_LABEL)
        else:
            first, offsets, rest = self._first_tokens(sample.text)
            ids, labels = self._encode_example(row, sample, first, offsets)
        ids, labels = ids.astype(np.int32), labels.astype(np.int32)
        length, limit = len(ids) + rest, self._max_length
        is_a_document = isinstance(sample, Tokens) and sample.is_a_document
        if length <= limit or is_a_document or not any(sample.trained):
            return Encoded(ids, labels, seen)
        if not self._cuts:
            problem = f"this row has {length:,} tokens, and the model has {limit:,} positions"
            hint = f"shorten or split such rows, or pass --max_length {limit} to cut them"
            raise row.refusal(problem, hint)
        seen.add((Kind.CUT, ""))
        return Encoded(ids[:limit], labels[:limit], seen, length - limit)

    def _encode_text(self, sample: PlainText, seen: Seen) -> Encoded:
        text, nothing = sample.text, np.zeros(0, dtype=np.int32)
        if sample.starts_document and not text.strip():
            return Encoded(nothing, nothing, seen)
        if sample.ends_document and text.rstrip().endswith(self._eos):
            text = text.rstrip()
        windows = [np.array(ids, np.int32) for ids, _ in self._windows(text)]
        ids = np.concatenate([nothing, *windows])
        start = self._start if sample.starts_document and ids[:1].tolist() != self._start else []
        end = self._end if sample.ends_document and ids[-1:].tolist() != self._end else []
        return Encoded(np.concatenate([start, ids, end]).astype(np.int32), None, seen)

    def _encode_example(
        self, row: Row, example: Example, ids: list[int], offsets: Offsets
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids and labels. A token outside the trained spans gets IGNORED_LABEL."""
        labels = np.full(len(ids) + 1, IGNORED_LABEL)  # with room for a stop after the text
        for span in example.trained:
            first = bisect_right(offsets, span.start, key=_END)
            after = bisect_left(offsets, span.end, key=_START)
            if first < after and offsets[first][0] < span.start and ids[first] in self._added:
                first += 1  # a header that takes in the spaces after it
            labels[first:after] = ids[first:after]
            if span.last is not None and after <= self._max_length and ids[after - 1] != span.last:
                raise row.refusal("the tokenizer splits the token that should end this reply")
        written = len(example.text.rstrip())
        for span in example.trained:
            if span.then is not None:
                after = bisect_left(offsets, span.end, key=_START)
                labels[after] = span.then
                if span.end >= written:
                    ids[after:] = [span.then]
        if example.is_templated:
            return np.array(ids), labels[: len(ids)]
        start = [] if ids[:1] == self._start else self._start
        is_answered = any(span.end == len(example.text) for span in example.trained)
        labels[-1] = self._end[0] if is_answered else IGNORED_LABEL
        labels = np.concatenate([[IGNORED_LABEL] * len(start), labels])
        return np.array(start + ids + self._end), labels

    def _first_tokens(self, text: str) -> tuple[list[int], Offsets, int]:
        """Returns a text's tokens up to some way past a row's limit, and counts the others."""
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
        """Yields the whole text's tokens in windows, each tokenized with text on both sides."""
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


class SampleReader:
    """Reads a row as a sample. Each method takes the columns that it uses out of `columns`."""

    def __init__(self, config: TokenizeConfig) -> None:
        self._options, self._tokenizer = config.options, config.tokenizer
        self._vocabulary = max(config.vocabulary, len(config.tokenizer))
        self._alpaca_has_history = config.alpaca_has_history
        self._masker = ChatMasker(self._tokenizer, config.template_name, config.stop_ids)

    def read(self, shape: Shape, row: Row, seen: Seen) -> Sample:
        columns = rows.columns_of(row, shape)
        first = shape.columns[0]
        sample: Sample
        if shape.kind != "tokens" and _is_switched_off(row, columns, shape, seen):
            return Tokens([], [])
        if shape.kind == "tokens":
            sample = read_tokens(row, columns, self._vocabulary)
            if _is_switched_off(row, columns, shape, seen):  # once its masks are out of the way
                return Tokens([], [])
        elif shape.kind == "text":
            sample = PlainText(_text(row, columns, first), row.starts_document, row.ends_document)
        elif shape.kind == "chat":
            turns = read_turns(row, columns.pop(first))
            sample = self._chat(row, turns, columns, seen, self._options.assistant_only_loss)
        elif looks_like_turns(columns[first]) or isinstance(columns[shape.columns[1]], list):
            turns = self._turns_of_a_pair(row, columns, shape)
            sample = self._chat(row, turns, columns, seen, self._options.spares_prompts)
        else:
            sample = self._pair(row, columns, shape, seen)
        unused = (name for name, value in columns.items() if name and any(rows.texts_in(value)))
        seen.update((Kind.UNUSED, name) for name in unused)
        seen.update((Kind.APPLIED, key) for key in shape.options)
        if self._options.completion_only_loss is not None:  # the two speak of rows of any shape
            seen.add((Kind.APPLIED, "assistant_only_loss"))
        if shape.kind == "pair":
            seen.add((Kind.APPLIED, "completion_only_loss"))
        return sample

    def _chat(
        self, row: Row, turns: list[Turn], columns: dict[str, Any], seen: Seen, replies_only: bool
    ) -> Example:
        if {"chosen", "rejected"} <= columns.keys() and turns and turns[-1].role != "assistant":
            raise rows.preference_refusal(row, "chosen and rejected make this preference data")
        if isinstance(columns.get("system"), list):
            columns["system"] = read_text(row, columns["system"], "system")[0]
        opening = turns[0].text if turns and turns[0].role == "system" else None
        if opening in (None, columns.get("system")) and (system := _text(row, columns, "system")):
            turns = turns if opening else [Turn("system", system), *turns]
        tools = read_tools(row, columns.pop("tools", None) or columns.pop("functions", None))
        own = columns.pop("chat_template_kwargs", None)
        own = rows.from_json(row, own, "chat_template_kwargs") or {}
        if not isinstance(own, dict):
            raise row.refusal("chat_template_kwargs must be an object")
        for key, value in own.items():
            if any(rows.texts_in(value)) and not reads(self._tokenizer, key):
                seen.add((Kind.LOST, f"chat_template_kwargs.{key}"))
        arguments = (self._options.chat_template_kwargs or {}) | own
        for key in ("chat_template", "chat_template_kwargs", "assistant_only_loss"):
            seen.add((Kind.APPLIED, key))
        seen.add((Kind.FORM, "chat"))
        for turn in turns:
            if replies_only and (flag := turn.trained_by) and turn.role != "assistant":
                problem = f"a turn of {turn.role} has {flag}, and only replies are trained"
                hint = f"pass --assistant_only_loss false, or set {flag} to false there"
                raise row.refusal(problem, hint)
        return self._masker.mask(row, Chat(turns, tools), arguments, seen, replies_only)

    def _turns_of_a_pair(self, row: Row, columns: dict[str, Any], shape: Shape) -> list[Turn]:
        prompt, completion = (
            read_turns(row, columns.pop(name))
            if looks_like_turns(columns[name])
            else [Turn(role, _text(row, columns, name))]
            for name, role in zip(shape.columns, ("user", "assistant"), strict=True)
        )
        if self._options.spares_prompts:
            prompt = [replace(turn, is_wanted=False) for turn in prompt]
        return prompt + completion

    def _pair(self, row: Row, columns: dict[str, Any], shape: Shape, seen: Seen) -> Example:
        form, is_alpaca = self._options.prompt_format, shape.columns[0] == rows.ALPACA.columns[0]
        if form == "auto":
            has_history = is_alpaca and (shape.has_history or self._alpaca_has_history)
            form = "chat" if has_history and self._tokenizer.chat_template else "plain"
            if is_alpaca:
                seen.add((Kind.ALPACA_AS, form))
        asks, answers = shape.columns
        pair = rows.Pair(_text(row, columns, asks), _text(row, columns, answers))
        if is_alpaca:
            pair = replace(pair, input=_input(row, columns), history=_history(row, columns))
        seen.update((Kind.APPLIED, key) for key in ("prompt_format", "assistant_only_loss"))
        if form == "chat":
            turns = []
            for prompt, reply in [*pair.history, (pair.request, pair.completion)]:
                turns += [Turn("user", prompt), Turn("assistant", reply)]
            return self._chat(row, turns, columns, seen, self._options.spares_prompts)
        pair = replace(pair, system=_text(row, columns, "system"))
        seen.add((Kind.FORM, "instruction" if is_alpaca and form == "plain" else form))
        end = self._tokenizer.eos_token
        if form == "alpaca":
            example = rows.alpaca_prompt(pair, end)
        else:
            example = rows.plain_prompt(pair, end, gap="\n\n" if is_alpaca else "")
        if self._options.spares_prompts or not example.trained:
            return example
        return replace(example, trained=[Span(0, len(example.text))])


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
    seen.update((Kind.SWITCHED_OFF, name) for name in off[:1])
    return bool(off)


def _check_labels(row: Row, columns: dict[str, Any]) -> None:
    label, labels = columns.get("label"), columns.get("labels")
    if truth_of(label) is False or number_of(label) == -1:
        problem = f"label: {rows.as_written(label)} marks a reply to avoid"
        raise rows.preference_refusal(row, problem)
    if isinstance(labels, list) and any(each in (False, IGNORED_LABEL) for each in labels):
        raise rows.preference_refusal(row, "labels marks parts of this row to avoid")


def _input(row: Row, columns: dict[str, Any]) -> str:
    """Returns what an instruction is about: Alpaca's input, or Dolly's context."""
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
    return row.checked(rows.as_written(value))


def _history(row: Row, columns: dict[str, Any]) -> list[tuple[str, str]]:
    history = rows.from_json(row, columns.pop("history", None), "history")
    is_a_list = isinstance(history, list)
    if not (is_a_list and all(isinstance(each, list) and len(each) == 2 for each in history)):
        raise row.refusal("history must be a list of pairs: a prompt and its completion")
    return [(_as_text(row, a, "history"), _as_text(row, b, "history")) for a, b in history]
