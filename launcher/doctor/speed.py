"""Checks of speed: each rank's matrix products, the collectives, and each link."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median_high, median_low
from typing import TypeVar

import torch
import torch.distributed as dist

from launcher.config.settings import Settings
from launcher.distributed.utils import all_gather_numbers, all_gather_object
from launcher.doctor.findings import Finding, failed, passed, skipped
from launcher.doctor.patient import Patient
from launcher.train.metrics import peak_flops

K = TypeVar("K")
Link = tuple[int, int]

_SMALLEST_MATRIX, _LARGEST_MATRIX = 256, {"cpu": 256, "cuda": 8192}
_SECONDS_A_PRODUCT = 0.01  # long enough for the launch not to count
_MESSAGE_BYTES = {"cpu": 2**22, "cuda": 2**28}
_SECONDS_A_ROUND, _MOST_ROUNDS = 0.3, 6
# Shares of the usual speed below which something is slow. CPU ranks share their cores.
_SLOW_RANK, _SLOW_LINK, _OF_THE_DATA_SHEET = {"cpu": 0.4, "cuda": 0.75}, 0.3, 0.4


def matrix_speed(patient: Patient) -> Finding:
    """All at once, as in training: heat and power limits show only then."""
    device, least = patient.device, _SLOW_RANK[patient.device]
    matrix = _matrix_for(patient)
    knows_peak = device == "cuda" and patient.dtype is not torch.float32
    peaks = all_gather_object(peak_flops(torch.cuda.get_device_name()) if knows_peak else None)

    def measure() -> dict[int, float]:
        return dict(enumerate(all_gather_numbers(_flops(matrix))[0]))

    def slow_among(speeds: Mapping[int, float]) -> list[int]:
        usual = median_high(speeds.values())
        floors = [max(least * usual, _OF_THE_DATA_SHEET * (peak or 0)) for peak in peaks]
        return [rank for rank, speed in speeds.items() if speed < floors[rank]]

    speeds, slow = _best_of_rounds(measure, slow_among)
    flops, usual = list(speeds.values()), f"{median_high(speeds.values()) / 1e9:,.0f} GFLOP/s"
    if slow:
        who = ", ".join(f"{patient.name_of(rank)} ({flops[rank] / 1e9:,.0f})" for rank in slow)
        fix = "look for another process on it, and for heat or a power limit in `nvidia-smi -q`"
        sheet = f", and its data sheet {peak / 1e9:,.0f}" if (peak := peaks[slow[0]]) else ""
        return failed(f"slow: {who}; the median is {usual}{sheet}", fix, flops=flops, slow=slow)
    if len(flops) == 1 and not peaks[0]:
        return skipped(f"{usual}, and nothing to compare it with", flops=flops)
    return passed(f"{usual} a rank, the slowest {min(flops) / 1e9:,.0f}", flops=flops)


def bandwidth(patient: Patient) -> Finding:
    """Bus bandwidth, as nccl-tests count it. The values that arrive are checked too."""
    ranks, rank, device = dist.get_world_size(), dist.get_rank(), patient.device
    if ranks == 1:
        return skipped("there is one rank")
    part = torch.empty(_MESSAGE_BYTES[device] // 4 // ranks, device=device)
    whole, numbers = part.repeat(ranks), torch.arange(ranks, device=device)
    collectives = {  # each with where its result lands, what that is, and its trips round the ring
        "all_gather": (partial(dist.all_gather_into_tensor, whole, part), whole, numbers, 1),
        "reduce_scatter": (
            partial(dist.reduce_scatter_tensor, part, whole),
            part,
            numbers.sum(),
            1,
        ),
        "all_reduce": (partial(dist.all_reduce, whole), whole, numbers.sum(), 2),
    }
    speeds = {}
    for name, (collective, result, expected, trips) in collectives.items():
        part.fill_(rank), whole.fill_(rank), collective()
        wrong = all_gather_object(bool((expected != result.view(expected.numel(), -1).T).any()))
        if any(wrong):
            fix = "try NCCL_P2P_DISABLE=1; if that helps, turn PCI ACS or the IOMMU off"
            return failed(f"{name} gave {patient.name_of(wrong.index(True))} wrong values", fix)
        (seconds,) = all_gather_numbers(min(_seconds(collective, device) for _ in range(3)))
        speeds[name] = trips * whole.nbytes * (ranks - 1) / ranks / max(seconds)
    detail = ", ".join(f"{name} {speed / 1e9:.2f} GB/s" for name, speed in speeds.items())
    return passed(detail, bytes_per_second=speeds)


def links(patient: Patient) -> Finding:
    kinds = [kind for kind in _links_by_kind(patient.settings) if len(kind) > 1]
    if not kinds:
        return skipped("there are no two links of a kind to compare")
    message = torch.zeros(_MESSAGE_BYTES[patient.device] // 4, device=patient.device)

    def measure() -> dict[Link, float]:
        mine: dict[Link, float] = {}
        for turn in (turn for kind in kinds for turn in _in_turns(kind)):
            all_gather_numbers(0)
            mine |= {link: _link_speed(link, message) for link in turn if dist.get_rank() in link}
        return {link: speed for each in all_gather_object(mine) for link, speed in each.items()}

    def slow_among(speeds: Mapping[Link, float]) -> list[Link]:
        # The low median, since a bridge may join half the GPUs in pairs.
        usual = [
            (median_low if len(kind) > 2 else max)(map(speeds.__getitem__, kind)) for kind in kinds
        ]
        pairs = zip(kinds, usual, strict=True)
        slow = [link for kind, speed in pairs for link in kind if speeds[link] < _SLOW_LINK * speed]
        return [] if patient.device == "cuda" and _join_islands(slow, patient.settings) else slow

    speeds, slow = _best_of_rounds(measure, slow_among)
    measured = {f"{a}-{b}": speed for (a, b), speed in speeds.items()}
    span = f"{min(speeds.values()) / 1e9:.2f} to {max(speeds.values()) / 1e9:.2f} GB/s"
    if slow:
        which = ", ".join(" to ".join(map(patient.name_of, link)) for link in slow)
        fix = "check its cable and adapter with `nvidia-smi topo -m`, `ibstat` or `ethtool`"
        return failed(f"slow: {which}; all carry {span}", fix, bytes_per_second=measured)
    return passed(f"{len(speeds)} links carry {span}", bytes_per_second=measured)


def _best_of_rounds(
    measure: Callable[[], dict[K, float]], slow_among: Callable[[Mapping[K, float]], list[K]]
) -> tuple[dict[K, float], list[K]]:
    """Noise only ever slows, so what looks slow gets more chances."""
    best = measure()
    for _ in range(1, _MOST_ROUNDS):
        best = {key: max(speed, best[key]) for key, speed in measure().items()}
        if not slow_among(best):
            break
    return best, slow_among(best)


def slowest_flops(patient: Patient) -> float:
    """Returns the FLOP/s of the slowest rank's matrix products."""
    return min(all_gather_numbers(_flops(_matrix_for(patient)))[0])


def _matrix_for(patient: Patient) -> torch.Tensor:
    """Returns a matrix that keeps the fastest device busy, and is no larger than that needs."""
    size, device = _SMALLEST_MATRIX, patient.device
    while True:
        matrix = torch.randn(size, size, device=device, dtype=patient.dtype)
        if size == _LARGEST_MATRIX[device]:
            return matrix
        seconds = min(_seconds(partial(torch.matmul, matrix, matrix), device) for _ in range(3))
        if min(all_gather_numbers(seconds)[0]) > _SECONDS_A_PRODUCT:
            return matrix
        size *= 2


def _flops(matrix: torch.Tensor) -> float:
    began, products = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < _SECONDS_A_ROUND:
        torch.matmul(matrix, matrix)[0, 0].item()
        products += 1
    return products * 2 * len(matrix) ** 3 / seconds


def _seconds(action: Callable[[], object], device: str) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    began = time.perf_counter()
    action()
    wait()
    return time.perf_counter() - began


def _links_by_kind(settings: Settings) -> list[list[Link]]:
    """Neighbours inside a machine, and ranks in the same place on neighbouring machines."""
    ranks, each = settings.num_processes, settings.ranks_per_machine
    inside = ((rank, rank - rank % each + (rank + 1) % each) for rank in range(ranks))
    between = ((rank, (rank + each) % ranks) for rank in range(ranks))
    return [
        sorted({(min(a, b), max(a, b)) for a, b in kind if a != b}) for kind in (inside, between)
    ]


def _join_islands(slow: list[Link], settings: Settings) -> bool:
    """Bridges join GPUs in twos or fours, and just the links between those go over PCIe."""
    inside = _links_by_kind(settings)[0]
    return any(slow == [(a, b) for a, b in inside if a // size != b // size] for size in (2, 4))


def _in_turns(all_links: list[Link]) -> list[list[Link]]:
    """No rank has two links in one turn."""
    turns: list[list[Link]] = []
    for link in all_links:
        free = (turn for turn in turns if set(link).isdisjoint(r for each in turn for r in each))
        if (turn := next(free, None)) is None:
            turns.append(turn := [])
        turn.append(link)
    return turns


def _link_speed(link: Link, message: torch.Tensor) -> float:
    def there_and_back() -> None:
        for sender, receiver in (link, link[::-1]):
            dist.send(message, receiver) if dist.get_rank() == sender else dist.recv(
                message, sender
            )

    return 2 * message.nbytes / min(_seconds(there_and_back, message.device.type) for _ in range(3))
