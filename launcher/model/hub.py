"""A repository's files on the Hub. A file is absent only if the Hub has said so.

Both transformers and the Hub's client pass over an optional file that they fail to fetch. So the
files are fetched here first, and held to the repository's own list of them.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from huggingface_hub import (
    get_cached_repo_tree,
    hf_hub_download,
    is_offline_mode,
    list_repo_files,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import CachedRepoTreeNotFoundError

from launcher.model.loading_errors import HubUnreachable, explained


def download(name: str, revision: str | None, patterns: Iterable[str], hint: str) -> Path:
    """Fetches every file that matches, and returns their folder, which is named after the commit.

    Offline and with no list of files, the cache is all that is known.
    """
    with explained(name, hint=hint):
        folder = Path(snapshot_download(name, revision=revision, allow_patterns="config.json"))
    wanted = [
        file
        for file in file_list(name, folder.name) or ()
        if any(_matches(file, pattern) for pattern in patterns) and not (folder / file).exists()
    ]
    if wanted and is_offline_mode():
        raise _not_in_the_cache(name, folder.name, wanted)
    for file in wanted:
        with explained(f"{file} of {name}"):
            hf_hub_download(name, file, revision=folder.name)
    return folder


def file_list(name: str, commit: str) -> list[str] | None:
    """All files of a commit. It is None only offline, if the cache has never seen the list."""
    with suppress(CachedRepoTreeNotFoundError):
        return sorted(each.path for each in get_cached_repo_tree(name, revision=commit))
    if is_offline_mode():
        return None
    with explained(f"the list of files of {name}"):
        return list_repo_files(name, revision=commit)


def has_file(name: str, commit: str, file: str) -> bool:
    """Whether the commit has this file. It raises `HubUnreachable` if that cannot be known."""
    if (files := file_list(name, commit)) is not None:
        return file in files
    if (cached := try_to_load_from_cache(name, file, revision=commit)) is None:
        raise _not_in_the_cache(name, commit, [file])
    return isinstance(cached, str)  # the cache also notes the files that the Hub does not have


def require_known(name: str, commit: str, file: str) -> None:
    """Refuses to go on without a file that decides the result, unless it is known to be absent."""
    has_file(name, commit, file)


def _matches(file: str, pattern: str) -> bool:
    """As a glob does, where `*` does not reach into a folder."""
    return file.count("/") == pattern.count("/") and PurePosixPath(file).match(pattern)


def _not_in_the_cache(name: str, commit: str, files: list[str]) -> HubUnreachable:
    message = f"HF_HUB_OFFLINE is set, and the cache lacks {', '.join(files)} of {name}"
    hint = f"run `hf download {name} --revision {commit}` where the Hub can be reached"
    return HubUnreachable.of("hub-unreachable", message, hint=hint)
