"""A Hub that does not answer is never taken for one that lacks the file."""

import json
import shutil
import socket
import time
from types import SimpleNamespace

import huggingface_hub
import pytest
import tiny
from hub import hub_server
from huggingface_hub import constants, hf_hub_download, snapshot_download
from training import prepared
from transformers import AutoModelForCausalLM, AutoTokenizer

from launcher.cli import main
from launcher.diagnostics import LauncherError
from launcher.model.export import _layout_of_the_source
from launcher.model.source import find_model, weight_files

NAME, STOPS = "org/tiny", [2, 5, 7, 0]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("published"), num_hidden_layers=1)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS}))
    (folder / "LICENSE").write_text("Keep this notice.")
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    return files | {"pytorch_model.bin": b"older weights", "original/tokenizer.model": b"unused"}


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    """The clients of this process, with an empty cache, turned to a Hub on loopback."""
    files, faults, look_up = dict(published), {}, socket.getaddrinfo

    def on_loopback_alone(host, *others, **options):
        assert host == "127.0.0.1", host
        return look_up(host, *others, **options)

    def go_offline():
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    with hub_server(NAME, {"main": files}, "models", faults) as url:
        monkeypatch.setattr(socket, "getaddrinfo", on_loopback_alone)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        impatient = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
        monkeypatch.setattr("huggingface_hub.utils._http.time", impatient)
        yield SimpleNamespace(files=files, faults=faults, go_offline=go_offline)


@pytest.fixture
def prepare(pairs, tmp_path):
    """Prepares a run, and returns it with the folder of all that it would save but weights."""

    def prepare_and_write(**options):
        usual = {"model": NAME, "device": "cpu", "num_processes": 1, "cache_dir": tmp_path / "data"}
        run = prepared(pairs, usual | options)
        run.assets.write(out := tmp_path / "out", with_config=True)
        return run, out

    return prepare_and_write


def refusal_of(action, *arguments, **options):
    with pytest.raises(LauncherError) as refusal:
        action(*arguments, **options)
    assert refusal.value.diagnostics[0].code == "hub-unreachable", str(refusal.value)
    return str(refusal.value)


def assert_is_whole(run, out):
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == STOPS
    assert (out / "LICENSE").exists() and run.tokenizer.chat_template == tiny.TEMPLATE
    assert {entry.file.name for entry in run.layout.files.entries.values()} == {"model.safetensors"}


@pytest.mark.parametrize(
    ("path", "status"),
    [
        *(("generation_config.json", status) for status in (503, 429, 0)),
        *(("/tree/", status) for status in (503, 429, 0)),
        ("/config.json", 503),
        ("LICENSE", 500),
        ("chat_template.jinja", 503),
        ("tokenizer_config.json", 429),
        ("model.safetensors", 503),
        (".", 503),
    ],
)
@pytest.mark.parametrize("is_begun", [False, True], ids=["empty-cache", "cached-config"])
def test_no_answer_is_refused_and_the_next_try_is_whole(hub, prepare, path, status, is_begun):
    if is_begun and path != "/config.json":
        hf_hub_download(NAME, "config.json")
    hub.faults[path] = status
    assert (f"answers {status}" if status else "cannot be reached") in refusal_of(prepare)
    hub.faults.clear()
    assert_is_whole(*prepare())


@pytest.mark.parametrize("outage", [503, 0, "offline"])
def test_a_model_that_was_fetched_once_needs_no_hub(hub, prepare, outage, capsys):
    shutil.rmtree(prepare()[1])
    if outage == "offline":
        hub.go_offline()
    else:
        hub.faults["."] = outage
    assert_is_whole(*prepare())
    assert main(["generate", NAME, "--prompt=a", "--max_new_tokens=1"]) == 0


def test_what_the_hub_does_not_list_is_absent(hub, prepare):
    for name in ("generation_config.json", "LICENSE", "chat_template.jinja"):
        del hub.files[name]
    run, out = prepare()
    assert run.assets.stop_ids == (0,) and not (out / "LICENSE").exists()


def test_only_a_model_without_weights_is_said_to_have_none(hub):
    del hub.files["model.safetensors"], hub.files["pytorch_model.bin"]
    with pytest.raises(LauncherError, match="has no weights"):
        weight_files(find_model(NAME))


@pytest.mark.parametrize("knows_the_list", [False, True])
def test_offline_weights_that_were_never_fetched_are_not_absent(hub, knows_the_list):
    if knows_the_list:
        find_model(NAME)
    else:
        hf_hub_download(NAME, "config.json")
    hub.go_offline()
    said = refusal_of(weight_files, find_model(NAME))
    assert "HF_HUB_OFFLINE" in said and "no weights" not in said


def test_offline_a_cache_that_transformers_filled_will_do(hub, prepare):
    AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
    hub.go_offline()
    run, _ = prepare()
    assert list(run.assets.stop_ids) == STOPS
    assert "such as a licence" in str(run.remarks)


@pytest.mark.parametrize("lacking", ["generation_config.json", "chat_template.jinja"])
def test_offline_a_file_that_decides_the_result_must_be_known(hub, prepare, lacking):
    for name in hub.files.keys() - {lacking}:
        hf_hub_download(NAME, name)
    hub.go_offline()
    assert f"lacks {lacking}" in refusal_of(prepare)


def test_offline_a_listed_licence_is_not_dropped(hub, prepare):
    snapshot_download(NAME, ignore_patterns="LICENSE")
    hub.go_offline()
    assert "lacks LICENSE" in refusal_of(prepare)


def test_a_tokenizer_of_the_hub_keeps_its_template(hub, prepare, model):
    hub.faults["chat_template.jinja"] = 503
    assert "answers 503" in refusal_of(prepare, model=model, tokenizer=NAME)
    hub.faults.clear()
    assert prepare(model=model, tokenizer=NAME)[0].tokenizer.chat_template == tiny.TEMPLATE


def test_an_export_does_not_take_its_source_for_gone(hub, model, tmp_path):
    hub.faults["."] = 503
    manifest = {"identity": {"task": "train", "model": NAME}, "config_overrides": None}
    refusal_of(_layout_of_the_source, find_model(str(model)), manifest, tmp_path)


def test_a_generation_config_is_never_passed_over(prepare, tmp_path):
    source = tiny.save(tmp_path / "source", num_hidden_layers=1)
    path = source / "generation_config.json"
    path.write_text(json.dumps({"eos_token_id": STOPS, "max_new_tokens": -1}))
    assert list(prepare(model=source)[0].assets.stop_ids) == STOPS
    path.write_text('{"eos_token_id": [2, 5')
    with pytest.raises(LauncherError, match=r"cannot load .*generation_config\.json"):
        prepare(model=source)
