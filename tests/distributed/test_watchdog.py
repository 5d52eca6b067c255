"""Who is blamed when ranks stand still."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

import launcher
from launcher.distributed.watchdog import Stall, blame
from launcher.launch import agent, rank
from launcher.launch.rank import Work
from launcher.runs.folder import RunFolder

WAITS = Stall("1", 60, "nccl:all_reduce number 7", ["loop.py:1 in step"])
BUSY = Stall("1", 60, None, ["mine.py:3 in read"])
ELSEWHERE = Stall("1", 60, "nccl:all_gather number 7", ["save.py:9 in save"])


@pytest.mark.parametrize(
    ("stalls", "ranks", "words"),
    [
        ([WAITS, WAITS, BUSY, WAITS], [2], "wait for it in nccl:all_reduce number 7"),
        ([WAITS, None, WAITS], [1], "frozen or dead"),
        ([ELSEWHERE, WAITS, WAITS], [0], "stack differs"),
        ([WAITS, WAITS], [], "suspect the network"),
        ([BUSY], [0], "no collective"),
    ],
)
def test_the_one_that_is_waited_for(stalls, ranks, words):
    found = blame({rank: stall for rank, stall in enumerate(stalls) if stall}, len(stalls))
    assert found.ranks == ranks and words in found.reason


HANGS = """
import faulthandler, sys, time
faulthandler.dump_traceback_later(0.01, exit=True, file=open(sys.argv[1], "a"))
time.sleep(60)
"""


def hang(folder):
    """Ends a process as a rank's watchdog does, and returns its status."""
    folder.log(0).parent.mkdir(parents=True, exist_ok=True)
    return subprocess.run([sys.executable, "-I", "-c", HANGS, folder.log(0)]).returncode


def start_in(folder):
    """A start of the ranks, and how it judges an exit status of rank 0."""
    work = Work(lambda: 0, launcher.resolve(num_processes=1), "cpu", folder)
    no_others = SimpleNamespace(exchange=lambda name, mine: [mine])
    watching = agent.HangMonitor(work, "1", {0: os.getpid()}, no_others)

    def judge(status):
        return watching.explain(rank.from_exit(status, 0, work, is_starved=False), [])

    return watching, judge


@pytest.mark.parametrize("status", [1, 7])
def test_an_earlier_starts_hang_is_not_a_later_exits_cause(tmp_path, status):
    folder = RunFolder(tmp_path)
    _, first = start_in(lambda: folder)
    assert first(hang(folder)).code == "rank-hung"
    _, second = start_in(lambda: folder)
    for logged in ("", "step 3\nTimeout (of the user's own)\n"):
        with folder.log(0).open("a") as log:
            log.write(logged)
        assert (second(status).code, second(status).status) == ("rank-failed", status)
    assert second(hang(folder)).code == "rank-hung"


def test_a_hang_is_seen_in_a_log_that_was_started_afresh(tmp_path):
    folder = RunFolder(tmp_path)
    hang(folder), hang(folder)
    _, judge = start_in(lambda: folder)
    folder.clear()
    assert judge(1).code == "rank-failed" and judge(hang(folder)).code == "rank-hung"


def test_a_scripts_earlier_hang_is_known_once_it_names_its_folder(tmp_path, monkeypatch):
    clock, folders = [0.0], [RunFolder(tmp_path / "unknown")]
    monkeypatch.setattr(agent, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    hang(own := RunFolder(tmp_path / "run"))
    watching, judge = start_in(lambda: folders[-1])
    folders.append(own)
    assert judge(1).code == "rank-failed"
    clock[0] += 1
    assert watching.look() is None and judge(1).code == "rank-failed"
    assert judge(hang(own)).code == "rank-hung"
