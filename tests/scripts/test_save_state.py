"""accelerate's `save_state` and `load_state`, a loop's stops, and the export of a script's work."""

import os
import shutil
import signal
from pathlib import Path
from unittest.mock import patch

import pytest
import scripting
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from peft import LoraConfig, get_peft_model
from processes import record
from pytest import approx
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import launcher
from launcher.diagnostics import LauncherError
from launcher.runs.listing import find_runs
from launcher.scripts import state_folder
from launcher.scripts.export import _read_weights, export
from launcher.scripts.state_folder import StateFolder, find_home, leave_directions, with_checkpoint

ROOT = Path(__file__).parents[2]
LOOP = ROOT / "tests/support/scripts/state_loop.py"
RESUMING = ("--start_from", "{checkpoint}")
STOPPED = 128 + signal.SIGUSR1
FSDP1, FSDP2 = {"fsdp_version": 1}, {"fsdp_version": 2}
FULL, SHARDED = ({"fsdp_state_dict_type": f"{kind}_STATE_DICT"} for kind in ("FULL", "SHARDED"))
versions = pytest.mark.parametrize("version", [FSDP1, FSDP2], ids=["fsdp1", "fsdp2"])


class Counter:
    def __init__(self):
        self.value = torch.zeros(1)

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Loop:
    """Trains two models on shuffled rows, with one optimizer for both or with one for each."""

    def __init__(self, device, settings, joint=False, dropout=0.0, **arguments):
        self.accelerator = accelerator = launcher.accelerator(
            device=device, **{"use_fsdp": True} | settings, **arguments
        )
        torch.manual_seed(0)
        rows = torch.randn(12, 4)
        self.models = [accelerator.prepare(self.build(dropout)) for _ in range(2)]
        if accelerator.settings.use_fsdp:
            share = accelerator.verdicts[-1].observed.parameter_share
            assert share == approx(1 / accelerator.num_processes)
        held = [list(each.parameters()) for each in self.models]
        held = [held[0] + held[1]] if joint else held
        optimizers = (torch.optim.AdamW(each, 0.05) for each in held)
        self.optimizers = list(map(accelerator.prepare_optimizer, optimizers))
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizers[0].optimizer, 0.9)
        self.counter = Counter()
        accelerator.register_for_checkpointing(self.schedule, self.counter)
        self.loader = accelerator.prepare(DataLoader(rows, 4 // accelerator.num_processes, True))

    @staticmethod
    def build(dropout):
        blocks = (nn.Sequential(nn.Linear(4, 4), nn.Dropout(dropout)) for _ in range(2))
        return nn.Sequential(*blocks)

    def train(self, last, after_step=lambda step: None):
        losses = {}
        while (step := int(self.counter.value)) < last:
            for batch in self.accelerator.skip_first_batches(self.loader, step % 3):
                loss = self.models[1](self.models[0](batch)).square().mean()
                self.accelerator.backward(loss)
                for optimizer in self.optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
                self.schedule.step()
                self.counter.value = self.counter.value + 1
                step += 1
                losses[step] = self.accelerator.reduce(loss.detach(), "mean").item()
                after_step(step)
        return losses


def save_and_resume(device, out, then, now, options):
    """Returns the unbroken losses, and those after loading each of some steps."""
    first = Loop(device, then, **options)

    def save(step):
        if step in (0, 3, 4):
            first.accelerator.save_state(out / f"step_{step}")

    save(0)
    unbroken, resumed = first.train(9, save), []
    second = Loop(device, now, **options)
    for step in (4, 0, 3):  # the later loads go into a loop that has trained
        second.accelerator.load_state(out / f"step_{step}")
        resumed.append(second.train(9))
    return unbroken, resumed, Loop(device, then, **options).train(9)


@pytest.mark.parametrize(
    ("then", "now", "options"),
    [
        (FSDP1 | SHARDED, FSDP1 | SHARDED, {"dropout": 0.2}),
        (FSDP2 | FULL, FSDP2 | FULL, {"dropout": 0.2, "joint": True}),
        (FSDP1 | FULL, FSDP2, {"joint": True}),
        (FSDP2 | SHARDED, FSDP1 | {"fsdp_sharding_strategy": "SHARD_GRAD_OP"}, {"joint": True}),
        pytest.param(FSDP2, {"use_fsdp": False}, {}, marks=pytest.mark.full),
        pytest.param({"use_fsdp": False}, FSDP1, {}, marks=pytest.mark.full),
        pytest.param(FSDP1 | {"fsdp_use_orig_params": False}, FSDP2, {}, marks=pytest.mark.full),
    ],
)
def test_a_loaded_state_trains_on_as_the_unbroken_loop(groups, tmp_path, then, now, options):
    ranks = groups(2)
    results = ranks.run(save_and_resume, ranks.device, tmp_path, then, now, options)
    unbroken, resumed, never_saved = results[0]
    assert unbroken == approx(never_saved, rel=1e-5)
    assert [len(each) for each in resumed] == [5, 9, 6]
    for losses in resumed:
        assert losses == approx({step: unbroken[step] for step in losses}, rel=1e-4)
    assert StateFolder(tmp_path / "step_4").damage() is None
    names = [".launcher", "step_0", "step_3", "step_4"]
    assert sorted(path.name for path in tmp_path.iterdir()) == names
    assert max(tmp_path.iterdir(), key=os.path.getctime).name == "step_4"
    assert [run.name for run in find_runs(tmp_path)] == [tmp_path.name]


def save_an_epoch(device, settings, path, save):
    loop = Loop(device, settings)
    loop.train(3)
    save(loop.accelerator, path)
    return next_loss_on_fixed_rows(loop)


def load_an_epoch(device, settings, path):
    loop = Loop(device, settings)
    loop.accelerator.load_state(path)
    return next_loss_on_fixed_rows(loop)


def next_loss_on_fixed_rows(loop):
    rows = DataLoader(torch.ones(12, 4), 4 // loop.accelerator.num_processes)
    loop.loader = loop.accelerator.prepare(rows)
    return loop.train(6)


def save_ours(accelerator, path):
    accelerator.save_state(path)


@versions
@pytest.mark.parametrize("kind", [SHARDED, pytest.param(FULL, marks=pytest.mark.full)])
def test_a_folder_of_stock_accelerate_loads_with_its_optimizer(groups, tmp_path, version, kind):
    ranks, settings = groups(2), version | kind
    expected = ranks.run(save_an_epoch, ranks.device, settings, tmp_path, Accelerator.save_state)
    assert not (tmp_path / "manifest.json").exists()
    assert ranks.run(load_an_epoch, ranks.device, settings, tmp_path)[0] == approx(expected[0])


def test_a_fresh_start_keeps_the_checkpoint_that_it_would_replace(groups, tmp_path):
    ranks, path = groups(2), tmp_path / "state"
    expected = ranks.run(save_an_epoch, ranks.device, FSDP2, path, save_ours)[0]
    ranks.run(save_an_epoch, ranks.device, FSDP1, path, save_ours)
    kept = tmp_path / ".launcher/run/branches/1/state"
    assert "FSDP2" in StateFolder(kept).facts()["layout"] and StateFolder(path).damage() is None
    assert ranks.run(load_an_epoch, ranks.device, FSDP2, kept)[0] == approx(expected)


@pytest.mark.full
def test_a_state_loads_on_another_number_of_ranks(groups, tmp_path):
    device, path = groups(2).device, tmp_path / "state"
    expected = groups(2).run(save_an_epoch, device, FSDP1 | SHARDED, path, save_ours)[0]
    assert groups(1).run(load_an_epoch, device, FSDP2, path)[0] == approx(expected, rel=1e-4)


def refusal_of(action, *arguments):
    with pytest.raises(LauncherError) as raised:
        action(*arguments)
    return raised.value.diagnostics[0].code


def name_automatically(device, out, settings):
    project = ProjectConfiguration(str(out), automatic_checkpoint_naming=True, total_limit=2)
    loop = Loop(device, settings, project_config=project)
    accelerator, loaded = loop.accelerator, []

    def save_hook(models, weights, folder):
        if accelerator.is_main_process:
            for _ in models:
                weights.pop()
            Path(folder, "hook.txt").write_text(Path(folder).name)

    def load_hook(models, folder):
        while models:
            models.pop()
        loaded.append(Path(folder, "hook.txt").read_text())

    accelerator.register_save_state_pre_hook(save_hook)
    accelerator.register_load_state_pre_hook(load_hook)
    own = Counter()
    own.value += accelerator.process_index
    accelerator.register_for_checkpointing(own)
    loop.train(3, lambda _: accelerator.save_state())
    expected, own.value = loop.train(6), None
    accelerator.load_state()
    assert loop.train(6) == approx(expected) and own.value == accelerator.process_index
    assert loaded == ["checkpoint_2"]
    if accelerator.is_main_process:
        (out / "checkpoints/checkpoint_1/hook.txt").write_text("checkpoint_X")
    accelerator.wait_for_everyone()
    return refusal_of(accelerator.load_state, out / "checkpoints/checkpoint_1")


@versions
def test_hooks_automatic_names_and_checksums(groups, tmp_path, version):
    codes = groups(2).run(name_automatically, groups(2).device, tmp_path, version)
    assert codes == ["damaged-checkpoint"] * 2
    kept = sorted(path.name for path in (tmp_path / "checkpoints").iterdir())
    assert kept == ["checkpoint_1", "checkpoint_2"]


def save_over_and_over(device, path):
    loop = Loop(device, FSDP2)
    loop.accelerator.save_state(path)
    loop.train(3)
    with patch.object(StateFolder, "settle"):  # as if killed before the files have moved in
        loop.accelerator.save_state(path)
    expected = loop.train(6)
    loop.accelerator.load_state(path)
    assert loop.train(6) == approx(expected)
    with torch.no_grad():
        next(loop.models[0].parameters()).fill_(torch.nan)
    return refusal_of(loop.accelerator.save_state, path)


def test_a_folder_that_is_saved_again_keeps_the_scripts_files_and_stays_sound(groups, tmp_path):
    (path := tmp_path / "latest").mkdir()
    (path / "notes.txt").touch()
    assert groups(2).run(save_over_and_over, groups(2).device, path) == ["not-finite"] * 2
    assert (path / "notes.txt").exists() and StateFolder(path).damage() is None


@pytest.mark.parametrize(
    ("words", "without"),
    [
        ("-a --from {checkpoint} -b", "-a -b"),
        ("-a --from={checkpoint}", "-a"),
        ("--lr=1 {checkpoint}", "--lr=1"),
        ("data resume={checkpoint}", "data"),
    ],
)
def test_the_placeholder_is_filled_in_or_left_out_with_its_flag(words, without):
    assert with_checkpoint(words.split(), None) == without.split()
    assert with_checkpoint(words.split(), Path("x")) == words.format(checkpoint="x").split()


def test_a_run_is_found_by_the_flag_that_named_it_or_by_its_whole_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for home, words in {"first": ["--out", "first"], "unnamed": ["--config", "a.yaml"]}.items():
        state_folder.run_folder(tmp_path / home).path.mkdir(parents=True)
        leave_directions(tmp_path / home, "x.py", [*words, *RESUMING])
        assert find_home("x.py", [*words, *RESUMING]) == tmp_path / home
    assert find_home("x.py", ["--out=first", "--epochs", "9", *RESUMING]) == tmp_path / "first"
    assert find_home("x.py", ["--model", "first", "--out", "second", *RESUMING]) is None
    assert find_home("x.py", ["--config", "b.yaml", *RESUMING]) is None


def launch(*flags, out, words=(), stop_at=99, implied=False, ranks=2):
    variables = {"STOP_AT": str(stop_at)} | ({"LAUNCHER_IMPLIES_RESUME": "1"} if implied else {})
    command = ("run", "--device=cpu", "--num_processes", ranks, "--use_fsdp=true", *flags, LOOP)
    return scripting.launcher(
        *command, "--out", out, *words, env=variables, before=scripting.Forked()
    )


@pytest.mark.ranks
@pytest.mark.parametrize("version", [2, pytest.param(1, marks=pytest.mark.full)])
def test_a_stopped_loop_ends_with_the_unbroken_weights(tmp_path, version):
    flags, out = ("--resume", f"--fsdp_version={version}"), tmp_path / "broken"
    launch(*flags, out=tmp_path / "unbroken", words=RESUMING).ok()
    stopped = launch(*flags, out=out, words=RESUMING, stop_at=11)
    assert stopped.status == STOPPED and "step 13." not in stopped.output, stopped.output
    run = record(out / ".launcher/run")
    assert run["observed"]["parameter_share"] == approx(0.5) and run["status"] == "stopped"
    assert (out / "step_12/own.txt").exists()
    if is_damaged := version == 1:  # the resume then passes over it, to step 9
        shutil.rmtree(out / "step_12/state")
    resumed = launch(*flags, out=out, words=RESUMING).ok()
    assert "step 9." not in resumed.output and ("step 10." in resumed.output) == is_damaged
    weights = (_read_weights(tmp_path / each / "step_99")[0] for each in ("broken", "unbroken"))
    assert_close(*weights, rtol=0, atol=0)
    assert record(out / ".launcher/run")["status"] == "succeeded"


@pytest.mark.ranks
@pytest.mark.parametrize(
    "flag",
    [
        "--fsdp_version=2",
        *(
            pytest.param(f, marks=pytest.mark.full)
            for f in ("--fsdp_version=1", "--use_fsdp=false")
        ),
    ],
)
def test_saving_on_the_main_process_alone_is_named_with_its_line(tmp_path, flag):
    done = launch(flag, out=tmp_path, words=["--saves_alone"])
    assert done.status == 3 and "accelerator.save_state()" in done.output, done.output
    assert f"{LOOP.name}:" in done.output and "is_main_process" in done.output


@pytest.mark.ranks
@pytest.mark.parametrize(
    "flag", ["--resume", pytest.param("--save_minutes=1", marks=pytest.mark.full)]
)
def test_a_typed_flag_that_cannot_be_honoured_is_refused_before_the_first_update(tmp_path, flag):
    done = launch(flag, out=tmp_path, ranks=1)
    assert done.status == 2 and "error[no-resume]" in done.output, done.output
    assert "took step" not in done.output


@pytest.mark.ranks
@pytest.mark.full
def test_a_job_that_starts_over_is_not_requeued_again_and_one_that_resumes_itself_is(tmp_path):
    options = {"out": tmp_path / "out", "implied": True, "ranks": 1}
    assert launch("--resume", stop_at=5, **options).status == STOPPED
    saved = (tmp_path / "out/step_3/manifest.json").stat().st_mtime
    again = launch("--resume", stop_at=5, **options)
    assert again.status == 2 and "error[no-resume]" in again.output, again.output
    assert (tmp_path / "out/step_3/manifest.json").stat().st_mtime == saved
    own = launch("--resume", words=["--finds_its_own"], stop_at=8, **options)
    assert own.status == STOPPED and "step 6." not in own.output, own.output


@pytest.mark.ranks
@pytest.mark.full
def test_a_job_whose_save_does_not_come_within_the_grace_period_is_not_requeued(tmp_path):
    words = [*RESUMING, "--every=50"]
    done = launch("--resume", "--grace_period=6", out=tmp_path, words=words, stop_at=2, ranks=1)
    assert done.status == 1 and "error[no-resume]" in done.output, done.output


TOKENS = torch.arange(5, 13)[None]


def train_and_save(device, source, out, settings, kind, has_lora):
    """Saves through `save_state` and `launcher.resumable`, and returns the logits."""
    accelerator = launcher.accelerator(device=device, use_fsdp=True, **settings)
    torch.manual_seed(0)
    model = kind.from_pretrained(source)
    if has_lora:
        task = "CAUSAL_LM" if kind is AutoModelForCausalLM else "SEQ_CLS"
        model = get_peft_model(model, LoraConfig(task_type=task, target_modules=["q_proj"]))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.05))
    assert accelerator.verdicts[-1].observed.parameter_share == approx(0.5, abs=0.03)
    tokens = TOKENS.to(accelerator.device)
    accelerator.backward(model(input_ids=tokens).logits.square().mean())
    optimizer.step()
    optimizer.zero_grad()
    accelerator.save_state(out / "loop/step_1")
    with launcher.resumable(
        accelerator, out / "resumable", model=model, optimizer=optimizer
    ) as run:
        run.save(1)
    return model(input_ids=tokens).logits.tolist()


def exported(path, out, merge=False):
    export(path, out, merge=merge, dtype_name=None, trust_remote_code=False)
    AutoTokenizer.from_pretrained(out)
    return out


@pytest.mark.parametrize(
    ("settings", "kind", "has_lora"),
    [
        (FSDP1 | SHARDED, AutoModelForSequenceClassification, False),
        (FSDP2 | FULL, AutoModelForCausalLM, True),
        pytest.param(FSDP2, AutoModelForCausalLM, False, marks=pytest.mark.full),
        pytest.param(FSDP1, AutoModelForSequenceClassification, True, marks=pytest.mark.full),
    ],
)
def test_a_loops_checkpoint_is_exported(groups, model, tmp_path, settings, kind, has_lora):
    arguments = (groups(2).device, model, tmp_path, settings, kind, has_lora)
    logits = torch.tensor(groups(2).run(train_and_save, *arguments)[0])
    folders = [
        exported(tmp_path / "loop", tmp_path / "a"),
        exported(tmp_path / "resumable/checkpoints/step-1", tmp_path / "b", merge=has_lora),
    ]
    for folder in folders:
        assert_close(kind.from_pretrained(folder)(TOKENS).logits, logits, rtol=1e-4, atol=1e-4)


TRAINER = """
import sys, torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
rows = [{"input_ids": torch.arange(5, 13), "labels": torch.arange(5, 13)}] * 4
for name in ("whole", "lora"):
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
    if name == "lora":
        config = LoraConfig(task_type="CAUSAL_LM", modules_to_save=["norm"])
        model = get_peft_model(model, config)
    out = f"{sys.argv[2]}/{name}"
    args = TrainingArguments(out, max_steps=2, save_steps=2, learning_rate=0.05)
    trainer = Trainer(model, args, train_dataset=rows)
    trainer.train()
    trainer.save_model(f"{out}-model")
"""


@pytest.mark.ranks
@pytest.mark.full
@pytest.mark.parametrize(("version", "kind"), [(1, "SHARDED"), (2, "SHARDED"), (2, "FULL")])
def test_a_trainers_checkpoint_is_exported(model, tmp_path, version, kind):
    (script := tmp_path / "script.py").write_text(TRAINER)
    flags = (f"--fsdp_version={version}", f"--fsdp_state_dict_type={kind}_STATE_DICT")
    scripting.run("--use_fsdp=true", *flags, script, model, tmp_path).ok()
    scripting.losses(tmp_path / "whole")
    for index, (name, merge) in enumerate([("whole", False), ("lora", False), ("lora", True)]):
        path = tmp_path / name / ("checkpoint-2" if index % 2 else "")
        folders = exported(path, tmp_path / str(index), merge), tmp_path / f"{name}-model"
        ours, theirs = (AutoModelForCausalLM.from_pretrained(f)(TOKENS).logits for f in folders)
        assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def _saves_to_a_url(device):
    loop = Loop(device, FSDP2)
    parts = {"model": loop.models[0], "optimizer": loop.optimizers[0]}
    with pytest.raises(LauncherError, match="save_state takes a local path, not a URL"):
        loop.accelerator.save_state("s3://bucket/run")
    with pytest.raises(LauncherError, match="output_dir takes a local path, not a URL"):
        launcher.resumable(loop.accelerator, "s3://bucket/run", **parts).__enter__()
    return Path("s3:").exists()


def test_a_loop_cannot_save_to_a_url(groups):
    assert groups(2).run(_saves_to_a_url, groups(2).device) == [False, False]
