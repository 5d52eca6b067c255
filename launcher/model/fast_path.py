"""The stages that `--tuned` stands for, and the models that each can serve."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from launcher.config.settings import Settings
from launcher.distributed.device import DTYPES
from launcher.model.attention import kernel_serves, register_packed_attention, try_the_kernel
from launcher.model.loss import ChunkedLoss
from launcher.model.spec import ModelBuild
from launcher.parallel.claims import Claim
from launcher.parallel.units import class_names, repeated_blocks

# Their tokens meet only in attention, and their logits are the head's output as it is.
# `tests/model/test_fast_path.py` compares each with the plain path.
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


def pack_attention(build: ModelBuild) -> Iterator[Claim]:
    config = build.base.config
    build.fast_path["packed"] = (
        _is_served(build)
        and config._attn_implementation == "sdpa"
        and not getattr(config, "use_bidirectional_attention", False)
        and not _forbids_graph_breaks(build.spec.settings)
    )
    expected: str | None = build.spec.recipe.attn_implementation
    if build.packs_rows:
        if with_kernel := _has_a_sound_kernel(build):
            build.fast_path["varlen"] = True
        config._attn_implementation = expected = register_packed_attention(with_kernel=with_kernel)
    if expected:
        yield attention_claim(expected)


def attention_claim(name: str) -> Claim:
    return Claim(
        ("attn_implementation",), "the attention", lambda live: (name, _attention(live.model))
    )


def chunk_loss(build: ModelBuild) -> Iterator[Claim]:
    head, settings = build.base.get_output_embeddings(), build.spec.settings
    build.fast_path["chunked_loss"] = (
        _is_served(build)
        and type(head) is nn.Linear
        and head.bias is None
        and not getattr(build.base.config, "final_logit_softcapping", None)
        and (settings.dynamo_use_regional_compilation or not _forbids_graph_breaks(settings))
    )
    if build.fast_path["chunked_loss"]:
        build.loss = loss = ChunkedLoss(head, build.spec.device, settings.dynamo_backend)
        yield Claim(("tuned",), "the loss in the head", lambda live: (True, loss.is_in(live.model)))


def recompute_norms(build: ModelBuild) -> Iterable[Claim]:
    """An RMS norm stores up to three copies of its input, and costs almost nothing to redo.

    It changes no number and no setting asks for it, so there is nothing to claim.
    """
    settings = build.spec.settings
    blocks = repeated_blocks(build.base)
    applies = _is_served(build) and settings.dynamo_backend == "no"
    for block in blocks[settings.recomputed(len(blocks)) :] if applies else ():
        for module in block.modules():
            if type(module).__name__.endswith("RMSNorm"):
                options: Any = {"use_reentrant": False, "preserve_rng_state": False}
                module.forward = partial(checkpoint, module.forward, **options)
    return ()


def _has_a_sound_kernel(build: ModelBuild) -> bool:
    """Only a rank may ask: the process that forks them must leave CUDA alone."""
    config, spec = build.base.config, build.spec
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    case = (spec.device, DTYPES[spec.settings.compute_dtype], size)
    if serves := build.has_values and kernel_serves(*case):
        try_the_kernel(*case)
    return serves


def _is_served(build: ModelBuild) -> bool:
    config = build.base.config
    return (
        build.spec.recipe.tuned
        and config.model_type in TUNED_FAMILIES
        and type(build.base).__module__.startswith("transformers.")
        and not getattr(config, "output_router_logits", False)
    )


def _forbids_graph_breaks(settings: Settings) -> bool:
    """Packed attention and the chunked loss each break the graph."""
    return settings.dynamo_backend != "no" and settings.dynamo_use_fullgraph


def _attention(model: Any) -> str:
    inner = next(each for each in model.modules() if "PreTrainedModel" in class_names(each))
    return inner.config._attn_implementation
