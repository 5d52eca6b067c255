"""What a running script has said so far. Imports no accelerate: the script does that first."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher import terminal
from launcher.config.layers import Layer
from launcher.config.resolve import Request
from launcher.diagnostics import Diagnostic
from launcher.distributed.device import Placement, place_request
from launcher.runs.files import write_atomically
from launcher.runs.folder import RunFolder
from launcher.signals import Interruptions


@dataclass
class Session:
    request: Request
    is_first_rank: bool
    resumes: bool = False
    save_minutes: float = 0.0
    pointer: Path | None = None  # a file in which the launcher looks for the run folder's path
    started: float = field(default_factory=time.time)
    # The latest word of each speaker (Trainer's arguments, an accelerator), the newest last.
    said: dict[str, Layer] = field(default_factory=dict)
    plugin_objects: dict[str, Any] = field(default_factory=dict)
    accelerators: list[Any] = field(default_factory=list)
    _told: set[Diagnostic] = field(default_factory=set)
    ending: ExitStack = field(default_factory=ExitStack)  # left when the script ends
    # One for all its training: a signal that comes too late for one stretch stops the next.
    interruptions: Interruptions = field(default_factory=Interruptions)
    runs: dict[Path, tuple[RunFolder, int]] = field(default_factory=dict)

    def run_in(self, output_dir: Path) -> tuple[RunFolder, int]:
        """The run folder there, and how often the script has trained in it before."""
        from launcher.scripts.supervision import script_folder

        path = output_dir.resolve()
        folder, stage = self.runs.get(path) or (self.ending.enter_context(script_folder(path)), -1)
        self.runs[path] = folder, stage + 1
        if self.pointer:
            write_atomically(self.pointer, str(folder.path))
        return self.runs[path]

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
