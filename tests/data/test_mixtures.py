"""Several sources and packs on live ranks, their audit, and data from the Hub."""

import json
from itertools import islice

import numpy as np
import pytest
import tiny
from audits import dry_run, jsonl
from hub import hub_server
from processes import ROOT, metrics, python
from pytest import approx
from selection import sampled
from training import attempt, cut_back, encode_pairs, load, mean_loss, prepared, summed_loss, train


@pytest.fixture
def sources(tmp_path):
    return [
        tiny.write_pairs(tmp_path / f"{name}.jsonl", rows)
        for name, rows in {"a": 9, "b": 40}.items()
    ]


@pytest.mark.parametrize("packing", sampled([False, True], True))
def test_a_mixture_resumes_on_other_ranks_with_a_loss_for_each_source(
    groups, model, sources, tmp_path, packing
):
    options = {
        "model": model,
        "use_fsdp": True,
        "data_weights": "3,1",
        "packing": packing,
        "eval_fraction": 0.2,
    }
    options |= {
        "batch_size": 4 - 2 * packing,
        "max_steps": 7,
        "save_steps": 2,
        "save_total_limit": 0,
    }
    whole = tmp_path / "whole"
    losses = train(groups(2), sources, whole, **options)
    run = cut_back(whole, tmp_path / "resumed", 2)
    assert "other data" in str(attempt(groups(2), sources, run, resume=True, data_weights="1,1"))
    assert train(groups(4), [], run, resume=True, shards=4, batch_size=2 - packing) == approx(
        losses, abs=1e-5
    )
    assert metrics(run, "tokens") == metrics(whole, "tokens") and metrics(run, "epoch")[-1] > 1
    for source in sources:
        rows = source.read_text().splitlines(keepends=True)
        held = np.random.default_rng(0).permutation(len(rows))[: round(0.2 * len(rows))]
        (tmp_path / "held.jsonl").write_text("".join(rows[index] for index in held))
        expected = mean_loss(load(run / "model"), model, tmp_path / "held.jsonl")
        assert metrics(run, f"eval_{source.stem}_loss") == approx([expected], abs=1e-5)


@pytest.mark.parametrize("tuned", [True, False], ids=["packed-attention", "padded"])
def test_packs_give_each_row_the_loss_that_it_has_alone(groups, model, pairs, tmp_path, tuned):
    options = {"model": model, "use_fsdp": True, "packing": True, "batch_size": 1, "tuned": tuned}
    losses = train(groups(2), pairs, tmp_path, learning_rate=0, **options)
    steps = groups(2).run(_rows_of_steps, pairs, options, len(losses))[0]
    rows, plain = list(encode_pairs(model, pairs)), load(model)
    assert sorted(np.concatenate(steps)) == list(range(21)) and len(steps) < 5
    sums = [sum(summed_loss(plain, *rows[row]).item() for row in step) for step in steps]
    labels = [sum((rows[row][1] >= 0).sum().item() for row in step) for step in steps]
    assert losses == approx(np.divide(sums, labels), abs=1e-5)


def _rows_of_steps(data, options, count):
    with prepared(data, options).data.order({}).steps_from({}, 1) as steps:
        return [step.numbers for step, _ in islice(steps, count)]


def test_a_run_inside_its_data_resumes_as_its_dry_run_says(groups, model, tmp_path):
    tiny.write_pairs(tmp_path / "a.jsonl")
    options = {"model": model, "use_fsdp": True, "save_at_end": True}
    for out in (tmp_path / "out", tmp_path):
        train(groups(2), tmp_path, out, max_steps=1, **options)
        status, said = dry_run("--output_dir", out, "--resume", "--max_steps", 2)
        assert (status, said["rows"], said["first_step"], said["steps"]) == (0, 21, 2, 2)
        assert "step-1\n  max_steps: 1 -> 2" in said["diagnostics"][-1]["message"]
        assert len(train(groups(2), tmp_path, out, resume=True, shards=2, max_steps=2)) == 2
    status, said = dry_run("--output_dir", out, "--resume", "--max_length", 64)
    assert (status, said["diagnostics"][0]["code"]) == (2, "other-job")


def test_the_audit_of_a_recipes_sources(model, sources, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        f"data:\n- path: {sources[0]}\n  weight: 3\n- {{path: {sources[1]}, weight: 1, max_rows: 15}}"
    )
    status, audit = dry_run("--recipe", recipe, "--model", model, "--dry_run_rows", 99)
    rows = [*encode_pairs(model, sources[0]), *islice(encode_pairs(model, sources[1]), 15)]
    assert audit["samples"] == [
        {"input_ids": ids[0].tolist(), "labels": labels[0].tolist()} for ids, labels in rows
    ]
    lengths, trained = (
        [ids.numel() for ids, _ in rows],
        sum((labels >= 0).sum() for _, labels in rows),
    )
    assert (status, audit["rows"], audit["tokens"], audit["trained_tokens"]) == (
        0,
        24,
        sum(lengths),
        trained,
    )
    assert (audit["lengths"]["min"], audit["lengths"]["max"]) == (min(lengths), max(lengths))
    assert [(each["share"], each["repeats"]) for each in audit["sources"]] == [
        (0.75, 2),
        (0.25, 0.4),
    ]
    assert [each["code"] for each in audit["diagnostics"]] == ["rows-capped", "mixture", "mixture"]
    apart = dry_run(sources[0], "--model", model, sources[1], "--data_weights", "1,1")[1]
    assert [each["share"] for each in apart["sources"]] == [0.5, 0.5] and len(apart["samples"]) == 6


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ("data: [a, b]\ndata_weights: [1]", "has 1 weight for 2 sources"),
        ("data: [a, b]\ndata_weights: [1, 0]", "greater than 0"),
        ("data: [a, {path: b, weight: 1}]", "only some sources"),
        ("data: [{path: a, wieght: 1}]", "did you mean weight"),
        ("data: [{split: a}]", "path"),
        ("data: [{path: a.txt, revision: v1}]", "for a dataset on the Hub"),
        ("data: a\nchat_template_kwargs: enable_thinking", "JSON object"),
    ],
)
def test_a_wrong_list_of_sources_is_refused(model, tmp_path, recipe, words):
    (tmp_path / "recipe.yaml").write_text(recipe)
    status, said = dry_run("--recipe", tmp_path / "recipe.yaml", "--model", model)
    assert status == 2 and words in json.dumps(said["diagnostics"])


@pytest.mark.ranks
def test_configs_splits_and_revisions_from_a_hub(model, tmp_path):
    def files(rows):
        card = "---\nconfigs:\n- config_name: sft\n  data_files:\n"
        card += "".join(
            f"  - split: {name}\n    path: {name}.jsonl\n" for name in ("train_sft", "test_sft")
        )
        row = {"prompt": "a", "completion": "b"}
        return {
            "README.md": f"{card}---\n",
            "train_sft.jsonl": jsonl([row] * rows),
            "test_sft.jsonl": jsonl([row] * 2),
        }

    sources = [
        {"path": "org/chats", "revision": "v1", "split": "train_sft[:4]"},
        {"path": "org/chats"},
    ]
    (tmp_path / "recipe.yaml").write_text(json.dumps({"data": sources}))
    flags = ["--model", str(model), "--dataset_config_name", "sft"]
    splits = ["--dataset_train_split", "train_sft", "--dataset_test_split", "test_sft"]
    commands = [["org/chats", *flags], ["--recipe", str(tmp_path / "recipe.yaml"), *flags, *splits]]
    program = f"import audits, json; json.dump([audits.dry_run(*w) for w in {commands}], open({str(tmp_path / 'said')!r}, 'w'))"
    with hub_server("org/chats", {"main": files(3), "v1": files(5)}) as url:
        variables = {
            "HF_ENDPOINT": url,
            "HF_HUB_OFFLINE": "0",
            "HF_HOME": str(tmp_path),
            "NO_PROXY": "127.0.0.1",
        }
        python(
            "-c",
            program,
            env=variables | {"HF_UPDATE_DOWNLOAD_COUNTS": "0"},
            cwd=ROOT / "tests/support",
        ).ok()
    (status, refusal), (_, audit) = json.loads((tmp_path / "said").read_text())
    assert (
        status == 2
        and "no train split, only train_sft, test_sft" in refusal["diagnostics"][0]["message"]
    )
    assert ([each["rows"] for each in audit["sources"]], audit["eval_rows"]) == ([4, 3], 4)
