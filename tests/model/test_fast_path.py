"""Each piece of the tuned path gives the plain path's loss and gradients."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
import varlen
from building import build_of, rows_of
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

from launcher.data.loader import MicroBatch, collate
from launcher.diagnostics import RunError
from launcher.model.loss import ChunkedLoss, LogitTransform


def loss_and_gradients(model, rows, **options):
    build = build_of(model, **options)
    objective, token_losses, _ = build.loss(model, collate(rows, build.collate_config))
    (objective / 7).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return build.fast_path, token_losses.sum(), gradients


def each_row_alone(model, rows):
    """The gradients of the model's own loss."""
    for ids, labels in ((torch.tensor(each)[None] for each in row) for row in rows):
        (model(ids, labels=labels, use_cache=False).loss * (labels >= 0).sum() / 7).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


LONG_ROPE = {
    "original_max_position_embeddings": 16,
    "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4}
    | {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4},
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
TUNED = {
    "grouped heads": ("llama", {}),
    "learned positions": ("gpt2", {}),
    "partial rotary": ("gpt_neox", {}),
    "layers that drop the rows": ("stablelm", {}),
    "a head with a bias": ("phi", {}),
    "scaled logits": ("granite", {"logits_scaling": 3.0}),
    "capped scores and logits": (
        "gemma2",
        {"attn_logit_softcapping": 0.05, "final_logit_softcapping": 0.3, "sliding_window": 4},
    ),
    "sinks": ("gpt_oss", EXPERTS | {"sliding_window": 4}),
    "latent attention": ("deepseek_v3", LATENT | {"v_head_dim": 8, "num_key_value_heads": 4}),
    "a router's loss": ("mixtral", EXPERTS | {"router_aux_loss_coef": 0.5}),
    "a router's loss by another name": ("jetmoe", EXPERTS | {"aux_loss_coef": 0.5}),
    "long rope": ("phi3", LONG_ROPE),
}


def ignores_its_cap(family, options):
    """As under the sdpa of transformers 5.17. Packed attention has the cap, and so would differ."""
    if "attn_logit_softcapping" not in options:
        return False
    models = (
        tiny.model(family, **options | each) for each in ({}, {"attn_logit_softcapping": None})
    )
    return torch.equal(*(each(torch.arange(3, 9)[None]).logits for each in models))


@pytest.mark.parametrize("tuned", [True, False], ids=["tuned", "padded"])
@pytest.mark.parametrize("lengths", [(5, 31, 2, 17), (32, 32)], ids=["ragged", "full"])
@pytest.mark.parametrize("case", TUNED)
def test_each_row_has_the_gradient_that_it_has_alone(case, lengths, tuned, monkeypatch):
    monkeypatch.setattr("launcher.model.loss._LOGITS_IN_A_CHUNK", 261 * 5)
    family, options = TUNED[case]
    options = options | {"tie_word_embeddings": len(lengths) == 2, "num_hidden_layers": 2}
    options["initializer_range"] = 0.2
    expected = each_row_alone(tiny.model(family, **options), rows := rows_of(*lengths))
    pieces, _, gradients = loss_and_gradients(tiny.model(family, **options), rows, tuned=tuned)
    is_packed = tuned and not ignores_its_cap(family, options)
    assert pieces == {"packed": is_packed, "chunked_loss": tuned}
    torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=2e-4)


WINDOWS = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "mixtral": {"sliding_window": 4},
    "phi3": {"sliding_window": 4},
    "gemma3_text": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    **{
        family: {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
        for family in ("qwen2", "qwen3", "qwen3_moe")
    },
    "smollm3": {"use_sliding_window": True, "sliding_window": 4, "no_rope_layers": [1, 0]},
}


@pytest.mark.parametrize("with_kernel", [False, True], ids=["loop", "kernel"])
@pytest.mark.parametrize("lengths", [(5, 31, 2, 17), (32, 32)], ids=["ragged", "full"])
@pytest.mark.parametrize("family", sorted({*WINDOWS, "gpt2", "gpt_neox", "opt"}))
def test_windows_and_the_kernel_keep_the_numbers(family, lengths, with_kernel, monkeypatch):
    def model():
        return tiny.model(family, num_hidden_layers=2, **WINDOWS.get(family, {}))

    _, *plain = loss_and_gradients(model(), rows_of(*lengths), tuned=False)
    if with_kernel:
        varlen.install(varlen.varlen_on_cpu, monkeypatch.setattr)
    pieces, *tuned = loss_and_gradients(model(), rows_of(*lengths))
    assert pieces["packed"] and pieces.get("varlen", False) == with_kernel
    torch.testing.assert_close(tuned, plain, rtol=1e-4, atol=1e-5)


def test_a_kernel_that_sees_the_future_stops_the_start(monkeypatch):
    varlen.install(varlen.never_causal, monkeypatch.setattr)
    with pytest.raises(RunError, match="varlen_attn differs from plain attention"):
        build_of(tiny.model())


@pytest.mark.parametrize("tuned", [True, False])
def test_cuda_graphs_get_few_shapes_and_the_same_numbers(tuned, monkeypatch):
    varlen.install(varlen.varlen_on_cpu, monkeypatch.setattr)
    model, rng = tiny.model(), np.random.default_rng(0)
    build = build_of(model, tuned=tuned)
    collate_config, shapes = replace(build.collate_config, for_cuda_graphs=True), set()
    for lengths in rng.integers(2, 32, (12, 3)):
        rows = rows_of(*lengths)
        batch = collate(rows, collate_config)
        packing = batch.inputs.get("row_lengths")
        shapes.add(
            (batch.inputs["input_ids"].shape, packing and (packing.longest, len(packing.starts)))
        )
        torch.testing.assert_close(
            build.loss(model, batch)[:2], build.loss(model, collate(rows, build.collate_config))[:2]
        )
    assert len(shapes) <= (3 if tuned else 1)


def _head_alone(head, hidden, targets, device="cpu", backend="no"):
    """The chunked loss of a model that is nothing but its head."""

    def model(hidden, use_cache):
        return SimpleNamespace(logits=head(hidden))

    model.get_output_embeddings = lambda: head
    positions = torch.arange(len(targets))
    batch = MicroBatch({"hidden": hidden[None]}, positions, targets, 0 * positions, 1, True)
    return ChunkedLoss(model, LogitTransform(), None, device, backend)(model, batch).objective


def test_a_lower_loss_scale_cures_an_overflow_of_the_heads_gradient():
    """Large activations that all predict one token add up to more than fp16 holds."""
    head = torch.nn.Linear(4, 8, bias=False, dtype=torch.float16)
    torch.nn.init.zeros_(head.weight)
    hidden, targets = torch.full((600, 4), 200.0, dtype=torch.float16), torch.zeros(600).long()
    (_head_alone(head, hidden, targets) / 600).backward()
    torch.testing.assert_close(head.weight.grad[0], torch.full((4,), -200 * 7 / 8).half())


def test_a_gpus_chunk_is_all_that_is_held_beside_the_gradients():
    vocabulary, width, tokens = 49152, 576, 4096
    with FakeTensorMode():
        head = torch.nn.Linear(width, vocabulary, bias=False, dtype=torch.bfloat16)
        hidden = torch.zeros(tokens, width, dtype=torch.bfloat16, requires_grad=True)
        with (tracker := MemTracker()):
            _head_alone(head, hidden, torch.zeros(tokens).long(), device="cuda")
    (peak,) = (each["Total"] for each in tracker.get_tracker_snapshot("peak").values())
    gradients, chunk = 4 * vocabulary * width, 8 * 512 * vocabulary
    assert gradients + chunk < peak < 1.05 * (gradients + chunk + head.weight.nbytes)


def test_the_chunk_is_compiled_with_the_model_for_any_length(monkeypatch):
    monkeypatch.setattr("launcher.model.loss._LOGITS_IN_A_CHUNK", 8 * 8)
    torch.compiler.reset()
    counter, found = CompileCounterWithBackend("aot_eager"), {}
    for backend in ("no", counter):
        torch.manual_seed(0)
        head, found[backend] = torch.nn.Linear(4, 8, bias=False), []
        for tokens in (19, 21, 30, 12):
            hidden = torch.randn(tokens, 4, requires_grad=True)
            loss = _head_alone(head, hidden, torch.arange(tokens) % 8, backend=backend)
            found[backend] += [loss, *torch.autograd.grad(loss, (hidden, head.weight))]
    torch.testing.assert_close(found[counter], found["no"])
    assert 1 <= len(counter.graphs) <= 2, "one for a whole chunk, and one for any other length"
    assert all("log_softmax" in graph.code for graph in counter.graphs)
