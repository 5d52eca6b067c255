"""Trying torch.compile before the weights load. Many images lack Triton or a C compiler."""

import socket
from collections.abc import Callable

import torch

from launcher.diagnostics import LauncherError
from launcher.distributed.device import has_bf16
from launcher.distributed.utils import all_gather_object
from launcher.model.spec import ModelSpec
from launcher.runs.failure import is_out_of_memory
from launcher.train.lean_adamw import try_an_update

_TOOLS = {"cuda": "Triton, a C compiler and Python's headers", "cpu": "a C++ compiler"}


def check_compiler(blueprint: ModelSpec) -> None:
    """Compiles a tiny kernel of each kind that the run will need. Call it on every rank."""
    settings, recipe, device = blueprint.settings, blueprint.recipe, blueprint.device
    if settings.dynamo_backend == "inductor":
        kernel = torch.compile(lambda numbers: 2 * numbers + 1, backend="inductor")
        _require(
            lambda: kernel(torch.ones(8, device=device)),
            "dynamo_backend: inductor",
            f"install {_TOOLS[device]}, or pass --dynamo_backend no",
        )
    in_8_bits, in_bf16 = recipe.optim == "adamw_8bit", recipe.param_dtype == "bf16"
    if (in_8_bits or in_bf16) and device == "cuda" and not settings.fsdp_offload_params:
        if in_bf16 and not all(all_gather_object(has_bf16())):
            message = "param_dtype: bf16 needs a GPU with bf16 instructions, to compile its update"
            hint = "pass --param_dtype fp32; --optim adamw_8bit saves memory on any GPU"
            raise LauncherError.of("cannot-work", message, recipe.origin("param_dtype"), hint=hint)
        _require(
            lambda: try_an_update(in_8_bits, torch.bfloat16 if in_bf16 else torch.float32),
            "optim: adamw_8bit" if in_8_bits else "param_dtype: bf16",
            f"install {_TOOLS[device]}, or train with --optim adamw --param_dtype fp32",
        )


def _require(trial: Callable[[], object], setting: str, hint: str) -> None:
    failure = None
    try:
        trial()
    except RuntimeError as raised:  # dynamo wraps whatever its backend raises in one
        if is_out_of_memory(raised):
            raise
        lines = (line for line in str(raised).splitlines() if not line.endswith("raised:"))
        cause = next(lines, repr(raised))
        failure = f"{setting} needs torch.compile, which fails on {socket.gethostname()}: {cause}"
    if message := next(filter(None, all_gather_object(failure)), None):
        raise LauncherError.of("no-compiler", message, hint=hint)
