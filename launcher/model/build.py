"""The one way to build a model: for training, the rehearsal before it, `plan` and `export`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import nn

from launcher.fsdp.accelerator import ShardingAccelerator
from launcher.fsdp.claims import Claim
from launcher.fsdp.weights import ReadRows
from launcher.model.adapter import add_adapter
from launcher.model.blueprint import Blueprint, Draft, Product
from launcher.model.fast_path import chunk_loss, pack_attention, recompute_norms
from launcher.model.loss import PlainLoss
from launcher.model.text_part import TextPart, tied_names
from launcher.model.weights import Weights

Stage = Callable[[Draft], Iterable[Claim]]


def freeze_other_senses(draft: Draft) -> Iterable[Claim]:
    """Text gives a vision tower no gradient, and weight decay would still wear it away."""
    for name, parameter in draft.base.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and draft.text_part.holds(name))
    return ()


# `fsdp/readying.py` has the stages after these, which scripts' models pass too.
STAGES: tuple[Stage, ...] = (
    freeze_other_senses,
    add_adapter,
    pack_attention,
    chunk_loss,
    recompute_norms,
)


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
    model, text_part = base.model, TextPart.of(blueprint.stored, base.model)
    saved = filter(text_part.holds, model.state_dict().keys() - tied_names(model).keys())
    product = Product("model", {text_part.own_name(name): name for name in saved})
    draft = Draft(
        blueprint, model, model, base.has_values, PlainLoss(model.config), text_part, product
    )
    claims = [claim for stage in STAGES for claim in stage(draft)]
    read_rows = base.unread.reader_for(draft.model) if base.unread else None
    return Built(draft, claims, tied_names(draft.model), read_rows)
