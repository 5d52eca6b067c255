"""The record of a run, and the upgrades of its files from older formats.

`docs/formats.md` describes the keys. No other module knows which of them an older format lacks.
"""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import psutil

from launcher.config.recipe import RECIPE

FORMAT_VERSION = 2
SCRIPT_TASK = "run"

Json = dict[str, Any]
Entries = dict[str, Json]  # each option's `value`, its `source` and `where`, and what it `overrode`


@dataclass(frozen=True)
class RunRecord:
    """The content of run.json. A key that is not written yet has its default."""

    format_version: int | None = None
    task: str | None = None
    status: Literal["running", "succeeded", "stopped", "failed"] | None = None
    failure: str | None = None
    failure_code: str | None = None
    failure_rank: int | None = None
    failure_machine: int | None = None
    warnings: list[Json] = field(default_factory=list)
    launch_id: str | None = None
    attempts: list[Json] = field(default_factory=list)
    working_directory: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    settings: Entries = field(default_factory=dict)
    device: str | None = None
    adapted: list[Json] = field(default_factory=list)
    observed: Json | None = None
    differences: list[Json] = field(default_factory=list)
    last_step: int | None = None
    last_save: Json | None = None
    branched_from: str | None = None
    # These are the built-in trainer's.
    recipe: Entries = field(default_factory=dict)
    model_commit: str | None = None
    tracker_id: str | None = None
    tuned: dict[str, bool] = field(default_factory=dict)
    verification_seconds: float | None = None
    has_samples: bool = False
    eval_on_start: Json = field(default_factory=dict)
    last_evaluation: Json | None = None
    best_step: int | None = None
    best_eval_loss: float | None = None
    stopped_early: bool = False
    # These are a script's.
    second_models: list[Json] = field(default_factory=list)
    batch: Json | None = None
    learning_rate: float | None = None
    superseded_checkpoints: list[str] = field(default_factory=list)
    saved_states: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        known = {each.name for each in fields(cls)}
        return cls(**{key: value for key, value in content.items() if key in known})

    @property
    def exists(self) -> bool:
        """Whether a run has started in the folder. Without one, every key has its default."""
        return self.format_version is not None

    def option(self, key: str) -> Any:
        """Returns a training option's value. One that is newer than the run has its default."""
        return self.recipe[key]["value"] if key in self.recipe else RECIPE[key].default


def upgrade(record: Json) -> Json:
    """Returns the content of a run.json of any released format in the current one."""
    recipe = record.get("recipe")
    if record["format_version"] == 1 and isinstance(recipe, dict):
        rank = recipe.get("lora_rank")
        # Before that option existed, no module was saved beside an adapter.
        if isinstance(rank, dict) and rank.get("value"):
            recipe.setdefault("lora_modules_to_save", rank | {"value": [], "overrode": []})
    return record | {"format_version": FORMAT_VERSION}


def upgrade_manifest(manifest: Json, checkpoint: Path) -> Json:
    """Returns a checkpoint's manifest of any released format with the current one's keys."""
    # Trainer's have no identity. Their readers need no key, since stock Trainer writes no manifest.
    if "task" in manifest.get("identity", ()):
        manifest = dict.fromkeys(["config_overrides", "sources", "schedule", "spikes"]) | manifest
    if manifest["format_version"] > 1 or "identity" not in manifest:
        return manifest
    if "task" not in manifest["identity"]:  # a plain loop's
        return {"job": {}, "hyperparameters": None} | manifest
    added: Json = {"tokens_version": 0, "saved_as": None, "best": None}
    added |= {"model_config": {}, "trained_with": {}}
    with suppress(OSError, ValueError):  # an adapter's checkpoint has no config
        added["model_config"] = json.loads((checkpoint / "config/config.json").read_bytes())
    with suppress(OSError, ValueError, KeyError):  # the run's record is the nearest thing to it
        record = json.loads((checkpoint.absolute().parent.parent / "run.json").read_bytes())
        entries = record["settings"] | record["recipe"]
        entries.pop("global_batch_size", None)
        added["trained_with"] = {key: entry["value"] for key, entry in entries.items()}
    manifest = added | manifest
    manifest["identity"] = {"optim": "adamw", "load_in_4bit": False} | manifest["identity"]
    if manifest["best"]:  # it was saved after any evaluation that was due
        manifest["best"].setdefault("evaluated", manifest["position"]["step"])
    return manifest


class Attempt(NamedTuple):
    """One start of the ranks, which has an entry in the record's `attempts`."""

    launch_id: str  # the same for every restart of one launcher's ranks
    restart: int

    @classmethod
    def of(cls, launcher: int, restart: int) -> Self:
        return cls(f"{launcher}@{psutil.Process(launcher).create_time():.0f}", restart)

    @classmethod
    def of_this_rank(cls) -> Self:
        return cls.of(os.getppid(), int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")))

    def opened_in(self, record: RunRecord, changed: Json) -> list[Json]:
        """Returns the record's attempts, with this one added."""
        started = datetime.now(UTC).isoformat(timespec="seconds")
        entry = {"launch_id": self.launch_id, "restart": self.restart, "started": started}
        return [*record.attempts, entry | {"changed": changed, "failure_code": None}]

    def failed_in(self, record: RunRecord, code: str) -> list[Json]:
        """Returns the attempts with this one's failure, which may come before it has an entry."""
        attempts = record.attempts
        if not attempts or (attempts[-1]["launch_id"], attempts[-1]["restart"]) != self:
            attempts = self.opened_in(record, {})
        return [*attempts[:-1], attempts[-1] | {"failure_code": code}]
