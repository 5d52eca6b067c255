"""What a resumed run must share with its checkpoint."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from launcher.diagnostics import Diagnostic, error
from launcher.runs.checkpoints import Checkpoint

Identity = Mapping[str, Any]  # of JSON values
Objections = Callable[[Checkpoint], Iterable[Diagnostic]]

START_OVER = "choose another --output_dir, or pass --overwrite_output_dir to start over"


def differences(
    identity: Identity, checkpoint: Checkpoint, assumed: Identity | None = None
) -> Iterator[Diagnostic]:
    """A key that the checkpoint lacks is newer than its release, and passes unless `assumed`."""
    saved = {**(assumed or {}), **checkpoint.manifest()["identity"]}
    for key, value in identity.items():
        if saved.get(key, value) != value:
            message = f"{checkpoint.path} has another {key}: {saved[key]}, not {value}"
            yield error("other-job", message, hint=START_OVER)
