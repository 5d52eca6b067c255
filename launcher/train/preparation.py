"""Everything that can be found out, and go wrong, before a rank starts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from launcher.checkpoint.identity import Identity
from launcher.config.recipe import Recipe, Task
from launcher.data.cache import cache_folder
from launcher.data.loading import RunData, load_data
from launcher.data.samples import Tokenizing
from launcher.data.selection import select_sources
from launcher.data.steps import Position
from launcher.diagnostics import Diagnostic, LauncherError, warning
from launcher.fsdp.placement import Placement
from launcher.fsdp.plugin import build_plugin
from launcher.fsdp.readying import choose_units
from launcher.model.blueprint import Blueprint
from launcher.model.build import build_model
from launcher.model.census import Census
from launcher.model.stored import find_model
from launcher.model.tokenizer import load_tokenizer
from launcher.model.weights import Weights, meta_weights, random_weights, stored_weights
from launcher.runs.folder import RunFolder
from launcher.train.reporting import check_trackers

_SHAPE_KEYS = {"model_type", "vocab_size", "hidden_size", "num_hidden_layers", "n_embd", "n_layer"}


@dataclass(frozen=True)
class PreparedRun:
    task: Task
    placement: Placement
    blueprint: Blueprint
    weights: Weights
    census: Census
    tokenizer: Any
    data: RunData

    @property
    def recipe(self) -> Recipe:
        return self.blueprint.recipe

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.recipe.output_dir))

    def last_step(self, start: Position) -> int:
        return self.recipe.max_steps or self.data.order.last_step(self.recipe.epochs, start)

    def identity(self) -> Identity:
        config = self.blueprint.stored.config.to_dict()
        return {
            "model": self.blueprint.stored.address,
            "model config": {key: config[key] for key in sorted(config) if key in _SHAPE_KEYS},
            "task": self.task,
            "lora_rank": self.recipe.lora_rank,
            "set of trained layers": self.census.trained_layers,
            **self.data.identity(),
        }

    @property
    def remarks(self) -> Iterator[Diagnostic]:
        stored = self.blueprint.stored
        if self.task == "pretrain" and stored.has_weights():
            message = f"pretrain starts from random weights: those of {stored.name} are not used"
            yield warning("weights-unused", message, hint="`launcher train` continues from them")
        if too_little := self.data.too_little():  # only a dry run gets this far
            yield replace(too_little, severity="warning")
        yield from self.data.remarks


def prepare_run(
    task: Task, placement: Placement, recipe: Recipe, *, for_training: bool = True
) -> PreparedRun:
    check_trackers(recipe)
    cache = cache_folder(recipe.cache_dir)
    selection = select_sources(recipe, outputs=[cache])
    stored = find_model(recipe.model, trust_remote_code=recipe.trust_remote_code)
    tokenizer = load_tokenizer(recipe)
    blueprint = Blueprint.for_training(stored, recipe, placement.settings, placement.device)
    census = _rehearse(blueprint, placement)
    if len(tokenizer) > census.vocabulary and recipe.tokenizer:
        message = (
            f"the tokenizer has {len(tokenizer):,} tokens, and the model {census.vocabulary:,}"
        )
        raise LauncherError.of("bad-value", message, hint="raise vocab_size in the config")

    global_batch = (
        placement.settings.data_ranks * recipe.batch_size * recipe.gradient_accumulation_steps
    )
    tokenizing = Tokenizing(
        recipe, tokenizer, blueprint.max_length, census.vocabulary, stored.stop_ids
    )
    data = load_data(selection, recipe, tokenizing, cache, global_batch, recipe.seed)
    if for_training and (too_little := data.too_little()):
        raise LauncherError(too_little, *data.remarks)
    weights = _first_weights(task, blueprint) if for_training else meta_weights
    return PreparedRun(task, placement, blueprint, weights, census, tokenizer, data)


def _rehearse(blueprint: Blueprint, placement: Placement) -> Census:
    """Try the stages and the wrap policy on an empty model."""
    draft = build_model(blueprint, meta_weights).draft
    if placement.settings.use_fsdp:
        choose_units(draft.model, build_plugin(placement), placement.settings)
    return Census.of(draft)


def _first_weights(task: Task, blueprint: Blueprint) -> Weights:
    if task == "pretrain":
        return random_weights
    files = blueprint.stored.weight_files(safetensors_only=blueprint.recipe.safetensors_only)
    return partial(stored_weights, files)
