"""Token files, the cache and streams: every row once, from any state, and on into a new stage."""

import glob
import json
from collections import Counter
from itertools import count
from types import SimpleNamespace

import corpora
import numpy as np
import pytest
import pyzstd
from audits import jsonl, loaded
from corpora import rows_of_steps

from benchmarks.s3_server import DROPPED
from launcher.data.audit import rows_of_step
from launcher.diagnostics import LauncherError
from launcher.storage.remote import list_remote

LENGTH, SIZES = 32, {"tokens": 37, "cached": 23, "stream": 41, "other": 11}


@pytest.fixture(autouse=True)
def _small_windows(monkeypatch):
    monkeypatch.setattr("launcher.data.stream._WINDOW_CHARACTERS", 150)
    monkeypatch.setattr("launcher.data.stream._LANES", 2)
    monkeypatch.setattr("launcher.data.token_files._TOKENS_IN_A_RUN", 64)


@pytest.fixture
def mixed(tmp_path):
    corpora.token_files(tmp_path / "tokens", SIZES["tokens"], LENGTH)
    for name in ("cached", "stream", "other"):
        corpora.shards(tmp_path / name, corpora.pairs(name[0], range(SIZES[name])), 4)

    def load(weights, batch=3, **options):
        sources = [
            {"path": str(tmp_path / name), "streaming": name == "stream"}
            | ({"weight": weight} if weight else {})
            for name, weight in weights.items()
        ]
        data = loaded(sources, tmp_path / ".cache", max_length=LENGTH, **options)
        return data.with_global_batch(batch)

    return load


def by_source(load, rows):
    """The rows of each source, in their order."""
    own = {
        n: {r for rs, _ in rows_of_steps(load({n: 0}, 1), s) for r in rs} for n, s in SIZES.items()
    }
    assert {name: len(each) for name, each in own.items()} == SIZES
    return {name: [row for row in rows if row in each] for name, each in own.items()}


def assert_no_row_comes_early(load, steps):
    """Within a step the order is free, so it counts after each."""
    sources, counts = by_source(load, [row for rows in steps for row in rows]), Counter()
    for rows in steps:
        counts.update(rows)
        for name, own in sources.items():
            seen = [counts[row] for row in set(own)] + [0] * (SIZES[name] - len(set(own)))
            assert max(seen) - min(seen) <= 1, name


WAYS = [{"tokens": 0}, {"stream": 0}, {"tokens": 1, "cached": 2, "stream": 3}]


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("weights", WAYS, ids=str)
def test_any_state_goes_on_alike_and_no_row_comes_twice_early(mixed, weights, packing):
    data = mixed(weights, packing=packing)
    steps = list(rows_of_steps(data, 45))
    assert_no_row_comes_early(mixed, [rows for rows, _ in steps])
    for index in range(0, 40, 3):
        assert list(rows_of_steps(data, 4, steps[index][1])) == steps[index + 1 : index + 5]
        shown = [tuple(row["input_ids"]) for row in rows_of_step(data, index + 1, {})]
        assert shown == steps[index][0]
    rows = [row for each, _ in steps for row in each]
    assert rows[:20] != sorted(rows[:20]) and (len(rows) > 135) == (packing and "stream" in weights)
    shares = [len(by_source(mixed, rows)[name]) / len(rows) for name in weights]
    assert len(weights) == 1 or shares == pytest.approx([1 / 6, 2 / 6, 3 / 6], abs=0.01)


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("steps", [2, 5, 9])
@pytest.mark.parametrize(
    "first", [{"cached": 0, "other": 0}, {"cached": 5, "other": 1}, WAYS[-1]], ids=str
)
def test_each_source_goes_on_where_it_stood_in_a_new_stage(mixed, first, steps, packing):
    rows, state, sources = [], None, None
    for weights in (first, {"other": 1, "tokens": 1}, {"stream": 1, "cached": 4, "other": 1}):
        data = mixed(weights, 1, packing=packing)
        state = data.next_stage(state, sources) if state else None
        taken = list(rows_of_steps(data, steps if weights is first else 25, state))
        rows, state = rows + [each for each, _ in taken], taken[-1][1]
        sources = json.loads(json.dumps(data.sources_at(state)))
    assert_no_row_comes_early(mixed, rows)


def test_streamed_text_loses_no_token_and_fills_its_blocks(tmp_path):
    documents = [{"text": f"{number}:" + "word " * (number % 9)} for number in range(60)]
    data = loaded(corpora.shards(tmp_path / "a", documents), tmp_path, max_length=8, streaming=True)
    rows = []
    for (row,), state in rows_of_steps(data, 999):
        if next(iter(state["cursors"].values()))["window"]["pass"]:
            break
        rows.append(row)
    lost = sum(len(each["text"]) + 1 for each in documents) - sum(map(len, rows))
    assert 0 <= lost <= 3 and sum(len(row) < 8 for row in rows) <= 3  # a shard's last token or row
    assert not list(tmp_path.glob("*/text.bin"))


def test_a_resume_reads_only_the_shards_that_were_open(tmp_path, monkeypatch):
    from launcher.data import stream

    folder = corpora.shards(tmp_path / "a", corpora.pairs("a", range(120)), 12)
    data = loaded(folder, tmp_path, max_length=LENGTH, streaming=True)
    *_, (_, state), following = rows_of_steps(data, 100)
    opened, read = set(), stream.read_file
    monkeypatch.setattr(stream, "read_file", lambda f, *a, **k: opened.add(f) or read(f, *a, **k))
    assert next(rows_of_steps(data, 1, state)) == following and len(opened) <= 2


def test_a_shard_may_be_mended_only_past_the_rows_that_are_trained(tmp_path, monkeypatch):
    monkeypatch.setattr("launcher.data.stream._SAMPLE_CHARACTERS", 20)
    rows, path = corpora.pairs("a", range(60)), tmp_path / "a.jsonl"
    path.write_text(jsonl(rows))
    *_, (_, state) = rows_of_steps(first := loaded(path, tmp_path, streaming=True), 30)
    path.write_text(jsonl(rows[:-1]))
    mended = loaded(path, tmp_path, streaming=True)
    assert mended.fingerprint == first.fingerprint and next(rows_of_steps(mended, 1, state))
    path.write_text(jsonl(rows[:10] + rows[11:]))
    with pytest.raises(LauncherError, match="has changed within"):
        next(rows_of_steps(loaded(path, tmp_path, streaming=True), 1, state))


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ({"stream": 0, "cached": 0}, {}, "--data_weights"),
        ({"stream": 0}, {"eval_rows": 2}, "--eval_data"),
    ],
)
def test_what_needs_a_streams_size_is_refused(mixed, weights, options, message):
    with pytest.raises(LauncherError, match=message):
        mixed(weights, **options)


def test_a_dataset_of_the_hub_streams_from_its_files(tmp_path, bucket, monkeypatch):
    folder = corpora.shards(tmp_path / "a", corpora.pairs("a", range(30)))
    url = bucket.upload(folder)
    files = {"train": [f"{url}/{each.name}" for each in sorted(folder.iterdir())], "test": []}
    builder = SimpleNamespace(config=SimpleNamespace(data_files=files))
    monkeypatch.setattr("datasets.load_dataset_builder", lambda *_, **__: builder)
    streams = (loaded(each, tmp_path, streaming=True) for each in ("owner/corpus", folder))
    remote, local = (list(rows_of_steps(each, 30)) for each in streams)
    assert remote == local


@pytest.mark.parametrize("name", ["tokens", "cached", "stream"])
def test_a_bucket_that_often_fails_gives_the_rows_of_a_disk(
    mixed, bucket, tmp_path, monkeypatch, name
):
    # The client's own five tries are off here, and among so many requests one would fail 8 times.
    monkeypatch.setattr("launcher.storage.remote.RETRY_PAUSES", (0.001,) * 5 * 8)
    url, before = bucket.upload(tmp_path / name), bucket.faults
    for path in (url, f"{url}/", f"{url}/part-*"):
        with bucket.failing(0.45, statuses=(500, 503, DROPPED)):
            source = [{"path": path, "streaming": name == "stream"}]
            remote = loaded(source, tmp_path / ".cache", max_length=LENGTH).with_global_batch(3)
            found = [rows for rows, _ in rows_of_steps(remote, 15)]
        assert found == [rows for rows, _ in rows_of_steps(mixed({name: 0}), 15)]
    assert bucket.faults > before


@pytest.mark.parametrize(
    "pattern", ["*", "*.txt", "a*/*", "*/?.txt", "**/1.txt", "a/**", "[ab]/c/*"]
)
def test_a_glob_misses_no_folder_whose_listing_fails_once(bucket, tmp_path, pattern):
    for name in ("1.txt", "2.md", "a/1.txt", "a/c/1.txt", "a/c/2.txt", "b/2.txt", "b/c/1.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    matches = glob.glob(pattern, root_dir=tmp_path, recursive=True)  # noqa: PTH207
    expected, url = sorted(x for x in matches if (tmp_path / x).is_file()), bucket.upload(tmp_path)
    before = len(bucket.requests)
    list_remote(f"{url}/{pattern}")
    for failing in range(len(bucket.requests) - before):
        turns = count(-failing)
        with bucket.failing(when=lambda *_, turns=turns: next(turns) == 0):
            found = list_remote(f"{url}/{pattern}")
        assert [str(each.relative_to(url)) for each in found] == expected != []


def test_a_row_of_the_current_window_may_not_go(tmp_path, monkeypatch):
    monkeypatch.setattr("launcher.data.stream._SAMPLE_CHARACTERS", 20)
    monkeypatch.setattr("launcher.data.stream._WINDOW_CHARACTERS", 10**6)
    rows, path = corpora.pairs("a", range(60)), tmp_path / "a.jsonl"
    path.write_text(jsonl(rows))
    *_, (_, state) = rows_of_steps(loaded(path, tmp_path, streaming=True), 30)
    path.write_text(jsonl(rows[:-1]))
    with pytest.raises(LauncherError, match="being shuffled"):
        next(rows_of_steps(loaded(path, tmp_path, streaming=True), 1, state))


def test_a_shard_that_is_replaced_in_a_bucket_is_noticed(tmp_path, bucket):
    url = bucket.upload(corpora.token_files(tmp_path / "a", 40, LENGTH, shards=10))
    data = loaded(url, tmp_path, max_length=LENGTH)
    other = corpora.token_files(tmp_path / "b", 40, LENGTH, shards=10, seed=1)
    bucket.files().put(str(other / "part-2.bin"), f"{url}/part-2.bin")
    assert loaded(url, tmp_path, max_length=LENGTH).fingerprint != data.fingerprint
    with pytest.raises(LauncherError, match="it has changed"):
        list(rows_of_steps(data, 40))


def test_a_web_server_that_stumbles_does_not_lose_a_mask(tmp_path, bucket):
    (folder := tmp_path / "a").mkdir()
    (folder / "a.ds").write_bytes(np.full(2 * LENGTH, 5, "<u2").tobytes())
    (folder / "a.ds.index").write_bytes(np.array([2 * LENGTH], "<u8").tobytes())
    (folder / "a.ds.loss").write_bytes(bytes([0, 1] * LENGTH))
    files, url, turns = bucket.files(), bucket.upload(folder), count(-3)
    for each in files.find(url):
        files.chmod(each, "public-read")
    address = f"{url.replace('s3:/', bucket.variables['AWS_ENDPOINT_URL'])}/a.ds"
    with bucket.failing(when=lambda _, path: path.endswith(".loss") and next(turns) < 0):
        assert loaded(address, tmp_path, max_length=LENGTH).parts[0].mean_labels == LENGTH / 2


def test_a_stream_is_known_after_it_is_renamed_and_packed_with_a_long_window(tmp_path):
    (plain := tmp_path / "a.jsonl").write_text(jsonl(corpora.pairs("a", range(60))))
    long = {pyzstd.CParameter.windowLog: 31}
    with pyzstd.open(packed := tmp_path / "b.jsonl.zstd", "wb", level_or_option=long) as file:
        file.write(plain.read_bytes())
    first, second = (loaded(each, tmp_path, streaming=True) for each in (plain, packed))
    assert first.fingerprint == second.fingerprint
