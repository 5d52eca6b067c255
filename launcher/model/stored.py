"""A model as it lies in a folder or on the Hub, and empty, random or loaded copies of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

import torch
import transformers
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from launcher.model.hub import or_from_the_cache, wrap_load_errors
from launcher.storage.bucket import (
    url_of,
)

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@dataclass(frozen=True)
class StoredAdapter:
    name: str
    folder: Path
    config: dict[str, Any]
    commit: str | None = None

    @property
    def weights_file(self) -> Path:
        return self.folder / ADAPTER_WEIGHTS


@dataclass(frozen=True)
class StoredModel:
    name: str
    config: Any
    generation_config: Any
    trust_remote_code: bool = False
    folder: Path | None = None  # of its files; None for a lone config
    commit: str | None = None  # on the Hub
    adapter: StoredAdapter | None = None  # that training is to go on with
    vocabulary_in_files: int | None = None  # if the config's has grown past it
    is_4bit: bool = False  # in its files; the config no longer says so
    left_whole: frozenset[str] = frozenset()  # the layers of such files that are not 4-bit
    overrides: dict[str, Any] = field(default_factory=dict)  # in `config`, and not in its files

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.config.dtype or self.config.get_text_config().dtype or torch.float32

    @property
    def has_attention_from_the_hub(self) -> bool:
        return "/" in str(self.config._attn_implementation)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """Returns the tokens at which the model, as it is stored, stops generating."""
        config = self.generation_config or self.config.get_text_config()
        return as_ids(getattr(config, "eos_token_id", None))

    @property
    def max_positions(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def wrapper_class(self) -> Any:
        """Returns a multimodal model's class. transformers may train its text part alone."""
        is_composite = self.config.get_text_config() is not self.config
        names = self.config.architectures if is_composite else None
        found = getattr(transformers, names[0], None) if names else None
        return found if getattr(found, "config_class", None) is type(self.config) else None

    def with_vocabulary(self, size: int) -> Self:
        if size <= (before := self.config.get_text_config().vocab_size):
            return self
        config = deepcopy(self.config)
        config.get_text_config().vocab_size = size
        return replace(self, config=config, vocabulary_in_files=self.vocabulary_in_files or before)

    def random_model(self, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
        return AutoModelForCausalLM.from_config(
            deepcopy(self.config), dtype=dtype, trust_remote_code=self.trust_remote_code, **options
        )

    def empty_model(self, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
        """Returns the model on the meta device. Buffers are real: no file stores rotary ones."""
        what = f"{self.name} as a causal model"
        with wrap_load_errors(what), _without_weights():
            model = self.random_model(dtype, **options)
        model.tie_weights()
        return model

    def outline(self, dtype: torch.dtype = torch.float32) -> Any:
        """Returns an empty model of the class that the files are for, to give names and shapes."""
        with no_init_weights():
            if not self.wrapper_class:
                return self.empty_model(dtype)
            with wrap_load_errors(self.name), _without_weights():
                model = self.wrapper_class._from_config(deepcopy(self.config), dtype=dtype)
        model.tie_weights()
        return model

    def pretrained_model(
        self, dtype: torch.dtype, *, in_own_class: bool = False, **options: Any
    ) -> tuple[Any, set[str]]:
        """Returns the model as transformers loads it, and the names of the tensors it made up."""
        loader = (in_own_class and self.wrapper_class) or AutoModelForCausalLM
        if self.overrides:
            options["config"] = config = deepcopy(self.config)
            text = config.get_text_config()
            text.vocab_size = self.vocabulary_in_files or text.vocab_size
        model, report = or_from_the_cache(
            loader.from_pretrained,
            self.name,
            revision=self.commit,
            dtype=dtype,
            trust_remote_code=self.trust_remote_code,
            output_loading_info=True,
            **options,
        )
        if self.vocabulary_in_files:
            _grow_embeddings(model, self.config.get_text_config().vocab_size)
        return model, set(report["missing_keys"])


@contextmanager
def _without_weights() -> Iterator[None]:
    """Makes parameters on the meta device. accelerate moves each there only once it is allocated.

    That is too late for a layer's stacked experts, which may be larger than the host's memory.
    """

    def make(own: Any, *size: Any, **options: Any) -> torch.Tensor:
        outline = own(*size, **options | {"device": "meta"})
        return outline if outline.ndim == 3 and outline.numel() > 2**24 else own(*size, **options)

    factories: Any = {name: partial(make, getattr(torch, name)) for name in ("empty", "zeros")}
    with init_empty_weights(include_buffers=False), patch.multiple(torch, **factories):
        yield


def attention_of(model: Any) -> str:
    return model.config._attn_implementation


def set_attention(model: Any, name: str) -> None:
    model.config._attn_implementation = name


def as_ids(ids: int | list[int] | None) -> tuple[int, ...]:
    if ids is None:
        return ()
    return tuple(ids) if isinstance(ids, list) else (ids,)


def address_of(name: str) -> str:
    """Returns a name for the model that is the same from any working directory."""
    path = Path(name).resolve()
    return url_of(path) or str(path) if Path(name).exists() else name


def grown(rows: torch.Tensor, size: int) -> torch.Tensor:
    """Returns the embedding `rows`, with rows for new tokens added up to `size`.

    Each starts as the mean of the old ones. Its logit is then the mean logit, so predictions hardly
    move, and every rank works out the same row without a random draw.
    """
    mean = rows.mean(0, keepdim=True, dtype=torch.float32).to(rows.dtype)
    return torch.cat([rows, mean.expand(size - len(rows), *rows.shape[1:])])


@torch.no_grad()
def _grow_embeddings(model: Any, size: int) -> None:
    before = {name: len(each) for name, each in model.named_parameters() if each.ndim}
    model.resize_token_embeddings(size, mean_resizing=False)
    for name, parameter in model.named_parameters():
        if parameter.ndim and len(parameter) > before[name]:
            parameter.copy_(grown(parameter[: before[name]], len(parameter)))
