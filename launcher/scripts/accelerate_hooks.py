"""Under `launcher run`, accelerate's classes answer to the settings."""

import inspect
from dataclasses import fields
from typing import Any

from accelerate import Accelerator, FullyShardedDataParallelPlugin, PartialState
from wrapt import wrap_function_wrapper

from launcher.distributed.utils import init_distributed
from launcher.parallel.accelerator import ShardingAccelerator
from launcher.parallel.plugin import build_plugin, is_building_a_plugin
from launcher.parallel.verify import check_machines_agree, check_ranks_agree
from launcher.scripts.plugin_reading import (
    objects_for,
    read_accelerator_arguments,
    read_plugin,
    script_layer,
)
from launcher.scripts.session import Session

_ACCELERATOR_SIGNATURE = inspect.signature(Accelerator)


def install(session: Session, accelerate: Any) -> None:
    def make_plugin(original: Any, plugin: Any, args: Any, kwargs: Any) -> None:
        """Notes what was passed, and fills the plugin with what wins, instead of with defaults."""
        if is_building_a_plugin():
            original(*args, **kwargs)
        else:
            said = inspect.signature(original).bind(*args, **kwargs).arguments
            read_plugin(layer := script_layer(), said)
            vars(plugin).update(vars(build_plugin(session.placement(layer))))
            plugin.as_constructed = said, _fields_of(plugin)

    def make_state(original: Any, state: Any, args: Any, kwargs: Any) -> None:
        """A script's own `PartialState()` would believe that each CPU rank is alone."""
        if PartialState._shared_state:
            original(*args, **kwargs)
            return
        placement = session.placement()
        init_distributed(placement.settings, placement.device)
        original(**kwargs | {"cpu": placement.device == "cpu"})

    class ScriptAccelerator(ShardingAccelerator):
        trainer: Any = None  # that made it

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            arguments = _ACCELERATOR_SIGNATURE.bind(*args, **kwargs).arguments
            layer = script_layer()
            if plugin := arguments.pop("fsdp_plugin", None):
                session.plugin_objects = read_plugin(layer, _arguments_of(plugin))
            read_accelerator_arguments(layer, arguments)
            if layer.entries or layer.diagnostics:
                session.hear("accelerator", layer)
            placement = session.placement()
            session.tell(placement.asked.diagnostics)
            objects = {}
            if placement.settings.use_fsdp:
                objects = objects_for(
                    placement.asked, build_plugin(placement), session.plugin_objects
                )
            super().__init__(placement, objects, **arguments)
            if not session.accelerators:
                check_ranks_agree(placement.asked)
                check_machines_agree(placement.asked, {}, {})
            session.accelerators.append(self)

        def prepare_model(
            self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False
        ) -> Any:
            """This is how TRL's trainers pass a reward model or a teacher."""
            is_second = evaluation_mode and self.trainer and model is not self.trainer.model
            if is_second and self.settings.use_fsdp:
                return self.prepare_second_model(model)
            return super().prepare_model(model, device_placement, evaluation_mode)

    wrap_function_wrapper(FullyShardedDataParallelPlugin, "__init__", make_plugin)
    wrap_function_wrapper(PartialState, "__init__", make_state)
    ScriptAccelerator.__signature__ = _ACCELERATOR_SIGNATURE
    accelerate.Accelerator = accelerate.accelerator.Accelerator = ScriptAccelerator


def _fields_of(plugin: Any) -> dict[str, Any]:
    return {field.name: getattr(plugin, field.name) for field in fields(plugin)}


def _arguments_of(plugin: Any) -> dict[str, Any]:
    """What the script passed or has set since. A plugin from our API has been heard already."""
    said, as_made = getattr(plugin, "as_constructed", ({}, _fields_of(plugin)))
    return said | {key: value for key, value in _fields_of(plugin).items() if value != as_made[key]}


def hook_trl(_: Session, module: Any) -> None:
    """TRL would shard a reference model itself: as one unit, and on no mesh."""

    def prepare(model: Any, accelerator: ShardingAccelerator) -> Any:
        return accelerator.prepare_second_model(model)

    wrap_function_wrapper(module, "prepare_fsdp", lambda _, __, args, kw: prepare(*args, **kw))
