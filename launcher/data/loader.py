"""The data loader: one rank's micro-batches for each step.

The sampler says which rows make up a step. Here they are spread over the ranks and their
micro-batches, collated as one packed sequence or as padded rows, and sent to the device.
"""

import heapq
import math
from collections.abc import Container, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from launcher.data.rows import IGNORED_LABEL, TokenRow
from launcher.diagnostics import LauncherError

if TYPE_CHECKING:  # they import the readers, which a model's loss has no use for
    from launcher.data.blend import Step
    from launcher.data.corpus import Rows
    from launcher.data.dataset import RunData

_ROWS_A_SHAPE = 64

Shares = list[list[list[int]]]  # the rows of each micro-batch of each rank


@dataclass(frozen=True)
class CollateConfig:
    packed: bool  # whether the model takes a batch's rows as one sequence
    max_length: int
    for_cuda_graphs: bool = False  # whether to pad to a few shapes, as each needs its own graph
    slices: int = 1  # context parallelism cuts the packed sequence into this many
    cp_rank: int = 0
    rows_alone: bool = False  # whether each row must be a micro-batch of its own


class RowLengths:
    """The lengths of packed rows, made opaque: torch.compile recompiles for each new tuple."""

    def __init__(self, lengths: list[int], longest: int, device: Any = "cpu") -> None:
        self.lengths, self.longest = lengths, longest
        self.starts = _moved(torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32), device)


@dataclass(frozen=True)
class MicroBatch:
    inputs: dict[str, Any]  # for the model
    positions: torch.Tensor  # of the tokens that predict a label, in the flattened batch
    targets: torch.Tensor
    token_rows: torch.Tensor  # the row of each token in the flattened batch, or `row_count`
    row_count: int  # without the padding, and the rows that only keep a rank in step
    is_full: bool  # every row has the greatest length
    target_sources: torch.Tensor | None = None  # in a mixture, the number of each target's source

    @property
    def token_count(self) -> int:
        return self.inputs["input_ids"].numel()

    def of_sources(self, row_sources: list[int]) -> Self:
        sources = torch.tensor(row_sources, dtype=torch.long)
        return replace(self, target_sources=sources[self.token_rows[self.positions]])

    def to(self, device: torch.device) -> Self:
        if self.targets.device.type == device.type:
            return self
        return replace(
            self,
            inputs={name: _moved(value, device) for name, value in self.inputs.items()},
            positions=_moved(self.positions, device),
            targets=_moved(self.targets, device),
            token_rows=_moved(self.token_rows, device),
            target_sources=_moved(self.target_sources, device),
        )


@dataclass(frozen=True)
class StepBatch:
    """This rank's micro-batches of one step, and the counts of all ranks together."""

    micro_batches: list[MicroBatch]  # none, for a step that is to be skipped
    label_count: int
    row_lengths: np.ndarray
    labels_by_source: np.ndarray | None = None  # if there are several

    def to(self, device: torch.device) -> Self:
        return replace(self, micro_batches=[each.to(device) for each in self.micro_batches])


@dataclass
class DataLoader:
    """Yields the steps of one data-parallel rank. Its state is the same on any number of ranks."""

    data: "RunData"
    config: CollateConfig
    micro_batch_size: int
    dp_rank: int
    dp_size: int
    device: torch.device
    local_ranks: int = 1  # on this machine, which share the work of a stream
    failure: LauncherError | None = None  # why the step after the latest cannot be read
    _state: dict[str, Any] = field(default_factory=lambda: {"step": 0, "tokens": 0})

    @property
    def step(self) -> int:
        """The number of steps that it has yielded, those before a resume included."""
        return self._state["step"]

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state = dict(state)

    def steps_until(self, last_step: int, skipped: Container[int] = ()) -> Iterator[StepBatch]:
        """Yields each step. By then the next one's micro-batches are on their way to the device.

        If the next one cannot be read, `failure` says so in time for a save. Call it on every rank.
        """
        if last_step <= self.step:
            return
        order, start = self.data.order(self._state), self.data.at_its_pace(self._state)
        thread = ThreadPoolExecutor(max_workers=1)
        with ExitStack() as stack:
            stack.callback(thread.shutdown, wait=False)  # last, since it may wait for a stream
            steps = stack.enter_context(order.steps_from(start, self.local_ranks))
            batches = self._collated(islice(steps, last_step - self.step), start, skipped)
            coming = thread.submit(next, batches, None)

            def take() -> tuple[StepBatch, dict[str, Any]] | None:
                nonlocal coming
                found, coming = coming.result(), thread.submit(next, batches, None)
                return found and (found[0].to(self.device), found[1])

            following = take()
            while following:
                (batch, self._state), following = following, None
                try:
                    following = take()
                except LauncherError as failure:
                    self.failure = failure
                yield batch

    def _collated(
        self, steps: Iterator[tuple["Step", Any]], state: dict[str, Any], skipped: Container[int]
    ) -> Iterator[tuple[StepBatch, dict[str, Any]]]:
        for step, after in steps:
            number = state["step"] + 1
            batch = StepBatch([], 0, np.zeros(0, int)) if number in skipped else self.batch_of(step)
            tokens = state["tokens"] + int(batch.row_lengths.sum(dtype=np.int64))
            state = state | after | {"step": number, "tokens": tokens}
            yield batch, state

    def batch_of(self, step: "Step") -> StepBatch:
        """Returns this rank's share of a step."""
        batch = self._collate(step.rows, step.items, self.data.pack_tokens, step)
        if (sources := len(self.data.parts)) == 1:
            return batch
        labels = np.bincount(step.sources, step.rows.labels[step.numbers], sources)
        return replace(batch, labels_by_source=labels)

    def eval_batches(self, name: str) -> Iterator[StepBatch]:
        """Yields every row of an evaluation set once, the longest first, a micro-batch a rank."""
        corpus = self.data.evaluation[name]
        rows = self.dp_size * (1 if self.config.rows_alone else self.micro_batch_size)
        longest_first = np.argsort(-corpus.lengths, kind="stable")
        for start in range(0, len(corpus), rows):
            yield self._collate(corpus, [longest_first[start : start + rows]])

    def largest_micro_batches(self, last_step: int) -> tuple[MicroBatch, MicroBatch]:
        """Returns this rank's largest micro-batch of the next step, and of all steps to come."""

        def largest_of(steps: list["Step"]) -> MicroBatch:
            batches = (each for step in steps for each in self.batch_of(step).micro_batches)
            return max(batches, key=lambda batch: batch.token_count)

        order = self.data.order(self._state)
        heaviest = order.heaviest_steps(self._state, last_step)
        return largest_of([order.first_step(self._state)]), largest_of(heaviest)

    def _collate(
        self,
        corpus: "Rows",
        items: list[np.ndarray],
        pack_tokens: int = 0,
        step: "Step | None" = None,
    ) -> StepBatch:
        rows, ranks, size = np.concatenate(items), self.dp_size, self.micro_batch_size
        if self.config.rows_alone:
            shares = spread(rows, corpus.lengths, ranks, 1, by_tokens=False)
        elif not pack_tokens:
            shares = spread(rows, corpus.lengths, ranks, size, by_tokens=self.config.packed)
        elif self.config.packed:
            shares = spread_packs(items, ranks, size)
        else:
            shares = spread_padded(rows, corpus.lengths, ranks, size * pack_tokens)
        own = [collate(corpus.read(share), self.config) for share in shares[self.dp_rank]]
        if step and len(self.data.parts) > 1:
            source_of = dict(zip(rows.tolist(), step.sources.tolist(), strict=True))
            for index, share in enumerate(shares[self.dp_rank]):
                own[index] = own[index].of_sources([source_of[row] for row in share])
        return StepBatch(own, int(corpus.labels[rows].sum()), corpus.lengths[rows])


def spread(
    rows: np.ndarray, lengths: np.ndarray, ranks: int, batch_size: int, *, by_tokens: bool
) -> Shares:
    """Returns each rank's micro-batches. All ranks get as many, though some may be empty.

    Packed rows are balanced by tokens, the longest first, since all wait for the slowest rank.
    Padded rows are sorted by length, which wastes the least.
    """
    count = ranks * math.ceil(len(rows) / (ranks * batch_size))
    longest_first = sorted(map(int, rows), key=lambda row: -lengths[row])
    if by_tokens:
        bins: list[list[int]] = [[] for _ in range(count)]
        loads = [(0, index) for index in range(len(bins))]
        for row in longest_first:
            load, index = loads[0]
            bins[index].append(row)
            heapq.heapreplace(loads, (load + int(lengths[row]), index))
    else:
        bins = [part.tolist() for part in np.array_split(longest_first, count)]
    return _dealt(bins, ranks)


def spread_packs(packs: list[np.ndarray], ranks: int, batch_size: int) -> Shares:
    """Returns each rank's micro-batches of whole packs, which are about equally long."""
    count = ranks * math.ceil(len(packs) / (ranks * batch_size))
    bins = [[int(row) for each in packs[i::count] for row in each] for i in range(count)]
    return _dealt(bins, ranks)


def spread_padded(rows: np.ndarray, lengths: np.ndarray, ranks: int, tokens: int) -> Shares:
    """Returns padded micro-batches of at most `tokens`, for a model that cannot take packs."""
    bins: list[list[int]] = []
    for row in sorted(map(int, rows), key=lambda row: -lengths[row]):
        if not bins or (len(bins[-1]) + 1) * lengths[bins[-1][0]] > tokens:
            bins.append([])
        bins[-1].append(row)
    return _dealt(bins + [[] for _ in range(-len(bins) % ranks)], ranks)


def _dealt(bins: list[list[int]], ranks: int) -> Shares:
    return [bins[rank::ranks] for rank in range(ranks)]


def collate(rows: list[TokenRow], config: CollateConfig) -> MicroBatch:
    lengths = [len(ids) for ids, _ in rows]
    rows = rows or [_idle_row(2)]  # a rank without rows must still take part in every collective
    is_full = config.slices == 1 and all(len(ids) == config.max_length for ids, _ in rows)
    join = _collate_packed if config.packed and not is_full else _collate_padded
    ids, labels, extras = join(rows, config)
    # A row's first token has no label, so the token before a label is in the same row.
    trained = np.flatnonzero(labels != IGNORED_LABEL)
    positions, targets = trained - 1, labels.ravel()[trained]
    inputs = {"input_ids": torch.tensor(ids, dtype=torch.long), **extras}
    token_rows = _token_rows(lengths, ids.shape)
    if config.slices > 1:  # a token takes its target along, and the rows' lengths stay whole
        length = ids.size // config.slices
        start, is_own = config.cp_rank * length, positions // length == config.cp_rank
        inputs |= {k: inputs[k][:, start : start + length] for k in ("input_ids", "position_ids")}
        positions, targets = positions[is_own] - start, targets[is_own]
        token_rows = token_rows[start : start + length]
    at, wanted, owners = (torch.tensor(each).long() for each in (positions, targets, token_rows))
    return MicroBatch(inputs, at, wanted, owners, len(lengths), is_full)


def _token_rows(lengths: list[int], shape: tuple[int, int]) -> np.ndarray:
    """Returns each token's row in a packed or a padded batch. Padding gets the number of rows."""
    lines, width = shape
    is_real = np.arange(width) < np.array(lengths if lines > 1 else [sum(lengths)])[:, None]
    rows = np.full(shape, len(lengths))
    rows[is_real] = np.repeat(np.arange(len(lengths)), lengths)
    return rows.ravel()


def _collate_packed(rows: list[TokenRow], config: CollateConfig) -> tuple[Any, Any, dict[str, Any]]:
    for multiple in (config.max_length if config.for_cuda_graphs else 1, config.slices):
        if rest := -sum(len(ids) for ids, _ in rows) % multiple:
            rows = [*rows, _idle_row(rest)]
    if config.for_cuda_graphs:
        rows = rows + [_idle_row(0)] * (-len(rows) % _ROWS_A_SHAPE)
    lengths = [len(ids) for ids, _ in rows]
    ids, labels = (np.concatenate(column)[None] for column in zip(*rows, strict=True))
    positions = torch.tensor(np.concatenate([np.arange(length) for length in lengths])[None])
    longest = max(config.max_length if config.for_cuda_graphs else 0, *lengths)
    return ids, labels, {"position_ids": positions, "row_lengths": RowLengths(lengths, longest)}


def _collate_padded(rows: list[TokenRow], config: CollateConfig) -> tuple[Any, Any, dict[str, Any]]:
    lengths = np.array([len(ids) for ids, _ in rows])
    width = max(config.max_length if config.for_cuda_graphs else 0, lengths.max())
    real = np.arange(width) < lengths[:, None]
    ids, labels = np.zeros(real.shape, dtype=np.int64), np.full(real.shape, IGNORED_LABEL)
    ids[real], labels[real] = (np.concatenate(column) for column in zip(*rows, strict=True))
    return ids, labels, {} if real.all() else {"attention_mask": torch.tensor(real).long()}


def _idle_row(length: int) -> TokenRow:
    return np.zeros(length, dtype=np.int64), np.full(length, IGNORED_LABEL)


def _moved(value: Any, device: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, RowLengths):
        return RowLengths(value.lengths, value.longest, device)
    if torch.device(device).type == "cuda":
        return value.pin_memory().to(device, non_blocking=True)
    return value.to(device)
