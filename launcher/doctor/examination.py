"""The checks, in their order, and one rank's way through them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from launcher.diagnostics import LauncherError
from launcher.distributed.utils import broadcast_object
from launcher.doctor import machine, memory, numbers, speed, storage
from launcher.doctor.findings import Finding, failed, skipped
from launcher.doctor.patient import Patient
from launcher.runs.failure import Failure


@dataclass(frozen=True)
class Check:
    """All ranks run it together, and the first one's finding counts."""

    run: Callable[[Patient], Finding]
    needs: str | None = None  # a check that must have passed
    spoilt_by: str | None = None  # one that must not have failed


CHECKS = {
    "versions": Check(machine.versions),
    "devices": Check(machine.devices),
    "precision": Check(machine.precision),
    "compiler": Check(machine.compiler),
    "interfaces": Check(machine.interfaces),
    "shared_memory": Check(machine.shared_memory),
    "matrix_speed": Check(speed.matrix_speed),
    "bandwidth": Check(speed.bandwidth),
    "links": Check(speed.links),
    "attention": Check(numbers.attention),
    "packed_kernel": Check(numbers.packed_kernel),
    "sharding": Check(numbers.sharding, spoilt_by="packed_kernel"),
    "gradients": Check(numbers.gradients, needs="sharding"),
    "tuned_path": Check(numbers.tuned_path, needs="gradients"),
    "checkpoint": Check(storage.checkpoint, needs="sharding"),
    "export": Check(storage.export, needs="checkpoint"),
    "memory": Check(memory.memory, needs="sharding", spoilt_by="precision"),
}


def examine(patient: Patient) -> Iterator[tuple[str, Finding]]:
    found: dict[str, Finding] = {}
    for name, check in CHECKS.items():
        found[name] = _prevented(check, found) or broadcast_object(_attempt(check, patient))
        yield name, found[name]


def unfinished(found: Mapping[str, Finding], failure: Failure | None) -> dict[str, Finding]:
    """After the ranks have ended: the check that they failed in, and those they did not reach."""
    left = [name for name in CHECKS if name not in found]
    rest = dict.fromkeys(left, skipped("the ranks ended before it"))
    return rest | dict.fromkeys(left[:1], _failed_with(failure)) if failure else rest


def _prevented(check: Check, found: Mapping[str, Finding]) -> Finding | None:
    if check.needs and found[check.needs].status != "passed":
        return skipped(f"it needs {check.needs} to pass")
    if check.spoilt_by and found[check.spoilt_by].status == "failed":
        return skipped(f"{check.spoilt_by} has failed")
    return None


def _attempt(check: Check, patient: Patient) -> Finding:
    """Ranks raise our refusals together. After any other error they are out of step."""
    survivable = Exception if patient.settings.num_processes == 1 else LauncherError
    try:
        return check.run(patient)
    except survivable as raised:
        failure = Failure.of(raised, 0, 0)
        return _failed_with(failure, **({"stack": failure.stack} if failure.stack else {}))


def _failed_with(failure: Failure, **measured: str) -> Finding:
    errors = [each for each in failure.diagnostics if each.severity == "error"]
    fix = errors[0].hint or "run it again with --debug, and report that output"
    return failed("; ".join(each.message for each in errors), fix, **measured)
