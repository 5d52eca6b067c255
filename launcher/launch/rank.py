"""The life of a rank's process, under our launcher or another."""

import multiprocessing
import os
import pickle
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn

import psutil

from launcher import terminal
from launcher.diagnostics import Diagnostic
from launcher.launch.failures import from_exception
from launcher.launch.work import Work
from launcher.process import follow, usable_cores
from launcher.runs.failure import Failure, leave_report
from launcher.signals import STOP_SIGNALS
from launcher.streams import flush_streams, outliving_the_screen

_SECONDS_FOR_RANK_0_TO_SPEAK = 20


def run_own_rank(
    work: Work, variables: dict[str, str], launcher: int, report: Path, warnings: list[Diagnostic]
) -> None:
    """The entry of a process that our launcher starts. `warnings` are those that it has shown."""
    terminal.unrecorded_warnings[:] = warnings
    os.setsid()  # Ctrl-C reaches the launcher alone, which passes it on once
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    os.environ.update(variables)
    multiprocessing.set_start_method(None, force=True)  # ours is not the script's
    follow(launcher, lambda: os.killpg(0, signal.SIGKILL))
    _share_cores(work)
    try:
        with outliving_the_screen():  # a spawned rank does not inherit it
            status = work.main()
    except SystemExit:
        raise
    except BaseException as raised:
        rank = int(variables["RANK"])
        failure = from_exception(raised, rank, work)
        try:
            report.write_bytes(pickle.dumps(failure))
        except OSError:  # the disk is full
            report.unlink(missing_ok=True)
            tell(failure)
        _exit_now(failure.status)
    sys.exit(status)


def run_as_anothers_rank(work: Work) -> int:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        follow(os.getppid(), lambda: os._exit(1))
    rank = int(os.environ["RANK"])
    try:
        return work.main()
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException as raised:
        failure = from_exception(raised, rank, work)
        tell_once(failure)
        _exit_now(failure.status)


def tell(failure: Failure) -> None:
    if failure.stack:
        terminal.err.print(failure.stack, end="")
    terminal.report(failure.diagnostics)


def tell_once(failure: Failure) -> None:
    """All ranks raise our refusals together. The first speaks, and its launcher ends the rest.

    A rank that is still there afterwards was alone with its error, and tells it after all.
    """
    if failure.rank is None and os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(_SECONDS_FOR_RANK_0_TO_SPEAK)
    tell(failure)
    leave_report(failure)


def _share_cores(work: Work) -> None:
    import torch

    cores = min(usable_cores(), psutil.cpu_count(logical=False) or usable_cores())
    share = max(cores // work.settings.ranks_per_machine, 1)
    torch.set_num_threads(int(os.environ.setdefault("OMP_NUM_THREADS", str(share))))


def _exit_now(status: int) -> NoReturn:
    """Threads and process groups would wait for ranks that are gone."""
    flush_streams()
    os._exit(status)
