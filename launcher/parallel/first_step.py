"""Verifying the training itself, just before an optimizer's first step.

The optimizer must hold the live parameters, and treat each as it would the unsharded one. The loss
must reach each of them, or it is named. What can be mended is mended, and the rest ends the run.
"""

import copy
import math
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from launcher import terminal
from launcher.config.settings import Settings, Strategy
from launcher.diagnostics import Diagnostic, error, warning
from launcher.distributed.lockstep import lockstep, scripts_line
from launcher.distributed.torch_internals import is_an_empty_step
from launcher.distributed.utils import is_rank0
from launcher.parallel import fsdp1, fsdp2
from launcher.parallel.parallelize import free_gathered_weights
from launcher.parallel.units import is_unit, plain_name
from launcher.parallel.verify import enforce
from launcher.terminal import counted

_MOST_NAMED = 4
_TOLERANCE = 0.05  # of the update. Muon works in bf16, and is off by a few percent when sharded.
_MAKE_IT_EARLIER = "make the optimizer before `prepare`, and pass it there with the model"

# A model's hooks keep its check alive, and nothing else does.
_checks: WeakValueDictionary[int, "StepCheck"] = WeakValueDictionary()
_hooks: list[Any] = []


@dataclass
class Originals:
    """What a model's parameters were before sharding replaced or flattened them."""

    dimensions: dict[str, int]  # of each trained parameter
    saved_names: set[str]  # those of the state dict
    key: str  # of the attribute by which a parameter that is replaced keeps its name

    @classmethod
    def of(cls, model: nn.Module) -> "Originals":
        dimensions, key = {}, f"name_in_model_{uuid.uuid4().hex}"
        for name, parameter in model.named_parameters():
            vars(parameter)[key] = plain_name(name)
            if parameter.requires_grad:
                dimensions[plain_name(name)] = parameter.ndim
        return cls(dimensions, set(map(plain_name, model.state_dict())), key)


@dataclass(eq=False)
class StepCheck:
    """Watches every optimizer that steps on one prepared model's parameters."""

    model: nn.Module
    settings: Settings
    originals: Originals
    is_a_scripts: bool  # the built-in trainer's optimizers are tested, and its steps are lean
    made_before_sharding: WeakSet[Optimizer] = field(default_factory=WeakSet)
    _has_trained: bool = False
    _awaits_a_step: bool = False  # whether a training pass has run since the last one
    _changed_in_forward: set[nn.Parameter] = field(default_factory=set)
    held: WeakKeyDictionary[Optimizer, dict[str, Any]] = field(default_factory=WeakKeyDictionary)
    _checked: WeakSet[Optimizer] = field(default_factory=WeakSet)
    _reach: fsdp1.Reach | None = None
    _left_out: list[nn.Parameter] = field(default_factory=list)  # of FSDP1's latest step

    def start(self) -> None:
        if self.settings.is_fsdp1:
            self._reach = fsdp1.Reach(self.model)
        for name, module in self.model.named_modules():
            if module is self.model or is_unit(module):
                note = partial(self._note_a_pass, plain_name(name) or type(module).__name__)
                module.register_forward_pre_hook(note, prepend=True)
        if self.is_a_scripts and self.settings.use_fsdp:
            self._free_weights_after_evaluations()
            self._changed_in_forward = fsdp2.watch_for_writes(self.model)
        _checks[id(self)] = self
        if not _hooks:
            _hooks.append(register_optimizer_step_pre_hook(_before_any_step))
            _hooks.append(register_optimizer_step_post_hook(_after_any_step))

    def _free_weights_after_evaluations(self) -> None:
        """Keeps a script from reading or writing the gathered copies that an evaluation leaves."""
        is_generating = False  # when they serve token after token

        @torch.compiler.disable
        def after_a_pass(*_: Any) -> None:
            if not (torch.is_grad_enabled() or self._awaits_a_step or is_generating):
                free_gathered_weights(self.model)

        def generate(own: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_generating
            is_generating = True
            try:
                return own(*args, **kwargs)
            finally:
                is_generating = False

        self.model.register_forward_hook(after_a_pass)
        if self.settings.is_fsdp2 and callable(own := getattr(self.model, "generate", None)):
            vars(self.model)["generate"] = wraps(own)(partial(generate, own))

    def follow(self, optimizer: Optimizer) -> dict[str, nn.Parameter]:
        """Points the optimizer at the live parameters, and returns those that it holds by name.

        It may hold those from before the sharding, or the copies that an evaluation left gathered.
        """
        fsdp2.reshard(self.model)
        live = {plain_name(name): each for name, each in self.model.named_parameters()}
        names = {each: name for name, each in live.items()}
        gathered, held = fsdp2.sharded_parameters(self.model), {}
        for group in optimizer.param_groups:
            for index, old in enumerate(group["params"]):
                name = names.get(gathered.get(old, old), vars(old).get(self.originals.key))
                if name is None:
                    continue
                if name in live and not optimizer.state.get(old):
                    group["params"][index] = live[name]
                held[name] = group["params"][index]
        return held

    @torch.compiler.disable
    def _note_a_pass(self, name: str, unit: nn.Module, _: Any) -> None:
        if torch.is_grad_enabled():
            self._has_trained = self._awaits_a_step = True
        if self.settings.use_fsdp and (torch.is_grad_enabled() or self._gathers(unit)):
            lockstep().record(name, f"runs {name}")

    def _gathers(self, unit: nn.Module) -> bool:
        """Whether an evaluation of the unit needs all ranks. If not, one may run it alone."""
        strategy = self.settings.effective_strategy
        is_sharded_now = isinstance(next(unit.parameters(), None), DTensor)
        return strategy is Strategy.FULL_SHARD or (
            strategy is Strategy.SHARD_GRAD_OP and is_sharded_now
        )

    def before_step(self, optimizer: Optimizer, has_a_closure: bool) -> None:
        if optimizer not in self._checked:
            self.held[optimizer] = self.follow(optimizer)
        if not (held := self.held[optimizer]):
            return
        # An evaluation since the backward pass has left gathered copies, which would go stale.
        free_gathered_weights(self.model)
        self._awaits_a_step = False
        if not self._has_trained:
            return
        is_first = optimizer not in self._checked
        if not (is_first or self.settings.use_fsdp):
            return
        self._checked.add(optimizer)
        found = [*self._faults(optimizer, held), *self._drift(optimizer)] if is_first else []
        own = set() if has_a_closure else self._unreached(held)
        reports = lockstep().meet("step", "steps", (own, found) if own or found else None)
        unreached = set.intersection(*(report[0] if report else set() for report in reports))
        for name in unreached & held.keys():  # as in one process, where it would have none
            held[name].grad = None
            if self.settings.is_fsdp1:
                self._left_out.append(held[name])
        if is_first:
            anyones: list[Diagnostic] = next(
                (report[1] for report in reports if report and report[1]), []
            )
            warnings = [*enforce(self.settings, *anyones), *_name_the_unreached(unreached)]
            terminal.report(warnings if is_rank0() else ())
        if not (self.is_a_scripts or any(reports)):
            self._stop()

    def after_step(self, optimizer: Optimizer) -> None:
        while self._left_out:
            fsdp1.start_optimizer_state(optimizer, self._left_out.pop())

    def _stop(self) -> None:
        del _checks[id(self)]
        if self._reach:
            self._reach.stop()

    def _unreached(self, held: dict[str, nn.Parameter]) -> set[str]:
        if self._reach:
            names = held if self.settings.fsdp_use_orig_params else self.originals.dimensions
            return self._reach.take_unreached(names) & self.originals.dimensions.keys()
        trained = {name: each for name, each in held.items() if each.requires_grad}
        return {name for name, each in trained.items() if fsdp2.is_unreached(each)}

    def _faults(self, optimizer: Optimizer, held: dict[str, Any]) -> Iterator[Diagnostic]:
        who = f"the {type(optimizer).__name__} that steps here{scripts_line()}"
        live = set(self.model.parameters())
        if stale := [name for name, each in held.items() if each not in live]:
            message = f"{who} holds {_listed(stale)} from before the sharding, which never train"
            hint = "make the optimizer from model.parameters(), right after `prepare`"
            yield error("wrong-update", message, hint=hint)
        elif self._reach and (names := sorted(self._reach.used_as_shards)):
            message = f"the loss uses {_listed(names)} outside FSDP1's units, as flat shards"
            hint = "read them inside the model's forward pass, under --fsdp_version 2"
            yield error("wrong-update", message, hint=hint)
        elif names := [name for name, each in held.items() if each in self._changed_in_forward]:
            message = f"the forward pass changes {_listed(names)}, and FSDP drops such changes"
            yield error("wrong-update", message, hint="change them after the optimizer's step")
        elif self.is_a_scripts and self.settings.use_fsdp:
            if cause := _differs_on_shards(optimizer, next(iter(held.values()))):
                hint = "use an optimizer that treats each element by itself, such as AdamW"
                yield error("wrong-update", f"{who} {cause}", hint=hint)
            elif self.settings.is_fsdp1 and self._has_lost_a_group(optimizer, held):
                message = f"{who} has an empty parameter group, since FSDP1 flattens parameters"
                hint = f"{_MAKE_IT_EARLIER}, under fsdp_use_orig_params: true; or use FSDP2"
                yield error("wrong-update", message, hint=hint)

    def _drift(self, optimizer: Optimizer) -> Iterator[Diagnostic]:
        """Finds what differs between the ranks, of all that FSDP does not keep the same."""
        if not (self.is_a_scripts and self.settings.use_fsdp):
            return
        buffers = {plain_name(name): each for name, each in self.model.named_buffers()}
        saved = {name: each for name, each in buffers.items() if name in self.originals.saved_names}
        if names := _differing(saved):
            message = f"the ranks have other values in the buffers {_listed(names)}"
            hint = "all-reduce what the model writes to them; --verify warn keeps each rank's own"
            yield error("wrong-update", message, hint=hint)
        prepared = {each for check in _checks.values() for each in check.model.parameters()}
        held = (each for group in optimizer.param_groups for each in group["params"])
        loose = [each for each in held if each not in prepared and each.grad is not None]
        gradients = {f"{index}": each.grad for index, each in enumerate(loose)}
        if count := len(_differing(gradients)):
            message = f"the optimizer holds {counted(count, 'parameter')} of no prepared model"
            hint = "each rank would train its own copy; make them part of the model"
            yield error("wrong-update", message, hint=hint)

    def _has_lost_a_group(self, optimizer: Optimizer, held: dict[str, Any]) -> bool:
        """Whether the script has grouped parameters by shapes or names that FSDP1 had changed."""
        groups, dimensions = optimizer.param_groups, self.originals.dimensions
        matrices = {each for name, each in held.items() if dimensions.get(name, 2) > 1}
        usual = next((group for group in groups if matrices & set(group["params"])), None)
        if usual is None or optimizer in self.made_before_sharding:
            return False
        is_nameless = not self.settings.fsdp_use_orig_params and 1 in dimensions.values()
        for empty in (group for group in groups if not group["params"]):
            differing = {key for key in usual.keys() - {"params"} if empty.get(key) != usual[key]}
            # A model may simply have no bias or norm to spare.
            spares = differing == {"weight_decay"} and empty["weight_decay"] < usual["weight_decay"]
            if differing and (is_nameless or not spares):
                return True
        return False


def holds_flat_optimizer_state(tensors: Iterable[Any]) -> bool:
    """Whether any is this rank's shard of an optimizer's state under FSDP1, which looks whole."""
    flat = (each for each in _checks.values() if each.settings.is_fsdp1)
    states = (
        optimizer.state.get(parameter, {})
        for check in flat
        if check.settings.mesh.shards > 1
        for optimizer, held in check.held.items()
        for parameter in held.values()
    )
    shards = {id(each) for state in states for each in state.values() if getattr(each, "ndim", 0)}
    return not shards.isdisjoint(map(id, tensors))


def is_a_real_step(optimizer: Optimizer) -> bool:
    """Whether the step under way trains, and is not our trial or torch's way to make its state."""
    return not (vars(optimizer).get("is_a_trial") or is_an_empty_step())


def _before_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if is_a_real_step(optimizer):
        has_a_closure = any(map(callable, [*args[1:], *kwargs.values()]))
        for check in list(_checks.values()):
            check.before_step(optimizer, has_a_closure)


def _after_any_step(optimizer: Optimizer, *_: Any) -> None:
    for check in list(_checks.values()):
        check.after_step(optimizer)


def _differing(tensors: dict[str, torch.Tensor]) -> list[str]:
    """Names the whole tensors whose sum is not that on rank 0. Call it on every rank."""
    whole = {name: each for name, each in tensors.items() if not isinstance(each, DTensor)}
    own = {name: each.sum().real.double().nan_to_num().item() for name, each in whole.items()}
    first = lockstep().meet("sums", "steps", own)[0]
    return [name for name in own if not math.isclose(own[name], first.get(name, 0), rel_tol=1e-4)]


def _name_the_unreached(names: set[str]) -> Iterator[Diagnostic]:
    if names:
        message = f"the first step's loss does not depend on {_listed(sorted(names))}"
        hint = "they train only in steps that use them; freeze them if none is meant to"
        yield warning("not-reached", message, hint=hint)


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    rest = f" and {counted(more, 'more parameter')}" if more > 0 else ""
    return ", ".join(names[:_MOST_NAMED]) + rest


def _differs_on_shards(optimizer: Optimizer, like: torch.Tensor) -> str | None:
    """Tries a copy of the optimizer on a small matrix, whole and in shards. Returns any fault."""
    generator = torch.Generator().manual_seed(0)
    scales = torch.logspace(-1, 1, 16)[:, None]  # so that no shard is like the whole
    values = (torch.randn(4, 16, 8, generator=generator) * scales).to(like.device)
    trial = partial(_trial_update, optimizer)
    try:
        expected = trial(values)
    except Exception:  # it needs more than a gradient, so nothing can be told
        return None
    try:
        if isinstance(like, DTensor):
            mesh, placements = like.device_mesh, like.placements
            shards = (distribute_tensor(v, mesh, placements, src_data_rank=None) for v in values)
            update = trial(list(shards)).full_tensor()
        else:
            update = torch.cat([trial(half) for half in values.flatten(1).chunk(2, dim=1)])
    except Exception as raised:
        return f"fails on sharded parameters: {str(raised).splitlines()[0][:200]}"
    wrong = (update.flatten().cpu() - expected.flatten().cpu()).norm() / expected.norm().cpu()
    if wrong > _TOLERANCE:
        return f"depends on a parameter's shape: on shards, a trial update is {wrong:.0%} off"
    return None


def _trial_update(optimizer: Optimizer, values: Any) -> Any:
    """Returns how far a copy of the optimizer moves the first value, by the others as gradients."""
    start, *gradients = values
    parameter = nn.Parameter(start.clone())
    group = next(each for each in optimizer.param_groups if each["params"])
    group = copy.deepcopy(group | {"params": None}) | {"params": [parameter]}
    if isinstance(group.get("lr"), float):  # a warm-up starts at 0
        group["lr"] = 0.1
    left_out = ("state", "param_groups", "step", "grad_scale", "found_inf")
    attributes = {name: each for name, each in vars(optimizer).items() if name not in left_out}
    twin = object.__new__(type(optimizer))
    vars(twin).update({name: _plain_copy(each) for name, each in attributes.items()})
    vars(twin).update(state=defaultdict(dict), param_groups=[group], is_a_trial=True)
    with torch.compiler.set_stance("force_eager"), torch.random.fork_rng([]):
        for gradient in gradients:
            parameter.grad = gradient.clone()
            twin.step()
    return parameter.detach() - start


def _plain_copy(value: Any) -> Any:
    """Copies an optimizer's attribute without its hooks, or what could reach the real training."""
    if isinstance(value, dict):
        return {key: _plain_copy(each) for key, each in value.items() if not callable(each)}
    if isinstance(value, list | tuple):
        return [_plain_copy(each) for each in value]
    if isinstance(value, nn.Parameter | nn.Module | Optimizer):
        return None
    return value.clone() if torch.is_tensor(value) else value
