"""What only GPUs run, as far as it goes without one: on the meta device, and by its arguments."""

import inspect
from types import SimpleNamespace

import pytest
import tiny
import torch
import varlen
from resolving import settings_of
from test_fast_path import draft_of, rows_of
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.varlen import varlen_attn

from launcher.data.batches import collate
from launcher.doctor import speed
from launcher.fsdp import accelerate_internals, ranks
from launcher.model import attention, fast_path, loss
from launcher.train.meters import peak_flops

GROUPED = dict(attention._GROUPED)


@pytest.fixture
def on_meta(monkeypatch):
    """Makes a model in bf16 with the real kernel, and returns it with a training pass."""
    varlen.install(varlen_attn, monkeypatch.setattr)
    monkeypatch.setattr(fast_path, "try_the_kernel", lambda *_: 0.0)  # it needs values
    monkeypatch.setitem(loss.CHUNK_ELEMENTS, "cpu", loss.CHUNK_ELEMENTS["cuda"])
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)  # it refuses meta

    def make(family="llama", **changes):
        draft = draft_of(model := tiny.model(family, num_hidden_layers=2, **changes))
        model.to("meta", torch.bfloat16)

        def one_pass(*lengths):
            batch = collate(rows_of(*lengths), draft.shaping).to(torch.device("meta"))
            (objective := draft.loss(model, batch)[0]).backward()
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
    draft = draft_of(model := tiny.model(attention_dropout=0.5))
    monkeypatch.setattr(attention, "varlen_attn", None)
    batch = collate(rows_of(9, 20), draft.shaping)
    assert draft.loss(model.train(), batch)[1] != draft.loss(model, batch)[1]


def test_a_rank_that_sees_one_gpu_gives_accelerate_that_one():
    state = SimpleNamespace(local_process_index=3)
    accelerator = SimpleNamespace(device=torch.device("cuda:0"), state=state, local_process_index=3)
    with accelerate_internals.numbered_by_device(accelerator):
        assert state.local_process_index == 0
    assert state.local_process_index == 3


@pytest.mark.parametrize(("device", "left"), [("cuda", []), ("cpu", [True])])
def test_an_exit_does_not_wait_for_nccl(monkeypatch, device, left):
    calls = []
    monkeypatch.setattr(ranks, "leave_ranks", lambda: calls.append(True))
    ranks._leave(device)
    assert calls == left


def test_without_flash_sdpa_gets_no_grouped_heads(monkeypatch):
    draft = draft_of(model := tiny.model())
    batch, heads = collate(rows_of(9, 20), draft.shaping), set()
    expected, sdpa = draft.loss(model, batch)[1], torch.nn.functional.scaled_dot_product_attention

    def counting(*states, **options):
        heads.update(each.shape[1] for each in states)
        return sdpa(*states, **options)

    monkeypatch.setattr(attention, "_lacks_flash", lambda _: True)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", counting)
    assert draft.loss(model, batch)[1] == pytest.approx(expected) and heads == {4}


def test_islands_of_gpus_are_no_slow_links_and_an_a1000_is_no_a100():
    eight = settings_of("--num_processes 8")
    assert speed._join_islands([(0, 7), (3, 4)], eight)
    assert not speed._join_islands([(2, 3), (3, 4)], eight)
    assert peak_flops("NVIDIA A100-SXM4-80GB") and not peak_flops("NVIDIA RTX A1000")
