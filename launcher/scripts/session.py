"""What a running script has said so far. Imports no accelerate: the script does that first."""

from dataclasses import dataclass, field
from typing import Any

from launcher import terminal
from launcher.config.layers import Layer
from launcher.config.resolve import Request
from launcher.diagnostics import Diagnostic
from launcher.fsdp.hardware import place_request
from launcher.fsdp.placement import Placement


@dataclass
class Session:
    request: Request
    is_first_rank: bool
    # The latest word of each speaker (Trainer's arguments, an accelerator), the newest last.
    said: dict[str, Layer] = field(default_factory=dict)
    plugin_objects: dict[str, Any] = field(default_factory=dict)
    accelerators: list[Any] = field(default_factory=list)
    _told: set[Diagnostic] = field(default_factory=set)

    def hear(self, speaker: str, layer: Layer) -> None:
        self.said.pop(speaker, None)
        self.said[speaker] = layer

    def placement(self, *more: Layer) -> Placement:
        return place_request(self.request.with_script(*self.said.values(), *more))

    def tell(self, diagnostics: tuple[Diagnostic, ...]) -> None:
        if self.is_first_rank:
            terminal.report(found for found in diagnostics if found not in self._told)
        self._told.update(diagnostics)


# Set in the ranks of `launcher run`, and nowhere else.
current: Session | None = None
