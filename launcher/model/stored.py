"""A model as it lies in a folder or on the Hub: its config and its weight files."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.utils import cached_file

from launcher.diagnostics import LauncherError

_SAFETENSORS, _PICKLES = "model.safetensors", "pytorch_model.bin"


@dataclass(frozen=True)
class StoredModel:
    name: str
    config: Any
    generation_config: Any
    trust_remote_code: bool = False

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.config.dtype or torch.float32

    @property
    def address(self) -> str:
        """The same from any working directory."""
        return str(Path(self.name).resolve()) if Path(self.name).exists() else self.name

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens at which the model, as it is stored, stops generating."""
        ids = getattr(self.generation_config or self.config.get_text_config(), "eos_token_id", None)
        return tuple(ids) if isinstance(ids, list) else () if ids is None else (ids,)

    @property
    def max_positions(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def random_model(self, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
        return AutoModelForCausalLM.from_config(
            deepcopy(self.config), dtype=dtype, trust_remote_code=self.trust_remote_code, **options
        )

    def empty_model(self, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
        """Parameters on the meta device. Buffers are real, since no file stores rotary ones."""
        with (
            explained(f"{self.name} as a causal model"),
            init_empty_weights(include_buffers=False),
        ):
            model = self.random_model(dtype, **options)
        model.tie_weights()
        return model

    def pretrained_model(self, dtype: torch.dtype, **options: Any) -> Any:
        return AutoModelForCausalLM.from_pretrained(
            self.name, dtype=dtype, trust_remote_code=self.trust_remote_code, **options
        )

    def weight_files(self, *, safetensors_only: bool) -> list[Path]:
        """Downloads them, so that the ranks need not."""
        for name in [_SAFETENSORS] if safetensors_only else [_SAFETENSORS, _PICKLES]:
            if single := self._fetch(name):
                return [single]
            if index := self._fetch(f"{name}.index.json"):
                shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
                with explained(f"the weights of {self.name}"):
                    if any(
                        Path(each).name != each or Path(each).suffix != Path(name).suffix
                        for each in shards
                    ):
                        raise ValueError("its index names a file of another kind or folder")
                    return [Path(cached_file(self.name, shard)) for shard in shards]
        wanted = "safetensors weights" if safetensors_only else "weights"
        hint = "`launcher pretrain` starts from random weights"
        raise LauncherError.of("no-weights", f"{self.name} has no {wanted}", hint=hint)

    def has_weights(self) -> bool:
        """Without downloading them."""
        if Path(self.name).exists():
            return any(Path(self.name).glob("*.safetensors")) or any(Path(self.name).glob("*.bin"))
        return True  # a model is published for its weights

    def _fetch(self, name: str) -> Path | None:
        try:
            found = None if Path(self.name).is_file() else cached_file(self.name, name)
        except OSError:
            return None
        return Path(found) if found else None


def find_model(name: str, *, trust_remote_code: bool = False) -> StoredModel:
    is_path = name.startswith((".", "/", "~")) or name.endswith(".json")
    if is_path and not os.path.exists(name):
        raise LauncherError.of("no-model", f"there is no model at {name}")
    with explained(f"the model {name}", hint="check its name, and that you may read it"):
        config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    if "/" in str(config._attn_implementation) and not trust_remote_code:
        message = f"the config of {name} asks for attention code from the Hub"
        raise LauncherError.of(
            "no-model", message, hint="read that code, then pass --trust_remote_code"
        )
    if getattr(config, "quantization_config", None):
        raise LauncherError.of("no-model", f"{name} is quantized", hint="use unquantized weights")
    return StoredModel(name, config, _generation_config(name), trust_remote_code)


def _generation_config(name: str) -> Any:
    with suppress(OSError, ValueError):
        if not Path(name).is_file():
            return GenerationConfig.from_pretrained(name)
    return None


@contextmanager
def explained(what: str, hint: str | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as failure:  # transformers and the Hub's client raise many kinds
        cause = str(failure).strip().partition("\n")[0]
        if "trust_remote_code" in str(failure):
            cause, hint = "it runs code of its own", "read that code, then pass --trust_remote_code"
        raise LauncherError.of("no-model", f"cannot load {what}: {cause}", hint=hint) from None
