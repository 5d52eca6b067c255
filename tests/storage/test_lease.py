"""The lease on a folder, on a disk and in a bucket."""

import fcntl
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count

import pytest
from processes import until

from benchmarks.s3_server import DROPPED
from launcher.diagnostics import LauncherError
from launcher.runs.checkpoints import BucketCheckpoint
from launcher.runs.folder import RunFolder
from launcher.runs.listing import Run
from launcher.storage import lease
from launcher.storage.bucket import path_of, upload_of, uploading_a_model

TERM = 2.0
PAST_ONE_PART = 50 * 2**20 + 1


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


def test_another_rank_learns_of_a_takeover_before_its_next_write(folder):
    with lease.holding(folder) as held:
        pass
    with lease.sharing(held):
        lease.confirm(folder)
        left_by_another_machine(folder, 2)
        with pytest.raises(LauncherError, match="taken over"):
            lease.confirm(folder)


def test_a_clock_that_is_minutes_ahead_does_not_shorten_the_watch(folder):
    left_by_another_machine(folder, renewed=time.time() - 300)
    began = time.monotonic()
    with lease.holding(folder):
        assert time.monotonic() - began > TERM / 2


def test_a_link_to_nothing_is_refused(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "gone")
    with (
        pytest.raises(LauncherError, match="cannot write"),
        RunFolder(tmp_path / "link/a").locked(),
    ):
        pass


def test_an_upload_outlasts_an_outage_that_is_longer_than_the_lease(bucket, monkeypatch):
    monkeypatch.setattr(lease, "TERM_SECONDS", 0.2)
    folder, ends = path_of(bucket.url()), count(-40)
    with lease.holding(folder), bucket.failing(when=lambda *_: next(ends) < 0):
        time.sleep(0.2)
        (folder / "shard").write_bytes(b"whole")
    assert (folder / "shard").read_bytes() == b"whole"


def _write_a_shard(checkpoint):
    (checkpoint.path / "shard").upload(lambda file: file.write(b"old"))


def _write_a_shard_in_parts(checkpoint):
    (checkpoint.path / "shard").upload(lambda file: file.write(bytes(PAST_ONE_PART)))


@pytest.mark.parametrize(
    ("write", "failing", "late"),
    [
        (_write_a_shard, None, 1),
        (_write_a_shard, 1, 2),
        (_write_a_shard_in_parts, None, 3),  # after the upload's start and its part
        (lambda checkpoint: (checkpoint.path / "shard").upload(lambda file: None), None, 1),
        (lambda checkpoint: checkpoint.commit({}), None, 1),
    ],
    ids=["shard", "retried-shard", "shard-in-parts", "empty-shard", "manifest"],
)
def test_a_request_that_arrives_after_a_takeover_replaces_nothing(
    bucket, monkeypatch, write, failing, late
):
    monkeypatch.setattr(lease, "TERM_SECONDS", TERM)
    folder, changes, written = path_of(bucket.url()), count(1), []

    def take_over_first(method, path):
        if "step-10" not in path or method in ("HEAD", "GET"):
            return False
        if (number := next(changes)) == late:
            written.append(path_of(f"s3:/{path}"))
            holder = bytes(lease.Holder.this_process())
            bucket.files().pipe({str(folder / ".lease-2"): holder, str(written[0]): b"new"})
            until(lambda: held.is_lost)
        return number == failing

    with (
        lease.holding(folder) as held,
        bucket.failing(when=take_over_first),
        pytest.raises(LauncherError, match="taken over"),
    ):
        write(BucketCheckpoint(folder / "step-10"))
    assert written[0].read_bytes() == b"new"


def test_an_upload_replaces_what_an_earlier_start_left(bucket):
    (path := path_of(bucket.url()) / "shard").write_bytes(b"old")
    path.upload(lambda file: file.write(b"new"))
    assert path.read_bytes() == b"new"


def test_an_upload_that_fails_leaves_the_file_that_was_there(bucket):
    (path := path_of(bucket.url()) / "manifest.json").write_bytes(b"whole")
    with (
        bucket.failing(when=lambda method, _: method == "PUT"),
        pytest.raises(LauncherError, match="cannot use"),
    ):
        path.upload(lambda file: file.write(b"new"))
    assert path.read_bytes() == b"whole"


@pytest.mark.parametrize(("size", "last_request"), [(3, "PUT"), (PAST_ONE_PART, "POST")])
def test_an_upload_whose_answer_is_lost_is_not_sent_again(bucket, size, last_request):
    """A second one could not be create-only, and so might replace a successor's file."""
    path, writes, requests = path_of(bucket.url()) / "shard", [], count(size == 3)

    def write(file):
        writes.append(file.write(bytes(size)))
        return "its result"

    def is_the_last(method, _):
        return method == last_request and next(requests) == 1

    before = bucket.faults
    with bucket.failing(when=is_the_last, statuses=[DROPPED]):
        assert path.upload(write) == "its result"
    assert (bucket.faults - before, writes, path.stat().st_size) == (1, [size], size)


def test_an_upload_replaces_anothers_file_that_arrives_just_before_it(bucket):
    path, requests = path_of(bucket.url()) / "shard", count()

    def write_first(method, _):
        if method == "PUT" and not next(requests):
            path.write_bytes(b"old")

    with bucket.failing(when=write_first):
        path.upload(lambda file: file.write(b"new"))
    assert path.read_bytes() == b"new"


@pytest.mark.parametrize("failing", [("PUT", 1), ("POST", 2)], ids=["at-a-part", "at-its-end"])
def test_an_upload_that_the_store_has_forgotten_begins_again(bucket, failing):
    path, seen, before = path_of(bucket.url()) / "shard", Counter(), bucket.faults

    def forget(method, _):
        seen[method] += 1
        return (method, seen[method]) == failing

    with bucket.failing(when=forget, statuses=[404]):
        path.upload(lambda file: file.write(bytes(PAST_ONE_PART)))
    assert (bucket.faults - before, path.stat().st_size) == (1, PAST_ONE_PART)


@pytest.mark.parametrize("size", [0, 3, PAST_ONE_PART])
def test_an_upload_to_a_missing_bucket_is_not_tried_again(bucket, size):
    attempts = count()

    def write(file):
        next(attempts)
        file.write(bytes(size))

    with pytest.raises(LauncherError, match="bucket does not exist"):
        path_of("s3://absent/shard").upload(write)
    assert next(attempts) == 1


MODEL = ("config.json", "fsdp_launcher.json", "model.safetensors")


def save_a_model(folder, content):
    with uploading_a_model(folder) as local:
        for name in MODEL:
            (local / name).write_bytes(content)


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


@pytest.mark.parametrize("late", [1, 2, 3, 4])
def test_a_models_file_that_arrives_after_a_takeover_spoils_no_model(bucket, late):
    run, requests, uploads = RunFolder(path_of(bucket.url())), count(1), []

    def stand_still(method, path):
        """Lets a successor drop this upload and save its own model, before the request lands."""
        if method == "PUT" and ".partial/" in path and next(requests) == late:
            uploads.append(path)
            for each in upload_of(run.model).iterdir():
                each.unlink()
            save_a_model(run.model, b"new")
            held.is_lost = True

    with (
        pytest.raises(LauncherError, match="taken over"),
        lease.holding(run.path) as held,
        bucket.failing(when=stand_still),
    ):
        save_a_model(run.model, b"old")
    assert [f"s3:/{each}" for each in uploads] == list(map(str, upload_of(run.model).iterdir()))
    (run.path / ".lease-1").unlink()
    with run.locked():
        assert contents(run.model) == dict.fromkeys(MODEL, b"new")
    assert not upload_of(run.model).exists()


def test_a_model_that_loses_a_file_on_its_way_replaces_none(bucket):
    save_a_model(model := path_of(bucket.url()) / "model", b"old")

    def delete_late(method, path):
        if method == "PUT" and path.endswith(".partial/config.json"):
            (upload_of(model) / "model.safetensors").unlink()

    with bucket.failing(when=delete_late), pytest.raises(OSError, match="upload"):
        save_a_model(model, b"new")
    assert contents(model) == dict.fromkeys(MODEL, b"old")
