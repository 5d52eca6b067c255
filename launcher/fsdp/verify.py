"""Holding the live model to its claims, on every rank. The plugin plays no part."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from statistics import fmean

from torch import nn

from launcher.config.settings import Settings
from launcher.diagnostics import Diagnostic, VerificationError, error, spelled
from launcher.fsdp.claims import CLAIMS, NOT_YET, Claim, Live
from launcher.fsdp.observe import Observation, observe
from launcher.fsdp.ranks import from_every_rank

_HINTS = {
    "parallelism_config_tp_size": "only a model that is already split over those ranks uses them; "
    "leave the setting out",
    "parallelism_config_cp_size": "rows are split only inside accelerator.maybe_context_parallel, "
    "with sdpa attention",
}
_HINT = "something wrapped or changed the model apart from the settings"


@dataclass(frozen=True)
class Verdict:
    observed: Observation
    differences: tuple[Diagnostic, ...]
    pending: tuple[str, ...]  # settings that show only in a forward pass
    seconds: float  # without the wait for ranks that are still loading


def verify(model: nn.Module, settings: Settings, claims: Iterable[Claim] = CLAIMS) -> Verdict:
    """Call on every rank; all raise together."""
    began = time.perf_counter()
    observed = observe(model)
    seconds = time.perf_counter() - began
    live = Live(model, settings, observed, fmean(from_every_rank(observed.parameter_share)))
    began = time.perf_counter()
    pairs = {claim: pair for claim in claims if (pair := claim.compare(live))}
    mine = {
        claim.aspect: _difference(claim, expected, seen, settings)
        for claim, (expected, seen) in pairs.items()
        if seen is not NOT_YET and seen != expected
    }
    seconds += time.perf_counter() - began
    anyones = {
        key: each for ranks in reversed(from_every_rank(mine)) for key, each in ranks.items()
    }
    differences = hold_to(settings, *anyones.values())
    pending = tuple(claim.keys[0] for claim, (_, seen) in pairs.items() if seen is NOT_YET)
    return Verdict(observed, differences, pending, seconds)


def hold_to(settings: Settings, *differences: Diagnostic) -> tuple[Diagnostic, ...]:
    """Raises, or under `--verify warn` returns them as warnings."""
    if differences and settings.verify == "error":
        raise VerificationError(*differences)
    return tuple(replace(each, severity="warning") for each in differences)


def _difference(claim: Claim, expected: object, seen: object, settings: Settings) -> Diagnostic:
    first, *others = claim.keys
    keys = [first, *(key for key in others if settings.given(key))]
    return error(
        "not-what-runs",
        f"{', '.join(keys)}: {claim.aspect} should be {spelled(expected)}, "
        f"and the live model has {spelled(seen)}",
        *(settings.origin(key) for key in keys if key in settings.history),
        hint=f"{_HINTS.get(first, _HINT)}; --verify warn goes on",
    )
