"""Two machines in network namespaces, each with its own host name and Debian's hosts file."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import psutil
import pytest
import tiny
from namespaces import ADDRESSES, NAMES, two_machines
from planting import Fault, Only, Send
from processes import ROOT, Command, launcher, metrics, record, until
from pytest import approx
from safetensors.torch import load_file, save_file
from scripting import Forked
from selection import sampled
from training import assert_sharded

from launcher import libraries
from launcher.runs.listing import Run

pytestmark = pytest.mark.ranks

ENDLESS = ("--max_steps", 100_000)


class Cluster:
    """One rank on each machine, so that the model is sharded across the wire."""

    def __init__(self, machines, words):
        self.machines, self.words, self.started = machines, words, []

    def start(self, *flags, host=ADDRESSES[0], env=({}, {}), **second):
        words = [*self.words, "--num_machines", 2, "--num_processes", 2, "--main_process_ip", host]
        machines = [self.machines[0], replace(self.machines[1], **second)]
        self.started = [
            Command(*words, *flags, "--machine_rank", each.number, before=each, env=variables)
            for each, variables in zip(machines, env, strict=True)
        ]
        return self.started

    def run(self, *flags, **options):
        return [command.wait() for command in self.start(*flags, **options)]


@pytest.fixture
def cluster(unbroken, tmp_path):
    with ExitStack() as stack:
        try:
            machines = stack.enter_context(two_machines(tmp_path))
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("network namespaces cannot be made here")
        made = Cluster(machines, [*unbroken[0], "--output_dir", tmp_path / "run"])
        yield made
        for command in made.started:
            command.wait(seconds=0)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def is_training(run):
    until(lambda: len(metrics(run)) > 1)
    assert_sharded(run, 2)


def ending(done):
    assert "Traceback" not in done.output and "frame #" not in done.output, done.output
    assert done.output.count("error[") == 1, done.output
    return done.output[done.output.index("error[") :]


@pytest.mark.parametrize(
    ("host", "backend"), sampled([(ADDRESSES[0], "static"), (NAMES[0], "c10d")], (NAMES[0], "c10d"))
)
def test_it_trains_as_one_machine_does(cluster, unbroken, dropout_model, run, host, backend):
    copy = shutil.copytree(dropout_model, run.with_name("copy"))
    for done in cluster.run("--rdzv_backend", backend, host=host, own_files={dropout_model: copy}):
        done.ok()
    assert_sharded(run, 2)
    assert metrics(run, "loss") == approx(unbroken[1], abs=1e-6)


@pytest.mark.full
def test_ranks_that_another_launcher_started_find_the_interface_too(cluster, unbroken, run):
    shared = {"MASTER_ADDR": NAMES[0], "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
    shared |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "OMP_NUM_THREADS": "1"}
    env = [shared | {"RANK": number, "GROUP_RANK": number} for number in "01"]
    for done in cluster.run(host=NAMES[0], env=env):
        done.ok()
    assert_sharded(run, 2)
    assert metrics(run, "loss") == approx(unbroken[1], abs=1e-6)


@pytest.mark.full
def test_the_doctor_sees_the_interface_and_its_mtu(cluster, run):
    cluster.words = ["doctor", "--use_fsdp", "--device", "cpu", "--json", "--output_dir", run]
    cluster.machines[1].ip("link set wire mtu 1510")
    for machine in cluster.machines:  # both share busy cores, which the doctor would report too
        machine.then = Only("interfaces")
    first, _ = cluster.run()
    (check,) = json.loads(first.output[first.output.index("{") :])["checks"]
    assert (first.status, check["status"]) == (1, "failed")
    assert check["detail"] == "node-a uses wire (MTU 1500); node-b uses wire (MTU 1510)"


def test_the_users_interface_is_kept_or_refused(cluster):
    for done in cluster.run(env=({}, {"GLOO_SOCKET_IFNAME": "ib7"})):
        assert done.status and "names ib7, and node-b has no such interface" in ending(done)


def _another_torch():
    real = libraries.version
    libraries.version = lambda name: "2.12.0" if name == "torch" else real(name)


@pytest.mark.parametrize(
    ("what", "words"),
    sampled(
        [
            ("data", "the data's tokens"),
            ("weights", "the weights in model.safetensors"),
            ("tokenizer", "the tokenizer"),
            ("config", "the config's rms_norm_eps: 0.1, not 1e-06"),
            ("library", "the version of torch: 2.12.0"),
        ],
        ("data", "the data's tokens"),
    ),
)
def test_another_thing_at_the_same_path_is_refused(cluster, dropout_model, pairs, run, what, words):
    model = shutil.copytree(dropout_model, run.with_name("copy"))
    (data := run.with_name("pairs.jsonl")).write_text(pairs.read_text())
    if what == "data":
        data.write_text(pairs.read_text().replace("?", "!", 1))
    elif what == "weights":
        weights = load_file(model / "model.safetensors")
        weights["model.norm.weight"][-1] += 1e-3
        save_file(weights, model / "model.safetensors", {"format": "pt"})
    elif what == "tokenizer":
        tiny.tokenizer(more_special=["<unused>"]).save_pretrained(model)
    elif what == "config":
        config = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    own = {dropout_model: model, pairs: data}
    for done in cluster.run(own_files=own, then=_another_torch if what == "library" else None):
        assert done.status == 2 and "machine 1 (node-b) differs" in ending(done)
        assert f"\n  {words}" in done.output and "verified" not in done.output
    assert not run.exists()


@pytest.mark.parametrize("number", sampled([0, signal.SIGTERM], 0))
def test_machine_0_drops_off_the_network(cluster, run, number):
    first, second = cluster.start(*ENDLESS, "--join_timeout", 10)
    is_training(run)
    cluster.machines[0].ip("link set wire down")
    os.kill(second.process.pid, number)
    done = second.wait(seconds=30)
    assert done.status == 1 and "machine 0 (node-a) has not answered" in ending(done)
    assert "warning[machine-silent]" in done.output
    assert "machine 1 (node-b) has not answered" in ending(first.wait(seconds=20))


@pytest.mark.full
def test_a_stop_outlasts_a_short_silence(cluster, run):
    first, second = cluster.start(*ENDLESS)
    is_training(run)
    cluster.machines[0].ip("link set wire down")
    os.kill(first.process.pid, signal.SIGUSR1)
    time.sleep(4)
    cluster.machines[0].ip("link set wire up")
    assert [each.wait().status for each in (first, second)] == [128 + signal.SIGUSR1] * 2
    assert any(run.glob("checkpoints/step-*"))


@pytest.mark.parametrize("with_its_rank", sampled([True, False], False))
def test_machine_1_is_killed(cluster, run, with_its_rank):
    first, second = cluster.start(*ENDLESS, "--max_restarts", 1)
    is_training(run)
    victim = psutil.Process(second.process.pid)
    for process in [*(victim.children() if with_its_rank else ()), victim]:
        process.kill()
    done = first.wait(seconds=10)
    assert done.status == 1 and "machine 1 (node-b) went away" in ending(done)
    assert (record(run)["failure_code"], record(run)["failure_machine"]) == ("machine-lost", 1)


@pytest.mark.full
def test_a_script_is_compared_between_machines_and_names_a_lost_one(cluster, model, run):
    script = [
        ROOT / "tests/support/scripts/plain.py",
        "--model",
        model,
        "--output_dir",
        run,
        *ENDLESS,
    ]
    ours = ["run", "--use_fsdp", "--device", "cpu", "--num_machines", 2, "--num_processes", 2]

    def start(*second):
        cluster.started = [
            Command(
                *(*ours, *own, "--main_process_ip", ADDRESSES[0], "--machine_rank", machine.number),
                *(*script, "--logging_steps", 1),
                before=replace(machine, then=Forked()),
            )
            for machine, own in zip(cluster.machines, [(), second], strict=True)
        ]
        return cluster.started

    for done in [each.wait() for each in start("--fsdp_sharding_strategy", "SHARD_GRAD_OP")]:
        assert done.status == 2 and "fsdp_sharding_strategy" in ending(done)
    first, second = start()
    is_training(run)
    second.process.kill()
    done = first.wait(seconds=15)
    assert done.status == 1 and "machine 1 (node-b) went away" in ending(done)
    assert record(run)["failure_code"] == "machine-lost"


def _raise():
    raise ValueError("a planted fault")


@pytest.mark.full
def test_a_failure_on_machine_1_restarts_both(cluster, unbroken, run):
    for done in cluster.run("--max_restarts", 1, "--save_steps", 1, then=Fault(_raise)):
        assert "rank 1 failed: ValueError: a planted fault" in ending(done.ok())
    assert_sharded(run, 2)
    assert metrics(run, "loss") == approx(unbroken[1], abs=1e-6)


@pytest.mark.full
def test_a_frozen_rank_is_named_and_so_is_the_holder_of_the_lease(cluster, unbroken, run):
    first, second = cluster.start(*ENDLESS)
    is_training(run)
    (frozen,) = psutil.Process(first.process.pid).children()
    frozen.suspend()
    until(lambda: "rank 0 on machine 0 made no progress" in first.output, seconds=30)
    second_job = Command(*unbroken[0], "--output_dir", run, "--resume", *ENDLESS)
    until(lambda: f"waiting: the lease of process {frozen.pid} on node-a" in second_job.output)
    second_job.wait(seconds=0)
    first.process.kill()
    assert "machine 0 (node-a) went away" in ending(second.wait(seconds=10))
    until(lambda: not frozen.is_running() or frozen.status() == "zombie", seconds=5)


def _hold_the_interpreter():
    sum(range(10**13))


@pytest.mark.full
def test_a_rank_that_is_stuck_in_c_is_shown_with_its_stack(cluster, run):
    _, second = cluster.start(then=Fault(_hold_the_interpreter))
    is_training(run)
    until(lambda: "in _hold_the_interpreter" in second.output, seconds=30)
    assert "warning[rank-stalled]: rank 1 on machine 1" in second.output
    psutil.Process(second.process.pid).children()[0].kill()


def test_machines_that_share_only_a_bucket_resume_with_empty_disks(
    cluster, bucket, model, tmp_path
):
    url, server = bucket.url(), cluster.machines[0].within(lambda: bucket.listen(ADDRESSES[0]))
    words = [*cluster.words[:-2], "--model", model, "--global_batch_size", 4, "--max_steps", 12]
    launcher(*words, "--output_dir", tmp_path / "whole").ok()
    words += ["--output_dir", url, "--resume", "--save_steps", 4]

    def start(ranks_each, fault=None):
        """As Kubeflow starts its pods, which have empty disks of their own."""
        pods = server | {"PET_NNODES": "2", "PET_NPROC_PER_NODE": str(ranks_each)}
        pods |= {"PET_MASTER_ADDR": ADDRESSES[0], "XDG_CACHE_HOME": str(tmp_path / "disk")}
        pods |= {"HF_HOME": str(tmp_path / "disk"), "OMP_NUM_THREADS": "1"}
        (tmp_path / "disk").mkdir(exist_ok=True)
        cluster.started = []
        for machine in cluster.machines:
            disk = {tmp_path / "disk": tempfile.mkdtemp(dir=tmp_path)}
            before = replace(machine, own_files=disk, then=fault)
            env = pods | {"PET_NODE_RANK": str(machine.number)}
            cache = ["--cache_dir", tmp_path / "disk"]
            cluster.started.append(Command(*words, *cache, env=env, before=before))
        return [each.wait() for each in cluster.started]

    killed = start(1, Fault(Send(signal.SIGKILL), step=10, rank=0))
    assert [each.status for each in killed] == [-signal.SIGKILL, 1]
    assert "continuing from s3://" in start(2)[0].ok().output
    assert Run(url).record["observed"]["parameter_share"] == approx(1 / 4, abs=0.03)
    expected = metrics(tmp_path / "whole", "loss")
    assert [row["loss"] for row in Run(url).metrics] == approx(expected, abs=1e-5)


@pytest.mark.full
def test_a_hung_rank_is_named_though_no_disk_is_shared(cluster, bucket, tmp_path):
    server = cluster.machines[0].within(lambda: bucket.listen(ADDRESSES[0]))
    env = [server | {"XDG_CACHE_HOME": str(tmp_path / name)} for name in NAMES]
    flags = ["--output_dir", bucket.url(), "--hang_timeout", 8]
    cluster.words = cluster.words[:-2]
    first, _ = cluster.run(*flags, env=env, then=Fault(partial(time.sleep, 600)))
    assert "rank 1 on machine 1 hung" in first.output and "the others wait for it" in first.output
