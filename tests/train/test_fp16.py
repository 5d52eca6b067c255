"""fp16's overflows: skipped steps are marked, and a run that learns nothing fails."""

from functools import partial
from unittest.mock import patch

import pytest
import tiny
import torch
from processes import metrics, record
from selection import sampled
from training import _train, assert_sharded, load, mean_loss

from launcher.train.trainer import Trainer


def _train_from_a_scale(data, options, scale):
    start = Trainer.__init__

    def starting(trainer, *arguments):
        start(trainer, *arguments)
        trainer.scaler.load_state_dict(trainer.scaler.state_dict() | {"scale": scale})

    with patch.object(Trainer, "__init__", starting):
        return _train(data, options, "train")


def run_in_fp16(ranks, data, out, scale=2.0**16, **options):
    options |= {"mixed_precision": "fp16", "device": ranks.device, "output_dir": out}
    outcome = ranks.run(_train_from_a_scale, data, options | {"learning_rate": 3e-3}, scale)[0]
    assert_sharded(out, 2)
    return outcome


@pytest.mark.parametrize("version", sampled([1, 2], 2))
def test_a_run_of_skipped_steps_fails_and_its_resume_learns(
    groups, model, pairs, tmp_path, version
):
    run = partial(run_in_fp16, groups(2), pairs, tmp_path, model=model, fsdp_version=version)
    (found,) = run(scale=2.0**24, max_steps=2).diagnostics
    assert found.code == "not-finite" and "no weight has changed" in found.message
    assert metrics(tmp_path, "skipped") == [True, True] and not (tmp_path / "model").exists()

    assert run(max_steps=12, resume=True) == 0
    skipped = metrics(tmp_path, "skipped")
    assert skipped == [norm is None for norm in metrics(tmp_path, "grad_norm")] and not skipped[-1]
    (told,) = (each for each in record(tmp_path)["warnings"] if each["code"] == "steps-skipped")
    assert f"{sum(skipped)} of 12 steps" in told["message"]
    trained, source = (mean_loss(load(each), model, pairs) for each in (tmp_path / "model", model))
    assert trained < source - 0.05


def test_an_overflow_that_no_scale_cures_ends_the_run(groups, pairs, tmp_path):
    huge = tiny.model(num_hidden_layers=2)
    with torch.no_grad():
        huge.model.norm.weight.fill_(1e6)
    huge.save_pretrained(tmp_path / "huge")
    tiny.tokenizer().save_pretrained(tmp_path / "huge")
    options = {"model": tmp_path / "huge", "use_fsdp": True, "max_steps": 50}
    (found,) = run_in_fp16(groups(2), pairs, tmp_path / "run", **options).diagnostics
    assert found.code == "not-finite" and "--mixed_precision bf16" in found.hint
