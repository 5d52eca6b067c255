"""The share of a GPU's arithmetic that training uses, and the profiler."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch

from launcher.model.spec import ModelSpec, ModelStats

# Dense 16-bit TFLOP/s from NVIDIA's data sheets. The first name that a GPU's contains counts.
_PEAK_TERAFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
}
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


def peak_flops(gpu_name: str) -> float | None:
    if "MIG" in gpu_name:  # a part of a GPU
        return None
    names = (name for name in _PEAK_TERAFLOPS if re.search(rf"{name}(?!\d)", gpu_name))
    return next((1e12 * _PEAK_TERAFLOPS[name] for name in names), None)


def flops_of(blueprint: ModelSpec, census: ModelStats, lengths: np.ndarray) -> float:
    """Of training on rows of these lengths, as the PaLM paper counts them."""
    config, lengths = blueprint.stored.config.get_text_config(), lengths.astype(float)
    tied = getattr(config, "tie_word_embeddings", False)
    lookup = 0 if tied else config.vocab_size * config.hidden_size
    experts = max(getattr(config, key, None) or 1 for key in _EXPERT_COUNTS)
    idle = 1 - (getattr(config, "num_experts_per_tok", None) or experts) / experts
    multiplied = census.parameters - lookup - idle * census.in_experts
    per_token = 4 * multiplied + 2 * min(census.trained, multiplied)
    per_pair = 12 * config.num_hidden_layers * config.hidden_size
    return per_token * lengths.sum() + per_pair * (lengths**2).sum()


class Utilisation:
    """Model FLOPs utilisation, for dense models on known GPUs."""

    def __init__(self, blueprint: ModelSpec, census: ModelStats, device: torch.device) -> None:
        config, settings = blueprint.stored.config.get_text_config(), blueprint.settings
        is_dense = not any("experts" in key and value for key, value in vars(config).items())
        known = device.type == "cuda" and settings.mixed_precision != "no" and is_dense
        peak = peak_flops(torch.cuda.get_device_name(device)) if known else None
        self._peak = peak and peak * settings.num_processes
        self.flops = partial(flops_of, blueprint, census)

    def of(self, lengths: np.ndarray, seconds: float) -> dict[str, float]:
        return {"mfu": self.flops(lengths) / seconds / self._peak} if self._peak else {}


@contextmanager
def profiling(path: Path | None) -> Iterator[Callable[[], None]]:
    """Yields what to call after each step. The trace holds the second step to the fourth."""
    if path is None:
        yield lambda: None
        return
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1),
        on_trace_ready=lambda trace: trace.export_chrome_trace(str(path)),
    ) as trace:
        yield trace.step
