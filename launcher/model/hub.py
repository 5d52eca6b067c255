"""Models on the Hub: their names, their files, and the true cause when one fails to load.

Both transformers and the Hub's client pass over an optional file that they fail to fetch. So the
files are fetched here first, and held to the repository's own list of them.
"""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from traceback import extract_tb

from huggingface_hub import (
    get_cached_repo_tree,
    hf_hub_download,
    is_offline_mode,
    list_repo_files,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
)

from launcher.config.options import HUB_NAME
from launcher.diagnostics import LauncherError, did_you_mean_path
from launcher.runs.failure import NO_ROOM
from launcher.runs.files import finish_replacing

_DISK_ERRORS = (*NO_ROOM, errno.EROFS, errno.EACCES)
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
        causes = list(_with_its_causes(failure))
        # The libraries report a full disk, say, as a model that is not there.
        of_the_disk = [each for each in causes if getattr(each, "errno", None) in _DISK_ERRORS]
        if not of_the_disk and (silence := _silence_of_the_hub(causes)):
            raise _unreachable(what, silence) from None
        cause = _first_line(of_the_disk[0] if of_the_disk else failure)
        # transformers refuses such code with a plain ValueError, so only its origin tells.
        if extract_tb(failure.__traceback__)[-1].name == "resolve_trust_remote_code":
            cause, hint = "it runs code of its own", "read that code, then pass --trust_remote_code"
        raise LauncherError.of("no-model", f"cannot load {what}: {cause}", hint=hint) from None


def _silence_of_the_hub(causes: list[BaseException]) -> str | None:
    """Why the Hub gave no answer about the model, if that is what went wrong."""
    for cause in causes:
        if isinstance(cause, HfHubHTTPError):
            status = cause.response.status_code
            is_passing = status in _TRY_LATER or status >= HTTPStatus.INTERNAL_SERVER_ERROR
            return f"the Hub answers {status}" if is_passing else None
    for cause in reversed(causes):
        # By name, since the client's releases use different HTTP libraries.
        if any(kind.__name__ == "TransportError" for kind in type(cause).__mro__):
            return f"the Hub cannot be reached ({_first_line(cause) or type(cause).__name__})"
    if not any(isinstance(each, LocalEntryNotFoundError | OfflineModeIsEnabled) for each in causes):
        return None
    if is_offline_mode():
        return "HF_HUB_OFFLINE is set, and it is neither in a folder here nor in the cache"
    return f"the Hub cannot be reached ({_first_line(causes[-1])})"


def _unreachable(what: str, silence: str) -> HubUnreachable:
    hint = "try again later, or set HF_HUB_OFFLINE=1 if the cache has the model"
    if is_offline_mode():
        hint = "check the name, and fetch it with `hf download` where the Hub can be reached"
    return HubUnreachable.of("hub-unreachable", f"cannot load {what}: {silence}", hint=hint)


def _with_its_causes(failure: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while failure and id(failure) not in seen:
        seen.add(id(failure))
        yield failure
        failure = failure.__cause__ or failure.__context__


def _first_line(failure: BaseException) -> str:
    return str(failure).strip().partition("\n")[0]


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


def download_files(name: str, revision: str | None, patterns: Iterable[str], hint: str) -> Path:
    """Fetches every file that matches, and returns their folder, which is named after the commit.

    Offline and with no list of files, the cache is all that is known.
    """
    with wrap_load_errors(name, hint=hint):
        folder = Path(snapshot_download(name, revision=revision, allow_patterns="config.json"))
    wanted = [
        file
        for file in hub_file_list(name, folder.name) or ()
        if any(_matches(file, pattern) for pattern in patterns) and not (folder / file).exists()
    ]
    if wanted and is_offline_mode():
        raise _not_in_the_cache(name, folder.name, wanted)
    for file in wanted:
        with wrap_load_errors(f"{file} of {name}"):
            hf_hub_download(name, file, revision=folder.name)
    return folder


def hub_file_list(name: str, commit: str) -> list[str] | None:
    """All files of a commit. It is None only offline, if the cache has never seen the list."""
    with suppress(CachedRepoTreeNotFoundError):
        return sorted(each.path for each in get_cached_repo_tree(name, revision=commit))
    if is_offline_mode():
        return None
    with wrap_load_errors(f"the list of files of {name}"):
        return list_repo_files(name, revision=commit)


def hub_has_file(name: str, commit: str, file: str) -> bool:
    """Whether the commit has this file. It raises `HubUnreachable` if that cannot be known."""
    if (files := hub_file_list(name, commit)) is not None:
        return file in files
    if (cached := try_to_load_from_cache(name, file, revision=commit)) is None:
        raise _not_in_the_cache(name, commit, [file])
    return isinstance(cached, str)  # the cache also notes the files that the Hub does not have


def require_known(name: str, commit: str, file: str) -> None:
    """Refuses to go on without a file that decides the result, unless it is known to be absent."""
    hub_has_file(name, commit, file)


def _matches(file: str, pattern: str) -> bool:
    """As a glob does, where `*` does not reach into a folder."""
    return file.count("/") == pattern.count("/") and PurePosixPath(file).match(pattern)


def _not_in_the_cache(name: str, commit: str, files: list[str]) -> HubUnreachable:
    message = f"HF_HUB_OFFLINE is set, and the cache lacks {', '.join(files)} of {name}"
    hint = f"run `hf download {name} --revision {commit}` where the Hub can be reached"
    return HubUnreachable.of("hub-unreachable", message, hint=hint)
