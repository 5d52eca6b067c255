"""The files of a model folder besides its weights, and what they record of the run.

They are copied from the source and edited as JSON. Saving them through transformers would rewrite
them for its own version, which other programs that read the source may not understand.
"""

import json
import shutil
from dataclasses import asdict, dataclass, fields
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Self

from launcher.model.hub import wrap_load_errors
from launcher.model.overrides import write_overrides
from launcher.model.stored import ADAPTER_CONFIG, StoredModel, as_ids
from launcher.runs.files import write_json

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
_VOCABULARIES = ("vocab.*", "merges.txt", "*.model", "*.tiktoken", "tekken.json")
_SPECIAL_TOKENS = ("added_tokens.json", "special_tokens_map.json")
_TEMPLATES = ("chat_template.*", "additional_chat_templates/*")
TOKENIZER_FILES = ("tokenizer*", *_VOCABULARIES, *_SPECIAL_TOKENS, *_TEMPLATES)
ASSET_FILES = (*TOKENIZER_FILES, "*config.json", "*.py", "LICENSE*", "NOTICE*")
PROVENANCE = "fsdp_launcher.json"


@dataclass(frozen=True)
class ModelAssets:
    stored: StoredModel
    tokenizer: Any
    tokenizer_is_the_sources: bool
    stop_ids: tuple[int, ...]  # at which the result must stop generating

    def write(self, folder: Path, *, with_config: bool) -> None:
        stored = self.stored
        self.tokenizer.save_pretrained(folder)
        skipped = [] if self.tokenizer_is_the_sources else [*TOKENIZER_FILES]
        _copy_assets(stored.folder, folder, skipped if with_config else [*skipped, CONFIG])
        if with_config and not (folder / CONFIG).exists():
            stored.config.save_pretrained(folder)
        if with_config and stored.vocabulary_in_files:
            edit_config(folder, vocab_size=stored.config.get_text_config().vocab_size)
        if with_config and stored.overrides:
            saved = json.loads((folder / CONFIG).read_bytes())
            _write_json(folder / CONFIG, write_overrides(saved, stored))
        if with_config and stored.is_4bit:
            config = json.loads((folder / CONFIG).read_bytes())
            config.pop("quantization_config", None)
            _write_json(folder / CONFIG, config)
        self._write_stop_ids(folder / GENERATION_CONFIG)

    def _write_stop_ids(self, path: Path) -> None:
        if path.exists():
            config = json.loads(path.read_bytes())
            if set(as_ids(config.get("eos_token_id"))) == set(self.stop_ids):
                return
            config.pop("_from_model_config", None)  # transformers would prefer that config's
        else:
            text = self.stored.config.get_text_config()
            keys = ("bos_token_id", "eos_token_id", "pad_token_id")
            config = {key: id_ for key in keys if (id_ := getattr(text, key, None)) is not None}
        _write_json(path, config | {"eos_token_id": list(self.stop_ids)})


@dataclass(frozen=True)
class Provenance:
    prompt_form: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    base_weights: str | None = None  # a local folder has no commit to hold
    config_overrides: dict[str, Any] | None = None  # of an adapter, which has no config.json
    trained_to: dict[str, Any] | None = None  # the run's progress, in its own `model/` alone

    @classmethod
    def read(cls, folder: Path | None) -> Self:
        if not (folder and (folder / PROVENANCE).exists()):
            return cls()
        with wrap_load_errors(str(folder / PROVENANCE)):
            saved = json.loads((folder / PROVENANCE).read_bytes())
            return cls(**{each.name: saved.get(each.name) for each in fields(cls)})

    def write(self, folder: Path) -> None:
        if self != Provenance():
            write_json(folder / PROVENANCE, asdict(self))


def add_absent_assets(source: Path | None, folder: Path) -> None:
    """Copies what `folder` lacks, such as a processor, but no tokenizer: its own may differ."""
    _copy_assets(source, folder, skipped=[*TOKENIZER_FILES, *_asset_names(folder)])


def edit_config(folder: Path, **changes: Any) -> None:
    """Sets keys of config.json, and of a multimodal one's text model. A dtype goes to all parts."""
    config = json.loads((folder / CONFIG).read_bytes())
    before, text = json.dumps(config), config.get("text_config", config)
    inner = [v for name, v in config.items() if name.endswith("_config") and isinstance(v, dict)]
    for key, value in changes.items():
        for part in [config, *inner] if key == "dtype" else [config, text]:
            if spellings := [each for each in (key, f"torch_{key}") if each in part]:
                part |= dict.fromkeys(spellings, value)
            elif part is text or (part is config and key != "vocab_size"):
                part[key] = value
    if json.dumps(config) != before:
        _write_json(folder / CONFIG, config)


def _copy_assets(source: Path | None, folder: Path, skipped: list[str]) -> None:
    if source is None:
        return
    for name in _asset_names(source):
        if not any(fnmatch(name, pattern) for pattern in (*skipped, ADAPTER_CONFIG)):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, folder / name)


def _asset_names(folder: Path) -> list[str]:
    paths = (path for pattern in ASSET_FILES for path in folder.glob(pattern))
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def _write_json(path: Path, content: Any) -> None:
    """Writes a config. It may hold infinity, which `write_json` would turn into null."""
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
