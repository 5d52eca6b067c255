"""Where a model's first weights come from. Each function here starts a build."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from transformers.initialization import no_init_weights

from launcher.fsdp.ranks import is_first_rank
from launcher.model.blueprint import Blueprint
from launcher.model.stored_weights import StoredWeights
from launcher.model.tensor_files import TensorFiles


@dataclass(frozen=True)
class Base:
    model: Any
    has_values: bool = True  # now, or once it is sharded
    unread: StoredWeights | None = None  # each rank reads its own shards from these


Weights = Callable[[Blueprint], Base]


def meta_weights(blueprint: Blueprint) -> Base:
    with no_init_weights():
        return Base(_empty(blueprint), has_values=False)


def random_weights(blueprint: Blueprint) -> Base:
    if _leaves_loading_to_rank_0(blueprint):
        return Base(_empty(blueprint))
    torch.manual_seed(blueprint.recipe.seed)
    return Base(blueprint.stored.random_model(blueprint.dtype, **_options(blueprint)))


def stored_weights(files: TensorFiles, blueprint: Blueprint) -> Base:
    """RAM-efficient loading reads shard by shard where it can, and else loads on rank 0 alone."""
    settings = blueprint.settings
    if settings.fsdp_cpu_ram_efficient_loading and not settings.fsdp_ignored_modules:
        unread = StoredWeights(files, empty := _empty(blueprint))
        if unread.match_the_model():
            unread.load_buffers()
            return Base(empty, unread=unread)
    return (
        Base(_empty(blueprint))
        if _leaves_loading_to_rank_0(blueprint)
        else whole_weights(blueprint)
    )


def whole_weights(blueprint: Blueprint, *, in_own_class: bool = False) -> Base:
    torch.manual_seed(blueprint.recipe.seed)  # for weights that the files lack
    options = _options(blueprint) | {"use_safetensors": blueprint.recipe.safetensors_only or None}
    with patch.dict("os.environ", FSDP_CPU_RAM_EFFICIENT_LOADING="false"):  # decided by the caller
        return Base(
            blueprint.stored.pretrained_model(blueprint.dtype, in_own_class=in_own_class, **options)
        )


def _leaves_loading_to_rank_0(blueprint: Blueprint) -> bool:
    return blueprint.settings.fsdp_cpu_ram_efficient_loading and not is_first_rank()


def _empty(blueprint: Blueprint) -> Any:
    return blueprint.stored.empty_model(blueprint.dtype, **_options(blueprint))


def _options(blueprint: Blueprint) -> dict[str, Any]:
    return {"attn_implementation": blueprint.recipe.attn_implementation}
