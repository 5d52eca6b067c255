"""These fail when accelerate, torch or transformers moves under us."""

import ast
import inspect
import re
from dataclasses import fields
from pkgutil import resolve_name

import pytest
import torch
from accelerate import FullyShardedDataParallelPlugin
from accelerate.commands.config.config_args import ClusterConfig
from accelerate.commands.launch import launch_command_parser
from processes import ROOT
from torch.distributed.fsdp import _unshard_param_utils

import launcher
from launcher.config.profile import FOREIGN_KEYS
from launcher.config.settings import KEYS_BY_ANY_NAME, SECTION_PREFIXES
from launcher.parallel.plugin import TORCH_STRATEGIES

PYTHONS_OWN = {"_current_frames", "_exit", "_replace"}  # documented, despite the underscore
KNOWN = {*KEYS_BY_ANY_NAME, *FOREIGN_KEYS, *SECTION_PREFIXES}


def test_we_have_every_key_that_accelerate_has():
    flags = {action.dest for action in launch_command_parser()._actions}
    assert {name for name in flags if name.startswith(tuple(SECTION_PREFIXES.values()))} <= KNOWN
    assert {field.name for field in fields(ClusterConfig)} <= KNOWN
    plugin = {
        f"fsdp_{f.name.removeprefix('fsdp_')}" for f in fields(FullyShardedDataParallelPlugin)
    }
    only_in_python = {
        "mixed_precision_policy",
        "param_init_fn",
        "state_dict_config",
        "optim_state_dict_config",
    }
    assert plugin - KNOWN == {f"fsdp_{name}" for name in only_in_python}


def test_strategies_have_torchs_order():
    assert all(ours == theirs.name.lstrip("_") for ours, theirs in TORCH_STRATEGIES.items())


def test_the_places_that_we_patch_are_still_used():
    assert "handle.to_cpu()" in inspect.getsource(_unshard_param_utils)


@pytest.mark.parametrize(
    ("place", "uses"),
    [
        ("torch.distributed.checkpoint.state_dict:_init_optim_state", ["optim.step("]),
        ("accelerate:Accelerator.prepare", ["self._prepare_fsdp2(*args)", "self._models"]),
        ("transformers:Trainer._inner_training_loop", ["self._run_epoch("]),
        ("transformers:Trainer._maybe_log_save_evaluate", ["self._save_checkpoint(", ".on_save("]),
        ("transformers:Trainer._save_checkpoint", [" rotate_checkpoints("]),
        ("transformers:Trainer._prepare_for_training", ["self._load_from_checkpoint("]),
        ("transformers:Trainer._load_best_model", [" load_fsdp_model("]),
        ("transformers:Trainer._load_optimizer_and_scheduler", [" load_fsdp_optimizer("]),
        (
            "transformers:Trainer._save_optimizer_and_scheduler",
            [" save_fsdp_model(", " save_fsdp_optimizer("],
        ),
        ("trl:DPOTrainer.__init__", [" prepare_fsdp(self.ref_model, self.accelerator)"]),
    ],
)
def test_scripts_still_pass_the_places_that_we_patch(place, uses):
    source = inspect.getsource(resolve_name(place))
    assert [each for each in uses if each not in source] == []


def test_the_plugin_leaves_nothing_to_the_environment(monkeypatch):
    settings = launcher.resolve(
        "fsdp1", fsdp_sharding_strategy="shard_grad_op", mixed_precision="fp16"
    )
    clean = launcher.fsdp_plugin(settings)
    for name in (
        "OFFLOAD_PARAMS",
        "ACTIVATION_CHECKPOINTING",
        "IGNORED_MODULES",
        "TRANSFORMER_CLS_TO_WRAP",
    ):
        monkeypatch.setenv(f"FSDP_{name}", "true")
    assert launcher.fsdp_plugin(settings) == clean
    assert clean.sharding_strategy.name == clean.reshard_after_forward.name == "SHARD_GRAD_OP"
    assert clean.mixed_precision_policy.param_dtype is torch.float16


@pytest.mark.parametrize("name", ["recompute", "prefetch", "hybrid_shard"])
def test_a_bare_plugin_refuses_what_accelerate_would_lose(name):
    with pytest.raises(launcher.LauncherError, match=r"launcher\.accelerator"):
        launcher.fsdp_plugin(launcher.resolve(name))


# Each module that may use another package's private names, with what it takes and why.
TOUCHES_UPSTREAM = {
    "parallel/accelerator.py": "accelerate's shared state, since it drops FSDP on CPU ranks; its step of `prepare` for FSDP2, which we override; its mark on prepared models",
    "parallel/plugin.py": "Sets fields after the constructors, which refuse them on CPUs, or replicas beside tensor ranks",
    "parallel/units.py": "A model's declared blocks and the weights that it keeps in fp32, and the names of torch's wrappers",
    "parallel/fsdp1.py": "FSDP1's handles and flat parameters, to mend its faults",
    "parallel/fsdp2.py": "FSDP2's parameter groups and its root's state, for unused parameters, fp32 weights and calls of a model's parts",
    "parallel/observe.py": "Reads the state of FSDP, torch.compile, autocast and torch's context parallelism",
    "parallel/context_parallel.py": "torch's differentiable all-to-all, and a config's attention implementation",
    "distributed/torch_internals.py": "Checkpoint wrappers, dispatch modes, FSDP2's partial sums and all-gather dtype, timeouts, the allocator's options, the ranks' store and the flight recorder",
    "checkpoint/stateful.py": "Takes FSDP1's shards without its clone on the device, and rebuilds a DTensor from its spec",
    "model/stored.py": "Building from a config, and its attention implementation",
    "model/state_dict_adapter.py": "transformers' weight conversions, to read shards directly and write the source's names",
    "model/load.py": "The tensors that a class may lack or keeps in fp32",
    "model/export.py": "Tensors' version counters, to see which an adapter's file has filled",
    "train/low_precision_adamw.py": "torchao's step and 8-bit tensors without its optimizers, whose state suits one world size",
    "data/sources.py": "A dataset's fingerprint",
    "planning/tracing.py": "Fake tensors, the fake process group and the memory tracker",
    "scripts/save_state.py": "What an `Accelerator` has prepared or registered, and its hooks for saving and loading",
    "scripts/trainer_hooks.py": "Trainer's making of its accelerator, and its loading of a checkpoint",
    "scripts/trainer_callbacks.py": "Trainer's save and its pruning, since no callback comes before either; its epoch, which would take a step past the last; its optimizer's load, its place in a stream, and an evaluation that a stop cuts short",
}


def _private_names(tree):
    """Those that a module imports or reads, and that it does not define."""
    nodes = list(ast.walk(tree))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {
        n.attr
        for n in nodes
        if isinstance(n, ast.Attribute) and getattr(n.value, "id", "") == "self"
    }
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            used |= {*node.module.split("."), *(alias.name for alias in node.names)}
    return {name for name in used - own - PYTHONS_OWN if re.match("_[^_]", name)}


def test_the_architecture_page_maps_every_package():
    page, package = (ROOT / "docs/architecture.md").read_text(), ROOT / "launcher"
    assert [
        p.name for p in package.glob("[a-z]*") if p.suffix != ".typed" and f"`{p.name}" not in page
    ] == []


def test_few_modules_use_private_names_and_each_says_why():
    listed, package = set(TOUCHES_UPSTREAM), ROOT / "launcher"
    modules = {path.relative_to(package).as_posix(): path for path in package.rglob("*.py")}
    touching = {
        name for name, path in modules.items() if _private_names(ast.parse(path.read_text()))
    }
    assert touching <= listed <= modules.keys() and len(listed) <= 20
