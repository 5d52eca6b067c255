"""Training options that depend on others, and outputs that cannot be written."""

import re
from pathlib import Path

import pytest
from resolving import recipe_of, said

import launcher as api
from launcher.cli import main
from launcher.cli.train import parse, read_job
from launcher.config.recipe import RECIPE
from launcher.config.recipe_rules import resolve_recipe
from launcher.diagnostics import LauncherError
from launcher.runs.record import RunRecord
from launcher.runs.saved import saved_recipe

BEST = "eval_steps: 2\nload_best_model_at_end: true\nearly_stopping_patience: 3\n"
ADAPTER = "lora_rank: 4\nlora_alpha: 8\nlora_dropout: 0.1\nlora_target_modules: q_proj\n"


@pytest.fixture
def over(tmp_path):
    """The options that flags make of a recipe."""

    def resolved(recipe, flags):
        (path := tmp_path / "recipe.yaml").write_text(recipe)
        words = ["a.txt", "--model", "m", "--recipe", str(path), *flags.split()]
        return read_job(parse(words, "train"), "train")[1]

    return resolved


@pytest.mark.parametrize(
    ("recipe", "flags", "keys"),
    [
        (
            "eval_rows: 4\n" + BEST,
            "--eval_steps 0",
            "load_best_model_at_end early_stopping_patience",
        ),
        (
            "eval_rows: 4\neval_on_start: true\neval_samples: 2\n" + BEST,
            "--eval_rows 0",
            "eval_steps eval_on_start eval_samples load_best_model_at_end early_stopping_patience",
        ),
        (
            ADAPTER + "lora_modules_to_save: lm_head\nload_in_4bit: true",
            "--lora_rank 0",
            "lora_alpha lora_dropout lora_target_modules lora_modules_to_save load_in_4bit",
        ),
    ],
)
def test_what_a_flag_turns_off_takes_its_dependents_along(over, recipe, flags, keys):
    resolved = over(recipe, flags)
    assert [(each.code, each.message.split(":")[0]) for each in resolved.diagnostics] == [
        ("set-aside", key) for key in keys.split()
    ]
    assert all(getattr(resolved, key) == RECIPE[key].default for key in keys.split())
    again = resolve_recipe("train", [saved_recipe(RunRecord(recipe=resolved.to_json()))])
    assert again.values() == resolved.values() and not again.diagnostics


def test_a_dependent_that_is_said_as_late_as_its_owner_is_refused(over):
    with pytest.raises(LauncherError, match="load_best_model_at_end needs eval_steps"):
        over("eval_rows: 4\n" + BEST, "--eval_steps 0 --load_best_model_at_end")
    with pytest.raises(LauncherError, match="early_stopping_patience needs eval_steps"):
        over("eval_rows: 4\neval_steps: 2", "--eval_rows 0 --early_stopping_patience 1")


def test_a_saved_run_that_ignored_a_dependent_resumes_without_it():
    recipe = recipe_of(eval_rows=4, eval_steps=0, early_stopping_patience=2)
    record = RunRecord(recipe=recipe.to_json())
    resumed = resolve_recipe("train", [saved_recipe(record)])
    assert resumed.early_stopping_patience == 0 and not said(resumed, "error")


def test_options_that_change_nothing_are_named(over):
    assert "epochs: 3 is overridden by max_steps" in said(
        over("epochs: 3", "--max_steps 2"), "note"
    )
    silenced = over("project: p\nreport_to: tensorboard", "--report_to none")
    assert "project has no effect" in said(silenced, "warning")


@pytest.mark.parametrize("url", ["s3://bucket/run", "GS://b", "file:///run", "cached::s3://b/r"])
@pytest.mark.parametrize(
    "words",
    [
        "train a.txt --model m --output_dir",
        "train --resume --output_dir",
        "pretrain a.txt --model m --cache_dir",
        "train --resume_from_checkpoint",
        "slurm train a.txt --model m --output_dir",
        "plan --model m --output",
        "export run",
        "convert a.yaml --output",
        "migrate a.yaml --output",
        "plot run --output",
        "doctor --output_dir",
        "serve --root",
    ],
)
def test_a_url_is_no_place_to_write_to(tmp_path, monkeypatch, capsys, words, url):
    if url.startswith("s3") and re.search("train.*(output_dir|checkpoint)", words):
        url = url.replace("s3", "https")  # a run may lie in a bucket
    monkeypatch.chdir(tmp_path)
    assert main([*words.split(), url]) == 2
    assert "takes a local path, not a URL" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.ranks
def test_a_url_that_went_through_pathlib_is_refused_too(tmp_path, monkeypatch, model, text):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LauncherError, match="not a URL"):
        api.fit(text, model=model, output_dir=Path("s3://bucket/run"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("folder", ["runs/12:30", "./s3:/bucket", "lr:0.1/a"])
def test_a_colon_makes_no_url(folder):
    assert not recipe_of(output_dir=folder).diagnostics
