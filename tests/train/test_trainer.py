"""The built-in trainer from data to a saved model, on live ranks."""

import json

import pytest
import tiny
import torch
from peft import PeftModel
from processes import launcher, metrics, record
from pytest import approx
from safetensors.torch import load_file
from selection import sampled
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training import (
    STRATEGIES,
    attempt,
    load,
    mean_loss,
    plain_training,
    sharding,
    train,
    trainer_of,
)
from transformers import AutoTokenizer

from launcher.model.load import StoredWeights

IDS = torch.arange(5, 45)[None]


@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize("rows", sampled([21, 17], 17))
def test_the_split_of_the_batch_does_not_matter(groups, model, tmp_path, rows, tuned):
    pairs, runs = tiny.write_pairs(tmp_path / "pairs.jsonl", rows), []
    for ranks, batch, passes in [(1, 8, 1), (2, 2, 2), (4, 1, 2)]:
        sizes = {"batch_size": batch, "gradient_accumulation_steps": passes, "epochs": 2}
        train(
            groups(ranks),
            pairs,
            tmp_path / str(ranks),
            model=model,
            use_fsdp=True,
            tuned=tuned,
            **sizes,
        )
        runs.append(
            {
                key: metrics(tmp_path / str(ranks), key)
                for key in ("loss", "learning_rate", "tokens")
            }
        )
    assert len(runs[0]["loss"]) == 6
    assert runs == [runs[0] | {"loss": approx(runs[0]["loss"], abs=1e-5)}] * 3


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "family",
    sampled(["llama", "qwen2", "gpt2", "opt", "gemma", "gemma2", "mixtral"], "llama", "gpt2"),
)
def test_model_families_train_and_export(groups, pairs, tmp_path, family, version):
    folder, out = tiny.save(tmp_path / "model", family, num_hidden_layers=2), tmp_path / "run"
    losses = train(
        groups(2), pairs, out, model=folder, fsdp_version=version, max_steps=2, learning_rate=1e-4
    )
    expected, _, reference = plain_training(folder, pairs, 8, metrics(out, "learning_rate"))
    exported = load(out / "model")
    assert losses == approx(expected, abs=1e-5)
    torch.testing.assert_close(exported(IDS).logits, reference(IDS).logits, atol=1e-4, rtol=0)
    assert exported.get_input_embeddings().weight is exported.get_output_embeddings().weight
    assert (
        load_file(out / "model/model.safetensors").keys()
        == load_file(folder / "model.safetensors").keys()
    )
    assert json.loads((out / "model/config.json").read_text()) == json.loads(
        (folder / "config.json").read_text()
    )
    assert AutoTokenizer.from_pretrained(out / "model").chat_template == tiny.TEMPLATE


def _parameters_read(data, options):
    sizes, read = [], StoredWeights.read
    StoredWeights.read = lambda *arguments: (
        sizes.append((rows := read(*arguments)).numel()),
        rows,
    )[1]
    try:
        run, _ = trainer_of(data, options)
    finally:
        StoredWeights.read = read
    return sum(sizes) / run.stats.parameters


def test_each_rank_reads_only_its_own_shard(groups, model, pairs):
    ranks = groups(4)
    shares = ranks.run(
        _parameters_read, pairs, {"model": model, "use_fsdp": True, "device": ranks.device}
    )
    assert shares == approx([0.25] * 4, abs=0.01) and sum(shares) == approx(1)


@pytest.fixture(scope="module")
def lora_alone(groups, model, pairs, tmp_path_factory):
    """The options of a LoRA run, and its losses in one process."""
    options = {
        "model": model,
        "lora_rank": 4,
        "max_steps": 3,
        "eval_data": pairs,
        "learning_rate": 0.01,
    }
    return options, train(
        groups(1), pairs, tmp_path_factory.mktemp("alone"), batch_size=8, **options
    )


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("strategy", sampled(STRATEGIES, "HYBRID_SHARD"))
def test_lora_under_every_strategy(groups, model, pairs, lora_alone, tmp_path, strategy, version):
    options, alone = lora_alone
    losses = train(
        groups(4), pairs, tmp_path / "run", batch_size=2, **sharding(strategy, version), **options
    )
    assert losses == approx(alone, abs=1e-5)
    (eval_loss,) = metrics(tmp_path / "run", "eval_loss")
    adapted = PeftModel.from_pretrained(load(model), tmp_path / "run/model")
    assert mean_loss(adapted, model, pairs) == approx(eval_loss, abs=1e-5)
    assert eval_loss < mean_loss(load(model), model, pairs) - 0.01


def _dtypes(data, options):
    _, trainer = trainer_of(data, options)
    return {(parameter.requires_grad, parameter.dtype) for parameter in trainer.model.parameters()}


@pytest.mark.parametrize("version", sampled([1, 2], 2))
def test_frozen_weights_keep_their_dtype_and_stay_out_of_checkpoints(
    groups, pairs, tmp_path, version
):
    ranks, folder = groups(2), tiny.save(tmp_path / "model", dtype=torch.bfloat16)
    options = {"model": folder, "lora_rank": 2, "mixed_precision": "bf16", "fsdp_version": version}
    options["fsdp_activation_checkpointing"] = True
    found = ranks.run(_dtypes, pairs, options | {"device": ranks.device})[0]
    assert found == {(False, torch.bfloat16), (True, torch.float32)}
    train(ranks, pairs, tmp_path / "run", max_steps=2, save_at_end=True, **options)
    reader = torch.distributed.checkpoint.FileSystemReader(
        tmp_path / "run/checkpoints/step-2/state"
    )
    assert all(".lora_" in key for key in reader.read_metadata().state_dict_metadata)


@pytest.mark.full
def test_export_and_merge(groups, model, pairs, tmp_path):
    run = tmp_path / "run"
    train(
        groups(2),
        pairs,
        run,
        model=model,
        use_fsdp=True,
        lora_rank=4,
        save_at_end=True,
        learning_rate=0.01,
    )
    expected = PeftModel.from_pretrained(load(model), run / "model")(IDS).logits
    assert not torch.allclose(expected, load(model)(IDS).logits, atol=1e-3)
    launcher("export", run / "checkpoints/step-3", tmp_path / "adapter").ok()
    assert torch.equal(
        PeftModel.from_pretrained(load(model), tmp_path / "adapter")(IDS).logits, expected
    )
    for index, source in enumerate([run, run / "model"]):
        launcher("export", source, tmp_path / str(index), "--merge").ok()
        torch.testing.assert_close(
            load(tmp_path / str(index))(IDS).logits, expected, atol=1e-5, rtol=0
        )
    assert launcher("export", run, tmp_path / "0").status == 2


def test_pretrained_weights_depend_on_the_seed_alone(groups, model, text, tmp_path):
    runs = [(1, {}), (2, {"fsdp_version": 1}), (4, sharding("HYBRID_SHARD", 2)), (1, {"seed": 7})]
    embeddings = []
    for index, (ranks, options) in enumerate(runs):
        source = {
            "model": model / "config.json",
            "tokenizer": model,
            "task": "pretrain",
            "max_length": 32,
        }
        train(
            groups(ranks),
            text,
            tmp_path / str(index),
            max_steps=1,
            learning_rate=0,
            **source,
            **options,
        )
        embeddings.append(
            torch.cat([p.flatten() for p in load(tmp_path / f"{index}/model").parameters()])
        )
    assert [torch.equal(each, embeddings[0]) for each in embeddings] == [True, True, True, False]


@pytest.mark.parametrize("rows", [1, 11])
def test_evaluation_counts_every_row_once(groups, model, pairs, tmp_path, rows):
    held_out, out = tiny.write_pairs(tmp_path / "held.jsonl", rows), tmp_path / "run"
    options = {
        "eval_data": held_out,
        "eval_steps": 2,
        "eval_on_start": True,
        "fsdp_sharding_strategy": 2,
    }
    losses = train(groups(4), pairs, out, model=model, batch_size=2, **options)
    assert [row["step"] for row in metrics(out) if "eval_loss" in row] == [2, 3]
    assert record(out)["eval_on_start"]["eval_loss"] == approx(
        mean_loss(load(model), model, held_out), abs=1e-5
    )
    assert metrics(out, "eval_loss")[-1] == approx(
        mean_loss(load(out / "model"), model, held_out), abs=1e-5
    )
    assert losses == approx(
        plain_training(model, pairs, 8, metrics(out, "learning_rate"))[0], abs=1e-5
    )


def test_tensorboard_trace_and_the_saved_dtype(groups, pairs, tmp_path):
    folder, out = tiny.save(tmp_path / "model", dtype=torch.bfloat16), tmp_path / "run"
    losses = train(
        groups(2),
        pairs,
        out,
        model=folder,
        use_fsdp=True,
        epochs=2,
        report_to="tensorboard",
        trace=True,
    )
    events = EventAccumulator(str(out / "trackers/fsdp-launcher")).Reload()
    assert [event.value for event in events.Scalars("loss")] == approx(losses)
    assert "FSDP::all_gather" in (out / "trace.json").read_text()
    assert load(out / "model").dtype is torch.bfloat16


def test_the_schedule_reaches_the_steps(groups, model, pairs, tmp_path):
    train(groups(1), pairs, tmp_path, model=model, warmup_steps=2, max_steps=5)
    assert metrics(tmp_path, "learning_rate") == approx([1.5e-3, 3e-3, 3e-3, 2e-3, 1e-3])


def test_a_loss_that_is_not_finite_stops_the_run(groups, model, pairs, tmp_path):
    failure = attempt(
        groups(2),
        pairs,
        tmp_path,
        model=model,
        use_fsdp=True,
        learning_rate=1e30,
        save_steps=1,
        epochs=3,
    )
    assert failure.exit_status == 1 and "not finite" in str(failure)
    assert record(tmp_path)["status"] == "failed"
    assert (tmp_path / "checkpoints/step-1").exists() and not (tmp_path / "model").exists()


def test_another_run_is_never_overwritten_unasked(groups, model, pairs, tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/notes.txt").write_text("mine")
    first = train(groups(1), pairs, tmp_path, model=model)
    assert "holds another run" in str(attempt(groups(1), pairs, tmp_path, model=model))
    assert metrics(tmp_path, "loss") == first
    assert (
        len(train(groups(1), pairs, tmp_path, model=model, max_steps=1, overwrite_output_dir=True))
        == 1
    )
    own_model = attempt(
        groups(1), pairs, tmp_path, model=tmp_path / "model", overwrite_output_dir=True
    )
    assert "would replace it" in str(own_model)
    assert (tmp_path / "logs/notes.txt").exists() and (tmp_path / "model").exists()


def test_evaluation_data_in_the_training_folder_is_held_out(groups, model, tmp_path):
    for name, rows in {"train": 8, "valid": 5}.items():
        tiny.write_pairs(tmp_path / f"{name}.jsonl", rows)
    options = {"model": model, "eval_data": tmp_path / "valid.jsonl", "batch_size": 1}
    assert len(train(groups(1), tmp_path, tmp_path / ".run", **options)) == 8


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batch_size": 30}, "too little data"),
        ({"max_length": 999}, "256 positions"),
        ({"lora_rank": 2, "lora_target_modules": "q_proj,query"}, "query matches no module"),
        ({"report_to": "nowhere"}, "not installed"),
    ],
)
def test_refusals_before_the_model_loads(groups, model, pairs, tmp_path, options, words):
    assert words in str(attempt(groups(1), pairs, tmp_path / "run", model=model, **options))
    assert not (tmp_path / "run").exists()


def test_remote_code_needs_its_flag(groups, pairs, tmp_path):
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "--trust_remote_code" in str(attempt(groups(1), pairs, tmp_path / "run", model=tmp_path))
    assert not (tmp_path / "ran").exists()
