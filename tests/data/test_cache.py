"""Preparing much data: the cache, the workers, long rows, and stopping."""

import gc
import os
import resource
import shutil
import signal
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics
from unittest.mock import patch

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
from launcher.config.recipe import TokenOptions
from launcher.data import sources
from launcher.data.cache import config_key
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
        monkeypatch.setattr("launcher.data.cache._BYTES_HASHED", 1)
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
    next(tmp_path.rglob("text.bin")).write_bytes(b"")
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
def test_every_option_of_the_tokens_keys_the_cache(key):
    recipes = recipe_of(), replace(recipe_of(), **{key: "new"})
    assert (
        len({config_key(TokenizeConfig(each, tiny.tokenizer(), 8, 261)) for each in recipes}) == 2
    )


def test_workers_give_what_one_process_gives(load, monkeypatch, capsys):
    alone = load("a.jsonl", jsonl(CHATS), 64)
    monkeypatch.setattr("launcher.data.workers._BATCH_BYTES", 999)
    monkeypatch.setattr("launcher.data.workers.usable_cores", lambda: 3)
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
    monkeypatch.setattr("launcher.data.workers._BATCH_BYTES", 2**12)
    monkeypatch.setattr("launcher.data.readers._PIECE_CHARACTERS", 2**12)
    monkeypatch.setattr("launcher.data.workers.usable_cores", lambda: 1)
    peaks = []
    for lines in (1_000, 10_000):
        tiny.write_text(tmp_path / f"{lines}.txt", lines)
        tracemalloc.start()
        load(f"{lines}.txt", max_length=4096)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def _three_workers():
    import launcher.data.workers

    launcher.data.workers.usable_cores = lambda: 3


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
    left = [path.name for path in (tmp_path / "fsdp-launcher").iterdir() if "-" in path.name[20:]]
    assert [name.endswith(".partial") for name in left] == [True] * (number == signal.SIGKILL)


@pytest.fixture
def tokenized(monkeypatch):
    """The names of the files that are read from now on."""
    names, read = [], sources.read_file
    monkeypatch.setattr(sources, "read_file", lambda f, *a: names.append(f.name) or read(f, *a))
    return names


def entries(cache):
    return sorted(path.parent.name for path in cache.glob("*/index.npy"))


def write_shards(folder, *names):
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / f"{name}.jsonl").write_text(jsonl({"text": f"{name}{n} " * 9} for n in range(30)))
    return folder


@pytest.mark.parametrize("hashed", [2**28, 4000], ids=["small", "outgrowing"])
def test_a_new_shard_costs_only_itself(tmp_path, tokenized, monkeypatch, hashed):
    monkeypatch.setattr("launcher.data.cache._BYTES_HASHED", hashed)
    first = loaded(
        write_shards(tmp_path / "data", "a", "c"), cache := tmp_path / "cache", max_length=50
    )
    stored = sum(path.stat().st_size for path in cache.glob("*/*.bin"))
    assert 2 * first.train.lengths.sum() <= stored < 2 * (first.train.lengths.sum() + 50)
    tokenized.clear()
    grown = loaded(write_shards(tmp_path / "data", "b"), cache, max_length=50)
    assert tokenized == ["b.jsonl"]
    whole = "".join(path.read_text() for path in sorted((tmp_path / "data").iterdir()))
    (tmp_path / "whole.jsonl").write_text(whole)
    as_one = loaded(tmp_path / "whole.jsonl", cache, max_length=50)
    assert (marked(grown), grown.fingerprint) == (marked(as_one), as_one.fingerprint)


def test_a_large_vocabulary_takes_four_bytes_a_token(load, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"<{number}>" for number in range(2**16)])
    data = load("a.txt", "<65535>ab", 4, tokenizer=tokenizer)
    assert data.train.read([0])[0][0][0] == 259 + 65535
    assert next(tmp_path.rglob("text.bin")).stat().st_size == 4 * 4


def test_a_preparation_that_fails_keeps_its_finished_shards(tmp_path, tokenized):
    folder = write_shards(tmp_path / "data", "a", "b")
    (folder / "c.jsonl").write_text("{")
    with pytest.raises(LauncherError):
        loaded(folder, tmp_path / "cache")
    tokenized.clear()
    loaded(write_shards(folder, "c"), tmp_path / "cache")
    assert tokenized == ["c.jsonl"] and not list(tmp_path.glob("cache/*.partial"))


def test_what_is_superseded_goes_once_no_run_uses_it(tmp_path):
    folder, cache = write_shards(tmp_path / "data", "a", "b"), tmp_path / "cache"
    running, old = loaded(folder, cache), entries(cache)
    (folder / "a.jsonl").write_text(jsonl([{"text": "new " * 99}]))
    loaded(folder, cache)
    assert len(entries(cache)) == 3
    del running
    gc.collect()
    loaded(folder, cache)
    assert len(entries(cache)) == 2 and len(set(entries(cache)) & set(old)) == 1


def test_a_claim_that_its_last_holder_removes_is_made_again(tmp_path):
    folder, mkdir, removals = write_shards(tmp_path / "data", "a"), Path.mkdir, [1, 2]

    def and_lose_it(path, *arguments, **options):
        mkdir(path, *arguments, **options)
        if path.suffix == ".partial" and removals and removals.pop():
            path.rmdir()

    with patch.object(Path, "mkdir", and_lose_it):
        rows = marked(loaded(folder, tmp_path / "cache"))
    assert not removals and rows == marked(loaded(folder, tmp_path / "own"))


def _prepare_as_a_machine(folder, cache, patience):
    """Each rank has a host name of its own, and no lock works."""
    from launcher.data import cache as caching

    read, own = sources.read_file, []

    def slowly(file, *arguments):
        own.append(file.name)
        time.sleep(0.2)
        return read(file, *arguments)

    with (
        patch("socket.gethostname", lambda: os.environ["RANK"]),
        patch("fcntl.flock"),
        patch.object(sources, "read_file", slowly),
        patch.object(caching, "_SECONDS_WITHOUT_PROGRESS", patience),
    ):
        return marked(loaded(folder, cache)), own


@pytest.mark.parametrize("patience", [30, 0], ids=["sharing", "racing"])
def test_machines_share_the_work_and_need_no_lock(groups, tmp_path, patience):
    folder = write_shards(tmp_path / "data", *"abcdefgh")
    groups(2).run(_prepare_as_a_machine, folder / "a.jsonl", tmp_path / "warm", 30)
    (first, ours), (second, theirs) = groups(2).run(
        _prepare_as_a_machine, folder, tmp_path / "cache", patience
    )
    assert first == second == marked(loaded(folder, tmp_path / "own"))
    assert not list(tmp_path.glob("cache/*.partial"))
    assert not patience or (ours and theirs and len(ours + theirs) == 8)
