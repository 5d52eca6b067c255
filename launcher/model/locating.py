"""Whether a model's name can lead anywhere. This imports no large library."""

import os
from contextlib import suppress
from pathlib import Path

from launcher.config.options import HUB_NAME
from launcher.diagnostics import LauncherError, did_you_mean_path


def refuse_a_wrong_path(name: str, noun: str = "model") -> None:
    if os.path.exists(name):
        return
    is_a_path = not HUB_NAME.fullmatch(name) or name.endswith(".json")
    in_a_folder = "/" in name and os.path.isdir(Path(name).parent)
    hint = did_you_mean_path(name)
    if is_a_path or ((in_a_folder or hint) and not _may_be_on_the_hub(name)):
        raise LauncherError.of("no-model", f"there is no {noun} at {name}", hint=hint)


def _may_be_on_the_hub(name: str) -> bool:
    """A folder here may be called like an owner there."""
    from huggingface_hub import constants, repo_exists

    if Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").exists():
        return True
    with suppress(Exception):  # offline, or the Hub does not answer
        return repo_exists(name)
    return False
