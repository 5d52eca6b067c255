"""torchao's AdamW step, for 8-bit moments and for bf16 weights that round stochastically.

The arithmetic and the quantizer are torchao's, and only the state's layout is ours. Its optimizers
cut each local shard into blocks, so their state suits one rank count. Here a block lies within a
row, and codes and scales are plain tensors that are sharded as their parameter is.
"""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from launcher.libraries import import_extra

_BLOCK, _SMALLEST_BLOCK = 64, 16
_ELEMENTS_AT_ONCE = 2**18  # uncompiled, a step makes some twenty copies of what it works on
_MOMENTS = {"exp_avg": True, "exp_avg_sq": False}  # and whether each has a sign

BYTES_IN_8_BITS = 2 * (1 + 4 / _BLOCK)


class LowPrecisionAdamW(torch.optim.Optimizer):
    """AdamW for DTensors, with 8-bit moments, bf16 weights, or both."""

    def __init__(self, groups: Any, defaults: dict[str, Any], in_8_bits: bool, seed: int) -> None:
        super().__init__(groups, defaults)
        self._in_8_bits, self._seed = in_8_bits, seed

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        every = [(group, each) for group in self.param_groups for each in group["params"]]
        for number, (group, parameter) in enumerate(every):
            if parameter.grad is None:
                continue
            state = self.state[parameter] = self.state[parameter] or self._new_state(parameter)
            state["step"] += 1
            if parameter.dtype is torch.bfloat16:  # replicas must round alike, or they drift apart
                draw = (self._seed, int(state["step"]), number, *_place_of_shard(parameter))
                torch.manual_seed(hash(draw) % 2**32)
            for piece in _pieces({"weight": parameter, "grad": parameter.grad, **state}):
                _update(piece, state["step"], group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the state as it is. torch's method would cast it to its parameter's dtype."""
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for parameter, key in zip(group["params"], saved["params"], strict=True):
                self.state[parameter] = state_dict["state"].get(key, {})

    def _new_state(self, parameter: Any) -> dict[str, torch.Tensor]:
        state, block = {"step": torch.tensor(0.0)}, self._in_8_bits and block_of(parameter)
        for name in _MOMENTS:
            if block:
                state[f"{name}_codes"] = _zeros(parameter, torch.uint8)
                state[f"{name}_scales"] = _zeros(parameter, torch.float32, block)
            else:
                state[name] = _zeros(parameter, torch.float32)
        return state


def try_an_update(in_8_bits: bool, dtype: torch.dtype) -> None:
    """Updates a tiny weight on this rank's GPU, which compiles the step as training would."""
    weight = torch.ones(2, _BLOCK, dtype=dtype, device="cuda")
    piece = {"weight": weight, "grad": weight.clone()}
    for name in _MOMENTS:
        if in_8_bits:
            piece[f"{name}_codes"] = torch.zeros_like(weight, dtype=torch.uint8)
            piece[f"{name}_scales"] = weight.new_zeros(2, 1, dtype=torch.float32)
        else:
            piece[name] = torch.zeros_like(weight, dtype=torch.float32)
    group = {"lr": 0.0, "betas": (0.9, 0.999), "weight_decay": 0.0, "eps": 1e-8}
    with torch.no_grad():
        _update(piece, torch.tensor(1.0), group)


def block_of(parameter: torch.Tensor) -> int | None:
    """Returns how many elements share a scale, or None where the moments stay in fp32.

    They do for vectors, and for rows of an odd width.
    """
    block = math.gcd(parameter.shape[-1], _BLOCK)
    return block if parameter.ndim > 1 and block >= _SMALLEST_BLOCK else None


def _zeros(parameter: Any, dtype: torch.dtype, block: int = 1) -> torch.Tensor:
    """Returns a zero for each block of the parameter's rows, sharded as the parameter is."""
    local = parameter.to_local()
    own, whole = ((*each.shape[:-1], each.shape[-1] // block) for each in (local, parameter))
    shape, stride = torch.Size(whole), torch.empty(whole, device="meta").stride()
    zeros, mesh = local.new_zeros(own, dtype=dtype), parameter.device_mesh
    made = DTensor.from_local(zeros, mesh, parameter.placements, shape=shape, stride=stride)
    return made.to(local.device)  # it may be offloaded


def _place_of_shard(parameter: Any) -> list[int]:
    places = zip(parameter.device_mesh.get_coordinate(), parameter.placements, strict=True)
    return [index for index, placement in places if not placement.is_replicate()]


def _pieces(tensors: dict[str, Any]) -> Iterator[dict[str, torch.Tensor]]:
    """Yields views of this rank's shard: all of it on a GPU, some rows at a time on a CPU."""
    local = {name: each.to_local() for name, each in tensors.items() if name != "step"}
    weight = local["weight"]
    rows = len(weight) if weight.is_cuda else _ELEMENTS_AT_ONCE // math.prod(weight.shape[1:])
    for start in range(0, len(weight), rows := max(rows, 1)):
        yield {name: each[start : start + rows] for name, each in local.items()}


def _update(piece: dict[str, torch.Tensor], step: torch.Tensor, group: dict[str, Any]) -> None:
    weight = piece["weight"]
    moments = [piece[name] if name in piece else _coded(piece, name) for name in _MOMENTS]
    rate, rounds = torch.tensor(group["lr"], dtype=torch.float32), weight.dtype is torch.bfloat16
    numbers = (rate, *group["betas"], group["weight_decay"], group["eps"])
    # The step compiles once for each shape, which a CPU would not repay.
    step_function = _compiled_step() if weight.is_cuda else _torchao("adam").single_param_adam
    with torch._dynamo.utils.disable_cache_limit() if weight.is_cuda else nullcontext():
        step_function(weight, piece["grad"], step, *moments, None, *numbers, True, rounds)


def _coded(piece: dict[str, torch.Tensor], name: str) -> torch.Tensor:
    codes, scales, signed = piece[f"{name}_codes"], piece[f"{name}_scales"].view(-1), _MOMENTS[name]
    levels = _levels(signed, codes.device)
    return _torchao("subclass_8bit").OptimState8bit(codes, scales, levels, signed, torch.float32)


@cache
def _levels(signed: bool, device: torch.device) -> torch.Tensor:
    return _torchao("subclass_8bit").OptimState8bit.zeros(_BLOCK, signed, _BLOCK, device).qmap


@cache
def _compiled_step() -> Any:
    return torch.compile(_torchao("adam").single_param_adam, fullgraph=True, dynamic=False)


@cache
def _torchao(module: str) -> Any:
    return import_extra(f"torchao.optim.{module}", extra="optim")
