"""Users' own scripts under `launcher run`, and the Python API."""

import json
import os

import pytest
import scripting
import torch
from processes import ROOT, accelerate_launch, launcher, metrics, python, torchrun
from pytest import approx
from resolving import said
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import launcher as api
from launcher.config.resolve import Request, resolve_leniently
from launcher.launch.request import gather_request, read_launch

pytestmark = pytest.mark.ranks

SCRIPTS, PROFILES = ROOT / "tests/support/scripts", ROOT / "accelerate_configs"
STRATEGY, PLUGIN = "fsdp_sharding_strategy", "FullyShardedDataParallelPlugin"
FULL, FSDP1 = "--profile full_shard --fsdp_shard_group_size 2", "--profile fsdp1"
V1_ZERO2 = f"--profile {SCRIPTS / 'fsdp1_shard_grad_op.yaml'}"

# name: our flags, the script, and what must be observed
CASES = {
    f"{strategy}-{version}": (
        FULL,
        f"""train(parsed('--fsdp "{strategy} auto_wrap" --fsdp_config \\'{{"version": {version}}}\\''))""",
        {STRATEGY: strategy.upper(), "fsdp_version": version, "mesh": mesh}
        | {"plugin": strategy.upper() if version == 1 else strategy == "hybrid_shard"},
    )
    for strategy, mesh in {
        "shard_grad_op": [1, 4],
        "no_shard": [4, 1],
        "hybrid_shard": [2, 2],
    }.items()
    for version in (1, 2)
} | {
    "our-flag-wins": (
        f"{FULL} --{STRATEGY} FULL_SHARD",
        "train(arguments(fsdp='shard_grad_op'))",
        {STRATEGY: "FULL_SHARD"},
    ),
    "trainers-defaults-lose": (
        V1_ZERO2,
        "train(parsed('--fsdp true'))",
        {
            STRATEGY: "SHARD_GRAD_OP",
            "fsdp_version": 1,
            "fsdp_backward_prefetch": "BACKWARD_PRE",
            "fsdp_limit_all_gathers": False,
        },
    ),
    "version-flag": (
        f"{V1_ZERO2} --fsdp_version 2",
        "train(arguments())",
        {STRATEGY: "SHARD_GRAD_OP", "fsdp_version": 2},
    ),
    "fsdp2-names": (
        "--profile full_shard",
        "train(arguments(fsdp_config={'sharding_strategy': 2, 'offload_params': True, 'forward_prefetch': True}))",
        {STRATEGY: "SHARD_GRAD_OP", "fsdp_offload_params": True, "fsdp_forward_prefetch_depth": 1},
    ),
    "false-wins": (
        "--profile offload",
        "train(arguments(fsdp_config={'cpu_offload': False}))",
        {"fsdp_offload_params": False},
    ),
    "own-subclass": (FSDP1, "train(arguments(OwnArguments))", {STRATEGY: "SHARD_GRAD_OP"}),
    "script-precision": (
        "--profile full_shard",
        "train(parsed('--bf16'))",
        {"param_dtype": "bf16"},
    ),
    "no-fsdp": ("", "train(arguments())", {"fsdp_version": None, "mesh": [4, 1]}),
    "plain": ("--use_fsdp", "train(arguments())", {"checkpointed_modules": []}),
    "recomputed": (
        "--profile recompute --mixed_precision no",
        "train(arguments(gradient_checkpointing=True))",
        {"twice": False},
    ),
    "plugin-survives": (
        "--profile full_shard",
        f"[Accelerator(fsdp_plugin={PLUGIN}(reshard_after_forward=False)), train(arguments())][1]",
        {STRATEGY: "SHARD_GRAD_OP"},
    ),
    "earlier-accelerator": (
        FSDP1,
        "prepare([Accelerator(), arguments()][0])",
        {STRATEGY: "FULL_SHARD"},
    ),
    "second-plugin": (
        FSDP1,
        f"prepare([Accelerator(), Accelerator(fsdp_plugin={PLUGIN}(reshard_after_forward='SHARD_GRAD_OP'))][1])",
        {STRATEGY: "SHARD_GRAD_OP"},
    ),
    "our-own-plugin": (
        FULL,
        "prepare(Accelerator(fsdp_plugin=launcher.fsdp_plugin(launcher.resolve(fsdp_sharding_strategy=2))))",
        {STRATEGY: "SHARD_GRAD_OP"},
    ),
    **{
        f"frozen-tower-{version}": (
            f"--fsdp_version {version} --fsdp_ignored_modules model.layers.0",
            "prepare(Accelerator(), with_a_frozen_block())",
            {"parameters": 23_872 - 7_744},
        )
        for version in (1, 2)
    },
    "accumulation": (
        FSDP1,
        "prepare(Accelerator(gradient_accumulation_steps=3))",
        {"accumulation": 3},
    ),
    "callable-policy": (
        "--profile recompute",
        f"prepare(Accelerator(fsdp_plugin={PLUGIN}(auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([torch.nn.Linear]))), plain_model())",
        {"checkpointed_modules": ["0", "1"]},
    ),
    "dtype-policy": (
        FSDP1,
        f"prepare(Accelerator(fsdp_plugin={PLUGIN}(mixed_precision_policy=fsdp.MixedPrecision(torch.bfloat16, torch.float32, torch.float16))))",
        {"param_dtype": "bf16", "reduce_dtype": "fp32", "buffer_dtype": "torch.float16"},
    ),
}
REFUSED = {
    "typo": (FULL, "arguments(fsdp=True, fsdp_config={'cpu_ofload': True})", "fsdp_cpu_ofload"),
    "xla": (FULL, "arguments(fsdp=True, fsdp_config={'xla': True})", "xla"),
    "no-blocks": (
        "--profile recompute",
        "prepare(Accelerator(), plain_model()[0])",
        "finds no blocks",
    ),
    "python-only": (
        FULL,
        f"Accelerator(fsdp_plugin={PLUGIN}(param_init_fn=print))",
        "param_init_fn",
    ),
    "rows-never-split": (
        "--profile full_shard",
        "forward(Accelerator(parallelism_config=ParallelismConfig(cp_size=2, dp_shard_size=2)))",
        "parallelism_config_cp_size: the number of ranks that split a row should be 2",
    ),
    "changed-later": (
        FULL,
        "prepare([a := Accelerator(), setattr(a.state.fsdp_plugin, 'reshard_after_forward', False)][0])",
        STRATEGY,
    ),
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def cases(request, dropout_model, tmp_path_factory):
    if request.param == "cuda" and torch.cuda.device_count() < 4:
        pytest.skip("needs 4 GPUs")
    out = tmp_path_factory.mktemp("cases")
    (out / "cases.json").write_text(
        json.dumps({name: case[:2] for name, case in (CASES | REFUSED).items()})
    )
    flags = ["--num_processes", 4, "--device", request.param]
    stale = {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "7"}
    done = launcher(
        "run", *flags, SCRIPTS / "cases.py", out / "cases.json", dropout_model, out, env=stale
    ).ok()
    return json.loads((out / "results.json").read_text()), out, done.output


@pytest.mark.parametrize("name", CASES)
def test_what_the_script_and_the_settings_say_is_what_runs(cases, name):
    result, expected = cases[0][name], CASES[name][2]
    assert "mesh" in result, result.get("crashed") or result
    assert result["parameter_share"] == approx(1 / result["mesh"][1], abs=0.02)
    assert {key: result[key] for key in expected} == expected
    if "train(" in CASES[name][1]:
        assert (
            AutoModelForCausalLM.from_pretrained(cases[1] / name, output_loading_info=True)[1][
                "missing_keys"
            ]
            == set()
        )


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_applied_is_refused_by_name(cases, name):
    assert REFUSED[name][2] in cases[0][name].get("refused", ""), cases[0][name]


def test_origins_the_banner_and_checkpointing(cases):
    results, _, output = cases
    assert "overrode SHARD_GRAD_OP from TrainingArguments.fsdp" in output
    assert "ACCELERATE_GRADIENT_ACCUMULATION_STEPS=7 is not used" in output
    precision = results["shard_grad_op-2"]["settings"]["mixed_precision"]
    assert (precision["value"], precision["source"]) == ("bf16", "profile")
    assert len(results["recomputed"]["checkpointed_modules"]) == 2
    assert results["recomputed"]["norms"] == approx(results["plain"]["norms"], rel=1e-6)


@pytest.mark.full
def test_trl_with_lora_trains_saves_and_resumes(model, tmp_path):
    launcher(
        "run", "--use_fsdp", "--device", "cpu", SCRIPTS / "sft_lora.py", model, tmp_path, 1, 2
    ).ok()
    for version in (1, 2):
        folders = [tmp_path / f"{name}-{version}" for name in ("whole", "resumed")]
        whole, resumed = (json.loads((folder / "result.json").read_text()) for folder in folders)
        assert (whole["fsdp_version"], whole["parameter_share"]) == (version, approx(0.5, abs=0.02))
        assert whole["param_dtype"] == "fp32", "TRL's default of bf16 is not the script's word"
        assert resumed["losses"] == approx(whole["losses"], abs=1e-4)
        adapters = [load_file(folder / "adapter_model.safetensors") for folder in folders]
        assert all(value.any() for value in adapters[0].values())
        torch.testing.assert_close(*adapters, atol=1e-5, rtol=0)


def test_a_script_sees_its_own_world_and_its_status_comes_back(tmp_path):
    (tmp_path / "sibling.py").write_text("")
    (tmp_path / "script.py").write_text(
        "import sys, sibling\nprint(__name__, sys.argv[1:])\nsys.exit(int(sys.argv[1]))"
    )
    done = launcher(
        "run", "--num_processes", 1, "--use_fsdp", tmp_path / "script.py", 7, "--profile", "x"
    )
    assert done.status == 7 and "__main__ ['7', '--profile', 'x']" in done.output
    done = python("-m", "launcher", "run", "--num_processes", 1, "-m", "script", 0, cwd=tmp_path)
    assert done.status == 3 and "without preparing a model" in done.output


@pytest.mark.parametrize("key", ["parallelism_config_tp_size", "parallelism_config_cp_size"])
@pytest.mark.full
def test_a_mesh_axis_that_splits_nothing_is_not_verified(model, tmp_path, key):
    (tmp_path / "script.py").write_text(
        "import accelerate, transformers\n"
        f"model = transformers.AutoModelForCausalLM.from_pretrained({str(model)!r})\n"
        "accelerate.Accelerator().prepare(model)\n"
    )
    flags = ["--profile", "full_shard", "--device", "cpu", "--num_processes", 2, f"--{key}", 2]
    done = launcher("run", *flags, tmp_path / "script.py")
    assert done.status == 3 and key in done.output.partition("error[")[2], done.output
    assert "verified" not in done.output


@pytest.mark.full
def test_the_trainer_example_under_accelerate_launch(model, text, tmp_path):
    script = [
        ROOT / "examples/trainer_script.py",
        "--model_name_or_path",
        model,
        "--train_file",
        text,
    ]
    script += ["--output_dir", tmp_path, "--max_steps", 2, "--fsdp", "shard_grad_op auto_wrap"]
    outer = ["--config_file", PROFILES / "full_shard.yaml", "--num_processes", 2]
    output = (
        accelerate_launch(*outer, "-m", "launcher", "run", "--device", "cpu", *script).ok().output
    )
    assert "FSDP2 SHARD_GRAD_OP on 2 CPU ranks: verified" in output and "50% of" in output
    assert (tmp_path / "model.safetensors").exists()


NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_the_api_example_finds_the_profile_and_the_typed_flags(tmp_path):
    outer = ["--config_file", PROFILES / "fsdp1.yaml", "--num_processes", 2, f"--{STRATEGY}", 2]
    output = (
        accelerate_launch(*outer, ROOT / "examples/accelerate_loop.py", tmp_path, env=NO_GPU)
        .ok()
        .output
    )
    assert "FSDP1 SHARD_GRAD_OP on 2 CPU ranks: verified" in output and "50% of" in output
    first, *_, last = metrics(tmp_path, "loss")
    assert last < first / 2


@pytest.mark.full
def test_the_api_under_torchrun_patches_nothing_and_leaks_nothing(tmp_path):
    (tmp_path / "script.py").write_text(
        "import accelerate, torch, launcher\n"
        "plugin = accelerate.FullyShardedDataParallelPlugin\n"
        "before = accelerate.Accelerator, plugin.__init__, accelerate.PartialState.__init__\n"
        "clean = launcher.resolve()\n"
        "made = launcher.accelerator('offload', fsdp_auto_wrap_policy='no_wrap', mixed_precision='fp16')\n"
        "model = made.prepare(torch.nn.Linear(4, 4))\n"
        "assert launcher.verify(model, made.settings).parameter_share == 0.5\n"
        "assert launcher.resolve().to_json() == clean.to_json()\n"
        "assert before == (accelerate.Accelerator, plugin.__init__, accelerate.PartialState.__init__)\n"
        "made.end_training()\n"
    )
    torchrun(2, tmp_path / "script.py", env=NO_GPU).ok()


@pytest.mark.full
def test_the_bug_side_by_side():
    stock, ours = python(ROOT / "examples/override_bug.py", env=NO_GPU).ok().output.splitlines()
    assert stock.endswith("got FULL_SHARD") and ours.endswith("got SHARD_GRAD_OP")


def test_resolve_raises_with_every_cause():
    with pytest.raises(api.LauncherError, match=r"(?s)fsdp_versoin.*mixed_precision"):
        api.resolve("full_shard", fsdp_versoin=1, mixed_precision="int4")
    assert api.resolve("full_shard", fsdp_version=1).origin("fsdp_version").source == "script"


def under_accelerate_launch(flags, profile="hybrid_shard", **variables):
    outer = read_launch(
        [f"--config_file={profile}.yaml", *flags.split(), "x.py"], PROFILES, variables
    )
    return resolve_leniently(Request(**vars(gather_request(None, outer=outer)) | {"gpus": 0}))


def test_flags_that_accelerate_would_lose():
    assert under_accelerate_launch("--use_fsdp").mesh == (2, 2)
    on_cpu = under_accelerate_launch("--cpu")
    assert (on_cpu.device, on_cpu.fsdp_sharding_strategy) == ("cpu", "HYBRID_SHARD")
    assert under_accelerate_launch("--rdzv_backend c10d --fsdp_version 1").rdzv_backend == "c10d"
    assert "--multi_gpu" in said(under_accelerate_launch("--multi_gpu"), "error")
    assert "--use_deepspeed" in said(under_accelerate_launch("--use_deepspeed"), "error")
    assert "does not divide" in said(under_accelerate_launch("--num_machines 3"), "error")


def test_a_launch_from_python_asks_for_the_profile(monkeypatch):
    for name in ("BACKEND", "MODE", "USE_FULLGRAPH", "USE_REGIONAL_COMPILATION"):
        monkeypatch.setitem(os.environ, f"ACCELERATE_DYNAMO_{name}", "no")
    with pytest.raises(api.LauncherError, match="--profile"):
        api.resolve()


@pytest.mark.ranks
def test_a_loop_that_cannot_resume_fails_at_slurms_warning_and_so_is_not_requeued(tmp_path):
    (script := tmp_path / "loop.py").write_text(
        "import os, signal, time, torch\n"
        "torch.optim.SGD([torch.ones(1)]).step()\n"
        "os.kill(os.getppid(), signal.SIGUSR1)\n"
        "time.sleep(60)\n"
    )
    done = scripting.run("--resume", script, ranks=1)
    assert done.status == 1 and "error[no-resume]" in done.output, done.output
