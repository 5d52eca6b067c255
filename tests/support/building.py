"""A built model in this one process, and rows to feed it."""

import numpy as np
from resolving import recipe_of

import launcher
from launcher.model.build import build_model
from launcher.model.load import BaseModel
from launcher.model.spec import ModelSpec
from launcher.model.stored import StoredModel


def rows_of(*lengths):
    rng = np.random.default_rng(0)
    rows = [rng.integers(3, 250, length) for length in lengths]
    return [
        (ids, np.where(np.arange(len(ids)) >= max(len(ids) // 3, 1), ids, -100)) for ids in rows
    ]


def build_of(model, *, tuned=True, **settings):
    stored, recipe = StoredModel("tiny", model.config, None), recipe_of(tuned=tuned, max_length=32)
    spec = ModelSpec.for_training(stored, recipe, launcher.resolve(**settings), "cpu")
    return build_model(spec, lambda _: BaseModel(model))
