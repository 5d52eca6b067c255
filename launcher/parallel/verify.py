"""Verification: that the live model meets its claims, and that all ranks train the same thing."""

import hashlib
import os
import socket
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch.distributed as dist
from rich.text import Text
from torch import nn

from launcher.config.options import Options
from launcher.config.settings import STRATEGY, Settings
from launcher.config.topology import EMULATED_BF16, USE_FP16
from launcher.diagnostics import (
    Diagnostic,
    LauncherError,
    Source,
    VerificationError,
    error,
    spelled,
)
from launcher.distributed.device import Placement
from launcher.distributed.utils import all_gather_object
from launcher.libraries import versions_that_compute
from launcher.parallel.batch_norm import batch_norms
from launcher.parallel.claims import CLAIMS, NOT_YET, Claim, Live
from launcher.parallel.observe import Observation, observe
from launcher.parallel.units import blocks_found, plain_name
from launcher.terminal import counted

_HINTS = {
    "parallelism_config_tp_size": "only a model that is already split over those ranks uses them; "
    "leave the setting out",
    "parallelism_config_cp_size": "sequences are split only inside "
    "accelerator.maybe_context_parallel, with sdpa attention",
}
_HINT = "something wrapped or changed the model apart from the settings"

# The headline shows these already.
_IMPLIED = {"use_fsdp", "distributed_type", "main_process_ip", "main_process_port", "machine_rank"}
_GO_WITHOUT_SAYING = (("num_machines", 1), ("max_restarts", 0))

_PIECE_BYTES, _MOST_TOLD = 2**26, 6


@dataclass(frozen=True)
class Verdict:
    observed: Observation
    differences: tuple[Diagnostic, ...]
    pending: tuple[str, ...]  # settings that show only in a forward pass
    seconds: float  # without the wait for ranks that are still loading
    remarks: tuple[str, ...] = ()  # on what this model needs, for the banner


def verify(model: nn.Module, settings: Settings, claims: Iterable[Claim] = CLAIMS) -> Verdict:
    """Compares the live model with the claims. Call it on every rank; all raise together."""
    began = time.perf_counter()
    observed = observe(model)
    seconds = time.perf_counter() - began
    live = Live(model, settings, observed, fmean(all_gather_object(observed.parameter_share)))
    began = time.perf_counter()
    pairs = {claim: pair for claim in claims if (pair := claim.compare(live))}
    mine = {
        claim.aspect: _difference(claim, expected, seen, settings)
        for claim, (expected, seen) in pairs.items()
        if seen is not NOT_YET and seen != expected
    }
    seconds += time.perf_counter() - began
    anyones = {
        key: each for ranks in reversed(all_gather_object(mine)) for key, each in ranks.items()
    }
    differences = enforce(settings, *anyones.values())
    pending = tuple(claim.keys[0] for claim, (_, seen) in pairs.items() if seen is NOT_YET)
    return Verdict(observed, differences, pending, seconds, tuple(_remarks(model, settings)))


def enforce(settings: Settings, *differences: Diagnostic) -> tuple[Diagnostic, ...]:
    """Raises the differences, or returns them as warnings under `--verify warn`."""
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


def banner(placement: Placement, verdict: Verdict, *, is_second: bool = False) -> Text:
    settings, observed = placement.requested, verdict.observed
    engine = f"FSDP{observed.fsdp_version}" if observed.fsdp_version else "DDP"
    ranks = counted(settings.num_processes, "GPU" if placement.device == "cuda" else "CPU rank")
    lines = [
        f"mesh {observed.mesh}{_more_axes(observed)}, {counted(len(observed.units), 'unit')}, "
        f"{observed.parameter_share:.0%} of {observed.parameters:,} parameters on this rank",
        *verdict.remarks,
        *_origins(settings),
        *(f"adapted: {each.reason}" for each in placement.adapted),
    ]
    if placement.emulates_bf16:
        lines.append(f"{EMULATED_BF16}; {USE_FP16}")
    if settings.num_processes == 1:
        lines.insert(0, "there is one rank, so every strategy runs as NO_SHARD")
    if placement.device == "cpu" and settings.device == "auto":
        lines.append("no GPU was found, so the ranks run on the CPU, over gloo")
    if is_second:  # the trained model's banner says the rest
        engine, lines = f"second model: {engine}", lines[:1]
    return Text.assemble(
        (f"{engine} {observed.fsdp_sharding_strategy} on {ranks}: ", "bold"),
        _state(verdict),
        *(f"\n  {line}" for line in lines),
    )


def _remarks(model: nn.Module, settings: Settings) -> Iterator[str]:
    found = blocks_found(model)
    modules = {plain_name(name): module for name, module in model.named_modules()}
    structural = (name for name, is_structural in (found or {}).items() if is_structural)
    classes = Counter(type(modules[name]).__name__ for name in structural)
    if classes:
        listed = ", ".join(f"{count} x {name}" for name, count in classes.items())
        yield f"units found from the model's structure: {listed}"
    if found == {}:
        yield "the model has no repeated blocks, so its layers are gathered together"
    if (norms := batch_norms(model)) and settings.use_fsdp and settings.data_ranks > 1:
        yield f"the statistics of {counted(len(norms), 'batch norm')} come from all ranks' rows"


def _more_axes(observed: Observation) -> str:
    rows = observed.context_split.ranks if observed.context_split else 1
    sizes = {"layers": observed.tensor_parallel_size, "rows": rows}
    sizes["experts"] = observed.expert_parallel_size
    return "".join(f", {what} split {size} ways" for what, size in sizes.items() if size > 1)


def _state(verdict: Verdict) -> tuple[str, str]:
    if verdict.differences:
        return "NOT as asked", "bold yellow"
    if verdict.pending:
        return f"{', '.join(verdict.pending)} is checked in the first forward pass", "bold"
    return "verified", "bold green"


def _origins(settings: Settings) -> Iterator[str]:
    for key, value in settings.values().items():
        switch = key.removesuffix("_depth")
        twin = key != switch and settings.origin(key) == settings.origin(switch) and value < 2
        idle = key.startswith("fsdp_") and key != STRATEGY and not settings.use_fsdp
        idle |= (key, value) in _GO_WITHOUT_SAYING and not settings.overrode(key)
        is_usual = key != STRATEGY and value == settings.declarations[key].default
        idle |= is_usual and settings.origin(key).source is Source.AUTO
        if settings.given(key) and not (key in _IMPLIED or twin or idle):
            overrode = "".join(
                f", overrode {spelled(entry.value)} from {entry.origin.where}"
                for entry in settings.overrode(key)
            )
            yield f"{key}: {spelled(value) or 'all'}  ({settings.where(key)}{overrode})"


def check_ranks_agree(*resolved: Options) -> None:
    mine = {
        key: value
        for options in resolved
        for key, value in options.values().items()
        if not options.declarations[key].per_machine
    }
    first, *others = all_gather_object(mine)
    differing = {
        key: (rank, theirs[key])
        for rank, theirs in reversed(list(enumerate(others, start=1)))
        for key in first.keys() & theirs.keys()
        if theirs[key] != first[key]
    }
    if differing:
        raise LauncherError(
            *(
                error(
                    "ranks-differ",
                    f"{key} is {spelled(first[key])} on rank 0 and {spelled(value)} on rank {rank}",
                    hint="give every machine the same profile and flags",
                )
                for key, (rank, value) in sorted(differing.items())
            )
        )


def check_machines_agree(
    settings: Settings, facts: Mapping[str, Any], files: Mapping[str, Path]
) -> None:
    """Refuses machines that differ in their libraries, in `facts`, or in the bytes of `files`."""
    if settings.num_machines == 1:
        return
    versions = {f"the version of {name}": each for name, each in versions_that_compute().items()}
    _require_the_same(settings, all_gather_object({**versions, **facts}))
    # One file on a shared disk need not be read: no copy has its inode and its change time.
    stamps = all_gather_object({name: _stamp(path) for name, path in files.items()})
    copies = {
        name: path
        for name, path in sorted(files.items())
        if any(each.get(name) != stamps[0].get(name) for each in stamps)
    }
    local = settings.ranks_per_machine
    shares = all_gather_object(_digests(copies, dist.get_rank() % local, local))
    of_its_machine = [shares[rank - rank % local :][:local] for rank in range(len(shares))]
    wholes = [
        {name: fingerprint(*(share.get(name) for share in each)) for name in each[0]}
        for each in of_its_machine
    ]
    _require_the_same(settings, wholes)


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _require_the_same(settings: Settings, ranks: Sequence[Mapping[str, Any]]) -> None:
    hosts, first = all_gather_object(socket.gethostname()), ranks[0]
    rank = next((rank for rank, theirs in enumerate(ranks) if theirs != first), None)
    if rank is None:
        return
    theirs, who = ranks[rank], f"machine {settings.machine_of(rank)} ({hosts[rank]})"
    lines = [
        f"\n  {key}: {theirs.get(key, 'absent')}, not {first.get(key, 'absent')}"
        for key in {**first, **theirs}
        if (key in first, first.get(key)) != (key in theirs, theirs.get(key))
    ]
    message = f"{who} differs from machine 0 ({hosts[0]}) in{''.join(lines[:_MOST_TOLD])}"
    hint = "give every machine the same files and packages"
    raise LauncherError.of("machines-differ", message, hint=hint)


def _stamp(path: Path) -> tuple[int, ...]:
    state = path.stat()
    return state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns


def _digests(files: Mapping[str, Path], share: int, shares: int) -> dict[str, str]:
    """Hashes this rank's share of each file. A machine's ranks take turns at the pieces."""
    return {
        name: fingerprint(*_pieces(path, (share + index) % shares, shares))
        for index, (name, path) in enumerate(files.items())
    }


def _pieces(path: Path, first: int, stride: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        for start in range(0, os.fstat(file.fileno()).st_size, _PIECE_BYTES)[first::stride]:
            yield hashlib.sha256(os.pread(file.fileno(), _PIECE_BYTES, start)).digest()
