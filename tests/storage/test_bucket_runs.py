"""Runs in a bucket, against a local S3 server."""

import json
import os
import re
import shutil
import signal
import sqlite3
import threading
import time
from functools import partial
from itertools import count

import psutil
import pytest
from planting import Fault
from processes import Command, launcher, until
from pytest import approx
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemWriter
from training import _train, train

from benchmarks.s3_server import DROPPED, be_impatient
from launcher.cli import main
from launcher.config.recipe import SourceSpec
from launcher.data.files import list_files
from launcher.runs.folder import RunFolder
from launcher.runs.listing import Run
from launcher.runs.uploads import Uploader
from launcher.storage import lease
from launcher.storage.bucket import files_in, local_root, path_of

pytestmark = pytest.mark.ranks

OPTIONS = {"use_fsdp": True, "max_steps": 6, "save_steps": 2, "global_batch_size": 6}


def _train_in_a_bucket(variables, data, options):
    be_impatient(variables)
    return _train(data, options, "train")


@pytest.fixture
def attempt(groups, bucket, model, pairs):
    if groups(2).device != "cpu":
        pytest.skip("storage does not depend on the device")

    def attempt(url, ranks=2, **options):
        shutil.rmtree(local_root())  # a fresh machine
        defaults = {"model": model, "device": "cpu", "learning_rate": 3e-3, "output_dir": url}
        arguments = (bucket.variables, pairs, defaults | OPTIONS | options)
        return groups(ranks).run(_train_in_a_bucket, *arguments)[0]

    return attempt


def losses(url, shards=2):
    assert Run(url).record["observed"]["parameter_share"] == approx(1 / shards, abs=0.03)
    return [row["loss"] for row in Run(url).metrics]


def names(url):
    return {each.relative_to(path_of(url)).as_posix() for each in files_in(path_of(url))}


@pytest.mark.parametrize(
    "options",
    [{}, {"fsdp_state_dict_type": "FULL_STATE_DICT"}, {"lora_rank": 2}, {"fsdp_version": 1}],
    ids=str,
)
def test_it_trains_resumes_and_exports_through_errors(
    attempt, groups, bucket, model, pairs, tmp_path, options
):
    expected = train(groups(2), pairs, tmp_path / "run", model=model, **OPTIONS | options)
    url = bucket.url()
    with bucket.failing(0.05, statuses=(500, 503, DROPPED)):
        assert attempt(url, **options) == 0
    assert losses(url) == expected and Run(url).status == "succeeded"
    assert {"logs/rank-1.log", "checkpoints/step-6/manifest.json"} < names(url)
    for step in (4, 6):  # as after a kill in mid-upload
        (path_of(url) / f"checkpoints/step-{step}/manifest.json").unlink()
    assert attempt(url, ranks=3, resume=True, **options) == 0
    assert losses(url, 3) == approx(expected, abs=1e-5)
    merge = ["--merge"] * ("lora_rank" in options)
    for source, out in ((url, "ours"), (tmp_path / "run", "theirs")):
        assert main(["export", str(source), str(tmp_path / out), *merge]) == 0
    ours, theirs = (load_file(tmp_path / out / "model.safetensors") for out in ("ours", "theirs"))
    assert max((ours[key] - theirs[key]).abs().max() for key in theirs) < 1e-3


def test_the_commands_read_a_url(attempt, bucket, tmp_path, capsys):
    url = f"{(parent := bucket.url())}/first"
    assert attempt(url, save_model_steps=4, eval_rows=2, eval_samples=1, save_total_limit=2) == 0
    assert [each.step for each in RunFolder(path_of(url)).storage.list()] == [6, 4]
    assert main(["list", parent, "--json"]) == 0
    (listed,) = json.loads(capsys.readouterr().out)["runs"]
    assert (listed["folder"], listed["status"], listed["step"]) == (url, "succeeded", 6)
    assert main(["plot", url, "-o", str(tmp_path / "plot.png")]) == 0
    for name in (url, f"{url}/models/step-4"):
        assert main(["generate", name, "--prompt", "ab?", "--max_new_tokens", "2"]) == 0
    adapted = f"{parent}/second"
    assert attempt(adapted, model=url, lora_rank=2) == 0
    config = json.loads((path_of(adapted) / "model/adapter_config.json").read_bytes())
    assert config["base_model_name_or_path"] == f"{url}/model"
    shutil.rmtree(local_root())
    assert main(["generate", adapted, "--prompt", "ab?", "--max_new_tokens", "2"]) == 0
    everything = b"".join(each.read_bytes() for each in files_in(path_of(parent)))
    assert bucket.variables["AWS_SECRET_ACCESS_KEY"].encode() not in everything
    assert "samples.jsonl" in names(url)


def test_it_goes_back_branches_and_starts_over(attempt, bucket, tmp_path):
    url = bucket.url()
    assert attempt(url) == 0
    first, second = losses(url), f"{url}/checkpoints/step-2"
    assert "holds another run" in str(attempt(url))
    assert attempt(tmp_path, resume_from_checkpoint=second) == 0 and losses(tmp_path) == first
    assert attempt(url, resume_from_checkpoint=second, learning_rate=0.1) == 0
    assert losses(f"{url}/branches/1") == first != losses(url)
    assert RunFolder(path_of(f"{url}/branches/1")).storage.at(6).damage() is None
    (path_of(url) / "checkpoints/step-6/state/__1_0.distcp").write_bytes(b"torn")
    branched = losses(url)
    assert attempt(url, resume=True, learning_rate=0.1) == 0 and losses(url) == branched
    (path_of(url) / "notes.txt").touch()
    assert attempt(url, overwrite_output_dir=True, max_steps=1) == 0 and len(losses(url)) == 1
    assert {name.split("/")[0] for name in names(url) if name[0] != "."} == {
        *("checkpoints", "logs", "model", "run.json", "metrics.jsonl", "notes.txt")
    }


@pytest.mark.parametrize("part", ["run.json", "manifest.json"])
def test_a_bucket_that_fails_is_not_taken_for_an_empty_one(attempt, unbroken, bucket, part):
    url = bucket.url()
    assert attempt(url) == 0
    before = names(url)
    words = [*unbroken[0], "--resume", "--output_dir", url]
    with bucket.failing(when=lambda _, path: path.endswith(part)):
        done = launcher(*words, before=partial(be_impatient, bucket.variables))
    assert done.status == 1 and "error[bucket-failed]" in done.output
    assert {name for name in before - names(url) if not name.startswith(".lease")} == set()


def test_training_does_not_wait_for_an_upload(attempt, bucket):
    """No shard of step 4 gets through until step 7 is trained, so a run that waits fails."""

    def is_held_back(_, path):
        if ".distcp" not in path:
            return False
        time.sleep(1.5)  # just short of the client's patience
        return not any('"step": 7' in f.read_text() for f in local_root().rglob("metrics.jsonl"))

    with bucket.failing(when=is_held_back):
        assert attempt(url := bucket.url(), save_steps=4, max_steps=7, save_at_end=False) == 0
    assert RunFolder(path_of(url)).storage.at(4).damage() is None
    assert Run(url).record["last_save"]["pause_seconds"] < 0.5


def test_a_run_is_not_read_as_its_own_data(attempt, bucket, pairs, tmp_path):
    shutil.copy(pairs, tmp_path)
    corpus = bucket.upload(tmp_path)
    assert attempt(f"{corpus}/run") == 0
    assert [each.name for each in list_files(SourceSpec(path=corpus), ()).files] == [pairs.name]


@pytest.mark.parametrize("part", [".partial/model.safetensors", "/model.safetensors"])
@pytest.mark.parametrize("name", ["step-2", "model"])
def test_a_models_upload_that_is_cut_off_loses_nothing(attempt, bucket, name, part):
    url, options = bucket.url(), {"save_model_steps": 2, "save_steps": 1, "resume": True}
    if name == "model":
        assert attempt(url, **options) == 0
    with bucket.failing(when=lambda method, path: method == "PUT" and path.endswith(name + part)):
        assert "cannot use s3://" in str(attempt(url, **options))
    if name == "model":  # either the earlier one is whole, or its successor is
        assert {"model/config.json", ".model.partial/config.json"} & names(url)
    assert attempt(url, **options) == 0 and len(losses(url)) == 6
    assert {"models/step-2/model.safetensors", "model/model.safetensors"} < names(url)
    assert not any("partial" in each for each in names(url))


def _crash():
    raise ValueError("planted")


def test_a_crash_leaves_its_cause_and_its_log_in_the_bucket(unbroken, bucket):
    url = bucket.url()
    done = launcher(*unbroken[0], "--output_dir", url, env=bucket.variables, before=Fault(_crash))
    assert done.status == 1 and Run(url).record["failure_rank"] == 1
    assert b"ValueError: planted" in (path_of(url) / "logs/rank-1.log").read_bytes()


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("s3://key:secret@tests/run", "no password"),
        ("s3://tests//run", "`//`"),
        ("s3://absent/run", "bucket's name"),
    ],
)
def test_a_bucket_that_cannot_be_used_is_named(unbroken, bucket, url, words):
    done = launcher(*unbroken[0], "--output_dir", url, env=bucket.variables)
    assert done.status and words in done.output
    assert "secret" not in done.output and "Traceback" not in done.output


@pytest.mark.parametrize("secret", ["secret", "se/cret+secret"])
@pytest.mark.parametrize(
    "command",
    [
        "list URL",
        "plot URL",
        "generate URL --prompt a",
        "export URL out",
        "train URL --model MODEL",
    ],
)
def test_no_command_shows_a_password_in_a_url(bucket, model, tmp_path, command, secret):
    given = {"URL": f"s3://key:{secret}@tests/run", "MODEL": model, "out": tmp_path / "out"}
    done = launcher(*(given.get(word, word) for word in command.split()), env=bucket.variables)
    assert done.status == 2 and "no password" in done.output and "secret" not in done.output


def test_a_trackers_database_is_uploaded_only_between_its_commits(bucket, tmp_path):
    url = bucket.url()
    database = sqlite3.connect(tmp_path / "a.db")
    database.execute("create table steps (step)")
    with Uploader(tmp_path.parent, path_of(url), [tmp_path.name]) as uploader:
        database.execute("insert into steps values (1)")
        uploader.flush()
        assert (tmp_path / "a.db-journal").exists() and not names(url)
        database.commit()
    assert names(url) == {f"{tmp_path.name}/a.db"}


def _with_a_short_term():
    lease.TERM_SECONDS = 2.0


def _pause_within_the_second_save(out, signs):
    """Holds each rank's training and writing, so that no request is under way at the freeze."""
    _with_a_short_term()
    write, saves, is_writing = FileSystemWriter.write_data, count(1), threading.Event()

    def pause_and_write(*arguments):
        if next(saves) == 2:
            is_writing.set()
            until((signs / "go-on").exists)
        return write(*arguments)

    def pause_training():
        is_writing.wait()
        RunFolder(out).upload()
        (signs / f"paused-{os.environ['RANK']}").touch()
        until((signs / "go-on").exists)

    FileSystemWriter.write_data = pause_and_write
    for rank in range(2):
        Fault(pause_training, step=12, rank=rank)()


@pytest.mark.parametrize("place", ["disk", pytest.param("bucket", marks=pytest.mark.full)])
def test_a_frozen_job_is_taken_over_and_then_writes_nothing(unbroken, bucket, tmp_path, place):
    out = path_of(bucket.url()) if place == "bucket" else tmp_path / "run"
    words = [*unbroken[0], "--output_dir", out, "--save_steps", 5, "--max_steps", 10**5]
    words += ["--save_total_limit", 2, "--max_restarts", 1]
    options = {"env": bucket.variables, "before": _with_a_short_term}
    pausing = partial(_pause_within_the_second_save, out, tmp_path)
    frozen = Command(*words, env=bucket.variables, before=pausing)
    until(lambda: len(list(tmp_path.glob("paused-*"))) == 2)
    family = [parent := psutil.Process(frozen.process.pid), *parent.children()]
    for process in family:
        process.suspend()
    last = RunFolder(out).storage.list()[0].step + 12
    assert "note[lease]" in launcher(*words, "--resume", "--max_steps", last, **options).ok().output

    def contents():
        results = (each for each in files_in(out) if not re.search(r"logs/|\.lease", str(each)))
        return {each: each.read_bytes() for each in results}

    before = contents()
    (tmp_path / "go-on").touch()
    for process in family:
        os.kill(process.pid, signal.SIGCONT)
    done = frozen.wait()
    assert done.status == 1 and "error[lease-lost]" in done.output, done.output
    assert contents() == before and len(losses(out)) == last
