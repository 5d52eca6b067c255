"""accelerate's environment variables as a layer."""

import os
from collections.abc import Mapping

from launcher.config.layers import Layer
from launcher.config.options import Option
from launcher.config.settings import DYNAMO, FSDP, KEYS, KEYS_BY_ANY_NAME, PARALLELISM
from launcher.diagnostics import Origin, Source, did_you_mean, warning

_OUR_PREFIXES = ("FSDP_", "PARALLELISM_CONFIG_")
# accelerate would let these beat the arguments of a script.
_NEVER_APPLIED = (
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
    "ACCELERATE_TORCH_DEVICE",
    "ACCELERATE_USE_DEEPSPEED",
    "ACCELERATE_USE_MEGATRON_LM",
)


def _variable(option: Option) -> str | None:
    prefix = {FSDP: "", PARALLELISM: "", DYNAMO: "ACCELERATE_"}.get(option.section or "")
    return option.variable or (None if prefix is None else prefix + option.name.upper())


VARIABLES = {name: option for option in KEYS.values() if (name := _variable(option))}


def steers_accelerate(name: str) -> bool:
    return (
        name in VARIABLES
        or name in (*_NEVER_APPLIED, "ACCELERATE_USE_PARALLELISM_CONFIG")
        or name.startswith(_OUR_PREFIXES)
    )


def take_variables() -> dict[str, str]:
    return {name: os.environ.pop(name) for name in list(os.environ) if steers_accelerate(name)}


_exported: dict[str, str] = {}
_displaced: dict[str, str] = {}


def export(variables: Mapping[str, str]) -> None:
    """Replace accelerate's variables in this process, remembering what the user had set."""
    _displaced.update(users_variables())
    take_variables()
    os.environ.update(variables)
    _exported.update(variables)


def users_variables() -> dict[str, str]:
    """The variables without our own exports, which must not leak into the next resolution."""
    current = {name: value for name, value in os.environ.items() if steers_accelerate(name)}
    return _displaced | dict(current.items() - _exported.items())


def read_environment(environ: Mapping[str, str], *, beside_profile: bool) -> Layer:
    layer = Layer(Source.ENVIRONMENT, KEYS_BY_ANY_NAME)
    for name, value in sorted(environ.items()):
        if not (value and steers_accelerate(name)):
            continue
        origin, option = Origin(Source.ENVIRONMENT, name), VARIABLES.get(name)
        if option and not beside_profile:
            layer.read(option.name, value, origin)
        elif option:
            message = f"{name}={value} is set aside, because there is a profile"
            hint = f"unset it, or pass --{option.name}"
            layer.diagnostics.append(warning("set-aside", message, origin, hint=hint))
        elif name != "ACCELERATE_USE_PARALLELISM_CONFIG":  # the sizes speak for themselves
            message = f"{name}={value} is set aside: it is not one of the settings"
            nearest = did_you_mean(name, VARIABLES) if name.startswith(_OUR_PREFIXES) else None
            layer.diagnostics.append(
                warning("set-aside", message, origin, hint=nearest or "unset it")
            )
    return layer
