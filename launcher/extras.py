"""Optional dependencies."""

from importlib import import_module
from typing import Any

from launcher.diagnostics import LauncherError


def import_extra(module: str, *, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as missing:
        message = f"this needs {missing.name}, which is not installed"
        hint = f"pip install 'fsdp-launcher[{extra}]'"
        raise LauncherError.of("missing-extra", message, hint=hint) from None
