"""The GPUs that this process can use: resolving a request against them, and their memory."""

import os
import resource
import sys
from dataclasses import replace

import torch

from launcher.config.devices import check_gpus
from launcher.config.resolve import Request, resolve, resolve_leniently
from launcher.diagnostics import LauncherError, has_errors, spelled
from launcher.fsdp.placement import Placement, count_gpus, place


def with_this_machines_gpus(request: Request) -> Request:
    """Applies `gpu_ids`, so call it before anything touches CUDA."""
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
    """Of tensors on a GPU; of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
