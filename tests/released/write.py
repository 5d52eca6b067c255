"""Writes a release's runs for `test_released.py`: python write.py CHECKOUT ARCHIVE.tar.xz

CHECKOUT is a clone at that release. The model is known by a Hub name, and every path that the
tests need is relative, so that the files are used exactly as the release wrote them.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import httpx

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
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
    "long-rows": ("long.jsonl", {"fsdp_version": 2, "batch_size": 1}),
    "best": (
        "pairs.jsonl",
        {"fsdp_version": 2, "eval_rows": 4, "eval_steps": 1, "load_best_model_at_end": True},
    ),
}
# Each is followed by its output_dir.
SCRIPTS = {
    "trainer-script": "trainer_script.py --model_name_or_path tiny/llama --train_file pairs.jsonl "
    "--max_steps 6 --logging_steps 1 --learning_rate 0.003 --output_dir",
    "loop": "accelerate_loop.py",
}
SLOWLY = {"SECONDS_A_STEP": "2"}
SLOW_STEPS = """
import os, time, wrapt
def slow(step, _, args, kwargs):
    time.sleep(float(os.environ.get("SECONDS_A_STEP", 0)))
    return step(*args, **kwargs)
for module, step in {
    "launcher.train.trainer": "Trainer.train_step",
    "transformers.trainer": "Trainer.training_step",
    "launcher.scripts.resumable": "Resumable.should_stop",
}.items():
    wrapt.register_post_import_hook(
        lambda module, step=step: wrapt.wrap_function_wrapper(module, step, slow), module
    )
"""


def write_inputs():
    model = Path("hub/models--tiny--llama")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 2, "num_hidden_layers": 2}
    tiny.save(model / "snapshots" / ("0" * 40), **sizes, max_position_embeddings=2048)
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
    long = [pair | {"completion": pair["completion"] * 9} for pair in pairs]
    Path("long.jsonl").write_text("".join(json.dumps(row) + "\n" for row in long))


def launcher(*words, **options):
    command = [sys.executable, "-m", "launcher", *words]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def commands():
    for name, (data, options) in RUNS.items():
        flags = (f"--{key}={value}" for key, value in (SHARED | options).items())
        yield name, ["train", data, *flags, "--output_dir"]
    for name, words in SCRIPTS.items():
        script, *arguments = words.split()
        shutil.copy(CHECKOUT / "examples" / script, script)
        yield name, ["run", "--fsdp_version=2", "--device=cpu", "--resume", script, *arguments]


def write_run(name, words, scratch):
    """Stopped in its second step. Returns the losses of the unbroken run."""
    assert launcher(*words, scratch / name).wait() == 0
    stopped = launcher(*words, name, env=os.environ | SLOWLY)
    until(lambda: metrics(name))
    stopped.terminate()
    assert stopped.wait() == 143
    return metrics(scratch / name, "loss")


def write_job():
    variables = os.environ | SLOWLY | {"LAUNCHER_TOKEN": "t"}
    server = launcher("serve", "--root=.", "--port=0", env=variables)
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
    losses = {name: write_run(name, words, Path(scratch)) for name, words in commands()}
    Path("losses.json").write_text(json.dumps(losses))
    Path("commands.json").write_text(json.dumps(dict(commands())))
    write_job()
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        archive.add(".", filter=without_owner_and_logs)
