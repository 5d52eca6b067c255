"""`attempts` in run.json: one entry for each start of the ranks."""

import os
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self

import psutil


class Attempt(NamedTuple):
    launch_id: str  # the same for every restart of one launcher's ranks
    restart: int

    @classmethod
    def of(cls, launcher: int, restart: int) -> Self:
        return cls(f"{launcher}@{psutil.Process(launcher).create_time():.0f}", restart)

    @classmethod
    def of_this_rank(cls) -> Self:
        return cls.of(os.getppid(), int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")))

    def opened_in(self, record: Mapping[str, Any], changed: Mapping[str, Any]) -> list[Any]:
        """The record's attempts, with this one."""
        started = datetime.now(UTC).isoformat(timespec="seconds")
        entry = {**self._asdict(), "started": started, "changed": changed, "failure_code": None}
        return [*record.get("attempts", ()), entry]

    def failed_in(self, record: Mapping[str, Any], code: str) -> list[Any]:
        """Ranks may fail before they have opened their entry."""
        attempts = record.get("attempts", [])
        if not attempts or tuple(attempts[-1][key] for key in self._fields) != self:
            attempts = self.opened_in(record, {})
        return [*attempts[:-1], attempts[-1] | {"failure_code": code}]
