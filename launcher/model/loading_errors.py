"""The true cause of a library's failure to load a model, as a diagnostic."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from huggingface_hub import is_offline_mode
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, OfflineModeIsEnabled

from launcher.diagnostics import LauncherError
from launcher.runs.failure import NO_ROOM

_DISK_ERRORS = (*NO_ROOM, errno.EROFS, errno.EACCES)
_TRY_LATER = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class HubUnreachable(LauncherError):
    """The Hub gave no answer, so nothing is known of what it holds."""


@contextmanager
def explained(what: str, hint: str | None = None) -> Iterator[None]:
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
        if "trust_remote_code" in str(failure):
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
