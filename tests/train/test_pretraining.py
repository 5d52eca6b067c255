"""Long runs on live ranks: resuming each way to read, stages, schedules and spikes."""

import json
import os
import shlex
import signal
from functools import partial
from itertools import count
from statistics import fmean

import corpora
import numpy as np
import pytest
from audits import dry_run, jsonl
from planting import Fault, Send
from processes import launcher, metrics, record
from pytest import approx
from selection import sampled
from training import assert_sharded, attempt, cut_back, load, train

from benchmarks.s3_server import be_impatient
from launcher.data.loader import DataLoader
from launcher.train import metrics as reporting
from launcher.train import spikes
from launcher.train.trainer import Trainer

LENGTH = 32


@pytest.fixture
def sources(tmp_path):
    corpora.token_files(tmp_path / "tokens", 37, LENGTH)
    for name in ("cached", "stream"):
        corpora.shards(tmp_path / name, corpora.pairs(name[0], range(41)), 4)
    return tmp_path


def planted(rows_file, variables, *others):
    """Notes each step's rows, as rank 0 is given them."""
    corpora.small_windows()
    be_impatient(variables)
    batch_of = DataLoader.batch_of

    def noting(loader, step):
        if os.environ["RANK"] == "0":
            with rows_file.open("a") as file:
                file.write(
                    json.dumps([ids.tolist() for ids, _ in step.rows.read(step.numbers)]) + "\n"
                )
        return batch_of(loader, step)

    DataLoader.batch_of = noting
    for each in others:
        each()


@pytest.mark.ranks
@pytest.mark.parametrize("way", sampled(["tokens", "cached", "stream", "all"], "all"))
def test_killed_on_2_ranks_and_resumed_on_3_the_steps_hold_the_same_rows(
    model, sources, bucket, way
):
    names = ["tokens", "cached", "stream"] if way == "all" else [way]
    listed = [
        {"path": bucket.upload(sources / n), "streaming": n == "stream", "weight": 1} for n in names
    ]
    words = [
        "train",
        "--data_sources",
        json.dumps(listed),
        "--model",
        model,
        "--use_fsdp",
        "--packing",
    ]
    words += [
        "--max_length",
        LENGTH,
        "--global_batch_size",
        4,
        "--max_steps",
        14,
        "--save_steps",
        3,
    ]
    words += ["--device", "cpu", "--cache_dir", sources / "cache"]

    def run(name, ranks, *more, faults=()):
        before = partial(
            planted, rows := sources / f"{name}-{ranks}.rows", bucket.variables, *faults
        )
        done = launcher(
            *words, "--num_processes", ranks, "--output_dir", sources / name, *more, before=before
        )
        assert rows.exists(), done.output
        return done, rows.read_text().splitlines()

    done, expected = run("unbroken", 2)
    done.ok()
    with bucket.failing(0.2):
        done, _ = run("broken", 2, faults=[Fault(Send(signal.SIGKILL, to_launcher=False), step=9)])
        assert done.status == 1 and record(sources / "broken")["failure_code"] == "rank-killed"
        done, found = run("broken", 3, "--resume")
    done.ok()
    assert_sharded(sources / "broken", 3)
    assert len(found) in (8, 11) and found == expected[-len(found) :]
    for key in ("loss", "tokens_seen"):
        assert metrics(sources / "broken", key) == approx(
            metrics(sources / "unbroken", key), abs=1e-4
        )


def _with_small_windows(*others):
    from launcher.data import stream

    corpora.small_windows()
    stream._SAMPLE_CHARACTERS = 20
    for each in others:
        each()


@pytest.mark.ranks
def test_a_broken_row_met_late_is_named_after_a_save_and_can_be_mended(model, tmp_path):
    lines = jsonl(corpora.pairs("a", range(60))).splitlines(keepends=True)
    (path := tmp_path / "a.jsonl").write_text("".join([*lines[:40], '{"prompt": \n', *lines[40:]]))
    words = ["train", path, "--model", model, "--use_fsdp", "--device", "cpu", "--streaming"]
    words += [
        "--max_steps",
        14,
        "--batch_size",
        2,
        "--output_dir",
        (out := tmp_path / "run"),
        "--resume",
    ]
    done = launcher(*words, before=_with_small_windows)
    assert done.status == 1 and "a.jsonl:41" in done.output and "Traceback" not in done.output
    step = len(metrics(out))
    assert 5 < step <= 10 and (out / f"checkpoints/step-{step}").is_dir()
    path.write_text("".join(lines))
    launcher(*words, before=_with_small_windows).ok()
    assert metrics(out, "step") == list(range(1, 15))


@pytest.mark.ranks
@pytest.mark.full
@pytest.mark.parametrize("name", ["tokens", "stream"])
def test_a_read_that_goes_on_failing_saves_and_stops(model, sources, bucket, name):
    url, out = bucket.upload(sources / name), sources / "run"
    words = ["train", url, "--model", model, "--use_fsdp", "--device", "cpu", "--streaming"]
    words += ["--max_length", LENGTH, "--batch_size", 1, "--output_dir", out, "--max_steps", 60]
    before = partial(
        _with_small_windows, partial(be_impatient, bucket.variables), _without_a_cache_of_runs
    )
    requests = count()
    with bucket.failing(when=lambda *_: next(requests) > {"tokens": 90, "stream": 60}[name]):
        done = launcher(*words, before=before)
    assert done.status == 1 and "cannot read s3://" in done.output
    assert len(metrics(out)) > 1 and (out / f"checkpoints/step-{len(metrics(out))}").is_dir()
    launcher(*words, "--resume", before=before).ok()
    assert len(metrics(out)) == 60


def _without_a_cache_of_runs():
    from launcher.data import token_files

    token_files._RUNS_IN_A_WINDOW = 1


def test_a_decay_on_another_mixture_takes_over_from_a_constant_stage(groups, model, sources):
    first, second, data = (
        sources / "first",
        sources / "second",
        [sources / "cached", sources / "tokens"],
    )
    options = {"model": model, "use_fsdp": True, "max_length": LENGTH, "global_batch_size": 4}
    options |= {"lr_scheduler_type": "constant", "max_steps": 8, "save_steps": 4}
    train(groups(2), data[0], first, **options)
    options = {"resume_from_checkpoint": first / "checkpoints/step-8", "shards": 2, "max_steps": 12}
    options |= {"lr_scheduler_type": "linear", "data_weights": "1,1", "save_model_steps": 5}
    losses = train(groups(2), data, second, **options | {"save_steps": 2})
    assert metrics(second, "learning_rate")[7:] == approx([3e-3, 3e-3, 2.25e-3, 1.5e-3, 0.75e-3])
    assert metrics(second, "tokens_seen") == np.cumsum(metrics(second, "tokens")).tolist()
    row = metrics(second)[-1]
    assert min(row["loss_cached"], row["loss_tokens"]) < row["loss"] < row["loss_tokens"]
    assert [each.name for each in (second / "models").iterdir()] == ["step-10"]
    load(second / "models/step-10")

    def rows(run, steps):
        shown = (dry_run("--resume", "--output_dir", run, "--dry_run_step", n)[1] for n in steps)
        return [
            tuple(s["input_ids"])
            for each in shown
            for s in each["samples"]
            if "cached" in s["source"]
        ]

    seen = rows(first, range(1, 9)) + rows(second, range(9, 13))
    assert len(set(seen)) == len(seen) == 40

    again = cut_back(second, sources / "again", 10)
    assert train(groups(2), [], again, resume=True, shards=2) == groups(2).repeated(losses)
    assert metrics(again, "learning_rate") == metrics(second, "learning_rate")
    same_folder = attempt(groups(2), data, first, resume=True, max_steps=12)
    assert "--resume_from_checkpoint" in same_folder.diagnostics[0].hint
    (sources / "cached/more.jsonl").write_text(jsonl(corpora.pairs("m", range(5))))
    del options["shards"]
    assert "would start again" in str(attempt(groups(2), data, sources / "third", **options))
    regrouped = [data[0] / "part-0.jsonl", data[1]]
    assert "would start again" in str(attempt(groups(2), regrouped, sources / "third", **options))
    options = {"resume_from_checkpoint": second / "checkpoints/step-12", "max_steps": 14}
    refusal = attempt(groups(2), [data[1], sources / "stream"], sources / "third", **options)
    assert "data_weights are those of the earlier ones" in str(refusal)


def test_max_tokens_is_met_though_the_first_rows_mislead(groups, model, tmp_path):
    rows = [{"prompt": f"{n}?", "completion": "a" * (1 if n < 9000 else 90)} for n in range(9500)]
    (path := tmp_path / "a.jsonl").write_text(jsonl(rows[:1000] * 40 + rows[9000:] * 80))
    options = {"model": model, "use_fsdp": True, "streaming": True, "max_tokens": 4000}
    train(groups(2), path, tmp_path / "run", **options)
    *_, before, last = metrics(tmp_path / "run", "tokens_seen")
    assert before < 4000 <= last


def test_rows_that_are_masked_whole_take_their_turn_and_train_nothing(groups, model, tmp_path):
    tokens = np.random.default_rng(0).integers(3, 259, (8, LENGTH)).astype("<u2")
    (path := tmp_path / "a.ds").write_bytes(tokens.tobytes())
    (tmp_path / "a.ds.index").write_bytes(np.array([tokens.size], "<u8").tobytes())
    (tmp_path / "a.ds.loss").write_bytes(np.repeat([True, False] * 4, LENGTH).tobytes())
    options = {"model": model, "use_fsdp": True, "max_length": LENGTH, "global_batch_size": 1}
    losses = train(groups(2), path, tmp_path / "run", learning_rate=0, epochs=1, **options)
    assert len(losses) == 8 and losses.count(None) == 4 and len(set(losses)) == 5


def test_max_tokens_is_met_with_one_schedule_through_a_resume(groups, model, pairs, tmp_path):
    options = {
        "model": model,
        "use_fsdp": True,
        "max_tokens": "3k",
        "batch_size": 2,
        "save_steps": 2,
    }
    options |= {"lr_scheduler_type": "warmup_stable_decay", "num_decay_steps": 4, "warmup_steps": 2}
    train(groups(2), pairs, run := tmp_path / "run", save_total_limit=0, **options)
    rates, seen = metrics(run, "learning_rate"), metrics(run, "tokens_seen")
    assert seen[-2] < 3000 <= seen[-1] and record(run)["last_step"] == len(seen)
    assert rates[:3] == approx([1.5e-3, 3e-3, 3e-3]) and rates[-1] < 1.6e-3
    assert rates[1:] == sorted(rates[1:], reverse=True)
    for step in (2, 4):
        train(
            groups(2), [], again := cut_back(run, tmp_path / str(step), step), resume=True, shards=2
        )
        assert metrics(again, "learning_rate") == rates


def _spoil(steps, factor):
    """Makes the gradients of these steps so many times as large."""
    accumulate, latest = Trainer.forward_backward, []
    state_dict = DataLoader.state_dict

    def note(loader):
        latest[:] = [loader.step]
        return state_dict(loader)

    def spoiling(trainer, *arguments):
        sums = accumulate(trainer, *arguments)
        if latest[0] in steps:
            for each in trainer.model.parameters():
                each.grad.mul_(factor)
        return sums

    DataLoader.state_dict, Trainer.forward_backward, spikes._WINDOW = note, spoiling, 8


@pytest.fixture
def spiking(model, text, tmp_path):
    words = ["train", text, "--model", model, "--use_fsdp", "--device", "cpu", "--max_length", 16]
    words += [
        "--max_steps",
        10,
        "--save_steps",
        2,
        "--save_total_limit",
        0,
        "--learning_rate",
        1e-3,
    ]
    return lambda name, *more, **options: launcher(
        *words, "--output_dir", tmp_path / name, *more, **options
    )


@pytest.mark.ranks
@pytest.mark.parametrize("optim", sampled(["adamw", "muon"], "adamw"))
def test_a_spike_leaves_the_weights_and_moments_as_a_skipped_step_does(spiking, tmp_path, optim):
    spoil = partial(_spoil, {7}, 100.0)
    done = spiking("spike", "--skip_spikes", "--optim", optim, before=spoil).ok()
    assert "skipped: a spike" in done.output and "steps-skipped" in done.output
    spiking("skip", "--skip_steps", 7, "--optim", optim).ok()
    spike, skip = metrics(tmp_path / "spike"), metrics(tmp_path / "skip")
    assert [row["step"] for row in spike + skip if row["skipped"]] == [7, 7]
    assert [row["loss"] for row in spike[7:]] == [row["loss"] for row in skip[7:]]
    assert spike[6]["grad_norm"] > 50 * spike[5]["grad_norm"] and skip[6]["loss"] is None
    again = cut_back(tmp_path / "spike", tmp_path / "again", 6)
    launcher("train", "--resume", "--output_dir", again, before=spoil).ok()
    assert metrics(again, "loss") == metrics(tmp_path / "spike", "loss")


@pytest.mark.ranks
def test_the_message_of_a_step_that_is_not_finite_gets_past_it(spiking, tmp_path):
    spoil = partial(_spoil, {5}, float("nan"))
    done = spiking("a run", before=spoil)
    look, skip = (
        line.partition(": launcher ")[2]
        for line in done.output.splitlines()
        if ": launcher " in line
    )
    assert "The rows of step 5" in launcher(*shlex.split(look)).ok().output
    launcher(*shlex.split(skip), before=spoil).ok()
    assert [row["step"] for row in metrics(tmp_path / "a run") if row["skipped"]] == [5]
    assert "has been trained on" in spiking("a run", "--resume", "--skip_steps", 3).output


@pytest.mark.ranks
@pytest.mark.full
def test_a_long_row_of_skips_ends_the_run(spiking, tmp_path):
    spoil = partial(_spoil, range(3, 99), float("inf"))
    done = spiking("run", "--skip_spikes", "--max_steps", 40, before=spoil)
    assert record(tmp_path / "run")["failure_code"] == "too-many-skips" and "3-18" in done.output


def _slow_data_and_a_tracker(path):
    import time

    class Tracker:
        def log(self, step, values):
            with path.open("a") as file:
                file.write(json.dumps(values) + "\n")

        def finish(self, ending):
            pass

    batch_of = DataLoader.batch_of
    DataLoader.batch_of = lambda *arguments: time.sleep(0.15) or batch_of(*arguments)
    reporting.Trackers = lambda *_: Tracker()


@pytest.mark.ranks
@pytest.mark.full
def test_a_wait_for_data_is_named_and_trackers_get_means(spiking, tmp_path):
    before = partial(_slow_data_and_a_tracker, tmp_path / "tracked")
    done = spiking(
        "run", "--max_steps", 24, "--logging_steps", 4, "--save_steps", 0, before=before
    ).ok()
    assert done.output.count("data-wait") == 1 and "grad norm" in done.output
    rows, second = (
        metrics(tmp_path / "run"),
        json.loads((tmp_path / "tracked").read_text().splitlines()[1]),
    )
    assert second["grad_norm"] == approx(fmean(row["grad_norm"] for row in rows[4:8]))
    assert (second["step"], second["tokens_seen"]) == (8, rows[7]["tokens_seen"])


def test_the_audit_gives_each_sources_share_of_the_trained_tokens(model, sources):
    words = [
        sources / "cached",
        sources / "tokens",
        "--data_weights",
        "1,1",
        "--max_length",
        LENGTH,
    ]
    cached, tokens = dry_run(*words, "--model", model)[1]["sources"]
    each = cached["trained_tokens"] / cached["rows"]
    assert (cached["share"], cached["token_share"]) == (0.5, approx(each / (each + LENGTH - 1)))
    assert tokens["token_share"] == approx(1 - cached["token_share"])
