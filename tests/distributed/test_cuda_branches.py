"""What only GPUs run, as far as it goes without one: on the meta device, and by its arguments."""

import inspect
from types import SimpleNamespace

import pytest
import tiny
import torch
import varlen
from accelerate import Accelerator
from building import build_of, rows_of
from processes import ROOT, python
from resolving import settings_of
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.varlen import varlen_attn
from torch.torch_version import TorchVersion

from launcher.data.loader import collate
from launcher.distributed import device, utils
from launcher.doctor import machine
from launcher.model import attention
from launcher.model import build as stages
from launcher.parallel.accelerator import ShardingAccelerator
from launcher.runs.failure import Failure
from launcher.train.metrics import peak_flops

GROUPED = dict(attention._GROUPED)


@pytest.fixture
def on_meta(monkeypatch):
    """Makes a model in bf16 with the real kernel, and returns it with a training pass."""
    varlen.install(varlen_attn, monkeypatch.setattr)
    monkeypatch.setattr(stages, "try_the_kernel", lambda *_: 0.0)  # it needs values
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)  # it refuses meta

    def make(family="llama", **changes):
        build = build_of(model := tiny.model(family, num_hidden_layers=2, **changes))
        model.to("meta", torch.bfloat16)

        def one_pass(*lengths):
            batch = collate(rows_of(*lengths), build.collate_config).to(torch.device("meta"))
            (objective := build.loss(model, batch)[0]).backward()
            return objective

        return model, one_pass

    return make


def test_our_record_of_the_installed_signature_is_true():
    installed = list(inspect.signature(varlen_attn).parameters)
    version = ".".join(torch.__version__.split(".")[:2])
    recorded = list(varlen.SIGNATURES.get(version, varlen.SIGNATURES["2.11"]).parameters)
    assert (
        installed == recorded if version in varlen.SIGNATURES else set(recorded) <= set(installed)
    )


@pytest.mark.parametrize("version", varlen.SIGNATURES)
@pytest.mark.parametrize(("family", "window", "left"), [("llama", None, -1), ("mistral", 4, 3)])
def test_one_causal_call_a_layer(on_meta, monkeypatch, version, family, window, left):
    signature, calls = varlen.SIGNATURES[version], []

    def kernel(*arguments, **options):
        calls.append(signature.bind(*arguments, **options).arguments)
        options.pop("enable_gqa", None)
        return varlen_attn(*arguments, **options, **GROUPED)

    model, one_pass = on_meta(family, sliding_window=window)
    monkeypatch.setattr(attention, "varlen_attn", kernel)
    monkeypatch.setattr(attention, "_GROUPED", attention.grouped_heads_option(signature))
    assert one_pass(5, 31, 2).dtype is torch.float32
    assert all(weight.grad.shape == weight.shape for weight in model.parameters())
    assert len(calls) == 2
    for call in calls:
        assert [call[name].shape for name in ("query", "key", "value")] == [
            (38, 4, 8),
            (38, 2, 8),
            (38, 2, 8),
        ]
        assert {call[name].dtype for name in ("query", "key", "value")} == {torch.bfloat16}
        starts = call["cu_seq_q"]
        assert (starts.dtype, starts.shape, starts.device.type) == (torch.int32, (4,), "meta")
        assert call["cu_seq_k"] is starts and call["max_q"] == call["max_k"] == 31
        assert (call["window_size"], call["scale"]) == ((left, 0), pytest.approx(8**-0.5))
        assert call.get("enable_gqa") == (True if version == "2.13" else None)


def test_the_kernel_is_inside_the_compiled_block_for_any_lengths(on_meta):
    model, one_pass = on_meta()
    torch.compiler.reset()
    model.model.layers[0].compile(
        backend=(counter := CompileCounterWithBackend("eager")), fullgraph=True
    )
    for lengths in [(5, 31, 2), (7, 9), (3, 20, 4, 11), (30, 29, 2, 8, 8), (12, 13)]:
        one_pass(*lengths)
    assert 1 <= len(counter.graphs) <= 2, "one for the first shape, and one for all others"
    assert all("varlen_attn" in graph.code for graph in counter.graphs)


def test_dropout_takes_the_loop(monkeypatch):
    varlen.install(varlen.varlen_on_cpu, monkeypatch.setattr)
    build = build_of(model := tiny.model(attention_dropout=0.5))
    monkeypatch.setattr(attention, "varlen_attn", None)
    batch = collate(rows_of(9, 20), build.collate_config)
    assert build.loss(model.train(), batch)[0] != build.loss(model, batch)[0]


def test_a_rank_that_sees_one_gpu_gives_accelerate_that_one(monkeypatch):
    made = ShardingAccelerator.__new__(ShardingAccelerator)
    made.state = SimpleNamespace(device=torch.device("cuda:0"), dynamo_plugin=None)
    made.state.local_process_index = 3
    monkeypatch.setattr(Accelerator, "prepare_model", lambda self, *_: self.local_process_index)
    assert made._add_autocast_and_ddp(None, None) == 0
    assert made.local_process_index == 3


@pytest.mark.parametrize(("device", "left"), [("cuda", []), ("cpu", [True])])
def test_an_exit_does_not_wait_for_nccl(monkeypatch, device, left):
    calls = []
    monkeypatch.setattr(utils, "destroy_distributed", lambda: calls.append(True))
    utils._leave(device)
    assert calls == left


def test_without_flash_sdpa_gets_no_grouped_heads(monkeypatch):
    build = build_of(model := tiny.model())
    batch, heads = collate(rows_of(9, 20), build.collate_config), set()
    expected, sdpa = (
        build.loss(model, batch)[0].item(),
        torch.nn.functional.scaled_dot_product_attention,
    )

    def counting(*states, **options):
        heads.update(each.shape[1] for each in states)
        return sdpa(*states, **options)

    monkeypatch.setattr(attention, "_lacks_flash", lambda _: True)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", counting)
    assert build.loss(model, batch)[0].item() == pytest.approx(expected) and heads == {4}


def test_islands_of_gpus_are_no_slow_links_and_an_a1000_is_no_a100():
    eight = settings_of("--num_processes 8")
    assert machine._join_islands([(0, 7), (3, 4)], eight)
    assert not machine._join_islands([(2, 3), (3, 4)], eight)
    assert peak_flops("NVIDIA A100-SXM4-80GB") and not peak_flops("NVIDIA RTX A1000")


NCCL_ERROR = (
    "NCCL error in: NCCLUtils.cpp:77, unhandled cuda error (run with NCCL_DEBUG=INFO for details)"
    "\nncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n"
)


@pytest.mark.parametrize(
    ("message", "code"),
    [
        (f"{NCCL_ERROR}Failed to CUDA calloc 10485760 bytes", "out-of-memory"),
        (f"{NCCL_ERROR}Failed to CUDA calloc async 608 bytes", "out-of-memory"),
        (f"{NCCL_ERROR}Failed to CUDA malloc 2097152 bytes", "out-of-memory"),
        (f"{NCCL_ERROR}Failed to CUDA host alloc 2147483648 bytes", "out-of-memory"),
        (f"{NCCL_ERROR}Cuda failure 2 'out of memory'", "out-of-memory"),
        (f"{'a long preamble ' * 100}CUDA_ERROR_OUT_OF_MEMORY", "out-of-memory"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate", "out-of-memory"),
        ("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "out-of-memory"),
        (f"{NCCL_ERROR}Cuda failure 'invalid argument'", "rank-failed"),
    ],
    ids=range(9),
)
def test_a_librarys_failed_allocation_is_a_lack_of_memory(message, code):
    raised, wrapper = torch.distributed.DistBackendError(message), RuntimeError("a hook failed")
    wrapper.__cause__ = raised
    assert [Failure.of(each, 0, 0).code for each in (raised, wrapper)] == [code, code]


@pytest.mark.parametrize(
    ("version", "given", "then"),
    [
        ("2.13.0", "", ""),
        ("2.14.0", "", "pinned_max_round_threshold_mb:1"),
        ("2.14.0", "max_split_size_mb:99", "max_split_size_mb:99,pinned_max_round_threshold_mb:1"),
        ("2.14.0", "pinned_max_round_threshold_mb:64", "pinned_max_round_threshold_mb:64"),
    ],
)
def test_pinned_blocks_keep_their_size_where_that_is_safe(monkeypatch, version, given, then):
    options = [given]
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    monkeypatch.setattr(torch._C, "_accelerator_getAllocatorSettings", options.copy().pop, False)
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", options.append)
    device.avoid_rounding(settings_of("--fsdp_offload_params true"))
    assert options[-1] == then


def test_gpu_check_finds_every_package_that_the_launcher_needs():
    done = python(
        "-c", "from benchmarks.gpu_check import *; print(missing(required_packages()))", cwd=ROOT
    )
    assert done.ok().output.strip() == "[]"
