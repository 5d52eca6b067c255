"""The end of a run: its `model/` folder."""

import re
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from launcher import terminal
from launcher.checkpoint.copies import gathered
from launcher.distributed.device import DTYPES
from launcher.distributed.utils import io_group, serve_rank0
from launcher.distributed.watchdog import Watchdog
from launcher.model.assets import Provenance
from launcher.model.save import (
    OnDemand,
    model_folder,
    stays_in_fp32,
    write_adapter,
    write_afresh,
    write_like_the_source,
)
from launcher.model.source import progress_of
from launcher.model.spec import SavedState
from launcher.train.learner import Learner
from launcher.train.preparation import PreparedRun


def describe(run: PreparedRun, product: SavedState, folder: Path) -> None:
    """Everything of a model folder but the weights."""
    run.belongings.write(folder, with_config=product.adapter_config is None)
    known = Provenance(run.data.prompt_form, run.recipe.chat_template_kwargs, run.base_weights)
    known.write(folder)
    if product.adapter_config:
        product.adapter_config.save_pretrained(folder)


def save_result(run: PreparedRun, learner: Learner, watch: Watchdog) -> None:
    product, stored, asked = (
        learner.draft.product,
        run.blueprint.stored,
        DTYPES.get(run.recipe.save_dtype),
    )
    layout = None if product.adapter_config else run.layout
    exact = (name for name in product.names if stays_in_fp32(learner.draft.base, name))
    dtypes = layout.dtypes_by_name(asked) if layout else dict.fromkeys(exact, torch.float32)
    usual = torch.float32 if product.adapter_config else asked or stored.stored_dtype
    learner.optimizer.state.clear()  # room for the gathered weights
    state = learner.weights.state_dict()

    def gather(name: str) -> Any:
        """By its saved name."""
        part = {name: state[product.names[name]]}
        return gathered(part, watch.beat_for_all, dtypes.get(name, usual)).get(name)

    def write(fetch: Callable[[str], torch.Tensor]) -> None:
        weights = OnDemand(product.names, fetch)
        with watch.at_the_disk(), model_folder(run.folder.model) as folder:
            describe(run, product, folder)
            replace(Provenance.read(folder), trained_to=progress_of(run.folder)).write(folder)
            if product.adapter_config:
                write_adapter(folder, weights, asked)
            elif layout:
                terminal.report(write_like_the_source(folder, weights, layout, asked))
            else:
                saved = {live: name for name, live in product.names.items()}
                write_afresh(
                    folder, OnDemand(saved, lambda live: fetch(saved[live])), stored, usual
                )
            _carry_over(run.folder.model, folder)
        run.folder.update_record(status="succeeded")
        terminal.err.print(f"done: the {product.noun} is in {run.folder.model}")

    serve_rank0(write, gather, io_group())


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
