"""Train with accelerate and FSDP. Every setting is applied, or refused by name.

Importing this package imports no torch and patches nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launcher.api import (
        LauncherError,
        Run,
        Settings,
        VerificationError,
        accelerator,
        fit,
        fsdp_plugin,
        resolve,
        resumable,
        verify,
    )

__all__ = [
    "LauncherError",
    "Run",
    "Settings",
    "VerificationError",
    "accelerator",
    "fit",
    "fsdp_plugin",
    "resolve",
    "resumable",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module("launcher.api"), name)
    raise AttributeError(f"module 'launcher' has no attribute {name!r}")
