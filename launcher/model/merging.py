"""Merging a LoRA adapter into its model, a layer at a time."""

from copy import deepcopy
from dataclasses import replace
from functools import lru_cache, reduce
from pathlib import Path
from typing import Any

import torch
from torch import nn

from launcher.diagnostics import Diagnostic, note
from launcher.model.belongings import Belongings, edit_config
from launcher.model.blueprint import Unread
from launcher.model.finding import find_model, weight_files
from launcher.model.layout import Layout
from launcher.model.provenance import Provenance
from launcher.model.stored import StoredModel
from launcher.model.stored_weights import StoredWeights
from launcher.model.text_part import TextPart
from launcher.model.tokenizer import is_the_bases, own_tokenizer
from launcher.model.weights import unread_of
from launcher.model.whole import empty_base, load_base, with_its_adapter
from launcher.model.writing import OnDemand, require_room, write_like_the_source
from launcher.parallel.units import class_names
from launcher.parallel.weights import materialize

_ADAPTED = {"BaseTunerLayer", "AuxiliaryTrainingWrapper"}


def merge_adapter(
    adapter: Path, folder: Path, dtype: torch.dtype | None, trust_remote_code: bool
) -> list[Diagnostic]:
    stored = find_model(str(adapter), trust_remote_code=trust_remote_code)
    layout = Layout.of(stored, weight_files(stored))
    require_room(folder, layout.size(dtype))
    dtypes = (stored.stored_dtype, layout.usual_dtype, dtype or stored.stored_dtype)
    merger = _Merger(stored, layout, reduce(torch.promote_types, dtypes))

    tokenizer = own_tokenizer(stored)
    belongings = Belongings(stored, tokenizer, is_the_bases(tokenizer, stored), stored.stop_ids)
    belongings.write(folder, with_config=True)
    replace(Provenance.read(adapter), base_weights=None, trained_to=None).write(folder)
    changed, remarks = set(merger.changed), []
    for alias, name in layout.aliases.items():
        if not changed & {alias, name}:
            continue
        changed |= {alias, name}
        if torch.equal(merger.merged(alias), merger.merged(name)):
            changed.remove(alias)
        else:
            edit_config(folder, tie_word_embeddings=False)
            message = f"the adapter sets {alias} apart from {name}, so they are no longer tied"
            remarks.append(note("untied", message))
    return remarks + write_like_the_source(folder, OnDemand(changed, merger.merged), layout, dtype)


class _Merger:
    """Its names are those of the model's own class."""

    def __init__(self, stored: StoredModel, layout: Layout, dtype: torch.dtype) -> None:
        base, self._unread = _reserved_base(stored, layout, dtype)
        own_name = TextPart.of(stored, base).own_name
        self._names = {own_name(name): name for name in base.state_dict()}
        parameters = dict(base.named_parameters(remove_duplicate=False))
        versions = {name: each._version for name, each in parameters.items()}
        self._base = with_its_adapter(base, stored).get_base_model()
        loaded = {name for name, each in parameters.items() if each._version != versions[name]}
        for place in list(self._unread):  # an adapter's file may hold whole weights
            if any(getattr(*place) is parameters[name] for name in loaded):
                del self._unread[place]
        self._paths = [path for path, module in base.named_modules() if _is_adapted(module)]
        adapted = tuple(f"{path}." for path in self._paths)
        self.changed = {
            own for own, name in self._names.items() if name in loaded or name.startswith(adapted)
        }
        self._merged_layer = lru_cache(maxsize=2)(self._merge)

    def merged(self, own_name: str) -> torch.Tensor:
        name = self._names[own_name]
        outermost = (path for path in self._paths if name.startswith(f"{path}."))
        path = next(outermost, name.rpartition(".")[0])
        return self._merged_layer(path)[name.removeprefix(f"{path}.")]

    def _merge(self, path: str) -> dict[str, torch.Tensor]:
        """On a copy, so the model stays empty, and one of a tied pair leaves the other alone."""
        layer = self._base.get_submodule(path)
        values = {
            id(parameter): nn.Parameter(read(slice(None)).to(parameter.dtype, copy=True), False)
            for module in layer.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if (read := self._unread.get((module, name)))
        }
        holder = nn.ModuleDict({"layer": deepcopy(layer, values)})
        _unload(holder)
        return holder["layer"].state_dict()


def _reserved_base(stored: StoredModel, layout: Layout, dtype: torch.dtype) -> tuple[Any, Unread]:
    """With memory that nothing has touched, and so takes none: peft loads no adapter without."""
    source = StoredWeights(layout, base := empty_base(stored, dtype))
    start = stored.adapter and stored.adapter.config.get("init_lora_weights", True)
    if source.obstacle() or start not in (True, False, "gaussian"):  # the others change the base
        return load_base(stored, dtype), {}
    source.load_buffers()
    for parameter in base.parameters():
        materialize(parameter, torch.empty_like(parameter, device="cpu"))
    return base, unread_of(base, source.read)


def _unload(parent: nn.Module) -> None:
    """As peft's `merge_and_unload` does for a whole model."""
    for name in dict(parent.named_children()):
        while _is_adapted(layer := getattr(parent, name)):
            if own_way := getattr(type(layer), "unload_and_optionally_merge_module", None):
                setattr(parent, name, own_way(layer, True, safe_merge=False, adapter_names=None))
            else:
                layer.merge()
                setattr(parent, name, layer.get_base_layer())
        _unload(layer)


def _is_adapted(module: nn.Module) -> bool:
    return bool(class_names(module) & _ADAPTED)
