"""Runs, checkpoints and jobs exactly as each release wrote them. `released/write.py` makes them."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from processes import launcher, metrics, python, record
from pytest import approx
from safetensors.torch import load_file
from selection import sampled
from serving import Server
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from training import assert_sharded
from transformers import AutoModelForCausalLM

import launcher as api
from launcher.cli import main
from launcher.runs.checkpoints import Checkpoint
from launcher.runs.folder import RunFolder
from launcher.runs.record import FORMAT_VERSION
from launcher.train.setup import PreparedRun

pytestmark = pytest.mark.ranks

RELEASED = Path(__file__).parents[1] / "released"
ARCHIVES = sorted(RELEASED.glob("*.tar.xz"))
runs = pytest.mark.parametrize("name", sampled(["sharded", "gathered", "lora"], "lora"))


def only(release):
    return pytest.mark.parametrize(
        "root", [RELEASED / f"{release}.tar.xz"], indirect=True, ids=[""]
    )


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def root(request, tmp_path, monkeypatch):
    shutil.unpack_archive(request.param, tmp_path)  # Python 3.11.2 has no `filter`
    monkeypatch.chdir(tmp_path)
    return tmp_path


class InTheRelease:
    """Lets a command find the archive's model by its Hub name."""

    def __init__(self, root):
        self.root = root

    def __call__(self):
        import huggingface_hub.constants

        huggingface_hub.constants.HF_HUB_CACHE = str(self.root / "hub")
        identity = PreparedRun.identity
        PreparedRun.identity = lambda run: identity(run) | {"a later release's key": 1}


def unbroken_losses(root, name):
    return json.loads((root / "losses.json").read_text())[name]


def test_every_record_and_manifest_opens_with_all_that_it_holds(root):
    records, manifests = list(root.rglob("run.json")), list(root.rglob("manifest.json"))
    assert len(records) == len(manifests) > 5
    for path in records:
        stored, opened = json.loads(path.read_text()), RunFolder(path.parent).record()
        assert (stored.pop("format_version"), opened.format_version) == (1, FORMAT_VERSION)
        assert_holds(vars(opened), stored)
    for path in manifests:
        stored, checkpoint = json.loads(path.read_text()), Checkpoint(path.parent)
        assert stored["format_version"] == 1 and checkpoint.damage() is None
        assert_holds(checkpoint.manifest(), stored)


def assert_holds(opened, stored):
    """An upgrade may add keys at any depth, and changes nothing else."""
    for key, value in stored.items():
        if isinstance(value, dict):
            assert_holds(opened[key], value)
        else:
            assert opened[key] == value, key


@runs
def test_a_stopped_run_resumes_with_its_losses_under_a_new_identity_key(root, name):
    assert record(name)["status"] == "stopped" and len(metrics(name)) == 2
    upgraded = RunFolder(Path(name)).storage.at(2).manifest()
    done = launcher("train", "--resume", "--output_dir", name, before=InTheRelease(root)).ok()
    assert_sharded(name, 2)
    assert metrics(name, "loss") == approx(unbroken_losses(root, name), abs=1e-5)
    assert "->" not in done.output and "warning" not in done.output
    manifest = json.loads(Path(name, "checkpoints/step-6/manifest.json").read_text())
    assert manifest["identity"]["a later release's key"] == 1
    assert upgraded.keys() == manifest.keys()
    assert record(name)["format_version"] == manifest["format_version"] == 2


@pytest.mark.full
@runs
def test_a_checkpoint_exports_and_a_run_plots(root, name):
    launcher("export", name, "out", before=InTheRelease(root)).ok()
    dcp_to_torch_save(f"{name}/checkpoints/step-2/state", "state.pt")
    stored = torch.load("state.pt")["model"]
    if name == "lora":
        base = AutoModelForCausalLM.from_pretrained(next(root.glob("hub/*/snapshots/*")))
        model = PeftModel.from_pretrained(base, "out")
        launcher("export", name, "merged", "--merge", before=InTheRelease(root)).ok()
    else:
        model = AutoModelForCausalLM.from_pretrained("out")
    assert len(stored) == len(load_file(next(root.glob("out/*.safetensors"))))
    torch.testing.assert_close(
        {key: model.state_dict()[key] for key in stored}, stored, atol=0, rtol=0
    )
    assert (
        main(["plot", name, "--output", "run.svg"]) == 0
        and "tokens/s" in Path("run.svg").read_text()
    )


@pytest.mark.full
@only("509ee93")
@pytest.mark.parametrize(("name", "epoch"), [("weighted-turns", 1), ("missing-values", 8 / 21)])
def test_a_run_whose_tokens_are_corrected_resumes_with_a_warning(root, name, epoch):
    """The second loses a row, so that its position would name other rows."""
    words = ["train", "--resume", "--output_dir", name, "--max_steps", 3]
    said = launcher(*words, "--dry_run", before=InTheRelease(root)).ok().output
    done = launcher(*words, before=InTheRelease(root)).ok()
    assert_sharded(name, 2)
    for output in (said, done.output):
        assert "warning[tokens-corrected]" in output and ("epoch restarts" in output) == (epoch < 1)
    assert metrics(name, "epoch")[-1] == approx(epoch)
    assert metrics(name, "loss")[:2] == approx(unbroken_losses(root, name)[:2])


@pytest.mark.full
@only("509ee93")
@pytest.mark.parametrize("change", ["a-newer-file", "an-option", "a-new-option", "this-release"])
def test_other_tokens_are_accepted_in_no_other_case(root, change):
    flags = {"an-option": ["--max_length", 99], "a-new-option": ["--packing"]}.get(change, [])
    words = ["train", "--resume", "--output_dir", "weighted-turns", *flags]
    if change == "this-release":
        launcher(*words, "--max_steps", 3, before=InTheRelease(root)).ok()
        Path("chats.jsonl").write_text(Path("chats.jsonl").read_text().replace("hi", "ho"))
        os.utime("chats.jsonl", (0, 0))
    elif change == "a-newer-file":
        os.utime("chats.jsonl", (2**32, 2**32))
    done = launcher(*words, "--dry_run", "--batch_size", 1, before=InTheRelease(root))
    assert done.status == 2 and "other data" in done.output


@pytest.mark.full
@only("c6031bc")
@pytest.mark.parametrize("name", ["weighted-turns", "missing-values", "long-rows", "best"])
def test_a_run_keeps_its_tokens_its_length_and_its_best(root, name):
    done = launcher("train", "--resume", "--output_dir", name, before=InTheRelease(root)).ok()
    assert_sharded(name, 2)
    assert metrics(name, "loss") == approx(unbroken_losses(root, name), abs=1e-5)
    assert "tokens-corrected" not in done.output
    if name == "best":
        assert record(name)["best_eval_loss"] == min(metrics(name, "eval_loss"))


@only("c6031bc")
@pytest.mark.parametrize("name", sampled(["trainer-script", "loop"], "trainer-script"))
def test_a_stopped_script_resumes_with_its_losses(root, name):
    words = json.loads((root / "commands.json").read_text())[name]
    stopped_at = len(metrics(name))
    done = python("-m", "launcher", *words, name, env={"HF_HUB_CACHE": str(root / "hub")}).ok()
    assert_sharded(name, 2)
    assert re.search(rf"continuing from \S+-{stopped_at}$", done.output, re.MULTILINE)
    assert metrics(name, "loss") == approx(unbroken_losses(root, name), abs=1e-4)


def test_every_run_is_listed(root, capsys):
    assert main(["list", str(root), "--json"]) == 0
    runs = {run["name"]: run for run in json.loads(capsys.readouterr().out)["runs"]}
    for name in json.loads((root / "losses.json").read_text()):
        assert (runs[name]["status"], runs[name]["step"]) == ("stopped", len(metrics(name)))


@pytest.mark.full
def test_a_cancelled_job_is_served_and_resumes(root):
    with Server(root, env={"HF_HUB_CACHE": str(root / "hub")}) as server:
        (job,) = server.api.get("/jobs").json()["jobs"]
        assert (job["status"], job["progress"]["step"]) == ("cancelled", 2)
        server.api.post(f"/jobs/{job['job_id']}/resume")
        assert server.ended(job["job_id"])["status"] == "succeeded"
        rows = server.api.get(f"/jobs/{job['job_id']}/metrics").json()["metrics"]
    assert_sharded(job["output_dir"], 2)
    assert [row["loss"] for row in rows] == approx(unbroken_losses(root, "sharded"), abs=1e-5)


def test_the_released_python_names():
    names = "LauncherError Settings VerificationError accelerator fsdp_plugin resolve verify"
    assert all(name in api.__all__ and callable(getattr(api, name)) for name in names.split())
