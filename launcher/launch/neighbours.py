"""What one machine's launcher knows of the others while the ranks run."""

from dataclasses import replace

from launcher import terminal
from launcher.diagnostics import error, warning
from launcher.launch.machines import MeetingPoint
from launcher.runs.failure import Failure

SECONDS_TO_SUSPECT = 3.0  # of silence: enough to explain a failure, though not to cause one
_SECONDS_TO_WARN = 8.0


class Neighbours:
    """For one start of the ranks."""

    def __init__(self, point: MeetingPoint, attempt: int) -> None:
        self._point, self._line, self._prefix = point, point.line, f"attempt/{attempt}"
        self._warned_of: set[int] = set()

    def share(self, name: str, value: str) -> str:
        """Machine 0's."""
        if self._point.machine == 0:
            self._line.set(f"{self._prefix}/{name}", value)
        return self._line.get(f"{self._prefix}/{name}")

    def tell(self, failure: Failure) -> None:
        self._line.set(f"{self._prefix}/failure", failure.to_json())

    def failure(self, patience: float | None = None) -> Failure | None:
        """That of another machine, or its loss."""
        losses = self._losses(patience)  # first: a machine tells its failure, and then goes
        if told := self._line.peek(f"{self._prefix}/failure"):
            return replace(Failure.from_json(told), time=1)
        for machine, cause in losses.items():
            hint = "see its own output; once it is back, --resume continues"
            return Failure(1, (error("machine-lost", cause, hint=hint),), machine=machine, time=1)
        return None

    def warn_of_silence(self) -> None:
        silent = self._losses(_SECONDS_TO_WARN)
        for machine in silent.keys() - self._warned_of:
            hint = f"the job ends after {self._line.patience:g} s of it"
            terminal.report([warning("machine-silent", silent[machine], hint=hint)])
        self._warned_of = set(silent)

    def finish(self) -> bool:
        """Says that our ranks have ended well. Returns whether there is no more to wait for."""
        if not self._is_done(self._point.machine):
            self._line.set(f"{self._prefix}/done/{self._point.machine}", True)
        has_no_relay = 0 in self._line.losses() and not self.failure()
        return has_no_relay or all(map(self._is_done, range(self._point.machines)))

    def _losses(self, patience: float | None) -> dict[int, str]:
        losses = self._line.losses(patience).items()
        return {machine: cause for machine, cause in losses if not self._is_done(machine)}

    def _is_done(self, machine: int) -> bool:
        return bool(self._line.peek(f"{self._prefix}/done/{machine}"))
