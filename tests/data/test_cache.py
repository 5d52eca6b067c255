"""Preparing much data: the cache, the workers, long rows, and stopping."""

import os
import resource
import shutil
import signal
import tracemalloc
from dataclasses import replace
from pydoc_data.topics import topics

import psutil
import pytest
import tiny
from audits import jsonl, loaded, marked, turns
from processes import Command, metrics, until
from resolving import recipe_of
from selection import sampled
from tokenizers import SentencePieceBPETokenizer
from transformers import PreTrainedTokenizerFast

from launcher.config.options import declared
from launcher.config.recipe import SourceSpec, TokenOptions
from launcher.data.cache import cache_key
from launcher.data.sources import find_source
from launcher.data.tokenize import TokenizeConfig
from launcher.diagnostics import LauncherError

CHATS = [{"messages": turns(("user", str(row)), ("assistant", "b" * row))} for row in range(1, 99)]


def test_the_cache_is_used_until_the_file_changes(load, monkeypatch):
    first = load("a.jsonl", jsonl(CHATS), 64)
    with monkeypatch.context() as patched:
        patched.delattr("launcher.data.sources.DataSource.rows")
        again = load("a.jsonl", None, 64)
    assert first.remarks and (again.fingerprint, again.remarks) == (
        first.fingerprint,
        first.remarks,
    )
    assert load("a.jsonl", jsonl(CHATS[::-1]), 64).fingerprint != first.fingerprint


@pytest.mark.parametrize("is_large", [False, True])
def test_a_change_that_keeps_size_and_time_gives_new_tokens(load, tmp_path, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr("launcher.data.sources._BYTES_HASHED", 1)
    assert marked(load("a.txt", "abc", 4)) == ["a[bc<eos>]"]
    before = (path := tmp_path / "a.txt").stat()
    path.write_text("xyz")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert marked(load("a.txt", None, 4)) == ["x[yz<eos>]"]


def test_more_sources_than_open_files_outlive_their_cache(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = [tmp_path / f"{index}.txt" for index in range(40)]
    for path in files:
        path.write_text("abc")
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 20, limits[1]))
    try:
        data = loaded(files, tmp_path / "cache", max_length=4)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    shutil.rmtree(tmp_path / "cache")
    assert marked(data) == ["a[bc<eos>]"] * 40


def test_a_cache_that_is_emptied_in_place_gives_no_wrong_tokens(load, tmp_path):
    data = load("a.txt", "abc", 4)
    next(tmp_path.rglob("tokens.bin")).write_bytes(b"")
    with pytest.raises(LauncherError, match="cannot read the token cache"):
        marked(data)


def _delete_the_cache_in_each_step():
    from launcher.train.trainer import Trainer

    step = Trainer.train_step

    def deleting(trainer, *arguments, **options):
        shutil.rmtree(trainer.recipe.cache_dir, ignore_errors=True)
        return step(trainer, *arguments, **options)

    Trainer.train_step = deleting


@pytest.mark.full
@pytest.mark.ranks
def test_a_run_trains_on_when_its_cache_is_deleted(unbroken, pairs, tmp_path):
    words, losses, _ = unbroken
    words = [*words, "--cache_dir", tmp_path / "cache", "--output_dir", tmp_path / "run"]
    Command(*words, "--eval_data", pairs, before=_delete_the_cache_in_each_step).wait().ok()
    assert metrics(tmp_path / "run", "loss") == losses and not (tmp_path / "cache").exists()


@pytest.mark.parametrize("key", declared(TokenOptions))
def test_every_option_of_the_tokens_keys_the_cache(text, key):
    source, recipes = (
        find_source(SourceSpec(path=str(text))),
        (recipe_of(), replace(recipe_of(), **{key: "new"})),
    )
    assert (
        len({cache_key(source, TokenizeConfig(each, tiny.tokenizer(), 8, 261)) for each in recipes})
        == 2
    )


def test_workers_give_what_one_process_gives(load, monkeypatch, capsys):
    alone = load("a.jsonl", jsonl(CHATS), 64)
    monkeypatch.setattr("launcher.data.cache._BATCH_BYTES", 999)
    monkeypatch.setattr("launcher.data.cache.usable_cores", lambda: 3)
    shared = load("b.jsonl", jsonl(CHATS), 64)
    assert marked(shared) == marked(alone)
    assert [each.code for each in shared.remarks] == [each.code for each in alone.remarks] != []
    assert "b.jsonl: " in (shown := capsys.readouterr().err) and "% of " in shown
    with pytest.raises(LauncherError) as refusal:
        load("c.jsonl", jsonl([*CHATS, {"messages": 1}, *CHATS]))
    assert refusal.value.diagnostics[0].places[0].where == "c.jsonl:99"


def test_a_long_text_in_windows_has_the_tokens_of_the_whole(load, monkeypatch):
    """This tokenizer puts a space before each text, which a plain cut would repeat."""
    text, backend = topics["assignment"] + " и 😀" * 999, SentencePieceBPETokenizer()
    backend.train_from_iterator([text], 400, show_progress=False, special_tokens=["<unk>", "<eos>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, eos_token="<eos>")
    monkeypatch.setattr("launcher.data.tokenize._WINDOW_CHARACTERS", 777)
    monkeypatch.setattr("launcher.data.tokenize._OVERLAP_CHARACTERS", 99)
    expected = [*tokenizer.encode(text), tokenizer.eos_token_id]
    for row in ({"text": text}, {"prompt": text[:5000], "completion": text[5000:]}):
        ((ids, _),) = load("a.jsonl", jsonl([row]), len(expected), tokenizer=tokenizer).train.read(
            [0]
        )
        assert ids.tolist() == expected


def test_ten_times_the_data_takes_about_the_same_memory(load, tmp_path, monkeypatch):
    monkeypatch.setattr("launcher.data.cache._BATCH_BYTES", 2**12)
    monkeypatch.setattr("launcher.data.readers._PIECE_CHARACTERS", 2**12)
    monkeypatch.setattr("launcher.data.cache.usable_cores", lambda: 1)
    peaks = []
    for lines in (1_000, 10_000):
        tiny.write_text(tmp_path / f"{lines}.txt", lines)
        tracemalloc.start()
        load(f"{lines}.txt", max_length=4096)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def _three_workers():
    import launcher.data.cache

    launcher.data.cache.usable_cores = lambda: 3


@pytest.mark.ranks
@pytest.mark.parametrize(
    "number", sampled([signal.SIGINT, signal.SIGKILL], signal.SIGINT), ids=["Ctrl-C", "SIGKILL"]
)
def test_a_stop_leaves_no_worker_and_no_half_cache(model, tmp_path, number):
    (tmp_path / "a.jsonl").write_text(jsonl(CHATS) * 2000)
    words = [tmp_path / "a.jsonl", "--model", model, "--cache_dir", tmp_path, "--dry_run"]
    command = Command("train", *words, before=_three_workers)
    until(lambda: "% of" in command.output)
    workers = psutil.Process(command.process.pid).children()
    for process in [command.process, *workers * (number == signal.SIGINT)]:  # as a terminal does
        os.kill(process.pid, number)
    done = command.wait(seconds=30)
    assert len(workers) == 3 and done.status in (130, -9) and "Traceback" not in done.output
    until(lambda: not any(each.is_running() and each.status() != "zombie" for each in workers), 10)
    left = [path.name for path in (tmp_path / "fsdp-launcher").iterdir() if path.is_dir()]
    assert [name.endswith(".partial") for name in left] == [True] * (number == signal.SIGKILL)
