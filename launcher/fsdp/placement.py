"""Settings on real hardware: the device, and what CPU ranks must do differently."""

import os
from dataclasses import dataclass, replace
from typing import Any

import torch

from launcher.config.devices import Device, choose_device
from launcher.config.settings import Settings
from launcher.diagnostics import Source

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_INSTRUCTIONS = {
    "bf16": ("avx512_bf16", "amx_bf16", "bf16"),
    "fp16": ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


@dataclass(frozen=True)
class Adaptation:
    setting: str
    runs_as: Any
    reason: str


@dataclass(frozen=True)
class Placement:
    asked: Settings
    device: Device
    adapted: tuple[Adaptation, ...] = ()

    @property
    def settings(self) -> Settings:
        """What runs: the settings as asked, with the adaptations."""
        return replace(self.asked, **{each.setting: each.runs_as for each in self.adapted})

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
