"""The one way to build a model: for training, the rehearsal before it, `plan` and `export`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import nn

from launcher.fsdp.accelerator import ShardingAccelerator
from launcher.fsdp.claims import Claim
from launcher.fsdp.weights import ReadRows
from launcher.model.adapter import add_adapter
from launcher.model.blueprint import Blueprint, Draft, Product
from launcher.model.fast_path import chunk_loss, pack_attention, recompute_norms
from launcher.model.loss import PlainLoss
from launcher.model.stored import StoredModel
from launcher.model.weights import Weights

Stage = Callable[[Draft], Iterable[Claim]]

# `fsdp/readying.py` has the stages after these, which scripts' models pass too.
STAGES: tuple[Stage, ...] = (add_adapter, pack_attention, chunk_loss, recompute_norms)


@dataclass(frozen=True)
class Built:
    """A model that is ready to be sharded."""

    draft: Draft
    claims: list[Claim]
    aliases: dict[str, str]  # the second name of each tied weight, and its first
    read_rows: ReadRows | None

    def shard(self, accelerator: ShardingAccelerator) -> nn.Module:
        """Also recomputes, compiles and verifies."""
        model = self.draft.model.train()
        return accelerator.prepare_built_model(model, self.claims, self.read_rows)


def build_model(blueprint: Blueprint, weights: Weights) -> Built:
    base = weights(blueprint)
    model, stored = base.model, blueprint.stored
    names = {name: name for name in model.state_dict().keys() - _tied_names(model).keys()}
    product = Product("model", names, stored.stored_dtype, partial(_describe, stored))
    draft = Draft(blueprint, model, model, base.has_values, PlainLoss(model.config), product)
    claims = [claim for stage in STAGES for claim in stage(draft)]
    read_rows = base.unread.reader_for(draft.model) if base.unread else None
    return Built(draft, claims, _tied_names(draft.model), read_rows)


def _tied_names(model: nn.Module) -> dict[str, str]:
    first = {id(parameter): name for name, parameter in model.named_parameters()}
    every = model.named_parameters(remove_duplicate=False)
    return {name: first[id(parameter)] for name, parameter in every if name != first[id(parameter)]}


def _describe(stored: StoredModel, folder: Path) -> None:
    stored.config.save_pretrained(folder)
    if stored.generation_config:
        stored.generation_config.to_json_file(folder / "generation_config.json", use_diff=True)
