"""The real wandb, offline, and the real MLflow on a local store."""

import signal
import socket
import time

import psutil
import pytest
from planting import Fault, Send
from processes import Command, launcher, metrics, record, until
from training import assert_sharded

from launcher.train import trackers

pytestmark = pytest.mark.ranks

QUIET = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "DO_NOT_TRACK": "true"}
QUIET |= {"MLFLOW_DISABLE_TELEMETRY": "true"}


def _crash():
    raise ValueError("planted")


def wandb_exits(file):
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, codes = file.read_bytes(), 7, []
    while at + 7 < len(content):  # LevelDB's log: blocks of records, each after 7 bytes
        if (left := 2**15 - at % 2**15) < 7:
            at += left
        size, is_whole = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6] == 1
        if is_whole and (each := Record.FromString(content[at + 7 : at + 7 + size])).HasField(
            "exit"
        ):
            codes.append(each.exit.exit_code)
        at += 7 + size
    return codes


def test_a_run_is_one_run_through_a_crash_and_a_stop(unbroken, tmp_path, monkeypatch):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)
    from mlflow import MlflowClient

    words = [*unbroken[0], "--output_dir", tmp_path, "--report_to", "wandb,mlflow", "--resume"]
    place, seen = tmp_path / "trackers/fsdp-launcher", []
    faults = [Fault(_crash, 3, rank=0), Fault(Send(signal.SIGTERM), 2, rank=0), None]
    for fault, every in zip(faults, (1, 2, 3), strict=True):  # MLflow lets no parameter change
        done = launcher(*words, "--save_steps", every, env=QUIET, before=fault)
        assert "tracker-failed" not in done.output
        client = MlflowClient(f"sqlite:///{place / 'mlflow.db'}")
        (run,) = client.search_runs([client.get_experiment_by_name("fsdp-launcher").experiment_id])
        seen.append((done.status, run.info.status))
    assert_sharded(tmp_path, 2)
    assert seen == [(1, "FAILED"), (143, "KILLED"), (0, "FINISHED")]
    history = {each.step: each.value for each in client.get_metric_history(run.info.run_id, "loss")}
    assert [history[step] for step in range(1, 7)] == pytest.approx(unbroken[1])
    files = sorted(place.glob("wandb/offline-run-*/*.wandb"))
    assert {each.stem for each in files} == {f"run-{record(tmp_path)['tracker_id']}"}
    assert [wandb_exits(each) for each in files] == [[1], [1], [0]]


@pytest.mark.full
def test_a_killed_rank_0_is_a_failure_in_mlflow_too(unbroken, tmp_path, monkeypatch):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)
    from mlflow import MlflowClient

    client = MlflowClient(uri := f"sqlite:///{tmp_path / 'mlflow.db'}")
    words = [*unbroken[0], "--output_dir", tmp_path / "run", "--report_to", "mlflow"]
    command = Command(*words, "--max_steps", 10**5, env=QUIET | {"MLFLOW_TRACKING_URI": uri})
    until(lambda: [each for each in client.search_runs(["1"]) if each.data.metrics])
    min(psutil.Process(command.process.pid).children(), key=lambda rank: rank.pid).kill()
    assert command.wait().status == 1 and client.search_runs(["1"])[0].info.status == "FAILED"


def _waiting_little():
    trackers.SECONDS_TO_FINISH = 0.5


def test_a_tracker_that_does_not_answer_holds_up_nothing(unbroken, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = QUIET | {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        words, began = ["--output_dir", tmp_path, "--report_to", "mlflow"], time.monotonic()
        done = launcher(
            *unbroken[0], *words, env=env | {"NO_PROXY": "127.0.0.1"}, before=_waiting_little
        )
    assert "warning[tracker-failed]" in done.ok().output and time.monotonic() - began < 60
    assert metrics(tmp_path, "loss") == unbroken[1] and (tmp_path / "model").is_dir()
