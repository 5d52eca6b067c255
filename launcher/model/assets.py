"""The files of a model folder besides its weights, and what they record of the run.

They are copied from the source and edited as JSON. Saving them through transformers would rewrite
them for its own version, which other programs that read the source may not understand.
"""

import json
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Self

from launcher.model.hub import wrap_load_errors
from launcher.model.stored import ADAPTER_CONFIG, StoredModel, as_ids
from launcher.runs.files import write_json

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
TOKENIZER_FILES = (
    *("tokenizer*", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "tekken.json"),
    *(
        "added_tokens.json",
        "special_tokens_map.json",
        "chat_template.*",
        "additional_chat_templates/*",
    ),
)
ASSET_FILES = (*TOKENIZER_FILES, "*config.json", "*.py", "LICENSE*", "NOTICE*")

PROVENANCE = "fsdp_launcher.json"


@dataclass(frozen=True)
class ModelAssets:
    stored: StoredModel
    tokenizer: Any
    tokenizer_is_the_sources: bool
    stop_ids: tuple[int, ...]  # at which the result must stop generating

    def write(self, folder: Path, *, with_config: bool) -> None:
        self.tokenizer.save_pretrained(folder)
        skipped = () if self.tokenizer_is_the_sources else TOKENIZER_FILES
        copy_assets(self.stored.folder, folder, skipped=(*skipped, *[CONFIG] * (not with_config)))
        if with_config and not (folder / CONFIG).exists():
            self.stored.config.save_pretrained(folder)
        if with_config and self.stored.vocabulary_in_files:
            edit_config(folder, vocab_size=self.stored.config.get_text_config().vocab_size)
        if with_config and self.stored.is_4bit:
            config = json.loads((folder / CONFIG).read_bytes())
            _write_json(
                folder / CONFIG, {k: v for k, v in config.items() if k != "quantization_config"}
            )
        self._write_stops(folder / GENERATION_CONFIG)

    def _write_stops(self, path: Path) -> None:
        text_config = self.stored.config.get_text_config()
        said = {
            key: getattr(text_config, key, None)
            for key in ("bos_token_id", "eos_token_id", "pad_token_id")
        }
        said = (
            json.loads(path.read_bytes())
            if path.exists()
            else {k: v for k, v in said.items() if v is not None}
        )
        if not path.exists() or set(as_ids(said.get("eos_token_id"))) != set(self.stop_ids):
            said.pop("_from_model_config", None)  # transformers would prefer that config's
            _write_json(path, said | {"eos_token_id": list(self.stop_ids)})


def copy_assets(source: Path | None, folder: Path, *, skipped: tuple[str, ...] = ()) -> None:
    for name in _names(source) if source else ():
        if source and not any(fnmatch(name, pattern) for pattern in (*skipped, ADAPTER_CONFIG)):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, folder / name)


def add_absent_assets(source: Path | None, folder: Path) -> None:
    """Such as a processor. The folder's tokenizer may be another, so that is left alone."""
    copy_assets(source, folder, skipped=(*TOKENIZER_FILES, *_names(folder)))


def edit_config(folder: Path, **changes: Any) -> None:
    """In a multimodal config, for the whole and for its text model. A dtype is for all parts."""
    config = json.loads((folder / CONFIG).read_bytes())
    before, text = json.dumps(config), config.get("text_config", config)
    inner = [
        each for name, each in config.items() if name.endswith("_config") and isinstance(each, dict)
    ]
    for key, value in changes.items():
        for part in [config, *inner] if key == "dtype" else [config, text]:
            spellings = [each for each in (key, f"torch_{key}") if each in part]
            is_needed = part is text or (part is config and key != "vocab_size")
            part |= dict.fromkeys(spellings or [key] * is_needed, value)
    if json.dumps(config) != before:
        _write_json(folder / CONFIG, config)


def _names(folder: Path) -> Iterator[str]:
    for pattern in ASSET_FILES:
        yield from (
            path.relative_to(folder).as_posix() for path in folder.glob(pattern) if path.is_file()
        )


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


@dataclass(frozen=True)
class Provenance:
    prompt_form: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    base_weights: str | None = None  # a local folder has no commit to hold
    trained_to: dict[str, Any] | None = None  # the run's progress, in its own `model/` alone

    @classmethod
    def read(cls, folder: Path | None) -> Self:
        if not (folder and (folder / PROVENANCE).exists()):
            return cls()
        with wrap_load_errors(str(folder / PROVENANCE)):
            said = json.loads((folder / PROVENANCE).read_bytes())
            return cls(**{each.name: said.get(each.name) for each in fields(cls)})

    def write(self, folder: Path) -> None:
        if self != Provenance():
            write_json(folder / PROVENANCE, asdict(self))
