"""Which models take the tuned path, and putting a model on it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from launcher.config.recipe import Recipe
from launcher.config.settings import Settings
from launcher.data.batches import Batch
from launcher.fsdp.units import repeated_blocks
from launcher.model.attention import PACKED_ATTENTION, register_packed_attention
from launcher.model.loss import ChunkedLoss, PlainLoss

# Their tokens meet only in attention, and their logits are the head's output as it is.
# `tests/test_fast_path.py` compares each with the plain path.
TUNED_FAMILIES = frozenset(
    [
        "gemma",
        "gemma3_text",
        "gpt2",
        "gpt_neox",
        "llama",
        "mistral",
        "mixtral",
        "olmo2",
        "opt",
        "phi3",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "smollm3",
    ]
)


@dataclass(frozen=True)
class Tuning:
    packed: bool
    chunked: bool
    loss: Callable[[nn.Module, Batch], tuple[torch.Tensor, torch.Tensor]]


def tune(
    model: Any, recipe: Recipe, settings: Settings, max_length: int, device_type: str
) -> Tuning:
    """Call before sharding. `model` is the transformers model, inside any adapter."""
    config, head = model.config, model.get_output_embeddings()
    fits = (
        recipe.tuned
        and config.model_type in TUNED_FAMILIES
        and type(model).__module__.startswith("transformers.")
        and not getattr(config, "output_router_logits", False)
    )
    packed = (
        fits
        and config._attn_implementation == "sdpa"
        and (getattr(config, "sliding_window", None) or max_length) >= max_length
        and not getattr(config, "use_bidirectional_attention", False)
    )
    chunked = (
        fits
        and type(head) is nn.Linear
        and head.bias is None
        and not getattr(config, "final_logit_softcapping", None)
    )
    if settings.dynamo_backend != "no" and settings.dynamo_use_fullgraph:  # both break the graph
        packed, chunked = False, chunked and settings.dynamo_use_regional_compilation
    if fits and settings.dynamo_backend == "no" and not settings.fsdp_activation_checkpointing:
        _recompute_norms(model)
    if packed:
        register_packed_attention()
        config._attn_implementation = PACKED_ATTENTION
    return Tuning(packed, chunked, ChunkedLoss(head, device_type) if chunked else PlainLoss(config))


def _recompute_norms(model: nn.Module) -> None:
    """An RMS norm stores up to three copies of its input, and costs almost nothing to redo."""
    for block in repeated_blocks(model):
        for module in block.modules():
            if type(module).__name__.endswith("RMSNorm"):
                options: Any = {"use_reentrant": False, "preserve_rng_state": False}
                module.forward = partial(checkpoint, module.forward, **options)
