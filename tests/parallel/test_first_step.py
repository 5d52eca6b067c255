"""Faults that print *verified* and then spoil the training are mended, or named at the first step."""

from functools import partial

import pytest
import scripting
import torch
import toys
import transformers
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from toys import Case, adamw, loss_of, take_steps

import launcher

VERSIONS = ["full_shard", "fsdp1"]


def outcome(scenario, profile, device, settings):
    try:
        scenario(Case(toys.Plain, profile, device, **settings))
    except launcher.VerificationError as raised:
        assert raised.exit_status == 3
        return f"{raised.diagnostics[0].code}: {raised}"
    return "right"


@pytest.fixture
def run(groups):
    def on_two_ranks(scenario, profile, **settings):
        first, second = groups(2).run(outcome, scenario, profile, groups(2).device, settings)
        assert first == second
        return first

    return on_two_ranks


def evaluates_first(case, with_gradients=False):
    case.prepare()
    with torch.set_grad_enabled(with_gradients):
        loss_of(case.model, 0, case.rows)
    take_steps(case.model, adamw(case.model), case.rows)
    case.assert_trained_alike()


def never_prepares_its_optimizer(case):
    optimizer = adamw(case.model)
    case.prepare()
    take_steps(case.model, optimizer, case.rows)
    case.assert_trained_alike()


def prepares_its_optimizer_later(case):
    optimizer = adamw(case.model)
    case.prepare()
    take_steps(case.model, case.accelerator.prepare(optimizer), case.rows)
    case.assert_trained_alike()


def clamps_after_an_evaluation(case):
    optimizer = case.prepare(adamw(case.model))
    for model, own, rows in (
        (case.model, optimizer, case.rows),
        (case.plain, adamw(case.plain), slice(None)),
    ):
        take_steps(model, own, rows)
        with torch.no_grad():
            loss_of(model, 0, rows)
        for index, each in enumerate(model.parameters()):
            if index % 2:
                each.data.clamp_(-0.1, 0.1)
            else:
                each.data = each.data.clamp(-0.1, 0.1)
    with torch.no_grad():
        assert loss_of(case.model, 0).item() == pytest.approx(loss_of(case.plain, 0).item(), 1e-5)


def makes_the_state_for_a_checkpoint(case):
    optimizer = case.prepare(adamw(case.model))
    loss_of(case.model, 0, case.rows).backward()
    optimizer.zero_grad()
    assert len(get_optimizer_state_dict(case.model, optimizer.optimizer)["state"]) == 16


def evaluates_before_each_update(case):
    evaluate = torch.no_grad()(partial(loss_of, step=0, rows=case.rows))
    optimizer = case.prepare(adamw(case.model))
    take_steps(case.model, optimizer, case.rows, before_update=evaluate)
    case.assert_trained_alike()


@pytest.mark.parametrize("strategy", ["FULL_SHARD", "SHARD_GRAD_OP"])
@pytest.mark.parametrize("profile", VERSIONS)
@pytest.mark.parametrize(
    "scenario",
    [
        evaluates_first,
        never_prepares_its_optimizer,
        prepares_its_optimizer_later,
        clamps_after_an_evaluation,
        makes_the_state_for_a_checkpoint,
        evaluates_before_each_update,
    ],
)
def test_the_optimizer_updates_the_live_weights(run, scenario, profile, strategy):
    assert run(scenario, profile, fsdp_sharding_strategy=strategy) == "right"


def test_an_evaluation_that_keeps_its_graph_leaves_no_stale_weights(run):
    assert run(partial(evaluates_first, with_gradients=True), "shard_grad_op") == "right"


def test_an_optimizer_whose_parameters_are_gone_is_named(run):
    found = run(never_prepares_its_optimizer, "fsdp1", fsdp_use_orig_params=False)
    assert found.startswith("wrong-update: the AdamW") and "toys.py" in found


def with_optimizer(make, case):
    case.prepare()
    take_steps(case.model, make(case.model), case.rows)
    case.assert_trained_alike(make)


def adafactor(model):
    return transformers.Adafactor(model.parameters(), 0.01, relative_step=False)


def by_dimensions(model):
    matrices = [each for each in model.parameters() if each.dim() > 1]
    others = [each for each in model.parameters() if each.dim() < 2]
    groups = [{"params": matrices, "weight_decay": 0.5}, {"params": others, "weight_decay": 0}]
    return torch.optim.SGD(groups, lr=0.1)


def by_name(model):
    biases = [each for name, each in model.named_parameters() if "bias" in name]
    others = [each for name, each in model.named_parameters() if "bias" not in name]
    groups = [{"params": others, "weight_decay": 0.5}, {"params": biases, "weight_decay": 0}]
    return torch.optim.SGD(groups, lr=0.1)


class Normalized(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            if each.grad is not None:
                each -= 0.01 * each.grad / each.grad.norm()


def normalized(model):
    return Normalized(model.parameters(), lr=0.1)


def rmsprop(model):
    return torch.optim.RMSprop(model.parameters(), eps=1e-3, momentum=0.5)


@pytest.mark.parametrize(
    ("make", "profile", "settings", "expected"),
    [
        (adafactor, "full_shard", {}, "fails on sharded parameters"),
        (adafactor, "fsdp1", {}, "depends on a parameter's shape"),
        (normalized, "full_shard", {}, "right"),
        (normalized, "fsdp1", {}, "depends on a parameter's shape"),
        (by_dimensions, "full_shard", {}, "right"),
        (by_dimensions, "fsdp1", {}, "empty parameter group"),
        (by_name, "fsdp1", {}, "right"),
        (by_name, "fsdp1", {"fsdp_use_orig_params": False}, "empty parameter group"),
        *((rmsprop, profile, {}, "right") for profile in VERSIONS),
    ],
)
def test_an_optimizer_treats_shards_as_it_would_the_whole(run, make, profile, settings, expected):
    assert expected in run(partial(with_optimizer, make), profile, **settings)


def penalizes_a_weight(case):
    def loss(model, step, rows):
        return loss_of(model, step, rows) + model.blocks[0].up.weight.square().sum()

    optimizer = case.prepare(adamw(case.model))
    take_steps(case.model, optimizer, case.rows, loss)


def test_a_loss_over_fsdp1s_flat_shards_is_named(run):
    assert "uses blocks.0.up.weight outside" in run(penalizes_a_weight, "fsdp1")


def counts_its_own_rows(case):
    case.model.register_buffer("seen", torch.zeros(()))
    case.model.register_forward_pre_hook(
        lambda own, inputs: (own.seen.add_(inputs[0].sum()), None)[1]
    )
    optimizer = case.prepare(adamw(case.model))
    take_steps(case.model, optimizer, case.rows)


@pytest.mark.parametrize("profile", VERSIONS)
def test_buffers_that_drift_apart_are_named(run, profile):
    assert "other values in the buffers seen" in run(counts_its_own_rows, profile)


def trains_a_loose_parameter(case):
    case.prepare()
    factor = torch.nn.Parameter(torch.ones(1, device=case.accelerator.device))
    optimizer = torch.optim.SGD([*case.model.parameters(), factor])
    take_steps(case.model, optimizer, case.rows, lambda *given: factor * loss_of(*given))


@pytest.mark.parametrize("profile", VERSIONS)
def test_a_parameter_that_each_rank_would_train_alone_is_named(run, profile):
    assert "1 parameter of no prepared model" in run(trains_a_loose_parameter, profile)


def normalizes_in_its_forward_pass(case):
    def normalize(head, _):
        head.weight.data.div_(head.weight.data.norm())

    case.model.head.register_forward_pre_hook(normalize)
    optimizer = case.prepare(adamw(case.model))
    take_steps(case.model, optimizer, case.rows)


@pytest.mark.parametrize("backend", ["no", "eager"])
def test_a_change_in_the_forward_pass_that_would_be_lost_is_named(run, backend):
    found = run(normalizes_in_its_forward_pass, "full_shard", dynamo_backend=backend)
    assert "forward pass changes head.weight," in found


LAYER_DROP = """
import sys, torch, launcher, transformers
accelerator = launcher.accelerator()
config = transformers.OPTConfig(
    vocab_size=32, hidden_size=8, ffn_dim=8, num_attention_heads=2, word_embed_proj_dim=8,
    num_hidden_layers=6,
)
model = transformers.OPTForCausalLM(config)
decoder = model.model.decoder
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
torch.manual_seed(accelerator.process_index)
for step in range(5):
    decoder.layerdrop = 0.5 * (step >= int(sys.argv[1]))
    tokens = torch.ones(1, 4, dtype=torch.long)
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
"""


@pytest.mark.ranks
@pytest.mark.parametrize("profile", VERSIONS)
@pytest.mark.parametrize("first_step", [0, pytest.param(2, marks=pytest.mark.full)])
def test_ranks_that_skip_different_units_are_named_as_out_of_step(tmp_path, profile, first_step):
    (script := tmp_path / "opt.py").write_text(LAYER_DROP)
    done = scripting.run("--profile", profile, "--mixed_precision=no", script, first_step)
    assert done.status == 3 and "50% of" in done.output, done.output
    assert "error[out-of-step]" in done.output and "model.decoder.layers." in done.output
