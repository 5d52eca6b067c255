"""What is trained on and what is evaluated on."""

import json
from pathlib import Path

import pytest
import tiny
from audits import dry_run, jsonl, loaded, marked, remarks
from hypothesis import given
from hypothesis import strategies as st
from processes import metrics
from pytest import approx
from resolving import recipe_of
from training import load as load_model
from training import mean_loss, train

from launcher.cli.train import parse, read_job
from launcher.config.options import as_flags
from launcher.data.dataset import rows_to_hold_out
from launcher.data.files import Listing, to_train_on
from launcher.data.sources import short_names
from launcher.diagnostics import LauncherError
from launcher.runs.folder import RunFolder
from launcher.runs.saved import record_from_here
from launcher.server.admission import Admission


def write(root, names, rows=1):
    """Each file's rows hold its name."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(jsonl([{"prompt": "?", "completion": name}] * rows))
    return [root / name for name in names]


def recipe_from(words):
    return read_job(parse(["--model=m", *words], "train"), "train", needs=())[1]


@pytest.mark.parametrize(
    ("trained", "others"),
    [
        ("train.jsonl", "test.jsonl"),
        ("extra.jsonl train-0.jsonl", "Valid.jsonl dev.jsonl test-00000-of-00001.jsonl"),
        ("gsm8k_train.jsonl latest.jsonl", "gsm8k_test.jsonl wiki.val2.jsonl"),
        ("train/a.jsonl train/test_api.jsonl", "test/a.jsonl validation/train.jsonl"),
        ("a.jsonl dev/notes.jsonl", "test/b.jsonl valid.jsonl"),
        ("test.jsonl valid.jsonl", ""),
        ("trainData.jsonl", "holdout.jsonl testData.jsonl testing.jsonl"),
        ("data.jsonl", "data_test.jsonl"),
        ("training_data/train.jsonl", "training_data/test.jsonl"),
    ],
)
@pytest.mark.parametrize("source", ["d", "d/**/*.jsonl"])
def test_test_files_beside_training_files_are_named_and_not_trained_on(
    load, tmp_path, source, trained, others
):
    write(tmp_path / "d", [*trained.split(), *others.split()])
    data = load(source)
    assert marked(data) == [f"?[{name}<eos>]" for name in trained.split()]
    assert all(name in remarks(data, "files-passed-over")[0] for name in others.split())


@pytest.mark.parametrize(
    ("trained", "others"),
    [
        ("api.md dev-setup.md test_api.md testing.md training-guide.md", ""),
        ("blood_test.txt training-guide.txt wiki.train.txt", "wiki.test.txt"),
    ],
)
def test_a_word_in_a_documents_name_does_not_hold_it_out(trained, others):
    files = [Path("d", name) for name in (trained + " " + others).split()]
    kept = to_train_on(Listing(tuple(files)), Path("d"))
    assert [path.name for path in kept.files] == trained.split()


def test_a_folder_without_a_train_split_is_evaluated_on_its_test_file_alone(tmp_path):
    write(folder := tmp_path / "d", ["data.jsonl", "test.jsonl"])
    data = loaded(folder, tmp_path / "cache", eval_data=folder)
    assert marked(data) == ["?[data.jsonl<eos>]"] and not remarks(data, "trains-on-test")


def test_a_test_file_is_trained_on_when_listed_and_evaluated_on_when_asked(tmp_path):
    _, test, _ = write(folder := tmp_path / "d", ["train.jsonl", "test.jsonl", "val.jsonl"])
    assert len(loaded([folder, test], tmp_path / "cache").train) == 2
    data = loaded(folder, tmp_path / "cache", eval_data=folder)
    assert marked(data) == ["?[train.jsonl<eos>]"] and not remarks(data, "trains-on-test")
    assert data.evaluation[""].lengths.tolist() == [len("?val.jsonl") + 1]
    assert "val.jsonl (held out)" in str(remarks(data, "files-passed-over"))


@pytest.mark.parametrize(
    ("words", "data", "sets"),
    [
        ("t.txt --eval_data a.txt --eval-data=b.txt", "t.txt", "a.txt b.txt"),
        ("t.txt --eval_data a.txt --eval_data a.txt", "t.txt", "a.txt"),
        ("t.txt --eval_data a,b.txt", "t.txt", "a,b.txt"),
        ("t.txt --eval_data v/a.txt v/b.txt --eval_data c.txt", "t.txt", "v/a.txt v/b.txt c.txt"),
        ("d/t.txt --eval_data d/val_a.txt d/val_b.txt", "d/t.txt", "d/val_a.txt d/val_b.txt"),
        ("a/train.txt --eval_data a/dev.txt b/dev.txt", "a/train.txt", "a/dev.txt b/dev.txt"),
        ("--eval_data v/a.txt v/b.txt --seed 1 t.txt", "t.txt", "v/a.txt v/b.txt"),
        ("--eval_data val/a.txt val/b.txt", "", "val/a.txt val/b.txt"),
        ("--eval_data=a.txt t.txt", "t.txt", "a.txt"),
        ("--eval_data a.txt -- t.txt", "t.txt", "a.txt"),
    ],
)
def test_every_word_of_eval_data_is_evaluated_on(words, data, sets):
    recipe = recipe_from(words.split())
    assert [each.path for each in recipe.sources()] == data.split()
    assert [each.path for each in recipe.eval_sources()] == sets.split()


@pytest.mark.parametrize(
    "words",
    [
        "--eval_data val.txt train.txt",
        "--eval_data d/val.txt d/train.txt",
        "train1.txt --eval_data test.txt train2.txt",
        "d/a.txt --eval_data val/a.txt d/b.txt",
        "a.txt --eval_data org/held org2/more",
        "chat.jsonl --eval_data sql_val.jsonl sql_train.jsonl",
        "a/train.jsonl --eval_data b/val.jsonl b/train.jsonl",
    ],
)
def test_a_word_that_may_be_either_is_refused(words):
    with pytest.raises(LauncherError, match="may be to train on or to evaluate on"):
        recipe_from(words.split())


@pytest.mark.parametrize(
    ("value", "words"), [(["a", ""], "empty"), ([{"path": "a", "weight": 2}], "weight")]
)
def test_a_wrong_list_of_sets_is_refused(value, words):
    assert words in recipe_of(eval_data=value).diagnostics[0].message


def test_the_list_survives_flags_requests_and_another_directory(tmp_path, monkeypatch):
    write(tmp_path, ["t.jsonl", "a.jsonl", "b.jsonl"])
    sets = ["a.jsonl", {"path": "b.jsonl", "max_rows": 3}]
    recipe = recipe_from(as_flags({"eval_data": sets}))
    assert recipe.eval_data == ({"path": "a.jsonl"}, sets[1])

    server = Admission(tmp_path, "m", max_processes=2, gpus=0)
    admitted = server.admit("train", {"data": "t.jsonl", "eval_data": sets})
    absolute = [each | {"path": str(tmp_path / each["path"])} for each in recipe.eval_data]
    assert list(recipe_from(admitted.words).eval_data) == absolute
    for outside in (["a.jsonl", "../b"], [{"path": "../b"}], '{"path": "../b"}'):
        with pytest.raises(LauncherError, match="outside the root"):
            server.admit("train", {"data": "t.jsonl", "eval_data": outside})

    (folder := RunFolder(tmp_path / "run")).path.mkdir()
    folder.update_record(recipe=recipe.to_json(), working_directory=str(tmp_path))
    monkeypatch.chdir(folder.path)
    assert record_from_here(folder).recipe["eval_data"]["value"] == absolute


def test_each_set_has_its_own_loss(groups, model, pairs, tmp_path):
    sets = {
        name: tiny.write_pairs(tmp_path / f"{name}.jsonl", n) for name, n in [("a", 3), ("b", 6)]
    }
    (recipe := tmp_path / "recipe.yaml").write_text(
        json.dumps({"eval_data": [*map(str, sets.values())]})
    )
    run = tmp_path / "run"
    train(
        groups(2),
        pairs,
        run,
        model=model,
        use_fsdp=True,
        recipe=recipe,
        max_steps=1,
        save_at_end=True,
    )
    train(groups(2), [], run, resume=True, shards=2, max_steps=2)
    (both := tmp_path / "both.jsonl").write_text("".join(p.read_text() for p in sets.values()))
    for key, path in {
        "eval_a_loss": sets["a"],
        "eval_b_loss": sets["b"],
        "eval_loss": both,
    }.items():
        expected = mean_loss(load_model(run / "model"), model, path)
        assert metrics(run, key)[1:] == approx([expected], abs=1e-5)


def test_no_two_sets_share_a_name():
    assert len(set(short_names(["x/a.txt", "y/a.txt", "a_1.txt", "a_1_3.txt"]))) == 4


@pytest.mark.parametrize(("option", "held"), [("--eval_rows 10", 10), ("--eval_fraction 0.3", 300)])
def test_many_small_sources_hold_out_what_was_asked(model, tmp_path, option, held):
    sources = write(tmp_path, [f"{index}.jsonl" for index in range(500)], rows=2)
    status, audit = dry_run(*sources, "--model", model, *option.split())
    assert (status, audit["eval_rows"], audit["rows"]) == (0, held, 1000 - held)


@given(
    st.lists(st.integers(1, 300) | st.integers(1, 3), min_size=1, max_size=40),
    st.floats(0.001, 0.5),
)
def test_the_held_out_rows_are_near_the_share_and_empty_no_source(sizes, share):
    held, wanted = rows_to_hold_out(sizes, share), max(round(sum(sizes) * share), 1)
    if wanted < sum(sizes) - len(sizes):
        assert abs(sum(held) - wanted) <= max(3, wanted / 4) and sum(held) > 0
        assert all(count < size for count, size in zip(held, sizes, strict=True))


def test_a_small_source_keeps_a_loss_of_its_own():
    assert rows_to_hold_out([5, 10_000], 0.01) == [1, 100]
