"""The record of a run, `run.json`. `docs/formats.md` describes its keys."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, Self

import psutil

from launcher.config.recipe import RECIPE

FORMAT_VERSION = 2
SCRIPT_TASK = "run"

Json = dict[str, Any]
Entries = dict[str, Json]  # each option's `value`, its `source` and `where`, and what it `overrode`


@dataclass(frozen=True)
class RunRecord:
    """A key that the file lacks has its default. A folder without a run has all the defaults."""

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
    superseded_checkpoints: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        return cls(
            **{each.name: content[each.name] for each in fields(cls) if each.name in content}
        )

    @property
    def exists(self) -> bool:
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
