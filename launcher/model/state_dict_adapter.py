"""How a model's files name its tensors, which often differs from how the live model names them."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from launcher.diagnostics import Diagnostic, LauncherError, note, warning
from launcher.model import hub
from launcher.model.safetensors_io import TensorFiles, is_plain, packed_error, refuse_quantized
from launcher.model.stored import StoredModel
from launcher.terminal import counted


@dataclass(frozen=True)
class TextPart:
    """Its paths in the model that is trained, and in the model's own class."""

    paths: dict[str, str]  # empty if all of the model is for text

    @classmethod
    def of(cls, stored: StoredModel, trained: Any) -> Self:
        if stored.wrapper_class is None:
            return cls({})
        whole = trained if isinstance(trained, stored.wrapper_class) else stored.outline()
        return cls(dict(zip(_paths(trained), _paths(whole), strict=True)))

    def holds(self, name: str) -> bool:
        return not self.paths or _under(name, self.paths) is not None

    def is_idle(self, module: str) -> bool:
        """Whether it neither lies in the text part nor has that inside it."""
        return (
            bool(module)
            and not self.holds(module)
            and not any(_under(path, [module]) for path in self.paths)
        )

    def own_name(self, name: str) -> str:
        return _moved(name, self.paths)

    def trained_name(self, name: str) -> str:
        return _moved(name, {own: trained for trained, own in self.paths.items()})


def all_outside(paths: Iterable[str]) -> str:
    """A pattern for the names of all other modules."""
    return rf"(?!({'|'.join(map(re.escape, paths))})(\.|$)).*"


def path_of(module: nn.Module, model: nn.Module) -> str:
    return next(name for name, each in model.named_modules() if each is module)


def _paths(model: Any) -> list[str]:
    decoder = model.get_decoder()
    if decoder.get_output_embeddings() is not None:  # a whole causal model inside
        decoder = decoder.get_decoder()
    return [path_of(each, model) for each in (decoder, model.get_output_embeddings())]


def _under(name: str, paths: Iterable[str]) -> str | None:
    return next((path for path in paths if f"{name}.".startswith(f"{path}.")), None)


def _moved(name: str, paths: dict[str, str]) -> str:
    path = _under(name, paths)
    return name if path is None else paths[path] + name.removeprefix(path)


def tied_names(model: nn.Module) -> dict[str, str]:
    first = {id(parameter): name for name, parameter in model.named_parameters()}
    every = model.named_parameters(remove_duplicate=False)
    return {name: first[id(parameter)] for name, parameter in every if name != first[id(parameter)]}


@dataclass(frozen=True)
class Layout:
    """A key is a tensor's name in the files. A name is that in the model's own class."""

    stored: StoredModel
    files: TensorFiles
    names: dict[str, str]  # of the keys that the model loads
    converted: dict[str, str]  # keys that loading fuses or splits, each with its pattern
    converters: list[Any]
    aliases: dict[str, str]  # the second name of each tied weight, and its first
    missing: tuple[str, ...]  # names that no key gives, all outside the text part
    kept_in_fp32: tuple[str, ...]  # parts of names

    @classmethod
    def of(cls, stored: StoredModel, files: TensorFiles) -> Self:
        """Refuses files that do not make up the model: quantized, misshapen or incomplete ones."""
        model = stored.outline()
        state, conversions = model.state_dict(), get_model_conversion_mapping(model)
        renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        converters = converters_of(model)
        names, converted, aliases = {}, {}, tied_names(model)
        for key in files.entries:
            name, pattern = rename_source_key(
                key, renamings, converters, model.base_model_prefix, state
            )
            if name not in state and key in state:
                name, pattern = key, None
            if name in state:
                names[key] = name
                if pattern:
                    converted[key] = pattern
        unused = files.entries.keys() - names.keys()
        refuse_quantized(stored.name, files, _keys_of_parameters(model, names), unused)
        for key in sorted(names.keys() - converted.keys()):
            _check_shape(stored, key, files.entries[key].shape, tuple(state[names[key]].shape))
        strict = tuple(model._keep_in_fp32_modules_strict or ())
        layout = cls(stored, files, names, converted, converters, aliases, (), strict)
        given = {aliases.get(name, name) for name in (*names.values(), *layout._made(model))}
        missing = [name for name in _learned_names(model) if name not in given]
        if lacking := list(filter(TextPart.of(stored, model).holds, missing)):
            raise packed_error(stored.name, files, unused) or lacks_weights(stored, lacking)
        return replace(layout, missing=tuple(missing))

    def _made(self, model: Any) -> Iterator[str]:
        """The names that loading fuses or splits keys into. A missing expert shows in a shape."""
        state, groups = model.state_dict(), defaultdict(list)
        for key in sorted(self.converted, key=dot_natural_key):
            groups[self.names[key]].append(key)
        for name, keys in groups.items():
            converter = deepcopy(self.converter_of(keys[0]))
            for key in keys:
                outline = torch.empty(self.files.entries[key].shape, device="meta")
                converter.add_tensor(name, key, self.converted[key], outline)
            try:
                made = converter.convert(name, model=model, config=model.config)
            except (RuntimeError, LookupError, ValueError):
                raise _does_not_make_up(self.stored, name, state[name]) from None
            for target in made.keys() & state.keys():
                tensor = made[target][0] if isinstance(made[target], list) else made[target]
                if not _fits(self.stored, tuple(tensor.shape), tuple(state[target].shape)):
                    raise _does_not_make_up(self.stored, target, state[target])
                yield target

    def remarks(self) -> Iterator[Diagnostic]:
        stored = self.stored
        if self.missing:
            message = f"{_lack(stored, self.missing)}; text needs none, and none is saved"
            yield warning("weights-missing", message)
        if stored.commit and hub.hub_file_list(stored.name, stored.commit) is None:
            message = f"offline, the result gets only those files of {stored.name} that are cached"
            hint = f"`hf download {stored.name}` fetches the others, such as a licence"
            yield note("hub-unreachable", message, hint=hint)

    def dtype_of(self, key: str, asked: torch.dtype | None) -> torch.dtype:
        """What is stored more exactly than the rest, such as a router, is not made coarser."""
        stored = self.files.entries[key].dtype
        if asked is None or not is_plain(stored):
            return stored
        is_special = stored.itemsize > self.usual_dtype.itemsize
        is_special |= any(part in self.names.get(key, key) for part in self.kept_in_fp32)
        return stored if is_special and stored.itemsize > asked.itemsize else asked

    def dtypes_by_name(self, asked: torch.dtype | None) -> dict[str, torch.dtype]:
        finest_last = sorted(self.names, key=lambda key: self.dtype_of(key, asked).itemsize)
        return {self.first_name(key): self.dtype_of(key, asked) for key in finest_last}

    def size(self, asked: torch.dtype | None) -> int:
        entries = self.files.entries
        return sum(
            math.prod(entries[key].shape) * self.dtype_of(key, asked).itemsize for key in entries
        )

    def first_name(self, key: str) -> str:
        return self.aliases.get(self.names[key], self.names[key])

    def converter_of(self, key: str) -> Any:
        return next(each for each in self.converters if self.converted[key] in each.source_patterns)

    @cached_property
    def usual_dtype(self) -> torch.dtype:
        sizes: Counter[torch.dtype] = Counter()
        for entry in self.files.entries.values():
            sizes[entry.dtype] += math.prod(entry.shape)
        return sizes.most_common(1)[0][0]


def converters_of(model: Any) -> list[Any]:
    return [
        each for each in get_model_conversion_mapping(model) if isinstance(each, WeightConverter)
    ]


def lacks_weights(stored: StoredModel, names: Sequence[str]) -> LauncherError:
    message = f"{_lack(stored, names)}, which would start at random"
    hint = "copy or download it again, and check that its config.json is its own"
    return LauncherError.of("weights-missing", message, hint=hint)


def _lack(stored: StoredModel, names: Sequence[str]) -> str:
    return f"{stored.name} lacks {counted(len(names), 'tensor')}, such as {names[0]}"


def _keys_of_parameters(model: Any, names: dict[str, str]) -> set[str]:
    """The keys that fill floating-point parameters. Old files store a buffer's mask as bytes."""
    every = model.named_parameters(remove_duplicate=False)
    parameters = {name for name, parameter in every if parameter.is_floating_point()}
    return {key for key, name in names.items() if name in parameters}


def _learned_names(model: Any) -> Iterator[str]:
    """The tensors that only the files can give. The model computes the others itself."""
    state, optional = model.state_dict(), model._keys_to_ignore_on_load_missing or ()

    def is_optional(name: str) -> bool:
        return any(re.search(pattern, name) for pattern in optional)

    for name, parameter in model.named_parameters():
        if name in state and (parameter.requires_grad or not is_optional(name)):
            yield name
    for name, buffer in model.named_buffers():
        if name in state and not is_optional(name) and _is_a_placeholder(buffer):
            yield name


def _is_a_placeholder(buffer: torch.Tensor) -> bool:
    """Whether it starts as zeros or ones, as a router's bias does and no computed table."""
    if buffer.is_meta or not buffer.is_floating_point() or buffer.numel() == 0:
        return False
    return bool((buffer == 0).all() or (buffer == 1).all())


def _does_not_make_up(stored: StoredModel, name: str, wanted: torch.Tensor) -> LauncherError:
    asked = f"{name} of {list(wanted.shape)}, as its config asks"
    message = f"the tensors of {stored.name} do not make up a {asked}"
    return LauncherError.of("bad-weights", message, hint="restore the config, or the files")


def _fits(stored: StoredModel, shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    has_grown = shape[:1] == (stored.vocabulary_in_files,) and shape[1:] == wanted[1:]
    return shape == wanted or has_grown


def _check_shape(
    stored: StoredModel, key: str, shape: tuple[int, ...], wanted: tuple[int, ...]
) -> None:
    if not _fits(stored, shape, wanted):
        message = (
            f"{stored.name} stores {key} as {list(shape)}, and its config asks for {list(wanted)}"
        )
        raise LauncherError.of(
            "bad-weights", message, hint="restore the config; --add_tokens adds tokens"
        )
