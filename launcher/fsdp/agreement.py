"""Refusing ranks that would train different things under one name."""

import hashlib
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from launcher.config.options import Options
from launcher.config.settings import Settings
from launcher.diagnostics import LauncherError, error, spelled
from launcher.fsdp.ranks import from_every_rank
from launcher.versions import versions_that_compute

_PIECE_BYTES, _MOST_TOLD = 2**26, 6


def check_ranks_agree(*resolved: Options) -> None:
    mine = {
        key: value
        for options in resolved
        for key, value in options.values().items()
        if not options.declarations[key].per_machine
    }
    first, *others = from_every_rank(mine)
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
    """In their libraries, in `facts` and in the bytes of `files`, all named for the message."""
    if settings.num_machines == 1:
        return
    versions = {f"the version of {name}": each for name, each in versions_that_compute().items()}
    _require_the_same(settings, from_every_rank({**versions, **facts}))
    # One file on a shared disk need not be read: no copy has its inode and its change time.
    stamps = from_every_rank({name: _stamp(path) for name, path in files.items()})
    copies = {
        name: path
        for name, path in sorted(files.items())
        if any(each.get(name) != stamps[0].get(name) for each in stamps)
    }
    local = settings.ranks_per_machine
    shares = from_every_rank(_digests(copies, dist.get_rank() % local, local))
    of_its_machine = [shares[rank - rank % local :][:local] for rank in range(len(shares))]
    wholes = [
        {name: fingerprint(*(share.get(name) for share in each)) for name in each[0]}
        for each in of_its_machine
    ]
    _require_the_same(settings, wholes)


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _require_the_same(settings: Settings, ranks: Sequence[Mapping[str, Any]]) -> None:
    hosts, first = from_every_rank(socket.gethostname()), ranks[0]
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
    """A machine's ranks take turns at the pieces."""
    return {
        name: fingerprint(*_pieces(path, (share + index) % shares, shares))
        for index, (name, path) in enumerate(files.items())
    }


def _pieces(path: Path, first: int, stride: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        for start in range(0, os.fstat(file.fileno()).st_size, _PIECE_BYTES)[first::stride]:
            yield hashlib.sha256(os.pread(file.fileno(), _PIECE_BYTES, start)).digest()
