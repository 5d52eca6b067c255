"""Models on the Hub: their names, their files, and the true cause when one fails to load.

Both transformers and the Hub's client pass over an optional file that they fail to fetch. So the
files are fetched here first, and held to the repository's own list of them.
"""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from traceback import extract_tb
from typing import Any
from unittest.mock import patch

import huggingface_hub as hf
from huggingface_hub import constants, errors

from launcher.config.options import HUB_NAME
from launcher.diagnostics import LauncherError, did_you_mean_path
from launcher.runs.failure import NO_ROOM
from launcher.runs.files import finish_replacing
from launcher.storage.bucket import (
    exists,
    path_of,
)

READ_THE_CODE = "read that code, then pass --trust_remote_code"
_DISK_ERRORS = (*NO_ROOM, errno.EROFS, errno.EACCES)
_NOT_CACHED = (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled)
_TRY_LATER = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class HubUnreachable(LauncherError):
    """The Hub gave no answer, so nothing is known of what it holds."""


@contextmanager
def wrap_load_errors(what: str, hint: str | None = None) -> Iterator[None]:
    try:
        yield
    except LauncherError:
        raise
    except Exception as failure:  # transformers and the Hub's client raise many kinds
        causes = _causes(failure)
        # The libraries report a full disk, say, as a model that is not there.
        of_the_disk = [each for each in causes if getattr(each, "errno", None) in _DISK_ERRORS]
        if not of_the_disk and (outage := _outage(causes)):
            raise _unreachable(what, outage) from None
        cause = _first_line(of_the_disk[0] if of_the_disk else failure)
        # transformers refuses such code with a plain ValueError, so only its origin tells.
        if extract_tb(failure.__traceback__)[-1].name == "resolve_trust_remote_code":
            cause, hint = "it runs code of its own", READ_THE_CODE
        raise LauncherError.of("no-model", f"cannot load {what}: {cause}", hint=hint) from None


def refuse_a_wrong_path(name: str, noun: str = "model") -> None:
    """Refuses, before torch is imported, a mistyped path that the Hub has no model for either."""
    with suppress(OSError):
        finish_replacing(path_of(name))
    if exists(name) if noun == "model" else os.path.exists(name):
        return
    message, hint = f"there is no {noun} at {name}", did_you_mean_path(name)
    if HUB_NAME.fullmatch(name) and not name.endswith(".json"):
        looks_local = hint or ("/" in name and os.path.isdir(Path(name).parent))
        cached = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
        try:  # a folder here may be called like an owner there
            if not looks_local or cached.exists() or hf.repo_exists(name):
                return
        except Exception:
            message += ", and the Hub does not answer"
    raise LauncherError.of("no-model", message, hint=hint)


def download_files(name: str, revision: str | None, patterns: Iterable[str], hint: str) -> Path:
    """Fetches every file that matches, and returns their folder, which is named after the commit.

    Offline and with no list of files, the cache is all that is known.
    """
    with wrap_load_errors(name, hint=hint):
        options = {"revision": revision, "allow_patterns": "config.json"}
        folder = Path(or_from_the_cache(hf.snapshot_download, name, **options))
    wanted = [
        file
        for file in file_list(name, folder.name) or ()
        if any(_matches(file, pattern) for pattern in patterns) and not (folder / file).exists()
    ]
    if wanted and hf.is_offline_mode():
        raise _not_in_the_cache(name, folder.name, wanted)
    for file in wanted:
        with wrap_load_errors(f"{file} of {name}"):
            hf.hf_hub_download(name, file, revision=folder.name)
    return folder


def or_from_the_cache(load: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Calls a loader, and in an outage again on the cache alone, which older clients do not."""
    try:
        return load(*arguments, **options)
    except Exception as failure:
        if _outage(_causes(failure)):
            # transformers 5.17 looks for an adapter online, whatever `local_files_only` says.
            with suppress(OSError), patch.object(constants, "HF_HUB_OFFLINE", True):
                return load(*arguments, **options, local_files_only=True)
        raise


def file_list(name: str, commit: str) -> list[str] | None:
    """Returns all files of a commit, or None if we are offline and the cache has no list."""
    with suppress(errors.CachedRepoTreeNotFoundError):
        return sorted(each.path for each in hf.get_cached_repo_tree(name, revision=commit))
    if hf.is_offline_mode():
        return None
    with wrap_load_errors(f"the list of files of {name}"):
        return hf.list_repo_files(name, revision=commit)


def has_file(name: str, commit: str, file: str) -> bool:
    """Whether the commit has this file. It raises `HubUnreachable` if that cannot be known."""
    if (files := file_list(name, commit)) is not None:
        return file in files
    if (cached := hf.try_to_load_from_cache(name, file, revision=commit)) is None:
        raise _not_in_the_cache(name, commit, [file])
    return isinstance(cached, str)  # the cache also notes the files that the Hub does not have


def _matches(file: str, pattern: str) -> bool:
    """Whether the file matches as in a glob, where `*` does not reach into a folder."""
    return file.count("/") == pattern.count("/") and PurePosixPath(file).match(pattern)


def _not_in_the_cache(name: str, commit: str, files: list[str]) -> HubUnreachable:
    message = f"HF_HUB_OFFLINE is set, and the cache lacks {', '.join(files)} of {name}"
    hint = f"run `hf download {name} --revision {commit}` where the Hub can be reached"
    return HubUnreachable.of("hub-unreachable", message, hint=hint)


def _outage(causes: list[BaseException]) -> str | None:
    """Returns why the Hub gave no answer about the model, if that is what went wrong."""
    for cause in causes:
        if isinstance(cause, errors.HfHubHTTPError):
            status = cause.response.status_code
            is_passing = status in _TRY_LATER or status >= HTTPStatus.INTERNAL_SERVER_ERROR
            return f"the Hub answers {status}" if is_passing else None
    for cause in reversed(causes):
        # By name, since the client's releases use different HTTP libraries.
        if any(kind.__name__ == "TransportError" for kind in type(cause).__mro__):
            return f"the Hub cannot be reached ({_first_line(cause) or type(cause).__name__})"
    if not any(isinstance(each, _NOT_CACHED) for each in causes):
        return None
    if hf.is_offline_mode():
        return "HF_HUB_OFFLINE is set, and it is neither in a folder here nor in the cache"
    return f"the Hub cannot be reached ({_first_line(causes[-1])})"


def _unreachable(what: str, outage: str) -> HubUnreachable:
    hint = "try again later, or set HF_HUB_OFFLINE=1 if the cache has the model"
    if hf.is_offline_mode():
        hint = "check the name, and fetch it with `hf download` where the Hub can be reached"
    return HubUnreachable.of("hub-unreachable", f"cannot load {what}: {outage}", hint=hint)


def _causes(failure: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while failure and failure not in chain:
        chain.append(failure)
        failure = failure.__cause__ or failure.__context__
    return chain


def _first_line(failure: BaseException) -> str:
    return str(failure).strip().partition("\n")[0]
