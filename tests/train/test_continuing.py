"""New tokens, and new work that starts from old: adapters, runs, earlier steps and the best one."""

import json
import os
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from audits import jsonl, turns
from peft import LoraConfig, PeftModel, get_peft_model
from processes import launcher, metrics, record
from pytest import approx
from safetensors.torch import load_file
from training import attempt, cut_back, load, mean_loss, train
from transformers import AutoTokenizer

from launcher.cli import main
from launcher.runs.files import read_lines

NEW = "<a>,<b>,<c>,<d>"  # the tiny model has room for two


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    path = tmp_path_factory.mktemp("tagged") / "tagged.jsonl"
    path.write_text(jsonl({"prompt": f"{row}?", "completion": "<d>yes<c>"} for row in range(8)))
    return path


def steps_in(folder):
    return sorted(int(path.name[5:]) for path in (folder / "checkpoints").glob("step-*"))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        pytest.param("llama", {"fsdp_version": 2}, marks=pytest.mark.full),
        pytest.param(
            "llama",
            {"fsdp_version": 1, "lora_rank": 2, "fsdp_use_orig_params": True},
            marks=pytest.mark.full,
        ),
        ("llama", {"fsdp_version": 2, "lora_rank": 2, "fsdp_cpu_ram_efficient_loading": False}),
        pytest.param("qwen3_5", {"fsdp_version": 2, "lora_rank": 2}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_new_tokens_start_at_the_mean_and_are_learned(groups, tagged, tmp_path, family, options):
    source = tiny.save(
        tmp_path / "source", family, num_hidden_layers=2, tie_word_embeddings=family == "llama"
    )
    run, evaluated = tmp_path / "run", {"eval_data": tagged, "eval_on_start": True}
    train(groups(2), tagged, run, model=source, add_tokens=NEW, max_steps=2, **evaluated, **options)
    result, grown = run / "model", load(source)
    grown.resize_token_embeddings(size := len(AutoTokenizer.from_pretrained(result)))
    for layer in (grown.get_input_embeddings(), grown.get_output_embeddings()):
        layer.weight.data[261:] = layer.weight.data[:261].mean(0)
    assert mean_loss(grown, result, tagged) == approx(
        record(run)["eval_on_start"]["eval_loss"], abs=1e-5
    )
    expected = approx(metrics(run, "eval_loss")[0], abs=1e-5)
    if "lora_rank" in options:
        assert mean_loss(PeftModel.from_pretrained(grown, result), result, tagged) == expected
        result = tmp_path / "merged"
        assert main(["export", str(run), str(result), "--merge"]) == 0
    trained = load(result)
    assert mean_loss(trained, result, tagged) == expected
    rows = trained.get_output_embeddings().weight
    assert len(rows) == size > 262 and not torch.allclose(rows[-1], rows[-2])
    assert (rows is trained.get_input_embeddings().weight) == (family == "llama")


@pytest.mark.full
def test_frozen_bf16_weights_beside_a_tied_pair_that_is_trained(groups, tagged, tmp_path):
    source = tiny.save(tmp_path / "source", dtype=torch.bfloat16, num_hidden_layers=2)
    options = {
        "model": source,
        "lora_rank": 2,
        "lora_modules_to_save": "lm_head",
        "mixed_precision": "bf16",
    }
    runs = [
        train(groups(2), tagged, tmp_path / str(v), fsdp_version=v, max_steps=3, **options)
        for v in (1, 2)
    ]
    assert runs[0] == approx(runs[1], abs=0.02) and runs[0][2] < runs[0][0] - 0.1


@pytest.mark.full
def test_a_tokenizer_that_is_too_large_grows_the_model_only_if_the_data_needs_it(
    groups, tagged, pairs, tmp_path
):
    source = tiny.save(tmp_path / "source", num_hidden_layers=1)
    tiny.tokenizer(more_special=NEW.split(",")).save_pretrained(source)
    for data, rows in ((pairs, 261), (tagged, 263)):
        train(groups(1), data, tmp_path / str(rows), model=source, max_steps=1)
        assert len(load(tmp_path / f"{rows}/model").lm_head.weight) == rows


def test_a_base_model_learns_to_chat_and_to_stop(groups, tmp_path, capsys):
    source = tiny.save(tmp_path / "source", num_hidden_layers=2)
    (source / "chat_template.jinja").unlink()
    (tmp_path / "chat.jinja").write_text(tiny.TEMPLATE.replace("<end>", "<done>"))
    chats = ({"messages": turns(("user", str(row)), ("assistant", "<a>ok"))} for row in range(10))
    (tmp_path / "chats.jsonl").write_text(jsonl(chats))
    options = {
        "chat_template": tmp_path / "chat.jinja",
        "add_tokens": "<a>,<b>,<done>",
        "eos_token": "<done>",
    }
    options |= {
        "lora_rank": 4,
        "learning_rate": 0.02,
        "max_steps": 30,
        "eval_fraction": 0.3,
        "eval_on_start": True,
    }
    train(
        groups(2),
        tmp_path / "chats.jsonl",
        run := tmp_path / "run",
        model=source,
        use_fsdp=True,
        eval_samples=3,
        batch_size=1,
        **options,
    )
    samples = read_lines(run / "samples.jsonl")
    assert [(each["step"], each["stopped"]) for each in samples] == [(0, False)] * 3 + [
        (30, True)
    ] * 3
    assert all(each["answer"] == each["expected"] == "<a>ok<done>" for each in samples[3:])
    assert samples[0]["prompt"].endswith("<done>\n<start>assistant\n")
    assert AutoTokenizer.from_pretrained(run / "model").eos_token == "<done>"
    assert main(["generate", str(run), "--prompt", "x"]) == 0
    out, err = capsys.readouterr()
    assert out == "<a>ok\n" and "stopped by itself at <done>" in err
    assert (
        main(["generate", str(run / "model"), "--prompt", "x", "--max_new_tokens", "2", "--json"])
        == 0
    )
    out, err = capsys.readouterr()
    assert (json.loads(out)["answer"], json.loads(out)["stopped"]) == (
        "<a>o",
        False,
    ) and "did not stop" in err


def test_tune_continue_go_back_and_end_with_the_best(groups, model, pairs, tagged, tmp_path):
    first, second, ranks = tmp_path / "first", tmp_path / "second", groups(2)
    train(
        ranks,
        tagged,
        first,
        model=model,
        use_fsdp=True,
        lora_rank=2,
        add_tokens=NEW,
        max_steps=3,
        eval_data=tagged,
    )

    options = {
        "eval_data": tagged,
        "eval_steps": 1,
        "save_steps": 1,
        "save_total_limit": 0,
        "max_steps": 4,
    }
    losses = train(ranks, pairs, second, model=first, fsdp_version=1, eval_on_start=True, **options)
    assert record(second)["eval_on_start"]["eval_loss"] == approx(
        metrics(first, "eval_loss")[0], abs=1e-5
    )
    assert (
        load_file(first / "model/adapter_model.safetensors").keys()
        == load_file(second / "model/adapter_model.safetensors").keys()
    )
    assert "another lora_rank" in str(
        attempt(ranks, pairs, tmp_path / "no", model=first, lora_rank=4)
    )

    back = {
        "resume_from_checkpoint": second / "checkpoints/step-2",
        "shards": 2,
        "learning_rate": 0.3,
    }
    branch = train(
        ranks, [], second, max_steps=4, save_total_limit=1, load_best_model_at_end=True, **back
    )
    assert branch[:3] == losses[:3] and branch[3] != losses[3]
    aside = second / "branches/1"
    assert (metrics(aside, "loss"), steps_in(aside)) == (losses, [3, 4]) and (
        aside / "model"
    ).is_dir()
    assert train(ranks, [], second, max_steps=5, **back)[:4] == branch, "the same command goes on"

    evaluations = metrics(second, "eval_loss")
    best = evaluations.index(min(evaluations)) + 1
    assert best < 4 and steps_in(second) == [best, 5] and not (second / "branches/2").exists()
    for index, source in enumerate([second, second / "model"]):
        assert main(["export", str(source), str(merged := tmp_path / str(index)), "--merge"]) == 0
        assert mean_loss(load(merged), merged, tagged) == approx(min(evaluations), abs=1e-5)


def test_going_on_in_a_new_folder_leaves_the_old_run_alone(groups, model, pairs, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    losses = train(groups(2), pairs, old, model=model, use_fsdp=True, max_steps=4, save_steps=2)
    before = {path: path.stat().st_mtime_ns for path in old.rglob("*")}
    back = {"resume_from_checkpoint": old / "checkpoints/step-2", "shards": 2}
    for _ in range(2):
        assert train(groups(2), [], new, **back) == losses
    assert {path: path.stat().st_mtime_ns for path in old.rglob("*")} == before
    assert "holds another run" in str(
        attempt(groups(2), [], old, resume_from_checkpoint=new / "checkpoints/step-4")
    )
    assert "no checkpoint at" in str(
        attempt(groups(2), [], new, resume_from_checkpoint=old / "step-9")
    )
    assert "would replace it" in str(
        attempt(groups(2), pairs, old, model=old, overwrite_output_dir=True)
    )
    train(
        groups(2),
        pairs,
        tmp_path / "next",
        model=old,
        use_fsdp=True,
        max_steps=1,
        eval_data=pairs,
        eval_on_start=True,
    )
    assert record(tmp_path / "next")["eval_on_start"]["eval_loss"] == approx(
        mean_loss(load(old / "model"), model, pairs), abs=1e-5
    )


def test_early_stopping_and_the_best_survive_a_resume(groups, model, pairs, tagged, tmp_path):
    options = {
        "eval_data": tagged,
        "eval_steps": 1,
        "save_steps": 1,
        "save_total_limit": 0,
        "max_steps": 30,
    }
    options |= {
        "early_stopping_patience": 2,
        "load_best_model_at_end": True,
        "learning_rate": 0.03,
        "use_fsdp": True,
    }
    losses = train(groups(2), pairs, whole := tmp_path / "whole", model=model, **options)
    assert record(whole)["stopped_early"] and len(losses) == record(whole)["best_step"] + 2 < 30
    for step in (len(losses) - 1, len(losses)):
        run = cut_back(whole, tmp_path / str(step), step)
        assert train(groups(2), pairs, run, resume=True, **options) == losses
        assert mean_loss(load(run / "model"), model, tagged) == approx(
            min(metrics(whole, "eval_loss")), abs=1e-5
        )


def test_an_adapter_from_plain_peft_trains_on(groups, model, pairs, tmp_path):
    config = LoraConfig(
        r=2,
        target_modules=["q_proj", "up_proj"],
        rank_pattern={"up_proj": 3},
        modules_to_save=["norm"],
        use_rslora=True,
        init_lora_weights=False,
    )
    (theirs := get_peft_model(load(model), config)).save_pretrained(tmp_path / "theirs")
    train(
        groups(2),
        pairs,
        tmp_path / "run",
        model=tmp_path / "theirs",
        use_fsdp=True,
        max_steps=1,
        eval_data=pairs,
        eval_on_start=True,
    )
    assert record(tmp_path / "run")["eval_on_start"]["eval_loss"] == approx(
        mean_loss(theirs, model, pairs), abs=1e-5
    )
    ours = PeftModel.from_pretrained(load(model), tmp_path / "run/model")
    assert [mean_loss(ours, model, pairs)] == approx(
        metrics(tmp_path / "run", "eval_loss"), abs=1e-5
    )


@pytest.mark.full
@pytest.mark.ranks
def test_a_hub_models_commit_is_held_on_resume_and_merge(model, pairs, tmp_path):
    repository, run = Path(os.environ["HF_HOME"], "hub/models--tiny--moving"), tmp_path / "run"
    old, new = "a" * 40, "b" * 40
    shutil.copytree(model, repository / "snapshots" / old)
    tiny.save(repository / "snapshots" / new, num_hidden_layers=2, initializer_range=0.5)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(old)
    words = [
        "train",
        pairs,
        "--model",
        "tiny/moving",
        "--output_dir",
        run,
        "--lora_rank",
        2,
        "--resume",
    ]
    words += ["--num_processes", 1, "--device", "cpu", "--eval_data", pairs]
    launcher(*words, "--max_steps", 1).ok()
    (repository / "refs/main").write_text(new)
    launcher(*words, "--max_steps", 2).ok()
    launcher("export", run, tmp_path / "merged", "--merge").ok()
    assert record(run)["model_commit"] == old
    assert mean_loss(load(tmp_path / "merged"), model, pairs) == approx(
        metrics(run, "eval_loss")[-1], abs=1e-5
    )
    assert metrics(run, "eval_loss")[-1] == approx(mean_loss(load(model), model, pairs), abs=0.1)
    refused = launcher(*words, "--model_revision", new, "--dry_run")
    assert refused.status == 2 and "another model revision" in refused.output


def test_a_base_that_was_replaced_or_would_be_is_refused(groups, model, pairs, tmp_path, capsys):
    base, lora, ranks = tmp_path / "base", tmp_path / "lora", groups(1)
    train(ranks, pairs, base, model=model, max_steps=2, save_steps=1)
    train(ranks, pairs, lora, model=base, lora_rank=2, max_steps=1, save_steps=1)
    assert "would replace it" in str(
        attempt(ranks, pairs, base, model=lora, overwrite_output_dir=True)
    )
    back = {"resume_from_checkpoint": base / "checkpoints/step-1"}
    for rate in (0.01, 0.02):
        train(ranks, [], base, learning_rate=rate, **back)
    assert (base / "branches/2/model").is_dir(), "another rate is another try"
    assert "another set of frozen weights" in str(
        attempt(ranks, [], lora, resume=True, max_steps=2)
    )
    for words in (["export", lora, tmp_path / "out", "--merge"], ["generate", lora, "--prompt=a"]):
        assert main(list(map(str, words))) == 2 and "other weights" in capsys.readouterr().err


def test_the_users_files_in_a_run_folder_stay(groups, model, pairs, tmp_path):
    data, notes = tmp_path / "samples.jsonl", tmp_path / "branches/mine/notes"
    shutil.copy(pairs, data), notes.parent.mkdir(parents=True), notes.touch()
    for _ in range(2):
        train(
            groups(1),
            data,
            tmp_path,
            model=model,
            max_steps=1,
            save_steps=1,
            overwrite_output_dir=True,
        )
    (card := tmp_path / "model/README.md").write_text("mine")
    train(groups(1), data, tmp_path, resume=True, max_steps=2)
    refusal = attempt(groups(1), data, tmp_path, resume=True, eval_data=data, eval_samples=1)
    assert "which no run has made" in str(refusal)
    assert (data.read_text(), card.read_text(), notes.exists()) == (pairs.read_text(), "mine", True)


@pytest.mark.parametrize("kind", ["pissa", "embedding"])
def test_an_adapter_that_changes_its_base_is_refused(groups, model, pairs, tmp_path, kind):
    options = (
        {"init_lora_weights": kind} if kind == "pissa" else {"target_modules": ["embed_tokens"]}
    )
    theirs = get_peft_model(load(model), LoraConfig(r=2, **options))
    theirs.get_input_embeddings().weight.data += 1
    theirs.save_pretrained(tmp_path / "theirs", save_embedding_layers=kind != "pissa")
    refusal = attempt(groups(1), pairs, tmp_path / "run", model=tmp_path / "theirs")
    assert ("init_lora_weights" if kind == "pissa" else "holds another") in str(refusal)


def test_an_export_of_a_run_is_its_result_in_its_prompt_form(
    groups, model, pairs, tmp_path, capsys
):
    old, new, out = tmp_path / "old", tmp_path / "new", tmp_path / "out"
    options = {"eval_data": pairs, "eval_steps": 1, "load_best_model_at_end": True, "save_steps": 1}
    train(groups(1), pairs, old, model=model, max_steps=1, **options)
    back = {"resume_from_checkpoint": old / "checkpoints/step-1", "learning_rate": 3.0}
    train(groups(1), [], new, max_steps=3, **back)
    assert record(new)["best_step"] == 1 and main(["export", str(new), str(out)]) == 0
    assert (out / "model.safetensors").read_bytes() == (
        new / "model/model.safetensors"
    ).read_bytes()
    capsys.readouterr()
    assert main(["generate", str(out), "--prompt=cat", "--max_new_tokens=1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["prompt"] == "cat"
