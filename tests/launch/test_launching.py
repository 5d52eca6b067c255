"""The three ways in, signals, failures and several machines, with real processes."""

import json
import os
import signal
import socket
import time
from functools import partial

import psutil
import pytest
import torch
from planting import Fault, Send
from processes import (
    ROOT,
    Command,
    accelerate_launch,
    free_port,
    launcher,
    metrics,
    python,
    record,
    torchrun,
    until,
)
from pytest import approx
from selection import sampled
from torch.distributed.checkpoint import FileSystemWriter
from training import plain_training

from launcher.checkpoint import stateful
from launcher.checkpoint.manager import CheckpointManager
from launcher.config.profile import shipped_profiles
from launcher.session import RunSession

pytestmark = pytest.mark.ranks
full = pytest.mark.full

PROFILES = ROOT / "accelerate_configs"


@pytest.fixture
def job(model, pairs, tmp_path):
    return [
        "train",
        pairs,
        "--model",
        model,
        "--output_dir",
        tmp_path / "run",
        "--lr",
        3e-3,
        "--device",
        "cpu",
    ]


def assert_ran(run, strategy, version, share):
    observed = record(run)["observed"]
    assert observed["parameter_share"] == approx(share, abs=0.02)
    assert (observed["fsdp_sharding_strategy"], observed["fsdp_version"]) == (strategy, version)


@pytest.mark.parametrize("name", sampled(shipped_profiles(), "full_shard"))
def test_every_shipped_profile_runs_and_the_loss_falls(job, tmp_path, name):
    output = launcher(*job, "--profile", name, "--epochs", 2, "--batch-size", 2).ok().output
    strategy = name.upper() if "shard" in name else "FULL_SHARD"
    assert_ran(
        tmp_path / "run",
        strategy,
        1 if name in ("fsdp1", "no_shard") else 2,
        {"no_shard": 1, "tensor_parallel": 0.34}.get(name, 0.5),
    )
    losses = metrics(tmp_path / "run", "loss")
    assert losses[-1] < losses[0] - 0.3 and record(tmp_path / "run")["status"] == "succeeded"
    assert "verified" in output and len(output.splitlines()) < 20, output


def test_accelerate_launch_with_typed_flags_and_a_stale_shell(job, model, pairs, tmp_path):
    """The flag equals accelerate's default, so its exported variables could not tell."""
    flags = ["--fsdp_sharding_strategy", "FULL_SHARD", "--fsdp_version", 1, "--num_processes", 2]
    flags += ["--mixed_precision", "no", "--gradient_accumulation_steps", 2]
    done = accelerate_launch(
        *(
            "--config_file",
            PROFILES / "shard_grad_op.yaml",
            *flags,
            "-m",
            "launcher",
            *job,
            "--batch_size",
            2,
        ),
        env={"FSDP_OFFLOAD_PARAMS": "true"},
    ).ok()
    assert_ran(tmp_path / "run", "FULL_SHARD", 1, 0.5)
    assert (
        done.output.count("FSDP_OFFLOAD_PARAMS=true is not used")
        == done.output.count("verified")
        == 1
    )
    expected = plain_training(model, pairs, 8, metrics(tmp_path / "run", "learning_rate"))[0]
    assert metrics(tmp_path / "run", "loss") == approx(expected, abs=1e-5)


@full
def test_torchrun_with_a_hybrid(job, tmp_path):
    torchrun(
        4, "-m", "launcher", *job, "--profile", "hybrid_shard", "--fsdp-sharding-strategy", 5
    ).ok()
    assert_ran(tmp_path / "run", "HYBRID_SHARD_ZERO2", 2, 0.5)
    assert record(tmp_path / "run")["observed"]["mesh"] == [2, 2]


@full
def test_under_another_launcher_a_refusal_is_printed_once(job):
    done = torchrun(2, "-m", "launcher", *job, "--num_processes", 3)
    assert (done.status, done.output.count("error[ranks-disagree]")) == (1, 1)


@full
def test_a_fresh_interpreter_and_a_dry_run(job, tmp_path):
    output = python("-m", "launcher", *job, "--profile", "full_shard", "--dry_run").ok().output
    assert "<eos>]]" in output and "3 steps of 8 rows" in output and "FULL_SHARD" in output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", sampled(["finetune", "chat_lora", "pretrain"], "pretrain"))
def test_the_example_recipes(model, text, tmp_path, name):
    chats = tmp_path / "chats.jsonl"
    turns = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
    chats.write_text(f"{json.dumps({'messages': turns})}\n" * 9)
    command = ["pretrain" if name == "pretrain" else "train", chats if "chat" in name else text]
    flags = [
        "--model",
        model,
        "--output_dir",
        tmp_path / "run",
        "--max_steps",
        2,
        "--use_fsdp",
        "--device",
        "cpu",
    ]
    output = launcher(*command, "--recipe", ROOT / f"examples/{name}.yaml", *flags).ok().output
    recipe = record(tmp_path / "run")["recipe"]
    assert (recipe["batch_size"]["source"], recipe["model"]["source"]) == ("recipe", "command line")
    assert ("weights-unused" in output) == (name == "pretrain")


@full
def test_a_real_fsdp1_profile(corpus, job, tmp_path):
    path = corpus / "accelerate/foundation-model-stack__fms-acceleration__accelerate_f70d74.yaml"
    for flags, strategy in [([], "FULL_SHARD"), (["--fsdp_sharding_strategy", 2], "SHARD_GRAD_OP")]:
        launcher(
            *job, "--profile", path, "--num_processes", 2, "--overwrite_output_dir", *flags
        ).ok()
        assert_ran(tmp_path / "run", strategy, 1, 0.5)
        assert record(tmp_path / "run")["observed"]["fsdp_backward_prefetch"] == "BACKWARD_PRE"


def _raise():
    raise ValueError("a planted fault")


def _run_out_of_memory():
    torch.empty(2**60, dtype=torch.uint8)


def _hang():
    time.sleep(600)


def _stop_with_a_slow_save():
    write = CheckpointManager._write
    CheckpointManager._write = lambda *arguments: (time.sleep(2), write(*arguments))
    Fault(Send(signal.SIGTERM))()


def _ignore_the_settings():
    import launcher.parallel.accelerator as module

    build = module.build_plugin
    module.build_plugin = lambda placement: (
        plugin := build(placement),
        setattr(plugin, "reshard_after_forward", True),
    )[0]


@pytest.mark.parametrize(
    ("before", "number"),
    [
        pytest.param(_stop_with_a_slow_save, signal.SIGTERM, marks=full),
        (Fault(Send(signal.SIGINT)), signal.SIGINT),
        pytest.param(Fault(Send(signal.SIGUSR1, to_launcher=False)), signal.SIGUSR1, marks=full),
    ],
    ids=["SIGTERM-and-a-slow-save", "SIGINT", "SIGUSR1-to-one-rank"],
)
def test_a_signal_saves_and_the_resume_is_exact(unbroken, tmp_path, before, number):
    words, losses, _ = unbroken
    stopped = launcher(*words, "--output_dir", tmp_path, before=before)
    assert (stopped.status, record(tmp_path)["status"]) == (128 + number, "stopped"), stopped.output
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-3"]
    launcher(*words, "--output_dir", tmp_path, "--resume").ok()
    assert metrics(tmp_path, "loss") == losses


@pytest.mark.parametrize(
    ("action", "code", "words"),
    [
        (_raise, "rank-failed", "rank 1 failed: ValueError: a planted fault"),
        (Send(signal.SIGKILL, to_launcher=False), "rank-killed", "rank 1 was killed by SIGKILL"),
        pytest.param(
            Send(signal.SIGABRT, to_launcher=False),
            "rank-crashed",
            "rank 1 was killed by SIGABRT",
            marks=full,
        ),
        (_run_out_of_memory, "out-of-memory", "try --gradient_checkpointing true"),
        (_hang, "rank-hung", "rank 1 hung"),
    ],
    ids=["raises", "killed", "crashes", "out-of-memory", "hangs"],
)
def test_a_failing_rank_ends_the_job_with_its_cause(unbroken, tmp_path, action, code, words):
    command = Command(
        *unbroken[0], "--output_dir", tmp_path, "--hang_timeout", 5, before=Fault(action)
    )
    until(lambda: len(metrics(tmp_path)) == 2)
    done = command.wait(seconds=10)
    ending = done.output[done.output.index("error[") :]
    assert len(ending.splitlines()) <= (11 if action is _hang else 3), ending
    assert action is not _hang or "in _hang" in ending
    assert done.status == 1 and words in ending and str(tmp_path / "logs/rank-1.log") in ending, (
        done.output
    )
    assert done.output.count("error[") == 1 and "Traceback" not in done.output
    assert record(tmp_path)["status"] == "failed" and "rank 1" in record(tmp_path)["failure"]
    assert [record(tmp_path)[f"failure_{key}"] for key in ("code", "rank", "machine")] == [
        code,
        1,
        0,
    ]


def _warn_after_training(fails):
    """As torch's C++ does from another thread, when the ranks' store has gone with rank 0."""
    leave = RunSession.__exit__

    def warn_and_leave(*arguments):
        os.write(2, b"recvValue failed\n")
        leave(*arguments)

    RunSession.__exit__ = warn_and_leave
    if fails:
        Fault(_raise)()


@pytest.mark.parametrize("fails", sampled([True, False], True))
def test_libraries_write_to_the_log_until_the_rank_exits(unbroken, tmp_path, fails):
    before = partial(_warn_after_training, fails)
    done = launcher(*unbroken[0], "--output_dir", tmp_path, before=before)
    assert done.status == int(fails) and ("a planted fault" in done.output) == fails
    assert "recvValue" not in done.output
    assert "recvValue" in (tmp_path / "logs/rank-1.log").read_text()


def _write_slowly():
    write = FileSystemWriter.write_data
    FileSystemWriter.write_data = lambda *arguments: (time.sleep(9), write(*arguments))[1]


@full
def test_a_slow_gathered_save_is_no_hang(unbroken, tmp_path):
    flags = ["--hang_timeout", 3, "--fsdp_state_dict_type", "FULL_STATE_DICT"]
    done = launcher(*unbroken[0], *flags, "--output_dir", tmp_path, before=_write_slowly).ok()
    assert (tmp_path / "checkpoints/step-6").exists() and "no progress" not in done.output


def _gather_slowly():
    is_first_holder = stateful.is_first_holder
    stateful.is_first_holder = lambda each: (
        time.sleep(0.45 * (os.environ["RANK"] == "0")),
        is_first_holder(each),
    )[1]


def test_nor_is_a_replica_that_waits_for_a_slow_gather(unbroken, tmp_path):
    flags = ["--hang_timeout", 3, "--fsdp_sharding_strategy", "NO_SHARD", "--save_at_end", "false"]
    done = launcher(*unbroken[0], *flags, "--output_dir", tmp_path, before=_gather_slowly).ok()
    assert "no progress" not in done.output


def test_a_model_that_differs_gives_status_3(job):
    done = launcher(*job, "--profile", "shard_grad_op", before=_ignore_the_settings)
    assert (
        done.status == 3 and done.output.count("error[not-what-runs]: fsdp_sharding_strategy") == 1
    )


def test_max_restarts_resumes(unbroken, tmp_path):
    words, losses, _ = unbroken
    flags = ["--output_dir", tmp_path, "--max_restarts", 1, "--save_steps", 1]
    report = {"LAUNCHER_FAILURE_FILE": str(tmp_path / "failure.json")}
    done = launcher(*words, *flags, env=report, before=Fault(_raise, step=4)).ok()
    assert "continuing from" in done.output and not (tmp_path / "failure.json").exists()
    assert metrics(tmp_path, "loss") == losses


@pytest.mark.parametrize(
    "numbers", [[signal.SIGKILL], [signal.SIGINT] * 2], ids=["SIGKILL", "Ctrl-C-twice"]
)
def test_no_rank_outlives_the_launcher(unbroken, tmp_path, numbers):
    command = Command(*unbroken[0], "--output_dir", tmp_path, before=Fault(_hang))
    until(lambda: len(metrics(tmp_path)) == 2)
    ranks = psutil.Process(command.process.pid).children()
    for number in numbers:
        os.kill(command.process.pid, number)
        time.sleep(0.2)
    assert len(ranks) == 2 and command.wait(seconds=3).status in (-9, 130)
    until(
        lambda: not any(rank.is_running() and rank.status() != "zombie" for rank in ranks),
        seconds=3,
    )


def machines(job, *each_ones_flags, backend="static"):
    shared = [
        "--profile",
        "hybrid_shard",
        "--mixed_precision",
        "no",
        "--batch_size",
        2,
        "--num_machines",
        2,
    ]
    shared += [
        "--main_process_ip",
        "127.0.0.1",
        "--main_process_port",
        free_port(),
        "--rdzv_backend",
        backend,
    ]
    return [
        command.wait() for command in [Command(*job, *shared, *flags) for flags in each_ones_flags]
    ]


@full
@pytest.mark.parametrize("backend", ["static", "c10d"])
def test_two_machines_match_one_process(job, model, pairs, tmp_path, backend):
    for done in machines(job, [], ["--machine_rank", 1] * (backend == "static"), backend=backend):
        done.ok()
    assert_ran(tmp_path / "run", "HYBRID_SHARD", 2, 0.5)
    expected = plain_training(model, pairs, 8, metrics(tmp_path / "run", "learning_rate"))[0]
    assert metrics(tmp_path / "run", "loss") == approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        pytest.param(
            [[], ["--machine_rank", 1, "--fsdp_offload_params", "true"]],
            "fsdp_offload_params is false on rank 0",
            marks=full,
        ),
        pytest.param(
            [[], ["--machine_rank", 1, "--eval_data", "absent.txt"]],
            "no data at absent.txt",
            marks=full,
        ),
        ([[], []], "two machines have machine_rank 0"),
        ([["--join_timeout", 1]], "machine 1 did not arrive"),
        ([["--join_timeout", 1, "--machine_rank", 1]], "machine 0 did not answer"),
    ],
    ids=["another-profile", "one-lacks-data", "one-rank-twice", "missing-1", "missing-0"],
)
def test_a_wrong_cluster_gives_its_cause(job, flags, words):
    for done in machines(job, *flags):
        assert done.status in (1, 2) and done.output.count(words) == 1, done.output


def test_a_busy_port(job):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = launcher(*job, "--main_process_port", taken.getsockname()[1])
    assert done.status == 1 and "is busy" in done.output
