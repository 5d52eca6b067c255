"""Preparing much data: the cache, the workers, long rows, and stopping."""

import os
import signal
import tracemalloc
from dataclasses import replace
from pydoc_data.topics import topics

import psutil
import pytest
import tiny
from audits import jsonl, marked, turns
from processes import Command, until
from resolving import recipe_of
from tokenizers import SentencePieceBPETokenizer
from transformers import PreTrainedTokenizerFast

from launcher.config.options import declared
from launcher.config.recipe import TokenOptions
from launcher.config.structures import SourceSpec
from launcher.data.cache import cache_key
from launcher.data.samples import Tokenizing
from launcher.data.sources import find_source
from launcher.diagnostics import LauncherError

CHATS = [{"messages": turns(("user", str(row)), ("assistant", "b" * row))} for row in range(1, 99)]


def test_the_cache_is_used_until_the_file_changes(load, monkeypatch):
    first = load("a.jsonl", jsonl(CHATS), 64)
    with monkeypatch.context() as patched:
        patched.delattr("launcher.data.sources.DataSource.rows")
        again = load("a.jsonl", None, 64)
    assert first.remarks and (again.identity(), again.remarks) == (first.identity(), first.remarks)
    assert load("a.jsonl", jsonl(CHATS[::-1]), 64).identity() != first.identity()


@pytest.mark.parametrize("key", declared(TokenOptions))
def test_every_option_of_the_tokens_keys_the_cache(text, key):
    source, recipes = (
        find_source(SourceSpec(path=str(text))),
        (recipe_of(), replace(recipe_of(), **{key: "new"})),
    )
    assert (
        len({cache_key(source, Tokenizing(each, tiny.tokenizer(), 8, 261)) for each in recipes})
        == 2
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
    monkeypatch.setattr("launcher.data.encoding._WINDOW_CHARACTERS", 777)
    monkeypatch.setattr("launcher.data.encoding._OVERLAP_CHARACTERS", 99)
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
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "SIGKILL"])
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
