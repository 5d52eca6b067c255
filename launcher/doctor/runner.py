"""The checks in their order, and running them on the ranks."""

import os
import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from launcher import terminal
from launcher.config.resolve import Request
from launcher.config.settings import WRAP_CLASSES, WRAP_THRESHOLD, Settings
from launcher.diagnostics import Diagnostic, LauncherError, note
from launcher.distributed.device import Placement, place_request, with_this_machines_gpus
from launcher.distributed.utils import broadcast_object, destroy_distributed, init_distributed
from launcher.doctor import machine, training
from launcher.doctor.context import CheckContext, CheckResult, failed, prepare_tiny_run, skipped
from launcher.launch.agent import Outcome, start_ranks
from launcher.launch.rank import Work, run_as_anothers_rank
from launcher.launch.rendezvous import rendezvous
from launcher.launch.request import is_main_process, ranks_are_running
from launcher.parallel.verify import check_ranks_agree
from launcher.runs.failure import Failure
from launcher.runs.files import cannot_write_to
from launcher.terminal import quiet_libraries

# The user's values of these describe their model, and not ours.
_STAND_INS = {WRAP_CLASSES: (), WRAP_THRESHOLD: 30_000, "fsdp_ignored_modules": None}
_HANG_TIMEOUT = 300.0


@dataclass(frozen=True)
class Check:
    """A check that all ranks run together, and of which rank 0's result counts."""

    run: Callable[[CheckContext], CheckResult]
    needs: str | None = None  # a check that must have passed
    spoilt_by: str | None = None  # one that must not have failed


CHECKS = {
    "versions": Check(machine.versions),
    "devices": Check(machine.devices),
    "precision": Check(machine.precision),
    "compiler": Check(machine.compiler),
    "interfaces": Check(machine.interfaces),
    "shared_memory": Check(machine.shared_memory),
    "matrix_speed": Check(machine.matrix_speed),
    "bandwidth": Check(machine.bandwidth),
    "links": Check(machine.links),
    "attention": Check(training.attention),
    "packed_kernel": Check(training.packed_kernel),
    "sharding": Check(training.sharding, spoilt_by="packed_kernel"),
    "gradients": Check(training.gradients, needs="sharding"),
    "tuned_path": Check(training.tuned_path, needs="gradients"),
    "checkpoint": Check(training.checkpoint, needs="sharding"),
    "export": Check(training.export, needs="checkpoint"),
    "memory": Check(training.memory, needs="sharding", spoilt_by="precision"),
}


def run_checks(context: CheckContext) -> Iterator[tuple[str, CheckResult]]:
    found: dict[str, CheckResult] = {}
    for name, check in CHECKS.items():
        found[name] = _prevented(check, found) or broadcast_object(_attempt(check, context))
        yield name, found[name]


def unfinished(found: Mapping[str, CheckResult], failure: Failure | None) -> dict[str, CheckResult]:
    """Returns results for the check in which the ranks ended, and those they did not reach."""
    left = [name for name in CHECKS if name not in found]
    rest = dict.fromkeys(left, skipped("the ranks ended before it"))
    return rest | dict.fromkeys(left[:1], _failed_with(failure)) if failure else rest


def _prevented(check: Check, found: Mapping[str, CheckResult]) -> CheckResult | None:
    if check.needs and found[check.needs].status != "passed":
        return skipped(f"it needs {check.needs} to pass")
    if check.spoilt_by and found[check.spoilt_by].status == "failed":
        return skipped(f"{check.spoilt_by} has failed")
    return None


def _attempt(check: Check, context: CheckContext) -> CheckResult:
    """Runs a check, and turns a refusal into its failure. Other errors put ranks out of step."""
    survivable = Exception if context.settings.num_processes == 1 else LauncherError
    try:
        return check.run(context)
    except survivable as raised:
        failure = Failure.of(raised, 0, 0)
        return _failed_with(failure, **({"stack": failure.stack} if failure.stack else {}))


def _failed_with(failure: Failure, **measured: str) -> CheckResult:
    errors = [each for each in failure.diagnostics if each.severity == "error"]
    fix = errors[0].hint or "run it again with --debug, and report that output"
    return failed("; ".join(each.message for each in errors), fix, **measured)


@dataclass(frozen=True)
class Report:
    placement: Placement
    findings: dict[str, CheckResult]
    status: int


def doctor(request: Request, output_dir: Path | None, *, shows_findings: bool) -> Report:
    asked = place_request(with_this_machines_gpus(request))
    settings, remarks = _for_the_tiny_job(asked.requested)
    placement, shows = replace(asked, requested=settings), shows_findings and is_main_process()
    if is_main_process():
        terminal.report([*settings.diagnostics, *remarks])
    torch.set_num_threads(1)  # a fork of a process with OpenMP threads hangs
    with _scratch(output_dir or (Path() if settings.num_machines > 1 else None)) as folder:
        outcome = _run_ranks(placement, folder, shows)
        notes = folder / "findings"
        found = pickle.loads(notes.read_bytes()) if notes.exists() else {}
    rest = unfinished(found, outcome.failure)
    if shows:
        for name, result in rest.items():
            terminal.out.print(result.render(name))
    has_failed = any(each.status == "failed" for each in found.values())
    return Report(asked, found | rest, outcome.status or int(has_failed))


def _for_the_tiny_job(asked: Settings) -> tuple[Settings, list[Diagnostic]]:
    """Returns the settings that suit the doctor's model, with a note for each one left out."""
    changes: dict[str, Any] = _STAND_INS | {"max_restarts": 0}
    remarks = [
        note("not-examined", f"{key} is left out: the doctor trains its own model, once")
        for key, value in changes.items()
        if asked.given(key) and getattr(asked, key) not in (value, (), None)
    ]
    if not asked.given("hang_timeout"):
        changes["hang_timeout"] = _HANG_TIMEOUT
    return replace(asked, **changes), remarks


def _run_ranks(placement: Placement, folder: Path, shows: bool) -> Outcome:
    settings = placement.requested

    def work() -> Work:
        with quiet_libraries(debug=settings.debug, progress=False):
            run = prepare_tiny_run(folder, placement)
            planned = training.plan_the_peaks(run) if is_main_process() else []
        main = partial(_run_checks_on_this_rank, CheckContext(run, folder, planned), shows)
        return Work(main, settings, placement.device, inherits_imports=True)

    if ranks_are_running():
        return Outcome(run_as_anothers_rank(work()))
    with rendezvous(settings) as point:
        return start_ranks(work(), point)


def _run_checks_on_this_rank(context: CheckContext, shows: bool) -> int:
    placement, notes, found = context.run.placement, context.folder / "findings", {}
    takes_notes = os.environ["LOCAL_RANK"] == "0"
    with _only_findings_on_screen(placement.requested.debug):
        init_distributed(placement.settings, placement.device)
        check_ranks_agree(placement.requested)
        folder, planned = broadcast_object((context.folder, context.planned_peaks))
        for name, finding in run_checks(CheckContext(context.run, folder, planned)):
            found[name] = finding
            if takes_notes:
                notes.write_bytes(pickle.dumps(found))
            if takes_notes and shows:
                terminal.out.print(finding.render(name))
    destroy_distributed()
    return 0


@contextmanager
def _scratch(parent: Path | None) -> Iterator[Path]:
    try:
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(
            prefix="doctor-", dir=parent, ignore_cleanup_errors=True
        )
    except OSError as failure:
        raise cannot_write_to(parent or Path(tempfile.gettempdir()), failure) from None
    with folder as path:
        yield Path(path).absolute()


@contextmanager
def _only_findings_on_screen(debug: bool) -> Iterator[None]:
    """Keeps libraries off stdout, which may be taking JSON, and to which NCCL writes."""
    terminal.err.quiet = not debug
    try:
        with (
            terminal.redirect_output(None, keep_stderr=True),
            quiet_libraries(debug=debug, progress=False),
        ):
            yield
    finally:
        terminal.err.quiet = False
