"""`--profile auto` on live ranks, its back-off, and the global batch."""

import json
import os
import resource
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest
import tiny
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from planting import Fault
from processes import Command, free_port, launcher, metrics, record
from pytest import approx
from resolving import recipe_of
from selection import sampled
from training import assert_sharded, cut_back, train

import launcher as api
from launcher.config.options import bytes_in
from launcher.config.profile import profile_text, shipped_profiles
from launcher.config.recipe_rules import split_batch
from launcher.data.sampler import Mixture, Position, Sampler
from launcher.diagnostics import LauncherError
from launcher.launch.rank import leaner_flags
from launcher.planning import plan as planning
from launcher.planning.hardware import _host_memory
from launcher.planning.tracing import tracking
from launcher.train.trainer import Trainer


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("auto")
    data, model = (
        tiny.write_pairs(folder / "pairs.jsonl", 80),
        tiny.save(folder / "m", **tiny.PLANNED),
    )
    words = [data, "--model", model, "--device", "cpu", "--mixed_precision", "no"]
    return [*words, "--global_batch_size", 16, "--max_steps", 4, "--learning_rate", 1e-3]


@pytest.fixture(scope="module")
def losses(job, tmp_path_factory):
    out = tmp_path_factory.mktemp("full_shard")
    launcher("train", *job, "--profile", "full_shard", "--output_dir", out).ok()
    assert_sharded(out, 2)
    return metrics(out, "loss")


def chosen(out):
    both = record(out)["settings"] | record(out)["recipe"]
    return {key: entry["value"] for key, entry in both.items() if entry["source"] == "auto"}


def assert_sharded_as_chosen(out):
    values = {key: entry["value"] for key, entry in record(out)["settings"].items()}
    shards = values["parallelism_config_dp_shard_size"] * values["parallelism_config_cp_size"]
    seen = record(out)["observed"]
    assert seen["parameter_share"] / seen["tensor_share"] == approx(1 / shards, abs=0.03)


@dataclass
class NotingPeaks:
    file: Path

    def __call__(self):
        original = Trainer.train_step

        def step(trainer, *arguments):
            with tracking(trainer) as peak:
                result = original(trainer, *arguments)
            with self.file.open("a") as file:
                print(peak(), file=file)
            return result

        Trainer.train_step = step


@pytest.mark.ranks
@pytest.mark.full
def test_three_budgets_force_three_choices_that_fit_and_train_alike(job, losses, tmp_path):
    choices = set()
    for budget in ("200MB", "40MB", "24MB"):
        out, peaks = tmp_path / budget, tmp_path / f"{budget}.peaks"
        words = ["--profile", "auto", "--gpu_memory", budget, "--output_dir", out]
        launcher("train", *job, *words, before=NotingPeaks(peaks)).ok()
        assert_sharded_as_chosen(out)
        print(budget, chosen(out), peak := max(map(int, peaks.read_text().split())))
        assert peak <= bytes_in(budget)
        assert metrics(out, "loss") == approx(losses, abs=1e-5)
        choices.add(json.dumps(chosen(out)))
    assert len(choices) == 3


def run_short_of_memory():
    """From here on, this rank's allocations really fail."""
    held = psutil.Process().memory_info().vms
    resource.setrlimit(resource.RLIMIT_AS, (held + 2**26, held + 2**26))
    torch.empty(2**27, dtype=torch.uint8)


@pytest.mark.ranks
@pytest.mark.parametrize("machines", sampled([1, 2], 1))
def test_a_failed_allocation_ends_in_the_unbroken_runs_losses(job, losses, tmp_path, machines):
    words = ["train", *job, "--profile", "auto", "--save_steps", 1, "--output_dir", tmp_path]
    words += ["--num_machines", machines, "--num_processes", 2]
    words += ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    fault = Fault(run_short_of_memory, step=4)
    commands = [Command(*words, "--machine_rank", each, before=fault) for each in range(machines)]
    outputs = [each.wait().ok().output for each in commands]
    assert_sharded_as_chosen(tmp_path)
    assert metrics(tmp_path, "loss") == approx(losses, abs=1e-5)
    first, second = record(tmp_path)["attempts"]
    assert (first["failure_code"], second["failure_code"]) == ("out-of-memory", None)
    assert second["changed"] and "continuing from" in outputs[0]


@dataclass
class FailingFrom:
    tokens: int

    def __call__(self):
        original = Trainer._forward

        def losses(trainer, batch):
            is_a_rank = "TORCHELASTIC_RESTART_COUNT" in os.environ  # and not the planner
            torch.empty(
                2**60 * is_a_rank * (batch.inputs["input_ids"].numel() >= self.tokens),
                dtype=torch.uint8,
            )
            return original(trainer, batch)

        Trainer._forward = losses


@pytest.mark.ranks
@pytest.mark.full
def test_the_heaviest_batch_is_tried_first_and_the_tries_are_bounded(model, tmp_path):
    rows = [
        {"prompt": "a", "completion": " cat" * (50 if index == 7 else 1)} for index in range(64)
    ]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    words = [data, "--model", model, "--profile", "auto", "--global_batch_size", 4]
    out = tmp_path / "run"
    done = launcher("train", *words, "--device", "cpu", "--output_dir", out, before=FailingFrom(90))
    attempts = record(out)["attempts"]
    assert done.status == 1 and "--load_in_4bit" in done.output and not metrics(out), done.output
    assert 2 <= len(attempts) <= 5 and {each["failure_code"] for each in attempts} == {
        "out-of-memory"
    }


@pytest.mark.ranks
@pytest.mark.full
def test_a_fixed_profile_stays_and_gets_flags_that_work(job, losses, tmp_path):
    words = ["train", *job, "--profile", "shard_grad_op", "--output_dir", tmp_path]
    done = launcher(*words, before=Fault(run_short_of_memory, step=1))
    assert done.status == 1 and len(record(tmp_path)["attempts"]) == 1
    flags = done.output.partition("hint: try ")[2].partition(";")[0].replace(", or", "").split()
    assert flags == ["--fsdp_sharding_strategy", "FULL_SHARD", "--batch_size", "2"]


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"profile": "no_shard", "num_processes": 1}, "--gradient_checkpointing true, or"),
        ({"num_processes": 2}, "try --fsdp_sharding_strategy FULL_SHARD, or"),
        ({"use_fsdp": False}, "try --use_fsdp true --fsdp_sharding_strategy FULL_SHARD, or"),
        ({"profile": "recompute"}, "--fsdp_offload_params true, or"),
        ({"profile": "low_memory"}, "try --batch_size 3 --gradient_accumulation_steps 6;"),
    ],
)
def test_the_advice_is_for_these_settings(settings, advice):
    recipe = recipe_of(batch_size=9, gradient_accumulation_steps=2)
    assert advice in leaner_flags(api.resolve(**settings), "cuda", recipe)


@pytest.mark.ranks
@pytest.mark.full
def test_what_can_never_fit_is_refused_with_what_would(tmp_path):
    job = ["--model", tiny.llama_3(tmp_path, 8), "--num_processes", 1, "--profile", "auto"]
    done = launcher("plan", *job, "--gpu_memory", 24, "--host_memory", 110, "--max_length", 2048)
    assert done.status == 2 and "GiB more than the" in done.output, done.output
    assert "QLoRA" in done.output and "more GPUs" in done.output and "adamw_8bit" not in done.output


@pytest.mark.ranks
@pytest.mark.full
def test_what_the_user_set_stays_and_explain_gives_the_reasons(job):
    words = ["--profile", "auto", "--gpu_memory", "40MB", "--batch_size", 4, "--json"]
    shell = {"FSDP_SHARDING_STRATEGY": "SHARD_GRAD_OP"}
    shown = json.loads(launcher("explain", *job, *words, env=shell).ok().output)
    values = shown["settings"] | shown["recipe"]
    sources = {key: values[key]["source"] for key in ("fsdp_sharding_strategy", "batch_size")}
    assert sources == {"fsdp_sharding_strategy": "environment", "batch_size": "command line"}
    recomputes = values["fsdp_activation_checkpointing"]
    assert recomputes["value"] and "with none recomputed it would peak at" in recomputes["where"]


@pytest.mark.ranks
@pytest.mark.full
def test_a_resume_chooses_afresh_and_holds_the_batch(job, losses, tmp_path):
    words = [word for word in job if word not in ("--global_batch_size", 16)]
    words += ["--profile", "auto", "--num_processes", 4, "--gpu_memory", "18MB", "--save_steps", 2]
    launcher("train", *words, "--output_dir", first := tmp_path / "first").ok()
    out = cut_back(first, tmp_path / "second", 2)
    launcher("train", "--resume", "--output_dir", out, "--num_processes", 3, "--gpu_memory", 1).ok()
    assert_sharded_as_chosen(out)
    assert chosen(out)["global_batch_size"] == 16 and chosen(out)["batch_size"] == 6
    assert metrics(out, "loss") == approx(losses, abs=1e-5)


def _spare_the_search_for_the_largest_batch():
    planning._MOST_TRACES = 0


@pytest.mark.ranks
@pytest.mark.full
def test_the_choice_for_a_70b_model_is_written_as_a_plain_profile(tmp_path):
    job = ["--model", tiny.llama_3(tmp_path, 70), "--num_processes", 512, "--num_machines", 64]
    job += ["--gpu_memory", "80GB", "--max_length", 4096, "--global_batch_size", 1024, "--json"]
    job += ["--profile", "auto", "--output", file := tmp_path / "p.yaml"]
    done = launcher("plan", *job, before=_spare_the_search_for_the_largest_batch).ok()
    row = json.JSONDecoder().raw_decode(done.output)[0]["profiles"]["auto"]
    settings = api.resolve(file)
    assert "--max_length=4096" in file.read_text().splitlines()[1]
    assert row["fits"] and list(settings.mesh) == row["mesh"] and not settings.fsdp_offload_params
    assert (settings.effective_strategy, settings.mixed_precision) == (row["strategy"], "bf16")


def test_a_global_batch_holds_on_any_ranks(groups, model, pairs, tmp_path):
    options = {"model": model, "use_fsdp": True, "max_steps": 4, "save_steps": 2}
    whole = train(
        groups(2), pairs, tmp_path / "whole", global_batch_size=6, batch_size=3, **options
    )
    out = cut_back(tmp_path / "whole", tmp_path / "resumed", 2)
    assert train(groups(4), pairs, out, resume=True, shards=4) == approx(whole, abs=1e-5)
    assert record(out)["attempts"][-1]["changed"]["batch_size"] == {"from": 3, "to": 2}


@pytest.mark.full
def test_an_earlier_adapter_keeps_the_split(groups, model, pairs, tmp_path):
    options = {"use_fsdp": True, "max_steps": 1}
    train(groups(2), pairs, tmp_path / "first", model=model, lora_rank=2, **options)
    options |= {"global_batch_size": 20, "gradient_accumulation_steps": 2}
    train(groups(2), pairs, tmp_path / "next", model=tmp_path / "first", **options)
    assert record(tmp_path / "next")["recipe"]["batch_size"]["value"] == 5


@pytest.mark.parametrize(
    ("said", "split"),
    [
        ({}, (4, 4)),
        ({"batch_size": 5}, (5, 4)),
        ({"gradient_accumulation_steps": 8}, (2, 8)),
        ({"batch_size": 8, "gradient_accumulation_steps": 2}, (8, 2)),
        ({"batch_size": 8, "gradient_accumulation_steps": 3}, None),
        ({"batch_size": 17}, None),
        ({"gradient_accumulation_steps": 17}, None),
    ],
)
def test_two_of_the_three_give_the_other(said, split):
    recipe = recipe_of(global_batch_size=64, **said)
    if split is None:
        with pytest.raises(LauncherError, match="global_batch_size: 64 on 4 ranks cannot work"):
            split_batch(recipe, 4)
    else:
        recipe = split_batch(recipe, 4)
        assert (recipe.batch_size, recipe.gradient_accumulation_steps) == split


@given(
    st.lists(st.integers(2, 40), min_size=4, max_size=40),
    st.integers(1, 4),
    st.sampled_from([0, 40]),
    st.integers(0, 5),
)
def test_the_heaviest_steps_are_the_heaviest(lengths, batch, pack_tokens, done):
    lengths = np.array(lengths)
    order = Sampler(Mixture((len(lengths),)), batch, 1, lengths, pack_tokens)
    steps = list(islice(order.steps_from(Position()), 25))
    start, weigh = steps[done][1], lambda items: lengths[np.concatenate(items)].sum()
    found = max(map(weigh, order.heaviest_steps(start, 25)))
    assert found == max(weigh(items) for items, _ in steps[done + 1 :])


def test_sizes_and_a_containers_limit(tmp_path):
    sizes = ["24", "24GB", "24 GiB", "24g", "24576MB", f"{24 * 2**30}B"]
    assert set(map(bytes_in, sizes)) == {24 * 2**30}
    for name, text in {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/memory.max": "4096"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert _host_memory(tmp_path) == 4096


@given(
    st.integers(4, 99), st.sampled_from([{}, {"gradient_accumulation_steps": 2}, {"batch_size": 2}])
)
def test_advised_flags_are_taken_and_keep_the_global_batch(rows, said):
    said = {"global_batch_size": rows} | said
    before, settings = split_batch(recipe_of(**said), 2), api.resolve("low_memory", num_processes=2)
    assume(before.batch_size > 1)
    words = leaner_flags(settings, "cuda", before).partition(";")[0].replace("--", "").split()[1:]
    after = split_batch(recipe_of(**said | dict(zip(words[::2], words[1::2], strict=True))), 2)
    assert after.global_batch_size == rows and after.batch_size < before.batch_size


@pytest.mark.parametrize("name", shipped_profiles())
def test_a_written_profile_reads_back_the_same(tmp_path, name):
    settings = api.resolve(name, num_processes=4)
    (tmp_path / "profile.yaml").write_text(profile_text(settings, "a comment"))
    assert api.resolve(tmp_path / "profile.yaml") == settings


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--fsdp_shard_group_size 2 --num_processes 4", "HYBRID_SHARD_ZERO2 on a mesh of 2 x 2"),
        ("--use_fsdp false --gpu_memory 48MB --batch_size 4", "6 of 6 blocks recomputed"),
        ("--fsdp_version 1 --batch_size 8 --gpu_memory 9MB", "kept your fsdp_version, batch_size"),
    ],
)
@pytest.mark.full
def test_it_chooses_around_what_is_set(job, flags, expected):
    assert expected in launcher("explain", *job, "--profile", "auto", *flags.split()).output
