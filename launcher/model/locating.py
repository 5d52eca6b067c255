"""Whether a model's name can lead anywhere. This imports no large library."""

import os
from contextlib import suppress
from pathlib import Path

from launcher.config.options import HUB_NAME
from launcher.diagnostics import LauncherError, did_you_mean_path
from launcher.runs.files import finish_replacing


def refuse_a_wrong_path(name: str, noun: str = "model") -> None:
    with suppress(OSError):
        finish_replacing(Path(name))
    if os.path.exists(name):
        return
    is_a_path = not HUB_NAME.fullmatch(name) or name.endswith(".json")
    in_a_folder = "/" in name and os.path.isdir(Path(name).parent)
    hint = did_you_mean_path(name)
    if not (is_a_path or in_a_folder or hint):
        return
    if not (is_on_the_hub := not is_a_path and _is_on_the_hub(name)):
        silence = ", and the Hub does not answer" * (is_on_the_hub is None)
        raise LauncherError.of("no-model", f"there is no {noun} at {name}{silence}", hint=hint)


def _is_on_the_hub(name: str) -> bool | None:
    """A folder here may be called like an owner there. None if the Hub cannot be asked."""
    from huggingface_hub import constants, repo_exists

    if Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").exists():
        return True
    with suppress(Exception):
        return repo_exists(name)
    return None
