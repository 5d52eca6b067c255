"""The batch script, the shell of an interactive job, and the Kubernetes example."""

import os
import shlex
import shutil
import subprocess
from dataclasses import replace

import kubernetes_validate
import pytest
import yaml
from processes import ROOT
from resolving import said, settings_of

from launcher.cli import main
from launcher.cli.train import parse, read_job
from launcher.config.profile import shipped_profiles
from launcher.config.resolve import resolve
from launcher.config.topology import check_gpus
from launcher.diagnostics import LauncherError
from launcher.launch.request import gather_request, slurm_facts


@pytest.fixture
def slurm(capsys):
    def script_for(options, flags="", data="d.txt"):
        job = ["train", data, "--model", "m", "--output_dir", "run", *shlex.split(flags)]
        return main(["slurm", *shlex.split(options), *job]), *capsys.readouterr()

    return script_for


@pytest.fixture
def submit(tmp_path):
    """Runs a script with an srun that prints its words."""
    (tmp_path / "srun").write_text('#!/bin/bash\nprintf "%s\\n" "$NCCL_DEBUG" "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    return lambda script: subprocess.run(
        ["bash", "-c", script], env=env, capture_output=True, text=True, cwd=tmp_path
    )


def directives(script):
    return {line[10:] for line in script.splitlines() if line.startswith("#SBATCH --")}


def test_the_batch_script_keeps_text_as_text(slurm, submit):
    data = "it's $(touch x) {0}; data.txt"
    status, script, _ = slurm("--nodes 2 --time 1:00:00 --comment '{a} $b'", data=data)
    assert status == 0 and {data, "--resume"} <= set(submit(script).stdout.splitlines())
    assert {"nodes=2", "signal=B:USR1@600", "requeue", 'comment="{a} $b"'} <= directives(script)
    assert slurm("--job_name 'a\nrm x'")[0] == 2


@pytest.mark.parametrize(
    "job", ["doctor", "run gone.py", "run -m gone", "pretrain d.txt --model m --output_dir run"]
)
def test_the_other_commands_get_a_batch_script_too(job, submit, capsys):
    assert main(["slurm", "--gpus_per_node", "2", "--time", "1:00:00", *job.split()]) == 0
    script, said = capsys.readouterr()
    assert set(job.split()) <= set(submit(script).stdout.splitlines())
    assert ("no-script" in said) == ("gone.py" in job)


@pytest.mark.parametrize("options", ["", "--gpus_per_node 2"])
def test_data_with_a_plain_name_is_not_taken_for_the_value_of_resume(slurm, submit, options):
    status, script, _ = slurm(options, data="wikitext")
    assert status == 0
    words = submit(script).stdout.splitlines()
    args = parse(words[words.index("train") + 1 :], "train")
    assert args.data == ["wikitext"] and "resume" in args.given


@pytest.mark.parametrize(
    ("options", "flags", "words"),
    [
        ("--nodes 2 --gpus_per_node 8", "--num_processes 8", "gives each 4 ranks"),
        ("--nodes 2 --gres gpu:h100:8", "--num_processes 32", "--num_processes 16"),
        ("--gpus_per_node 8", "--gpu_ids 0,1", "gpu_ids gives each 2 ranks"),
        ("--gpus_per_node 8", "--device cpu", "would leave them idle"),
        ("--nodes 3", "--num_processes 4", "does not divide"),
        ("--container_mounts /data:/data", "", "without --container_image"),
        ("--container_image x", "--output_dir /scratch/run", "would be lost"),
        ("--nodes 3", "--num_machines 2", "num_machines"),
        ("--nodes 2", "--machine_rank 0", "for SLURM to choose"),
        *[(f"--nodes {text}", "", "--nodes cannot be") for text in ("abc", "0", "2-4", "''", "²")],
        ("--gpus_per_node eight", "", "cannot be eight"),
        ("-N2 --gpus 16", "", "unequal"),
        *[(f"--time {text}", "", "never train") for text in ("5:00", "10", "0:10:00", "0-0:9")],
        ("--time 4h", "", "--time cannot be 4h"),
        ("--ntasks-per-node 8", "", "one launcher on each machine"),
        ("--nod 2", "", "--nodes"),
        ("--gpus_per_nodes 8", "", "did you mean gpus_per_node"),
        ("--profile full_shard", "", "after the command"),
        ("--gpus-per-task 8", "", "pass --gpus_per_node"),
        ("--tres-per-task gres/gpu:4", "", "pass --gpus_per_node"),
        ("--gres gpu:4 --gres nvme:1", "", "given twice"),
        ("--chdir /scratch", "", "where this command is typed"),
        ("", "--resume false", "must resume"),
        ("--setup absent.sh", "", "cannot read absent.sh"),
    ],
)
def test_an_allocation_that_cannot_work_is_refused_before_the_queue(slurm, options, flags, words):
    status, script, told = slurm(options, flags)
    assert (status, script) == (2, "") and words in told, told


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--nodes 2 --gpus_per_node 8 --time 1-0", {"cpus-per-task=32", "mem=384G", "time=1-0"}),
        ("--account '' --reservation train -G 1", {"reservation=train"}),
        ("--gres=gpu --mem-per-gpu 20G -c 6", {"gres=gpu", "mem-per-gpu=20G", "cpus-per-task=6"}),
        ("-C 'a100|h100' -G 4 --exclusive", {'constraint="a100|h100"', "exclusive", "mem=0"}),
    ],
)
def test_it_asks_for_what_its_gpus_need_and_takes_any_option(slurm, options, expected):
    status, script, told = slurm(options, "--profile full_shard")
    assert status == 0 and expected <= directives(script) and "--device=cuda" in script, told
    assert sum(each.startswith("mem") for each in directives(script)) == 1


def test_the_set_up_runs_first_and_its_failure_ends_the_job(slurm, submit, tmp_path):
    setup = tmp_path / "setup.sh"
    setup.write_bytes(b"\xef\xbb\xbfexport NCCL_DEBUG='IN FO'\r\n[ -f absent ] && . absent")
    assert submit(slurm(f"--setup {setup}")[1]).stdout.startswith("IN FO\n")
    setup.write_text("no_such_module load cuda\nexport NCCL_DEBUG=INFO\n")
    done = submit(slurm(f"--setup {setup}")[1])
    assert (done.returncode, done.stdout) == (1, "") and "no_such_module load cuda" in done.stderr
    setup.write_text("test -f pyproject.toml\nexit 0\n")  # in the folder of the command
    done = submit(slurm(f"--setup {setup}")[1])
    assert done.returncode == 1 and done.stderr == "the set-up has ended the job\n"
    for text in ("#SBATCH --account=abc", "export A='b"):
        setup.write_text(text)
        assert slurm(f"--setup {setup}")[:2] == (2, "")


def test_a_missing_script_is_named_before_the_queue(capsys):
    assert main(["slurm", "--time", "60", "run", "absent.py"]) == 0
    assert "no script at absent.py" in capsys.readouterr().err


def test_a_script_is_asked_to_resume(capsys):
    assert main(["slurm", "--time", "60", "run", "-m", "trl.scripts.sft"]) == 0
    assert "run --resume" in capsys.readouterr().out


def test_a_job_with_gpus_never_falls_back_to_cpu_ranks(monkeypatch):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "8")
    assert "torch sees none" in said(check_gpus(settings_of(), 0), "error")
    assert not check_gpus(settings_of("--device cpu"), 0)


def test_a_command_typed_in_sruns_shell_starts_its_own_ranks(monkeypatch):
    step = {"STEP_ID": 0, "STEP_NUM_NODES": 1, "STEP_NUM_TASKS": 4, "NODEID": 0, "PROCID": 0}
    for name, value in (step | {"STEP_NODELIST": "gpu1", "PTY_PORT": 4000}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    with subprocess.Popen(["bash"], stdin=subprocess.PIPE) as shell:
        monkeypatch.setenv("SLURM_TASK_PID", str(shell.pid))
        assert slurm_facts() == {}
    monkeypatch.setenv("SLURM_TASK_PID", str(os.getpid()))
    assert slurm_facts()["num_processes"][0] == "4"


def test_the_kubernetes_example_fits_the_api_and_the_launcher():
    documents = list(yaml.safe_load_all((ROOT / "examples/kubernetes.yaml").read_text()))
    for document in documents:
        kubernetes_validate.validate(document, "1.31", strict=True)
    job = documents[-1]["spec"]
    (container,) = job["template"]["spec"]["containers"]
    words = [word.replace("$(INDEX)", "1") for word in container["args"]]
    words.remove("--resume")  # which would look into the bucket
    settings = resolve(read_job(parse(words, "train"), "train")[0])
    assert settings.num_machines == job["completions"] == job["parallelism"]
    assert settings.ranks_per_machine == int(container["resources"]["limits"]["nvidia.com/gpu"])
    assert settings.grace_period < job["template"]["spec"]["terminationGracePeriodSeconds"]
    container["volumeMount"] = container.pop("volumeMounts")
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(documents[-1], "1.31", strict=True)


def test_a_job_does_not_resume_the_run_in_a_folder_that_nobody_named(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    job = ["train", "d.txt", "--model", "m"]
    assert main(["slurm", *job]) == 2 and "error[default-folder]" in capsys.readouterr().err
    assert main(["slurm", *job, "--output_dir", "out"]) == 0
    assert main(["slurm", *job, "--run_name", "first"]) == 0


def test_a_container_is_for_srun_and_has_its_own_python(slurm, submit):
    options = "--container-image 'registry#torch:1' --container_mounts /data:/data:ro"
    status, script, _ = slurm(options)
    assert status == 0 and not any("container" in each for each in directives(script))
    words, here = submit(script).stdout.splitlines(), os.getcwd()  # noqa: PTH109
    assert words[words.index("-m") - 4 : words.index("-m")] == [
        f"--container-workdir={here}",
        "--container-image=registry#torch:1",
        f"--container-mounts=/data:/data:ro,{here}:{here}",
        "python3",
    ]


@pytest.mark.parametrize("profile", shipped_profiles())
def test_a_shipped_profile_follows_the_allocation(slurm, monkeypatch, profile):
    assert slurm("--nodes 2 --gpus_per_node 8", f"--profile {profile}")[0] == 0
    step = {"STEP_ID": 0, "STEP_NUM_NODES": 2, "STEP_NUM_TASKS": 2, "NODEID": 1}
    for name, value in (step | {"STEP_NODELIST": "gpu[1-2]"}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    settings = resolve(replace(gather_request(profile), gpus=8))
    assert settings.num_processes == 16
    assert "hybrid" not in profile or (settings.mesh.replicas, settings.mesh.shards) == (2, 8)


def test_a_container_must_see_where_a_link_or_a_script_writes(slurm, tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    (here / "run").symlink_to(tmp_path)
    monkeypatch.chdir(here)
    assert "would be lost" in slurm("--container_image x")[2]
    assert main(["slurm", "--container_image", "x", "run", "a.py", "--output_dir=/gone"]) == 2


def test_a_users_own_number_of_ranks_does_not(slurm, tmp_path):
    own = shutil.copy(shipped_profiles()["hybrid_shard"], tmp_path)
    assert "gives each 2 ranks" in slurm("--nodes 2 --gpus_per_node 8", f"--profile {own}")[2]


KUBEFLOW = "PET_NNODES=3 PET_NODE_RANK=2 PET_MASTER_ADDR=first PET_MASTER_PORT=77"


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        (f"{KUBEFLOW} PET_NPROC_PER_NODE=auto", 24),
        (f"{KUBEFLOW} PET_NNODES=3:3 PET_NPROC_PER_NODE=4 WORLD_SIZE=12 RANK=2", 12),
        ("PET_NNODES=3 PET_NODE_RANK=2 PET_RDZV_ENDPOINT=first:77", 24),
        ("WORLD_SIZE=3 RANK=2 MASTER_ADDR=first MASTER_PORT=77", 24),
    ],
)
def test_an_operators_variables_give_the_machines(monkeypatch, variables, ranks):
    for each in variables.split():
        monkeypatch.setenv(*each.split("="))
    found = resolve(replace(gather_request("hybrid_shard"), gpus=8))
    assert (found.num_machines, found.machine_rank, found.num_processes) == (3, 2, ranks)
    assert (found.main_process_ip, found.main_process_port) == ("first", 77)


def test_an_elastic_job_is_refused(monkeypatch):
    monkeypatch.setenv("PET_NNODES", "1:4")
    with pytest.raises(LauncherError, match="cannot change"):
        gather_request("full_shard")


def test_the_skypilot_example_fits_the_launcher():
    task = yaml.safe_load((ROOT / "examples/skypilot.yaml").read_text())
    given = {"NUM_NODES": "2", "NODE_RANK": "1", "NUM_GPUS_PER_NODE": "8", "NODE_IPS": "a\nb"}
    env = os.environ | {f"SKYPILOT_{name}": value for name, value in given.items()}
    script = f'launcher() {{ printf "%s\\n" "$@"; }}; {task["run"]}'
    words = subprocess.check_output(["bash", "-c", script], env=env, text=True).splitlines()
    settings = resolve(
        read_job(parse([w for w in words[1:] if w != "--resume"], "train"), "train")[0]
    )
    assert (settings.num_processes, settings.machine_rank, settings.main_process_ip) == (16, 1, "a")
