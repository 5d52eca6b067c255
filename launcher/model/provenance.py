"""What a saved model must remember of its run: how prompts were written, and an adapter's base."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from launcher.model.stored import explained
from launcher.runs.files import write_json

PROVENANCE = "fsdp_launcher.json"


@dataclass(frozen=True)
class Provenance:
    prompt_form: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    base_weights: str | None = None  # a local folder has no commit to hold

    @classmethod
    def read(cls, folder: Path | None) -> Self:
        if not (folder and (folder / PROVENANCE).exists()):
            return cls()
        with explained(str(folder / PROVENANCE)):
            said = json.loads((folder / PROVENANCE).read_bytes())
            return cls(**{each.name: said.get(each.name) for each in fields(cls)})

    def write(self, folder: Path) -> None:
        if self != Provenance():
            write_json(folder / PROVENANCE, asdict(self))
