"""What a check found."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rich.text import Text

_STYLES = {"passed": "green", "failed": "bold red", "skipped": "yellow"}


@dataclass(frozen=True)
class Finding:
    status: Literal["passed", "failed", "skipped"]
    detail: str
    fix: str | None = None
    measured: dict[str, Any] = field(default_factory=dict)

    def render(self, name: str) -> Text:
        line = Text.assemble((f"{self.status:8}", _STYLES[self.status]), f"{name:15}{self.detail}")
        return line.append(f"\n{'':23}fix: {self.fix}") if self.fix else line


def passed(detail: str, **measured: Any) -> Finding:
    return Finding("passed", detail, None, measured)


def failed(detail: str, fix: str, **measured: Any) -> Finding:
    return Finding("failed", detail, fix, measured)


def skipped(reason: str, **measured: Any) -> Finding:
    return Finding("skipped", reason, None, measured)
