"""Optional dependencies."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from launcher.diagnostics import LauncherError


def import_extra(module: str, *, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as missing:
        raise _missing(missing.name or module, extra) from None


def require_extra(module: str, *, extra: str) -> None:
    """Without importing it."""
    if find_spec(module) is None:
        raise _missing(module, extra)


def _missing(module: str, extra: str) -> LauncherError:
    message = f"this needs {module}, which is not installed"
    return LauncherError.of("missing-extra", message, hint=f"pip install 'fsdp-launcher[{extra}]'")
