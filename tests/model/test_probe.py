"""What the probe finds, and every causal model in the registry against plain transformers."""

import json
import time
import timeit
from collections import Counter
from importlib.metadata import version

import causal_sweep
import pytest
import registry
import tiny
import torch
from building import build_of, rows_of
from peft import LoraConfig, get_peft_model
from processes import metrics
from pytest import approx
from safetensors.torch import load_file
from training import attempt, encode_pairs, train
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM
from transformers.models.llama import modeling_llama

from launcher.data.loader import collate
from launcher.model import probe as probing
from launcher.model.stand_in import StandIn
from launcher.model.stored import StoredModel
from launcher.parallel.parallelize import apply_compile
from launcher.parallel.units import kept_in_fp32

SAMPLE = ["gpt_oss", "qwen3_5_text", "deepseek_v3", "mllama", "bamba", "bart"]


def traits_of(config):
    return probing.probe(StoredModel("tiny", config, None), None)


@pytest.fixture
def afresh(monkeypatch):
    """For a test that changes a model's code, which the kept answers know nothing of."""
    monkeypatch.setattr(probing, "_answers", {})
    return monkeypatch


@pytest.fixture(scope="module")
def short_rows(tmp_path_factory):
    path = tmp_path_factory.mktemp("short") / "pairs.jsonl"
    answers = (" xyz uv w" * 3 if row % 4 == 0 else " qrs" * (1 + row % 3) for row in range(8))
    rows = ({"prompt": "ab" * (1 + i % 3) + "?", "completion": a} for i, a in enumerate(answers))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def outcomes_of(ranks, names, data, folder):
    if ranks.device != "cpu":
        pytest.skip("the registry is swept on CPU ranks")
    options = {"profile": "full_shard", "mixed_precision": "no", "device": "cpu", "packing": True}
    options |= {"max_length": 48, "batch_size": 1, "max_steps": 1, "save_at_end": False}
    return {n: ranks.run(causal_sweep.compare, n, data, folder / n, options)[0] for n in names}


def test_a_sample_of_the_registry_trains_as_row_by_row(groups, short_rows, tmp_path):
    outcomes = outcomes_of(groups(2), SAMPLE, short_rows, tmp_path)
    assert {name: each[0] for name, each in outcomes.items()} == dict.fromkeys(SAMPLE, "right")
    padded = [name for name, (_, pieces) in outcomes.items() if not pieces["packed"]]
    assert padded == ["qwen3_5_text", "bamba"]
    log = (tmp_path / "bamba/run/logs/rank-0.log").read_text()
    assert "rows are padded, not packed: some of its layers carry state along the row" in log


@pytest.mark.full
def test_no_causal_model_in_the_registry_crashes_or_is_wrong(groups, short_rows, tmp_path):
    names = [name for kind, name in registry.ARCHITECTURES if kind == "causal"]
    outcomes = outcomes_of(groups(2), names, short_rows, tmp_path)
    trained = [pieces for outcome, pieces in outcomes.values() if outcome == "right"]
    print(Counter(outcome.split(":")[0] for outcome, _ in outcomes.values()))
    print(Counter(name for pieces in trained for name, is_on in pieces.items() if is_on))
    allowed = ("right", "refused", "does not build")
    assert {
        name: each for name, (each, _) in outcomes.items() if not each.startswith(allowed)
    } == {}
    assert len(trained) >= 160
    assert sum(each["chunked_loss"] for each in trained) >= 0.9 * len(trained)
    assert sum(each["packed"] for each in trained) >= 115


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "gpt_oss", "gemma3_text"])
def test_a_model_of_its_real_size_is_probed_within_two_seconds(family, afresh):
    config = AutoConfig.for_model(family)
    traits_of(causal_sweep.config_of(family))  # which imports its code
    # The same work takes up to three times as long on a shared machine, so the best time counts.
    timer = timeit.Timer(lambda: traits_of(config), probing._answers.clear, time.thread_time)
    assert min(timer.repeat(repeat=3, number=1)) < 2
    traits = traits_of(config)
    assert (traits.failure, traits.not_packed, traits.not_chunked) == (None, None, None)


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("llama4_text", {"attention_chunk_size": 40}, "mask"),  # the rows are far shorter
        (
            "llama4_text",
            {"attention_chunk_size": 64, "no_rope_layers": [1, 0]},
            "place in the pack",
        ),
        ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 40}, "mask"),
        ("deepseek_v32", {}, "indices"),
    ],
)
def test_what_only_long_rows_would_show_keeps_rows_padded(family, changes, reason):
    if family == "qwen2_moe":
        changes |= {"layer_types": ["sliding_attention", "full_attention"]}
    assert reason in traits_of(causal_sweep.config_of(family, **changes)).not_packed


def test_a_block_unlike_the_first_is_probed_however_deep_it_lies():
    layers = ["full_attention"] * 30 + ["conv"]
    config = causal_sweep.config_of("lfm2", num_hidden_layers=31, layer_types=layers)
    assert "carry state" in traits_of(config).not_packed


def test_logits_that_are_more_than_the_heads_output_are_kept_whole(afresh):
    own = LlamaForCausalLM.forward

    def clamped(self, *args, **kwargs):
        output = own(self, *args, **kwargs)
        output.logits = output.logits.clamp(max=25)
        return output

    afresh.setattr(LlamaForCausalLM, "forward", clamped)
    assert "more than the head's output" in traits_of(tiny.config()).not_chunked


@pytest.mark.parametrize(
    ("change", "is_chunked"),
    [
        (lambda model, logits: logits.mul_(0.25), True),
        (lambda model, logits: logits * model.model.norm.weight[0], False),
        (lambda model, logits: logits[..., :-1], False),
    ],
    ids=["in place", "learned", "cut"],
)
def test_the_gradient_is_right_whatever_follows_the_head(afresh, change, is_chunked):
    own = LlamaForCausalLM.forward

    def forward(self, *args, labels=None, **kwargs):
        output = own(self, *args, **kwargs)
        logits = change(self, output.logits)
        loss = None if labels is None else self.loss_function(logits, labels, logits.shape[-1])
        return type(output)(logits=logits, loss=loss)

    afresh.setattr(LlamaForCausalLM, "forward", forward)
    build, rows = build_of(tiny.model()), rows_of(9, 7)
    batch = collate(rows, build.collate_config)
    (build.loss(build.model, batch).objective / len(batch.targets)).backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in build.model.parameters()])
    assert norm.item() == approx(causal_sweep.row_by_row(tiny.model(), rows)[1], rel=1e-4)
    assert build.fast_path["chunked_loss"] is is_chunked


def test_a_stand_ins_wide_layer_gives_the_whole_product_and_never_copies_its_weight():
    config = causal_sweep.config_of("phi", vocab_size=200_000, hidden_size=64)  # with a bias
    model = StoredModel("tiny", config, None).empty_model()
    stand_in, head = StandIn(model), model.get_output_embeddings()
    with torch.no_grad(), torch.profiler.profile(profile_memory=True) as trace:
        output = stand_in(input_ids=torch.tensor([[5, 9]]), output_hidden_states=True)
    torch.testing.assert_close(output.logits, head(output.hidden_states[-1]))
    assert 0 < max(each.self_cpu_memory_usage for each in trace.events()) < head.weight.nbytes / 10


@pytest.mark.parametrize(("moe_layers", "kinds"), [([0, 1, 2, 3], 1), ([1, 3], 2)])
def test_a_stand_in_runs_one_block_of_each_kind(moe_layers, kinds):
    sizes = {"num_hidden_layers": 4, "no_rope_layers": [1] * 4, "moe_layers": moe_layers}
    config = AutoConfig.for_model("llama4_text", **sizes)
    model = StandIn(StoredModel("tiny", config, None).empty_model()).model
    assert sum("forward" not in vars(block) for block in model.model.layers) == kinds


def test_a_stand_in_whose_tokens_never_meet_proves_nothing():
    assert "do not affect each other" in traits_of(AutoConfig.for_model("diffllama")).not_packed


@pytest.mark.skipif(version("transformers").startswith("5.17."), reason="it fails on this model")
def test_the_routers_loss_is_found_without_attention_or_autograds_engine(afresh):
    afresh.setattr(torch.autograd, "_engine_run_backward", None)  # after it, no rank can be forked
    options = {"output_router_logits": True, "layer_types": ["mamba", "mamba"]}
    config = causal_sweep.config_of("granitemoehybrid", **options)
    assert traits_of(config).router.weight == config.router_aux_loss_coef


def test_blocks_with_experts_compile_once_for_all_layers():
    compiling = {"dynamo_use_fullgraph": True, "dynamo_use_regional_compilation": True}
    model = tiny.model("mixtral", num_hidden_layers=10).bfloat16()  # dynamo gives up after 8
    build = build_of(model, dynamo_backend="eager", **compiling)
    apply_compile(build.model, build.spec.settings)
    build.loss(build.model, collate(rows_of(9, 7), build.collate_config))
    assert len(build.expert_load._chosen) == 10


def test_an_adapter_leaves_a_router_in_fp32():
    model = AutoModelForCausalLM.from_config(causal_sweep.config_of("ernie4_5_moe"))
    before = set(kept_in_fp32(model, torch.bfloat16))
    model = get_peft_model(
        model, LoraConfig(r=2, target_parameters=["gate.weight"], target_modules=[])
    )
    assert before == set(kept_in_fp32(model, torch.bfloat16)) != set()


def test_fsdp1_gathers_an_fp32_weight_that_is_read_without_a_call(groups, text, tmp_path):
    options = {"model": causal_sweep.save(tmp_path / "m", "inkling_text"), "use_fsdp": True}
    options |= {"mixed_precision": "bf16", "max_steps": 1, "max_length": 16}
    options["attn_implementation"] = "eager"  # simulated GPUs have no gradient for sdpa's bias
    found = train(groups(2), text, tmp_path / "one", fsdp_version=1, **options)
    unsharded = train(groups(2), text, tmp_path / "ddp", **options | {"use_fsdp": False})
    assert found == approx(unsharded, abs=0.01)


def test_an_unknown_term_of_the_models_loss_is_trained_on(groups, short_rows, tmp_path):
    folder = causal_sweep.save(tmp_path / "m", "bamba", z_loss_coefficient=0.1)
    options = {"model": folder, "use_fsdp": True, "max_steps": 1, "global_batch_size": 7}
    losses = train(groups(2), short_rows, tmp_path / "run", eval_data=short_rows, **options)
    rows = groups(2).run(causal_sweep.first_rows, short_rows, options)[0]
    loss, norm, _ = causal_sweep.row_by_row(AutoModelForCausalLM.from_pretrained(folder), rows)
    assert losses == approx([loss], abs=1e-5)
    assert metrics(tmp_path / "run", "grad_norm") == approx([norm], rel=1e-4)
    assert metrics(tmp_path / "run", "aux_loss")[0] > 1


def test_a_model_that_sees_its_labels_is_refused_until_it_is_made_causal(groups, text, tmp_path):
    folder = causal_sweep.save(tmp_path / "m", "bert")
    options = {"model": folder, "profile": "fsdp1", "max_steps": 1, "max_length": 16}
    refusal = attempt(groups(2), text, tmp_path / "run", **options).diagnostics[0]
    assert refusal.code == "not-causal" and "is_decoder" in refusal.hint
    train(groups(2), text, tmp_path / "run", config_overrides='{"is_decoder": true}', **options)
    assert json.loads((tmp_path / "run/model/config.json").read_text())["is_decoder"] is True


def _with_a_probe_that_fails(data, options):
    from unittest.mock import patch

    from training import _train

    with patch.object(probing, "_answers", {}), patch.object(probing, "StandIn", None):
        return _train(data, options, "train")


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_the_live_model_is_asked_if_the_probe_cannot_run_it(groups, text, tmp_path, family):
    options = {"model": causal_sweep.save(tmp_path / "m", family), "output_dir": tmp_path / "run"}
    options |= {"use_fsdp": True, "max_steps": 1, "max_length": 16, "device": groups(2).device}
    result = groups(2).run(_with_a_probe_that_fails, text, options)[0]
    assert result.diagnostics[0].code == "not-causal" if family == "bert" else result == 0


def test_a_model_whose_rows_meet_in_a_batch_takes_them_one_at_a_time(afresh):
    own = modeling_llama.LlamaMLP.forward
    afresh.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: own(self, x + x.mean(0)))
    build = build_of(tiny.model())
    assert build.collate_config.rows_alone and not build.packs_rows
    assert "each row is a micro-batch" in build.options.remarks[0]


def with_a_large_router_bias(folder):
    """Its experts' biases lie so close together that bf16 cannot tell them apart."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(causal_sweep.config_of("ernie4_5_moe"))
    for name, parameter in model.named_parameters():
        if "e_score_correction_bias" in name:
            parameter.data = 7 + torch.tensor([[0.012, -0.012, 0.008, -0.008]])
        elif name.endswith("gate.weight"):
            parameter.data = 1e-3 * torch.randn_like(parameter)
        elif "experts." in name:
            parameter.data = torch.randn_like(parameter)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "options", [{}, {"fsdp_version": 1}, {"lora_rank": 2}, {"fsdp_offload_params": True}], ids=str
)
def test_what_a_model_keeps_in_fp32_is_computed_in_fp32(groups, short_rows, tmp_path, options):
    folder = with_a_large_router_bias(tmp_path / "m")
    options = options | {"model": folder, "use_fsdp": True, "mixed_precision": "bf16"}
    options |= {"max_steps": 2, "global_batch_size": 8, "batch_size": 1}
    found = train(groups(2), short_rows, tmp_path / "run", **options)[0]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    rows = [tuple(each[0].numpy() for each in row) for row in encode_pairs(folder, short_rows)]
    exact = causal_sweep.row_by_row(model, rows)[0]
    rounded = causal_sweep.row_by_row(model.bfloat16(), rows)[0]
    assert abs(found - exact) < abs(rounded - exact) / 3


def test_qlora_leaves_a_layer_whole_whose_weight_is_read_without_a_call(groups, text, tmp_path):
    folder = causal_sweep.save(tmp_path / "m", "jamba")
    options = {"model": folder, "use_fsdp": True, "max_steps": 1, "max_length": 16}
    options |= {"lora_rank": 2, "load_in_4bit": True, "lora_target_modules": "q_proj"}
    (loss,) = train(groups(2), text, tmp_path / "run", **options)
    (whole,) = train(groups(2), text, tmp_path / "whole", **options | {"load_in_4bit": False})
    assert loss == approx(whole, abs=0.05) and loss != whole


def test_an_adapter_on_the_router_leaves_its_loss_or_is_refused(groups, text, tmp_path):
    options = {"model": causal_sweep.save(tmp_path / "m", "jamba"), "use_fsdp": True}
    options |= {"max_steps": 1, "max_length": 16}
    train(groups(2), text, tmp_path / "full", **options)
    result = attempt(groups(2), text, tmp_path / "lora", **options, lora_rank=4)
    if version("transformers").startswith("5.17."):
        assert "for the router's logits" in str(result)
    else:
        expected = metrics(tmp_path / "full", "aux_loss")
        assert metrics(tmp_path / "lora", "aux_loss") == approx(expected) and all(expected)


def test_the_routers_loss_does_not_depend_on_the_batch():
    options = {"output_router_logits": True, "num_hidden_layers": 2, "initializer_range": 0.5}
    build, rows = build_of(tiny.model("mixtral", **options)), rows_of(5, 31, 2, 17)
    together = build.loss(build.model, collate(rows, build.collate_config)).auxiliary
    *_, expected = causal_sweep.row_by_row(tiny.model("mixtral", **options), rows)
    assert together / sum((labels >= 0).sum() for _, labels in rows) == approx(expected)


def test_the_default_adapter_leaves_out_what_peft_refuses(groups, text, tmp_path):
    options = {"model": causal_sweep.save(tmp_path / "m", "nemotron_h"), "use_fsdp": True}
    train(groups(2), text, tmp_path / "run", lora_rank=2, max_steps=1, max_length=16, **options)
    names = " ".join(load_file(tmp_path / "run/model/adapter_model.safetensors"))
    assert "mixer.in_proj" in names and "mixer.out_proj" not in names
