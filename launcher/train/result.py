"""The end of a run: its `model/` folder."""

import re
import shutil
from pathlib import Path
from typing import Any

import torch

from launcher import terminal
from launcher.checkpoint.copies import gathered
from launcher.fsdp.placement import DTYPES
from launcher.fsdp.ranks import on_first_rank, patient_group
from launcher.fsdp.watch import Watch
from launcher.model.blueprint import Product
from launcher.model.provenance import Provenance
from launcher.model.writing import model_folder, write_adapter, write_afresh, write_like_the_source
from launcher.train.learner import Learner
from launcher.train.preparation import PreparedRun


def describe(run: PreparedRun, product: Product, folder: Path) -> None:
    """Everything of a model folder but the weights."""
    run.belongings.write(folder, with_config=product.adapter_config is None)
    known = Provenance(run.data.prompt_form, run.recipe.chat_template_kwargs, run.base_weights)
    known.write(folder)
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
    usual = torch.float32 if product.adapter_config else asked or stored.stored_dtype
    learner.optimizer.state.clear()  # room for the gathered weights
    state = learner.weights.state_dict()
    weights: dict[str, Any] = {
        saved: gathered({live: state[live]}, watch.beat_for_all, dtypes.get(saved, usual)).get(live)
        for saved, live in sorted(product.names.items())
    }

    def write() -> None:
        with watch.at_the_disk(), model_folder(run.folder.model) as folder:
            describe(run, product, folder)
            if product.adapter_config:
                write_adapter(folder, weights, asked)
            elif layout:
                terminal.report(write_like_the_source(folder, weights, layout, asked))
            else:
                write_afresh(
                    folder, {product.names[name]: weights[name] for name in weights}, stored, usual
                )
            _carry_over(run.folder.model, folder)
        run.folder.update_record(status="succeeded")
        terminal.err.print(f"done: the {product.noun} is in {run.folder.model}")

    on_first_rank(write, patient_group())


def _carry_over(old: Path, new: Path) -> None:
    """What the user has put beside an earlier result, such as its model card."""
    for path in old.iterdir() if old.is_dir() else ():
        is_ours = re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?", path.name)
        if is_ours or (new / path.name).exists() or not path.exists():
            continue
        if path.is_dir():
            shutil.copytree(path, new / path.name)
        else:
            shutil.copy2(path, new)
