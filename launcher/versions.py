"""The versions that decide what a run computes."""

from importlib.metadata import version

__version__ = "0.1.0"
_LIBRARIES = ("torch", "accelerate", "transformers", "tokenizers", "datasets")


def library_versions() -> dict[str, str]:
    return {"fsdp-launcher": __version__, **{name: version(name) for name in _LIBRARIES}}


def versions_that_compute() -> dict[str, str]:
    """Those that machines must share. Of the others only the tokens count."""
    found = {name: version(name) for name in ("torch", "accelerate", "transformers")}
    return {"fsdp-launcher": __version__, **found}
