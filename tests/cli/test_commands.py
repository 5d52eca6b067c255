"""The commands that need no torch, the generated files, and the wheel."""

import json
import os
import shlex
import subprocess
import zipfile

import jsonschema
import pytest
import yaml
from processes import ROOT, python

from launcher.cli import COMMANDS, main
from launcher.cli.run import parse_run
from launcher.config.profile import shipped_profiles
from launcher.config.reference import profile_schema, reference_page


def run(capsys, *words):
    status = main([str(word) for word in words])
    return status, *capsys.readouterr()


def test_explain_shows_what_was_overridden(capsys):
    words = ["explain", "--profile", "full_shard", "--fsdp_sharding_strategy", "SHARD_GRAD_OP"]
    status, out, _ = run(capsys, *words, "--json")
    assert status == 0
    assert json.loads(out)["settings"]["fsdp_sharding_strategy"] == {
        "value": "SHARD_GRAD_OP",
        "source": "command line",
        "where": "--fsdp_sharding_strategy",
        "overrode": [{"value": "FULL_SHARD", "source": "profile", "where": "full_shard.yaml:9"}],
    }
    assert "FULL_SHARD (full_shard.yaml:9)" in run(capsys, *words)[1]


@pytest.mark.parametrize("words", [["--profile", "absent"], ["--num_processes"], ["--bogus"]])
def test_explain_prints_json_when_it_refuses(capsys, words):
    status, out, _ = run(capsys, "explain", "--json", *words)
    assert (status, json.loads(out)["diagnostics"][0]["severity"]) == (2, "error")


def test_bad_input_gets_all_its_errors_at_once(capsys, profile, tmp_path):
    path = profile("fsdp_offload_param: true", "fsdp_version: 3")
    words = [
        "--profile",
        path,
        "--batch_size",
        "two",
        "--epoch",
        "1",
        "--output_dir",
        tmp_path / "out",
    ]
    status, _, err = run(capsys, "train", "data.txt", *words)
    assert status == 2 and not (tmp_path / "out").exists()
    for expected in [
        f"{path}:4",
        "4 |   fsdp_offload_param: true",
        f"{path}:5",
        "batch_size",
        "--epochs",
        "--model",
    ]:
        assert expected in err


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("--use-fsdp", "x.py --Use-FSDP --bf16 --new-flag 3 -h --help"),
        ("--use_fsdp true -m", "my.module -m -- --num_processes=3 ''"),
        ("--num-processes 2 --", "--odd.py -- a"),
        ("--bogus 3 --bogus-too", "x.py --bogus-too=1"),
    ],
)
def test_a_scripts_words_stay_as_they_were_typed(ours, theirs):
    args = parse_run(shlex.split(f"{ours} {theirs}"))
    assert args.rest == shlex.split(theirs)
    assert len(args.unknown) == ours.count("--bogus") and len(args.given) <= 1


def test_a_required_flag_that_is_misspelled_gets_its_hint(capsys):
    status, _, err = run(capsys, "convert", "a.yaml", "--outputt", "b")
    assert status == 2 and "did you mean --output?" in err


def test_the_trainer_refuses_what_it_cannot_do(capsys):
    words = ["train", "data.txt", "--model", "m", "--use_fsdp"]
    assert (
        "tp_size" in run(capsys, *words, "--parallelism_config_tp_size", 2, "--fsdp_version", 1)[2]
    )
    flat = [
        "--fsdp_version",
        1,
        "--fsdp_use_orig_params",
        "false",
        "--lora_rank",
        4,
        "--weight_decay",
        0.1,
    ]
    assert run(capsys, *words, *flat)[2].count("--fsdp_use_orig_params true") == 2


def test_check_takes_many_files(capsys, profile):
    warned = profile("fsdp_backward_prefetch_policy: BACKWARD_PRE")
    assert run(capsys, "check", "full_shard", warned)[0] == 0
    status, out, _ = run(capsys, "check", "--strict", "--json", "full_shard", warned)
    assert (status, [file["ok"] for file in json.loads(out)["files"]]) == (2, [True, False])


def test_migrate_writes_only_where_it_is_told(capsys, profile, tmp_path):
    path, other = profile("fsdp_sharding_strategy: 2"), tmp_path / "other.yaml"
    other.write_text("mine")
    printed = run(capsys, "migrate", path)[1]
    assert run(capsys, "migrate", path, "--output", other)[0] == 2 and other.read_text() == "mine"
    assert run(capsys, "migrate", path, "--in-place")[0] == 0 and path.read_text() == printed


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(capsys, command):
    with pytest.raises(SystemExit) as exit_:
        main([command, "--help"])
    assert exit_.value.code == 0 and f"usage: launcher {command}" in capsys.readouterr().out


def test_no_torch_above_the_line():
    program = (
        "import sys, launcher, launcher.cli as cli, launcher.server.app\n"
        "for words in ['check full_shard', 'explain', 'schema', 'migrate fsdp1', 'train x', 'run']:\n"
        "    cli.main(words.split())\n"
        "launcher.resolve('full_shard')\n"
        "assert not {'torch', 'accelerate', 'transformers'} & set(sys.modules)"
    )
    python("-c", program).ok()


def test_generated_files_are_current():
    assert (
        json.loads((ROOT / "accelerate_configs/profile.schema.json").read_text())
        == profile_schema()
    )
    assert (ROOT / "docs/reference.md").read_text() == reference_page(), "run `make docs`"


@pytest.mark.parametrize("path", shipped_profiles().values(), ids=shipped_profiles())
def test_the_schema_takes_shipped_profiles_and_underlines_typos(path):
    text = path.read_text()
    assert "$schema=./profile.schema.json" in text
    jsonschema.validate(yaml.safe_load(text), profile_schema())
    for right, wrong in [("fsdp_version", "fsdp_verison"), ("bf16", "bf61")]:
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(yaml.safe_load(text.replace(right, wrong)), profile_schema())


def test_the_wheel_carries_the_profiles(tmp_path):
    python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT).ok()
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    program = (
        "import launcher; print(launcher.resolve('shard_grad_op').origin('fsdp_version').name)"
    )
    assert str(tmp_path / "site") in python("-c", program, cwd=tmp_path / "site").ok().output


def test_make_passes_only_what_the_user_gives():
    def words(*variables):
        make = ["make", "-n", "-o", ".venv/installed", "train", *variables]
        environment = {"PATH": os.environ["PATH"]}
        printed = subprocess.run(
            make, cwd=ROOT, env=environment, capture_output=True, text=True
        ).stdout
        return shlex.split(printed[printed.index(".venv/bin/launcher") :].replace("\\\n", ""))

    assert not [
        word
        for word in words("PROFILE=offload")
        if word.startswith(("--fsdp", "--num_", "--mixed"))
    ]
    assert {"it's $HOME; x.txt", "my profile.yaml", "3"} <= {
        *words("DATA=it's $HOME; x.txt", "PROFILE=my profile.yaml", "NPROC=3")
    }
