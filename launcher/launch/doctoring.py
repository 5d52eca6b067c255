"""Launching the doctor: write its specimen once a machine, then start or be a rank."""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from rich.console import Console

from launcher import terminal
from launcher.config.resolve import Request
from launcher.diagnostics import LauncherError
from launcher.distributed.device import Placement, place_request, with_this_machines_gpus
from launcher.distributed.utils import broadcast_object, destroy_distributed, init_distributed
from launcher.doctor.examination import examine, unfinished
from launcher.doctor.findings import Finding
from launcher.doctor.memory import plan_the_peaks
from launcher.doctor.patient import Patient
from launcher.doctor.specimen import Specimen, for_the_specimen
from launcher.launch.agent import Outcome, start_ranks
from launcher.launch.rank import Work, run_as_anothers_rank
from launcher.launch.rendezvous import rendezvous
from launcher.launch.request import is_main_process, ranks_are_running
from launcher.parallel.verify import check_ranks_agree
from launcher.quiet import quiet_libraries


@dataclass(frozen=True)
class Report:
    placement: Placement
    findings: dict[str, Finding]
    status: int


def doctor(request: Request, output_dir: Path | None, *, shows_findings: bool) -> Report:
    asked = place_request(with_this_machines_gpus(request))
    settings, remarks = for_the_specimen(asked.asked)
    placement, shows = replace(asked, asked=settings), shows_findings and is_main_process()
    if is_main_process():
        terminal.report([*settings.diagnostics, *remarks])
    torch.set_num_threads(1)  # a fork of a process with OpenMP threads hangs
    with _scratch(output_dir or (Path() if settings.num_machines > 1 else None)) as folder:
        outcome = _run_ranks(placement, folder, shows)
        notes = folder / "findings"
        found = pickle.loads(notes.read_bytes()) if notes.exists() else {}
    rest = unfinished(found, outcome.failure)
    for name in rest if shows else ():
        terminal.out.print(rest[name].render(name))
    has_failed = any(each.status == "failed" for each in found.values())
    return Report(asked, found | rest, outcome.status or int(has_failed))


def _run_ranks(placement: Placement, folder: Path, shows: bool) -> Outcome:
    settings = placement.asked

    def work() -> Work:
        with quiet_libraries(debug=settings.debug, progress=False):
            specimen = Specimen.write(folder, placement)
            planned = plan_the_peaks(specimen) if is_main_process() else []
        main = partial(_examine_here, Patient(specimen, folder, planned), shows)
        return Work(main, settings, placement.device, inherits_imports=True)

    if ranks_are_running():
        return Outcome(run_as_anothers_rank(work()))
    with rendezvous(settings) as point:
        return start_ranks(work(), point)


def _examine_here(patient: Patient, shows: bool) -> int:
    placement, notes, found = patient.specimen.run.placement, patient.folder / "findings", {}
    takes_notes = os.environ["LOCAL_RANK"] == "0"
    with _only_findings_on_screen(placement.asked.debug) as show:
        init_distributed(placement.settings, placement.device)
        check_ranks_agree(placement.asked)
        folder, planned = broadcast_object((patient.folder, patient.planned_peaks))
        for name, finding in examine(Patient(patient.specimen, folder, planned)):
            found[name] = finding
            if takes_notes:
                notes.write_bytes(pickle.dumps(found))
            if takes_notes and shows:
                show(finding.render(name))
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
        message = f"cannot write to {parent or tempfile.gettempdir()}: {failure.strerror}"
        raise LauncherError.of("bad-folder", message, hint="choose another --output_dir") from None
    with folder as path:
        yield Path(path).absolute()


@contextmanager
def _only_findings_on_screen(debug: bool) -> Iterator[Callable[[object], None]]:
    """NCCL writes to stdout, which may be taking JSON."""
    with os.fdopen(os.dup(1), "w") as screen, quiet_libraries(debug=debug, progress=False):
        os.dup2(2, 1)
        terminal.err.quiet = not debug
        try:
            yield Console(file=screen, soft_wrap=True).print
        finally:
            terminal.err.quiet = False
            sys.stdout.flush()
            os.dup2(screen.fileno(), 1)
