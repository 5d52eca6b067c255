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
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from launcher.diagnostics import Diagnostic, LauncherError, note, warning
from launcher.model import hub
from launcher.model.safetensors_io import TensorFiles, is_plain, packed_error, refuse_quantized
from launcher.model.stored import StoredModel
from launcher.parallel.units import first_names
from launcher.terminal import counted

Shape = tuple[int, ...]


@dataclass(frozen=True)
class TextPart:
    """The text modules of a multimodal model, by their paths as trained and in its own class."""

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
        """Whether the module neither lies in the text part nor has that inside it."""
        contains_it = not module or any(_under(path, [module]) for path in self.paths)
        return not (contains_it or self.holds(module))

    def own_name(self, name: str) -> str:
        return _moved(name, self.paths)

    def trained_name(self, name: str) -> str:
        return _moved(name, {own: trained for trained, own in self.paths.items()})


@dataclass(frozen=True)
class Layout:
    """Maps keys, the tensors' names in the files, to their names in the model's own class."""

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
        renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
        converters, prefix = converters_of(model), model.base_model_prefix
        names, converted, aliases = {}, {}, tied_names(model)
        for key in files.entries:
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            if name in state:
                names[key] = name
                if pattern:
                    converted[key] = pattern
        unused = files.entries.keys() - names.keys()
        refuse_quantized(stored.name, files, _keys_of_parameters(model, names), unused)
        for key in sorted(names.keys() - converted.keys()):
            _check_shape(stored, key, files.entries[key].shape, state[names[key]].shape)
        strict = tuple(model._keep_in_fp32_modules_strict or ())
        layout = cls(stored, files, names, converted, converters, aliases, (), strict)
        loaded = (*names.values(), *layout._converted_names(model))
        given = {aliases.get(name, name) for name in loaded}
        missing = [name for name in _learned_names(model) if name not in given]
        if lacking := list(filter(TextPart.of(stored, model).holds, missing)):
            raise packed_error(stored.name, files, unused) or lacks_weights(stored, lacking)
        return replace(layout, missing=tuple(missing))

    def _converted_names(self, model: Any) -> Iterator[str]:
        """Yields the names that keys are fused or split into. A missing expert shows in a shape."""
        state, groups = model.state_dict(), defaultdict(list)
        for key in sorted(self.converted, key=loading.dot_natural_key):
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
                if not _fits(self.stored, tensor.shape, state[target].shape):
                    raise _does_not_make_up(self.stored, target, state[target])
                yield target

    def remarks(self) -> Iterator[Diagnostic]:
        stored = self.stored
        if self.missing:
            outcome = "they are unused for text, and left out of the saved model"
            message = f"{_lack(stored, self.missing)}; {outcome}"
            yield warning("weights-missing", message)
        if stored.commit and hub.file_list(stored.name, stored.commit) is None:
            message = f"offline, the result gets only those files of {stored.name} that are cached"
            hint = f"`hf download {stored.name}` fetches the others, such as a licence"
            yield note("hub-unreachable", message, hint=hint)

    def dtype_of(self, key: str, asked: torch.dtype | None) -> torch.dtype:
        """Returns the dtype to save in. A tensor stored finer than the rest is not made coarser."""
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
        elements = {key: math.prod(entry.shape) for key, entry in self.files.entries.items()}
        return sum(count * self.dtype_of(key, asked).itemsize for key, count in elements.items())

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


def all_outside(paths: Iterable[str]) -> str:
    """Returns a pattern for the names of all modules outside these paths."""
    return rf"(?!({'|'.join(map(re.escape, paths))})(\.|$)).*"


def path_of(module: nn.Module, model: nn.Module) -> str:
    return next(name for name, each in model.named_modules() if each is module)


def tied_names(model: nn.Module) -> dict[str, str]:
    return {name: first for name, first in first_names(model).items() if name != first}


def converters_of(model: Any) -> list[Any]:
    conversions = get_model_conversion_mapping(model)
    return [each for each in conversions if isinstance(each, loading.WeightConverter)]


def stays_in_fp32(model: Any, name: str) -> bool:
    """Whether the model's class needs this tensor exact, as a router needs its bias."""
    return any(part in name for part in model._keep_in_fp32_modules_strict or ())


def lacks_weights(stored: StoredModel, names: Sequence[str]) -> LauncherError:
    message = f"{_lack(stored, names)}, which would start at random"
    hint = "copy or download it again, and check that its config.json is its own"
    return LauncherError.of("weights-missing", message, hint=hint)


def _paths(model: Any) -> list[str]:
    decoder = model.get_decoder()
    if decoder.get_output_embeddings() is not None:  # a whole causal model inside
        decoder = decoder.get_decoder()
    if decoder is model:  # transformers has not found it
        embedding = model.get_input_embeddings()
        decoder = next(each for each in model.children() if embedding in each.modules())
    return [path_of(each, model) for each in (decoder, model.get_output_embeddings())]


def _under(name: str, paths: Iterable[str]) -> str | None:
    return next((path for path in paths if f"{name}.".startswith(f"{path}.")), None)


def _moved(name: str, paths: dict[str, str]) -> str:
    path = _under(name, paths)
    return name if path is None else paths[path] + name.removeprefix(path)


def _lack(stored: StoredModel, names: Sequence[str]) -> str:
    return f"{stored.name} lacks {counted(len(names), 'tensor')}, such as {names[0]}"


def _keys_of_parameters(model: Any, names: dict[str, str]) -> set[str]:
    """Returns the keys that fill float parameters. Old files store a buffer's mask as bytes."""
    every = model.named_parameters(remove_duplicate=False)
    parameters = {name for name, parameter in every if parameter.is_floating_point()}
    return {key for key, name in names.items() if name in parameters}


def _learned_names(model: Any) -> Iterator[str]:
    """Yields the tensors that only the files can give. The model computes the others itself."""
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


def _fits(stored: StoredModel, shape: Shape, wanted: Shape) -> bool:
    has_grown = shape[:1] == (stored.vocabulary_in_files,) and shape[1:] == wanted[1:]
    return shape == wanted or has_grown


def _check_shape(stored: StoredModel, key: str, shape: Shape, wanted: Shape) -> None:
    if not _fits(stored, shape, wanted):
        problem = f"stores {key} as {list(shape)}, and its config asks for {list(wanted)}"
        hint = "restore the config; --add_tokens adds tokens"
        raise LauncherError.of("bad-weights", f"{stored.name} {problem}", hint=hint)
