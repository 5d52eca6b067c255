"""The lease on a folder, on a disk and in a bucket."""

import fcntl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from launcher.diagnostics import LauncherError
from launcher.runs.folder import RunFolder
from launcher.runs.listing import Run
from launcher.storage import lease
from launcher.storage.bucket import path_of

TERM = 2.0


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "TERM_SECONDS", TERM)
    monkeypatch.setattr(lease, "_POLL_SECONDS", 0.02)
    monkeypatch.delattr(fcntl, "flock")
    is_a_disk = request.param == "disk"
    return tmp_path if is_a_disk else path_of(request.getfixturevalue("bucket").url())


def left_by_another_machine(folder, number=1, **changes):
    holder = replace(lease.Holder.this_process(), host="node-b", pid_space="node-b", **changes)
    (folder / f".lease-{number}").write_bytes(bytes(holder))


def test_of_two_that_race_one_wins(folder):
    def try_to_hold(start, decided):
        start.wait()
        try:
            with lease.holding(folder):
                decided.wait(10)
                return "won"
        except lease.Taken:
            decided.wait(10)
            return "lost"

    with ThreadPoolExecutor(2) as pool:
        for _ in range(50):
            barriers = threading.Barrier(2), threading.Barrier(2)
            rivals = [pool.submit(try_to_hold, *barriers) for _ in range(2)]
            assert sorted(each.result() for each in rivals) == ["lost", "won"]
    assert len(list(folder.glob(".lease-*"))) == 1


def test_a_run_on_another_machine_is_running_until_its_lease_runs_out(folder):
    (folder / "run.json").write_bytes(b'{"format_version": 2, "status": "running"}')
    left_by_another_machine(folder)
    began, told = time.monotonic(), []
    assert Run(folder).status == "running"
    with lease.holding(folder, told.append):
        assert TERM - 0.1 < time.monotonic() - began < 2 * TERM
    assert "node-b" in told[0] and Run(folder).status == "killed"


def test_a_dead_process_of_this_machine_is_not_waited_for(folder):
    holder = replace(lease.Holder.this_process(), pid=2**22 + 1, term=600)
    (folder / ".lease-1").write_bytes(bytes(holder))
    assert not lease.is_held(folder)
    with lease.holding(folder, waiting=pytest.fail):
        assert lease.is_held(folder)


def test_a_holder_whose_clock_is_an_hour_behind_keeps_its_lease(folder):
    left_by_another_machine(folder, renewed=time.time() - 3600, term=20)
    threading.Timer(
        0.5, lambda: left_by_another_machine(folder, renewed=time.time() - 3599)
    ).start()
    with pytest.raises(lease.Taken, match="node-b"), lease.holding(folder):
        pass


def test_a_holder_that_stood_still_writes_nothing_after_a_takeover(folder, monkeypatch):
    monkeypatch.setattr(lease, "_RENEWALS_A_TERM", 0.001)  # its thread does not get to run
    run = RunFolder(folder)
    with pytest.raises(LauncherError, match="taken over"), run.locked():
        left_by_another_machine(folder, 2, is_released=True)
        time.sleep(TERM / 2)
        for write in (lambda: run.storage.at(1).commit({}), run.update_record, run.clear):
            with pytest.raises(LauncherError, match="taken over"):
                write()
        run.keep_history(0, of=run)
    assert [each.name for each in sorted(folder.iterdir())] == [".lease-1", ".lease-2"]
