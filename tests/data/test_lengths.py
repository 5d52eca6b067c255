"""Long rows stay whole, and only a length that the user gave cuts them."""

import json
import os
import shutil

import numpy as np
import pytest
import tiny
import torch
from audits import dry_run, jsonl, loaded, marked, remarks, turns
from processes import metrics, record
from pytest import approx
from training import load as load_model
from training import mean_loss, prepared, train

from launcher.data.loader import CollateConfig, collate
from launcher.runs.checkpoints import Checkpoint

LENGTHS = [40, 1100, 1500, 2048]
PAIRS = [{"prompt": "a" * 20, "completion": "b" * (length - 21)} for length in LENGTHS]


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    return tiny.save(folder, num_hidden_layers=1, max_position_embeddings=2048)


@pytest.fixture
def audited(long_model, tmp_path):
    def audit(rows, *flags):
        (tmp_path / "a.jsonl").write_text(jsonl(rows))
        words = [tmp_path / "a.jsonl", "--model", long_model, "--batch_size", 1, *flags]
        return dry_run(*words, "--dry_run_rows", 999)[1]

    return audit


def lengths_of(audit):
    return [len(each["input_ids"]) for each in audit["samples"]]


def test_rows_stay_whole_up_to_the_models_limit(audited):
    audit = audited(PAIRS)
    assert lengths_of(audit) == LENGTHS and not audit["diagnostics"]
    packed = audited([*PAIRS, *PAIRS[:1] * 9], "--packing")
    assert (packed["tokens"], packed["packs"]) == (sum(LENGTHS) + 9 * 40, 4)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a", "completion": "b" * 2047},
        {"messages": turns(("user", "a" * 2027), ("assistant", "b"))},
        {"input_ids": [5] * 2049, "labels": [-100] + [5] * 2048},
    ],
    ids=["pair", "chat", "labelled"],
)
def test_a_row_past_the_models_limit_is_refused_with_its_line(audited, row):
    (refusal,) = audited([row])["diagnostics"]
    assert (refusal["severity"], refusal["line"]) == ("error", 1)
    assert "2,049 tokens, and the model has 2,048" in refusal["message"]
    assert lengths_of(audited([row], "--max_length", 2048)) == [2048]


def test_a_cut_gives_the_share_of_tokens_that_is_lost(load, monkeypatch):
    monkeypatch.setattr("launcher.data.tokenize._WINDOW_CHARACTERS", 150)
    all_prompt = {"prompt": "a" * 310, "completion": "b"}
    data = load("a.jsonl", jsonl([*PAIRS, all_prompt]), 100)
    assert data.train.lengths.tolist() == [40, 100, 100, 100]
    assert (
        "4 rows cut at 100 tokens, which loses 4,660 of 5,000 tokens (93.2%)"
        in remarks(data, "rows-cut")[0]
    )


@pytest.mark.parametrize(("flags", "block"), [([], 2048), (["--max_length", 512], 512)])
def test_documents_of_tokens_go_on_in_the_next_block(audited, flags, block):
    documents = [np.random.default_rng(n).integers(3, 250, n).tolist() for n in (5000, 30, 1024)]
    audit = audited([{"input_ids": d, "attention_mask": [1] * len(d)} for d in documents], *flags)
    blocks = [d[start : start + block] for d in documents for start in range(0, len(d), block)]
    assert audit["samples"] == [{"input_ids": b, "labels": [-100, *b[1:]]} for b in blocks]
    assert not audit["diagnostics"]


def test_text_keeps_its_blocks(audited):
    assert lengths_of(audited([{"text": "a" * 3071}])) == [1024] * 3


def test_many_short_texts_lose_no_ends(tmp_path):
    files = [tmp_path / f"{index}.txt" for index in range(6)]
    for path, length in zip(files, [149, 149, 149, 149, 99, 29], strict=True):
        path.write_text("a" * length)
    data = loaded(files, tmp_path / "cache", max_length=100)
    assert data.train.lengths.tolist() == [100, 50] * 4 + [100, 30] and not data.remarks


def test_cuda_graphs_shapes_hold_the_longest_row_of_any_set(long_model, tmp_path):
    (tmp_path / "a.jsonl").write_text(jsonl(PAIRS[:2] * 4))
    (tmp_path / "b.jsonl").write_text(jsonl(PAIRS[:3]))
    options = {"model": long_model, "eval_data": tmp_path / "b.jsonl", "device": "cpu"}
    run = prepared(tmp_path / "a.jsonl", options)
    length = run.rearranged(run.placement, run.recipe).spec.max_length
    batch = collate(
        run.data.evaluation[""].read(range(3)), CollateConfig(False, length, for_cuda_graphs=True)
    )
    assert batch.inputs["attention_mask"].sum(1).tolist() == LENGTHS[:3] and length == 1500


def test_whole_rows_have_the_loss_of_plain_pytorch(groups, long_model, tmp_path):
    (data := tmp_path / "a.jsonl").write_text(jsonl(PAIRS))
    options = {"model": long_model, "use_fsdp": True, "batch_size": 2, "max_steps": 1}
    with torch.no_grad():
        expected = mean_loss(load_model(long_model), long_model, data)
    assert train(groups(2), data, tmp_path / "run", **options) == approx([expected], abs=1e-5)


def as_a_release_wrote_it(run):
    """Releases cut at 1,024 tokens, and recorded that no length was given."""
    default = {"value": None, "source": "default", "where": "default", "overrode": []}
    (saved := record(run))["recipe"]["max_length"] = default
    (run / "run.json").write_text(json.dumps(saved))
    for folder in list(run.glob("checkpoints/step-*")):
        facts = Checkpoint(folder).manifest() | {"tokens_version": 3}
        del facts["sha256"], facts["format_version"]
        folder.rename(Checkpoint(folder).partial)
        Checkpoint(folder).commit(**facts)


@pytest.mark.parametrize("steps", [1, 2], ids=["inside-an-epoch", "at-its-end"])
def test_a_released_run_does_not_resume_with_other_rows_held_out(groups, model, tmp_path, steps):
    """An edit that keeps the file's time stands for a release that read the file otherwise."""
    rows = [{"prompt": "?", "completion": f"row {number}"} for number in range(10)]
    (data := tmp_path / "a.jsonl").write_text(jsonl(rows))
    options = {"model": model, "batch_size": 4, "eval_rows": 2, "save_at_end": True}
    train(groups(1), data, run := tmp_path / "run", max_steps=steps, **options)
    as_a_release_wrote_it(run)
    trained = marked(loaded(data, tmp_path / "cache", eval_rows=2))

    def resumed(rows):
        data.write_text(jsonl(rows))
        os.utime(data, (0, 0))
        status, audit = dry_run("--resume", "--output_dir", run, "--max_steps", 3)
        return status, {each["code"]: each["message"] for each in audit["diagnostics"]}

    status, found = resumed(rows[1:])
    assert set(marked(loaded(data, tmp_path / "cache", eval_rows=2))) - set(trained)
    assert status == 2 and "may now be held out" in found["other-job"]
    corrected = [
        row | {"prompt": "!"} if f"?[{row['completion']}<eos>]" in trained else row for row in rows
    ]
    status, found = resumed(corrected)
    assert status == 0 and "tokens-corrected" in found


def test_a_released_run_keeps_its_length_through_every_resume(groups, long_model, tmp_path):
    (data := tmp_path / "a.jsonl").write_text(jsonl(PAIRS))
    options = {"model": long_model, "batch_size": 1, "max_length": 1024, "save_at_end": True}
    options |= {"lr_scheduler_type": "constant"}
    unbroken = train(groups(1), data, tmp_path / "whole", max_steps=3, **options)
    train(groups(1), data, run := tmp_path / "run", max_steps=1, **options)
    as_a_release_wrote_it(run)
    said = dry_run("--resume", "--output_dir", run, "--max_steps", 2)[1]["diagnostics"]
    assert [each["code"] for each in said] == ["rows-cut", "resume"]
    assert "max_length" not in said[-1]["message"]
    branch = {"resume_from_checkpoint": run / "checkpoints/step-1", "max_steps": 3}
    assert train(groups(1), [], tmp_path / "branch", **branch) == unbroken
    for steps in (2, 3):
        train(groups(1), [], run, resume=True, max_steps=steps, save_at_end=True)
    assert metrics(run, "loss") == unbroken
    shutil.rmtree(run / "checkpoints")
    anew = dry_run(data, "--model", long_model, "--output_dir", run, "--overwrite_output_dir")[1]
    assert anew["lengths"]["max"] == 2048
