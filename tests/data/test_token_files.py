"""Megatron's and datatrove's token files, read in place."""

import tracemalloc

import corpora
import numpy as np
import pytest
import tiny
from audits import dry_run, loaded, remarks
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import ByteLevelBPETokenizer

from benchmarks.materials import sparse_token_files
from launcher.data.audit import rows_of_step
from launcher.data.token_files import permuted
from launcher.diagnostics import LauncherError

TEXTS = [f"Document {number}: " + "é and more " * (number % 7) for number in range(40)]


def written_by_datatrove(folder, kind, tokenizer=None, **options):
    from datatrove.data import Document
    from datatrove.pipeline.tokens import DocumentTokenizer, MegatronDocumentTokenizer

    (tokenizer or tiny.tokenizer().backend_tokenizer).save(name := f"{folder}.json")
    options |= {"tokenizer_name_or_path": name, "eos_token": "<eos>"}
    if kind == "megatron":
        writer = MegatronDocumentTokenizer(str(folder), **options)
    else:
        writer = DocumentTokenizer(str(folder), shuffle_documents=False, **options)
    metadata = {"no_loss_ranges": [(0, 8)]}
    writer.run(Document(text, str(n), metadata=metadata) for n, text in enumerate(TEXTS))
    return folder


def all_rows(data):
    return data.parts[0].rows.read(range(data.epoch_size))


@pytest.mark.parametrize("kind", ["megatron", "datatrove"])
def test_files_that_datatrove_wrote_give_their_tokens(tmp_path, kind):
    folder = written_by_datatrove(tmp_path / "tokens", kind)
    expected = [token for text in TEXTS for token in [*tiny.tokenizer().encode(text), 0]]
    (file,) = folder.glob("*.idx" if kind == "megatron" else "*.ds")
    forms = [folder, file, f"file://{folder}", f"{folder}/*", sorted(folder.iterdir())]
    for form in forms + [file.with_suffix(""), file.with_suffix(".bin")] * (kind == "megatron"):
        data = loaded(form, tmp_path / "cache", max_length=16)
        found = np.concatenate([ids for ids, _ in all_rows(data)]).tolist()
        assert found == expected[: len(expected) // 16 * 16]
        assert {each.severity for each in data.remarks} == {"note"}
        assert f"{len(expected) % 16} tokens" in remarks(data, "text-left-over")[0]
    assert not (tmp_path / "cache").exists()


def test_datatroves_loss_mask_is_obeyed(tmp_path):
    folder = written_by_datatrove(tmp_path / "tokens", "datatrove", save_loss_metadata=True)
    mask = np.frombuffer(next(folder.glob("*.loss")).read_bytes(), bool).copy()
    data = loaded(folder, tmp_path, max_length=16)
    trained = np.concatenate([labels >= 0 for _, labels in all_rows(data)])
    mask[::16] = False
    assert trained.tolist() == mask[: len(trained)].tolist() and 0.5 < trained.mean() < 0.9
    with data.order({}).steps_from({}, None) as steps:
        step, _ = next(steps)
    assert step.rows.labels[0] == (step.rows.read([0])[0][1] >= 0).sum()


def test_another_tokenizer_is_refused_and_an_absent_one_named(tmp_path):
    other = ByteLevelBPETokenizer()
    other.train_from_iterator(TEXTS, 259, show_progress=False, special_tokens=["<eos>"])
    folder = written_by_datatrove(tmp_path / "tokens", "datatrove", other)
    with pytest.raises(LauncherError, match="the model's tokenizer is another"):
        loaded(folder, tmp_path, max_length=16)
    (tmp_path / "tokens.json").unlink()
    assert remarks(loaded(folder, tmp_path, max_length=16), "tokenizer-unknown")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "a.bin").write_bytes((f / "a.bin").read_bytes()[:-2]), "its index says"),
        (lambda f: (f / "a.idx").write_bytes((f / "a.idx").read_bytes()[:-9]), "cut short"),
        (lambda f: (f / "a.idx").write_bytes(b"\1" * 99), "not an index"),
        (lambda f: (f / "a.bin").unlink(), "no .bin"),
        (lambda f: corpora.megatron(f / "a", [np.full(40, 300)]), "is 300, and the model has 259"),
        (lambda f: corpora.megatron(f / "a", [np.full(40, -1)], "<i4"), "is -1"),
    ],
)
def test_damage_and_tokens_past_the_vocabulary_are_refused(tmp_path, damage, message):
    index = corpora.megatron(tmp_path / "a", [np.arange(40)] * 3)
    damage(tmp_path)
    with pytest.raises(LauncherError, match=message):
        loaded(index, tmp_path / "cache", max_length=16)


def test_documents_without_an_end_token_are_named(tmp_path):
    index = corpora.megatron(tmp_path / "a", [np.arange(5, 45)] * 3)
    assert remarks(loaded(index, tmp_path, max_length=16), "no-end-token")


@given(st.integers(1, 300), st.integers(0, 9))
def test_the_order_is_a_permutation(size, key):
    assert sorted(permuted(index, size, [key]) for index in range(size)) == list(range(size))


def test_held_out_rows_are_not_trained_on(tmp_path):
    folder = corpora.token_files(tmp_path / "tokens", 50, 8)
    data = loaded(folder, tmp_path, max_length=8, eval_rows=5)
    trained = {row for rows, _ in corpora.rows_of_steps(data, 90) for row in rows}
    held = {tuple(ids.tolist()) for ids, _ in data.eval_rows()}
    assert (len(trained), len(held), len(trained | held)) == (45, 5, 50)


def test_a_trillion_tokens_take_no_memory_and_any_step_is_at_hand(tmp_path, model, monkeypatch):
    from launcher.data import token_files

    folder, reads, read = (
        sparse_token_files(tmp_path / "tokens", 10**12, 2000),
        [],
        token_files._read,
    )
    monkeypatch.setattr(token_files, "_read", lambda *a: reads.append(a[2]) or read(*a))
    tracemalloc.start()
    data = loaded(folder, tmp_path, max_length=1024).with_global_batch(512)
    opening, reads[:] = sum(reads), []
    assert len(rows_of_step(data, 1_000_000, {})) == 512
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert opening < 2**22 and sum(reads) <= 2**23 and len(reads) <= 18 and peak < 100 * 2**20
    status, found = dry_run(folder, "--model", model, "--max_length", 256, "--max_tokens", "1T")
    assert status == 0 and found["tokens"] == pytest.approx(10**12, rel=1e-6)
    assert found["steps"] == -(-(10**12) // (256 * found["global_batch"]))
