"""Under `launcher run`, Trainer says what the script gave it, and none of its own defaults."""

import argparse
import inspect
import sysconfig
import weakref
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType
from wrapt import wrap_function_wrapper

from launcher.config.document import parse_document, read_document
from launcher.config.layers import Layer
from launcher.config.settings import MODEL_PARALLEL_SIZES, Settings
from launcher.config.spellings import read_fsdp_config, read_fsdp_string
from launcher.diagnostics import LauncherError, Origin, Source, note
from launcher.parallel.accelerator import keeping_accelerates_state
from launcher.parallel.parallelize import reshard
from launcher.parallel.plugin import export_variables
from launcher.scripts.accelerate_hooks import read_parallelism, script_layer
from launcher.scripts.runner import ScriptContext
from launcher.scripts.trainer_state import (
    load_from_checkpoint,
    load_model,
    load_optimizer,
    save_model,
    save_optimizer,
)

_FIELDS = (
    *("fsdp", "fsdp_config", "bf16", "fp16", "use_cpu", "deepspeed", "parallelism_config"),
    *("torch_compile", "torch_compile_backend", "torch_compile_mode", "ddp_timeout"),
)
_UNTYPED = object()

# By the id of a TrainingArguments, which is unhashable, and is pickled with its attributes.
_passed: dict[int, dict[str, Any]] = {}
_read: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}  # what it said; what we left in it
_untyped: set[str] = set()  # while HfArgumentParser runs: fields that it fills with defaults


def hook_arguments(context: ScriptContext, module: Any) -> None:
    def note_arguments(cls: type, *_: Any, **kwargs: Any) -> Any:
        arguments: Any = object.__new__(cls)
        passed = {name: kwargs[name] for name in _FIELDS if name in kwargs and name not in _untyped}
        _passed[id(arguments)] = _own_defaults(cls) | passed
        return arguments

    def apply_settings(original: Any, arguments: Any, *_: Any) -> None:
        said = _passed.pop(id(arguments), {})
        # No library sets these, so they count even when a subclass sets them on the way here.
        said |= {
            name: value for name in ("fsdp", "fsdp_config") if (value := getattr(arguments, name))
        }
        context.hear("trainer", _layer(said))
        placement = context.placement()
        settings = placement.settings
        arguments.bf16, arguments.fp16 = (settings.mixed_precision == p for p in ("bf16", "fp16"))
        arguments.use_cpu = placement.device == "cpu"
        arguments.fsdp = arguments.fsdp_config = None
        if settings.fsdp_activation_checkpointing:
            _leave_checkpointing_to_fsdp(arguments)
        export_variables(placement)
        with keeping_accelerates_state():
            original()
        if settings.use_fsdp:
            arguments.fsdp, arguments.fsdp_config = True, _fsdp_config(settings)
        _read[id(arguments)] = said, {name: getattr(arguments, name) for name in _FIELDS}

    module.TrainingArguments.__new__ = staticmethod(note_arguments)
    wrap_function_wrapper(module.TrainingArguments, "__post_init__", apply_settings)


def _own_defaults(cls: type) -> dict[str, Any]:
    """Defaults in the script's own subclass are its word; those in a library's are not."""
    libraries = Path(sysconfig.get_path("purelib"))
    defaults: dict[str, Any] = {}
    for each in reversed(cls.__mro__[:-1]):
        file = Path(getattr(inspect.getmodule(each), "__file__", None) or "")
        is_library = file.is_relative_to(libraries) or each.__module__.startswith(
            ("transformers.", "trl.")
        )
        if not is_library:
            defaults |= {name: vars(each)[name] for name in _FIELDS if name in vars(each)}
    return defaults


def _leave_checkpointing_to_fsdp(arguments: Any) -> None:
    for name in ("gradient_checkpointing", "activation_checkpointing"):
        if hasattr(arguments, name):
            setattr(arguments, name, False)


def _unfuse_adamw(context: ScriptContext, arguments: Any) -> None:
    """FSDP1's loss scaler and the fused kernel disagree on the shape of the overflow flag."""
    if arguments.optim == "adamw_torch_fused":
        arguments.optim = type(arguments.optim)("adamw_torch")
        message = "optim: adamw_torch stands in for adamw_torch_fused, which fails in fp16 on FSDP1"
        context.tell((note("set-aside", message),))


def _fsdp_config(settings: Settings) -> dict[str, Any]:
    """Trainer reads the XLA keys. The others are for a script that looks."""
    strategy = settings.fsdp_sharding_strategy.value
    return {"version": settings.fsdp_version, "sharding_strategy": strategy, "xla": False}


def _layer(said: Mapping[str, Any]) -> Layer:
    layer = script_layer()

    def origin(name: str) -> Origin:
        return Origin(Source.SCRIPT, f"TrainingArguments.{name}")

    read_fsdp_string(layer, said.get("fsdp"), origin("fsdp"))
    if config := said.get("fsdp_config"):
        read_fsdp_config(layer, _config_items(layer, config), origin("fsdp_config"))
    for name in ("bf16", "fp16"):
        layer.read(name, said.get(name), origin(name))
    layer.read("hang_timeout", said.get("ddp_timeout"), origin("ddp_timeout"))
    layer.read("use_cpu", said.get("use_cpu"), origin("use_cpu"))
    layer.read("dynamo_backend", said.get("torch_compile_backend"), origin("torch_compile_backend"))
    layer.read("dynamo_mode", said.get("torch_compile_mode"), origin("torch_compile_mode"))
    if "torch_compile" in said or said.get("torch_compile_mode"):
        compiles = said.get("torch_compile") or said.get("torch_compile_mode")
        layer.imply("dynamo_backend", "inductor" if compiles else "no", origin("torch_compile"))
    if said.get("parallelism_config"):
        read_parallelism(layer, said["parallelism_config"])
    if said.get("deepspeed"):
        hint = "remove it, or start the script without `launcher run`"
        layer.refuse("unsupported", "deepspeed is not supported", origin("deepspeed"), hint=hint)
    return layer


def _config_items(layer: Layer, config: Any) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config
    if str(config).lstrip().startswith("{"):
        document = parse_document(config, "--fsdp_config", Source.SCRIPT)
    else:
        document = read_document(Path(config), Source.SCRIPT)
    layer.diagnostics += document.diagnostics
    return document.items


def hook_parser(_: ScriptContext, module: Any) -> None:
    """HfArgumentParser passes every default as if it had been typed."""

    def note_untyped(original: Any, parser: Any, args: Any, kwargs: Any) -> Any:
        parsed = original(*args, **kwargs)
        # argparse leaves a value that is already there alone, unless its flag is typed.
        words = args[0] if args else kwargs.get("args")
        probe, _ = original(words, argparse.Namespace(**dict.fromkeys(_FIELDS, _UNTYPED)))
        declared = {f.name: f.default for each in parser.dataclass_types for f in fields(each)}
        _untyped.update(
            name
            for name in _FIELDS
            if getattr(probe, name) is _UNTYPED  # TRL's --config file changes the parser's defaults
            and getattr(parsed[0], name, None) == declared.get(name)
        )
        return parsed

    def forget_untyped(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            _untyped.clear()

    wrap_function_wrapper(module.HfArgumentParser, "parse_known_args", note_untyped)
    wrap_function_wrapper(module.HfArgumentParser, "parse_args_into_dataclasses", forget_untyped)


def hook_trainer(context: ScriptContext, module: Any) -> None:
    from launcher.scripts.trainer_callbacks import train_supervised  # it imports that module

    def keep_defaults_out(original: Any, trainer: Any, args: Any, kwargs: Any) -> Any:
        if id(trainer.args) in _read:
            said, left = _read[id(trainer.args)]
            now = {name: getattr(trainer.args, name) for name in _FIELDS}
            context.hear("trainer", _layer(said | {k: v for k, v in now.items() if v != left[k]}))
        settings = context.placement().settings
        _refuse_model_parallelism(settings)
        if settings.fsdp_activation_checkpointing:
            _leave_checkpointing_to_fsdp(trainer.args)
        if settings.is_fsdp1 and settings.mixed_precision == "fp16":
            _unfuse_adamw(context, trainer.args)
        arguments = original(*args, **kwargs)
        for name in ("mixed_precision", "fsdp_plugin", "dynamo_plugin"):
            arguments.pop(name, None)
        if arguments.get("parallelism_config") is trainer.args.parallelism_config:
            arguments.pop("parallelism_config", None)  # else a tensor parallel model implied it
        return arguments

    def keep_wrap_policy(original: Any, _: Any, args: Any, kwargs: Any) -> None:
        plugin = args[1].state.fsdp_plugin
        policy = plugin.auto_wrap_policy
        original(*args, **kwargs)
        plugin.auto_wrap_policy = policy

    def always_write_weights(original: Any, trainer: Any, args: Any, kwargs: Any) -> None:
        """Trainer writes none under SHARDED_STATE_DICT. Its checkpoints hold the shards."""
        plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
        is_checkpoint = (
            inspect.signature(original).bind(*args, **kwargs).arguments.get("_internal_call")
        )
        if plugin is None or is_checkpoint:
            original(*args, **kwargs)
            return
        with patch.object(plugin, "state_dict_type", StateDictType.FULL_STATE_DICT):
            original(*args, **kwargs)

    def introduce(original: Any, trainer: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        trainer.accelerator.trainer = weakref.proxy(trainer)

    def supervise(original: Any, trainer: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(trainer.model, FullyShardedDataParallel):  # an evaluation has wrapped it,
            trainer.model_wrapped = trainer.model  # and Trainer would then make no optimizer
        reshard(trainer.model)  # or the optimizer may get weights that an evaluation left gathered
        given = dict(inspect.signature(original).bind(*args, **kwargs).arguments)
        if given.get("trial") is not None:  # a search makes a folder for each trial
            return original(*args, **kwargs)
        return train_supervised(context, trainer, original, given)

    wrap_function_wrapper(module, "save_fsdp_model", save_model)
    wrap_function_wrapper(module, "load_fsdp_model", load_model)
    wrap_function_wrapper(module, "save_fsdp_optimizer", save_optimizer)
    wrap_function_wrapper(module, "load_fsdp_optimizer", load_optimizer)
    wrap_function_wrapper(module.Trainer, "_load_from_checkpoint", load_from_checkpoint)
    wrap_function_wrapper(module.Trainer, "train", supervise)
    wrap_function_wrapper(module.Trainer, "create_accelerator_and_postprocess", introduce)
    wrap_function_wrapper(module.Trainer, "_build_accelerator_args", keep_defaults_out)
    wrap_function_wrapper(module, "update_fsdp_plugin_peft", keep_wrap_policy)
    wrap_function_wrapper(module.Trainer, "save_model", always_write_weights)


def _refuse_model_parallelism(settings: Settings) -> None:
    """accelerate cannot split transformers' layers, and drops the mask of a row that it splits."""
    for key in (key for key in MODEL_PARALLEL_SIZES if getattr(settings, key) > 1):
        message = f"Trainer cannot train rightly with {key}: {getattr(settings, key)}"
        raise LauncherError.of("cannot-work", message, settings.origin(key), hint=f"pass --{key} 1")
