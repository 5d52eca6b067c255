"""A script's own ways of saving a sharded model write the whole of it, or are refused."""

from contextlib import suppress

import pytest
import registry
import scripting
import torch
import toys
from safetensors.torch import load_file
from toys import Case, adamw, take_steps
from transformers import AutoModelForCausalLM

import launcher

VERSIONS = ["full_shard", "fsdp1"]


def save_pretrained(source, folder, profile, device, writers):
    accelerator = launcher.accelerator(profile, device=device, fsdp_activation_checkpointing=True)
    model = accelerator.prepare(AutoModelForCausalLM.from_pretrained(source))
    assert accelerator.verdicts[-1].observed.parameter_share == pytest.approx(0.5, abs=0.02)
    with torch.no_grad():
        model(torch.ones(1, 4, dtype=torch.long, device=accelerator.device))
    if accelerator.process_index in writers:
        accelerator.unwrap_model(model).save_pretrained(folder)
    accelerator.wait_for_everyone()


@pytest.mark.parametrize("profile", VERSIONS)
@pytest.mark.parametrize("writers", [[0], [0, 1]])
def test_save_pretrained_writes_the_whole_model(groups, model, tmp_path, profile, writers):
    groups(2).run(save_pretrained, model, tmp_path, profile, groups(2).device, writers)
    saved, source = (load_file(each / "model.safetensors") for each in (tmp_path, model))
    torch.testing.assert_close(saved, source, atol=0, rtol=0, check_dtype=False)
    assert "FSDP" not in (tmp_path / "config.json").read_text()


def save_with_torch(path, profile, device, writers):
    case = Case(toys.Tied, profile, device)
    optimizer = case.prepare(adamw(case.model))
    take_steps(case.model, optimizer, case.rows)
    if case.accelerator.process_index in writers:
        torch.save({"model": case.accelerator.unwrap_model(case.model).state_dict()}, path)
    case.accelerator.wait_for_everyone()
    take_steps(case.plain, adamw(case.plain))
    saved = torch.load(path, case.accelerator.device)["model"]
    torch.testing.assert_close(dict(saved), dict(case.plain.state_dict()), atol=2e-5, rtol=0)
    if profile != "fsdp1":
        take_steps(case.model, optimizer, case.rows)
        case.model.load_state_dict(saved)
        loaded = {name: each.full_tensor() for name, each in case.model.state_dict().items()}
        torch.testing.assert_close(loaded, dict(saved), atol=0, rtol=0)


@pytest.mark.parametrize("profile", VERSIONS)
@pytest.mark.parametrize("writers", [[0], [1], [0, 1]])
def test_torch_save_writes_the_whole_state_dict(groups, tmp_path, profile, writers):
    groups(2).run(save_with_torch, tmp_path / "model.pt", profile, groups(2).device, writers)


class Composite(toys.Plain):
    """Saves as sentence-transformers does: part by part, after trying itself for its card."""

    def __init__(self):
        super().__init__()
        self.score = torch.nn.Linear(2, 1)  # of which rank 1 has an empty shard

    def save_pretrained(self, folder):
        with suppress(Exception), torch.no_grad():
            toys.loss_of(self, 0)
        for name, part in self.named_children():
            torch.save(part.state_dict(), folder / name)


def save_by_parts(folder, profile, device):
    case = Case(Composite, profile, device)
    case.prepare()
    model = case.accelerator.unwrap_model(case.model)
    model.save_pretrained(folder)
    for name, part in case.plain.named_children():
        torch.testing.assert_close(
            torch.load(folder / name, case.accelerator.device), dict(part.state_dict())
        )
    case.accelerator.save(case.model.state_dict(), folder / "by accelerate")
    toys.loss_of(case.model, 0).backward()
    torch.save(model.state_dict(), folder / "whole")
    case.accelerator.wait_for_everyone()
    for name in ("whole", "by accelerate"):
        assert (
            torch.load(folder / name)["score.weight"].tolist() == case.plain.score.weight.tolist()
        )


@pytest.mark.parametrize("profile", VERSIONS)
def test_a_model_may_save_its_parts_one_by_one(groups, tmp_path, profile):
    groups(2).run(save_by_parts, tmp_path, profile, groups(2).device)


def save_the_optimizer(path, profile, device):
    case = Case(toys.Plain, profile, device)
    optimizer = case.prepare(adamw(case.model))
    take_steps(case.model, optimizer, case.rows)
    torch.save(optimizer.state_dict(), path.with_suffix(f".{case.accelerator.process_index}"))
    with pytest.raises(launcher.VerificationError, match="only one rank's shard"):
        torch.save(optimizer.state_dict(), path)


@pytest.mark.parametrize("profile", VERSIONS)
def test_shards_may_go_to_a_file_for_each_rank_and_not_to_one(groups, tmp_path, profile):
    groups(2).run(save_the_optimizer, tmp_path / "state", profile, groups(2).device)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["state.0", "state.1"]


TIED = {"decoder.embed_tokens.weight", "encoder.embed_tokens.weight", "lm_head.weight"}
PREDICTS = """
import sys, torch, transformers
source, out = sys.argv[1:]
rows = [{"input_ids": [3 + i, 4, 5, 1], "labels": [6, 7 + i, 1]} for i in range(8)]
arguments = transformers.Seq2SeqTrainingArguments(
    out, max_steps=1, predict_with_generate=True, generation_max_length=4
)
model = transformers.AutoModelForSeq2SeqLM.from_pretrained(source)
trainer = transformers.Seq2SeqTrainer(model, arguments, train_dataset=rows)
trainer.train()
trainer.save_model(f"{out}/before")
torch.save(torch.tensor(trainer.predict(rows).predictions), f"{out}/{arguments.process_index}.pt")
trainer.save_model(f"{out}/after")
if trainer.is_world_process_zero():  # while the other rank ends
    model.save_pretrained(f"{out}/alone")
"""


@pytest.mark.ranks
@pytest.mark.parametrize("profile", [pytest.param("full_shard", marks=pytest.mark.full), "fsdp1"])
def test_generating_changes_no_weight(tmp_path, profile):
    registry.build("seq2seq", "t5").save_pretrained(tmp_path / "t5")
    (script := tmp_path / "predicts.py").write_text(PREDICTS)
    out = tmp_path / "out"
    done = scripting.run("--profile", profile, "--mixed_precision=no", script, tmp_path / "t5", out)
    assert "50% of" in done.ok().output
    before, *others = (
        load_file(out / name / "model.safetensors") for name in ("before", "after", "alone")
    )
    for other in others:
        assert before.keys() - other.keys() <= TIED
        torch.testing.assert_close(other, {name: before[name] for name in other}, atol=0, rtol=0)
    plain = type(registry.build("seq2seq", "t5")).from_pretrained(out / "before")
    expected = plain.generate(torch.tensor([[3 + i, 4, 5, 1] for i in range(8)]), max_length=4)
    assert torch.load(out / "0.pt")[:8, : expected.shape[1]].tolist() == expected.tolist()


ADAFACTOR = """
import sys, transformers
rows = [{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}] * 8
arguments = transformers.TrainingArguments(sys.argv[2], max_steps=1, optim="adafactor")
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
transformers.Trainer(model, arguments, train_dataset=rows).train()
"""


@pytest.mark.full
@pytest.mark.ranks
@pytest.mark.parametrize("profile", VERSIONS)
def test_trainer_with_adafactor_stops_before_its_first_update(model, tmp_path, profile):
    (script := tmp_path / "adafactor.py").write_text(ADAFACTOR)
    done = scripting.run("--profile", profile, script, model, tmp_path / "out")
    assert done.status == 3 and "error[wrong-update]" in done.output, done.output
    assert "50% of" in done.output and "adafactor.py:6" in done.output
