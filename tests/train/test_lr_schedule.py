"""The learning rate of each step."""

import pytest
from pytest import approx
from resolving import recipe_of, said

from launcher.train.schedule import learning_rate


def factors_of(steps, **options):
    recipe = recipe_of(learning_rate=1, **options)
    return [learning_rate(recipe, step, steps) for step in range(1, steps + 1)]


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]),
        ("cosine", [0.5, 1, 1, 0.75, 0.25]),
        ("constant", [1] * 5),
        ("constant_with_warmup", [0.5, 1, 1, 1, 1]),
        ("inverse_sqrt", [0.5, 1, (2 / 3) ** 0.5, 0.5**0.5, 0.4**0.5]),
    ],
)
def test_schedules(schedule, factors):
    assert factors_of(5, lr_scheduler_type=schedule, warmup_steps=2) == approx(factors)


@pytest.mark.parametrize(
    ("options", "factors"),
    [
        ({"warmup_ratio": 1.0}, [0.25, 0.5, 0.75, 1]),
        ({"warmup_steps": "all"}, [0.25, 0.5, 0.75, 1]),
        ({"warmup_ratio": 0.5}, [0.5, 1, 1, 0.5]),
        ({"warmup_steps": 0.5}, [0.5, 1, 1, 0.5]),
        ({"warmup_steps": 1}, [1, 1, 2 / 3, 1 / 3]),
    ],
)
def test_a_ratio_is_always_a_share(options, factors):
    assert factors_of(4, **options) == approx(factors)


def test_a_ratio_above_one_or_beside_other_steps_is_refused():
    assert "warmup_ratio cannot be 10" in said(recipe_of(warmup_ratio=10), "error")
    assert "given twice" in said(recipe_of(warmup_ratio=1, warmup_steps=1), "error")
