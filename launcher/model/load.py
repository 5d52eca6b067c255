"""Where a model's first weights come from: its files, a random draw, or nowhere."""

from collections import defaultdict
from collections.abc import Callable, Collection
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.core_model_loading import Concatenate, MergeModulelist, dot_natural_key
from transformers.initialization import no_init_weights

from launcher.diagnostics import LauncherError
from launcher.distributed.utils import is_rank0
from launcher.model.spec import LazyWeights, ModelSpec
from launcher.model.state_dict_adapter import Layout, TextPart, lacks_weights, tied_names
from launcher.model.stored import grown
from launcher.parallel.units import repeated_blocks
from launcher.parallel.weights import ReadRows

_SMALLEST_GROUP = 2**22  # elements


@dataclass(frozen=True)
class BaseModel:
    model: Any
    has_values: bool = True  # now, or once it is sharded
    lazy_weights: LazyWeights = field(default_factory=dict)


Weights = Callable[[ModelSpec], BaseModel]


def meta_weights(spec: ModelSpec) -> BaseModel:
    with no_init_weights():
        return BaseModel(_empty(spec), has_values=False)


def random_weights(spec: ModelSpec) -> BaseModel:
    attention = spec.recipe.attn_implementation
    make = partial(spec.stored.random_model, spec.dtype, attn_implementation=attention)
    drawn = RandomWeights(make, spec.recipe.seed)
    return BaseModel(drawn.empty, lazy_weights=lazy_weights_of(drawn.empty, drawn.read))


def stored_weights(layout: Layout, spec: ModelSpec) -> BaseModel:
    """Lets each rank read its own rows. What only transformers can read, rank 0 loads whole."""
    settings = spec.settings
    if settings.fsdp_cpu_ram_efficient_loading or spec.recipe.load_in_4bit:
        stored = StoredWeights(layout, empty := _empty(spec))
        if stored.obstacle() is None or spec.stored.is_4bit:
            stored.load_buffers()
            return BaseModel(empty, lazy_weights=lazy_weights_of(empty, stored.read))
    leaves_it_to_rank_0 = settings.fsdp_cpu_ram_efficient_loading and settings.rank_0_can_load_alone
    if leaves_it_to_rank_0 and not is_rank0():
        return BaseModel(_empty(spec))
    return whole_weights(spec)


def whole_weights(spec: ModelSpec, *, in_own_class: bool = False) -> BaseModel:
    stored, recipe = spec.stored, spec.recipe
    torch.manual_seed(recipe.seed)  # for a part that is not for text, if files lack it
    options: dict[str, Any] = {"attn_implementation": recipe.attn_implementation}
    options["use_safetensors"] = recipe.safetensors_only or None
    with patch.dict("os.environ", FSDP_CPU_RAM_EFFICIENT_LOADING="false"):  # decided by the caller
        model, made_up = stored.pretrained_model(spec.dtype, in_own_class=in_own_class, **options)
    # The layout was checked for the model's own class, and this may be its text part's.
    parameters = made_up.intersection(name for name, _ in model.named_parameters())
    if lacking := sorted(filter(TextPart.of(stored, model).holds, parameters)):
        raise lacks_weights(stored, lacking)
    if not in_own_class:  # loading forgets what the class freezes, such as a table of sines
        outline = dict(meta_weights(spec).model.named_parameters())
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(outline.get(name, parameter).requires_grad)
    return BaseModel(model)


def lazy_weights_of(model: nn.Module, read: ReadRows) -> LazyWeights:
    """Returns readers by module, which an adapter keeps. A tied weight goes by its first name."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    return {
        (module, name): partial(read, first[parameter])
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
    }


def by_name(lazy_weights: LazyWeights, model: nn.Module) -> ReadRows | None:
    paths = {module: f"{path}." if path else "" for path, module in model.named_modules()}
    readers = {paths[module] + name: rows for (module, name), rows in lazy_weights.items()}
    return (lambda name, rows: readers[name](rows)) if readers else None


class RandomWeights:
    """A new model's random weights, drawn a group of parameters at a time.

    Only a model's own constructor knows how it starts. So that runs once for each group, with all
    other parameters on the meta device. The groups follow from the config, and not from the ranks.
    """

    def __init__(self, make: Callable[[], Any], seed: int) -> None:
        self._make, self._seed = make, seed
        self.empty, made = self._construct(group=0, real=())
        numbers = {id(parameter): number for number, parameter in enumerate(made)}
        self._numbers = {name: numbers[id(each)] for name, each in self.empty.named_parameters()}
        self._groups = _groups(self.empty)
        self._drawn: dict[str, torch.Tensor] = {}

    def read(self, name: str, rows: Any) -> torch.Tensor:
        if name not in self._drawn:
            self._drawn = {}  # before the next group takes its room
            group = next(index for index, names in enumerate(self._groups) if name in names)
            names = self._groups[group]
            model, _ = self._construct(group, real={self._numbers[each] for each in names})
            self._drawn = {each: model.get_parameter(each).detach() for each in names}
        return self._drawn[name][rows]

    def _construct(self, group: int, real: Collection[int]) -> tuple[Any, list[nn.Parameter]]:
        """Returns the model, and its parameters in the order in which they were made."""
        made: dict[int, nn.Parameter] = {}

        def place(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
            if id(parameter) not in made and len(made) not in real:  # else it is being tied
                parameter = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
            return made.setdefault(id(parameter), parameter)

        torch.manual_seed((self._seed + group * 0x9E3779B1) % 2**32)  # the CPU takes 32 bits
        with register_module_parameter_registration_hook(place):
            return self._make(), list(made.values())


class StoredWeights:
    def __init__(self, layout: Layout, model: Any) -> None:
        """Takes an empty transformers model, before any adapter renames its parameters."""
        self._layout, self._files, self._model = layout, layout.files, model
        self._own_name = TextPart.of(layout.stored, model).own_name
        self._shapes = {name: each.shape for name, each in model.state_dict().items()}
        by_own_name, aliases = defaultdict(list), tied_names(model)
        for key in sorted(layout.names, key=dot_natural_key):
            by_own_name[layout.names[key]].append(key)
        self._keys: dict[str, list[str]] = defaultdict(list)
        for name in self._shapes:
            self._keys[aliases.get(name, name)] += by_own_name[self._own_name(name)]

    def obstacle(self) -> str | None:
        """Returns why only transformers can load these weights, if that is so."""
        if not self._files.can_be_mapped:
            return "they are in pickles of an old kind"
        for name, _ in self._model.named_parameters():
            if not (keys := self._keys[name]):
                return f"no tensor of theirs is {name}"
            if keys[0] not in self._layout.converted and not self._are_equal(keys):
                message = f"{' and '.join(keys)} differ, though the config ties them"
                hint = "set tie_word_embeddings to false in its config.json"
                raise LauncherError.of("bad-weights", message, hint=hint)
        return None

    def load_buffers(self) -> None:
        for name, buffer in self._model.named_buffers():
            if self._keys[name]:
                is_exact = any(part in name for part in self._layout.kept_in_fp32)
                dtype = torch.float32 if is_exact else buffer.dtype
                buffer.data = self.read(name, ...).to(dtype, copy=True)

    def read(self, name: str, rows: Any) -> torch.Tensor:
        key, wanted = self._keys[name][0], self._shapes[name]
        if key in self._layout.converted:
            return self._converted(name, rows)
        stored = self._files.entries[key].shape
        if stored != wanted and range(wanted[0])[rows].stop > stored[0]:  # rows of new tokens
            return grown(self._files.read(key), wanted[0])[rows]
        return self._files.read(key, rows)

    def _converted(self, name: str, rows: Any) -> torch.Tensor:
        """Converts by transformers' own steps. Of stacked experts, it reads only these rows'."""
        patterns, own_name = self._layout.converted, self._own_name(name)
        by_pattern = defaultdict(list)
        for key in self._keys[name]:
            by_pattern[patterns[key]].append(key)
        converter = deepcopy(self._layout.converter_of(self._keys[name][0]))
        early, late = (rows, ...) if rows is not ... and _stacks(converter) else (slice(None), rows)
        for pattern, keys in by_pattern.items():
            for key in keys[early]:
                converter.add_tensor(own_name, key, pattern, self._files.read(key))
        made = converter.convert(own_name, model=self._model, config=self._model.config)[own_name]
        return (made[0] if isinstance(made, list) else made)[late]

    def _are_equal(self, keys: list[str]) -> bool:
        (first, *others), read = keys, self._files.read
        height = self._files.entries[first].shape[0] if others else 0
        parts = (slice(start, min(start + 4096, height)) for start in range(0, height, 4096))
        return all(read(first, rows).equal(read(key, rows)) for rows in parts for key in others)


def _empty(spec: ModelSpec) -> Any:
    return spec.stored.empty_model(spec.dtype, attn_implementation=spec.recipe.attn_implementation)


def _groups(model: Any) -> list[list[str]]:
    """Returns groups of parameters no larger than a block and the embedding, or than one tensor."""
    blocks = (sum(each.numel() for each in block.parameters()) for block in repeated_blocks(model))
    limit = max(blocks, default=0) + model.get_input_embeddings().weight.numel()
    groups: list[list[str]] = []
    room = 0
    for name, parameter in model.named_parameters():
        if parameter.numel() > room:
            groups.append([])
            room = max(limit, _SMALLEST_GROUP)
        groups[-1].append(name)
        room -= parameter.numel()
    return groups


def _stacks(converter: Any) -> bool:
    first, *others = converter.operations
    joins_within_rows = all(isinstance(each, Concatenate) and each.dim > 0 for each in others)
    return isinstance(first, MergeModulelist) and first.dim == 0 and joins_within_rows
