"""Evaluations across stops and resumes, and the best model as a run's result."""

import json
import os
import shutil
import signal
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import tiny
import torch.distributed as dist
from processes import metrics, record
from pytest import approx
from selection import sampled
from training import _train, assert_sharded, attempt, load, mean_loss, train

import launcher as api
from launcher.runs.folder import RunFolder
from launcher.train.trainer import Trainer


def weights_of(run):
    return (run / "model/model.safetensors").read_bytes()


def add_a_row(path):
    with path.open("a") as file:
        print(json.dumps({"prompt": "and?", "completion": " the cat runs"}), file=file)


@pytest.fixture
def finished(groups, model, pairs, tmp_path):
    """A run whose first step is its best, and its evaluation data."""
    run, held = tmp_path / "run", tiny.write_pairs(tmp_path / "held.jsonl", 5)
    options = {"model": model, "use_fsdp": True, "eval_data": held, "eval_steps": 1}
    options |= {"load_best_model_at_end": True, "save_steps": 1, "save_at_end": True}
    train(groups(2), pairs, run, max_steps=1, **options)
    train(groups(2), pairs, run, max_steps=3, resume=True, **options | {"learning_rate": 3.0})
    assert record(run)["best_step"] == 1
    return run, held


def resume(ranks, run, **options):
    return attempt(ranks, [], run, resume=True, learning_rate=None, save_at_end=None, **options)


def test_the_best_stays_when_the_evaluation_data_changes(groups, model, finished):
    (run, held), best = finished, weights_of(finished[0])
    assert resume(groups(2), run) == 0 and weights_of(run) == best
    add_a_row(held)
    assert "step 1 was the best on other evaluation data" in str(resume(groups(2), run))
    assert weights_of(run) == best

    assert resume(groups(2), run, max_steps=4) == 0 and weights_of(run) == best
    on_the_new_rows = mean_loss(load(run / "model"), model, held)
    assert api.Run(run).best_eval_loss == approx(on_the_new_rows, abs=1e-5)


@pytest.mark.parametrize("steps", sampled([None, 4], None))
@pytest.mark.parametrize(
    ("harm", "code"), [("deleted", "best-not-kept"), ("damaged", "damaged-checkpoint")]
)
def test_a_lost_best_is_refused_with_advice_that_loses_nothing(groups, finished, harm, code, steps):
    (run, _), best = finished, weights_of(finished[0])
    if harm == "deleted":
        shutil.rmtree(run / "checkpoints/step-1")
    else:
        next(run.glob("checkpoints/step-1/state/*.distcp")).write_bytes(b"x")
    (found,) = resume(groups(2), run, max_steps=steps).diagnostics
    assert found.code == code and "overwrite" not in found.hint and weights_of(run) == best
    assert resume(groups(2), run, max_steps=steps, load_best_model_at_end=False) == 0
    assert weights_of(run) != best and not record(run).get("best_step")


def test_the_best_is_kept_after_a_stop_and_when_evaluation_is_turned_off(groups, finished):
    (run, _), best = finished, weights_of(finished[0])
    assert "would replace the best one" in str(resume(groups(2), run, eval_steps=0))
    RunFolder(run).update_record(status="stopped", best_step=None)
    shutil.rmtree(run / "checkpoints/step-1")
    assert resume(groups(2), run, max_steps=4).diagnostics[0].code == "best-not-kept"
    assert weights_of(run) == best


def test_a_branch_whose_origin_is_gone_keeps_its_best_model(groups, finished, tmp_path):
    (run, _), branch = finished, tmp_path / "branch"
    back = {"resume_from_checkpoint": run / "checkpoints/step-2", "learning_rate": 2.0}
    train(groups(2), [], branch, shards=2, save_at_end=True, **back)
    assert (best := weights_of(branch)) == weights_of(run)
    shutil.rmtree(run)
    assert resume(groups(2), branch).diagnostics[0].code == "best-not-kept"
    assert weights_of(branch) == best


def test_a_finished_run_is_evaluated_on_data_that_comes_later(groups, model, pairs, tmp_path):
    run, held = tmp_path / "run", tiny.write_pairs(tmp_path / "held.jsonl", 5)
    losses = train(groups(2), pairs, run, model=model, use_fsdp=True, max_steps=2, save_at_end=True)
    for _ in range(2):
        assert resume(groups(2), run, eval_data=held) == 0 and metrics(run, "loss") == losses
        expected = mean_loss(load(run / "model"), model, held)
        assert metrics(run, "eval_loss") == approx([expected], abs=1e-5)
        add_a_row(held)


@contextmanager
def signal_in_evaluation(number):
    """Rank 1 alone gets SIGTERM in that evaluation. Yields each one's count of micro-batches."""
    evaluate, counts = Trainer.evaluate, []

    def counting(trainer, corpus, after_a_batch):
        counts.append(0)

        def count():
            counts[-1] += 1
            if (len(counts), counts[-1], dist.get_rank()) == (number, 2, 1):
                os.kill(os.getpid(), signal.SIGTERM)
            after_a_batch()

        return evaluate(trainer, corpus, count)

    with patch.object(Trainer, "evaluate", counting):
        yield counts


def _stopped_in_evaluation(data, options, number):
    with signal_in_evaluation(number) as counts:
        return _train(data, options, "train"), counts


@pytest.mark.parametrize(("number", "step"), sampled([(1, 0), (2, 2), (3, 4)], (2, 2)))
def test_a_stop_cuts_an_evaluation_short_and_the_resume_makes_up_for_it(
    groups, model, pairs, tmp_path, number, step
):
    ranks, whole, run = groups(2), tmp_path / "whole", tmp_path / "run"
    options = {"model": model, "use_fsdp": True, "max_steps": 4, "batch_size": 1}
    options |= {"eval_data": pairs, "eval_steps": 2, "eval_on_start": True, "learning_rate": 3e-3}
    losses = train(ranks, pairs, whole, **options)
    stopped = options | {"output_dir": run, "device": ranks.device}
    for status, counts in ranks.run(_stopped_in_evaluation, pairs, stopped, number):
        assert (status, counts) == (128 + signal.SIGTERM, [11] * (number - 1) + [2])
    assert_sharded(run, 2)
    assert (run / f"checkpoints/step-{step}").is_dir() == bool(step)

    assert train(ranks, pairs, run, resume=True, **options) == ranks.repeated(losses)
    assert metrics(run, "eval_loss") == ranks.repeated(metrics(whole, "eval_loss"))
    assert record(run)["eval_on_start"] == ranks.repeated(record(whole)["eval_on_start"])
