"""What a saved model remembers of its run: its prompts' form, its base, and how far it got."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from launcher.model.loading_errors import explained
from launcher.runs.files import write_json

PROVENANCE = "fsdp_launcher.json"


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
        with explained(str(folder / PROVENANCE)):
            said = json.loads((folder / PROVENANCE).read_bytes())
            return cls(**{each.name: said.get(each.name) for each in fields(cls)})

    def write(self, folder: Path) -> None:
        if self != Provenance():
            write_json(folder / PROVENANCE, asdict(self))
