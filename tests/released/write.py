"""Writes a release's runs for `test_released.py`: python write.py CHECKOUT ARCHIVE.tar.xz

CHECKOUT is a clone at that release. The model is known by a Hub name, and every path that the
tests need is relative, so that the files are used exactly as the release wrote them.
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import httpx

sys.path.insert(0, str(Path(__file__).parents[1]))
import tiny
from processes import metrics, until

CHECKOUT, ARCHIVE = (Path(each).resolve() for each in sys.argv[1:])
SHARED = {"model": "tiny/llama", "max_steps": 6, "learning_rate": 0.003, "device": "cpu"}
RUNS = {
    "sharded": ("pairs.jsonl", {"fsdp_version": 2}),
    "gathered": ("pairs.jsonl", {"fsdp_version": 1}),
    "lora": ("pairs.jsonl", {"fsdp_version": 2, "lora_rank": 2, "lora_dropout": 0.1}),
    "weighted-turns": ("chats.jsonl", {"fsdp_version": 2}),
    "missing-values": ("gaps.jsonl", {"fsdp_version": 2}),
}
SLOW_STEPS = """
import time, wrapt
def slow(step, _, args, kwargs):
    time.sleep(1)
    return step(*args, **kwargs)
wrapt.register_post_import_hook(
    lambda module: wrapt.wrap_function_wrapper(module, "Learner.step", slow), "launcher.train.learner"
)
"""


def write_inputs():
    model = Path("hub/models--tiny--llama")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 2, "num_hidden_layers": 2}
    tiny.save(model / "snapshots" / ("0" * 40), **sizes)
    (model / "refs").mkdir()
    (model / "refs/main").write_text("0" * 40)
    pairs = [json.loads(line) for line in tiny.write_pairs(Path("pairs.jsonl")).open()]
    chats = [
        [
            {"role": "user", "content": "hi"},
            {"role": "assistant", "content": "wrong", "weight": 0},
            {"role": "user", "content": pair["prompt"]},
            {"role": "assistant", "content": pair["completion"].strip()},
        ]
        for pair in pairs
    ]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": c}) + "\n" for c in chats))
    gaps = [*pairs, {"prompt": "and?", "completion": float("nan")}]
    Path("gaps.jsonl").write_text("".join(json.dumps(row) + "\n" for row in gaps))


def launcher(*words, **options):
    command = [sys.executable, "-m", "launcher", *words]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def write_run(name, data, options, scratch):
    """Stopped in its second step. Returns the losses of the unbroken run."""
    words = ["train", data, *(f"--{key}={value}" for key, value in (SHARED | options).items())]
    assert launcher(*words, f"--output_dir={scratch / name}").wait() == 0
    stopped = launcher(*words, f"--output_dir={name}")
    until(lambda: metrics(name))
    stopped.terminate()
    assert stopped.wait() == 143
    return metrics(scratch / name, "loss")


def write_job():
    server = launcher("serve", "--root=.", "--port=0", env=os.environ | {"LAUNCHER_TOKEN": "t"})
    url = server.stdout.readline().split()[-1].replace("/docs", "/api/v1")
    api = httpx.Client(base_url=url, headers={"Authorization": "Bearer t"}, trust_env=False)
    body = SHARED | {"training_data_dir": "pairs.jsonl", "fsdp_version": 2}
    job = f"/jobs/{api.post('/train/start', json=body).json()['job_id']}"
    until(lambda: api.get(job).json()["progress"]["step"])
    api.post(f"{job}/cancel")
    until(lambda: api.get(job).json()["status"] == "cancelled")
    server.terminate()
    server.wait()


def without_owner_and_logs(member):
    member.uname = member.gname = ""
    return None if member.name.endswith((".log", ".lock")) else member


with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as scratch:
    os.chdir(root)
    Path(scratch, "sitecustomize.py").write_text(SLOW_STEPS)
    os.environ |= {"PYTHONPATH": f"{CHECKOUT}:{scratch}", "HF_HOME": scratch}
    os.environ |= {"HF_HUB_CACHE": f"{root}/hub", "HF_HUB_OFFLINE": "1"}
    write_inputs()
    losses = {name: write_run(name, *run, Path(scratch)) for name, run in RUNS.items()}
    Path("losses.json").write_text(json.dumps(losses))
    write_job()
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        archive.add(".", filter=without_owner_and_logs)
