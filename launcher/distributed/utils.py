"""The process group, its network interface, and the collectives that carry no model's tensors."""

import atexit
import os
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from functools import lru_cache
from ipaddress import ip_address
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from launcher.config.settings import Settings
from launcher.config.topology import Device
from launcher.diagnostics import LauncherError
from launcher.distributed.torch_internals import set_timeout

_GLOO, _NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"

T = TypeVar("T")


def address_towards(host: str) -> str:
    """Returns this machine's address on the route to `host`. No packet is sent."""
    family, kind, _, _, target = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return probe.getsockname()[0]


def choose_interface(address: str, others: Callable[[], Iterable[str]]) -> None:
    """Points gloo and NCCL at the interface of `address`, which is ours towards machine 0.

    Left alone, gloo offers the address of its host name, which on Debian is a loopback one.
    `others` gives every machine's address.
    """
    interfaces = psutil.net_if_addrs()
    if chosen := os.environ.get(_GLOO):
        if absent := [name for name in chosen.split(",") if name not in interfaces]:
            message = f"{_GLOO} names {absent[0]}, and {socket.gethostname()} has no such interface"
            hint = f"unset it, or choose from {', '.join(interfaces)}"
            raise LauncherError.of("no-interface", message, hint=hint)
        return
    if ip_address(address).is_loopback:  # as machine 0 finds itself by its name
        afar = (each for each in others() if not ip_address(each).is_loopback)
        address = address_towards(next(afar, address))
    for name, entries in interfaces.items():
        if address in (entry.address for entry in entries):
            os.environ[_GLOO] = name
            if not _nccl_has_one() and not ip_address(address).is_loopback:
                os.environ[_NCCL] = f"={name}"  # else it is a prefix
            return


def _nccl_has_one() -> bool:
    """Whether NCCL's interface is set, even in a site's file, which our variable would beat."""
    own = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    files = [Path(name) for name in (own, "/etc/nccl.conf") if os.access(name, os.R_OK)]
    lines = [line for file in files for line in file.read_bytes().splitlines()]
    return _NCCL in os.environ or any(line.startswith(_NCCL.encode()) for line in lines)


def init_distributed(settings: Settings, device: Device) -> None:
    """Joins the process group by torchrun's variables, or makes a group of this one rank."""
    timeout = timedelta(seconds=settings.hang_timeout)
    set_timeout(timeout)
    if dist.is_initialized():
        return
    local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))
    if settings.enable_cpu_affinity:
        _pin_to_cores(device, local_rank, settings.ranks_per_machine)
    if device == "cuda":
        torch.cuda.set_device(local_rank % torch.cuda.device_count())
    atexit.register(_leave, device)
    # Offload, checkpoints and our own bookkeeping all send CPU tensors.
    backend = "cuda:nccl,cpu:gloo" if device == "cuda" else "gloo"
    if "MASTER_ADDR" in os.environ and "RANK" in os.environ:
        store, rank, ranks = next(dist.rendezvous("env://", timeout=timeout))
        if settings.num_machines > 1:  # under our own launcher, that has chosen already
            store.set(f"address/{rank}", address := address_towards(os.environ["MASTER_ADDR"]))
            choose_interface(
                address, lambda: (store.get(f"address/{each}").decode() for each in range(ranks))
            )
        store = dist.PrefixStore("default_pg", store)
    else:
        store, rank, ranks = dist.HashStore(), 0, 1
    dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=ranks)


def destroy_distributed() -> None:
    """Leaves the group. Call it only after a success: NCCL waits for peers in a collective."""
    if dist.is_initialized():
        dist.destroy_process_group()


def _leave(device: Device) -> None:
    """Cleans up at exit, where we cannot know whether this rank has failed."""
    if device == "cpu":
        destroy_distributed()
    # gloo's threads abort the process if they free a last tensor while Python shuts down.
    time.sleep(0.1)


def _pin_to_cores(device: Device, local_rank: int, local_ranks: int) -> None:
    process = psutil.Process()
    if not hasattr(process, "cpu_affinity"):
        message = "enable_cpu_affinity cannot be applied: this system does not pin processes"
        raise LauncherError.of("cannot-work", message, hint="pass --enable_cpu_affinity false")
    if device == "cuda":
        from accelerate.utils import set_numa_affinity

        set_numa_affinity(local_rank % torch.cuda.device_count())
        return
    cores = process.cpu_affinity()
    share = max(len(cores) // local_ranks, 1)
    first = local_rank * share % len(cores)
    process.cpu_affinity(cores[first : first + share])


def io_group() -> dist.ProcessGroup:
    """Returns a gloo group for waiting on disks. It never times out, so it needs a watchdog."""
    return _io_group_of(dist.group.WORLD)


@lru_cache(maxsize=1)
def _io_group_of(_: Any) -> Any:
    return dist.new_group(backend="gloo", timeout=timedelta(days=7))


def is_rank0() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def all_gather_object(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def broadcast_object(value: T, group: dist.ProcessGroup | None = None) -> T:
    box = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(box, src=0, group=group)
    return box[0]


def all_gather_numbers(
    *numbers: float, group: dist.ProcessGroup | None = None
) -> list[list[float]]:
    """Returns each number's value on every rank, with one collective."""
    mine = torch.tensor(numbers, dtype=torch.float64)
    everyones = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyones, mine, group)
    return torch.stack(everyones).T.tolist()


class AsyncAllGather:
    """A few numbers of every rank, gathered on the device. Only `wait` makes the host wait."""

    def __init__(self, on_device: torch.Tensor, on_host: Sequence[float]) -> None:
        device, known = on_device.device, torch.tensor(on_host, dtype=torch.float64)
        if device.type == "cuda":
            known = known.pin_memory().to(device, non_blocking=True)
        mine = torch.cat([on_device.double(), known])
        self.table = self._copy = mine.new_zeros(dist.get_world_size(), len(mine))
        self.table[dist.get_rank()] = mine
        dist.all_reduce(self.table)  # NCCL's all-gather into a list takes a copy for each rank
        self._arrival: torch.cuda.Event | None = None
        if device.type == "cuda":
            self._copy = torch.empty(self.table.shape, dtype=torch.float64, pin_memory=True)
            self._copy.copy_(self.table, non_blocking=True)
            self._arrival = torch.cuda.current_stream().record_event()

    def wait(self) -> list[list[float]]:
        """Returns each number's value on every rank. Work that was queued later keeps running."""
        if self._arrival:
            self._arrival.synchronize()
            self._arrival = None
        return self._copy.T.tolist()


def run_on_rank0(action: Callable[[], Any], group: dist.ProcessGroup | None = None) -> None:
    """Runs `action` on rank 0. The other ranks wait, and raise its refusal too."""
    refusal = None
    if is_rank0():
        try:
            action()
        except LauncherError as raised:
            refusal = raised
    if refusal := broadcast_object(refusal, group):
        raise refusal


def serve_rank0(
    action: Callable[[Callable[[str], T]], Any],
    together: Callable[[str], T],
    group: dist.ProcessGroup | None,
) -> None:
    """Runs `action` on rank 0, and `together` on all ranks whenever `action` calls for it."""

    def lead() -> None:
        try:
            action(lambda name: together(broadcast_object(name, group)))
        finally:
            broadcast_object(None, group)

    while not is_rank0() and (name := broadcast_object(None, group)) is not None:
        together(name)
    run_on_rank0(lead, group)
