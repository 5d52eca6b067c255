"""Checks of the machines: libraries, devices, interfaces, shared memory, and their speed."""

import os
import platform
import shutil
import socket
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from statistics import median_high, median_low
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from packaging.requirements import Requirement

from launcher.config.settings import Settings
from launcher.config.topology import EMULATED_BF16, USE_FP16, count_gpus_without_torch
from launcher.distributed.utils import all_gather_numbers, all_gather_object
from launcher.doctor.context import CheckContext, CheckResult, failed, passed, skipped
from launcher.libraries import library_versions
from launcher.terminal import counted, size
from launcher.train.metrics import peak_flops
from launcher.train.setup import check_compiler

T = TypeVar("T")
Link = tuple[int, int]  # two ranks

_SHARED_MEMORY = Path("/dev/shm")
_LEAST_SHARED = 2**30  # for NCCL's buffers; a container has 64 MiB unless it asks
_MOST_TAKEN = 0.1  # of a GPU, before we allocate anything; our own context takes less
_SMALLEST_MATRIX, _LARGEST_MATRIX = 256, {"cpu": 256, "cuda": 8192}
_SECONDS_A_PRODUCT = 0.01  # long enough for the launch not to count
_MESSAGE_BYTES = {"cpu": 2**22, "cuda": 2**28}
_SECONDS_A_ROUND, _MOST_ROUNDS = 0.3, 6
# Shares of the usual speed below which something is slow. CPU ranks share their cores.
_SLOW_RANK, _SLOW_LINK, _OF_THE_DATA_SHEET = {"cpu": 0.4, "cuda": 0.75}, 0.3, 0.4


def versions(context: CheckContext) -> CheckResult:
    mine = library_versions() | {"python": platform.python_version()}
    if context.device == "cuda":
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        mine |= {"cuda": str(torch.version.cuda), "nccl": nccl}
    first, *others = machines = _of_each_machine(context, mine)
    for number, theirs in enumerate(others, start=1):
        for name in (name for name in first if theirs.get(name) != first[name]):
            detail = f"{name} is {first[name]} on machine 0 and {theirs.get(name)} on {number}"
            return failed(detail, "install the same on every machine", machines=machines)
    installed = distributions(name="fsdp-launcher")
    declared = (line for each in installed for line in each.requires or ())
    for needed in map(Requirement, declared):
        if needed.name in first and not needed.specifier.contains(first[needed.name], True):
            detail = f"{needed.name} {first[needed.name]} is not supported"
            return failed(detail, f"pip install '{needed}'", machines=machines)
    return passed(", ".join(" ".join(each) for each in first.items()), machines=machines)


def devices(context: CheckContext) -> CheckResult:
    ranks = all_gather_object(_gpu() if context.device == "cuda" else _cpu())
    for rank, each in enumerate(ranks):
        if problem := _wrong_with(each, ranks[:rank], context):
            return failed(f"{context.name_of(rank)} {problem[0]}", problem[1], ranks=ranks)
    kinds = Counter(f"{each['name']} with {size(each['memory_bytes'])}" for each in ranks)
    return passed("; ".join(f"{counted(n, 'rank')} on {k}" for k, n in kinds.items()), ranks=ranks)


def precision(context: CheckContext) -> CheckResult:
    if context.device == "cpu":
        return skipped("GPUs only; for the precision of CPU ranks, see the sharding check")
    emulating = all_gather_object(context.run.placement.emulates_bf16)
    if any(emulating):
        return failed(f"on {context.name_of(emulating.index(True))}, {EMULATED_BF16}", USE_FP16)
    return passed(f"every GPU computes in {context.settings.compute_dtype} natively")


def compiler(context: CheckContext) -> CheckResult:
    if context.settings.dynamo_backend != "inductor":
        return skipped("these settings compile nothing with inductor")
    check_compiler(context.run.spec)
    return passed("inductor compiles and runs a kernel on every rank")


def interfaces(context: CheckContext) -> CheckResult:
    machines = _of_each_machine(context, _network())
    if len(machines) == 1:
        up = machines[0]["interfaces"]
        if not any(address.startswith("127.") for each in up.values() for address in each["ipv4"]):
            return failed("loopback is down", "run `ip link set lo up`", machines=machines)
        return passed(f"one machine, with {', '.join(up)}", machines=machines)
    if not all(each["used"] in each["interfaces"] for each in machines):
        return skipped("the interface that gloo uses is unknown", machines=machines)
    used = [each["interfaces"].get(each["used"], {}) for each in machines]
    detail = "; ".join(
        f"{each['host']} uses {each['used']} (MTU {interface.get('mtu')})"
        for each, interface in zip(machines, used, strict=True)
    )
    if len({interface.get("mtu") for interface in used}) > 1:
        fix = "large packets can vanish: give them one MTU, or pick others with GLOO_SOCKET_IFNAME"
        return failed(detail, fix, machines=machines)
    return passed(detail, machines=machines)


def shared_memory(context: CheckContext) -> CheckResult:
    has_it = _SHARED_MEMORY.is_dir()
    free = _of_each_machine(context, shutil.disk_usage(_SHARED_MEMORY).free if has_it else 0)
    detail = f"{size(min(free))} free in {_SHARED_MEMORY}"
    if context.device == "cpu" or context.settings.ranks_per_machine == 1:
        return skipped(f"only GPUs that share a machine need it; {detail}", free_bytes=free)
    if min(free) < _LEAST_SHARED:
        fix = "start the container with --shm-size 8g, or mount a memory-backed emptyDir there"
        return failed(f"machine {free.index(min(free))} has {detail}", fix, free_bytes=free)
    return passed(detail, free_bytes=free)


def _of_each_machine(context: CheckContext, mine: T) -> list[T]:
    return all_gather_object(mine)[:: context.settings.ranks_per_machine]


def _gpu() -> dict[str, Any]:
    gpu, (free, total) = torch.cuda.get_device_properties(), torch.cuda.mem_get_info()
    return {"name": gpu.name, "uuid": str(gpu.uuid), "memory_bytes": total, "free_bytes": free}


def _cpu() -> dict[str, Any]:
    return {
        "name": torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
        "memory_bytes": psutil.virtual_memory().total,
        "threads": torch.get_num_threads(),
        "unused_gpus": count_gpus_without_torch(),
    }


def _wrong_with(
    device: dict[str, Any], earlier: list[dict[str, Any]], context: CheckContext
) -> tuple[str, str] | None:
    """Returns what is wrong with a rank's device and how to mend it, given the earlier ranks'."""
    if device.get("unused_gpus") and context.settings.device == "auto":
        fix = "install a build of torch that suits the driver, or pass --device cpu"
        return "runs on the CPU, because torch sees none of nvidia-smi's GPUs", fix
    if "uuid" not in device:
        return None
    if device["uuid"] in (uuids := [each["uuid"] for each in earlier]):
        fix = "check CUDA_VISIBLE_DEVICES, --gpu_ids and the scheduler's binding"
        return f"has the same GPU as rank {uuids.index(device['uuid'])}", fix
    taken = device["memory_bytes"] - device["free_bytes"]
    if taken > max(_MOST_TAKEN * device["memory_bytes"], 2**31):
        return f"finds {size(taken)} of its GPU in use", "end the process that nvidia-smi shows"
    return None


def _network() -> dict[str, Any]:
    addresses = psutil.net_if_addrs()
    up = {
        name: {
            "ipv4": [a.address for a in addresses.get(name, ()) if a.family == socket.AF_INET],
            "mtu": state.mtu,
            "megabits": state.speed,
        }
        for name, state in psutil.net_if_stats().items()
        if state.isup
    }
    return {
        "host": socket.gethostname(),
        "used": os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0],
        "interfaces": up,
        "infiniband": sorted(path.name for path in Path("/sys/class/infiniband").glob("*")),
        "variables": {k: v for k, v in os.environ.items() if k.startswith(("NCCL_", "GLOO_"))},
    }


def matrix_speed(context: CheckContext) -> CheckResult:
    """Times matrix products on all ranks at once, since heat and power limits show only then."""
    device, least = context.device, _SLOW_RANK[context.device]
    matrix = _matrix_for(context)
    knows_peak = device == "cuda" and context.dtype is not torch.float32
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
        who = ", ".join(f"{context.name_of(rank)} ({flops[rank] / 1e9:,.0f})" for rank in slow)
        fix = "look for another process on it, and for heat or a power limit in `nvidia-smi -q`"
        sheet = f", and its data sheet {peak / 1e9:,.0f}" if (peak := peaks[slow[0]]) else ""
        return failed(f"slow: {who}; the median is {usual}{sheet}", fix, flops=flops, slow=slow)
    if len(flops) == 1 and not peaks[0]:
        return skipped(f"{usual}, and nothing to compare it with", flops=flops)
    return passed(f"{usual} a rank, the slowest {min(flops) / 1e9:,.0f}", flops=flops)


def bandwidth(context: CheckContext) -> CheckResult:
    """Measures bus bandwidth as nccl-tests count it, and checks the values that arrive."""
    ranks, rank, device = dist.get_world_size(), dist.get_rank(), context.device
    if ranks == 1:
        return skipped("there is one rank")
    part = torch.empty(_MESSAGE_BYTES[device] // 4 // ranks, device=device)
    whole, numbers = part.repeat(ranks), torch.arange(ranks, device=device)
    total = numbers.sum()
    collectives = {  # each with where its result lands, what that is, and its trips round the ring
        "all_gather": (partial(dist.all_gather_into_tensor, whole, part), whole, numbers, 1),
        "reduce_scatter": (partial(dist.reduce_scatter_tensor, part, whole), part, total, 1),
        "all_reduce": (partial(dist.all_reduce, whole), whole, total, 2),
    }
    speeds = {}
    for name, (collective, result, expected, trips) in collectives.items():
        part.fill_(rank)
        whole.fill_(rank)
        collective()
        wrong = all_gather_object(bool((expected != result.view(expected.numel(), -1).T).any()))
        if any(wrong):
            fix = "try NCCL_P2P_DISABLE=1; if that helps, turn PCI ACS or the IOMMU off"
            return failed(f"{name} gave {context.name_of(wrong.index(True))} wrong values", fix)
        (seconds,) = all_gather_numbers(min(_seconds(collective, device) for _ in range(3)))
        speeds[name] = trips * whole.nbytes * (ranks - 1) / ranks / max(seconds)
    detail = ", ".join(f"{name} {speed / 1e9:.2f} GB/s" for name, speed in speeds.items())
    return passed(detail, bytes_per_second=speeds)


def links(context: CheckContext) -> CheckResult:
    """Times each link between neighbouring ranks, and compares it with the others of its kind."""
    kinds = [kind for kind in _links_by_kind(context.settings) if len(kind) > 1]
    if not kinds:
        return skipped("there are too few links to compare their speeds")
    message = torch.zeros(_MESSAGE_BYTES[context.device] // 4, device=context.device)

    def measure() -> dict[Link, float]:
        mine: dict[Link, float] = {}
        for turn in (turn for kind in kinds for turn in _in_turns(kind)):
            all_gather_numbers(0)  # a barrier on the host
            mine |= {link: _link_speed(link, message) for link in turn if dist.get_rank() in link}
        return {link: speed for each in all_gather_object(mine) for link, speed in each.items()}

    def slow_among(speeds: Mapping[Link, float]) -> list[Link]:
        slow = []
        for kind in kinds:
            # The low median, since a bridge may join half the GPUs in pairs.
            usual = (median_low if len(kind) > 2 else max)(speeds[link] for link in kind)
            slow += [link for link in kind if speeds[link] < _SLOW_LINK * usual]
        return [] if context.device == "cuda" and _join_islands(slow, context.settings) else slow

    speeds, slow = _best_of_rounds(measure, slow_among)
    measured = {f"{a}-{b}": speed for (a, b), speed in speeds.items()}
    span = f"{min(speeds.values()) / 1e9:.2f} to {max(speeds.values()) / 1e9:.2f} GB/s"
    if slow:
        which = ", ".join(" to ".join(map(context.name_of, link)) for link in slow)
        fix = "check its cable and adapter with `nvidia-smi topo -m`, `ibstat` or `ethtool`"
        return failed(f"slow: {which}; all carry {span}", fix, bytes_per_second=measured)
    return passed(f"{len(speeds)} links carry {span}", bytes_per_second=measured)


def _best_of_rounds(
    measure: Callable[[], dict[T, float]], slow_among: Callable[[Mapping[T, float]], list[T]]
) -> tuple[dict[T, float], list[T]]:
    """Returns the best speeds and the slow ones. Noise only slows, so those get more rounds."""
    best = measure()
    for _ in range(1, _MOST_ROUNDS):
        best = {key: max(speed, best[key]) for key, speed in measure().items()}
        if not slow_among(best):
            break
    return best, slow_among(best)


def slowest_flops(context: CheckContext) -> float:
    """Returns the FLOP/s of the slowest rank's matrix products."""
    return min(all_gather_numbers(_flops(_matrix_for(context)))[0])


def _matrix_for(context: CheckContext) -> torch.Tensor:
    """Returns a matrix that keeps the fastest device busy, and is no larger than that needs."""
    size, device = _SMALLEST_MATRIX, context.device
    while True:
        matrix = torch.randn(size, size, device=device, dtype=context.dtype)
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
    """Returns the links between neighbours in a machine, and those between machines."""
    ranks, each = settings.num_processes, settings.ranks_per_machine
    inside = ((rank, rank - rank % each + (rank + 1) % each) for rank in range(ranks))
    between = ((rank, (rank + each) % ranks) for rank in range(ranks))
    return [
        sorted({(min(a, b), max(a, b)) for a, b in kind if a != b}) for kind in (inside, between)
    ]


def _join_islands(slow: list[Link], settings: Settings) -> bool:
    """Whether the slow links are just the PCIe ones between GPUs bridged in twos or fours."""
    inside = _links_by_kind(settings)[0]
    return any(slow == [(a, b) for a, b in inside if a // size != b // size] for size in (2, 4))


def _in_turns(all_links: list[Link]) -> list[list[Link]]:
    """Groups the links into turns, so that no rank has two in one turn."""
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
            if dist.get_rank() == sender:
                dist.send(message, receiver)
            else:
                dist.recv(message, sender)

    return 2 * message.nbytes / min(_seconds(there_and_back, message.device.type) for _ in range(3))
