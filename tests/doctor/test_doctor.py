"""`launcher doctor` passes a sound machine, and fails the right check on a faulty one."""

import json
import os

import pytest
import varlen
from planting import PROOFS, Only, with_status
from processes import launcher
from pytest import approx
from selection import sampled

from launcher.checkpoint.stateful import OptimizerState
from launcher.config.profile import shipped_profiles
from launcher.doctor import machine, runner, training
from launcher.train.trainer import Trainer

pytestmark = pytest.mark.ranks


def doctor(*words, before=None):
    done = launcher("doctor", "--device", "cpu", "--json", *words, before=before)
    report, _ = json.JSONDecoder().raw_decode(done.output, done.output.index('{\n  "checks"'))
    return done.status, {check["name"]: check for check in report["checks"]}


def details(checks):
    return "\n".join(f"{name}: {check['detail']}" for name, check in checks.items())


def _on_one_core():
    """So that other tests' load slows all ranks alike."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


@pytest.mark.parametrize(
    "name", sampled(shipped_profiles(), "full_shard", "fsdp1", "tensor_parallel")
)
def test_every_shipped_profile_passes(name):
    """Speeds are the machine's, so one profile measures them."""
    others = [check for check in runner.CHECKS if check not in ("matrix_speed", "links")]
    before = _on_one_core if name == "full_shard" else Only(*others)
    status, checks = doctor("--profile", name, before=before)
    assert checks["sharding"]["measured"]["parameter_share"] == approx(
        {"no_shard": 1, "tensor_parallel": 0.283}.get(name, 0.5), abs=0.02
    )
    assert (status, with_status(checks, "failed")) == (0, set()), details(checks)
    assert with_status(checks, "passed") >= PROOFS
    assert with_status(checks, "skipped") >= {"packed_kernel", "shared_memory"}


def _a_wrong_gradient():
    accumulate = Trainer.forward_backward

    def spoil(self, *arguments):
        loss = accumulate(self, *arguments)
        if os.environ["RANK"] == "1":
            self.build.base.model.layers[1].mlp.up_proj.weight.grad.mul_(1.5)
        return loss

    Trainer.forward_backward = spoil


def _a_rank_five_times_slower():
    matmul = machine.torch.matmul

    def slowly(*matrices):
        for _ in range(4 * (os.environ["RANK"] == "1")):
            matmul(*matrices)
        return matmul(*matrices)

    machine.torch.matmul = slowly
    _on_one_core()


def _a_slow_link():
    measure = machine._link_speed
    machine._link_speed = lambda link, message: (
        measure(link, message) / (50 if link == (1, 2) else 1)
    )


def _a_kernel_that_is_not_causal():
    varlen.install(varlen.never_causal)
    training.kernel_serves = lambda *_: True


def _a_resume_that_forgets_the_optimizer():
    OptimizerState.restore = lambda *_: None


def _a_crash():
    machine._flops = lambda _: os._exit(9) if os.environ["RANK"] == "1" else 1.0


TRAINING = ("packed_kernel", "sharding")


@pytest.mark.parametrize(
    ("before", "ranks", "check", "words", "not_run"),
    [
        (
            Only(*TRAINING, "gradients", "tuned_path", fault=_a_wrong_gradient),
            2,
            "gradients",
            "layers.1.mlp.up_proj",
            {"tuned_path"},
        ),
        pytest.param(
            Only("matrix_speed", "bandwidth", fault=_a_rank_five_times_slower),
            2,
            "matrix_speed",
            "slow: rank 1 ",
            set(),
            marks=pytest.mark.full,
        ),
        pytest.param(
            Only("links", fault=_a_slow_link),
            4,
            "links",
            "rank 1 to rank 2",
            set(),
            marks=pytest.mark.full,
        ),
        pytest.param(
            Only(*TRAINING, "attention", "gradients", fault=_a_kernel_that_is_not_causal),
            2,
            "packed_kernel",
            "differs from plain",
            {"sharding", "gradients"},
            marks=pytest.mark.full,
        ),
        pytest.param(
            Only(*TRAINING, "checkpoint", "export", fault=_a_resume_that_forgets_the_optimizer),
            2,
            "checkpoint",
            "off the update of an uninterrupted run",
            {"export"},
            marks=pytest.mark.full,
        ),
        pytest.param(
            Only("versions", "matrix_speed", "bandwidth", fault=_a_crash),
            2,
            "matrix_speed",
            "rank 1 exited with status 9",
            {"bandwidth"},
            marks=pytest.mark.full,
        ),
    ],
    ids=["gradient", "slow-rank", "slow-link", "kernel", "resume", "crash"],
)
def test_a_planted_fault_fails_its_check(before, ranks, check, words, not_run):
    status, checks = doctor("--profile", "full_shard", "--num_processes", ranks, before=before)
    assert status and with_status(checks, "failed") == {check}, details(checks)
    assert words in checks[check]["detail"] and checks[check]["fix"]
    assert with_status(checks, "skipped") >= not_run


def test_bad_settings_are_refused_in_json_too():
    done = launcher("doctor", "--json", "--fsdp_version", 3)
    said = json.loads(next(line for line in done.output.splitlines() if line.startswith("{")))
    assert done.status == 2 and "fsdp_version" in said["diagnostics"][0]["message"]
