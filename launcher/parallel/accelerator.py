"""An `Accelerator` that shards models as the settings say, and then verifies them.

It reaches into accelerate's shared state and overrides one private step of `prepare`.
`tests/parallel/test_upstream.py` fails when those move.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import TorchDynamoPlugin
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from launcher import terminal
from launcher.config.settings import EXPERT_SIZE, WRAP_POLICY
from launcher.diagnostics import LauncherError, Source
from launcher.distributed.device import Placement, avoid_rounding
from launcher.distributed.lockstep import lockstep
from launcher.distributed.utils import init_distributed
from launcher.parallel.claims import CLAIMS, Claim
from launcher.parallel.dims import ParallelDims
from launcher.parallel.first_step import Originals, StepCheck
from launcher.parallel.observe import watch_first_pass
from launcher.parallel.parallelize import ModelOptions, parallelize
from launcher.parallel.plugin import build_dynamo_plugin, build_plugin, export_variables
from launcher.parallel.units import plain_name, trained_names
from launcher.parallel.verify import Verdict, banner, verify

_A_SCRIPTS = ModelOptions(is_a_scripts=True)


class ShardingAccelerator(Accelerator):
    """An `Accelerator` whose `prepare` hands each model to `parallelize`.

    `plugin_objects` are plugin fields that only Python can express, such as a callable policy.
    Other keyword arguments are `Accelerator`'s.
    """

    def __init__(
        self, placement: Placement, plugin_objects: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self.placement, self.settings = placement, placement.settings
        self.verdicts: list[Verdict] = []
        self.second_verdicts: list[Verdict] = []
        self.trained: dict[str, str] = {}  # the last model's trained names, and each one's first
        self.saved_names: list[str] = []  # those of its state dict
        self._checks: list[StepCheck] = []
        settings = self.settings
        init_distributed(settings, placement.device)
        export_variables(placement)
        if placement.device == "cuda" and settings.fsdp_offload_params:
            avoid_rounding(settings)
        # accelerate keeps one state per process, and would ignore a second plugin.
        AcceleratorState._reset_state(reset_partial_state=True)
        plugin = build_plugin(placement) if settings.use_fsdp else None
        if plugin:
            self._own_policy = plugin.auto_wrap_policy
            vars(plugin).update(plugin_objects or {})
        super().__init__(
            cpu=placement.device == "cpu",
            mixed_precision=settings.mixed_precision,
            fsdp_plugin=plugin,
            dynamo_plugin=TorchDynamoPlugin(backend="no"),
            **kwargs,
        )
        # Only now: for a compiled model, accelerate's constructor would turn TF32 on.
        self.state.dynamo_plugin = build_dynamo_plugin(settings)
        if self.device.index not in (None, self.local_process_index):
            # accelerate takes a rank's local number for its GPU's. Bound by SLURM, all see GPU 0.
            PartialState().wait_for_everyone = partial(dist.barrier, device_ids=[self.device.index])
        if plugin:
            self._switch_to_fsdp(plugin)
        self.dims = ParallelDims(settings, self.device)
        if self.is_fsdp2:
            self.state.parallelism_config = self.dims.parallelism_config
            self.state.device_mesh = self.parallelism_config.device_mesh = self.dims.world_mesh
        self._set_up_loss_scaling()

    def _switch_to_fsdp(self, plugin: Any) -> None:
        """Puts back the plugin, which accelerate drops on CPU ranks. On GPUs nothing changes."""
        self.state.fsdp_plugin = plugin
        for state in (self.state, PartialState()):  # or the type reverts in mid-run
            state.distributed_type = DistributedType.FSDP
            if state.device.type == "cpu":
                state.device = torch.device("cpu")

    def _set_up_loss_scaling(self) -> None:
        settings = self.settings
        if settings.mixed_precision == "fp16" and self.device.type == "cpu":
            options = self.scaler_handler.to_kwargs() if self.scaler_handler else {}
            scaler_class = ShardedGradScaler if settings.is_fsdp1 else torch.amp.GradScaler
            self.scaler, self.native_amp = scaler_class("cpu", **options), True
        if self.scaler and settings.use_fsdp and settings.fsdp_offload_params:
            # A scaler lives where its first loss does. From a GPU it would send its factor and its
            # overflow flag to the offloaded gradients, and not wait for them to arrive.
            self.scaler.scale(torch.ones(()))

    @property
    def prepared_models(self) -> list[nn.Module]:
        return self._models

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        has_a_model = any(isinstance(each, nn.Module) and _is_new(each) for each in args)
        is_flat = self.settings.is_fsdp1 and not self.settings.fsdp_use_orig_params
        if is_flat and has_a_model and _parameter_groups(args):
            message = "fsdp_use_orig_params: false replaces the parameters of this optimizer"
            hint = "prepare the model before you make the optimizer, or set it to true"
            origin = self.settings.origin("fsdp_use_orig_params")
            raise LauncherError.of("cannot-work", message, origin, hint=hint)
        optimizers = [each for each in args if isinstance(each, torch.optim.Optimizer)]
        for check, optimizer in product(self._checks, optimizers):
            check.follow(optimizer)  # before a loss scaler looks for its gradients
        is_alone = optimizers and not any(isinstance(each, nn.Module) for each in args)
        if is_alone and self.is_fsdp2 and self._models:
            # accelerate refuses an optimizer that comes without a model.
            _, *prepared = super().prepare(self._models[-1], *args)
            return tuple(prepared) if len(prepared) > 1 else prepared[0]
        prepared = super().prepare(*args, device_placement=device_placement)
        if has_a_model:
            self._checks[-1].made_before_sharding.update(optimizers)
        return prepared

    def free_memory(self, *objects: Any) -> Any:
        self._checks = []  # each model's hooks keep its own
        return super().free_memory(*objects)

    def _prepare_fsdp2(self, *args: Any) -> list[Any]:
        """Replaces the step of `prepare` in which accelerate would shard a model for FSDP2."""
        for model in (each for each in args if isinstance(each, nn.Module)):  # one at most
            if _is_new(model):
                with _following_the_parameters(model, _parameter_groups(args)):
                    self.parallelize(model, _A_SCRIPTS)
            if model not in self._models:
                self._models.append(model)
        others = (each for each in args if not isinstance(each, nn.Module))
        prepared = iter(super()._prepare_fsdp2(*others))
        return [each if isinstance(each, nn.Module) else next(prepared) for each in args]

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        if evaluation_mode or self.is_fsdp2 or not _is_new(model):
            return super().prepare_model(model, device_placement, evaluation_mode)
        return self.parallelize(model, _A_SCRIPTS, device_placement=device_placement)

    def prepare_second_model(self, model: nn.Module) -> nn.Module:
        """Prepares a reference, reward or teacher model, which is frozen and is never saved."""
        if _is_new(model):
            model = self.parallelize(model.requires_grad_(False), _A_SCRIPTS, is_second=True)
            self._models.remove(model)
        return model.eval()

    def parallelize(
        self,
        model: nn.Module,
        options: ModelOptions,
        claims: Sequence[Claim] = (),
        *,
        device_placement: bool | None = None,
        is_second: bool = False,
    ) -> nn.Module:
        """Parallelizes and verifies a model. Each of `claims` replaces the usual of its aspect."""
        if options.is_a_scripts and self.dims.ep_size > 1:
            message = f"{EXPERT_SIZE} is for `launcher train` and `pretrain`, and not for scripts"
            origin, hint = self.settings.origin(EXPERT_SIZE), f"pass --{EXPERT_SIZE} 1"
            raise LauncherError.of("cannot-work", message, origin, hint=hint)
        originals = Originals.of(model)
        with warnings.catch_warnings():
            # They concern how we must call torch, which no user can change.
            warnings.filterwarnings("ignore", "Slicing a flattened dim|The `NO_SHARD` sharding")
            if not _is_sharded(model):  # one that a script has sharded itself is only verified
                if not is_second:
                    self.trained = trained_names(model)
                    self.saved_names = list(map(plain_name, model.state_dict()))
                plugin = self.state.fsdp_plugin if self.settings.use_fsdp else None
                model = parallelize(model, plugin, self.dims, options)
            if self.is_fsdp2:
                self._models.append(model)
                model._is_accelerate_prepared = True  # type: ignore[assignment]
            else:
                model = self._add_autocast_and_ddp(model, device_placement)
        self._verify(model, claims, options.remarks, is_second=is_second)
        lockstep().timeout = self.settings.hang_timeout
        self._checks.append(StepCheck(model, self.settings, originals, options.is_a_scripts))
        self._checks[-1].start()
        return model

    def _add_autocast_and_ddp(self, model: nn.Module, device_placement: bool | None) -> nn.Module:
        """Lets accelerate finish a model of FSDP1 or DDP: on our GPU, and not compiled again."""
        index = self.local_process_index if self.device.index is None else self.device.index
        with (
            patch.object(self.state, "local_process_index", index),
            patch.object(self.state, "dynamo_plugin", TorchDynamoPlugin(backend="no")),
        ):
            return super().prepare_model(model, device_placement)

    @contextmanager
    def no_sync(self, model: Any) -> Iterator[None]:
        """Also acts in one process, where offload would else keep the last micro-batch alone."""
        is_fsdp1 = isinstance(model, FullyShardedDataParallel)
        with model.no_sync() if is_fsdp1 else super().no_sync(model):
            yield

    def _verify(
        self, model: nn.Module, own_claims: Sequence[Claim], remarks: list[str], *, is_second: bool
    ) -> None:
        claims = list({claim.aspect: claim for claim in (*CLAIMS, *own_claims)}.values())
        if self._has_a_policy_of_the_scripts():
            claims = [claim for claim in claims if WRAP_POLICY not in claim.keys]
        verdicts = self.second_verdicts if is_second else self.verdicts
        index = len(verdicts)

        def judge() -> None:
            verdict = verify(model, self.settings, claims)
            verdict = replace(verdict, remarks=(*verdict.remarks, *remarks))
            verdicts[index : index + 1] = [verdict]
            if self.is_main_process:
                terminal.report(verdict.differences)
                terminal.err.print(banner(self.placement, verdict, is_second=is_second))

        judge()
        if verdicts[index].pending:
            watch_first_pass(model, then=judge)

    def _has_a_policy_of_the_scripts(self) -> bool:
        if not self.settings.use_fsdp:
            return False
        is_typed = self.settings.origin(WRAP_POLICY).source is Source.COMMAND_LINE
        return self.state.fsdp_plugin.auto_wrap_policy is not self._own_policy and not is_typed


@contextmanager
def keeping_accelerates_state() -> Iterator[None]:
    """Brings back an earlier accelerator's state, which making `TrainingArguments` wipes."""
    saved = {state: dict(state._shared_state) for state in (AcceleratorState, PartialState)}
    yield
    for state, values in saved.items():
        state._shared_state.update(values)


def accelerate_has_started() -> bool:
    return bool(PartialState._shared_state)


@contextmanager
def _following_the_parameters(model: nn.Module, groups: list[dict[str, Any]]) -> Iterator[None]:
    """Points an optimizer's groups at the parameters that FSDP2 puts in the place of theirs.

    In between they hold names, since the old parameters would keep the whole model in memory.
    """
    names = {id(parameter): plain_name(name) for name, parameter in model.named_parameters()}
    if any(id(each) not in names for group in groups for each in group["params"]):
        message = "this optimizer holds a parameter that is not the model's, or is so no longer"
        hint = "make the optimizer from model.parameters(), just before you prepare both"
        raise LauncherError.of("cannot-work", message, hint=hint)
    for group in groups:
        group["params"][:] = [names[id(each)] for each in group["params"]]
    yield
    parameters = {plain_name(name): parameter for name, parameter in model.named_parameters()}
    for group in groups:
        group["params"][:] = [parameters[name] for name in group["params"]]


def _parameter_groups(args: Sequence[Any]) -> list[dict[str, Any]]:
    optimizers = (each for each in args if isinstance(each, torch.optim.Optimizer))
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def _is_new(model: nn.Module) -> bool:
    return not getattr(model, "_is_accelerate_prepared", False)


def _is_sharded(model: nn.Module) -> bool:
    return isinstance(getattr(model, "_orig_mod", model), FSDPModule | FullyShardedDataParallel)
