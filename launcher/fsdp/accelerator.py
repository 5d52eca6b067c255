"""An `Accelerator` that prepares models as the settings say, and then checks that it did."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from accelerate import Accelerator
from accelerate.utils import TorchDynamoPlugin
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from launcher import terminal
from launcher.config.settings import WRAP_POLICY
from launcher.diagnostics import LauncherError, Source
from launcher.fsdp import accelerate_internals, fsdp1, fsdp2, pinned_memory, weights
from launcher.fsdp.banner import banner
from launcher.fsdp.claims import CLAIMS
from launcher.fsdp.context_parallel import watch_first_pass
from launcher.fsdp.mesh import device_mesh
from launcher.fsdp.placement import Placement
from launcher.fsdp.plugin import (
    build_dynamo_plugin,
    build_parallelism,
    build_plugin,
    export_variables,
)
from launcher.fsdp.ranks import join_ranks
from launcher.fsdp.readying import Making, Readied, ready_for_sharding
from launcher.fsdp.units import plain_name, trained_names
from launcher.fsdp.verify import Verdict, verify


class ShardingAccelerator(Accelerator):
    """`plugin_objects` are plugin fields that only Python can express, such as a callable policy.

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
        self._is_second = False
        self._making = Making()
        join_ranks(self.settings, placement.device)
        export_variables(placement)
        if placement.device == "cuda" and self.settings.fsdp_offload_params:
            pinned_memory.avoid_rounding(self.settings)
        accelerate_internals.forget_earlier_accelerators()
        plugin = build_plugin(placement) if self.settings.use_fsdp else None
        if plugin:
            self._own_policy = plugin.auto_wrap_policy
            vars(plugin).update(plugin_objects or {})
        super().__init__(
            cpu=placement.device == "cpu",
            mixed_precision=self.settings.mixed_precision,
            fsdp_plugin=plugin,
            dynamo_plugin=TorchDynamoPlugin(backend="no"),
            **kwargs,
        )
        # Only now: for a compiled model, accelerate's constructor would turn TF32 on.
        self.state.dynamo_plugin = build_dynamo_plugin(self.settings)
        accelerate_internals.wait_on_the_own_device(self)
        if plugin:
            accelerate_internals.switch_to_fsdp(self, plugin)
            parallelism = build_parallelism(self.settings)
            self._mesh = device_mesh(self.settings, parallelism, placement.device)
        if self.is_fsdp2:
            self.state.parallelism_config = parallelism
            self.state.device_mesh = parallelism.device_mesh = self._mesh
        if self.settings.mixed_precision == "fp16" and placement.device == "cpu":
            self._scale_losses_on_cpu()
        if self.scaler and self.settings.use_fsdp and self.settings.fsdp_offload_params:
            # A scaler lives where its first loss does. From a GPU it would send its factor and its
            # overflow flag to the offloaded gradients, and not wait for them to arrive.
            self.scaler.scale(torch.ones(()))

    def _scale_losses_on_cpu(self) -> None:
        options = self.scaler_handler.to_kwargs() if self.scaler_handler else {}
        self.scaler = (ShardedGradScaler if self.settings.is_fsdp1 else torch.amp.GradScaler)(
            "cpu", **options
        )
        self.native_amp = True

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        models = [each for each in args if isinstance(each, nn.Module) and self._is_new(each)]
        self._refuse_optimizer_of_flat_parameters(models, args)
        if not (models and self.is_fsdp2):  # every other model passes through `prepare_model`
            return super().prepare(*args, device_placement=device_placement)
        with (
            self._sharding(models[0]) as chosen,
            accelerate_internals.keeping_the_ties(models[0]),
            accelerate_internals.adding_nothing(self, splits=not self._making.splits_itself),
        ):
            prepared = super().prepare(*args, device_placement=device_placement)
        if read_rows := self._making.read_rows:
            offload = self.settings.fsdp_offload_params
            weights.read_own_shards(models[0], read_rows, keep_on_cpu=offload)
        depths = (
            self.settings.fsdp_forward_prefetch_depth,
            self.settings.fsdp_backward_prefetch_depth,
        )
        fsdp2.set_prefetch(models[0], chosen, *depths)
        self._verify(models[0])
        return prepared

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        if evaluation_mode or self.is_fsdp2 or not self._is_new(model):
            return super().prepare_model(model, device_placement, evaluation_mode)
        with self._sharding(model) as chosen:
            if self.settings.use_fsdp and not isinstance(model, FullyShardedDataParallel):
                plugin = self.state.fsdp_plugin
                ignored = plugin.ignored_modules or []
                model = fsdp1.wrap_with_fsdp1(
                    model, plugin, chosen, ignored, self._mesh, self.device, self._making.read_rows
                )
            with accelerate_internals.numbered_by_device(self):
                model = super().prepare_model(model, device_placement)
        self._verify(model)
        return model

    def prepare_built_model(self, model: nn.Module, making: Making) -> nn.Module:
        with patch.object(self, "_making", making):
            return self.prepare(model)

    def prepare_second_model(self, model: nn.Module) -> nn.Module:
        """A reference, a reward model or a teacher: frozen, and no part of what is saved."""
        with (
            patch.object(self, "_models", []),
            patch.multiple(self, _is_second=True, verdicts=self.second_verdicts),
        ):
            return self.prepare(model.requires_grad_(False)).eval()

    @contextmanager
    def no_sync(self, model: Any) -> Iterator[None]:
        """accelerate's does nothing in one process, so offload would keep the last pass alone."""
        is_fsdp1 = isinstance(model, FullyShardedDataParallel)
        with model.no_sync() if is_fsdp1 else super().no_sync(model):
            yield

    def _is_new(self, model: nn.Module) -> bool:
        return not getattr(model, "_is_accelerate_prepared", False)

    def _refuse_optimizer_of_flat_parameters(self, models: list[nn.Module], args: Any) -> None:
        settings = self.settings
        is_flat = settings.is_fsdp1 and not settings.fsdp_use_orig_params
        if is_flat and models and any(isinstance(each, torch.optim.Optimizer) for each in args):
            raise LauncherError.of(
                "cannot-work",
                "fsdp_use_orig_params: false replaces the parameters that this optimizer holds",
                settings.origin("fsdp_use_orig_params"),
                hint="prepare the model before you make the optimizer, or set it to true",
            )

    @contextmanager
    def _sharding(self, model: nn.Module) -> Iterator[list[nn.Module]]:
        """Ready `model` for accelerate, and yield the modules that are to become units."""
        readied = Readied()
        if not isinstance(model, FSDPModule | FullyShardedDataParallel):  # those are only verified
            if not self._is_second:
                self.trained = trained_names(model)
                self.saved_names = list(map(plain_name, model.state_dict()))
            readied = ready_for_sharding(model, self.settings, self.state, self._making)
        is_unit = set(readied.units).__contains__
        with accelerate_internals.sharding_only(self.state, is_unit, **readied.plugin_fields):
            yield readied.units

    def _verify(self, model: nn.Module) -> None:
        claims = list({claim.aspect: claim for claim in (*CLAIMS, *self._making.claims)}.values())
        if self._has_a_policy_of_the_scripts():
            claims = [claim for claim in claims if WRAP_POLICY not in claim.keys]
        index = len(self.verdicts)

        def judge() -> None:
            self.verdicts[index : index + 1] = [verdict := verify(model, self.settings, claims)]
            if self.is_main_process:
                terminal.report(verdict.differences)
                terminal.err.print(banner(self.placement, verdict, is_second=self._is_second))

        judge()
        if self.verdicts[index].pending:
            watch_first_pass(model, then=judge)

    def _has_a_policy_of_the_scripts(self) -> bool:
        if not self.settings.use_fsdp:
            return False
        is_typed = self.settings.origin(WRAP_POLICY).source is Source.COMMAND_LINE
        return self.state.fsdp_plugin.auto_wrap_policy is not self._own_policy and not is_typed
