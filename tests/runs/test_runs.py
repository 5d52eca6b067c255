"""Past runs: `list`, names, trackers, pages of metrics, and `launcher.fit`."""

import json
import os
import re
import shutil
import signal
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import ROOT, Command, launcher, metrics, record, until
from safetensors.torch import load_file
from training import assert_sharded, attempt, train

import launcher as api
from launcher.cli import main
from launcher.runs.files import page
from launcher.runs.folder import RunFolder


def listed(folder, capsys):
    capsys.readouterr()
    assert main(["list", str(folder), "--json"]) == 0
    return {run["name"]: run for run in json.loads(capsys.readouterr().out)["runs"]}


def test_list_shows_what_differs_and_a_damaged_run_alone(groups, model, pairs, tmp_path, capsys):
    options = {"model": model, "use_fsdp": True, "max_steps": 4, "eval_rows": 4, "eval_steps": 0.5}
    train(groups(2), pairs, tmp_path / "a", run_name="slow", learning_rate=1e-4, **options)
    train(groups(2), pairs, tmp_path / "deep/b", learning_rate=1e-2, **options)
    (tmp_path / "c").mkdir()
    (tmp_path / "c/run.json").touch()
    (tmp_path / "latest").symlink_to("deep/b")
    runs = listed(tmp_path, capsys)
    assert runs.keys() == {"slow", "b", "c"} and api.Run(str(tmp_path / "a")).step == 4
    assert [runs[name]["status"] for name in ("slow", "b", "c")] == [*["succeeded"] * 2, "damaged"]
    assert (runs["slow"]["options"], runs["slow"]["step"]) == ({"learning_rate": 1e-4}, 4)
    evaluated = metrics(tmp_path / "deep/b", "eval_loss")
    assert len(evaluated) == 2 and runs["b"]["best_eval_loss"] == min(evaluated)


def test_a_resume_with_no_step_left_refuses_what_would_train_nothing(
    groups, model, pairs, tmp_path
):
    options = {
        "model": model,
        "use_fsdp": True,
        "max_steps": 1,
        "resume": True,
        "save_at_end": True,
    }
    options["lora_rank"] = 2
    train(groups(2), pairs, tmp_path, **options)
    before = record(tmp_path)
    changes = {
        "learning_rate": 0.5,
        "mixed_precision": "bf16",
        "weight_decay": 0.3,
        "batch_size": 1,
    }
    for key, value in changes.items():
        refusal = str(attempt(groups(2), pairs, tmp_path, **options | {key: value}))
        assert re.search(f"would have no effect:\n  (global_)?{key}: ", refusal)
    assert record(tmp_path) == before

    # As a longer try leaves it, if it fails at once.
    before["recipe"]["learning_rate"]["value"] = 0.5
    (tmp_path / "run.json").write_text(json.dumps(before))
    assert "0.003 -> 0.5" in str(attempt(groups(2), pairs, tmp_path, learning_rate=None, **options))
    assert len(train(groups(1), pairs, tmp_path, **options)) == 1
    assert len(train(groups(1), pairs, tmp_path, gradient_accumulation_steps=2, **options)) == 1
    assert len(train(groups(2), pairs, tmp_path, save_dtype="bf16", **options)) == 1
    assert (
        len(train(groups(2), pairs, tmp_path, **options | {"max_steps": 2, "batch_size": 1})) == 2
    )


def test_a_resume_cannot_take_back_epochs(groups, model, pairs, tmp_path):
    options = {"model": model, "use_fsdp": True, "batch_size": 4, "save_at_end": True}
    train(groups(2), pairs, tmp_path, epochs=1.9, **options)
    assert "-> 1.2" in str(attempt(groups(2), pairs, tmp_path, epochs=1.2, resume=True))
    assert attempt(groups(2), pairs, tmp_path, resume=True, **options) == 0


def test_a_name_resumes_no_namesake(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "runs/lr_1_2").mkdir(parents=True)
    saved = {"format_version": 1, "recipe": {"run_name": {"value": "lr 1:2"}}}
    (folder / "run.json").write_text(json.dumps(saved))
    assert main(["train", "a.txt", "--resume", "--run_name", "lr 1/2"]) == 2
    assert "which is lr 1:2's" in capsys.readouterr().err


def test_tensorboard_shows_each_branch_alone(groups, model, pairs, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options = {"model": model, "use_fsdp": True, "max_steps": 3, "report_to": "tensorboard"}
    options |= {"save_steps": 1, "eval_rows": 2, "eval_on_start": True}
    first = train(groups(2), pairs, tmp_path, **options)
    back = {"resume_from_checkpoint": tmp_path / "checkpoints/step-1", "learning_rate": 0.3}
    second = train(groups(2), pairs, tmp_path, **options | back)
    assert first != second
    for folder, losses in {tmp_path: second, tmp_path / "branches/1": first}.items():
        events = EventAccumulator(str(folder / "trackers/fsdp-launcher")).Reload()
        assert [event.value for event in events.Scalars("loss")] == pytest.approx(losses)
        assert [event.step for event in events.Scalars("eval_loss")] == [0, 3]


class NotingWandb:
    """Stands in for the package, and writes down what it is told."""

    def __init__(self, file):
        self.file = file

    def __call__(self):
        from launcher.train import setup

        def note(what, *arguments, **details):
            with self.file.open("a") as file:
                print(json.dumps([what, details]), file=file)
            return SimpleNamespace(log=partial(note, "log"), finish=lambda **_: None)

        config = SimpleNamespace(update=lambda *_, **__: None)
        sys.modules["wandb"] = SimpleNamespace(init=partial(note, "init"), config=config)
        setup.get_available_trackers = lambda: ["wandb"]


@pytest.mark.full
@pytest.mark.ranks
def test_a_named_run_is_logged_thinly_and_when_killed_is_not_running(model, text, tmp_path, capsys):
    words = ["train", text, "--model", model, "--use_fsdp", "--device", "cpu", "--max_length", 16]
    words += ["--run_name", "mine", "--logging_steps", 3, "--report_to", "wandb"]
    out, told = tmp_path / "run", tmp_path / "wandb.jsonl"
    words += ["--max_steps", 10**6, "--output_dir", out]
    command = Command(*words, env={"WANDB_PROJECT": "theirs"}, before=NotingWandb(told))
    until(lambda: len(metrics(out)) > 7)
    assert_sharded(out, 2)
    assert listed(tmp_path, capsys)["mine"]["status"] == "running"
    os.kill(command.process.pid, signal.SIGKILL)
    until(lambda: listed(tmp_path, capsys)["mine"]["status"] != "running", 10)

    (_, started), *logged = map(json.loads, told.read_text().splitlines())
    assert (started["project"], started["name"]) == ("theirs", "mine")
    assert Path(started["dir"]).is_relative_to(out)
    assert [details["step"] for _, details in logged[:2]] == [3, 6]
    shown = [line for line in command.wait().output.splitlines() if line.startswith("step ")]
    assert [line.split()[1] for line in shown[:2]] == ["3/1000000", "6/1000000"]
    assert " lr " in shown[0] and shown[0].endswith(" left")
    assert metrics(out, "step")[:7] == [1, 2, 3, 4, 5, 6, 7]


@given(st.integers(0, 30), st.integers(0, 35), st.integers(1, 9), st.sets(st.integers(0, 30)))
def test_a_page_is_a_slice_of_the_rows(tmp_path_factory, steps, offset, size, blanks):
    rows = [{"step": step, "loss": 1 / step} for step in range(1, steps + 1)]
    lines = ("\n" * (index in blanks) + json.dumps(row) + "\n" for index, row in enumerate(rows))
    (path := tmp_path_factory.getbasetemp() / "paged.jsonl").write_text("".join(lines) + '{"st')
    wanted = rows[offset : offset + size]
    assert page(path, offset, size) == (wanted, offset + len(wanted))


def test_fit_refuses_by_the_arguments_name(tmp_path):
    with pytest.raises(api.LauncherError, match="it is called batch_size here"):
        api.fit("data.txt", micro_batch_size=2)
    with pytest.raises(api.LauncherError, match="holds a comma"):
        api.fit("data.txt", add_tokens=["<a,b>"])
    with pytest.raises(api.LauncherError, match="<a,b> would be split"):
        api.fit("data.txt", add_tokens="<c>,<a,b>")
    from_numpy = {"seed": np.int64(1), "lr": np.float64(0.1), "data_weights": np.ones(1)}
    with pytest.raises(api.LauncherError, match=r"no data at .*nowhere") as refusal:
        api.fit(tmp_path / "nowhere.txt", model="a/b", **from_numpy)
    assert refusal.value.diagnostics[0].code == "no-data"


@pytest.mark.full
@pytest.mark.ranks
def test_each_fit_in_one_folder_keeps_its_own_result(model, pairs, tmp_path):
    options = {"model": model, "device": "cpu", "num_processes": 1, "eval_rows": 2}
    options |= {"output_dir": tmp_path, "overwrite_output_dir": True}
    runs, rows = [], []
    for steps, rate in ((1, 1e-2), (2, 1e-4)):
        runs.append(api.fit(pairs, max_steps=steps, learning_rate=rate, **options))
        rows.append(metrics(tmp_path))
    assert [run.metrics for run in runs] == rows and len(set(runs)) == 2
    assert [run.best_eval_loss for run in runs] == [each[-1]["eval_loss"] for each in rows]
    assert [(run.step, run.options["learning_rate"]) for run in runs] == [(1, 1e-2), (2, 1e-4)]
    with pytest.raises(api.LauncherError, match="its model is not this run's"):
        _ = runs[0].model_path
    again = api.fit(None, output_dir=tmp_path, resume=True)  # no step is left, so it is the same
    assert runs[1].model_path == again.model_path == tmp_path / "model"


def test_a_fit_that_is_stopped_before_it_begins_shows_no_earlier_run(tmp_path, monkeypatch):
    earlier = {"format_version": 1, "status": "succeeded", "launch_id": "1@1"}
    (tmp_path / "run.json").write_text(json.dumps(earlier))
    monkeypatch.setattr("launcher.launch.subprocess._CHILD", f"exit({128 + signal.SIGTERM})")
    with pytest.raises(api.LauncherError, match="before the run began"):
        api.fit("data.txt", model="a/b", output_dir=tmp_path, overwrite_output_dir=True)


@pytest.mark.ranks
def test_fit_in_a_kernel_that_has_used_torch(model, text, tmp_path):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(cwd=tmp_path)
    fit = f"launcher.fit({str(text)!r}, 'full_shard', model={str(model)!r}, device='cpu', "
    fit += "max_length=16, run_name='cell', resume=True, max_steps={})"
    out, shown = tmp_path / "runs/cell", []
    try:
        client.execute(
            "import launcher, torch\ntorch.ones(500, 500, requires_grad=True).sum().backward()"
        )
        endless = client.execute(fit.format(10**6))
        until(lambda: metrics(out))
        manager.interrupt_kernel()
        # A kernel that was slow to start has also answered several requests for its info.
        replies = iter(partial(client.get_shell_msg, timeout=120), None)
        reply = next(each for each in replies if each["parent_header"]["msg_id"] == endless)
        assert reply["content"]["ename"] == "KeyboardInterrupt"
        assert record(out)["status"] == "stopped"
        step = len(metrics(out))
        assert (out / f"checkpoints/step-{step}").is_dir()
        client.execute_interactive(
            f"run = {fit.format(step + 1)}\nprint(run.status, len(run.metrics), run.model_path)",
            output_hook=lambda message: shown.append(message["content"].get("text", "")),
            timeout=120,
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert_sharded(out, 2)
    assert "verified" in "".join(shown)
    assert "".join(shown).endswith(f"succeeded {step + 1} {out / 'model'}\n")


@pytest.mark.parametrize(
    ("flags", "config", "words"),
    [
        ({"lora_alpha": 64}, {}, "lora_alpha: 4 -> 64"),
        ({}, {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, "rope_theta: 10"),
        ({}, {"rms_norm_eps": 0.1}, "rms_norm_eps: "),
        ({}, {"hidden_act": "gelu"}, "hidden_act: silu -> gelu"),
        ({"lora_alpha": 4}, {"use_cache": False, "transformers_version": "1.0"}, None),
    ],
)
def test_a_resume_refuses_what_would_make_another_model_of_the_weights(
    groups, model, pairs, tmp_path, flags, config, words
):
    own, run = shutil.copytree(model, tmp_path / "model"), tmp_path / "run"
    options = {"model": own, "use_fsdp": True, "save_at_end": True, "resume": True}
    options |= {"lora_rank": 2} if flags else {}
    train(groups(2), pairs, run, max_steps=1, **options)
    path = own / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    outcome = attempt(groups(2), pairs, run, max_steps=2, **options | flags)
    assert words in str(outcome) if words else outcome == 0
    assert len(metrics(run)) == (1 if words else 2)


@pytest.mark.full
@pytest.mark.ranks
def test_a_run_keeps_each_warning_that_it_showed_once(model, pairs, tmp_path, capsys):
    words = ["train", pairs, "--model", model, "--use_fsdp", "--device", "cpu", "--resume"]
    words += ["--max_length", 60, "--project", "idle", "--output_dir", tmp_path / "run"]
    for steps in (1, 2):
        output = launcher(*words, "--max_steps", steps).ok().output
        shown = re.findall(r"^warning\[(.+?)\]: (.*)", output, re.MULTILINE)
        kept = listed(tmp_path, capsys)["run"]["warnings"]
        assert sorted((each["code"], each["message"]) for each in kept) == sorted(shown)
    assert {"rows-cut", "no-effect"} <= {code for code, _ in shown}
    assert main(["list", str(tmp_path)]) == 0 and "rows-cut" in capsys.readouterr().out


def test_list_fits_the_terminal_and_tells_branches_apart(
    groups, model, pairs, tmp_path, capsys, monkeypatch
):
    options = {"model": model, "use_fsdp": True, "max_steps": 2, "save_steps": 1, "lora_rank": 2}
    train(groups(2), pairs, run := tmp_path / "a", run_name="mine", **options)
    others = {"learning_rate": 0.125, "weight_decay": 0.25, "max_grad_norm": 0.5, "seed": 7}
    others |= {"lr_scheduler_type": "cosine", "adam_beta2": 0.75, "logging_steps": 2}
    train(
        groups(2), pairs, run, resume_from_checkpoint=run / "checkpoints/step-1", shards=2, **others
    )
    assert list(listed(tmp_path, capsys)) == ["mine", "mine (branch 1)"]
    monkeypatch.chdir(tmp_path)
    assert main(["list", "."]) == 0
    shown = capsys.readouterr().out
    assert "learning_rate=0.125" in shown and max(map(len, shown.splitlines())) <= 80
    saved = load_file(run / "model/adapter_model.safetensors")
    count = sum(each.numel() for each in saved.values())
    assert f"LoRA trains {count:,} parameters" in (run / "logs/rank-0.log").read_text()


def test_list_knows_a_branch_by_its_number_and_shows_a_cut_names_folder(
    groups, model, pairs, tmp_path, capsys
):
    train(groups(1), pairs, run := tmp_path / "branches/exp", model=model, max_steps=1)
    long = shutil.copytree(run, tmp_path / f"first-{'x' * 80}")
    for number in ("10", "2"):
        shutil.copytree(long, tmp_path / "broken/branches" / number)
    (tmp_path / "broken/run.json").touch()
    statuses = [(name, row["status"]) for name, row in listed(tmp_path, capsys).items()]
    sound = [(name, "succeeded") for name in ("broken (branch 2)", "broken (branch 10)", long.name)]
    assert statuses == [("exp", "succeeded"), ("broken", "damaged"), *sound]
    assert main(["list", str(tmp_path)]) == 0 and str(long) in capsys.readouterr().out


@pytest.mark.ranks
def test_a_script_is_traced_on_every_rank_and_listed_with_its_rate(model, text, tmp_path, capsys):
    words = ["run", "--use_fsdp", "--device", "cpu", "--trace", ROOT / "examples/trainer_script.py"]
    words += ["--model_name_or_path", model, "--train_file", text, "--max_steps", 5]
    done = launcher(*words, "--output_dir", run := tmp_path / "a", "--learning_rate", 0.125).ok()
    assert_sharded(run, 2)
    for name in ("trace.json", "logs/rank-1.trace.json"):
        assert "FSDP::all_gather" in (run / name).read_text()
    shares = dict(each[::-1] for each in re.findall(r"(\d+)%  ([\w -]+)", done.output))
    assert sum(map(int, shares.values())) == pytest.approx(100, abs=4)
    assert int(shares["all-gather"]) > 0 and int(shares["other operators "]) > 0
    other = shutil.copytree(run, tmp_path / "b")
    RunFolder(other).update_record(learning_rate=0.5)
    assert listed(tmp_path, capsys)["a"]["options"] == {"learning_rate": 0.125}
