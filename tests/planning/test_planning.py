"""`plan` against the memory of live ranks; `compare` and `plot`."""

import ctypes
import gc
import json
import shlex
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from processes import Ranks, launcher, metrics, python
from pytest import approx
from resolving import recipe_of
from selection import sampled
from torch.torch_version import TorchVersion
from torch.utils._python_dispatch import TorchDispatchMode
from training import STRATEGIES, assert_sharded, batches_of, prepared, sharding, trainer_of
from transformers import AutoConfig

import launcher as api
from launcher.cli import main
from launcher.launch import subprocess
from launcher.model.build import build_model
from launcher.model.load import meta_weights
from launcher.model.spec import ModelSpec, ModelStats
from launcher.model.stored import StoredModel
from launcher.planning import plan as planning
from launcher.planning.memory_model import Planner
from launcher.planning.tracing import fake_ranks, peak_of_a_step
from launcher.train.metrics import peak_flops
from launcher.train.optimizer import check_state_fits, state_bytes


@pytest.fixture(scope="module", params=sampled(["llama", "gpt2"], "llama"))
def planned_model(request, tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("planned"), request.param, **tiny.PLANNED)


@pytest.fixture(scope="module")
def planner():
    """A process of its own, since planning starts a fake process group."""
    ranks = Ranks(1, "cpu")
    yield ranks
    ranks.close()


def _with_few_traces(torch_version=None):
    """Spares the search for the largest batch, which takes most of a plan's traces."""
    planning._MOST_TRACES = 0
    torch.__version__ = TorchVersion(torch_version or torch.__version__)


def plan_of(*words, before=_with_few_traces):
    output = launcher("plan", *words, "--json", before=before).ok().output
    return json.loads(output[output.index("{\n") :])


def _planned(data, options):
    with fake_ranks(4):
        run = prepared(data, options)
        return Planner(run.spec).estimate(run.placement.settings).peak


def _measured(data, options):
    """The peak of all of rank 0's tensors in its second step, optimizer included."""
    gc.collect()
    earlier = torch.cuda.memory_allocated() if options["device"] == "cuda" else 0
    run, trainer = trainer_of(data, options)
    seen = trainer.accelerator.verdicts[-1].observed
    return (
        seen.parameter_share / seen.tensor_share * run.placement.settings.mesh.shards,
        peak_of_a_step(trainer) - earlier,
    )


CASES = [
    sharding(strategy, 2) | {"fsdp_activation_checkpointing": on}
    for strategy in STRATEGIES
    for on in (False, True)
]
CASES += [
    sharding("FULL_SHARD", 1),
    sharding("NO_SHARD", 1),
    {"use_fsdp": True, "lora_rank": 8, "gradient_accumulation_steps": 2},
    {"use_fsdp": True, "lora_rank": 8, "load_in_4bit": True},
    {"fsdp_activation_checkpointing_fraction": 0.5, "optim": "muon"},
    {"profile": "context_parallel", "optim": "adamw_8bit", "param_dtype": "bf16"},
    {"profile": "tensor_parallel"},
]


@pytest.mark.parametrize(
    "case", sampled(CASES, CASES[1]), ids=lambda case: "-".join(map(str, case.values()))
)
def test_the_plan_is_within_a_tenth_of_the_measured_peak(
    groups, planner, planned_model, text, case, record_property
):
    if (
        case.get("profile") == "tensor_parallel"
        and "gpt2" in (planned_model / "config.json").read_text()
    ):
        pytest.skip("GPT-2 has no plan")
    options = {"model": planned_model, "batch_size": 2, "max_length": 96} | case
    options["device"] = groups(4).device
    (planned,) = planner.run(_planned, text, options)
    sharded, measured = groups(4).run(_measured, text, options)[0]
    record_property("ratio", planned / measured)
    assert sharded == approx(1, abs=0.02) and planned == approx(measured, rel=0.1)


QLORA = "--load_in_4bit --lora_rank 16"


def _least_memory(config, state, tokens):
    """By hand: what is alive in bf16 as the last block is recomputed, beside a rank's state."""
    embedding_and_head = 2 * config.vocab_size * config.hidden_size
    block_inputs = config.num_hidden_layers * tokens * config.hidden_size
    one_mlp = 4 * tokens * config.intermediate_size
    return state + 2 * (embedding_and_head + block_inputs + one_mlp)


# A parameter's bytes on the GPUs: NF4, none under offload, and fp32 with 8-bit or fp32 moments.
LARGE = [
    (8, 1, 12, "recompute", 2048, QLORA, 36 / 64),
    (70, 2, 24, "low_memory", 2048, QLORA, 0),
    (70, 16, 80, "recompute", 4096, "--optim adamw_8bit", 4 + 2),
    (8, 8, 80, "context_parallel", 128000, "", 4 + 8),
]


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("size", "gpus", "memory", "profile", "length", "flags", "each"), sampled(LARGE, LARGE[0])
)
def test_large_models_fit_small_gpus(tmp_path, size, gpus, memory, profile, length, flags, each):
    job = ["--model", tiny.llama_3(tmp_path, size), "--num_processes", gpus, "--gpu_memory", memory]
    job += ["--profiles", profile, "--batch_size", 1, "--max_length", length]
    plan = plan_of(*job, *flags.split())
    assert plan["recommended"] == profile and plan["parameters"] == approx(size * 1e9, rel=0.02)
    tokens = length // gpus if profile == "context_parallel" else length
    least = _least_memory(AutoConfig.from_pretrained(tmp_path), each * size * 1e9 / gpus, tokens)
    assert plan["profiles"][profile]["peak_bytes"] > least


@pytest.mark.ranks
@pytest.mark.full
def test_a_70b_model_on_512_ranks(tmp_path):
    job = ["--model", tiny.llama_3(tmp_path, 70), "--num_processes", 512, "--num_machines", 64]
    job += ["--batch_size", 1, "--max_length", 4096, "--gpu_memory", "80GB"]
    profiles = ["no_shard", "hybrid_shard", "full_shard", "recompute", "low_memory"]
    plan = plan_of(*job, "--profiles", *profiles)
    rows = plan["profiles"]
    assert plan["parameters"] == 70_553_706_496
    assert rows["hybrid_shard"]["mesh"] == [64, 8]
    assert rows["full_shard"]["memory_bytes"]["optimizer"] == 8 * plan["parameters"] // 512
    assert rows["full_shard"]["sent_bytes"] == approx(3 * 2 * plan["parameters"], rel=0.02)
    assert [name for name, row in rows.items() if row["fits"]] == ["recompute", "low_memory"]
    assert shlex.split(plan["command"])[:5] == [
        "launcher",
        "train",
        "DATA",
        "--profile",
        "recompute",
    ]


QWEN3_235B = {
    "hidden_size": 4096,
    "num_hidden_layers": 94,
    "vocab_size": 151936,
    "head_dim": 128,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "max_position_embeddings": 40960,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1536,
}


@pytest.mark.ranks
@pytest.mark.full
@pytest.mark.parametrize(("memory", "has_expert_ranks"), [(80, False), (52, True)])
def test_a_235b_mixture_fits_64_gpus_with_expert_ranks_only_if_it_must(
    tmp_path, memory, has_expert_ranks
):
    pytest.importorskip("transformers.distributed.expert_parallel")
    AutoConfig.for_model("qwen3_moe", **QWEN3_235B, dtype="bfloat16").save_pretrained(tmp_path)
    job = ["--model", tmp_path, "--num_processes", 64, "--num_machines", 8, "--gpu_memory", memory]
    job += ["--global_batch_size", 64, "--max_length", 4096, "--optim", "adamw_8bit"]
    plan = plan_of(*job, "--host_memory", "2000GB", "--profiles", "auto")
    row = plan["profiles"]["auto"]
    print(row["choice"])
    assert plan["parameters"] == approx(235e9, rel=0.01) and row["fits"]
    assert row["peak_bytes"] > (4 + 4 + 2) * plan["parameters"] / 64 and not row["offloaded_bytes"]
    assert ("expert ranks" in row["choice"]) == has_expert_ranks


@pytest.mark.full
@pytest.mark.parametrize("expert_ranks", [1, 2])
def test_experts_are_planned_in_fp32_too(groups, planner, text, tmp_path, expert_ranks):
    if expert_ranks > 1:
        pytest.importorskip("transformers.distributed.expert_parallel")
    options = {"model": tiny.save(tmp_path, "mixtral"), "use_fsdp": True}
    options |= {"device": groups(4).device, "fsdp_expert_parallel_size": expert_ranks}
    (planned,) = planner.run(_planned, text, options)
    sharded, measured = np.mean(groups(4).run(_measured, text, options), 0)  # an even load
    assert sharded == approx(1, abs=0.02) and planned == approx(measured, rel=0.1)


class _Mallinfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in [
            "arena",
            "ordblks",
            "smblks",
            "hblks",
            "hblkhd",
            "usmblks",
            "fsmblks",
            "uordblks",
            "fordblks",
            "keepcost",
        ]
    ]


class _MallocPeak(TorchDispatchMode):
    """Asks the C library after each operation how much it has handed out since the start."""

    def __init__(self):
        super().__init__()
        self._mallinfo = ctypes.CDLL(None).mallinfo2
        self._mallinfo.restype = _Mallinfo
        self._start, self.peak = self._in_use(), 0

    def _in_use(self):
        info = self._mallinfo()
        return info.uordblks + info.hblkhd

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.peak = max(self.peak, self._in_use() - self._start)
        return result


def _allocated(data, options):
    """The bytes of rank 0's weights and AdamW moments, and the most that a step adds to them."""
    run, trainer = trainer_of(data, options)
    batches = batches_of(run, trainer, 4 * options["batch_size"])
    trainer.train_step(batches, 1, lr=0.0)
    gc.collect()
    with _MallocPeak() as malloc:
        trainer.train_step(batches, 1, lr=0.0)
    return 3 * sum(each.to_local().nbytes for each in trainer.model.parameters()) + malloc.peak


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
@pytest.mark.parametrize("recomputes", sampled([False, True], False))
def test_the_plan_is_within_a_tenth_of_what_malloc_hands_out(
    groups, planner, text, tmp_path, recomputes
):
    """The planner and `_measured` share torch's memory tracker. This shares nothing with them."""
    if groups(4).device != "cpu":
        pytest.skip("on a GPU, `_measured` asks the allocator")
    options = {"model": tiny.save(tmp_path, **tiny.PLANNED), "use_fsdp": True, "device": "cpu"}
    options |= {"batch_size": 4, "max_length": 96, "fsdp_activation_checkpointing": recomputes}
    options |= {"gradient_accumulation_steps": 1}
    (planned,) = planner.run(_planned, text, options)
    allocated = groups(4).run(_allocated, text, options)[0]
    assert planned == approx(allocated, rel=0.1)


@pytest.mark.ranks
@pytest.mark.full
def test_the_parts_of_a_plan_make_sense_on_one_gpu(tmp_path):
    job = ["--model", tiny.llama_3(tmp_path, 8), "--num_processes", 1, "--gpu_memory", 24]
    profiles = ["--profiles", "no_shard", "full_shard", "low_memory", "--batch_size", 1]
    rows = plan_of(*job, *profiles, "--host_memory", "64GB")["profiles"]
    for row in rows.values():
        assert row["memory_bytes"]["activations"] > 0
        assert max(row["memory_bytes"].values()) <= row["peak_bytes"]
    kept = [rows[name]["memory_bytes"]["activations"] for name in ("no_shard", "full_shard")]
    assert kept[0] == approx(kept[1], rel=0.01)
    lean = rows["low_memory"]
    assert lean["host_peak_bytes"] > 16 * 8e9 and lean["largest_batch_size"] and not lean["fits"]


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("version", "gibibytes"), sampled([("2.13.0", 165), ("2.14.0", 113.5)], ("2.13.0", 165))
)
def test_offload_counts_the_rounding_of_pinned_blocks(tmp_path, version, gibibytes):
    """Qwen2.5-7B's shapes: an eighth of an MLP's matrix is just past 32 MiB."""
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
    sizes |= {"num_attention_heads": 28, "num_key_value_heads": 4, "head_dim": 128}
    tiny.config("qwen2", **sizes, vocab_size=152064, tie_word_embeddings=False).save_pretrained(
        tmp_path
    )
    job = ["--model", tmp_path, "--num_processes", 8, "--gpu_memory", 80, "--profile", "offload"]
    plan = plan_of(*job, before=partial(_with_few_traces, version))
    host = plan["profiles"]["offload"]["host_memory_bytes"]
    assert host["tensors"] + host["pinned_rounding"] == approx(gibibytes * 2**30, rel=0.01)


def _activations(data, options, lacks_bf16):
    with fake_ranks(2):
        run = prepared(data, options)
        planner = Planner(run.spec, lacks_bf16=lacks_bf16)
        return planner.estimate(run.placement.settings).memory["activations"]


@pytest.mark.ranks
@pytest.mark.parametrize("precision", sampled(["bf16", "fp16"], "bf16"))
def test_emulated_bf16_is_planned_with_every_attention_score(planner, deep_model, text, precision):
    options = {"model": deep_model, "device": "cpu", "use_fsdp": True, "max_length": 256}
    options |= {"batch_size": 1, "mixed_precision": precision}
    (usual,), (old,) = (planner.run(_activations, text, options, lacks) for lacks in (False, True))
    scores = 4 * 4 * 256 * 256 * 4  # blocks, heads, pairs of tokens, and fp32
    assert old - usual == approx(scores * (precision == "bf16"), rel=0.1)


@pytest.mark.ranks
@pytest.mark.full
def test_the_largest_batch_fits_and_a_larger_does_not(deep_model):
    job = ["--model", deep_model, "--num_processes", 2, "--gpu_memory", "20MB"]

    job += ["--profile", "recompute"]

    def row(rows, **options):
        return plan_of(*job, "--batch_size", rows, **options)["profiles"]["recompute"]

    most = row(2, before=None)["largest_batch_size"]
    assert most > 4 and row(most)["fits"] and not row(most + 1)["fits"]


@pytest.mark.ranks
@pytest.mark.parametrize("saving", ["--save_steps 2", "--profile fsdp1", "--save_at_end false"])
@pytest.mark.full
def test_host_memory_and_disk_against_a_real_run(tmp_path_factory, text, tmp_path, saving):
    """In fresh interpreters, since what a process holds before the model is a part of it."""
    model = tmp_path_factory.getbasetemp() / "resident"
    if not model.exists():
        tiny.save(model, hidden_size=512, intermediate_size=4096, head_dim=128)
    job = [text, "--model", model, "--profile", "full_shard", "--device", "cpu", "--max_steps", 4]
    job += ["--mixed_precision", "no", "--max_length", 64, "--batch_size", 1, *saving.split()]
    allocator = {"MALLOC_MMAP_THRESHOLD_": "1048576"}
    said = python("-m", "launcher", "plan", *job, "--json", env=allocator).ok().output
    (row,) = json.loads(said[said.index("{\n") :])["profiles"].values()
    peaks = tmp_path / "peaks"
    job += ["--output_dir", out := tmp_path / "run"]
    python("-c", _NOTING_PEAKS, peaks, "train", *job, env=allocator).ok()
    assert_sharded(out, 2)
    resident = 1024 * sum(map(int, peaks.read_text().split()))
    written = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    print("host", row["host_peak_bytes"] / resident, "disk", row["disk_bytes"] / written)
    assert row["host_peak_bytes"] == approx(resident, rel=0.15)
    assert row["disk_bytes"] == approx(written, rel=0.05)
    assert (row["steps"], row["tokens"]) == (4, approx(sum(metrics(out, "tokens")), rel=0.02))


_NOTING_PEAKS = """
import resource, sys
from launcher.cli import main
from launcher.libraries import hide_from_transformers
hide_from_transformers("torchao")
from launcher.launch import training
def note():
    with open(sys.argv[1], "a") as file:
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, file=file)
training.destroy_distributed = note
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.ranks
def test_compare_makes_a_row_of_running_out_of_memory(model, pairs, tmp_path, monkeypatch, capsys):
    def popen(command, env, **_):
        starved = "--profile=no_shard" in command
        done = launcher(*command[5:], env=env, before=_starve if starved else None)
        return SimpleNamespace(stdout=None, wait=lambda: done.status)

    monkeypatch.setattr(subprocess, "Popen", popen)
    words = [
        pairs,
        "--model",
        model,
        "--output_dir",
        tmp_path,
        "--max_steps",
        2,
        "--mixed_precision",
        "no",
        "--device",
        "cpu",
    ]
    assert main(["compare", *map(str, words), "--profiles", "full_shard", "no_shard", "fsdp1"]) == 0
    rows = {line.split()[0]: line.split() for line in capsys.readouterr().out.splitlines()}
    assert rows["no_shard"][1:] == ["out", "of", "memory"] and float(rows["fsdp1"][-2]) < 1e-5
    assert len(metrics(tmp_path / "fsdp1")) == 2
    assert main(["plot", str(tmp_path / "fsdp1"), "-o", str(tmp_path / "one.png")]) == 0
    assert all((tmp_path / name).read_bytes()[1:4] == b"PNG" for name in ("one.png", "compare.png"))


@pytest.mark.ranks
def test_compare_needs_no_extra_and_plan_counts_packs(model, pairs, tmp_path):
    job = [pairs, "--model", model, "--device", "cpu", "--profiles", "full_shard", "--max_steps", 2]
    done = launcher("compare", *job, "--output_dir", tmp_path, before=_without_matplotlib).ok()
    assert "tokens/s" in done.output and not (tmp_path / "compare.png").exists()
    job += ["--packing", "--max_length", 128, "--batch_size", 1]
    assert "2 x 2 packs" in launcher("plan", *job, before=_with_few_traces).ok().output


def _without_matplotlib():
    sys.modules["matplotlib"] = None


def _starve():
    from launcher.train.trainer import Trainer

    Trainer.train_step = lambda *_: torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(("precision", "frozen_size"), [("no", 4), ("bf16", 2)])
def test_the_state_counts_frozen_weights_as_they_are_loaded(precision, frozen_size):
    stored = StoredModel("tiny", tiny.config(dtype="bfloat16"), None)
    settings = api.resolve(use_fsdp=True, num_processes=2, mixed_precision=precision)
    spec = ModelSpec.for_training(stored, recipe_of(lora_rank=2), settings, "cpu")
    stats = ModelStats.of(build_model(spec, meta_weights))
    expected = (16 * stats.trained + frozen_size * 39_360) // 2
    assert sum(state_bytes(spec, stats).values()) == expected
    assert [len(list(check_state_fits(spec, stats, expected - d))) for d in (0, 1)] == [0, 1]


def test_known_gpus():
    assert [
        peak_flops(name) for name in ("NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "GTX 1080")
    ] == [989e12, 756e12, None]
