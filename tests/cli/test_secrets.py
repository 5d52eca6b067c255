"""Passwords and tokens are neither printed nor copied into a batch script."""

import shlex

import pytest

from launcher.cli import main
from launcher.diagnostics import error
from launcher.redaction import redact, redact_words

SECRET = "s3cr3tpw"
URL = f"https://me:{SECRET}@files.invalid/data.jsonl"
HUB_TOKEN = f"hf_{SECRET}{'x' * 26}"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (f"no {URL} here", "no https://me:***@files.invalid/data.jsonl here"),
        ("https:/me:pw@host/x", "https:/me:***@host/x"),
        ("s3://key:a/b+c@bucket/x", "s3://key:***@bucket/x"),
        ("redis://:p@ss:1@host:6379", "redis://:***@host:6379"),
        ("http://me:1234@host/a@b", "http://me:***@host/a@b"),
        (f"https://{'t' * 40}@host/repo", "https://***@host/repo"),
        (
            "https://host/x?a=1&X-Amz-Signature=f00&b=2",
            "https://host/x?a=1&X-Amz-Signature=***&b=2",
        ),
        (f"401 for {HUB_TOKEN}", "401 for hf_***"),
    ],
)
def test_credentials_are_hidden_in_every_diagnostic(text, shown):
    found = error("no-data", text, hint=text)
    assert (found.message, found.hint) == (shown, shown)


@pytest.mark.parametrize(
    "text",
    [
        "http://host:8080/models/a@b",
        "hf://datasets/me/data@main/train.jsonl",
        "ssh://git@host:22/repo",
        "docker://ubuntu:22.04@sha256:abc",
        "https://host/x?max_tokens=5 me@host",
        "hf_quant_config.json",
    ],
)
def test_other_text_is_left_alone(text):
    assert redact(text) == text


def test_a_tokenizers_tokens_are_no_secrets():
    words = "--pad_token x --eos_token=y --max_tokens 5 --token true --hub_token --text_key k"
    assert list(redact_words(words.split())) == words.split()


@pytest.mark.parametrize(
    "command",
    [
        f"run x.py --hub_token {SECRET}",
        f"run x.py --openai_key {SECRET}",
        f"run x.py --mlflow_tracking_token {SECRET}",
        f"run x.py --judge sk-{SECRET}{'x' * 30}",
        f"run x.py --hub-token={SECRET}",
        f"run x.py --hub_tok {HUB_TOKEN}",
        f"run -m x --token {SECRET}",
        f"run x.py --use_auth_token {SECRET}",
        f"run x.py --wandb_api_key {SECRET}",
        f"run x.py --db-password {SECRET}",
        f"run x.py trainer.hub_token={SECRET}",
        f"""run x.py --model_init_kwargs '{{"a": 1, "token": "{SECRET}"}}'""",
        f"run x.py --train_file {URL}",
        f"--export ALL,HF_TOKEN={SECRET} run x.py",
        f"train {URL} --model m --output_dir out",
    ],
)
def test_slurm_refuses_a_secret_and_does_not_echo_it(capsys, command):
    status, (script, told) = main(["slurm", *shlex.split(command)]), capsys.readouterr()
    assert (status, script) == (2, "") and "HF_TOKEN" in told and SECRET not in told, told


@pytest.mark.parametrize(
    ("line", "is_refused"),
    [
        (f"export HF_TOKEN='{SECRET}'", True),
        (f"export https_proxy=http://me:{SECRET}@proxy:3128", True),
        (f'hf auth login --token "{SECRET}"', True),
        ('export HF_TOKEN="$(cat ~/token)"', False),
        ('hf auth login --token "$HF_TOKEN"', False),
        ("export https_proxy=http://me:${PROXY_PASSWORD}@proxy:3128", False),
    ],
)
def test_a_set_up_may_read_a_secret_but_not_hold_one(capsys, tmp_path, line, is_refused):
    (setup := tmp_path / "setup.sh").write_text(f"module load cuda\n{line}\n")
    status = main(["slurm", "--setup", str(setup), "run", "x.py"])
    script, told = capsys.readouterr()
    assert status == (2 if is_refused else 0) and SECRET not in script + told
    assert ("setup.sh:2" in told) == is_refused


@pytest.mark.parametrize("line", [f"hub_token: {SECRET}", f"main_process_port: {URL}"])
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_quoted_line_of_a_file_hides_its_secret(capsys, tmp_path, line, flags):
    (profile := tmp_path / "profile.yaml").write_text(f"distributed_type: FSDP\n{line}\n")
    assert main(["check", str(profile), *flags]) == 2
    said = "".join(capsys.readouterr())
    assert line.partition(":")[0] in said and SECRET not in said
