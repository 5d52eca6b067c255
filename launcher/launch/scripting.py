"""Launching a user's script: start or be a rank."""

from functools import partial

from launcher.config.resolve import Request
from launcher.fsdp.hardware import place_request, with_this_machines_gpus
from launcher.fsdp.ranks import leave_ranks
from launcher.launch.machines import meeting
from launcher.launch.rank import Work, run_as_anothers_rank
from launcher.launch.request import ranks_are_running, speaks_for_all
from launcher.launch.start import start_ranks
from launcher.scripts.runner import Script, run_script


def run(script: Script, request: Request) -> int:
    request = with_this_machines_gpus(request)
    placement = place_request(request)
    work = Work(partial(_run_rank, script, request), placement.asked, placement.device)
    if ranks_are_running():
        return run_as_anothers_rank(work)
    with meeting(placement.asked) as point:
        return start_ranks(work, point).status


def _run_rank(script: Script, request: Request) -> int:
    status = run_script(script, request, is_first_rank=speaks_for_all())
    leave_ranks()
    return status
