"""Rows as tokens and labels. A label is the token that the one before it is taught to predict."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from launcher.data.corpus import IGNORED_LABEL
from launcher.data.findings import BEYOND, CUT, STOP, Seen
from launcher.data.rows import Row
from launcher.data.samples import SampleReader, Tokenizing
from launcher.data.shapes import Shape
from launcher.data.spans import Exchange, Passage, Tokens

# Tokenizing takes over 100 bytes a character, so a long text goes through in windows.
_WINDOW_CHARACTERS = 2**17
_OVERLAP_CHARACTERS = 2**11

Offsets = list[tuple[int, int]]
_START, _END = itemgetter(0), itemgetter(1)


class Encoded(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray | None  # None for text that runs on into blocks
    seen: Seen
    cut: int = 0  # tokens past the max_length that the user gave


class Encoder:
    def __init__(self, tokenizing: Tokenizing) -> None:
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
        if isinstance(sample, Passage):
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

    def _passage(self, passage: Passage, seen: Seen) -> Encoded:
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
        self, row: Row, exchange: Exchange, ids: list[int], offsets: Offsets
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
