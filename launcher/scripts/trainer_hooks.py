"""Under `launcher run`, Trainer's arguments become settings, and its own defaults do not."""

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
from launcher.config.options import local_path
from launcher.config.settings import MODEL_PARALLEL_SIZES, Settings
from launcher.config.spellings import read_fsdp_config, read_fsdp_string
from launcher.diagnostics import LauncherError, Origin, Source, note
from launcher.parallel.accelerator import keeping_accelerates_state
from launcher.parallel.fsdp2 import reshard
from launcher.parallel.plugin import export_variables
from launcher.scripts import trainer_state
from launcher.scripts.accelerate_hooks import read_parallelism, script_layer
from launcher.scripts.accelerator import help_with_saves
from launcher.scripts.runner import ScriptContext

_FIELDS = (
    *("fsdp", "fsdp_config", "bf16", "fp16", "use_cpu", "deepspeed", "parallelism_config"),
    *("torch_compile", "torch_compile_backend", "torch_compile_mode", "ddp_timeout"),
)
_UNTYPED = object()

# By the id of a TrainingArguments, which is unhashable, and is pickled with its attributes.
_passed: dict[int, dict[str, Any]] = {}
_read: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}  # its arguments, and what we left
_untyped: set[str] = set()  # while HfArgumentParser runs: fields that it fills with defaults


def hook_arguments(context: ScriptContext, module: Any) -> None:
    def note_arguments(cls: type, *_: Any, **kwargs: Any) -> Any:
        arguments: Any = object.__new__(cls)
        passed = {name: kwargs[name] for name in _FIELDS if name in kwargs and name not in _untyped}
        _passed[id(arguments)] = _own_defaults(cls) | passed
        return arguments

    def apply_settings(original: Any, arguments: Any, *_: Any) -> None:
        given = _passed.pop(id(arguments), {})
        local_path(arguments.output_dir or "", "a script's output_dir")
        # No library sets these, so they count even when a subclass sets them on the way here.
        for name in ("fsdp", "fsdp_config"):
            if value := getattr(arguments, name):
                given[name] = value
        context.set_layer("trainer", _layer(given))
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
        _read[id(arguments)] = given, {name: getattr(arguments, name) for name in _FIELDS}

    module.TrainingArguments.__new__ = staticmethod(note_arguments)
    wrap_function_wrapper(module.TrainingArguments, "__post_init__", apply_settings)


def _own_defaults(cls: type) -> dict[str, Any]:
    """Returns the defaults of the script's own subclasses, which count as settings."""
    libraries = Path(sysconfig.get_path("purelib"))
    defaults: dict[str, Any] = {}
    for each in reversed(cls.__mro__[:-1]):
        file = Path(getattr(inspect.getmodule(each), "__file__", None) or "")
        is_upstream = each.__module__.startswith(("transformers.", "trl."))
        if not (is_upstream or file.is_relative_to(libraries)):
            defaults |= {name: vars(each)[name] for name in _FIELDS if name in vars(each)}
    return defaults


def _leave_checkpointing_to_fsdp(arguments: Any) -> None:
    for name in ("gradient_checkpointing", "activation_checkpointing"):
        if hasattr(arguments, name):
            setattr(arguments, name, False)


def _unfuse_adamw(context: ScriptContext, arguments: Any) -> None:
    """Replaces fused AdamW, which disagrees with FSDP1's loss scaler on the overflow flag."""
    if arguments.optim == "adamw_torch_fused":
        arguments.optim = type(arguments.optim)("adamw_torch")
        message = "optim: adamw_torch stands in for adamw_torch_fused, which fails in fp16 on FSDP1"
        context.report((note("set-aside", message),))


def _fsdp_config(settings: Settings) -> dict[str, Any]:
    """Returns an `fsdp_config` with the XLA key that Trainer reads, and two for scripts to read."""
    strategy = settings.fsdp_sharding_strategy.value
    return {"version": settings.fsdp_version, "sharding_strategy": strategy, "xla": False}


def _layer(given: Mapping[str, Any]) -> Layer:
    layer = script_layer()

    def origin(name: str) -> Origin:
        return Origin(Source.SCRIPT, f"TrainingArguments.{name}")

    read_fsdp_string(layer, given.get("fsdp"), origin("fsdp"))
    if config := given.get("fsdp_config"):
        read_fsdp_config(layer, _config_items(layer, config), origin("fsdp_config"))
    for name in ("bf16", "fp16"):
        layer.read(name, given.get(name), origin(name))
    layer.read("hang_timeout", given.get("ddp_timeout"), origin("ddp_timeout"))
    layer.read("use_cpu", given.get("use_cpu"), origin("use_cpu"))
    layer.read(
        "dynamo_backend", given.get("torch_compile_backend"), origin("torch_compile_backend")
    )
    layer.read("dynamo_mode", given.get("torch_compile_mode"), origin("torch_compile_mode"))
    if "torch_compile" in given or given.get("torch_compile_mode"):
        compiles = given.get("torch_compile") or given.get("torch_compile_mode")
        layer.imply("dynamo_backend", "inductor" if compiles else "no", origin("torch_compile"))
    if given.get("parallelism_config"):
        read_parallelism(layer, given["parallelism_config"])
    if given.get("deepspeed"):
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
    """Notes which flags were not typed, since HfArgumentParser passes on every default."""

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
            given, left = _read[id(trainer.args)]
            now = {name: getattr(trainer.args, name) for name in _FIELDS}
            changed = {name: value for name, value in now.items() if value != left[name]}
            context.set_layer("trainer", _layer(given | changed))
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
        """Saves whole weights under SHARDED_STATE_DICT too, where Trainer would write none."""
        plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if plugin is None or given.get("_internal_call"):  # which saves a checkpoint
            original(*args, **kwargs)
        else:
            with patch.object(plugin, "state_dict_type", StateDictType.FULL_STATE_DICT):
                original(*args, **kwargs)
        if plugin:  # a subclass may ignore the gathered weights, and ask the model on rank 0
            help_with_saves("waits for rank 0 to save", patient=True)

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

    wrap_function_wrapper(module, "save_fsdp_model", trainer_state.save_model)
    wrap_function_wrapper(module, "load_fsdp_model", trainer_state.load_model)
    wrap_function_wrapper(module, "save_fsdp_optimizer", trainer_state.save_optimizer)
    wrap_function_wrapper(module, "load_fsdp_optimizer", trainer_state.load_optimizer)
    wrap_function_wrapper(
        module.Trainer, "_load_from_checkpoint", trainer_state.load_from_checkpoint
    )
    wrap_function_wrapper(module.Trainer, "train", supervise)
    wrap_function_wrapper(module.Trainer, "create_accelerator_and_postprocess", introduce)
    wrap_function_wrapper(module.Trainer, "_build_accelerator_args", keep_defaults_out)
    wrap_function_wrapper(module, "update_fsdp_plugin_peft", keep_wrap_policy)
    wrap_function_wrapper(module.Trainer, "save_model", always_write_weights)


def _refuse_model_parallelism(settings: Settings) -> None:
    """Refuses tensor and context parallelism, which accelerate cannot give Trainer rightly.

    It cannot split transformers' layers, and drops the mask of a row that it splits.
    """
    for key in MODEL_PARALLEL_SIZES:
        if (size := getattr(settings, key)) > 1:
            message, hint = f"Trainer would train wrongly with {key}: {size}", f"pass --{key} 1"
            raise LauncherError.of("cannot-work", message, settings.origin(key), hint=hint)
