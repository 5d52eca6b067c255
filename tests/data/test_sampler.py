"""Which rows make up a step, and which rank takes them."""

from itertools import islice, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.data.loader import spread, spread_packs, spread_padded
from launcher.data.sampler import Mixture, Position, Sampler


@given(
    st.lists(st.integers(2, 99), min_size=1, max_size=40),
    st.integers(1, 4),
    st.integers(1, 4),
    st.booleans(),
)
def test_spreading_keeps_every_row_once(lengths, ranks, batch_size, by_tokens):
    shares = spread(
        np.arange(len(lengths)), np.array(lengths), ranks, batch_size, by_tokens=by_tokens
    )
    batches = [batch for share in shares for batch in share]
    assert sorted(row for batch in batches for row in batch) == list(range(len(lengths)))
    assert len({len(share) for share in shares}) == 1
    loads = [sum(lengths[row] for row in batch) for batch in batches]
    assert (
        max(loads) - min(loads) <= max(lengths)
        if by_tokens
        else max(map(len, batches)) <= batch_size
    )


@given(st.integers(1, 30), st.integers(1, 9), st.integers(1, 3))
def test_epochs_cover_every_row_and_any_position_continues_them(rows, global_batch, epochs):
    order = Sampler(Mixture((rows,)), global_batch, seed=1)
    last = order.last_step(epochs, Position())
    steps = [step for step, _ in zip(order.steps_from(Position()), range(last + 1), strict=False)]
    assert sorted(np.concatenate([item for items, _ in steps[:last] for item in items])) == sorted(
        list(range(rows)) * epochs
    )
    for (_, position), (following, _) in pairwise(steps):
        assert np.array_equal(next(order.steps_from(position))[0], following)
        assert order.last_step(epochs, position) == last


@pytest.mark.parametrize("sizes", [(7, 3), (40, 900), (900, 40)])
@pytest.mark.parametrize(("global_batch", "pack_tokens"), [(1, 0), (8, 0), (4, 256)])
def test_a_mixture_holds_its_shares_over_any_100_steps(sizes, global_batch, pack_tokens):
    rng = np.random.default_rng(0)
    lengths = np.concatenate([rng.integers(2, 30, sizes[0]), rng.integers(30, 250, sizes[1])])
    order = Sampler(Mixture(sizes, (3, 1)), global_batch, 1, lengths, pack_tokens)
    steps = [np.concatenate(items) for items, _ in islice(order.steps_from(Position()), 400)]
    shares = [np.mean(np.concatenate(steps[i : i + 100]) < sizes[0]) for i in range(300)]
    assert shares == pytest.approx([0.75] * 300, abs=0.02)


@given(st.lists(st.tuples(st.integers(1, 20), st.floats(0.01, 9)), min_size=2, max_size=5))
def test_no_row_of_a_source_comes_twice_before_all_have_come(sources):
    sizes, weights = zip(*sources, strict=True)
    mixture = Mixture(sizes, weights)
    epochs = [mixture.epoch(3, epoch) for epoch in range(4)]
    assert [len(each) for each in epochs] == [sum(sizes)] * 4
    counts = np.split(
        np.bincount(np.concatenate(epochs), minlength=sum(sizes)), np.cumsum(sizes)[:-1]
    )
    assert all(np.ptp(each) <= 1 for each in counts)
    assert [each.sum() for each in counts] == pytest.approx(
        4 * sum(sizes) * mixture.shares, abs=len(sizes)
    )


@given(st.lists(st.integers(2, 64), min_size=1, max_size=60), st.integers(1, 4), st.integers(1, 3))
def test_packs_hold_every_row_once_and_any_position_continues_them(lengths, ranks, batch_size):
    lengths = np.array(lengths)
    order = Sampler(Mixture((len(lengths),)), ranks * batch_size, 1, lengths, 64)
    steps = list(islice(order.steps_from(Position()), last := order.last_step(2, Position())))
    packs = [pack for items, _ in steps for pack in items]
    assert sorted(np.concatenate(packs)) == sorted([*range(len(lengths))] * 2)
    assert max(lengths[pack].sum() for pack in packs) <= 64
    for (_, position), (following, _) in pairwise(steps):
        assert list(map(list, next(order.steps_from(position))[0])) == list(map(list, following))
        assert order.last_step(2, position) == last
    rows, budget = np.concatenate(steps[0][0]), 64 * batch_size
    for shares, size in [
        (spread_packs(steps[0][0], ranks, batch_size), lambda batch: lengths[batch].sum()),
        (
            spread_padded(rows, lengths, ranks, budget),
            lambda batch: len(batch) * lengths[batch].max(),
        ),
    ]:
        batches = [batch for share in shares for batch in share if batch]
        assert len({len(share) for share in shares}) == 1 and max(map(size, batches)) <= budget
        assert sorted(np.concatenate(batches)) == sorted(rows)


def test_packs_are_nearly_full():
    lengths = np.random.default_rng(0).integers(20, 400, 5000)
    order = Sampler(Mixture((5000,)), 1, 1, lengths, 1024)
    assert lengths.sum() / (1024 * order.items()) > 0.95
