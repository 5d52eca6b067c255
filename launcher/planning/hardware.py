"""The memory and the speed that a job is planned for."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import psutil
import torch

from launcher.config.options import bytes_in
from launcher.config.settings import Settings
from launcher.config.topology import Device
from launcher.diagnostics import LauncherError
from launcher.distributed.device import count_gpus, has_bf16
from launcher.process import in_a_process_of_its_own, usable_cores
from launcher.train.metrics import peak_flops

USABLE_SHARE = 0.9  # the rest goes to CUDA's context, NCCL and fragmentation, or to the system
_FLOPS_OF_A_CORE = 1e11
_FLOPS_OF_AN_UNKNOWN_GPU = 312e12  # an A100's


@dataclass(frozen=True)
class Hardware:
    device: Device
    memory: int  # for one rank's tensors
    host_memory: int | None  # of one machine, if it is known
    flops: float  # of one rank, at the most
    # What a rank holds before it has a model. This process has the same imports and data index.
    process: int = field(default_factory=lambda: psutil.Process().memory_info().rss)
    has_bf16: bool | None = None  # None where there is no GPU to ask

    @classmethod
    def here(cls, settings: Settings, device: Device) -> Self:
        """Returns this machine's hardware, with less memory if the settings say so."""
        host, ranks = _host_memory(), settings.ranks_per_machine
        memory, flops = host // ranks, _FLOPS_OF_A_CORE * usable_cores() / ranks
        bf16 = None
        if device == "cuda":
            try:  # in another process, so that ranks can still be forked from this one
                memory, flops, bf16 = in_a_process_of_its_own(_least_gpu, ranks)
            except RuntimeError:  # an import has touched CUDA already
                memory, flops, bf16 = _least_gpu(ranks)
        memory = min(memory, bytes_in(settings.gpu_memory)) if settings.gpu_memory else memory
        host = min(host, bytes_in(settings.host_memory)) if settings.host_memory else host
        return cls(device, memory, host, flops, has_bf16=bf16)

    @classmethod
    def of(cls, settings: Settings, device: Device) -> Self:
        """Returns the hardware for a command that starts no rank, and so needs no GPU here."""
        if device == "cpu" or count_gpus():
            return cls.here(settings, device)
        if not settings.gpu_memory:
            raise LauncherError.of("usage", "--gpu_memory is missing, and no GPU is here to ask")
        return cls.elsewhere(settings)

    @classmethod
    def elsewhere(cls, settings: Settings) -> Self:
        """Returns GPUs of which only the settings tell."""
        host = bytes_in(settings.host_memory) if settings.host_memory else None
        return cls("cuda", bytes_in(settings.gpu_memory or ""), host, _FLOPS_OF_AN_UNKNOWN_GPU)

    @property
    def usable(self) -> float:
        return USABLE_SHARE * self.memory

    @property
    def usable_on_the_host(self) -> float:
        return USABLE_SHARE * self.host_memory if self.host_memory else float("inf")

    def emulates_bf16(self, settings: Settings) -> bool:
        return self.has_bf16 is False and settings.compute_dtype == "bf16"

    def holds(self, peak: float, on_the_host: float) -> bool:
        return peak <= self.usable and on_the_host <= self.usable_on_the_host

    @classmethod
    def least_of(cls, machines: Sequence[Self]) -> Self:
        return cls(
            machines[0].device,
            min(each.memory for each in machines),
            min(filter(None, (each.host_memory for each in machines)), default=None),
            min(each.flops for each in machines),
            max(each.process for each in machines),
            min((each.has_bf16 for each in machines if each.has_bf16 is not None), default=None),
        )


def _least_gpu(ranks: int) -> tuple[int, float, bool]:
    gpus = range(min(ranks, torch.cuda.device_count()))
    least = min(map(torch.cuda.get_device_properties, gpus), key=lambda gpu: gpu.total_memory)
    flops = peak_flops(least.name) or _FLOPS_OF_AN_UNKNOWN_GPU
    return least.total_memory, flops, all(map(has_bf16, gpus))


def _host_memory(root: Path = Path("/")) -> int:
    """Returns the machine's memory, or the least limit of our cgroup and those above it."""
    # A container or a SLURM job has less than the machine.
    limits, groups = [psutil.virtual_memory().total], root / "proc/self/cgroup"
    if not groups.exists():
        return limits[0]
    for line in groups.read_text().splitlines():
        _, controller, path = line.split(":", 2)
        name = "memory.limit_in_bytes" if controller else "memory.max"
        for group in (Path(path), *Path(path).parents):
            with suppress(OSError, ValueError):  # `max` is no limit
                file = root / "sys/fs/cgroup" / controller / group.relative_to("/") / name
                limits.append(int(file.read_text()))
    return min(limits)
