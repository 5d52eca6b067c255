"""Where a model's first weights come from. Each function here starts a build."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from transformers.initialization import no_init_weights

from launcher.distributed.utils import is_rank0
from launcher.model.blueprint import Blueprint, Unread
from launcher.model.layout import Layout, lacks_weights
from launcher.model.random_weights import RandomWeights
from launcher.model.stored_weights import StoredWeights
from launcher.model.text_part import TextPart
from launcher.parallel.weights import ReadRows


@dataclass(frozen=True)
class Base:
    model: Any
    has_values: bool = True  # now, or once it is sharded
    unread: Unread = field(default_factory=dict)


Weights = Callable[[Blueprint], Base]


def meta_weights(blueprint: Blueprint) -> Base:
    with no_init_weights():
        return Base(_empty(blueprint), has_values=False)


def random_weights(blueprint: Blueprint) -> Base:
    make = partial(blueprint.stored.random_model, blueprint.dtype, **_options(blueprint))
    drawn = RandomWeights(make, blueprint.recipe.seed)
    return Base(drawn.empty, unread=unread_of(drawn.empty, drawn.read))


def stored_weights(layout: Layout, blueprint: Blueprint) -> Base:
    """Each rank reads its own rows. What only transformers can read, rank 0 loads whole."""
    settings = blueprint.settings
    if settings.fsdp_cpu_ram_efficient_loading or blueprint.recipe.load_in_4bit:
        stored = StoredWeights(layout, empty := _empty(blueprint))
        if stored.obstacle() is None or blueprint.stored.is_4bit:
            stored.load_buffers()
            return Base(empty, unread=unread_of(empty, stored.read))
    leaves_it_to_rank_0 = settings.fsdp_cpu_ram_efficient_loading and settings.rank_0_can_load_alone
    if leaves_it_to_rank_0 and not is_rank0():
        return Base(_empty(blueprint))
    return whole_weights(blueprint)


def unread_of(model: nn.Module, read: ReadRows) -> Unread:
    """By place, which an adapter leaves as it is. A tied weight is read by its first name."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    return {
        (module, name): partial(read, first[parameter])
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
    }


def by_name(unread: Unread, model: nn.Module) -> ReadRows | None:
    paths = {module: f"{path}." if path else "" for path, module in model.named_modules()}
    readers = {paths[module] + name: rows for (module, name), rows in unread.items()}
    return (lambda name, rows: readers[name](rows)) if readers else None


def whole_weights(blueprint: Blueprint, *, in_own_class: bool = False) -> Base:
    stored = blueprint.stored
    torch.manual_seed(blueprint.recipe.seed)  # for a part that is not for text, if files lack it
    options = _options(blueprint) | {"use_safetensors": blueprint.recipe.safetensors_only or None}
    with patch.dict("os.environ", FSDP_CPU_RAM_EFFICIENT_LOADING="false"):  # decided by the caller
        model, made_up = stored.pretrained_model(
            blueprint.dtype, in_own_class=in_own_class, **options
        )
    # The layout was checked for the model's own class, and this may be its text part's.
    parameters = made_up.intersection(name for name, _ in model.named_parameters())
    if lacking := sorted(filter(TextPart.of(stored, model).holds, parameters)):
        raise lacks_weights(stored, lacking)
    return Base(model)


def _empty(blueprint: Blueprint) -> Any:
    return blueprint.stored.empty_model(blueprint.dtype, **_options(blueprint))


def _options(blueprint: Blueprint) -> dict[str, Any]:
    return {"attn_implementation": blueprint.recipe.attn_implementation}
