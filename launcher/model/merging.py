"""Merging a LoRA adapter into its model."""

from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import torch

from launcher.diagnostics import Diagnostic, note
from launcher.fsdp.units import class_names
from launcher.model.belongings import Belongings, edit_config
from launcher.model.finding import find_model, weight_files
from launcher.model.layout import Layout
from launcher.model.provenance import Provenance
from launcher.model.text_part import TextPart, tied_names
from launcher.model.tokenizer import is_the_bases, own_tokenizer
from launcher.model.whole import load_whole
from launcher.model.writing import require_room, write_like_the_source

_ADAPTED = {"BaseTunerLayer", "AuxiliaryTrainingWrapper"}


def merge_adapter(
    adapter: Path, folder: Path, dtype: torch.dtype | None, trust_remote_code: bool
) -> list[Diagnostic]:
    stored = find_model(str(adapter), trust_remote_code=trust_remote_code)
    layout = Layout.of(stored, weight_files(stored))
    require_room(folder, layout.size(dtype))
    dtypes = (stored.stored_dtype, layout.usual_dtype, dtype or stored.stored_dtype)
    adapted = load_whole(stored, reduce(torch.promote_types, dtypes))
    base = adapted.get_base_model()
    paths = tuple(
        f"{path}." for path, module in base.named_modules() if class_names(module) & _ADAPTED
    )
    _untie(base)
    model = adapted.merge_and_unload()
    own_name = TextPart.of(stored, model).own_name
    weights = {own_name(name): value for name, value in model.state_dict().items()}
    changed = {own_name(name) for name in model.state_dict() if name.startswith(paths)}

    tokenizer = own_tokenizer(stored)
    belongings = Belongings(stored, tokenizer, is_the_bases(tokenizer, stored), stored.stop_ids)
    belongings.write(folder, with_config=True)
    replace(Provenance.read(adapter), base_weights=None).write(folder)
    remarks = []
    for alias, name in layout.aliases.items():
        if alias in weights and torch.equal(weights[alias], weights[name]):
            del weights[alias]
        elif alias in weights:
            edit_config(folder, tie_word_embeddings=False)
            remarks.append(
                note(
                    "untied",
                    f"the adapter sets {alias} apart from {name}, so they are no longer tied",
                )
            )
    return remarks + write_like_the_source(folder, weights, layout, dtype, changed)


def _untie(model: Any) -> None:
    """Or merging into one of a tied pair would change the other too."""
    for alias in tied_names(model):
        owner, _, attribute = alias.rpartition(".")
        module = model.get_submodule(owner)
        setattr(module, attribute, torch.nn.Parameter(getattr(module, attribute).detach().clone()))
