"""Tensor and context parallelism, partial recomputation and QLoRA, against one plain process."""

import numpy as np
import pytest
import tiny
import torch
from peft import PeftModel
from processes import metrics, record
from pytest import approx
from selection import sampled
from training import (
    Collectives,
    attempt,
    batches_of,
    cut_back,
    encode_pairs,
    load,
    mean_loss,
    plain_training,
    summed_loss,
    trainer_of,
)
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from launcher.data.sampler import Mixture, Position, Sampler
from launcher.model.export import export
from launcher.planning.tracing import peak_of_a_step

TENSOR, CONTEXT = "parallelism_config_tp_size", "parallelism_config_cp_size"
FRACTION = "fsdp_activation_checkpointing_fraction"
ROWS = 4
MESHES = {
    "tensor": (2, {TENSOR: 2}),
    "context": (2, {CONTEXT: 2}),
    "half-recomputed": (2, {FRACTION: 0.5}),
    "tensor-sharded": (4, {TENSOR: 2, FRACTION: 0.5}),
    "context-of-4": (4, {CONTEXT: 4, FRACTION: 0.5}),
    "context-sharded": (4, {CONTEXT: 2, "fsdp_offload_params": True}),
    "tensor-context": (4, {TENSOR: 2, CONTEXT: 2}),
    "tensor-replicas": (4, {TENSOR: 2, "fsdp_sharding_strategy": "NO_SHARD"}),
    "context-replicas": (4, {CONTEXT: 2, "fsdp_sharding_strategy": "NO_SHARD"}),
}
FAMILIES = {
    "llama": {"intermediate_size": 46},  # a tensor rank's 23 rows shard unevenly
    "qwen3": {"tie_word_embeddings": False},
    "mistral": {"sliding_window": 8},
}
OTHERS = {"qwen2": {}, "gemma3_text": {"sliding_window": 8}, "phi3": {}, "mixtral": {}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        family: tiny.save(tmp_path_factory.mktemp(family), family, num_hidden_layers=2, **changes)
        for family, changes in (FAMILIES | OTHERS).items()
    }


def held_out(pairs):
    """Five rows, which no count of ranks divides."""
    if not (path := pairs.with_name("held-out.jsonl")).exists():
        tiny.write_pairs(path, rows=5)
    return path


def train(ranks, pairs, out, **options):
    """Steps of `ROWS` rows, with an evaluation after each, on a model that is shown to be split."""
    tensor, context = options.get(TENSOR, 1), options.get(CONTEXT, 1)
    data_ranks = ranks.size // tensor // context
    usual = {"use_fsdp": True, "max_steps": 3, "eval_data": held_out(pairs), "eval_steps": 2}
    usual |= {"batch_size": 1, "gradient_accumulation_steps": ROWS // data_ranks}
    assert attempt(ranks, pairs, out, **usual | options) == 0
    seen = record(out)["observed"]
    shards = context * (1 if options.get("fsdp_sharding_strategy") else data_ranks)
    assert seen["parameter_share"] == approx(seen["tensor_share"] / shards, abs=0.03)
    assert (seen["tensor_parallel_size"], seen["tensor_share"] < 0.95) == (tensor, tensor > 1)
    assert (seen["context_split"] or {"ranks": 1})["ranks"] == context
    assert len(seen["checkpointed_modules"]) == 2 * options.get(FRACTION, 0)
    return metrics(out, "loss")


@pytest.mark.parametrize(
    ("family", "mesh"),
    sampled(
        [
            *((family, mesh) for family in FAMILIES for mesh in list(MESHES)[:5]),
            *(("llama", mesh) for mesh in list(MESHES)[5:]),
            *((family, "tensor-context") for family in OTHERS),
        ],
        ("qwen3", "tensor"),
        ("mistral", "context"),
        ("llama", "half-recomputed"),
        ("llama", "tensor-context"),
    ),
)
def test_a_step_does_not_depend_on_the_split(groups, models, pairs, tmp_path, family, mesh):
    (size, options), model = MESHES[mesh], models[family]
    found = train(groups(size), pairs, tmp_path, model=model, **options)
    losses, norms, plain = plain_training(model, pairs, ROWS, metrics(tmp_path, "learning_rate"))
    assert found == approx(losses, abs=1e-5)
    assert metrics(tmp_path, "grad_norm") == approx(norms, abs=1e-4)
    expected = approx(mean_loss(plain, model, held_out(pairs)), abs=1e-5)
    assert metrics(tmp_path, "eval_loss")[-1] == expected
    assert mean_loss(load(tmp_path / "model"), model, held_out(pairs)) == expected


@pytest.mark.parametrize("options", [{}, {"lora_rank": 4}, {"optim": "adamw_8bit"}], ids=str)
@pytest.mark.full
def test_a_checkpoint_resumes_under_any_mesh(groups, tmp_path, pairs, options):
    model = tiny.save(tmp_path / "m", num_hidden_layers=2, intermediate_size=128, head_dim=32)
    job = {"model": model, "max_steps": 4, "save_steps": 1, "save_total_limit": 0, **options}
    unbroken = train(groups(2), pairs, run := tmp_path / "whole", **job)
    for step, mesh in enumerate([{TENSOR: 2}, {CONTEXT: 2, TENSOR: 1}, {CONTEXT: 1}], start=1):
        run = cut_back(run, tmp_path / str(step), step)
        found = train(groups(4), pairs, run, resume=True, **job, **mesh)
        assert found == approx(unbroken, abs=1e-4 if "optim" in options else 1e-5)


@pytest.mark.parametrize(
    ("family", "changes", "options", "words"),
    [
        ("gpt2", {}, {TENSOR: 2}, "no base_model_tp_plan"),
        ("llama", {"num_key_value_heads": 1}, {TENSOR: 2}, "num_key_value_heads: 1"),
        ("llama", {"intermediate_size": 45}, {TENSOR: 2}, "width of 45"),
        ("llama", {"num_attention_heads": 1, "num_key_value_heads": 1}, {CONTEXT: 2}, "heads"),
        ("glm4_moe", {"use_qk_norm": True}, {TENSOR: 2}, "leaves out q_norm"),
        ("llama", {}, {TENSOR: 2, "optim": "adamw_8bit"}, "multiple of 32 columns"),
        ("lfm2", {}, {CONTEXT: 2}, "needs packed rows"),
    ],
)
def test_what_a_model_cannot_do_is_refused(
    groups, pairs, tmp_path, family, changes, options, words
):
    model = tiny.save(tmp_path / "m", family, num_hidden_layers=2, **changes)
    refusal = attempt(groups(2), pairs, tmp_path / "out", model=model, use_fsdp=True, **options)
    assert words in str(refusal) and next(iter(options)) in str(refusal)


def _peak(text, options):
    return peak_of_a_step(trainer_of(text, options)[1])


def test_context_ranks_share_a_long_rows_activations(groups, text, tmp_path):
    model = tiny.save(tmp_path, num_hidden_layers=2, max_position_embeddings=2048)
    job = {"model": model, "use_fsdp": True, "max_length": 2048, "batch_size": 1}
    job |= {"device": groups(4).device}
    (alone,) = groups(1).run(_peak, text, job)
    assert max(groups(4).run(_peak, text, job | {CONTEXT: 4})) < 0.35 * alone


def in_4_bits(folder, **options):
    """By transformers and bitsandbytes alone."""
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )


def plain_qlora(folder, pairs, start, rates):
    """From the adapter at `start`. The losses and gradient norms."""
    model = PeftModel.from_pretrained(in_4_bits(folder), start, is_trainable=True).train()
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer, rows = (
        torch.optim.AdamW(trained, weight_decay=0.0),
        list(encode_pairs(folder, pairs)),
    )
    steps = Sampler(Mixture((len(rows),)), ROWS, seed=42).steps_from(Position())
    for rate, (items, _) in zip(rates, steps, strict=False):
        chosen = [rows[row] for row in np.concatenate(items)]
        loss = sum(summed_loss(model, *row) for row in chosen) / sum(
            (r[1] >= 0).sum() for r in chosen
        )
        loss.backward()
        yield loss.item(), torch.nn.utils.clip_grad_norm_(trained, 1.0).item()
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()


QLORA = {"load_in_4bit": True, "lora_rank": 4}


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
@pytest.mark.full
def test_qlora_is_that_of_bitsandbytes_and_peft(groups, pairs, tmp_path, family):
    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
    job = {"model": (model := tiny.save(tmp_path / "m", family, **sizes)), **QLORA}
    train(groups(2), pairs, start := tmp_path / "start", **job, max_steps=1, learning_rate=0)
    lean = {FRACTION: 1, "fsdp_offload_params": True}
    whole = {CONTEXT: 2, "fsdp_cpu_ram_efficient_loading": False}
    runs = {(2, "plain"): {}, (4, "lean"): lean, (4, "whole"): whole}
    for (size, name), options in runs.items():
        found = train(groups(size), pairs, out := tmp_path / name, **job, **options)
        if name == "plain":
            rates = metrics(out, "learning_rate")
            losses, norms = zip(*plain_qlora(model, pairs, start / "model", rates), strict=True)
        assert found == approx(losses, abs=1e-5)
        assert metrics(out, "grad_norm") == approx(norms, abs=1e-4)
    adapted = PeftModel.from_pretrained(in_4_bits(model), out / "model").train()
    found = mean_loss(adapted, model, held_out(pairs))
    assert found == approx(metrics(out, "eval_loss")[-1], abs=1e-5)


def _dtypes_of_gathers(pairs, options):
    run, trainer = trainer_of(pairs, options)
    with Collectives() as seen:
        trainer.forward_backward(batches_of(run, trainer, 2), 1)
    return seen.dtypes["allgather"]


def test_codes_are_gathered_as_bytes(groups, model, pairs):
    """As 16-bit floats some are NaNs, whose bits CUDA's copies do not keep."""
    options = {"model": model, "profile": "full_shard", "device": groups(2).device, **QLORA}
    assert groups(2).run(_dtypes_of_gathers, pairs, options) == [{torch.uint8}] * 2


def test_a_4_bit_checkpoint_trains_as_its_source_does_and_merges_to_16_bits(
    groups, pairs, tmp_path
):
    source = tiny.save(tmp_path / "m", dtype=torch.bfloat16, num_hidden_layers=2)
    in_4_bits(source).save_pretrained(packed := tmp_path / "4bit")
    in_4_bits(source, bnb_4bit_use_double_quant=True).save_pretrained(twice := tmp_path / "twice")
    for folder in (packed, twice):
        tiny.tokenizer().save_pretrained(folder)
    job = {"lora_rank": 4, "mixed_precision": "bf16", "save_steps": 2}
    expected = train(groups(2), pairs, tmp_path / "source", model=source, load_in_4bit=True, **job)
    out = tmp_path / "out"
    assert train(groups(2), pairs, out, model=packed, **job) == expected
    assert train(groups(2), pairs, tmp_path / "2", model=twice, **job) == approx(expected, abs=5e-3)
    again = cut_back(out, tmp_path / "again", 2)
    assert train(groups(2), pairs, again, resume=True) == groups(2).repeated(expected)

    export(out, merged := tmp_path / "merged", merge=True, dtype_name=None, trust_remote_code=False)
    assert {each.dtype for each in load(merged).parameters()} == {torch.bfloat16}
    found = mean_loss(load(merged).float(), source, held_out(pairs))
    assert found == approx(metrics(out, "eval_loss")[-1], abs=5e-3)
    assert "needs an adapter" in str(attempt(groups(2), pairs, tmp_path / "no", model=packed))
