"""What the launcher gives its ranks to do."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from launcher.config.settings import Settings
from launcher.config.topology import Device
from launcher.launch.advice import leaner_flags
from launcher.runs.folder import RunFolder


@dataclass(frozen=True)
class Work:
    main: Callable[[], int]  # returns the exit status
    settings: Settings
    device: Device
    folder: Callable[[], RunFolder] | None = None  # a script's is known only once it runs
    inherits_imports: bool = False  # whether ranks may be forked
    advice: str | None = None  # for a lack of memory, if the settings alone cannot give it
    backs_off: bool = False

    def log_of(self, rank: int) -> Path | None:
        return self.folder().log(rank) if self.folder else None

    @property
    def for_a_lack_of_memory(self) -> str:
        return self.advice or leaner_flags(self.settings, self.device)
