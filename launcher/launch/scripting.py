"""Launching a user's script: start or be a rank."""

import tempfile
from functools import partial
from pathlib import Path

from launcher.config.resolve import Request
from launcher.distributed.device import place_request, with_this_machines_gpus
from launcher.distributed.utils import destroy_distributed
from launcher.launch.machines import meeting
from launcher.launch.rank import run_as_anothers_rank
from launcher.launch.request import ranks_are_running, speaks_for_all
from launcher.launch.start import start_ranks
from launcher.launch.work import Work
from launcher.runs.folder import RunFolder
from launcher.scripts.runner import Script, run_script


def run(script: Script, request: Request) -> int:
    request = with_this_machines_gpus(request)
    placement = place_request(request)
    with tempfile.TemporaryDirectory() as scratch:
        pointer = Path(scratch, "run")  # only the script knows its output_dir
        main = partial(_run_rank, script, request, pointer)
        work = Work(main, placement.asked, placement.device, partial(_folder, pointer))
        if ranks_are_running():
            return run_as_anothers_rank(work)
        with meeting(placement.asked) as point:
            return start_ranks(work, point).status


def _folder(pointer: Path) -> RunFolder:
    return RunFolder(Path(pointer.read_text(encoding="utf-8")) if pointer.exists() else pointer)


def _run_rank(script: Script, request: Request, pointer: Path) -> int:
    status = run_script(script, request, pointer, is_first_rank=speaks_for_all())
    destroy_distributed()
    return status
