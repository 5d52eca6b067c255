"""Placing the settings on real hardware: the device, its memory, and what CPU ranks adapt."""

import os
import re
import resource
import sys
from dataclasses import dataclass, replace
from typing import Any

import torch

from launcher.config.resolve import Request, resolve, resolve_leniently
from launcher.config.settings import Settings
from launcher.config.topology import Device, check_gpus, choose_device
from launcher.diagnostics import LauncherError, Source, has_errors, spelled
from launcher.distributed.torch_internals import allocator_settings, set_allocator_settings

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_INSTRUCTIONS = {
    "bf16": ("avx512_bf16", "amx_bf16", "bf16"),
    "fp16": ("avx512_fp16", "amx_fp16", "fp16_arith"),
}

_OPTION, _THRESHOLD_MIB = "pinned_max_round_threshold_mb", 1


@dataclass(frozen=True)
class Adaptation:
    setting: str
    runs_as: Any
    reason: str


@dataclass(frozen=True)
class Placement:
    requested: Settings
    device: Device
    adapted: tuple[Adaptation, ...] = ()

    @property
    def settings(self) -> Settings:
        """The settings that run, which are those requested with the adaptations applied."""
        return replace(self.requested, **{each.setting: each.runs_as for each in self.adapted})

    @property
    def emulates_bf16(self) -> bool:
        """Whether this rank computes in bf16 on a GPU that lacks it. Asking starts CUDA."""
        return self.device == "cuda" and self.settings.compute_dtype == "bf16" and not has_bf16()


def count_gpus() -> int:
    # Asking through NVML leaves CUDA uninitialised, so that this process can still fork.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    return torch.cuda.device_count()


def has_bf16(gpu: torch.device | int | None = None) -> bool:
    """Whether the GPU has bf16 instructions. torch's own test counts emulation too."""
    return torch.cuda.get_device_properties(gpu).major >= 8


def place(settings: Settings, gpus: int) -> Placement:
    return place_on(settings, choose_device(settings, gpus))


def place_on(settings: Settings, device: Device) -> Placement:
    return Placement(settings, device, _cpu_adaptations(settings) if device == "cpu" else ())


def _cpu_adaptations(settings: Settings) -> tuple[Adaptation, ...]:
    adapted = []
    precision = settings.mixed_precision
    from_profile = settings.origin("mixed_precision").source in (Source.PROFILE, Source.AUTO)
    if precision != "no" and from_profile and not _cpu_computes_in(precision):
        reason = f"the profile's {precision} runs as fp32: this CPU has no {precision} instructions"
        adapted.append(Adaptation("mixed_precision", "no", reason))
    if settings.fsdp_offload_params and settings.is_fsdp1:
        reason = "offload stays off: FSDP1 cannot offload without a GPU"
        adapted.append(Adaptation("fsdp_offload_params", False, reason))
    elif settings.fsdp_offload_params:
        adapted.append(Adaptation("fsdp_offload_params", True, "offload uses no pinned memory"))
    if settings.fsdp_sync_module_states and settings.is_fsdp1:
        reason = "a broadcast of rank 0's weights and buffers stands in for sync_module_states"
        adapted.append(Adaptation("fsdp_sync_module_states", True, reason))
    return tuple(adapted)


def _cpu_computes_in(precision: str) -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in _INSTRUCTIONS[precision])


def with_this_machines_gpus(request: Request) -> Request:
    """Applies `gpu_ids` and counts the GPUs. Call it before anything touches CUDA."""
    if gpu_ids := resolve_leniently(request).gpu_ids:
        os.environ["CUDA_VISIBLE_DEVICES"] = spelled(gpu_ids)
    return replace(request, gpus=count_gpus())


def place_request(request: Request) -> Placement:
    settings, gpus = resolve(request), request.gpus or 0
    diagnostics = (*settings.diagnostics, *check_gpus(settings, gpus))
    if has_errors(diagnostics):
        raise LauncherError(*diagnostics)
    return place(replace(settings, diagnostics=diagnostics), gpus)


def peak_memory(device: torch.device) -> int:
    """Returns the peak bytes of tensors on a GPU, or of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def can_avoid_rounding(settings: Settings) -> bool:
    """Whether large pinned blocks can have their own size, and not the next power of two.

    torch 2.13 has the option too, but there the cache can then return too small a block
    (pytorch/pytorch#192722). Offloaded activations have ever new sizes, and need the rounding to
    find a cached block.
    """
    return torch.__version__ >= "2.14" and not settings.fsdp_activation_checkpointing_offload


def avoid_rounding(settings: Settings) -> None:
    """Sets the allocator's option, beside those that the user has set, unless it is among them."""
    if can_avoid_rounding(settings):
        given = allocator_settings()
        if _OPTION not in given:
            options = filter(None, [given, f"{_OPTION}:{_THRESHOLD_MIB}"])
            set_allocator_settings(",".join(options))


def bytes_lost_to_rounding(size: int, settings: Settings) -> int:
    """Returns what the allocator adds to a block of `size` bytes."""
    if size < 1 or (can_avoid_rounding(settings) and size > _threshold_mib() * 2**20):
        return 0
    return (1 << (size - 1).bit_length()) - size


def _threshold_mib() -> int:
    """Returns the threshold that the user has set, or else ours."""
    given = re.search(rf"{_OPTION}:(\d+)", allocator_settings())
    return int(given[1]) if given else _THRESHOLD_MIB
