"""The end of a run: its `model/` folder."""

from pathlib import Path
from typing import Any

import torch

from launcher import terminal
from launcher.checkpoint.copies import gathered
from launcher.fsdp.placement import DTYPES
from launcher.fsdp.ranks import on_first_rank, patient_group
from launcher.fsdp.watch import Watch
from launcher.model.blueprint import Product
from launcher.model.writing import model_folder, write_adapter, write_afresh, write_like_the_source
from launcher.train.learner import Learner
from launcher.train.preparation import PreparedRun


def describe(run: PreparedRun, product: Product, folder: Path) -> None:
    """Everything of a model folder but the weights."""
    run.belongings.write(folder, with_config=product.adapter_config is None)
    if product.adapter_config:
        product.adapter_config.save_pretrained(folder)


def save_result(run: PreparedRun, learner: Learner, watch: Watch) -> None:
    product, stored, asked = (
        learner.draft.product,
        run.blueprint.stored,
        DTYPES.get(run.recipe.save_dtype),
    )
    layout = None if product.adapter_config else run.layout
    dtypes = layout.dtypes_by_name(asked) if layout else {}
    usual = asked or (torch.float32 if product.adapter_config else stored.stored_dtype)
    learner.optimizer.state.clear()  # room for the gathered weights
    state = learner.weights.state_dict()
    weights: dict[str, Any] = {
        saved: gathered({live: state[live]}, watch.beat, dtypes.get(saved, usual)).get(live)
        for saved, live in sorted(product.names.items())
    }

    def write() -> None:
        with watch.at_the_disk(), model_folder(run.folder.model) as folder:
            describe(run, product, folder)
            if product.adapter_config:
                write_adapter(folder, weights)
            elif layout:
                terminal.report(write_like_the_source(folder, weights, layout, asked))
            else:
                write_afresh(
                    folder, {product.names[name]: weights[name] for name in weights}, stored, usual
                )
        run.folder.update_record(status="succeeded")
        terminal.err.print(f"done: the {product.noun} is in {run.folder.model}")

    on_first_rank(write, patient_group())
