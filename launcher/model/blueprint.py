"""What is to be built, and the model while its stages work on it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from launcher.config.recipe import Recipe
from launcher.config.recipe_rules import resolve_recipe
from launcher.config.resolve import Request, resolve
from launcher.config.settings import Settings
from launcher.config.topology import Device
from launcher.data.loader import CollateConfig
from launcher.diagnostics import Diagnostic, LauncherError
from launcher.model.earlier_adapter import with_the_adapters_options
from launcher.model.loss import Loss
from launcher.model.stored import StoredModel
from launcher.model.text_part import TextPart

_DEFAULT_BLOCK_LENGTH = 1024
_LONGEST_ROW = 2**24  # for a model that names no limit

Rows = Callable[[Any], torch.Tensor]  # a slice of one tensor's first dimension, or all of it
Unread = dict[tuple[nn.Module, str], Rows]  # by a parameter's module and its name there


@dataclass(frozen=True)
class Blueprint:
    stored: StoredModel
    recipe: Recipe
    settings: Settings
    device: Device
    dtype: torch.dtype  # in which the stored weights are loaded
    has_new_tokens: bool = False
    longest_row: int = 0  # of the run's data, once that is read

    @classmethod
    def for_training(
        cls, stored: StoredModel, recipe: Recipe, settings: Settings, device: Device
    ) -> Self:
        """Frozen weights need no fp32 master copy."""
        recipe = (
            with_the_adapters_options(recipe, stored.adapter, settings)
            if stored.adapter
            else recipe
        )
        if stored.is_4bit:
            recipe = replace(recipe, load_in_4bit=True)
        stays_frozen = recipe.lora_rank and settings.mixed_precision != "no"
        dtype = stored.stored_dtype if stays_frozen else torch.float32
        if recipe.param_dtype == "bf16" and not stays_frozen:
            dtype = torch.bfloat16
        return cls(stored, recipe, settings, device, dtype)

    @classmethod
    def plain(cls, stored: StoredModel, dtype: torch.dtype) -> Self:
        """The model as transformers knows it."""
        recipe = replace(resolve_recipe("train", []), tuned=False)
        return cls(stored, recipe, resolve(Request()), "cpu", dtype)

    def under(self, settings: Settings, recipe: Recipe | None = None) -> Self:
        other = self.for_training(self.stored, recipe or self.recipe, settings, self.device)
        return replace(other, has_new_tokens=self.has_new_tokens, longest_row=self.longest_row)

    @property
    def block_length(self) -> int:
        """The tokens in a block of text or a pack, and in each row of a plan without data."""
        asked, limit = self.recipe.max_length, self.stored.max_positions
        if asked and limit and asked > limit:
            message = f"max_length: {asked} is past the model's {limit} positions"
            raise LauncherError.of("bad-value", message, self.recipe.origin("max_length"))
        return asked or min(limit or _DEFAULT_BLOCK_LENGTH, _DEFAULT_BLOCK_LENGTH)

    @property
    def row_limit(self) -> int | None:
        """The length up to which rows stay whole, or None if the user has asked to cut them."""
        return None if self.recipe.max_length else self.stored.max_positions or _LONGEST_ROW

    @property
    def max_length(self) -> int:
        """A length that no row of the run exceeds. CUDA graphs take their shapes from it."""
        return max(self.block_length, self.longest_row)


@dataclass(frozen=True)
class Product:
    """The part of a model that training changes, and so checkpoints and `model/` hold."""

    noun: str
    names: dict[str, str]  # of its tensors: in the model's own class or peft's file, and live
    adapter_config: Any = None


@dataclass
class Draft:
    """A stage changes these fields, and returns what the verifier must then find."""

    blueprint: Blueprint
    base: Any  # the transformers model
    model: nn.Module  # that, with whatever is around it
    has_values: bool  # false where only shapes count
    loss: Loss
    text_part: TextPart
    product: Product
    unread: Unread  # where the values of the parameters on the meta device will come from
    on_the_mesh: list[Callable[[DeviceMesh], None]] = field(default_factory=list)  # still to do
    split: dict[Any, int] = field(
        default_factory=dict
    )  # by tensor ranks: a layer, and its dimension
    remarks: list[Diagnostic] = field(default_factory=list)
    fast_path: dict[str, bool] = field(default_factory=dict)  # each piece, and whether it runs

    @property
    def packs_rows(self) -> bool:
        return self.fast_path["packed"]

    @property
    def shaping(self) -> CollateConfig:
        blueprint = self.blueprint
        graphs, slices = (
            blueprint.settings.records_graphs,
            blueprint.settings.parallelism_config_cp_size,
        )
        return CollateConfig(self.packs_rows, blueprint.max_length, graphs, slices)
