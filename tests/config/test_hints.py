"""Other tools' names: taken where we do the same, and else answered by their meaning."""

import dataclasses
import re

import pytest
from processes import ROOT, python, record
from pytest import approx
from resolving import recipe_of, said, settings_of
from training import plain_training, train

from launcher.cli import main
from launcher.cli.train import parse
from launcher.config.foreign import FOREIGN
from launcher.config.recipe import OPTIONS_BY_ANY_NAME as OURS
from launcher.train.schedule import learning_rate


def hint_of(name):
    unknown = parse([f"--{name}=1"], "train").unknown
    return unknown[0].hint if unknown else None


def test_every_field_of_trainer_and_trl_is_taken_or_explained():
    from transformers import TrainingArguments

    trl = pytest.importorskip("trl")
    classes = (TrainingArguments, trl.SFTConfig, trl.ModelConfig, trl.ScriptArguments)
    names = {field.name for each in classes for field in dataclasses.fields(each) if field.init}
    hints = {name: hint_of(name) for name in names}
    assert len(hints) > 120
    assert {name for name, hint in hints.items() if hint} <= FOREIGN.keys()


def test_hints_name_only_flags_that_exist_and_shadow_none():
    named = {flag for each in FOREIGN.values() for flag in re.findall(r"--(\w+)", each.hint("--"))}
    assert named - OURS.keys() == {"profile"} and not FOREIGN.keys() & OURS.keys()


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("learning_rat", "did you mean --learning_rate?"),
        ("micro_batch_size", "it is called --batch_size here"),
        ("max_lr", "`launcher train --help_all` lists the flags"),
        ("fp8", "`launcher train --help_all` lists the flags"),
    ],
)
def test_a_spelling_is_suggested_only_when_it_is_very_close(name, hint):
    assert hint_of(name) == hint


@pytest.mark.parametrize("profile", [None, "no_shard", "shard_grad_op", "fsdp1"])
def test_gradient_checkpointing_changes_nothing_else(profile):
    plain, asked = settings_of("", profile), settings_of("--gradient_checkpointing", profile)
    assert not asked.diagnostics
    assert asked.values() == plain.values() | {"fsdp_activation_checkpointing": True}


@pytest.mark.full
def test_it_recomputes_without_fsdp_and_a_resume_keeps_it(groups, model, pairs, tmp_path):
    options = {"model": model, "lr_scheduler_type": "constant", "save_at_end": True}
    train(groups(2), pairs, tmp_path, gradient_checkpointing=True, max_steps=1, **options)
    losses = train(groups(2), pairs, tmp_path, resume=True, max_steps=2)
    assert len(record(tmp_path)["observed"]["checkpointed_modules"]) == 2
    assert losses == approx(plain_training(model, pairs, 8, [3e-3] * 2)[0], abs=1e-5)


def test_precisions_by_trainers_names():
    assert settings_of("--bf16").mixed_precision == "bf16"
    assert settings_of("--bf16 false --fp16").mixed_precision == "fp16"
    assert "conflict" in said(settings_of("--bf16 --fp16"), "error")
    assert settings_of("--bf16 false", "full_shard").mixed_precision == "no"
    assert settings_of("--fp16 false", "full_shard").mixed_precision == "bf16"


@pytest.mark.parametrize(
    "floor", [{"min_lr": 0.1}, {"lr_scheduler_kwargs": '{"min_lr_rate": 0.1}'}]
)
def test_the_floor_is_that_of_trainers_schedule(floor):
    import torch
    from transformers.optimization import get_cosine_with_min_lr_schedule_with_warmup as theirs

    recipe = recipe_of(lr=1, warmup_steps=0, lr_scheduler_type="cosine_with_min_lr", **floor)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    (factor,) = theirs(optimizer, 0, 10, min_lr_rate=0.1).lr_lambdas
    assert [learning_rate(recipe, n + 1, 10) for n in range(10)] == approx(
        list(map(factor, range(10)))
    )


def test_help_is_short_and_help_all_has_the_rest(capsys):
    def flags(word):
        with pytest.raises(SystemExit):
            main(["train", word])
        return re.findall(r"^  --(\w+)", capsys.readouterr().out, re.MULTILINE)

    short = [name for name in flags("--help") if name in OURS or name == "profile"]
    assert len(short) == 20 and short[0] == "model"
    assert {each.name for each in OURS.values()} - set(flags("--help_all")) == {"data"}


@pytest.mark.parametrize(
    "words",
    [
        "nowhere.jsonl --model a/b",
        "README.md --model docs/nowhere",
        "README.md --model a/b --eval_data docs/nowhere",
        "README.md --model a/b --chat_template nowhere.jinja",
    ],
)
def test_a_wrong_path_is_refused_before_torch(words):
    code = "import sys, launcher.cli as c; print(c.main(sys.argv[1:]), 'torch' in sys.modules)"
    output = python("-c", code, "train", *words.split(), cwd=ROOT).output
    assert "nowhere" in output and output.split()[-2:] == ["2", "False"], output


def test_a_wrong_path_names_its_neighbour(tmp_path):
    (tmp_path / "chats.jsonl").touch()
    (tmp_path / "tiny").mkdir()
    commands = {
        "train chats.jsnl --model tiny": "did you mean chats.jsonl?",
        "train chats.jsonl --model tinny": "did you mean tiny?",
        "train chats.jsonl --model tiny --dry_run --output_dir chats.jsonl/run": "Not a directory",
        "generate ./tinny --prompt hi": "did you mean tiny?",
        "export tinny out": "did you mean tiny?",
    }
    code = "import sys, launcher.cli as c\n"
    code += "for each in sys.argv[1:]: print('ended', c.main(each.split()), 'torch' in sys.modules)"
    output = python("-uc", code, *commands, cwd=tmp_path).output
    for hint, answer in zip(commands.values(), output.split("ended 2 False")[:-1], strict=True):
        assert hint in answer


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train a.txt --lora_target_modules q_proj v_proj", "v_proj is an unexpected.* commas"),
        ("train --data_weights 1 0.5 a.txt b.txt", "0.5 is an unexpected"),
        (
            "train --recipe r.yaml --lora_target_modules q self_attn.v",
            "self_attn.v is an unexpected",
        ),
        ("train --resume --add_tokens <a> </a>", "</a> is an unexpected"),
        ("explain --report_to tensorboard wandb", "wandb is an unexpected"),
        ("explain --bf16 auto", "auto is an unexpected argument: --bf16 takes true or false"),
        ("train a.txt --no-gradient-checkpointing", "write --gradient_checkpointing false"),
    ],
)
def test_a_word_that_was_meant_for_a_flag_is_no_dataset(words, message, capsys):
    assert main(words.split()) == 2
    assert re.search(message, " ".join(capsys.readouterr().err.split()))


def test_data_may_follow_a_switch():
    assert parse(["--use_fsdp", "imdb"], "train").data == ["imdb"]
    for flag in (["--packing", "true"], ["--packing=true"], ["--data_weights", "3,1"]):
        assert parse([*flag, "imdb", "ag_news"], "train").data == ["imdb", "ag_news"]
    assert parse(["a/b", "--packing", "c/d", "--bf16", "e.txt"], "train").data == [
        "a/b",
        "c/d",
        "e.txt",
    ]
