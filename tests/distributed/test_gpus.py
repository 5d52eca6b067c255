"""Whole commands on GPUs, and what a machine with GPUs may lack."""

import json
from functools import partial

import pytest
import tiny
import torch
from planting import PROOFS, Fault, Only, with_status
from processes import launcher, metrics, record
from pytest import approx
from safetensors.torch import load_file
from scripting import losses, write_dataset
from training import assert_sharded

import launcher as api
from launcher.config.profile import shipped_profiles
from launcher.distributed import device
from launcher.doctor import runner
from launcher.planning import hardware
from launcher.train import run as training
from launcher.train import setup

pytestmark = [pytest.mark.gpu, pytest.mark.ranks]

SPEEDS = ("matrix_speed", "bandwidth", "links")


@pytest.fixture(autouse=True)
def _two_gpus():
    need(2)


def need(gpus):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")


def doctor(*words, before):
    done = launcher("doctor", "--device", "cuda", "--json", *words, before=before)
    report, _ = json.JSONDecoder().raw_decode(done.output, done.output.index('{\n  "checks"'))
    return done.status, {check["name"]: check for check in report["checks"]}


@pytest.mark.parametrize("name", shipped_profiles())
def test_the_doctor_passes_every_shipped_profile(name):
    """Speeds are the machine's, and a simulated one has none to speak of."""
    need(ranks := max(api.resolve(name, device="cpu").num_processes, 2))
    others = [check for check in runner.CHECKS if check not in SPEEDS]
    status, checks = doctor("--profile", name, "--num_processes", ranks, before=Only(*others))
    assert checks["sharding"]["measured"]["parameter_share"] == approx(
        {"no_shard": 1, "tensor_parallel": 0.283}.get(name, 0.5), abs=0.02
    )
    assert (status, with_status(checks, "failed")) == (0, set()), checks
    assert with_status(checks, "passed") >= PROOFS | {"packed_kernel", "precision", "memory"}


def test_trls_sft_trains_a_4_bit_model_under_launcher_run(model, tmp_path):
    data = write_dataset(tmp_path / "data", "prompt", "completion")
    words = ["-m", "trl.scripts.sft", "--model_name_or_path", model, "--dataset_name", data]
    words += ["--output_dir", out := tmp_path / "out", "--max_steps", 8, "--logging_steps", 4]
    words += ["--learning_rate", 0.02, "--use_peft", "--lora_r", 4, "--load_in_4bit"]
    launcher("run", "--profile", "full_shard", "--num_processes", 2, *words).ok()
    first, last = losses(out)
    assert last < first and record(out)["observed"]["device"] == "cuda"
    adapter = load_file(out / "adapter_model.safetensors")
    assert all(each.isfinite().all() and each.any() for each in adapter.values())


def _ask_for_more_than_the_gpu_has():
    size = torch.cuda.get_device_properties().total_memory
    torch.empty(size + 1, dtype=torch.uint8, device="cuda")


def test_auto_backs_off_from_the_allocators_own_error(pairs, tmp_path):
    words = ["train", pairs, "--model", tiny.save(tmp_path / "m"), "--num_processes", 2]
    words += ["--mixed_precision", "no", "--global_batch_size", 8, "--max_steps", 4]
    launcher(*words, "--profile", "full_shard", "--output_dir", whole := tmp_path / "whole").ok()
    assert_sharded(whole, 2)
    words += ["--profile", "auto", "--save_steps", 1, "--output_dir", out := tmp_path / "auto"]
    launcher(*words, before=Fault(_ask_for_more_than_the_gpu_has)).ok()
    first, second = record(out)["attempts"]
    assert (first["failure_code"], second["failure_code"]) == ("out-of-memory", None)
    assert second["changed"] and record(out)["device"] == "cuda"
    assert metrics(out, "loss") == approx(metrics(whole, "loss"), abs=1e-4)


def _as_a_t4():
    device.has_bf16 = hardware.has_bf16 = setup.has_bf16 = lambda *_: False


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_emulated_bf16_is_named_by_the_banner_the_doctor_and_the_plan(
    model, pairs, tmp_path, precision
):
    settings = ["--profile", "full_shard", "--num_processes", 2, "--mixed_precision", precision]
    job = [pairs, "--model", model, "--max_steps", 4, *settings]
    _, checks = doctor(*settings, before=Only("precision", fault=_as_a_t4))
    said = [
        launcher("train", *job, "--output_dir", tmp_path, before=_as_a_t4).ok().output,
        launcher("plan", *job, before=_as_a_t4).ok().output,
        f"{checks['precision']['detail']} {checks['precision']['fix']}",
    ]
    for output in said:
        is_named = "bf16 is emulated" in output and "--mixed_precision fp16" in output
        assert is_named == (precision == "bf16"), output


def _without_a_compiler(loaded):
    def compile_graph(*_, **__):
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")

    torch._TorchCompileInductorWrapper.__call__ = compile_graph
    training.build_model = lambda *_: loaded.touch()


@pytest.mark.parametrize(
    "setting", [("optim", "adamw_8bit"), ("param_dtype", "bf16"), ("dynamo_backend", "inductor")]
)
def test_a_missing_compiler_is_found_before_the_weights_load(model, pairs, tmp_path, setting):
    words = [pairs, "--model", model, "--profile", "full_shard", "--num_processes", 2]
    words += [f"--{'='.join(setting)}", "--output_dir", tmp_path / "out"]
    done = launcher("train", *words, before=partial(_without_a_compiler, tmp_path / "loaded"))
    assert done.status == 2 and not (tmp_path / "loaded").exists(), done.output
    assert f"error[no-compiler]: {': '.join(setting)} needs" in done.output
    assert "Failed to find C compiler" in done.output


def _with_a_full_gpu():
    def compile_graph(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    torch._TorchCompileInductorWrapper.__call__ = compile_graph


@pytest.mark.parametrize(
    ("before", "code"), [(_with_a_full_gpu, "out-of-memory"), (_as_a_t4, "cannot-work")]
)
def test_the_compiler_is_not_blamed_for_the_gpu(model, pairs, tmp_path, before, code):
    words = [pairs, "--model", model, "--fsdp_version=2", "--mixed_precision=bf16"]
    done = launcher("train", *words, "--param_dtype=bf16", "--output_dir", tmp_path, before=before)
    assert done.status and f"error[{code}]" in done.output, done.output


def test_cpu_ranks_train_an_adapter_beside_a_gpu(model, pairs, tmp_path):
    """Importing peft starts CUDA in the launcher, which a forked rank could then not touch."""
    need(1)
    words = ["train", pairs, "--model", model, "--lora_rank", 2, "--max_steps", 1]
    launcher(*words, "--device", "cpu", "--num_processes", 1, "--output_dir", tmp_path).ok()
    assert record(tmp_path)["device"] == "cpu"
