"""Any model trains as one process would, or is refused by name."""

import gc
import weakref
from collections import Counter
from contextlib import nullcontext

import pytest
import registry
import torch
import toys
from toys import Case, adamw, take_steps

from launcher import terminal

VERSIONS = ["full_shard", "fsdp1"]
SAMPLE = [("masked", "bert"), ("seq2seq", "t5"), ("image", "vit"), ("image", "resnet")]


def train_toy(toy, profile, device, settings):
    case = Case(toy, profile, device, **settings)
    optimizer = case.prepare(adamw(case.model))

    def clip(model):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)

    take_steps(case.model, optimizer, case.rows, before_update=clip)
    warnings = [each.message for each in terminal.take_warnings()]
    case.assert_trained_alike(before_update=clip)
    return case.verdict.remarks, warnings


@pytest.mark.parametrize("profile", VERSIONS)
@pytest.mark.parametrize(
    ("toy", "remark"),
    [
        (toys.Plain, "structure: 3 x Block"),
        (toys.Tied, "structure: 1 x Block"),
        (toys.Sometimes, "structure: 3 x Block"),
        (toys.Stack, "structure: 3 x Linear"),
        (toys.Single, "no repeated blocks"),
        (toys.Normed, "1 batch norm"),
    ],
)
def test_a_plain_module_trains_as_in_one_process(groups, toy, remark, profile):
    (remarks, warnings), _ = groups(2).run(train_toy, toy, profile, groups(2).device, {})
    assert remark in str(remarks) and warnings == []


@pytest.mark.parametrize(
    ("profile", "settings"),
    [
        ("full_shard", {}),
        ("shard_grad_op", {"fsdp_activation_checkpointing": True}),
        ("fsdp1", {}),
    ],
)
def test_experts_that_only_some_ranks_reach_train_and_the_idle_one_is_named(
    groups, profile, settings
):
    (_, [warning]), _ = groups(2).run(train_toy, toys.Routed, profile, groups(2).device, settings)
    assert "blocks.0.experts.2.up.weight" in warning and "experts.1" not in warning


@pytest.mark.parametrize("offload", [False, True])
def test_a_weight_may_be_read_outside_its_unit_unless_it_has_left_the_gpu(groups, offload):
    ranks, settings = groups(2), {"fsdp_offload_params": offload}
    is_refused = offload and ranks.device == "cuda"
    with (
        pytest.raises(AssertionError, match="an offloaded weight") if is_refused else nullcontext()
    ):
        ranks.run(train_toy, toys.ReadsABlock, "full_shard", ranks.device, settings)


def test_a_scalar_parameter_trains_on_fsdp2_and_is_refused_by_name_on_fsdp1(groups):
    groups(2).run(train_toy, toys.Scaled, "full_shard", groups(2).device, {})
    with pytest.raises(AssertionError, match="LauncherError: FSDP1 cannot hold scale"):
        groups(2).run(train_toy, toys.Scaled, "fsdp1", groups(2).device, {})


def accumulate_and_save(profile, device, path):
    def twice(model, step, rows):
        with case.accelerator.no_sync(model) if model is case.model else nullcontext():
            toys.loss_of(model, 2 * step, rows).backward()
        return toys.loss_of(model, 0, rows)

    case = Case(toys.Routed, profile, device)
    optimizer = case.prepare(adamw(case.model))
    take_steps(case.model, optimizer, case.rows, twice)
    case.accelerator.save_state(path)
    case.accelerator.load_state(path)
    case.assert_trained_alike(loss=twice)


@pytest.mark.parametrize("profile", VERSIONS)
def test_an_idle_expert_stays_idle_under_accumulation_and_in_a_checkpoint(
    groups, profile, tmp_path
):
    groups(2).run(accumulate_and_save, profile, groups(2).device, tmp_path / "state")


def train_by_parts(profile, device):
    def loss(model, step, rows):
        def by_parts(inputs, **_):
            return model.head(model.encode(inputs))

        by_parts.parameters = model.parameters
        return toys.loss_of(by_parts, step, rows)

    case = Case(toys.Plain, profile, device)
    optimizer = case.prepare(adamw(case.model))
    take_steps(case.model, optimizer, case.rows, loss)
    case.assert_trained_alike()


@pytest.mark.parametrize("profile", ["full_shard", "shard_grad_op"])
def test_a_script_may_call_the_parts_and_never_the_model(groups, profile):
    groups(2).run(train_by_parts, profile, groups(2).device)


def train_in_bf16(toy, profile, device):
    case = Case(toy, profile, device, mixed_precision="bf16")
    optimizer = case.prepare(adamw(case.model))
    take_steps(case.model, optimizer, case.rows)
    take_steps(case.plain, adamw(case.plain))
    with torch.no_grad():
        return [toys.loss_of(each.eval(), 0).item() for each in (case.model, case.plain)]


@pytest.mark.parametrize(
    ("toy", "profile"),
    [
        *((toys.Normed, profile) for profile in VERSIONS),
        *((toy, "full_shard") for toy in (toys.Scaled, toys.ReadsABlock, toys.Routed)),
    ],
)
def test_the_mends_hold_in_bf16_and_in_evaluation(groups, toy, profile):
    for sharded, plain in groups(2).run(train_in_bf16, toy, profile, groups(2).device):
        assert sharded == pytest.approx(plain, rel=0.05)


def outcomes_of(ranks, architectures):
    if ranks.device != "cpu":
        pytest.skip("the registry is swept on CPU ranks")
    found = {each: ranks.run(registry.compare, *each, VERSIONS)[0] for each in architectures}
    return {each: outcome for each, outcome in found.items() if isinstance(outcome, dict)}


def test_a_sample_of_the_registry_trains_as_in_one_process(groups):
    assert outcomes_of(groups(2), SAMPLE) == dict.fromkeys(SAMPLE, dict.fromkeys(VERSIONS, "right"))


@pytest.mark.full
def test_no_architecture_in_the_registry_trains_wrongly(groups):
    outcomes = outcomes_of(groups(2), registry.ARCHITECTURES)
    for profile, allowed in {"full_shard": ("refused",), "fsdp1": ("refused", "crashed")}.items():
        counts = Counter(
            (kind, each[profile].split(":")[0]) for (kind, _), each in outcomes.items()
        )
        print(profile, sorted(counts.items()))
        others = {
            name: each[profile] for name, each in outcomes.items() if each[profile] != "right"
        }
        assert {name: each for name, each in others.items() if not each.startswith(allowed)} == {}
        assert len(outcomes) >= 230 and (profile == "fsdp1" or len(others) <= 0.03 * len(outcomes))


def is_freed(profile, device):
    case = Case(toys.Routed, profile, device)
    optimizer = case.prepare(adamw(case.model))
    take_steps(case.model, optimizer, case.rows)
    model = weakref.ref(case.model)
    case.model, optimizer = case.accelerator.free_memory(case.model, optimizer)
    gc.collect()
    return model() is None


@pytest.mark.parametrize("profile", VERSIONS)
def test_nothing_of_ours_keeps_a_model_alive(groups, profile):
    assert all(groups(2).run(is_freed, profile, groups(2).device))
