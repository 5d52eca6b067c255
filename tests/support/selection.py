"""Keeps a few cases of a cross-product in `make test`, and leaves the rest to `--full`."""

import pytest


def sampled(cases, *quick):
    """Returns `cases` for `parametrize`, with all but those in `quick` marked `full`."""
    cases = list(cases)
    assert all(case in cases for case in quick)
    return [
        case
        if case in quick
        else pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.full)
        for case in cases
    ]
