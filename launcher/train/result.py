"""The end of a run: its `model/` folder."""

from pathlib import Path

import torch.distributed as dist

from launcher import terminal
from launcher.checkpoint.copies import gathered
from launcher.fsdp.placement import DTYPES
from launcher.fsdp.ranks import is_first_rank
from launcher.model.blueprint import Product
from launcher.model.writing import holds_an_adapter, write_adapter, write_model
from launcher.runs.files import appearing_whole
from launcher.runs.folder import RunFolder
from launcher.train.learner import Learner
from launcher.train.preparation import PreparedRun


def describe(run: PreparedRun, product: Product, folder: Path) -> None:
    """Everything of a model folder but the weights."""
    run.tokenizer.save_pretrained(folder)
    product.describe(folder)


def save_result(run: PreparedRun, learner: Learner, folder: RunFolder) -> None:
    product = learner.draft.product
    dtype = DTYPES.get(run.recipe.save_dtype, product.dtype)
    learner.optimizer.state.clear()  # room for the gathered weights
    weights = gathered(learner.weights.state_dict(), dtype)
    if is_first_rank():
        weights = {product.names[name]: value for name, value in weights.items()}
        with appearing_whole(folder.model) as partial:
            describe(run, product, partial)
            if holds_an_adapter(partial):
                write_adapter(partial, weights)
            else:
                write_model(partial, weights, run.blueprint.stored, dtype)
        folder.update_record(status="succeeded")
        terminal.err.print(f"done: the {product.noun} is in {folder.model}")
    dist.barrier()
