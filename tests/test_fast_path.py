"""Each piece of the tuned path gives the plain path's loss and gradients."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

import launcher
from launcher.config.recipe import resolve_recipe
from launcher.data.batches import collate
from launcher.model.fast_path import TUNED_FAMILIES, tune

RECIPE = resolve_recipe("train", [])


def rows_of(*lengths):
    rng = np.random.default_rng(0)
    return [
        (rng.integers(3, 250, length), np.arange(length) >= max(length // 3, 1))
        for length in lengths
    ]


def loss_and_gradients(model, rows, *, tuned):
    tuning = tune(model, replace(RECIPE, tuned=tuned), launcher.resolve(), 64, "cpu")
    objective, loss = tuning.loss(model, collate(rows, packed=tuning.packed))
    (objective / 7).backward()
    return tuning, loss, {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("lengths", [(5, 31, 2, 17), (16, 16)], ids=["ragged", "even"])
@pytest.mark.parametrize("family", sorted(TUNED_FAMILIES))
def test_tuned_equals_plain(family, lengths, monkeypatch):
    monkeypatch.setattr("launcher.model.loss._CHUNK_ELEMENTS", {"cpu": 261 * 5})
    options = {"tie_word_embeddings": len(lengths) == 2, "num_hidden_layers": 2}
    _, *plain = loss_and_gradients(tiny.model(family, **options), rows_of(*lengths), tuned=False)
    tuning, *tuned = loss_and_gradients(
        tiny.model(family, **options), rows_of(*lengths), tuned=True
    )
    assert tuning.packed and tuning.chunked
    torch.testing.assert_close(tuned, plain, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "options", "packed", "chunked"),
    [
        ("gemma2", {}, False, False),
        ("granite", {"logits_scaling": 4.0}, False, False),
        ("gemma3_text", {"final_logit_softcapping": 0.1}, True, False),
        ("mistral", {"sliding_window": 4}, False, True),
        ("mixtral", {"output_router_logits": True}, False, False),
    ],
)
def test_models_that_do_not_fit_keep_their_own_loss(family, options, packed, chunked):
    (row,) = rows = rows_of(24)
    reference, ids = tiny.model(family, **options), torch.tensor(row[0])[None]
    own = reference(ids, labels=ids.masked_fill(~torch.tensor(row[1]), -100)).loss
    (own * row[1].sum() / 7).backward()
    tuning, _, gradients = loss_and_gradients(tiny.model(family, **options), rows, tuned=True)
    assert (tuning.packed, tuning.chunked) == (packed, chunked)
    expected = {name: parameter.grad for name, parameter in reference.named_parameters()}
    torch.testing.assert_close(gradients, expected, rtol=1e-4, atol=1e-5)
