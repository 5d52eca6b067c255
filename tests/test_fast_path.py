"""Each piece of the tuned path gives the plain path's loss and gradients."""

import numpy as np
import pytest
import tiny
import torch
from resolving import recipe_of

import launcher
from launcher.data.batches import collate
from launcher.model.blueprint import Blueprint
from launcher.model.build import build_model
from launcher.model.fast_path import TUNED_FAMILIES
from launcher.model.stored import StoredModel
from launcher.model.weights import Base


def rows_of(*lengths):
    rng = np.random.default_rng(0)
    rows = [rng.integers(3, 250, length) for length in lengths]
    return [
        (ids, np.where(np.arange(len(ids)) >= max(len(ids) // 3, 1), ids, -100)) for ids in rows
    ]


def loss_and_gradients(model, rows, *, tuned):
    stored, recipe = StoredModel("tiny", model.config, None), recipe_of(tuned=tuned, max_length=64)
    blueprint = Blueprint.for_training(stored, recipe, launcher.resolve(), "cpu")
    draft = build_model(blueprint, lambda _: Base(model)).draft
    objective, loss = draft.loss(model, collate(rows, packed=draft.packs_rows))
    (objective / 7).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return draft.fast_path, loss, gradients


@pytest.mark.parametrize("lengths", [(5, 31, 2, 17), (16, 16)], ids=["ragged", "even"])
@pytest.mark.parametrize("family", sorted(TUNED_FAMILIES))
def test_tuned_equals_plain(family, lengths, monkeypatch):
    monkeypatch.setattr("launcher.model.loss._CHUNK_ELEMENTS", {"cpu": 261 * 5})
    options = {"tie_word_embeddings": len(lengths) == 2, "num_hidden_layers": 2}
    _, *plain = loss_and_gradients(tiny.model(family, **options), rows_of(*lengths), tuned=False)
    pieces, *tuned = loss_and_gradients(
        tiny.model(family, **options), rows_of(*lengths), tuned=True
    )
    assert pieces == {"packed": True, "chunked_loss": True}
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
    own = reference(ids, labels=torch.tensor(row[1])[None]).loss
    (own * (row[1] >= 0).sum() / 7).backward()
    pieces, _, gradients = loss_and_gradients(tiny.model(family, **options), rows, tuned=True)
    assert pieces == {"packed": packed, "chunked_loss": chunked}
    expected = {name: parameter.grad for name, parameter in reference.named_parameters()}
    torch.testing.assert_close(gradients, expected, rtol=1e-4, atol=1e-5)
