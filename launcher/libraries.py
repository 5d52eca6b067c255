"""The libraries that we use: the versions that decide what a run computes, and optional extras."""

import sys
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any, cast

from launcher.diagnostics import LauncherError

__version__ = "0.1.0"


def library_versions() -> dict[str, str]:
    return versions_that_compute() | {name: version(name) for name in ("tokenizers", "datasets")}


def versions_that_compute() -> dict[str, str]:
    """Returns the versions that machines must share. Of the others, only their tokens matter."""
    found = {name: version(name) for name in ("torch", "accelerate", "transformers")}
    return {"fsdp-launcher": __version__, **found}


def hide_from_transformers(package: str) -> None:
    """Makes `package` look uninstalled until `require_extra` asks for it.

    transformers imports torchao whenever it is installed. That prints warnings, and it starts
    CUDA, after which the ranks cannot be forked.
    """
    if "transformers" not in sys.modules:
        cast(Any, sys.modules).setdefault(package, None)


def import_extra(module: str, *, extra: str) -> Any:
    require_extra(module.partition(".")[0], extra=extra)
    try:
        return import_module(module)
    except ModuleNotFoundError as missing:
        raise _missing(missing.name or module, extra) from None


def require_extra(module: str, *, extra: str) -> None:
    """Refuses to go on unless `module` is installed. It does not import the module."""
    if sys.modules.get(module) is None:  # undoes `hide_from_transformers`
        sys.modules.pop(module, None)
    if module not in sys.modules and find_spec(module) is None:
        raise _missing(module, extra)


def _missing(module: str, extra: str) -> LauncherError:
    message = f"this needs {module}, which is not installed"
    return LauncherError.of("missing-extra", message, hint=f"pip install 'fsdp-launcher[{extra}]'")
