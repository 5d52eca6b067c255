"""An `Accelerator` that shards models as the settings say, and then verifies them."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import TorchDynamoPlugin, fsdp_utils
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from launcher import terminal
from launcher.config.settings import WRAP_POLICY
from launcher.diagnostics import LauncherError, Source
from launcher.distributed.device import Placement, avoid_rounding
from launcher.distributed.utils import init_distributed
from launcher.parallel import fsdp1, weights
from launcher.parallel.claims import CLAIMS
from launcher.parallel.dims import device_mesh
from launcher.parallel.observe import watch_first_pass
from launcher.parallel.parallelize import Making, Readied, ready_for_sharding, set_prefetch
from launcher.parallel.plugin import (
    build_dynamo_plugin,
    build_parallelism,
    build_plugin,
    export_variables,
)
from launcher.parallel.units import plain_name, trained_names
from launcher.parallel.verify import Verdict, banner, verify

_ENDS = ("get_input_embeddings", "get_output_embeddings")


def forget_earlier_accelerators() -> None:
    """accelerate keeps one state per process, and would ignore a second plugin."""
    AcceleratorState._reset_state(reset_partial_state=True)


def snapshot_state() -> list[dict[str, Any]]:
    return [dict(state._shared_state) for state in (AcceleratorState, PartialState)]


def restore_state(snapshot: list[dict[str, Any]]) -> None:
    """Bring back an earlier accelerator's state, which making `TrainingArguments` wipes."""
    for state, saved in zip((AcceleratorState, PartialState), snapshot, strict=True):
        state._shared_state.update(saved)


def switch_to_fsdp(accelerator: Any, plugin: Any) -> None:
    """accelerate drops the plugin on CPU ranks. On GPUs this changes nothing."""
    accelerator.state.fsdp_plugin = plugin
    for state in (accelerator.state, PartialState()):  # or the type reverts in mid-run
        state.distributed_type = DistributedType.FSDP
        if state.device.type == "cpu":
            state.device = torch.device("cpu")


@contextmanager
def numbered_by_device(accelerator: Any) -> Iterator[None]:
    """accelerate takes a rank's local number for its GPU's. Bound by SLURM, all see GPU 0."""
    index = accelerator.device.index
    index = accelerator.local_process_index if index is None else index
    with patch.object(accelerator.state, "local_process_index", index):
        yield


def wait_on_the_own_device(accelerator: Any) -> None:
    """accelerate's barrier makes the same mistake."""
    state = PartialState()
    if accelerator.device.index not in (None, state.local_process_index):
        state.wait_for_everyone = partial(dist.barrier, device_ids=[accelerator.device.index])


@contextmanager
def sharding_only(
    state: Any, is_unit: Callable[[nn.Module], bool], **fields: Any
) -> Iterator[None]:
    """Let `prepare` shard these units, and leave checkpointing and compiling to us.

    Its own FSDP2 checkpointing gives wrong gradients with dropout, and its FSDP2 wrapping ignores
    callable policies and splits tied weights under the size policy.
    """
    plugin = vars(state.fsdp_plugin) if hasattr(state, "fsdp_plugin") else {}
    fields |= {"activation_checkpointing": False, "auto_wrap_policy": None}
    with (
        warnings.catch_warnings(),
        patch.dict(plugin, fields),
        patch.object(state, "dynamo_plugin", TorchDynamoPlugin(backend="no")),
        patch.object(fsdp_utils, "fsdp2_prepare_auto_wrap_policy", lambda *_: is_unit),
    ):
        # They concern how accelerate calls torch, which no user can change.
        warnings.filterwarnings("ignore", "Slicing a flattened dim|The `NO_SHARD` sharding")
        yield


@contextmanager
def adding_nothing(accelerator: Any, *, splits: bool) -> Iterator[None]:
    """FSDP2's preparation would make fp32 masters again, and split a model that is split."""
    steps = () if splits else ("_prepare_tp", "_prepare_cp")
    with ExitStack() as stack:
        stack.enter_context(patch.object(accelerator.state, "_mixed_precision", "no"))
        for step in steps:
            stack.enter_context(patch.object(accelerator, step, lambda *given: given))
        yield


@contextmanager
def keeping_the_ties(model: nn.Module) -> Iterator[None]:
    """An adapter's copies of the embedding and the head hide the tied originals from accelerate.

    It would put those in two units, and to load from rank 0 it would tie anew by the config.
    """
    places = defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            places[id(parameter)].append((module, name))

    def tie_again() -> None:
        for first, *others in places.values():
            for module, name in others:
                setattr(module, name, getattr(*first))

    stand_ins: dict[str, Any] = {"tie_weights": tie_again}
    if _has_a_hidden_tie(model):  # both then stay in the root unit
        stand_ins |= dict.fromkeys(_ENDS, lambda: None)
    with patch.multiple(model, create=True, **stand_ins):
        yield


def _has_a_hidden_tie(model: nn.Module) -> bool:
    embedding, head = (getattr(model, name, lambda: None)() for name in _ENDS)
    if embedding is None or head is None:
        return False
    is_seen = getattr(embedding, "weight", None) is getattr(head, "weight", ...)
    return not is_seen and not set(embedding.parameters()).isdisjoint(head.parameters())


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
        init_distributed(self.settings, placement.device)
        export_variables(placement)
        if placement.device == "cuda" and self.settings.fsdp_offload_params:
            avoid_rounding(self.settings)
        forget_earlier_accelerators()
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
        wait_on_the_own_device(self)
        if plugin:
            switch_to_fsdp(self, plugin)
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
            keeping_the_ties(models[0]),
            adding_nothing(self, splits=not self._making.splits_itself),
        ):
            prepared = super().prepare(*args, device_placement=device_placement)
        if read_rows := self._making.read_rows:
            offload = self.settings.fsdp_offload_params
            weights.read_own_shards(models[0], read_rows, keep_on_cpu=offload)
        depths = (
            self.settings.fsdp_forward_prefetch_depth,
            self.settings.fsdp_backward_prefetch_depth,
        )
        set_prefetch(models[0], chosen, *depths)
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
            with numbered_by_device(self):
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
        with sharding_only(self.state, is_unit, **readied.plugin_fields):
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
