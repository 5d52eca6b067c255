"""Under `launcher run`, accelerate's classes read their arguments as settings, and obey those."""

import inspect
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from typing import Any

from accelerate import Accelerator, FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import InitProcessGroupKwargs
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy, transformer_auto_wrap_policy
from wrapt import wrap_function_wrapper

from launcher.config.layers import Layer
from launcher.config.settings import KEYS_BY_ANY_NAME, WRAP_POLICY, Settings
from launcher.config.spellings import AUTO_WRAP
from launcher.diagnostics import LauncherError, Origin, Source
from launcher.distributed.utils import init_distributed
from launcher.parallel.accelerator import ShardingAccelerator, accelerate_has_started
from launcher.parallel.plugin import build_plugin, is_building_a_plugin
from launcher.parallel.verify import check_machines_agree, check_ranks_agree
from launcher.scripts.accelerator import ScriptAccelerator
from launcher.scripts.runner import ScriptContext

_NAMED_POLICIES = {
    transformer_auto_wrap_policy: "TRANSFORMER_BASED_WRAP",
    size_based_auto_wrap_policy: "SIZE_BASED_WRAP",
}
_ONLY_OBJECTS = ("state_dict_config", "optim_state_dict_config", "param_init_fn")
_DTYPE_POLICY = "mixed_precision_policy"
_DTYPE_KEYS = {"param_dtype": "mixed_precision", "reduce_dtype": "fsdp_reduce_dtype"}

_ACCELERATOR_SIGNATURE = inspect.signature(Accelerator)


def script_layer() -> Layer:
    return Layer(Source.SCRIPT, KEYS_BY_ANY_NAME)


def read_plugin(layer: Layer, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Reads a plugin's arguments into `layer`, and returns those that only Python can express."""
    layer.assign("use_fsdp", True, _origin("FullyShardedDataParallelPlugin"))
    objects: dict[str, Any] = {}
    for name, value in arguments.items():
        origin = _origin("FullyShardedDataParallelPlugin", name)
        if value is None:
            continue
        if name in _ONLY_OBJECTS or (name == "ignored_modules" and not isinstance(value, str)):
            objects[name] = list(value) if name == "ignored_modules" else value
        elif name == "auto_wrap_policy" and callable(value) and value not in _NAMED_POLICIES:
            objects[name] = value
            layer.assign(AUTO_WRAP, True, origin)
        elif name == _DTYPE_POLICY:
            objects[name] = _read_dtypes(layer, value, origin)
        else:
            layer.read(name if name.startswith("fsdp_") else f"fsdp_{name}", _plain(value), origin)
    return objects


def _plain(value: Any) -> Any:
    if isinstance(value, fsdp.CPUOffload):
        return value.offload_params
    if isinstance(value, fsdp.OffloadPolicy):
        return isinstance(value, fsdp.CPUOffloadPolicy)
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, set | frozenset):
        return sorted(value)
    return _NAMED_POLICIES[value] if callable(value) else value


def _read_dtypes(layer: Layer, policy: Any, origin: Origin) -> dict[str, Any]:
    """Reads a policy's dtypes into `layer`, and returns its other fields that were set."""
    if is_dataclass(policy):
        values = ((field, getattr(policy, field.name)) for field in fields(policy))
        policy = {field.name: value for field, value in values if value != field.default}
    given = dict(policy) if isinstance(policy, Mapping) else {"param_dtype": policy}
    for name, key in _DTYPE_KEYS.items():
        if dtype := given.pop(name, None):
            layer.read(key, str(dtype).removeprefix("torch."), origin)
    return given


def objects_for(settings: Settings, plugin: Any, objects: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the objects that the final settings leave in force, or refuses those FSDP lacks."""
    kept = dict(objects)
    if settings.origin(WRAP_POLICY).source is Source.COMMAND_LINE:
        kept.pop("auto_wrap_policy", None)
    if settings.origin("fsdp_state_dict_type").source is Source.COMMAND_LINE:
        kept = {name: value for name, value in kept.items() if "state_dict_config" not in name}
    extras = kept.pop(_DTYPE_POLICY, {})
    lacking = extras.keys() - {field.name for field in fields(plugin.mixed_precision_policy)}
    if settings.fsdp_version == 2 and "param_init_fn" in kept:
        lacking.add("param_init_fn")
    if lacking:
        message = f"FSDP{settings.fsdp_version} has no {', '.join(sorted(lacking))}"
        hint = f"remove it, or pass --fsdp_version {3 - settings.fsdp_version}"
        raise LauncherError.of("cannot-work", message, settings.origin("fsdp_version"), hint=hint)
    return kept | {_DTYPE_POLICY: replace(plugin.mixed_precision_policy, **extras)}


def read_accelerator_arguments(layer: Layer, arguments: dict[str, Any]) -> None:
    """Takes the arguments that are settings out of `arguments`."""
    for name in ("mixed_precision", "dynamo_backend", "cpu"):
        value = arguments.pop(name, None)
        layer.read(name, getattr(value, "value", value) or None, _origin("Accelerator", name))
    for handler in arguments.get("kwargs_handlers") or ():
        if isinstance(handler, InitProcessGroupKwargs) and handler.timeout:
            origin = _origin("InitProcessGroupKwargs", "timeout")
            layer.read("hang_timeout", handler.timeout.total_seconds(), origin)
    if dynamo := arguments.pop("dynamo_plugin", None):
        prefixes = {"backend": "dynamo_", "mode": "dynamo_"}
        for name, value in dynamo.to_kwargs().items():
            key = f"{prefixes.get(name, 'dynamo_use_')}{name}"
            layer.read(key, getattr(value, "value", value), _origin("TorchDynamoPlugin", name))
    if parallelism := arguments.pop("parallelism_config", None):
        read_parallelism(layer, parallelism)
    for name in ("deepspeed_plugin", "deepspeed_plugins", "megatron_lm_plugin", "torch_tp_plugin"):
        if arguments.pop(name, None) is not None:
            hint = "remove it, or start the script without `launcher run`"
            origin = _origin("Accelerator", name)
            layer.refuse("unsupported", f"{name} is not supported", origin, hint=hint)


def read_parallelism(layer: Layer, parallelism: Any) -> None:
    """Reads a `ParallelismConfig` into `layer`. A size of 1 is its default, and sets nothing."""
    for name in ("dp_replicate_size", "dp_shard_size", "tp_size", "cp_size", "sp_size"):
        if (size := getattr(parallelism, name)) > 1:
            layer.read(f"parallelism_config_{name}", size, _origin("ParallelismConfig", name))
    if handler := parallelism.cp_handler:
        origin = _origin("ParallelismConfig", "cp_handler")
        layer.read("parallelism_config_cp_comm_strategy", handler.cp_comm_strategy, origin)


def _origin(owner: str, argument: str = "") -> Origin:
    return Origin(Source.SCRIPT, f"{owner}({argument}=...)" if argument else f"{owner}()")


def install(context: ScriptContext, accelerate: Any) -> None:
    def make_plugin(original: Any, plugin: Any, args: Any, kwargs: Any) -> None:
        """Notes what was passed, and fills the plugin with what wins, instead of with defaults."""
        if is_building_a_plugin():
            original(*args, **kwargs)
        else:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            read_plugin(layer := script_layer(), given)
            vars(plugin).update(vars(build_plugin(context.placement(layer))))
            plugin.as_constructed = given, _fields_of(plugin)

    def make_state(original: Any, state: Any, args: Any, kwargs: Any) -> None:
        """Joins the process group first, or each CPU rank's `PartialState()` would be alone."""
        if accelerate_has_started():
            original(*args, **kwargs)
            return
        placement = context.placement()
        init_distributed(placement.settings, placement.device)
        original(**kwargs | {"cpu": placement.device == "cpu"})

    class HookedAccelerator(ScriptAccelerator):
        trainer: Any = None  # the Trainer that has made this accelerator, if one has

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            arguments = _ACCELERATOR_SIGNATURE.bind(*args, **kwargs).arguments
            layer = script_layer()
            if plugin := arguments.pop("fsdp_plugin", None):
                context.plugin_objects = read_plugin(layer, _arguments_of(plugin))
            read_accelerator_arguments(layer, arguments)
            if layer.entries or layer.diagnostics:
                context.set_layer("accelerator", layer)
            placement = context.placement()
            context.report(placement.requested.diagnostics)
            objects = {}
            if placement.settings.use_fsdp:
                plugin = build_plugin(placement)
                objects = objects_for(placement.requested, plugin, context.plugin_objects)
            super().__init__(placement, objects, **arguments)
            if not context.accelerators:
                check_ranks_agree(placement.requested)
                check_machines_agree(placement.requested, {}, {})
            context.accelerators.append(self)

        def prepare_model(
            self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False
        ) -> Any:
            """Shards a reward model or a teacher too, which TRL's trainers pass for evaluation."""
            is_second = evaluation_mode and self.trainer and model is not self.trainer.model
            if is_second and self.settings.use_fsdp:
                return self.prepare_second_model(model)
            return super().prepare_model(model, device_placement, evaluation_mode)

    wrap_function_wrapper(FullyShardedDataParallelPlugin, "__init__", make_plugin)
    wrap_function_wrapper(PartialState, "__init__", make_state)
    HookedAccelerator.__signature__ = _ACCELERATOR_SIGNATURE
    accelerate.Accelerator = accelerate.accelerator.Accelerator = HookedAccelerator


def _fields_of(plugin: Any) -> dict[str, Any]:
    return {field.name: getattr(plugin, field.name) for field in fields(plugin)}


def _arguments_of(plugin: Any) -> dict[str, Any]:
    """Returns what the script has passed to a plugin or set on it. Our API's is known already."""
    given, as_made = getattr(plugin, "as_constructed", ({}, _fields_of(plugin)))
    return given | {
        key: value for key, value in _fields_of(plugin).items() if value != as_made[key]
    }


def hook_trl(_: ScriptContext, module: Any) -> None:
    """Shards TRL's reference models by the settings. TRL would make each one unit, on no mesh."""

    def prepare(model: Any, accelerator: ShardingAccelerator) -> Any:
        return accelerator.prepare_second_model(model)

    wrap_function_wrapper(module, "prepare_fsdp", lambda _, __, args, kw: prepare(*args, **kw))
