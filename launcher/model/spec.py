"""What is to be built, the model while its stages work on it, and its statistics."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import nn

from launcher.config.layers import Layer
from launcher.config.recipe import RECIPE_BY_ANY_NAME, Recipe
from launcher.config.recipe_rules import GRAD_ACCUM, MICRO_BATCH, check_trainable, resolve_recipe
from launcher.config.resolve import Request, resolve
from launcher.config.settings import Settings
from launcher.config.topology import Device
from launcher.data.loader import CollateConfig
from launcher.diagnostics import Diagnostic, LauncherError, Source, error, has_errors, spelled
from launcher.distributed.torch_internals import gather_as_bytes
from launcher.model.experts import ExpertLoad
from launcher.model.loss import Loss, OwnLoss
from launcher.model.probe import Traits, probe
from launcher.model.stand_in import of_any_block
from launcher.model.state_dict_adapter import TextPart
from launcher.model.stored import ADAPTER_CONFIG, StoredAdapter, StoredModel
from launcher.parallel.accelerator import ShardingAccelerator
from launcher.parallel.claims import Claim
from launcher.parallel.expert_parallel import expert_modules
from launcher.parallel.parallelize import ModelOptions
from launcher.parallel.tensor_parallel import split_dimensions
from launcher.parallel.units import packed_away, repeated_blocks

_DEFAULT_BLOCK_LENGTH = 1024
_LONGEST_ROW = 2**24  # for a model that names no limit

Rows = Callable[[Any], torch.Tensor]  # a slice of one tensor's first dimension, or all of it
LazyWeights = dict[tuple[nn.Module, str], Rows]  # by a parameter's module and its name there

MERGE_THE_ADAPTER = "merge it with `launcher export --merge`, and train on from that model"
# peft's names for what we do not train, each with its plain value.
_PLAIN = {
    "peft_type": "LORA",
    "bias": "none",
    "use_dora": False,
    "trainable_token_indices": None,
    "layer_replication": None,
}
# With PiSSA, OLoRA and their like, peft changes the base's weights as it loads the adapter.
_STARTS_THAT_SPARE_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class ModelSpec:
    stored: StoredModel
    recipe: Recipe
    settings: Settings
    device: Device
    dtype: torch.dtype  # in which the stored weights are loaded
    traits: Traits = Traits()
    has_new_tokens: bool = False
    longest_row: int = 0  # of the run's data, once that is read

    @classmethod
    def for_training(
        cls,
        stored: StoredModel,
        recipe: Recipe,
        settings: Settings,
        device: Device,
        traits: Traits | None = None,
    ) -> Self:
        """Returns the spec of a run. Frozen weights are loaded without an fp32 master copy."""
        if stored.adapter:
            recipe = _with_the_adapters_options(recipe, stored.adapter, settings)
        if stored.is_4bit:
            recipe = replace(recipe, load_in_4bit=True)
        stays_frozen = recipe.lora_rank and settings.mixed_precision != "no"
        dtype = stored.stored_dtype if stays_frozen else torch.float32
        if recipe.param_dtype == "bf16" and not stays_frozen:
            dtype = torch.bfloat16
        traits = traits or probe(stored, recipe.attn_implementation)
        return cls(stored, recipe, settings, device, dtype, traits)

    @classmethod
    def plain(cls, stored: StoredModel, dtype: torch.dtype) -> Self:
        """Returns the spec of the model as transformers knows it, with no stage applied."""
        recipe = replace(resolve_recipe("train", []), tuned=False)
        return cls(stored, recipe, resolve(Request()), "cpu", dtype)

    def under(self, settings: Settings, recipe: Recipe | None = None) -> Self:
        recipe = recipe or self.recipe
        other = self.for_training(self.stored, recipe, settings, self.device, self.traits)
        return replace(other, has_new_tokens=self.has_new_tokens, longest_row=self.longest_row)

    @property
    def block_length(self) -> int:
        """Returns the tokens in a block of text or a pack, and in a row of a plan without data."""
        asked, limit = self.recipe.max_length, self.stored.max_positions
        if asked and limit and asked > limit:
            message = f"max_length: {asked} is past the model's {limit} positions"
            origin = self.recipe.origin("max_length")
            raise LauncherError.of("bad-value", message, origin, hint=self._how_to_extend(asked))
        return asked or min(limit or _DEFAULT_BLOCK_LENGTH, _DEFAULT_BLOCK_LENGTH)

    def _how_to_extend(self, length: int) -> str:
        own = getattr(self.stored.config.get_text_config(), "rope_parameters", None)
        if not own:
            return "lower it; only rotary positions can be extended, with --config_overrides"
        limit = self.stored.max_positions or length
        rope: dict[str, Any] = {"factor": length / limit * (own.get("factor") or 1)}
        if own.get("rope_type") == "default":
            rope |= {"rope_type": "yarn", "original_max_position_embeddings": limit}
        elif own.get("rope_type") not in ("yarn", "linear"):  # an example would undo its scaling
            keys = "max_position_embeddings and rope_parameters"
            return f"lower it, or change {keys} with --config_overrides, as the model's card says"
        example = json.dumps({"max_position_embeddings": length, "rope_parameters": rope})
        return f"lower it, or extend the model's RoPE, as with --config_overrides '{example}'"

    @property
    def row_limit(self) -> int | None:
        """Returns the length up to which rows stay whole, or None if the user asked to cut them."""
        return None if self.recipe.max_length else self.stored.max_positions or _LONGEST_ROW

    @property
    def max_length(self) -> int:
        """Returns a length that no row exceeds. CUDA graphs take their shapes from it."""
        return max(self.block_length, self.longest_row)


@dataclass(frozen=True)
class SavedState:
    """The part of a model that training changes, and so checkpoints and `model/` hold."""

    noun: str
    names: dict[str, str]  # each tensor's saved name, and its name in the live model
    adapter_config: Any = None


@dataclass
class ModelBuild:
    """A model being built. Each stage changes these fields, and yields what must be verified."""

    spec: ModelSpec
    base: Any  # the transformers model
    model: nn.Module  # that, with whatever is around it
    has_values: bool  # false where only shapes count
    loss: Loss | OwnLoss
    text_part: TextPart
    saved_state: SavedState
    lazy_weights: LazyWeights  # where the parameters on the meta device will get their values
    options: ModelOptions = field(default_factory=ModelOptions)  # for `parallelize`
    claims: list[Claim] = field(default_factory=list)
    remarks: list[Diagnostic] = field(default_factory=list)
    fast_path: dict[str, bool] = field(default_factory=dict)  # each piece, and whether it runs
    expert_load: ExpertLoad | None = None

    @property
    def packs_rows(self) -> bool:
        return self.fast_path["packed"]

    @property
    def collate_config(self) -> CollateConfig:
        spec = self.spec
        return CollateConfig(
            self.packs_rows,
            spec.max_length,
            for_cuda_graphs=spec.settings.records_graphs and not spec.traits.not_batched,
            slices=spec.settings.parallelism_config_cp_size,
            rows_alone=bool(spec.traits.not_batched),
        )

    def gives_router_logits(self, path: str) -> bool:
        """Whether the router's loss takes the output of each `nn.Linear` at or below this path.

        transformers 5.17 finds Jamba's routers so. Nothing may replace them, or add to them.
        """
        recorder = self.base.can_record_outputs.get("router_logits")
        if not self.spec.traits.router or getattr(recorder, "target_class", None) is not nn.Linear:
            return False
        return f".{recorder.layer_name}." in f"{path}."

    def parallelize(self, accelerator: ShardingAccelerator) -> nn.Module:
        """Returns the sharded and verified model."""
        if self.spec.recipe.load_in_4bit:
            gather_as_bytes()  # as floats, some of NF4's codes are NaNs
        # The build outlives the loading, and a reader may hold tensors.
        options, self.options = self.options, replace(self.options, read_rows=None)
        return accelerator.parallelize(self.model.train(), options, self.claims)


@dataclass(frozen=True)
class ModelStats:
    parameters: int
    elements: int  # fewer, where weights are packed
    trained: int
    trained_in_blocks: int  # of their matrices
    frozen_bytes: int
    in_experts: int
    trained_tensors: Mapping[int, int]  # how many there are of each number of elements
    frozen_tensors: Mapping[int, int]  # how many there are of each number of bytes
    largest: int  # the elements of one tensor
    head: int
    fast_path: Mapping[str, bool]
    blocks: tuple[int, ...]  # the elements of each
    experts_of_blocks: tuple[int, ...]  # those of the elements that are stacked experts
    vocabulary: int
    trained_layers: list[str]  # their names, with N for a block's number
    idle_parts: tuple[str, ...]  # paths of the modules that text never reaches

    def as_gathered(self, expert_ranks: int) -> Self:
        """Returns the elements and blocks that a rank all-gathers, which lack others' experts."""
        absent = [each - each // expert_ranks for each in self.experts_of_blocks]
        blocks = tuple(block - less for block, less in zip(self.blocks, absent, strict=True))
        return replace(self, elements=self.elements - sum(absent), blocks=blocks)

    @classmethod
    def of(cls, build: ModelBuild, tensor_ranks: int = 1) -> Self:
        """Counts the model's elements and bytes, as one of `tensor_ranks` holds them."""
        layers = split_dimensions(build.options.tp_plan)
        split = {id(each) for layer in layers for each in layer.parameters() if each.ndim > 1}

        def count(parameters: Iterable[nn.Parameter], *, in_bytes: bool = False) -> int:
            return sum(
                (each.nbytes if in_bytes else each.numel())
                // (tensor_ranks if id(each) in split else 1)
                for each in parameters
            )

        named = dict(build.model.named_parameters())
        trained = {name: each for name, each in named.items() if each.requires_grad}
        frozen = [each for each in named.values() if not each.requires_grad]
        blocks = repeated_blocks(build.base)
        return cls(
            parameters=count(named.values()) + packed_away(build.model),
            elements=count(named.values()),
            trained=count(trained.values()),
            trained_in_blocks=count(block_matrices(build.base)),
            frozen_bytes=count(frozen, in_bytes=True),
            trained_tensors=Counter(count([each]) for each in trained.values()),
            frozen_tensors=Counter(count([each], in_bytes=True) for each in frozen),
            in_experts=count(p for name, p in named.items() if ".experts." in name),
            largest=max(each.numel() for each in named.values()),
            head=count(build.base.get_output_embeddings().parameters()),
            fast_path=build.fast_path,
            blocks=tuple(count(block.parameters()) for block in blocks),
            experts_of_blocks=tuple(
                count(each for module in expert_modules(block) for each in module.parameters())
                for block in blocks
            ),
            idle_parts=tuple(filter(build.text_part.is_idle, dict(build.base.named_modules()))),
            vocabulary=len(build.base.get_input_embeddings().weight),
            trained_layers=sorted(set(map(of_any_block, trained))),
        )


def block_matrices(model: nn.Module) -> list[nn.Parameter]:
    """Returns the trained matrices inside the model's blocks."""
    inside = (each for block in repeated_blocks(model) for each in block.parameters())
    return [each for each in inside if each.ndim == 2 and each.requires_grad]


def _with_the_adapters_options(
    recipe: Recipe, adapter: StoredAdapter, settings: Settings
) -> Recipe:
    """Returns the recipe with the adapter's shape, and refuses an option that says otherwise."""
    config = adapter.config
    unusual = [key for key, plain in _PLAIN.items() if (config.get(key) or plain) != plain]
    if config.get("init_lora_weights") not in _STARTS_THAT_SPARE_THE_BASE:
        unusual.append("init_lora_weights")
    if unusual:
        key = unusual[0]
        message = f"{adapter.name} has {key}: {spelled(config[key])}, and only plain LoRA can go on"
        raise LauncherError.of("cannot-work", message, hint=MERGE_THE_ADAPTER)
    fixed = {"lora_rank": config["r"], "lora_alpha": config["lora_alpha"]}
    values = fixed | {"lora_dropout": config.get("lora_dropout")}
    items = ((key, value, ADAPTER_CONFIG) for key, value in values.items())
    stored = Layer.of(Source.RECIPE, RECIPE_BY_ANY_NAME, items)
    given = {key: entries[-1] for key, entries in recipe.history.items() if recipe.given(key)}
    typed = Layer(Source.COMMAND_LINE, RECIPE_BY_ANY_NAME, given)
    adopted = resolve_recipe("train", [stored, typed])
    targets = {name.rpartition(".")[2] for name in config.get("target_modules") or ()}
    others = [key for key, value in fixed.items() if getattr(adopted, key) != value]
    if set(recipe.lora_target_modules) not in (set(), {"all-linear"}, targets):
        others.append("lora_target_modules")
    hint = f"leave it out, or {MERGE_THE_ADAPTER}"
    found = [
        error("cannot-work", f"{adapter.name} has another {key}", recipe.origin(key), hint=hint)
        for key in others
    ]
    if has_errors(found := [*found, *check_trainable(settings, adopted)]):
        raise LauncherError(*found)
    for key in (MICRO_BATCH, GRAD_ACCUM):  # which may have followed from the global batch
        if getattr(adopted, key) != getattr(recipe, key):
            adopted = adopted.amended(key, getattr(recipe, key), recipe.origin(key))
    return adopted
