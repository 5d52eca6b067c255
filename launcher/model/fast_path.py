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
TUNED_FAMILIES = {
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
}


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
    def compare(live: Any) -> tuple[str, str]:
        inner = next(m for m in live.model.modules() if "PreTrainedModel" in class_names(m))
        return name, inner.config._attn_implementation

    return Claim(("attn_implementation",), "the attention", compare)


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
    """Checkpoints each RMS norm, which stores up to three copies of its input and is cheap to redo.

    It changes no number and no setting asks for it, so there is nothing to claim.
    """
    settings, blocks = build.spec.settings, repeated_blocks(build.base)
    if not _is_served(build) or settings.dynamo_backend != "no":
        return ()
    options: Any = {"use_reentrant": False, "preserve_rng_state": False}
    for block in blocks[settings.recomputed(len(blocks)) :]:
        for module in block.modules():
            if type(module).__name__.endswith("RMSNorm"):
                module.forward = partial(checkpoint, module.forward, **options)
    return ()


def _has_a_sound_kernel(build: ModelBuild) -> bool:
    """Whether `varlen_attn` works. Only a rank asks: the process that forks them avoids CUDA."""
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
    """Whether the model must compile as one graph, which packing and the chunked loss break."""
    return settings.dynamo_backend != "no" and settings.dynamo_use_fullgraph
